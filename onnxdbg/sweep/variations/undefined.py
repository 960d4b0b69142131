"""What the checker lets through although the spec forbids it or leaves its result open.

Two runtimes can agree on such a case by habit, and a converter that differs would be blamed for nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from onnxdbg.graph import ops
from onnxdbg.sweep.variations import spec, values
from onnxdbg.sweep.variations.signature import could_be_a_shape
from onnxdbg.sweep.variations.variation import Variation


def is_forbidden(variation: Variation) -> bool:
    schema, attributes = variation.schema, variation.attributes
    if variation.op_type in ops.RANDOM or (variation.op_type == "Loop" and not any(variation.inputs[:1])):
        return True  # the one has no single answer, and the other may never end
    integers = {name: value for name, value in attributes.items() if _holds_integers(value)}
    for slot, operand in variation.tensors():
        if operand.source == "Shape" and not could_be_a_shape(operand.value):
            return True
        formal = variation.formal(slot)
        if not spec.allows_rank(schema.name, formal.name, formal.description, operand.value.ndim):
            return True
        if spec.is_index(schema, formal):
            integers[formal.name] = operand.value
    if "ignore_index" in attributes:  # a label may be anything that is ignored
        integers = {name: np.setdiff1d(value, attributes["ignore_index"]) for name, value in integers.items()}
    if any(values.has_negative(v) and not spec.may_be_negative(schema, name) for name, v in integers.items()):
        return True
    words = {name: value for name, value in attributes.items() if isinstance(value, bytes)}
    if any(spec.is_of_another_version(schema, name, word) for name, word in words.items()):
        return True
    if "pads" in attributes and attributes.get("auto_pad", b"NOTSET") != b"NOTSET":
        return True
    return variation.op_type.startswith("Scatter") and _writes_twice(variation)


def is_open(variation: Variation, results: Sequence[Any]) -> bool:
    """Judged by the outputs: a value outside the function's domain or a cast's range, or at a jump."""
    given = [operand.value for _, operand in variation.tensors()]
    made = [result for result in results if isinstance(result, np.ndarray)]
    if any(map(_has_nan, made)) and not any(map(_has_nan, given)):
        return True
    if (
        variation.op_type.startswith("Cast")
        and values.is_float(given[0].dtype)
        and values.is_integer(made[0].dtype)
    ):
        return not np.array_equal(np.trunc(given[0].astype(np.float64)), made[0].astype(np.float64))
    return variation.op_type == "Mod" and values.is_float(given[0].dtype) and _nearly_divides(*given)


def _nearly_divides(dividend: np.ndarray, divisor: np.ndarray) -> bool:
    """A remainder jumps at each whole quotient, and rounding decides on which side it lands."""
    with np.errstate(all="ignore"):
        quotient = dividend.astype(np.float64) / divisor.astype(np.float64)
        slack = 2 * float(ml_dtypes.finfo(dividend.dtype).eps) * np.abs(quotient)
        return bool((np.abs(quotient - np.round(quotient)) < slack).any())


def _holds_integers(value: Any) -> bool:
    return isinstance(value, int) or (
        isinstance(value, list) and all(isinstance(item, int) for item in value)
    )


def _has_nan(array: np.ndarray) -> bool:
    return values.is_float(array.dtype) and bool(np.isnan(array.astype(np.float64)).any())


def _writes_twice(variation: Variation) -> bool:
    operand, shape = variation.inputs[1], variation.shape
    if variation.attributes.get("reduction", b"none") != b"none" or not operand or not operand.value.size:
        return False
    indices = operand.value
    if variation.op_type == "ScatterND":
        rows = indices.reshape(-1, indices.shape[-1]) % np.maximum(1, shape[: indices.shape[-1]])
        return len(np.unique(rows, axis=0)) < len(rows)
    axis = variation.attributes.get("axis", 0)
    return bool((np.diff(np.sort(indices % max(1, shape[axis]), axis), axis=axis) == 0).any())
