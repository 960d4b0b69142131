"""What the values pane shows of one tensor: statistics of the whole, and one plane of it."""

from __future__ import annotations

import base64
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxdbg.inspectors._measure import mask_threshold
from onnxdbg.records import Tensor
from onnxdbg.render import elements
from onnxdbg.render.data import plain

MAP_CELLS = (96, 128)
TABLE_CELLS = (10, 6)
MOST_WORST = 6
BARS_PER_DECADE, FEWEST_BARS, MOST_BARS = 4, 12, 40
_LOWEST_BAR, _ALL_BARS = -324 * BARS_PER_DECADE, 633 * BARS_PER_DECADE  # all of float64
_ROUNDING = 1e-5  # of the largest value, for a tensor that was given no limit


class Slicer:
    """Holds the arrays of one tensor, or of one item of a sequence, while the user looks at it."""

    def __init__(self, tensor: Tensor, item: int | None = None) -> None:
        self.tensor = tensor
        values = [tensor.expected, tensor.actual]
        self._items = max((len(value) for value in values if isinstance(value, list)), default=0)
        self.item = _first_unequal_item(*values) if item is None else item
        arrays = [_item(value, self.item) for value in values]
        self._sides = dict(zip(("expected", "actual"), arrays, strict=True))
        self._kept = {side: array for side, array in self._sides.items() if array is not None}
        self._paired = len(self._kept) == 2 and len({array.shape for array in self._kept.values()}) == 1
        # Shapes that differ are aligned at their last axis, in a box that holds both.
        rank = max((array.ndim for array in self._kept.values()), default=0)
        shapes = [(1,) * (rank - array.ndim) + array.shape for array in self._kept.values()]
        self._shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
        self._overview = self._survey()

    def view(
        self, at: Sequence[int] | None = None, axes: Sequence[int] | None = None, numbers: bool | None = None
    ) -> dict[str, Any]:
        """The plane along `axes` through the element `at`; by default, through the worst element."""
        shape, arrays = self._shape, self._kept.values()
        if at is None:
            worst = self._overview.get("worst")
            at = worst[0]["index"] if worst else [0] * len(shape)
        if axes is None:
            axes = sorted(sorted(range(len(shape)), key=lambda axis: shape[axis] > 1)[-2:])
        text = any(map(elements.is_text, arrays))
        if numbers is None:
            sizes = [1, 1, *(shape[axis] for axis in axes)][-2:]
            small = all(size <= most for size, most in zip(sizes, TABLE_CELLS, strict=True))
            numbers = small or all("int" in array.dtype.name for array in arrays)
        planes = {side: _plane(array, len(shape), at, axes) for side, array in self._kept.items()}
        centre = [0, 0, *(at[axis] for axis in axes)][-2:]
        numbers = numbers or text
        return {
            **self._overview,
            "item": self.item,
            "items": self._items,
            "shape": shape,
            "at": list(at),
            "axes": list(axes),
            "text": text,
            "numbers": numbers,
            "planes": self._tables(planes, centre) if numbers else self._maps(planes),
        }

    def _survey(self) -> dict[str, Any]:
        statistics = {side: _statistics(array) for side, array in self._kept.items()}
        overview: dict[str, Any] = {"statistics": statistics, "paired": self._paired}
        expected, actual = self._sides.values()
        if expected is None or actual is None or expected.size != actual.size:
            return overview
        limit = self.tensor._limit.peak if self.tensor._limit else _ROUNDING
        peak = max(abs(statistics["expected"].get(end, 0)) for end in ("min", "max"))
        threshold = 0.0 if elements.is_exact(expected) else limit * peak
        worst, bars = elements.Worst(MOST_WORST), np.zeros(_ALL_BARS, np.int64)
        marked = equal = infinite = 0
        for sizes in elements.errors(expected, actual):
            worst.add(sizes)
            marked += int(np.count_nonzero(sizes > threshold))
            unequal = sizes[sizes > 0]
            finite = unequal[np.isfinite(unequal)]
            equal += sizes.size - unequal.size
            infinite += unequal.size - finite.size
            places = (np.log10(finite) * BARS_PER_DECADE - _LOWEST_BAR).astype(np.intp)
            bars += np.bincount(places, minlength=_ALL_BARS)
        overview.update(size=expected.size, marked=marked, threshold=plain(threshold))
        if self._paired:
            overview["worst"] = worst.rows(expected, actual)
            overview["histogram"] = {"equal": equal, "infinite": infinite, "bars": _trimmed(bars)}
        return overview

    def _tables(self, planes: dict[str, np.ndarray], centre: list[int]) -> dict[str, Any]:
        tables: dict[str, Any] = {}
        windows = {}
        for side, plane in planes.items():
            top, left = (
                max(0, min(middle - most // 2, size - most))
                for middle, most, size in zip(centre, TABLE_CELLS, plane.shape, strict=True)
            )
            windows[side] = window = plane[top : top + TABLE_CELLS[0], left : left + TABLE_CELLS[1]]
            cells = [[elements.element_text(value) for value in row] for row in window]
            tables[side] = {"size": plane.shape, "top": top, "left": left, "cells": cells}
        if self._paired:
            marks = np.abs(elements.differences(*windows.values())) > float(self._overview["threshold"])
            for table in tables.values():
                table["marks"] = marks.tolist()
        return tables

    def _maps(self, planes: dict[str, np.ndarray]) -> dict[str, Any]:
        if not self._paired:
            return {side: _map(plane, _telling_cells(plane, None)) for side, plane in planes.items()}
        places = _telling_cells(*planes.values())
        maps = {side: _map(plane, places) for side, plane in planes.items()}
        gaps = elements.differences(*(plane.flat[places] for plane in planes.values()))
        return {**maps, "difference": {**maps["expected"], "values": _encoded(gaps, "<f8")}}


def _item(value: Any, item: int) -> np.ndarray | None:
    if isinstance(value, list):
        value = value[item] if item < len(value) else None
    return value if isinstance(value, np.ndarray) else None


def _first_unequal_item(expected: Any, actual: Any) -> int:
    if isinstance(expected, list) and isinstance(actual, list):
        for item, (left, right) in enumerate(zip(expected, actual, strict=False)):
            if not np.array_equal(left, right):
                return item
    return 0


def _statistics(array: np.ndarray) -> dict[str, Any]:
    """The range and mean of the ordinary values, and a count of the others."""
    low, high, total, ordinary, nan, infinite = math.inf, -math.inf, 0.0, 0, 0, 0
    if elements.is_text(array):
        return {}
    masked = not elements.is_exact(array) and array.dtype.kind != "c" and array.dtype.itemsize > 1
    far = min(elements.MASK, -mask_threshold(array)) if masked else elements.MASK
    for chunk in map(elements.numbers, elements.chunks(array)):
        if not (chunk.min() > -far and chunk.max() < far):
            nan += int(np.isnan(chunk).sum())
            infinite += int(np.isinf(chunk).sum())
            chunk = chunk[np.abs(chunk) < far]
        low, high = chunk.min(initial=low), chunk.max(initial=high)
        total, ordinary = total + chunk.sum(), ordinary + chunk.size
    counts = {"nan": nan, "infinite": infinite, "huge": array.size - ordinary - nan - infinite, "far": far}
    return {**counts, "min": low, "max": high, "mean": total / ordinary} if ordinary else counts


def _trimmed(bars: np.ndarray) -> list[list[Any]]:
    """[from, to, count] for each bar up to the largest error. The first takes in all that are smaller."""
    used = np.flatnonzero(bars)
    if not used.size:
        return []
    last = int(used[-1])
    first = max(min(int(used[0]), last - FEWEST_BARS + 1), last - MOST_BARS + 1, 0)
    with np.errstate(over="ignore"):
        edges = np.nan_to_num(10 ** ((np.arange(first, last + 2) + _LOWEST_BAR) / BARS_PER_DECADE)).tolist()
    rows = [[edges[k], edges[k + 1], int(count)] for k, count in enumerate(bars[first : last + 1])]
    if first > used[0]:
        rows[0] = [0, edges[1], int(bars[: first + 1].sum())]
    return rows


def _plane(array: np.ndarray, rank: int, at: Sequence[int], axes: Sequence[int]) -> np.ndarray:
    """Rows along the first of `axes` and columns along the last; empty where the array has no such slice."""
    array = array.reshape((1,) * (rank - array.ndim) + array.shape)
    others = [axis for axis in range(rank) if axis not in axes]
    if any(at[axis] >= array.shape[axis] for axis in others):
        return np.empty((0, 0), array.dtype)
    index: tuple[Any, ...] = (*(at[axis] for axis in others), ...)
    return np.atleast_2d(array.transpose(*others, *axes)[index])


def _telling_cells(plane: np.ndarray, actual: np.ndarray | None) -> np.ndarray:
    """For each cell of a heat map, the flat place of the element that it shows.

    Where a cell covers many, it shows the one with the largest error, so that no outlier is averaged away.
    """
    height, width = plane.shape
    tall, wide = (max(1, -(-size // most)) for size, most in zip(plane.shape, MAP_CELLS, strict=True))
    if not plane.size or tall == wide == 1:
        return np.arange(plane.size).reshape(plane.shape)
    columns, bands = np.arange(0, width, wide), []
    for top in range(0, height, tall):
        band = plane[top : top + tall]
        scores = (
            elements.numbers(band) if actual is None else elements.differences(band, actual[top : top + tall])
        )
        padded = np.full((len(band), len(columns) * wide), -1.0)
        np.abs(scores, out=padded[:, :width])
        blocks = padded.reshape(len(band), -1, wide).transpose(1, 0, 2).reshape(len(columns), -1)
        row, column = np.divmod(blocks.argmax(axis=1), wide)
        bands.append((top + row) * width + columns + column)
    return np.array(bands)


def _map(plane: np.ndarray, places: np.ndarray) -> dict[str, Any]:
    return {
        "size": plane.shape,
        "cells": places.shape,
        "values": _encoded(elements.numbers(plane.flat[places.ravel()]), "<f8"),
        "places": None if places.shape == plane.shape else _encoded(places, "<u4"),
    }


def _encoded(array: np.ndarray, dtype: str) -> str:
    return base64.b64encode(array.astype(dtype).tobytes()).decode()
