"""Other values than a sample's, on which an edit must hold too: similar ones, and those at the edges of a type."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from onnxdbg.base.store import Stored
from onnxdbg.base.workspace import Workspace
from onnxdbg.graph.types import is_array
from onnxdbg.measure.precision import is_real_float

Draw = Callable[[np.ndarray, np.random.Generator], Any]

INTEGERS = (0, 1, 2, 3, 7, 8, 31, 32, 64, 100, 2**16 + 1, 2**24 + 1, 2**31 - 1, 2**53 + 1)
FLOATS = (1e-8, 1e-6, 1e-4, 0.01, 0.12, 0.3, 0.5, 1.0, 1.5, 2.5, 7.0, 17.0, 40.0, 300.0, 1e4)
OUTLIERS = "a few huge and tiny values"
# The draws on which a reference's own kernel may overflow, underflow or cancel.
STRAINING = ("tiny values", "huge values", "rows with an offset", "constant rows", OUTLIERS)


def varied(
    feeds: Mapping[str, Stored], is_free: Callable[[str], bool], draw: Draw, workspace: Workspace
) -> dict[str, Stored]:
    """The feeds with the free ones drawn anew, always alike."""
    random = np.random.default_rng(0)
    arrays = {name: value.read() for name, value in feeds.items() if is_array(value) and is_free(name)}
    with np.errstate(all="ignore"):
        drawn = {name: np.asarray(draw(array, random)).astype(array.dtype) for name, array in arrays.items()}
    return {**feeds, **workspace.store(drawn)}


def shuffled(array: np.ndarray, random: np.random.Generator) -> Any:
    """The same values in other places, which keeps the ties, infinities and negative indices that show a fault."""
    return random.permutation(array.ravel()).reshape(array.shape)


def similar(array: np.ndarray, random: np.random.Generator) -> Any:
    """Values that the model could meet: a mask stays a mask, and token ids stay in the vocabulary."""
    return rescaled(shuffled(array, random), random)


def rescaled(array: np.ndarray, random: np.random.Generator) -> Any:
    """For a model whose integers must stay where they are."""
    if not is_real_float(array.dtype) or np.array_equal(array, np.round(array.astype(np.float64))):
        return array
    return array * random.uniform(0.7, 1, array.shape)


def signed(array: np.ndarray, random: np.random.Generator) -> Any:
    """Both signs, at the size of the sample's values."""
    if is_real_float(array.dtype):
        sizes = np.abs(array.astype(np.float64))
        typical = np.median(sizes[np.isfinite(sizes)]) if np.isfinite(sizes).any() else 1
        return random.standard_normal(array.shape) * (typical or 1)
    flips = random.choice([-1, 1], array.shape) if array.dtype.kind == "i" else None
    return shuffled(array, random) if flips is None else shuffled(array, random) * flips


def round_numbers(array: np.ndarray, random: np.random.Generator) -> Any:
    """Zeros, halves and ties, where forms that are otherwise equal tend to part."""
    return random.integers(-6, 7, array.shape) / 2 if is_real_float(array.dtype) else shuffled(array, random)


@dataclass(frozen=True)
class Reach:
    """The numbers of one dtype that a runtime can hold."""

    lowest: float
    highest: float
    smallest: float = 1  # above zero, at full precision
    rounding: float = 0
    special: tuple[float, ...] = ()  # the infinities, NaN and -0

    @classmethod
    def of(cls, dtype: np.dtype) -> Reach:
        if dtype == "bool":
            return cls(0, 1)
        if not is_real_float(dtype):
            return cls(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
        known = ml_dtypes.finfo(dtype)
        largest, special = float(known.max), (math.inf, -math.inf, math.nan, -0.0)
        return cls(-largest, largest, float(known.smallest_normal), float(known.eps), special)

    @property
    def edges(self) -> list[float]:
        """Where forms overflow, underflow, cancel, wrap or round another way, and some ordinary values."""
        if not self.rounding:
            values = [*INTEGERS, *(-size for size in INTEGERS), self.lowest, self.lowest + 1, self.highest]
            return sorted({value for value in values if self.lowest <= value <= self.highest})
        overflow, whole = math.log(self.highest), 1 / self.rounding
        sizes = [*FLOATS, 1 - self.rounding, overflow + 0.5, 1.5 * overflow, whole / 2 + 0.5, whole + 1]
        sizes += [self.smallest, self.smallest**0.6, self.highest**0.6, self.highest]
        held = [size for size in sizes if self.smallest <= size <= self.highest]
        return [0.0, *held, *(-size for size in held), *self.special]


def float_edges(shape: tuple[int, ...], reach: Reach, random: np.random.Generator) -> dict[str, np.ndarray]:
    """By name, tensors for an operator that combines many values."""
    ordinary, offset = random.standard_normal(shape), 0.5 / math.sqrt(reach.rounding)
    tiny, huge = reach.smallest**0.6, min(reach.highest**0.7, 1e200)

    def with_few(*values: float) -> np.ndarray:
        """One is the first item, with which a loop over the others begins."""
        array, count = ordinary.copy().ravel(), min(max(ordinary.size // 8, 2, len(values)), 12)
        array[random.integers(array.size, size=count)] = np.resize(values, count)
        array[0] = values[0] if array.size > 4 else array[0]
        return array.reshape(shape)

    found = {
        "tiny values": ordinary * tiny,
        "large values": ordinary * 300,
        "huge values": ordinary * huge,
        "rows with an offset": ordinary + offset,
        "constant rows": np.full(shape, 0.7 * offset),
        "zeros": np.zeros(shape),
        OUTLIERS: with_few(huge, tiny, -huge, 0),
    }
    for value in reach.special:
        found[f"values with {value}"] = with_few(value)
    if -math.inf in reach.special and shape:  # as an attention mask leaves them
        masked = np.where(ordinary < -0.5, -math.inf, ordinary)
        masked[(0,) * (len(shape) - 1)] = -math.inf
        found["masked rows"] = masked
    return found


def resized(array: np.ndarray, shape: Sequence[int], random: np.random.Generator) -> np.ndarray:
    """Values like the array's, in another shape."""
    if is_real_float(array.dtype):
        return random.standard_normal(shape).astype(array.dtype)
    return np.resize(array, shape) if array.size else np.zeros(shape, array.dtype)
