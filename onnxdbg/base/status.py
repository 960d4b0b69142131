"""The status of a report, which is decided here and nowhere else, and the verdicts and kinds behind it."""

from __future__ import annotations

import math
from collections.abc import Sized
from typing import Literal

Status = Literal["match", "diverged", "inconclusive"]
Verdict = Literal["match", "tolerated", "inherited", "unchecked", "diverged"]
SEVERITY: tuple[Verdict, ...] = ("match", "tolerated", "inherited", "unchecked", "diverged")  # best first

# The kinds of finding. A user's inspector adds a kind of its own name.
FAILURES = ("unsupported", "error", "crash", "timeout")  # these leave no values
WRONG_OUTPUT = ("dtype", "shape", "nonfinite", "values")
ACCURACY = "accuracy"  # the final outputs are beyond max_error
KINDS = (*FAILURES, *WRONG_OUTPUT, ACCURACY)


def decide_status(findings: Sized, coverage: float, unexplained: bool, final_error: float | None) -> Status:
    """A match needs no finding, every node checked, and final outputs that were compared and accounted for."""
    if findings:
        return "diverged"
    limit_unchecked = final_error is not None and math.isnan(final_error)
    return "inconclusive" if coverage < 1 or unexplained or limit_unchecked else "match"
