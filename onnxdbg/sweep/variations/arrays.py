"""Arrays for operands: small, readable numbers that every dtype can hold."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

Shape = Sequence[int]
WORDS = np.array(["a", "b", "ab", "B", "", "a b"], dtype=object)


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def is_integer(dtype: np.dtype) -> bool:
    return "int" in dtype.name


def is_signed(dtype: np.dtype) -> bool:
    return is_float(dtype) or dtype.name.startswith("int")


def draw(rng: np.random.Generator, shape: Shape, dtype: np.dtype, signed: bool = True) -> np.ndarray:
    """No value is zero, so that any operand can divide."""
    if dtype.kind == "O":
        return np.array(rng.choice(WORDS, shape), dtype=object)
    if dtype.kind == "b":
        return np.array(rng.random(shape) < 0.5)
    size = rng.integers(1, 8, shape) if is_integer(dtype) else np.round(rng.uniform(0.1, 3, shape), 2)
    sign = rng.choice([-1, 1], shape) if signed and is_signed(dtype) else 1
    return np.array(size * sign).astype(dtype)


def reshaped(rng: np.random.Generator, value: np.ndarray, shape: Shape) -> np.ndarray:
    """As much of `value` as fits in `shape`, and new values from the same range for the rest."""
    while value.ndim > len(shape) and value.size:
        value = value[0, ...]
    if value.ndim == len(shape) and all(new <= old for new, old in zip(shape, value.shape, strict=True)):
        return np.array(value[tuple(map(slice, shape))], value.dtype)
    if value.size == np.prod(shape):
        return value.reshape(shape)
    if value.dtype.kind in "Obc" or not value.size:
        return draw(rng, shape, value.dtype)
    numbers = value.astype(np.float64)
    numbers = numbers[np.abs(numbers) < 1e9]
    low, high = (numbers.min(), numbers.max()) if numbers.size else (1, 3)
    if is_integer(value.dtype):
        drawn = rng.integers(int(low), int(high) + 1, shape)
        return np.where((drawn == 0) & numbers.all(), high, drawn).astype(value.dtype)
    return np.array(np.clip(np.round(rng.uniform(low, high, shape), 2), low, high)).astype(value.dtype)


def converted(rng: np.random.Generator, value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The same numbers where the dtype can hold them, and new ones where it cannot."""
    if dtype.kind in "Obc" or value.dtype.kind in "Obc":
        return draw(rng, value.shape, dtype)
    numbers = value.astype(np.float64)
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtype)
    if np.allclose(cast.astype(np.float64), numbers, 1e-2 if is_float(dtype) else 0, 0, equal_nan=True):
        return cast
    return draw(rng, value.shape, dtype, signed=bool((numbers < 0).any()))


def wrapped(indices: np.ndarray, size: int) -> np.ndarray:
    """Indices brought inside a dimension of this size, each keeping its sign."""
    if not size:
        return indices
    wide = indices.astype(np.int64)
    return np.where(wide < 0, wide % size - size, wide % size).astype(indices.dtype)


def has_ties(value: np.ndarray) -> bool:
    """Among a few floats. Integers, and floats in their hundreds, repeat as a matter of course."""
    if not is_float(value.dtype) or value.size > 100:
        return False
    finite = value.astype(np.float64)
    finite = finite[np.isfinite(finite)]
    return len(np.unique(finite)) < finite.size


def has_negative(value: object) -> bool:
    array = np.asarray(value)
    return is_signed(array.dtype) and bool((array.astype(np.float64) < 0).any())
