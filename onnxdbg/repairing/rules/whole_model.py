"""Changes that concern the model as a whole: its declared types, and its opset."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model, subgraphs, walk
from onnxdbg.graph.ops import find_schema
from onnxdbg.graph.opset import STANDARD, fit_versions
from onnxdbg.graph.order import sort_and_name
from onnxdbg.repairing.builder import NotApplicableError, require

OLDEST_OPSET = 11
COMMON_OPSETS = (21, 19, 17, 13, 11)  # at which converters tend to stop
MOST_OPSETS = 4


@dataclass(frozen=True)
class ModelRule:
    """`change` returns a new model, or raises NotApplicableError."""

    name: str
    description: str
    change: Callable[[Model], Model]


def _without_value_info(model: Model) -> Model:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    for graph in (
        proto.graph,
        *(body for node in walk(proto.graph.node) for body in subgraphs(node).values()),
    ):
        del graph.value_info[:]
    require(proto != model.proto)
    return Model(proto, model.weights)


DROP_VALUE_INFO = ModelRule(
    "drop-value-info", "Drops the declared types of inner tensors.", _without_value_info
)


def other_opsets(graph: Graph, ops: Collection[str], newest: int) -> Iterator[ModelRule]:
    """The nearest opsets in which one of `ops` has another form or, for no operator, common older ones."""
    versions = [version for version in COMMON_OPSETS if version < graph.opset]
    if ops:
        forms = {tuple(_form(op, graph.opset) for op in ops)}
        versions = []
        for version in sorted(
            range(OLDEST_OPSET, newest + 1), key=lambda version: abs(version - graph.opset)
        ):
            form = tuple(_form(op, version) for op in ops)
            if all(form) and form not in forms:
                forms.add(form)
                versions.append(version)
    for version in versions[:MOST_OPSETS]:
        description = f"Converts the model from opset {graph.opset} to {version}."
        yield ModelRule("opset", description, partial(_in_opset, version))


def _form(op: str, opset: int) -> tuple[str, ...]:
    """Most releases of an operator only add types, and converters treat those alike."""
    known = find_schema(op, opset)
    return (op, *(one.name for one in known.inputs), "", *sorted(known.attributes)) if known else ()


def _in_opset(version: int, model: Model) -> Model:
    ours = [one for one in model.proto.opset_import if one.domain in STANDARD]
    ir_version = max(4, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)]))
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    try:
        if ours and version < ours[0].version:
            proto = fit_versions(Model(proto), version, ir_version, []).proto
        else:
            require(ours and not proto.functions)
            converted = onnx.version_converter.convert_version(proto, version)
            proto.graph.CopyFrom(converted.graph)
            next(one for one in proto.opset_import if one.domain in STANDARD).version = version
            proto.ir_version = max(proto.ir_version, ir_version)
            sort_and_name(proto)
    except (
        OnnxdbgError,
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ):
        raise NotApplicableError from None
    # The converter fills in inferred types, which would change what the model declares.
    for field in ("input", "output", "value_info"):
        del getattr(proto.graph, field)[:]
        getattr(proto.graph, field).extend(getattr(model.proto.graph, field))
    return Model(proto, model.weights)
