"""What the values pane says about a whole tensor: statistics, a histogram and the elements to look at first."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxdbg.base.records import Statistics
from onnxdbg.measure.statistics import as_floats, chunks, is_exact, is_text, mask_bound
from onnxdbg.present import elements
from onnxdbg.present.data import plain

MOST_WORST = 6
BARS_PER_DECADE, FEWEST_BARS, MOST_BARS = 4, 12, 40
_LOWEST_BAR, _ALL_BARS = -324 * BARS_PER_DECADE, 633 * BARS_PER_DECADE  # all of float64


def figures(measured: Statistics) -> dict[str, Any]:
    """For the browser, with integers as text, since its numbers cannot hold them all."""
    given = {name: value for name, value in plain(measured).items() if value is not None}
    return given | {end: str(given[end]) for end in ("min", "max") if isinstance(given.get(end), int)}


def survey_one(array: np.ndarray, measured: Statistics) -> dict[str, Any]:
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


def survey_pair(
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
