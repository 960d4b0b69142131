"""Judges an export against the PyTorch module that it came from. docs/pytorch.md explains the method."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import some
from onnxdbg.base.records import Finding, Step, TargetInfo, Tensor
from onnxdbg.base.status import SEVERITY, WRONG_OUTPUT
from onnxdbg.base.store import Stored
from onnxdbg.engine.found import Found, Inspector, gather, in_order
from onnxdbg.engine.results import GraphResult
from onnxdbg.engine.session import Session
from onnxdbg.graph.index import Graph
from onnxdbg.graph.load import load_model
from onnxdbg.graph.model import Model
from onnxdbg.graph.opset import fit_versions
from onnxdbg.measure.compare import mismatch
from onnxdbg.measure.distance import measure
from onnxdbg.search.pytorch.arguments import Program, output_values, samples_for
from onnxdbg.search.pytorch.pairing import pair
from onnxdbg.search.pytorch.recording import Recording, record
from onnxdbg.search.pytorch.results import ExportResults
from onnxdbg.search.pytorch.search import ExportSearch
from onnxdbg.search.pytorch.stages import Diagnosis

__all__ = ["compare_with_module"]

NextStage = Callable[[Model, list[dict[str, Stored]]], Found]


def compare_with_module(
    session: Session,
    reference: Any,
    source: Any,
    inputs: Any,
    shapes: Any,
    inspectors: Sequence[Inspector],
    next_stage: NextStage | None,
) -> Found:
    """`reference` is a module or an ExportedProgram.

    `next_stage` compares the export with what becomes of it, such as its conversion by a target.
    """
    session.tell("loading the model")
    program = Program.of(reference)
    model = load_model(source, session.workspace.path, session.notes)
    samples = samples_for(program, model, inputs, session.notes, shapes)
    if not program.is_captured and any(each.training for each in program.module.modules()):
        session.note(
            "The PyTorch module is in training mode. It was compared in evaluation mode, which is what an export "
            "should do, and is left as it was. Call module.eval() before you export it."
        )
    feeds = [session.workspace.store(sample.feeds) for sample in samples]
    each: list[GraphResult] = []
    diagnoses: dict[str, Diagnosis] = {}
    tied: set[str] = set()
    session.tell("running PyTorch")  # while the reference's worker loads
    recordings = [
        record(program.module, s.args, s.kwargs, s.fed, session.workspace.new_file(".bin")) for s in samples
    ]
    facts = session.reference.facts
    model = fit_versions(model, facts.get("max_opset"), facts.get("max_ir_version"), session.notes)
    for recording, stored in zip(recordings, feeds, strict=True):
        graph = Graph(model, stored)
        outputs = output_values(model, recording, session.workspace)
        search = ExportSearch(session, graph, stored, recording, pair(graph, recording), outputs)
        search.run()
        _note_reach(session, search, program)
        tied |= search.after_ties()
        each.append(ExportResults(search, diagnoses).graph_result())
    if program.is_captured:
        _check_mode(session, recordings[0], each)
    found = replace(
        gather(session, model, each, () if next_stage else inspectors),
        target=session.reference.info,
        reference=TargetInfo("pytorch", str(torch.__version__), "float32"),
    )
    if next_stage is None:
        return found
    if any(t.actual_dtype is None for one in each for t in one.outputs):
        note = "The export does not run on onnxruntime, so nothing that comes after it was tried."
        return replace(found, notes=[*found.notes, note])
    return _combine(found, next_stage(model, feeds), session, tied)


def _check_mode(session: Session, recording: Recording, each: Sequence[GraphResult]) -> None:
    """A traced or exported program keeps the mode that it was made in, and eval() does not change that."""
    if call := next((call for call in recording.calls if call.trains), None):
        text = (
            f"The PyTorch reference runs {call.name} in training mode, which a captured program cannot leave. "
            "Call module.eval() before you trace or export it, or pass the torch.nn.Module itself."
        )
        if any(one.findings for one in each):
            raise OnnxdbgError(f"{text} As it is, the export's differences from it say nothing.")
        session.note(text)


def _note_reach(session: Session, search: ExportSearch, program: Program) -> None:
    if search.ties:
        where = search.graph.labels(sorted({search.graph.producer[name] for name in search.ties}))
        session.note(
            f"Among equal values, {where} picks others than PyTorch does. Both are right, so the outputs "
            "are compared as if both had made the same choice."
        )
    if isinstance(program.module, torch.jit.ScriptModule):
        session.note(
            "TorchScript hides the module's submodules and lines, so few tensors inside the export can be compared. "
            "To have a single node named, pass the torch.nn.Module that it was made from."
        )
    elif not search.names_nodes:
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


def _combine(export: Found, later: Found, session: Session, tied: Collection[str]) -> Found:
    """A step is that of the stage where its node did worse.

    The final outputs are the last stage's, against PyTorch. Those that are `tied` stay against the export.
    """
    exported = {step.node: step for step in export.steps}
    samples = [
        [t if t.name in tied else _against(t, theirs) for t, theirs in zip(after, before, strict=True)]
        for after, before in zip(later.sample_outputs, export.sample_outputs, strict=True)
    ]
    findings, withdrawn = list(export.findings), set[str]()
    for finding in later.findings:
        outputs = samples[finding.sample]
        agrees = all(t.actual_dtype and t.name not in tied for t in outputs) and not mismatch(*outputs)
        rewritten = finding.replaced_by or session.target is session.reference
        stage = "The rewrite" if rewritten else f"The target, {later.target.name},"
        if (at := _same_fault(export.findings, finding, agrees)) is not None:
            remark = f"{stage} differs from onnxruntime at {some(finding.nodes) or 'the outputs'}"
            remark += (
                ", and gives PyTorch's outputs, so the fault may be onnxruntime's."
                if agrees
                else " too, so check it again once the export is right."
            )
            findings[at] = replace(findings[at], message=f"{findings[at].message}\n{remark}")
            withdrawn.update(finding.nodes)
            continue
        right = all(
            exported[node].verdict not in ("diverged", "unchecked")
            for node in finding.nodes
            if node in exported
        )
        against = f"{later.reference.name} running the export"
        end = ", which agrees with PyTorch here." if right and finding.nodes else "."
        message = f"{finding.message}\n{stage} is at fault, judged against {against}{end}"
        findings.append(replace(finding, message=message))
    withdrawn -= {node for finding in findings[len(export.findings) :] for node in finding.nodes}
    steps = [_worse(step, exported.get(step.node), step.node in withdrawn) for step in later.steps]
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


def _same_fault(export: Sequence[Finding], later: Finding, agrees_with_pytorch: bool) -> int | None:
    """The export's finding that a later one only repeats. Where the export is wrong, it is no measure for a target."""
    wrong = [at for at, each in enumerate(export) if each.kind in WRONG_OUTPUT and later.kind in WRONG_OUTPUT]
    shared = [at for at in wrong if not set(export[at].nodes).isdisjoint(later.nodes)]
    return next(iter(shared or (wrong if agrees_with_pytorch else ())), None)


def _worse(later: Step, export: Step | None, withdrawn: bool) -> Step:
    if export is None or (_severity(export) <= _severity(later) and not withdrawn):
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
