"""An assertion for a converter's own tests."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING, Any

import onnxdbg
from onnxdbg.errors import OnnxdbgError

if TYPE_CHECKING:
    from onnxdbg.report import Report

__all__ = ["assert_matches"]


def assert_matches(
    model: Any, inputs: Any = None, target: Any = None, *, min_coverage: float = 1.0, **options: Any
) -> Report:
    """Check the dtype, shape and values of every node, and fail with the short report.

    An inconclusive run fails too, unless its only flaw is a coverage below 1 that reaches `min_coverage`.
    Other keywords go to `onnxdbg.diff`. The report is returned, or is the `report` of the AssertionError.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    if isinstance(min_coverage, bool) or not isinstance(min_coverage, Real) or not 0 <= min_coverage <= 1:
        raise OnnxdbgError(f"min_coverage is a share of the nodes, from 0 to 1, not {min_coverage!r}.")
    report: Report = onnxdbg.diff(model, inputs, target, **{"progress": False, **options})
    if report.ok:
        return report
    message = str(report)
    if report.status == "inconclusive":
        if report._unexplained:
            message += "\n\n  The final outputs are not known to match, which no min_coverage excuses."
        elif report.coverage < 1 and report.coverage >= min_coverage:
            return report
        elif report.coverage < 1:
            message += f"\n\n  Coverage is {report.coverage:.4g}, and min_coverage is {min_coverage:g}."
    error = AssertionError(message)
    error.report = report
    raise error
