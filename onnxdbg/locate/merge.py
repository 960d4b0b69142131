"""One verdict for each node from several samples, or from several passes through a loop."""

from __future__ import annotations

from collections.abc import Sequence

from onnxdbg.locate.verdicts import KNOWN, Verdicts
from onnxdbg.records import Finding, Step

_GRAVITY = {"match": 1, "tolerated": 2, "inherited": 3, "unchecked": 4, "diverged": 5}


def merge(each: Sequence[Verdicts]) -> Verdicts:
    """The tensors shown are those of the first run with a finding, unless another is graver for a node."""
    shown = next((one for one in each if one.findings), each[0])
    steps = {step.node: step for step in shown.steps}
    findings: dict[tuple[str, ...], Finding] = {}
    for one in each:
        for step in one.steps:
            if _gravity(step) > _gravity(steps[step.node]):
                steps[step.node] = step
        for finding in one.findings:
            findings.setdefault((finding.kind, *finding.nodes), finding)
    explained = all(one.outputs_explained for one in each)
    return Verdicts(list(steps.values()), list(findings.values()), shown.outputs, explained, shown.inputs)


def culprits(each: Sequence[Verdicts]) -> set[str]:
    return {node for one in each for finding in one.findings for node in finding.nodes}


def _gravity(step: Step) -> int:
    return _GRAVITY[step.verdict] if step._ran and step.reason != KNOWN else 0
