"""Telling an attention mask, which only has to stay far out, from negative values that overflow."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxdbg.base.records import Tensor
from onnxdbg.base.thresholds import MASK_LEVEL_WIDTH, MOST_MASK_LEVELS
from onnxdbg.measure.distance import HALF_MAX, SMALLEST_MASK, mask_threshold


def with_masks_of(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """`actual`, with the original's mask wherever it has a milder or an infinite one."""
    return np.where(_masked(expected) & (actual <= -SMALLEST_MASK), expected, actual)


def count_overflows(tensor: Tensor) -> Tensor:
    """The inspectors take any huge negative number for a mask, which here could hide an overflow."""
    difference = tensor.difference
    if difference is None or difference.nonfinite or tensor.expected_dtype not in ("float32", "float64"):
        return tensor
    lost = np.isneginf(tensor.actual)
    if not lost.any() or not (count := np.count_nonzero(lost & np.isfinite(tensor.expected))):
        return tensor
    return replace(tensor, error=np.inf, difference=replace(difference, nonfinite=int(count)))


def _masked(values: np.ndarray) -> np.ndarray:
    far = np.asarray(np.isfinite(values) & (values <= min(mask_threshold(values), -HALF_MAX)))
    levels = np.unique(np.rint(np.log(-values[far].astype(np.float64)) / MASK_LEVEL_WIDTH))
    return far if len(levels) <= MOST_MASK_LEVELS else np.zeros_like(far)
