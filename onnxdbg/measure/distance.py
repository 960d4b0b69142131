"""The distance between two arrays of one shape, in float64 and in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from onnxdbg.base.records import Difference
from onnxdbg.base.thresholds import MASK_GAP, SMALLEST_MASK
from onnxdbg.measure.precision import is_float

CHUNK = 1 << 18
HALF_MAX = 65504.0
SAFE_TO_SQUARE = 1e100  # in float64


def measure(expected: Any, actual: Any, *, masks: bool = True) -> Difference | None:
    """None where the two cannot be laid over each other. For `masks`, see `Limit`."""
    if expected is None or actual is None:
        return Difference() if expected is actual else None
    if isinstance(expected, list) or isinstance(actual, list):
        return _measure_sequences(expected, actual)
    if expected.shape != actual.shape or (expected.dtype == object) != (actual.dtype == object):
        return None
    if expected.dtype == object:
        unequal = int(np.count_nonzero(expected != actual))
        return Difference(math.sqrt(unequal / max(expected.size, 1)), float(unequal > 0), unequal)
    expected, actual = _flat(expected), _flat(actual)
    if expected.dtype == actual.dtype and np.array_equal(expected.view(np.uint8), actual.view(np.uint8)):
        return Difference()
    if expected.size != actual.size:
        return None
    with np.errstate(all="ignore"):
        if is_float(expected.dtype.name):
            return _measure_floats(expected, actual, masks)
        sums = _Sums()
        for ours, theirs in _chunks(expected, actual):
            sums.add(ours, theirs)
        # Not in float64, which cannot tell large integers apart.
        return Difference(sums.l2, sums.peak, int(np.count_nonzero(expected != actual)))


def mask_threshold(values: np.ndarray) -> float:
    """Values at or below this are an attention mask, which would drown all others in a norm."""
    if not values.size or np.fmin.reduce(values, axis=None) > -SMALLEST_MASK:
        return -math.inf
    low = np.isfinite(values) & (values <= -SMALLEST_MASK)
    if not low.any():
        return -math.inf
    mildest = float(values[low].max())
    others = np.abs(values[~low & np.isfinite(values)])
    return mildest if float(others.max(initial=0)) * MASK_GAP <= -mildest else -math.inf


def _measure_floats(expected: np.ndarray, actual: np.ndarray, masks: bool) -> Difference:
    near_limit = saturation_limit(expected.dtype)
    threshold = mask_threshold(expected) if expected.dtype.itemsize > 1 else -math.inf
    plain, masked, nonfinite = _Sums(), _Sums(), 0
    for ours, theirs in _chunks(expected, actual):
        ordinary = (np.abs(ours) < near_limit) & (ours > threshold) & np.isfinite(theirs)
        if ordinary.all():
            plain.add(ours, theirs)
            continue
        finite = np.isfinite(ours) & np.isfinite(theirs)
        extreme = np.isfinite(ours) & (np.abs(ours) >= near_limit)
        # A mask value only has to stay far out: converters turn it into -10000, -65504 or -inf.
        saturated = extreme & (theirs * np.sign(ours) >= (SMALLEST_MASK if masks else HALF_MAX))
        saturated |= masks & (ours <= min(threshold, -HALF_MAX)) & np.isin(theirs, (-HALF_MAX, -np.inf))
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)) | saturated
        nonfinite += int(np.count_nonzero(~finite & ~same))
        plain.add(ours[ordinary], theirs[ordinary])
        apart = finite & ~ordinary & ~saturated
        masked.add(ours[apart], theirs[apart])
    return Difference(max(plain.l2, masked.l2), max(plain.peak, masked.peak), nonfinite=nonfinite)


@cache
def saturation_limit(dtype: np.dtype) -> float:
    if dtype.itemsize == 1:
        return math.inf
    if dtype == np.float16:
        return 0.9 * HALF_MAX
    return 1e-3 * float(ml_dtypes.finfo(dtype).max)


class _Sums:
    """Norms and largest values, gathered chunk by chunk."""

    def __init__(self) -> None:
        self.norm = self.distance = self.largest = self.widest = 0.0
        self.count = 0

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        gap = actual - expected
        if not math.isfinite(widest := _largest(gap)):
            widest = _largest(np.nan_to_num(gap, copy=False))
        largest = _largest(expected)
        self.norm = math.hypot(self.norm, _norm(expected, largest))
        self.distance = math.hypot(self.distance, _norm(gap, widest))
        self.largest, self.widest = max(self.largest, largest), max(self.widest, widest)
        self.count += expected.size

    @property
    def l2(self) -> float:
        """Against zeros nothing is relative, so the error is then the root mean square."""
        return self.distance / (self.norm or math.sqrt(self.count or 1))

    @property
    def peak(self) -> float:
        return self.widest / (self.largest or 1)


def _largest(values: np.ndarray) -> float:
    """In size. It is NaN if any is."""
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def _norm(values: np.ndarray, largest: float) -> float:
    if not largest:
        return 0.0
    scale = 1.0 if 1 / SAFE_TO_SQUARE < largest < SAFE_TO_SQUARE else largest
    scaled = values if scale == 1 else values / scale
    return scale * math.sqrt(float(np.einsum("i,i->", scaled, scaled)))


def _flat(array: np.ndarray) -> np.ndarray:
    flat = np.ascontiguousarray(array).reshape(-1)
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def _chunks(expected: np.ndarray, actual: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for start in range(0, expected.size, CHUNK):
        part = slice(start, start + CHUNK)
        yield expected[part].astype(np.float64), actual[part].astype(np.float64)


def _measure_sequences(expected: Any, actual: Any) -> Difference | None:
    if not (isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual)):
        return None
    parts = [part for part in map(measure, expected, actual) if part is not None]
    if len(parts) < len(expected):
        return None
    return Difference(
        max((part.l2 for part in parts), default=0.0),
        max((part.peak for part in parts), default=0.0),
        sum(part.unequal for part in parts),
        sum(part.nonfinite for part in parts),
    )
