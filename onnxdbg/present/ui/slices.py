"""What the values pane shows of one tensor: a survey of the whole, and one plane of it."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxdbg.base.records import Statistics, Tensor
from onnxdbg.measure.statistics import as_floats, chunks, is_exact, is_text, mask_bound, statistics
from onnxdbg.present import elements
from onnxdbg.present.data import plain

MAP_CELLS = (96, 128)
TABLE_CELLS = (10, 6)
_ROUNDING = 1e-5  # of the largest value, for a tensor that was given no limit
MOST_WORST = 6
BARS_PER_DECADE, FEWEST_BARS, MOST_BARS = 4, 12, 40
_LOWEST_BAR, _ALL_BARS = -324 * BARS_PER_DECADE, 633 * BARS_PER_DECADE  # all of float64


class Slicer:
    """Holds the arrays of one tensor, or of one item of a sequence, while the user looks at it."""

    def __init__(self, tensor: Tensor, item: int | None = None, *, traced: bool = False) -> None:
        self.tensor = tensor
        sides = {"value": tensor.actual} if traced else {"expected": tensor.expected, "actual": tensor.actual}
        self._items = max((len(value) for value in sides.values() if isinstance(value, list)), default=0)
        self.item = _first_unequal_item(sides.get("expected"), sides.get("actual")) if item is None else item
        arrays = {side: _item(value, self.item) for side, value in sides.items()}
        self._kept = {side: array for side, array in arrays.items() if array is not None}
        self._masks = {side: mask_bound(array) for side, array in self._kept.items()}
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
            worst = self._overview.get("worst") or self._overview.get("extremes")
            at = worst[0]["index"] if worst else [0] * len(shape)
        if axes is None:
            axes = sorted(sorted(range(len(shape)), key=lambda axis: shape[axis] > 1)[-2:])
        text = any(map(is_text, arrays))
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
            "boolean": any(array.dtype == bool for array in arrays),
            "numbers": numbers,
            "planes": self._tables(planes, centre) if numbers else self._maps(planes),
        }

    def _survey(self) -> dict[str, Any]:
        measured = {side: statistics(array) for side, array in self._kept.items()}
        overview = {
            "statistics": {side: figures(one) for side, one in measured.items()},
            "masks": {side: mask for side, mask in self._masks.items() if mask > -math.inf},
            "paired": self._paired,
        }
        if len(self._kept) == 1:
            (side,) = self._kept
            return overview | _survey_one(self._kept[side], measured[side])
        if not self._kept or self._kept["expected"].size != self._kept["actual"].size:
            return overview
        rounding = self.tensor.limit.peak if self.tensor.limit else _ROUNDING
        return overview | _survey_pair(
            self._kept["expected"], self._kept["actual"], measured["expected"], rounding
        )

    def _gaps(self, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return elements.differences(expected, actual, self._masks["expected"])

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
            marks = elements.sizes(self._gaps(*windows.values())) > float(self._overview["threshold"])
            for table in tables.values():
                table["marks"] = marks.tolist()
        return tables

    def _maps(self, planes: dict[str, np.ndarray]) -> dict[str, Any]:
        if not self._paired:
            return {side: _map(plane, _telling_cells(as_floats, plane)) for side, plane in planes.items()}
        places = _telling_cells(self._gaps, *planes.values())
        maps = {side: _map(plane, places) for side, plane in planes.items()}
        gaps = self._gaps(*(plane.flat[places] for plane in planes.values()))
        # Shown to the precision of the values, and not to that of the float64 in which it was computed.
        dtype = maps["expected"]["dtype"]
        return {**maps, "difference": {**maps["expected"], **_values(gaps), "dtype": dtype}}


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


def _plane(array: np.ndarray, rank: int, at: Sequence[int], axes: Sequence[int]) -> np.ndarray:
    """Rows along the first of `axes` and columns along the last; empty where the array has no such slice."""
    array = array.reshape((1,) * (rank - array.ndim) + array.shape)
    others = [axis for axis in range(rank) if axis not in axes]
    if any(at[axis] >= array.shape[axis] for axis in others):
        return np.empty((0, 0), array.dtype)
    index: tuple[Any, ...] = (*(at[axis] for axis in others), ...)
    return np.atleast_2d(array.transpose(*others, *axes)[index])


def _telling_cells(score: Callable[..., np.ndarray], *planes: np.ndarray) -> np.ndarray:
    """For each cell of a heat map, the flat place of the element that it shows.

    Where a cell covers many, it shows the one with the largest score, so that no outlier is averaged away.
    """
    plane = planes[0]
    height, width = plane.shape
    tall, wide = (max(1, -(-size // most)) for size, most in zip(plane.shape, MAP_CELLS, strict=True))
    if not plane.size or tall == wide == 1:
        return np.arange(plane.size).reshape(plane.shape)
    columns, bands = np.arange(0, width, wide), []
    for top in range(0, height, tall):
        scores = score(*(each[top : top + tall] for each in planes))
        padded = np.full((len(scores), len(columns) * wide), -1.0)
        np.abs(scores, out=padded[:, :width])
        blocks = padded.reshape(len(scores), -1, wide).transpose(1, 0, 2).reshape(len(columns), -1)
        row, column = np.divmod(blocks.argmax(axis=1), wide)
        bands.append((top + row) * width + columns + column)
    return np.array(bands)


def _map(plane: np.ndarray, places: np.ndarray) -> dict[str, Any]:
    return {
        "size": plane.shape,
        "cells": places.shape,
        **_values(plane.flat[places.ravel()]),
        "places": None if places.shape == plane.shape else _encoded(places, "<u4"),
    }


def _values(array: np.ndarray) -> dict[str, Any]:
    """64-bit integers go as they are too, since a float64 would show two of them as one."""
    long = array.dtype.name in ("int64", "uint64")
    return {
        "dtype": array.dtype.name,
        "values": _encoded(as_floats(array), "<f8"),
        "integers": _encoded(array, f"<{array.dtype.kind}8") if long else None,
    }


def _encoded(array: np.ndarray, dtype: str) -> str:
    return base64.b64encode(array.astype(dtype).tobytes()).decode()


def figures(measured: Statistics) -> dict[str, Any]:
    """For the browser, with integers as text, since its numbers cannot hold them all."""
    given = {name: value for name, value in plain(measured).items() if value is not None}
    return given | {end: str(given[end]) for end in ("min", "max") if isinstance(given.get(end), int)}


def _survey_one(array: np.ndarray, measured: Statistics) -> dict[str, Any]:
    """The spread of the values, and the extremes: NaN first, then infinities, then the largest."""
    if is_text(array) or not array.size:
        return {}
    mask, edges = mask_bound(array), _edges(array, measured)
    extremes, counts = elements.Worst(MOST_WORST), np.zeros(max(len(edges) - 1, 0), np.int64)
    for chunk in map(as_floats, chunks(array)):
        finite = np.isfinite(chunk)
        sizes = np.nan_to_num(np.abs(chunk), nan=np.inf)
        extremes.add(np.where(finite & (chunk <= mask), 0, sizes))
        if counts.size:
            bars = np.searchsorted(edges[1:-1], chunk[finite & (chunk > mask)], side="right")
            counts += np.bincount(bars, minlength=counts.size)
    rows = [{"index": at, "value": elements.element_text(array[at])} for at in extremes.indices(array.shape)]
    return {"extremes": rows, "spread": [[*edges[k : k + 2], int(n)] for k, n in enumerate(counts)]}


def _survey_pair(
    expected: np.ndarray, actual: np.ndarray, measured: Statistics, rounding: float
) -> dict[str, Any]:
    """How two arrays of one size differ. Rounding may add the share `rounding` of the largest expected value."""
    peak = max(abs(measured.min or 0), abs(measured.max or 0))
    threshold = 0.0 if is_exact(expected) else rounding * peak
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
    found = {"size": expected.size, "unequal": expected.size - equal, "marked": marked}
    found["threshold"] = plain(threshold)
    if expected.shape != actual.shape:
        return found
    histogram = {"equal": equal, "infinite": infinite, "bars": _trimmed(bars)}
    return {**found, "worst": worst.rows(expected, actual), "histogram": histogram}


def _edges(array: np.ndarray, measured: Statistics) -> list[float]:
    if measured.min is None or measured.max is None or measured.min == measured.max:
        return []
    if is_exact(array) and measured.max - measured.min < MOST_BARS:
        return [float(value) for value in range(int(measured.min), int(measured.max) + 2)]
    shares = np.linspace(0, 1, MOST_BARS + 1)
    # Not max - min, which can overflow.
    return np.sort(float(measured.min) * (1 - shares) + float(measured.max) * shares).tolist()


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
