"""Judges an export against the PyTorch module that it came from. docs/pytorch.md explains the method."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from onnxdbg.base.records import TargetInfo
from onnxdbg.base.store import Stored
from onnxdbg.engine.found import Found, Inspector, gather
from onnxdbg.engine.results import GraphResult
from onnxdbg.engine.session import Session
from onnxdbg.graph.index import Graph
from onnxdbg.graph.load import load_model
from onnxdbg.graph.model import Model
from onnxdbg.graph.opset import fit_versions
from onnxdbg.search.pytorch.arguments import output_values, samples_for
from onnxdbg.search.pytorch.combine import combine
from onnxdbg.search.pytorch.pairing import pair
from onnxdbg.search.pytorch.recording import record
from onnxdbg.search.pytorch.search import Search
from onnxdbg.search.pytorch.stages import Diagnosis
from onnxdbg.search.pytorch.verdicts import graph_result

__all__ = ["compare_with_module"]

NextStage = Callable[[Model, list[dict[str, Stored]]], Found]


def compare_with_module(
    session: Session,
    module: torch.nn.Module,
    source: Any,
    inputs: Any,
    shapes: Any,
    inspectors: Sequence[Inspector],
    next_stage: NextStage | None,
) -> Found:
    """`next_stage` compares the export with what becomes of it, such as its conversion by a target."""
    session.tell("loading the model")
    module = getattr(module, "_orig_mod", module)  # what torch.compile wrapped
    model = load_model(source, session.workspace.path, session.notes)
    samples = samples_for(module, model, inputs, session.notes, shapes)
    if any(each.training for each in module.modules()):
        session.note(
            "The PyTorch module is in training mode. It was compared in evaluation mode, which is what an export "
            "should do, and is left as it was. Call module.eval() before you export it."
        )
    feeds = [session.workspace.store(sample.feeds) for sample in samples]
    each: list[GraphResult] = []
    diagnoses: dict[str, Diagnosis] = {}
    session.tell("running PyTorch")  # while the reference's worker loads
    recordings = [
        record(module, s.args, s.kwargs, s.fed, session.workspace.new_file(".bin")) for s in samples
    ]
    facts = session.reference.facts
    model = fit_versions(model, facts.get("max_opset"), facts.get("max_ir_version"), session.notes)
    for recording, stored in zip(recordings, feeds, strict=True):
        graph = Graph(model, stored)
        outputs = output_values(model, recording, session.workspace)
        search = Search(session, graph, stored, recording, pair(graph, recording), outputs)
        search.run()
        _note_reach(session, search)
        each.append(graph_result(search, diagnoses))
    found = replace(
        gather(session, model, each, () if next_stage else inspectors),
        target=session.reference.info,
        reference=TargetInfo("pytorch", str(torch.__version__), "float32"),
    )
    if next_stage is None:
        return found
    if any(tensor.actual_dtype is None for one in each for tensor in one.outputs):
        note = "The export does not run on onnxruntime, so nothing that comes after it was tried."
        return replace(found, notes=[*found.notes, note])
    return combine(found, next_stage(model, feeds), session)


def _note_reach(session: Session, search: Search) -> None:
    if not search.names_nodes:
        session.note(
            "Only the final outputs were compared with PyTorch, since no metadata in the model ties its inner tensors "
            "to this module. To have a node named, pass the file as torch.onnx.export(..., dynamo=True) wrote it, "
            "and the very module that was exported."
        )
    elif search.pairs.translated is None:
        session.note(
            "The legacy exporter tells only the module of each node, so the export was compared with PyTorch where "
            "tensors enter and leave modules. With dynamo=True each operation is compared."
        )
