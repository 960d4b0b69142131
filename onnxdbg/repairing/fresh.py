"""Other values of the same kind as a sample's, on which an edit must hold too."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnxdbg.base.store import Stored
from onnxdbg.base.workspace import Workspace
from onnxdbg.graph.types import is_array

Draw = Callable[[np.ndarray, np.random.Generator], Any]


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
    if not _is_float(array) or np.array_equal(array, np.round(array.astype(np.float64))):
        return array
    return array * random.uniform(0.7, 1, array.shape)


def signed(array: np.ndarray, random: np.random.Generator) -> Any:
    """Both signs, at the size of the sample's values."""
    if _is_float(array):
        sizes = np.abs(array.astype(np.float64))
        typical = np.median(sizes[np.isfinite(sizes)]) if np.isfinite(sizes).any() else 1
        return random.standard_normal(array.shape) * (typical or 1)
    flips = random.choice([-1, 1], array.shape) if array.dtype.kind == "i" else None
    return shuffled(array, random) if flips is None else shuffled(array, random) * flips


def round_numbers(array: np.ndarray, random: np.random.Generator) -> Any:
    """Zeros, halves and ties, where forms that are otherwise equal tend to part."""
    return random.integers(-6, 7, array.shape) / 2 if _is_float(array) else shuffled(array, random)


def _is_float(array: np.ndarray) -> bool:
    return "float" in array.dtype.name and array.dtype.itemsize > 1
