"""One report from two stages: the export against PyTorch, and what comes after it against the export."""

from __future__ import annotations

from dataclasses import replace

from onnxdbg.base.records import Step, Tensor
from onnxdbg.base.status import SEVERITY
from onnxdbg.engine.found import Found, in_order
from onnxdbg.engine.session import Session
from onnxdbg.measure.distance import measure


def combine(export: Found, later: Found, session: Session) -> Found:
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
