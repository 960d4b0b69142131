"""The check of a repair: a `diff` of the original against the repaired model on the target."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnxdbg
from onnxdbg.api.report import Report
from onnxdbg.graph.model import Model
from onnxdbg.repairing.runs import Runs, Values


def check(
    runs: Runs, original: Model, repaired: Model, samples: Sequence[Values], given: Mapping[str, Any]
) -> Report:
    """`given` are keywords of the user's own `diff`."""
    runs.tell("checking the repaired model")
    runs.release()
    keywords: dict[str, Any] = dict(
        given, reference=runs.reference, progress=False, converted=None if repaired is original else repaired
    )
    if keywords["names"]:  # a restored tensor has its old name again
        graph = repaired.proto.graph
        kept = {value.name for value in graph.input} | {name for node in graph.node for name in node.output}
        keywords["names"] = {old: new for old, new in keywords["names"].items() if new in kept}
    target = None if runs.target is runs.reference else runs.target
    arrays = [{name: value.read() for name, value in feeds.items()} for feeds in samples]
    report = onnxdbg.diff(original, arrays, target, **keywords)
    report._request = None
    return report


def clear_corrected(report: Report, corrected: Collection[tuple[str, str]]) -> None:
    """Drop each finding, given as (node, kind), that the very next node of its edit puts right.

    The node alone is still wrong, and a search finds it again, but nothing outside the edit sees that.
    """
    cleared = [
        one
        for one in report.findings
        if len(one.replaced_by) == 1 and (one.replaced_by[0], one.kind) in corrected
    ]
    if not cleared:
        return
    report.findings = [one for one in report.findings if one not in cleared]
    blamed = {node for one in report.findings for node in one.nodes}
    for finding in cleared:
        for step in (report.step(node) for node in finding.nodes if node not in blamed):
            step.verdict, step.reason = (
                "match",
                f"the target gives it a wrong {finding.kind}, which the edit puts right",
            )
    if not report.findings:
        report.status = "match" if report.coverage == 1 and not report._unexplained else "inconclusive"
