"""Two arrays element by element, for showing a difference. Verdicts never come from here."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxdbg.inspectors._measure import SMALLEST_MASK

MASK = 1e30  # attention masks use values near float32's limit, which would flatten every scale
_CHUNK = 1 << 18


def is_text(array: np.ndarray) -> bool:
    return array.dtype.kind in "OUS"


def is_exact(array: np.ndarray) -> bool:
    return is_text(array) or "int" in array.dtype.name or array.dtype == bool


def numbers(array: np.ndarray) -> np.ndarray:
    """As float64: the magnitude of a complex number, and 0 for a string."""
    if is_text(array):
        return np.zeros(array.shape)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.abs(array) if array.dtype.kind == "c" else array, np.float64)


def differences(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """actual - expected: 0 where both hold NaN, one infinity or a mask; infinite where only one is finite."""
    if is_text(expected) or is_text(actual):
        return np.asarray(expected.astype(object) != actual.astype(object), np.float64)
    left, right = numbers(expected), numbers(actual)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = numbers(actual - expected) if expected.dtype.kind == "c" else right - left
        if expected.dtype.kind in "iu" and actual.dtype.kind in "iu":
            # Neighbouring int64 values can be one float64.
            return np.where((gaps == 0) & (expected != actual), np.where(actual > expected, 1.0, -1.0), gaps)
        if not np.abs(gaps).max(initial=0) < MASK:
            masked = np.isfinite(left) & (np.abs(left) >= MASK) & (right * np.sign(left) >= SMALLEST_MASK)
            same = (left == right) | (np.isnan(left) & np.isnan(right)) | masked
            gaps = np.where(same, 0.0, np.where(np.isnan(gaps), np.inf, gaps))
    return gaps


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The flat array in pieces, so that float64 copies of it stay small."""
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def errors(expected: np.ndarray, actual: np.ndarray) -> Iterator[np.ndarray]:
    return (np.abs(differences(*pair)) for pair in zip(chunks(expected), chunks(actual), strict=True))


class Worst:
    """The largest errors among successive chunks."""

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

    def rows(self, expected: np.ndarray, actual: np.ndarray) -> list[dict[str, Any]]:
        rows = []
        for error, place in self._found:
            index = tuple(map(int, np.unravel_index(place, expected.shape)))
            left, right = (element_text(array[index]) for array in (expected, actual))
            size = "differs" if is_text(expected) else f"{-error:.3g}"
            rows.append({"index": index, "expected": left, "actual": right, "error": size})
        return rows


def element_text(value: Any, most: int = 200) -> str:
    """The shortest text that tells a value from its neighbours."""
    if isinstance(value, str):
        return repr(str(value[:most])) + ("…" if len(value) > most else "")
    return str(value)
