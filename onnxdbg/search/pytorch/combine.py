"""One report from two stages: the export against PyTorch, and what comes after it against the export."""

from __future__ import annotations

from dataclasses import replace

from onnxdbg.base.records import Result, Step, Tensor
from onnxdbg.engine.session import Session
from onnxdbg.measure.distance import measure

_SEVERITY = {"match": 0, "tolerated": 1, "inherited": 2, "unchecked": 3, "diverged": 4}


def combine(export: Result, later: Result, session: Session) -> Result:
    """A step is that of the stage where its node did worse. The final outputs are the last stage's, against PyTorch."""
    exported = {step.node: step for step in export.steps}
    steps = [_worse(step, exported.get(step.node)) for step in later.steps]
    for finding in later.findings:
        right = all(
            exported[node].verdict not in ("diverged", "unchecked")
            for node in finding.nodes
            if node in exported
        )
        against = f"{later.reference.name} running the export"
        rewritten = finding.replaced_by or session.target is session.reference
        stage = "The rewrite" if rewritten else f"The target, {later.target.name},"
        finding.message += f"\n{stage} is at fault, judged against {against}" + (
            ", which agrees with PyTorch here." if right and finding.nodes else "."
        )
    order = {step.node: at for at, step in enumerate(steps)}
    findings = sorted(
        [*export.findings, *later.findings], key=lambda each: order[each.nodes[0]] if each.nodes else -1
    )
    ran = [step for step in steps if step._ran and step.op_type != "Constant"]
    samples = [
        [_against(tensor, theirs) for tensor, theirs in zip(after, before, strict=True)]
        for after, before in zip(later._sample_outputs, export._sample_outputs, strict=True)
    ]
    shown = next((at for at, outputs in enumerate(later._sample_outputs) if outputs is later.outputs), 0)
    return replace(
        later,
        status="diverged" if findings else later.status if export.ok else "inconclusive",
        reference=export.reference,
        coverage=sum(step.verdict != "unchecked" for step in ran) / len(ran) if ran else later.coverage,
        findings=findings,
        steps=steps,
        outputs=samples[shown],
        _sample_outputs=samples,
        _unexplained=export._unexplained or later._unexplained,
    )


def _worse(later: Step, export: Step | None) -> Step:
    if export is None or _SEVERITY[export.verdict] <= _SEVERITY[later.verdict]:
        return later
    return replace(
        later, verdict=export.verdict, reason=f"in the export, {export.reason}", outputs=export.outputs
    )


def _against(tensor: Tensor, pytorch: Tensor) -> Tensor:
    fits = tensor.actual_shape == pytorch.expected_shape and tensor._actual and pytorch._expected
    difference = measure(pytorch.expected, tensor.actual) if fits else None
    return replace(
        tensor,
        expected_dtype=pytorch.expected_dtype,
        expected_shape=pytorch.expected_shape,
        error=None if difference is None else float("inf") if difference.nonfinite else difference.l2,
        _expected=pytorch._expected,
        _difference=difference,
    )
