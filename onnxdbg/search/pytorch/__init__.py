"""Judges an export against the PyTorch module that it came from. docs/pytorch.md explains the method."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from onnxdbg.base.records import Step, TargetInfo, Tensor
from onnxdbg.base.status import SEVERITY
from onnxdbg.base.store import Stored
from onnxdbg.engine.found import Found, Inspector, gather, in_order
from onnxdbg.engine.results import GraphResult
from onnxdbg.engine.session import Session
from onnxdbg.graph.index import Graph
from onnxdbg.graph.load import load_model
from onnxdbg.graph.model import Model
from onnxdbg.graph.opset import fit_versions
from onnxdbg.measure.distance import measure
from onnxdbg.search.pytorch.arguments import output_values, samples_for
from onnxdbg.search.pytorch.pairing import pair
from onnxdbg.search.pytorch.recording import record
from onnxdbg.search.pytorch.results import ExportResults
from onnxdbg.search.pytorch.search import ExportSearch
from onnxdbg.search.pytorch.stages import Diagnosis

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
        search = ExportSearch(session, graph, stored, recording, pair(graph, recording), outputs)
        search.run()
        _note_reach(session, search)
        each.append(ExportResults(search, diagnoses).graph_result())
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
    return _combine(found, next_stage(model, feeds), session)


def _note_reach(session: Session, search: ExportSearch) -> None:
    if not search.names_nodes:
        session.note(
            "Only the final outputs were compared with PyTorch, since no metadata in the model ties its inner tensors "
            "to this module. To have a node named, pass the file as torch.onnx.export(..., dynamo=True) wrote it, "
            "and the very module that was exported."
        )
    elif search.pairing.translated is None:
        session.note(
            "The legacy exporter tells only the module of each node, so the export was compared with PyTorch where "
            "tensors enter and leave modules. With dynamo=True each operation is compared."
        )


def _combine(export: Found, later: Found, session: Session) -> Found:
    """A step is that of the stage where its node did worse. The final outputs are the last stage's, against PyTorch."""
    exported = {step.node: step for step in export.steps}
    steps = [_worse(step, exported.get(step.node)) for step in later.steps]
    findings = list(export.findings)
    for finding in later.findings:
        right = all(
            exported[node].verdict not in ("diverged", "unchecked")
            for node in finding.nodes
            if node in exported
        )
        against = f"{later.reference.name} running the export"
        rewritten = finding.replaced_by or session.target is session.reference
        stage = "The rewrite" if rewritten else f"The target, {later.target.name},"
        end = ", which agrees with PyTorch here." if right and finding.nodes else "."
        message = f"{finding.message}\n{stage} is at fault, judged against {against}{end}"
        findings.append(replace(finding, message=message))
    samples = [
        [_against(tensor, theirs) for tensor, theirs in zip(after, before, strict=True)]
        for after, before in zip(later.sample_outputs, export.sample_outputs, strict=True)
    ]
    shown = next((at for at, outputs in enumerate(later.sample_outputs) if outputs is later.outputs), 0)
    return replace(
        later,
        reference=export.reference,
        findings=in_order(findings, steps),
        steps=steps,
        outputs=samples[shown],
        sample_outputs=samples,
        outputs_explained=export.outputs_explained and later.outputs_explained,
    )


def _worse(later: Step, export: Step | None) -> Step:
    if export is None or _severity(export) <= _severity(later):
        return later
    return replace(
        later,
        ran=True,
        verdict=export.verdict,
        reason=f"in the export, {export.reason}",
        outputs=export.outputs,
    )


def _severity(step: Step) -> int:
    return SEVERITY.index(step.verdict) if step.ran else -1


def _against(tensor: Tensor, pytorch: Tensor) -> Tensor:
    fits = tensor.actual_shape == pytorch.expected_shape and tensor.actual_source and pytorch.expected_source
    difference = measure(pytorch.expected, tensor.actual) if fits else None
    return replace(
        tensor,
        expected_dtype=pytorch.expected_dtype,
        expected_shape=pytorch.expected_shape,
        error=None if difference is None else float("inf") if difference.nonfinite else difference.l2,
        expected_source=pytorch.expected_source,
        difference=difference,
    )
