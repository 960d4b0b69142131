"""The table of tolerance rules. Within a scope, the first rule that explains a difference decides.

A new rule is one row. Its check can stand in this file, or with its family in `spec`, `rounding` or `fused`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.tolerance import fused, noise, rounding, spec


class Scope(Enum):
    """What a rule is asked about."""

    NODE = auto()  # a NodeMismatch: one node differs, on the very same inputs
    DRIFT = auto()  # a NodeMismatch: one node is right, and differs because its inputs were rounded
    GROUP = auto()  # a GroupMismatch: is the output of several nodes that ran together within rounding?
    FUSED = auto()  # a GroupMismatch: it is not, no smaller group shows it, and it may still be no fault


@dataclass(frozen=True)
class Rule:
    """`check` returns a sentence that explains the difference, a Decision, or None."""

    name: str
    scope: Scope
    check: Callable[[Any], str | Decision | None]
    by_size: bool = (
        False  # it judges how large an error may be, which a user's `tolerance=` does in its place
    )


RULES = (
    # What the specification leaves open
    Rule("random_values", Scope.NODE, spec.random_values),
    Rule("unsorted_top_k", Scope.NODE, spec.unsorted_top_k),
    Rule("nan_through_comparison", Scope.NODE, spec.nan_through_comparison),
    Rule("cast_out_of_range", Scope.NODE, spec.cast_out_of_range),
    Rule("after_cast_out_of_range", Scope.NODE, spec.after_cast_out_of_range),
    Rule("integer_overflow", Scope.NODE, spec.integer_overflow),
    Rule("unused_dropout_mask", Scope.NODE, spec.unused_dropout_mask),
    Rule("clamped_slice_bound", Scope.NODE, spec.clamped_slice_bound),
    # Flips: rounding puts a value on the other side of a boundary
    Rule("near_tie", Scope.NODE, rounding.near_tie),
    Rule("requantized", Scope.NODE, rounding.requantized),
    Rule("saturated", Scope.NODE, rounding.saturated),
    Rule("flip_on_rounded_inputs", Scope.DRIFT, rounding.flip_on_rounded_inputs),
    # Rounding that is larger than the limit, for a reason
    Rule("too_small_to_hold", Scope.NODE, rounding.too_small_to_hold, by_size=True),
    Rule("within_error_bound", Scope.NODE, rounding.within_error_bound, by_size=True),
    Rule("flip", Scope.NODE, rounding.flip),
    Rule("ill_conditioned", Scope.NODE, rounding.ill_conditioned, by_size=True),
    Rule("inexact_reference", Scope.NODE, rounding.inexact_reference, by_size=True),
    # Several nodes together
    Rule("group_error_bound", Scope.GROUP, noise.within_error_bound, by_size=True),
    Rule("group_noise", Scope.GROUP, noise.within_noise),
    Rule("merged_quantization", Scope.FUSED, fused.merged_quantization),
    Rule("reference_overflows", Scope.FUSED, fused.reference_overflows),
    Rule("magnified_rounding", Scope.FUSED, fused.magnified_rounding),
)


def explain(scope: Scope, subject: Any) -> Decision | None:
    """The decision of the first rule that has one."""
    by_size = subject.trace.session.tolerance is None
    with np.errstate(all="ignore"):
        for rule in RULES:
            if rule.scope is scope and (by_size or not rule.by_size) and (found := rule.check(subject)):
                return Reason.BY_RULE(found) if isinstance(found, str) else found
    return None
