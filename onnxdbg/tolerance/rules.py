"""The table of tolerance rules. Within a scope, the first rule that explains a difference decides.

A new rule is one row. Its check can stand in this file, or with its family in another of this folder.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from onnxdbg.base.records import Tensor
from onnxdbg.base.thresholds import RETEST_FACTOR, WIDEST_USEFUL_BOUND
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.tolerance import fused, noise, rounding, spec
from onnxdbg.tolerance.mismatch import is_misshapen
from onnxdbg.tolerance.retest import passes_retest


class Scope(Enum):
    """What a rule is asked about."""

    NODE = auto()  # a NodeMismatch: one node differs, on the very same inputs
    TEXT = auto()  # the same, for an output of strings
    GROUP = auto()  # a GroupMismatch: is the output of several nodes that ran together within rounding?
    FUSED = auto()  # a FusedMismatch: it is not, no smaller group shows it, and it may still be no fault


@dataclass(frozen=True)
class Rule:
    """`check` returns a sentence that explains the difference, a Decision, or None.

    It must bound what it explains, in size or to certain elements.
    """

    name: str
    scope: Scope
    check: Callable[[Any], str | Decision | None]
    # It judges how large an error may be, which a user's `tolerance=` does in its place.
    by_size: bool = False
    # Its bound can be too wide to be of use, so a large error also needs a retest on kinder inputs.
    retest: bool = False


RULES = (
    # What the specification leaves open
    Rule("random_values", Scope.NODE, spec.random_values),
    Rule("unsorted_top_k", Scope.NODE, spec.unsorted_top_k),
    Rule("unsorted_boxes", Scope.NODE, spec.unsorted_boxes),
    Rule("scatter_to_one_place", Scope.NODE, spec.scatter_to_one_place),
    Rule("max_pool_ties", Scope.NODE, spec.max_pool_ties),
    Rule("nan_through_comparison", Scope.NODE, spec.nan_through_comparison),
    Rule("cast_out_of_range", Scope.NODE, spec.cast_out_of_range),
    Rule("after_cast_out_of_range", Scope.NODE, spec.after_cast_out_of_range),
    Rule("integer_overflow", Scope.NODE, spec.integer_overflow),
    Rule("unused_dropout_mask", Scope.NODE, spec.unused_dropout_mask),
    Rule("clamped_slice_bound", Scope.NODE, spec.clamped_slice_bound),
    Rule("wide_shift", Scope.NODE, spec.wide_shift),
    Rule("float_as_text", Scope.TEXT, spec.float_as_text),
    # Flips: rounding puts a value on the other side of a boundary
    Rule("near_tie", Scope.NODE, rounding.near_tie),
    Rule("requantized", Scope.NODE, rounding.requantized),
    Rule("saturated", Scope.NODE, rounding.saturated),
    # Rounding that is larger than the limit, for a reason
    Rule("too_small_to_hold", Scope.NODE, rounding.too_small_to_hold, by_size=True, retest=True),
    Rule("within_error_bound", Scope.NODE, rounding.within_error_bound, by_size=True),
    Rule("large_offset", Scope.NODE, rounding.large_offset, by_size=True, retest=True),
    Rule("constant_rows", Scope.NODE, rounding.constant_rows, by_size=True, retest=True),
    Rule("flip", Scope.NODE, rounding.flip),
    Rule("ill_conditioned", Scope.NODE, rounding.ill_conditioned, by_size=True, retest=True),
    Rule("inexact_reference", Scope.NODE, rounding.inexact_reference, by_size=True),
    # Several nodes together
    Rule("group_error_bound", Scope.GROUP, noise.within_error_bound, by_size=True),
    Rule("group_noise", Scope.GROUP, noise.within_noise),
    Rule("merged_quantization", Scope.FUSED, fused.merged_quantization),
    Rule("fused_cast_out_of_range", Scope.FUSED, fused.fused_cast_out_of_range),
    Rule("reference_overflows", Scope.FUSED, fused.reference_overflows),
    Rule("magnified_rounding", Scope.FUSED, fused.magnified_rounding),
    Rule("fused_offset", Scope.FUSED, fused.fused_offset, by_size=True, retest=True),
)


def explain(scope: Scope, subject: Any) -> Decision | None:
    """The decision of the first rule that has one. It is `unchecked` where a rule needs a retest and gets none.

    Rules are about values. None is ever asked about a wrong dtype or shape, so none can excuse one.
    """
    if is_misshapen(subject.tensor):
        return None
    by_size, undecided = subject.trace.session.tolerance is None, None
    with np.errstate(all="ignore"):
        for rule in RULES:
            if (
                rule.scope is not scope
                or (rule.by_size and not by_size)
                or not (found := rule.check(subject))
            ):
                continue
            passes = (
                passes_retest(subject.trace, subject.run.rerun, subject.nodes, subject.tensor.name)
                if rule.retest and _is_large(subject.tensor)
                else True
            )
            if passes:
                return Reason.BY_RULE(found) if isinstance(found, str) else found
            if passes is None:
                undecided = undecided or Reason.NO_USEFUL_BOUND(found)
    return undecided


def _is_large(tensor: Tensor) -> bool:
    assert tensor.limit
    return tensor.error is None or tensor.error > min(RETEST_FACTOR * tensor.limit.l2, WIDEST_USEFUL_BOUND)
