"""What one array holds: its range, its NaNs and infinities, and its attention mask."""

from __future__ import annotations

import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from onnxdbg.base.records import Statistics

FLOAT16_MAX = 65504.0
MILDEST_MASK = -9.9e3  # models use -10000 and below; bfloat16 rounds that to -9984
MASK_GAP = 100  # how much further out than all other values a mask lies
_CHUNK = 1 << 18


def is_text(array: np.ndarray) -> bool:
    return array.dtype.kind in "OUS"


def is_exact(array: np.ndarray) -> bool:
    return is_text(array) or "int" in array.dtype.name or array.dtype == bool


def as_floats(array: np.ndarray) -> np.ndarray:
    """As float64: the magnitude of a complex number, and 0 for a string."""
    if is_text(array):
        return np.zeros(array.shape)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.abs(array) if array.dtype.kind == "c" else array, np.float64)


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The flat array in pieces, so that float64 copies of it stay small."""
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def largest_finite(array: np.ndarray) -> float:
    """The limit of the array's type, for the floats that can hold a mask; else infinity."""
    wide = not is_exact(array) and array.dtype.kind != "c" and array.dtype.itemsize > 1
    return float(ml_dtypes.finfo(array.dtype).max) if wide else math.inf


def mask_bound(array: np.ndarray) -> float:
    """Finite values at or below this are an attention mask. It is minus infinity where there is none.

    A mask is one number, or the sum of two such masks, far below all else. Values that are merely large
    spread out, and a lone one is a mask only if it is a number that somebody would write.
    """
    limit = largest_finite(array)
    if limit == math.inf or not array.size:
        return -math.inf
    with np.errstate(invalid="ignore"):
        if not np.fmin.reduce(array, axis=None) <= MILDEST_MASK:
            return -math.inf
    lowest = min(part.min(initial=0) for part in _finite_chunks(array))
    if lowest > MILDEST_MASK:
        return -math.inf
    bound, masked, others = lowest, 0, 0.0
    for part in _finite_chunks(array):
        shares = part / lowest
        near = (shares > 0.99) | (np.abs(shares - 0.5) < 0.005)
        bound, masked = part[near].max(initial=bound), masked + int(near.sum())
        others = np.abs(part[~near]).max(initial=others)
    written = (limit, FLOAT16_MAX, 10.0 ** round(math.log10(-lowest)))
    plausible = 1 < masked < array.size or np.isclose(-lowest, written, rtol=0.01).any()
    apart = bound <= MILDEST_MASK and others <= -bound / MASK_GAP
    return float(bound) if plausible and apart else -math.inf


def statistics(array: np.ndarray) -> Statistics:
    if is_text(array) or not array.size:
        return Statistics()
    if array.dtype.kind in "iub":  # as Python's integers, since float64 cannot hold the large ones
        return Statistics(int(array.min()), int(array.max()), float(array.mean(dtype=np.float64)))
    bound = mask_bound(array)
    low, high, share, ordinary, nan, infinite = math.inf, -math.inf, 0.0, 0, 0, 0
    for chunk in map(as_floats, chunks(array)):
        if not (chunk.min() > bound and chunk.max() < math.inf):
            nan += int(np.isnan(chunk).sum())
            infinite += int(np.isinf(chunk).sum())
            chunk = chunk[(chunk > bound) & (chunk < math.inf)]
        low, high = chunk.min(initial=low), chunk.max(initial=high)
        share, ordinary = share + (chunk / array.size).sum(), ordinary + chunk.size  # a sum could overflow
    masked = array.size - ordinary - nan - infinite
    if not ordinary:
        return Statistics(nan=nan, infinite=infinite, masked=masked)
    return Statistics(float(low), float(high), float(share * (array.size / ordinary)), nan, infinite, masked)


def _finite_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    return (part[np.isfinite(part)] for part in map(as_floats, chunks(array)))
