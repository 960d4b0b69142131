"""Reading the rewritten model, and the user's map of its names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.store import Stored
from onnxdbg.engine.session import Session
from onnxdbg.graph.load import load_model, read_source
from onnxdbg.graph.model import Model, read_weights, reads
from onnxdbg.graph.opset import fit_versions
from onnxdbg.graph.weights import locate_weights
from onnxdbg.inputs.assumptions import assumed, check_sample


@dataclass(frozen=True)
class Rewrite:
    """The rewritten model, with the names that it changed or lost."""

    model: Model
    names: Mapping[str, str] = field(default_factory=dict)  # of the original's tensors that it renamed
    dangling: frozenset[str] = frozenset()  # tensors that it reads and nothing provides

    def name_of(self, original: str) -> str:
        return self.names.get(original, original)


def load_rewrite(session: Session, original: Model, source: Any, names: Any) -> Rewrite:
    notes: list[str] = []
    try:
        model, dangling = _load(session, source, notes)
        facts = session.reference.facts
        model = fit_versions(model, facts.get("max_opset"), facts.get("max_ir_version"), notes)
    except ResourceError:
        raise
    except OnnxdbgError as error:
        raise OnnxdbgError(f"In the rewritten model: {error}") from None
    for note in notes:
        session.note(f"In the rewritten model: {note}")
    rewrite = Rewrite(model, _checked(names, original, model), dangling)
    _check_inputs(original, rewrite)
    return rewrite


def check_assumptions(rewrite: Rewrite, samples: Sequence[Mapping[str, Stored]]) -> None:
    """A repaired model is not at fault on inputs that it says it does not take."""
    proto = rewrite.model.proto
    limited = {one.input for one in assumed(proto)}
    for sample in samples:
        renamed = {rewrite.name_of(name): value for name, value in sample.items()}
        check_sample(proto, {name: value.read() for name, value in renamed.items() if name in limited})


def _load(session: Session, source: Any, notes: list[str]) -> tuple[Model, frozenset[str]]:
    """A broken link is the rewriter's fault, so it gets a placeholder and later a finding."""
    try:
        return load_model(source, session.workspace.path, notes), frozenset()
    except OnnxdbgError:
        proto, origin = read_source(source)
        dangling = frozenset(name for node in proto.graph.node for name in reads(node)) - _tensors(proto)
        if not dangling:
            raise
    read_weights(proto, locate_weights(proto, origin))
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.zeros(0, np.float32), name) for name in sorted(dangling)
    )
    return load_model(proto, session.workspace.path, notes), dangling


def _tensors(proto: onnx.ModelProto) -> set[str]:
    graph = proto.graph
    names = {name for node in graph.node for name in node.output}
    names.update(value.name for value in graph.input)
    names.update(tensor.name for tensor in graph.initializer)
    names.update(sparse.values.name for sparse in graph.sparse_initializer)
    return names - {""}


def _checked(names: Any, original: Model, rewritten: Model) -> dict[str, str]:
    if names is None:
        return {}
    if not isinstance(names, Mapping) or not all(isinstance(n, str) for item in names.items() for n in item):
        raise OnnxdbgError("names must map tensor names of the original to those of the rewritten model.")
    for side, model, used in (("original", original, names), ("rewritten model", rewritten, names.values())):
        known = _tensors(model.proto)
        for name in used:
            if name not in known:
                raise OnnxdbgError(
                    f"names has {name!r}, which is no tensor of the {side}. "
                    "Its keys are the original's tensors and its values the rewritten model's."
                )
    if len(set(names.values())) < len(names):
        raise OnnxdbgError("names maps two tensors of the original to the same one. Keep only one of them.")
    return dict(names)


def _check_inputs(original: Model, rewrite: Rewrite) -> None:
    graph = rewrite.model.proto.graph
    provided = {rewrite.name_of(value.name) for value in original.proto.graph.input}
    provided.update(tensor.name for tensor in graph.initializer)
    for value in graph.input:
        if value.name not in provided:
            listed = ", ".join(repr(value.name) for value in original.proto.graph.input[:8])
            raise OnnxdbgError(
                f"The rewritten model takes the input {value.name!r}, and the original only {listed}. "
                f'If it was renamed, say so: names={{"old name": {value.name!r}}}, or --names in a shell.'
            )
