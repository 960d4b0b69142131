"""Quantized values that are one step off."""

from __future__ import annotations

import numpy as np

from onnxdbg.base.thresholds import FEW_CODES, MOST_CODE_BIAS


def is_rounding_of_codes(actual: np.ndarray, expected: np.ndarray, share: float = 1.0) -> bool:
    """At most `share` of the codes are off, each by one step, and not mostly in one direction."""
    steps = actual.astype(np.int64) - expected.astype(np.int64)
    count = np.count_nonzero(steps)
    unbiased = abs(steps.sum()) <= max(FEW_CODES, MOST_CODE_BIAS * steps.size)
    return bool(
        np.abs(steps).max(initial=0) <= 1 and unbiased and count <= max(FEW_CODES, share * steps.size)
    )
