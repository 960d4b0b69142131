"""An assertion for a converter's or a model's own tests."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from onnxdbg.api.diff import diff
from onnxdbg.gate.baseline import read_baseline
from onnxdbg.gate.reports import check_share, decide

if TYPE_CHECKING:
    from onnxdbg.api.report import Report

__all__ = ["assert_matches"]


def assert_matches(
    model: Any,
    inputs: Any = None,
    target: Any = None,
    *,
    min_coverage: float = 1.0,
    accept: Any = None,
    **options: Any,
) -> Report:
    """Check the dtype, shape and values of every node, and fail with the short report.

    An inconclusive run fails too, unless its only flaw is a coverage below 1 that reaches `min_coverage`.
    `accept` is an earlier report, its `to_dict()`, or the path of a saved one or of its JSON. Its findings and
    unchecked nodes no longer fail, and a finding that has gone gives a warning and a note.
    Other keywords go to `onnxdbg.diff`. The report is returned, or is the `report` of the AssertionError.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    share, baseline = check_share(min_coverage), read_baseline(accept, "diff")
    report = diff(model, inputs, target, **{"progress": False, **options})
    decision = decide(report, baseline, share)
    if decision.status == "match":
        if decision.gone:
            report = replace(report, notes=[*report.notes, *decision.gone])
            warnings.warn(str(decision), stacklevel=2)
        return report
    is_plain = baseline is None and report.status == "diverged"
    error: Any = AssertionError(str(report) if is_plain else f"{report}\n\n{decision}")
    error.report = report
    raise error
