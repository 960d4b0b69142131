"""The parts of a tensor that differ greatly in size, such as a detector's boxes and its scores.

One norm over the whole tensor sees only the largest part, so each is measured against its own size.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxdbg.base.phrases import some
from onnxdbg.base.thresholds import (
    LEAST_PART_ELEMENTS,
    LONG_SLICE,
    MAX_ERROR,
    NEXT_TO_NOTHING,
    PART_GAP,
    PART_SPAN,
    WIDEST_ROW,
)
from onnxdbg.measure.distance import CHUNK, mask_threshold, measure, saturation_limit
from onnxdbg.measure.precision import FLOAT32, Precision, is_real_float


@dataclass(frozen=True, eq=False)
class Part:
    """Some slices along one axis. With no axis, it is some elements of the flattened tensor."""

    axis: int | None
    indices: np.ndarray
    whole_size: float  # the largest magnitude in the whole tensor

    def of(self, array: np.ndarray) -> np.ndarray:
        return np.take(array, self.indices, self.axis)

    def floor(self, precision: Precision = FLOAT32) -> float:
        """The size below which a part is next to nothing: beside the whole tensor, and also beside 1."""
        return min(NEXT_TO_NOTHING, self.whole_size * precision.rounding / MAX_ERROR)

    def error(self, expected: np.ndarray, actual: np.ndarray, precision: Precision = FLOAT32) -> float:
        """Its relative L2 error, given the whole tensors and the precision that computed `actual`."""
        return error_above(self.floor(precision), self.of(expected), self.of(actual))

    def __str__(self) -> str:
        """Such as `[:, 4:84]`."""
        runs = np.split(self.indices, np.flatnonzero(np.diff(self.indices) > 1) + 1)
        spans = some([f"{run[0]}:{run[-1] + 1}" if run.size > 1 else str(run[0]) for run in runs], 3)
        spans = f"({spans})" if len(runs) > 1 else spans
        return f".flat[{spans}]" if self.axis is None else f"[{':, ' * self.axis}{spans}]"


def split(expected: Any) -> list[Part]:
    """The parts along each axis. There are none if the values are all of one kind, or are not floats."""
    if not isinstance(expected, np.ndarray) or not is_real_float(expected.dtype) or not expected.size:
        return []
    sizes = _magnitudes(expected)
    if not (largest := float(sizes.max())):
        return []
    squares, held = np.square(sizes / largest, out=sizes), sizes > 0
    parts = []
    for axis, length in enumerate(expected.shape):
        if length > 1:
            others = tuple(other for other in range(expected.ndim) if other != axis)
            groups = _by_size(squares.sum(others), held.sum(others), expected.size // length >= LONG_SLICE)
            parts += [Part(axis, group, largest) for group in groups]
    if not parts and max(expected.shape, default=0) * LONG_SLICE > expected.size:
        groups = _runs(squares.reshape(-1), held.reshape(-1)) or _interleaved(squares, held)
        parts = [Part(None, indices, largest) for indices in groups]
    return parts


def _runs(squares: np.ndarray, held: np.ndarray) -> list[np.ndarray]:
    """In a flattened tensor, a few large values are small by chance. Runs of them are not."""
    starts = np.arange(0, squares.size, LONG_SLICE)
    sums, counts = (np.add.reduceat(each, starts, dtype=float) for each in (squares, held))
    groups = [
        (starts[group, None] + np.arange(LONG_SLICE)).reshape(-1) for group in _by_size(sums, counts, False)
    ]
    return [indices[indices < squares.size] for indices in groups]


def _interleaved(squares: np.ndarray, held: np.ndarray) -> list[np.ndarray]:
    """The columns of a table that was flattened row by row, as in x, y, w, h, score, x, y, ..."""
    for width in range(2, min(WIDEST_ROW, squares.size // LONG_SLICE) + 1):
        if not squares.size % width and (
            groups := _by_size(squares.reshape(-1, width).sum(0), held.reshape(-1, width).sum(0), False)
        ):
            starts = np.arange(0, squares.size, width)
            return [(starts[:, None] + group).reshape(-1) for group in groups]
    return []


def worst_part(expected: Any, actual: Any, precision: Precision = FLOAT32) -> tuple[Part, float] | None:
    """The part with the largest error, and that error. None if there are no parts, or the shapes differ."""
    if not isinstance(actual, np.ndarray) or actual.shape != getattr(expected, "shape", None):
        return None
    errors = ((part, part.error(expected, actual, precision)) for part in split(expected))
    return max(errors, key=lambda pair: pair[1], default=None)


def error_above(floor: float, expected: np.ndarray, actual: np.ndarray) -> float:
    """The relative L2 error. Where both sides stay below `floor`, it counts as if they reached that size."""
    difference = measure(expected, actual)
    if difference is None or difference.nonfinite:
        return math.inf
    if not floor or not difference.l2:
        return difference.l2
    ours, theirs = largest_magnitude(expected), largest_magnitude(actual)
    if not ours:  # against zeros, the largest difference as it is
        return difference.peak
    if max(ours, theirs) >= floor:
        return difference.l2
    return min(difference.l2, max(difference.l2 * ours, difference.peak * ours) / floor)


def largest_magnitude(values: np.ndarray) -> float:
    flat = values.reshape(-1)
    starts = range(0, flat.size, CHUNK)
    return max((float(_magnitudes(flat[start : start + CHUNK]).max()) for start in starts), default=0.0)


def _magnitudes(values: np.ndarray) -> np.ndarray:
    """With 0 for NaN, an infinity and a mask, which say nothing of the size of the values around them."""
    with np.errstate(invalid="ignore"):
        wide: np.ndarray = np.array(values, np.float64 if values.dtype == np.float64 else np.float32, ndmin=1)
        wide[wide <= mask_threshold(wide)] = 0
        np.abs(wide, out=wide)
        wide[~(wide < (saturation_limit(values.dtype) if is_real_float(values.dtype) else math.inf))] = 0
    return wide


def _by_size(squares: np.ndarray, counts: np.ndarray, long: bool) -> list[np.ndarray]:
    """Groups of slices, given each one's sum of squares and number of elements that are not 0."""
    sizes = np.sqrt(squares / np.maximum(counts, 1))
    order = np.argsort(-sizes)
    # Slices of zeros have no size to measure against, so they stay with the smallest of the others.
    ranked = sizes[order[: np.count_nonzero(sizes)]]
    below = np.cumsum(counts[order][::-1])[::-1]
    cuts: list[int] = []
    for cut in _cuts(ranked, long):
        if below[cut] >= LEAST_PART_ELEMENTS and (
            not cuts or below[cuts[-1]] - below[cut] >= LEAST_PART_ELEMENTS
        ):
            cuts.append(cut)
    return [np.sort(group) for group in np.split(order, cuts)] if cuts else []


def _cuts(ranked: np.ndarray, long: bool) -> Iterator[int]:
    """At each gap in the sizes. Long slices are not small by chance, so a wide range of them is cut too."""
    gaps = np.flatnonzero(ranked[:-1] >= PART_GAP * ranked[1:]) + 1
    start = 0
    for end in (*gaps.tolist(), ranked.size):
        while long and ranked[start] > PART_SPAN * ranked[end - 1]:
            start += int(np.count_nonzero(ranked[start:end] * PART_SPAN >= ranked[start]))
            yield start
        if end < ranked.size:
            yield (start := end)
