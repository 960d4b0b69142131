"""The facts and phrases that the text and HTML summaries share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from onnxdbg.records import Finding, Result, Shape, Step


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def type_text(dtype: str | None, shape: Shape | None) -> str:
    """Such as `int64[3,4]`."""
    if dtype is None:
        return "not measured"
    return dtype if shape is None or dtype == "none" else f"{dtype}[{','.join(map(str, shape))}]"


def headline(result: Result) -> str:
    """Such as `Diverged on tvm 0.25.0.post1: 1 fault in 5 nodes (3 match, 1 inherited)`."""
    verdicts = Counter(step.verdict for step in result.steps)
    others = [f"{verdicts[v]:,} {v}" for v in ("match", "inherited", "tolerated", "unchecked") if verdicts[v]]
    distinct = len(repeats(result))
    faults = count(distinct, "fault") if distinct else "no fault"
    if distinct < len(result.findings):
        faults += f" at {len(result.findings):,} places"
    target = f"{result.target.name} {result.target.version}".strip()
    if result.target.precision != "float32":
        target += f" in {result.target.precision}"
    text = f"{result.status.capitalize()} on {target}: {faults} in {count(len(result.steps), 'node')}"
    return f"{text} ({', '.join(others)})" if others else text


def repeats(result: Result) -> list[list[Finding]]:
    """Findings in graph order, with the repeats of each fault together."""
    groups: dict[object, list[Finding]] = {}
    for finding in result.findings:
        groups.setdefault(finding._repeat_key or id(finding), []).append(finding)
    return list(groups.values())


def title(finding: Finding) -> str:
    """Such as `n0 (TopK), output "i": dtype`."""
    nodes = some([f"{node} ({op})" for node, op in zip(finding.nodes, finding.op_types, strict=False)], 9)
    output = f', output "{finding.tensor}"' if finding.tensor else ""
    iteration = "" if finding.iteration is None else f", iteration {finding.iteration}"
    sample = f", sample {finding.sample}" if finding.sample else ""
    return f"{nodes or 'The whole model'}{output}{iteration}{sample}: {finding.kind}"


def unchecked(result: Result) -> dict[str, list[Step]]:
    """Steps that were not compared, by reason."""
    groups: dict[str, list[Step]] = {}
    for step in result.steps:
        if step.verdict == "unchecked":
            groups.setdefault(step.reason, []).append(step)
    return groups
