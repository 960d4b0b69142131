"""Two stored values as a Tensor, and what the built-in inspectors make of it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxdbg.base.records import Limit, Step, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.base.workspace import Workspace
from onnxdbg.measure import inspectors
from onnxdbg.measure.distance import measure

BUILT_IN = (inspectors.dtype, inspectors.shape, inspectors.nonfinite, inspectors.values)
_NO_STEP = Step("", "")


class Mismatch(NamedTuple):
    """The way in which a tensor differs, as a built-in inspector reports it."""

    kind: str
    message: str
    tensor: Tensor


def expected_only(name: str, expected: Stored, workspace: Workspace) -> Tensor:
    return Tensor(
        name, expected.dtype, expected_shape=expected.shape, expected_source=workspace.keep(expected)
    )


def compare(
    name: str, expected: Stored, actual: Stored, limit: Limit, run: str, workspace: Workspace
) -> Tensor:
    fits = expected.shape == actual.shape
    difference = measure(expected.read(), actual.read(), masks=limit.masks) if fits else None
    return Tensor(
        name,
        expected.dtype,
        actual.dtype,
        expected.shape,
        actual.shape,
        error=None if difference is None else float("inf") if difference.nonfinite else difference.l2,
        run=run,
        expected_source=workspace.keep(expected),
        actual_source=workspace.keep(actual),
        difference=difference,
        limit=limit,
    )


def mismatch(*tensors: Tensor) -> Mismatch | None:
    """The gravest way in which any of these differs: dtype, then shape, non-finite and values."""
    for inspector in BUILT_IN:
        for tensor in tensors:
            if message := inspector(_NO_STEP, tensor):
                return Mismatch(inspector.__name__, message, tensor)
    return None


def worst_element(tensor: Tensor) -> str | None:
    """Such as `At [0, 2]: expected 1, got 3.`"""
    expected, actual = tensor.expected, tensor.actual
    if not isinstance(expected, np.ndarray) or tensor.difference is None or not expected.size:
        return None
    if expected.dtype.kind in "Ob":
        gap = expected != actual
    else:
        with np.errstate(all="ignore"):
            wide = np.result_type(np.float64, *(a.dtype for a in (expected, actual) if a.dtype.kind == "c"))
            ours, theirs = expected.astype(wide), actual.astype(wide)
            same = (expected == actual) | (np.isnan(ours) & np.isnan(theirs))
            gap = np.where(same, -1, np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf))
    at = tuple(int(index) for index in np.unravel_index(np.argmax(gap), expected.shape))
    return f"At {list(at)}: expected {expected[at]!s:.40}, got {actual[at]!s:.40}."
