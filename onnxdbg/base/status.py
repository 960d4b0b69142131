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


def decide_status(
    findings: Sized, coverage: float, *, gave_outputs: bool, unproven: bool, final_error: float | None
) -> Status:
    """A match needs no finding, every node checked, and final outputs that were compared and accounted for.

    `gave_outputs` is read from the outputs themselves, so no rule of a search can excuse a run that failed.
    """
    if findings:
        return "diverged"
    limit_unchecked = final_error is not None and math.isnan(final_error)
    return (
        "match" if coverage >= 1 and gave_outputs and not unproven and not limit_unchecked else "inconclusive"
    )
