"""A node that only moves data rounds nothing, so each of its elements is compared on its own."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxdbg.base.records import Tensor
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.graph import ops
from onnxdbg.measure.compare import Mismatch
from onnxdbg.measure.distance import HALF_MAX, saturation_limit
from onnxdbg.measure.precision import REAL_FLOATS, Precision


def is_compared_exactly(trace: ReferenceTrace, at: int) -> bool:
    moves = (
        trace.graph.ops[at] in ops.MOVES_DATA and trace.graph.attribute(at, "reduction", b"none") == b"none"
    )
    return moves and trace.session.tolerance is None


def count_changed(expected: np.ndarray, actual: np.ndarray, precision: Precision) -> int:
    """The elements that differ by more than storing them in `precision` explains."""
    step = 0.0 if precision.name == expected.dtype.name else 2 * precision.rounding
    size = np.abs(expected.astype(np.float64))
    # What the precision cannot hold, such as a mask, is left to the ordinary comparison.
    held = size < (HALF_MAX if precision.name == "float16" else saturation_limit(np.dtype("float32")))
    with np.errstate(invalid="ignore"):
        apart = np.abs(actual.astype(np.float64) - expected.astype(np.float64))
        return int(np.count_nonzero(held & (apart > step * size + precision.tiny)))


def wrongly_moved(tensor: Tensor, precision: Precision) -> Mismatch | None:
    """Its tensor is marked as differing, which the norms of the ordinary comparison did not."""
    if tensor.expected_dtype not in REAL_FLOATS or tensor.difference is None or not tensor.difference.l2:
        return None
    if not (count := count_changed(tensor.expected, tensor.actual, precision)):
        return None
    tensor = replace(tensor, difference=replace(tensor.difference, unequal=count))
    return Mismatch(
        "values", f"Wrong values in {count:,} of the elements, though it only moves data.", tensor
    )
