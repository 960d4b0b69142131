"""Two arrays element by element, for showing a difference. Verdicts never come from here."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxdbg.measure.statistics import FLOAT16_MAX, as_floats, chunks, is_text, largest_finite, mask_bound

_FAR_MASK = -1e8  # a mask this far out leaves nothing of the scores that it is added to


def differences(expected: np.ndarray, actual: np.ndarray, mask: float = -math.inf) -> np.ndarray:
    """actual - expected, which is 0 where both hold NaN, one infinity, or a mask.

    `mask` is the `mask_bound` of the whole tensor, of which these may be a part.
    """
    if is_text(expected) or is_text(actual):
        return np.asarray(expected.astype(object) != actual.astype(object), np.float64)
    left, right = as_floats(expected), as_floats(actual)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = as_floats(actual - expected) if expected.dtype.kind == "c" else right - left
        if _are_integers(expected, actual):
            # float64 cannot tell large integers apart, but their distance in uint64 is exact.
            ours, theirs = expected.astype(np.uint64), actual.astype(np.uint64)
            exact = np.where(actual > expected, 1.0 * (theirs - ours), -1.0 * (ours - theirs))
            return np.where(np.abs(gaps) < 2.0**62, exact + 0.0, gaps)
        same = (gaps != 0) & ((left == right) | (np.isnan(left) & np.isnan(right)))
        far = np.isfinite(left) & (
            (left <= min(mask, _FAR_MASK)) | (np.abs(left) == largest_finite(expected))
        )
        if far.any():
            # Converters turn a mask, or a type's limit, into a value that their own type can hold.
            for stand_in in (math.inf, 1e4, FLOAT16_MAX, np.abs(left)):
                same |= far & np.isclose(right * np.sign(left), stand_in, rtol=0.01)
        return np.where(same, 0.0, gaps)


def sizes(gaps: np.ndarray) -> np.ndarray:
    """Absolute values, in which NaN counts as infinite."""
    return np.where(np.isnan(gaps), np.inf, np.abs(gaps))


def errors(expected: np.ndarray, actual: np.ndarray) -> Iterator[np.ndarray]:
    mask = mask_bound(expected)
    return (sizes(differences(*pair, mask)) for pair in zip(chunks(expected), chunks(actual), strict=True))


class Worst:
    """The largest values above 0 among successive chunks."""

    def __init__(self, most: int) -> None:
        self._most, self._seen = most, 0
        self._found: list[tuple[float, int]] = []

    def add(self, sizes: np.ndarray) -> None:
        floor = -self._found[-1][0] if len(self._found) == self._most else 0
        places = np.flatnonzero(sizes > floor)
        if places.size > self._most:
            cut = np.partition(sizes[places], -self._most)[-self._most]
            places = np.append(places[sizes[places] > cut], places[sizes[places] == cut][: self._most])
        self._found = sorted([*self._found, *((-sizes[p], self._seen + int(p)) for p in places)])[
            : self._most
        ]
        self._seen += sizes.size

    def indices(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [tuple(map(int, np.unravel_index(place, shape))) for _, place in self._found]

    def rows(self, expected: np.ndarray, actual: np.ndarray) -> list[dict[str, Any]]:
        return [
            {
                "index": index,
                "expected": element_text(expected[index]),
                "actual": element_text(actual[index]),
                "error": _error_text(expected, actual, index, -size),
            }
            for (size, _), index in zip(self._found, self.indices(expected.shape), strict=True)
        ]


def element_text(value: Any, most: int = 200) -> str:
    """The shortest text that tells a value from its neighbours."""
    if isinstance(value, str):
        return repr(str(value[:most])) + ("…" if len(value) > most else "")
    return str(value)


def _error_text(expected: np.ndarray, actual: np.ndarray, index: tuple[int, ...], size: float) -> str:
    if is_text(expected) or is_text(actual):
        return "differs"
    if _are_integers(expected, actual):
        return str(abs(int(actual[index]) - int(expected[index])))
    one_nan = any(np.isnan(as_floats(np.asarray(array[index]))) for array in (expected, actual))
    return "NaN" if one_nan else f"{size:.3g}"


def _are_integers(*arrays: np.ndarray) -> bool:
    return all(array.dtype.kind in "iu" for array in arrays)
