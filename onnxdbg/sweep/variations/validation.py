"""Which variations are kept: the checker accepts them, and onnxruntime and `onnx.reference` agree on them.

All three can crash or hang on an odd node, so they run in workers. What the spec forbids or leaves open is dropped
too: two runtimes can happen to agree on it, and a converter that differs would be blamed for nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from onnxdbg.base.errors import ResourceError
from onnxdbg.base.store import write_values
from onnxdbg.base.workspace import Workspace
from onnxdbg.graph import ops
from onnxdbg.graph.model import Model
from onnxdbg.sweep.variations import arrays, spec
from onnxdbg.sweep.variations.shapes import Changes
from onnxdbg.sweep.variations.signature import could_be_a_shape
from onnxdbg.sweep.variations.variation import Variation
from onnxdbg.targets import Evaluator
from onnxdbg.targets.resolve import default_reference
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.runner import Runner

TIMEOUT_SECONDS = 5
TOLERANCE = 1e-4
MOST_ELEMENTS = 200_000
# What a wrong guess raises while it is being put together.
MALFORMED = (ValueError, TypeError, IndexError, KeyError, OverflowError, onnx.defs.SchemaError)


@dataclass(frozen=True, eq=False)
class ValidVariation:
    variation: Variation
    model: bytes
    inputs: dict[str, Any]


def well_formed(changes: Changes) -> Changes:
    """The changes up to the first that an odd node, such as one with a string for a size, cannot take."""
    with suppress(*MALFORMED):
        yield from changes


class Validator:
    def __init__(self) -> None:
        self.workspace = Workspace()
        self.reference = Runner(default_reference(), self.workspace, TIMEOUT_SECONDS)
        self.evaluator = Runner(CheckedEvaluator(), self.workspace, TIMEOUT_SECONDS)
        self._verdicts: dict[bytes, ValidVariation | None] = {}

    def __enter__(self) -> Validator:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for runner in (self.reference, self.evaluator):
            (runner.abort if kind else runner.close)()
        self.workspace.remove()

    def load(self) -> None:
        """Wait for the workers, or raise why one does not load."""
        for runner in (self.reference, self.evaluator):
            runner.facts  # noqa: B018

    def validate(self, make: Callable[[], Variation]) -> ValidVariation | None:
        """Equal variations give the very same object."""
        try:
            with np.errstate(all="ignore"):
                variation = make()
                if variation.size > MOST_ELEMENTS or _is_forbidden(variation):
                    return None
                key = variation.fingerprint()
        except MALFORMED:
            return None
        if key not in self._verdicts:
            self._verdicts[key] = self._judge(variation)
        return self._verdicts[key]

    def _judge(self, variation: Variation) -> ValidVariation | None:
        results = self._run(self.reference, *variation.build())
        if results is None or _is_open(variation, results):
            return None
        model, inputs = variation.build(results)
        if not agree(results, self._run(self.evaluator, model, inputs), TOLERANCE):
            return None
        return (
            None
            if self._inexact(variation, results)
            else ValidVariation(variation, model.SerializeToString(), inputs)
        )

    def _inexact(self, variation: Variation, results: list[Any]) -> bool:
        """Whether integer arithmetic overflowed, or rounded in a way that the spec does not settle."""
        schema, wide = variation.schema, np.dtype(np.float64)
        first = next((operand.value for slot, operand in variation.tensors("data") if slot == 0), None)
        if first is None or not arrays.is_integer(first.dtype) or not variation.outputs[0]:
            return False
        constraint = schema.inputs[0].type_str
        if schema.outputs[0].type_str != constraint or wide not in spec.allowed_dtypes(
            schema, schema.inputs[0]
        ):
            return False
        widened = variation
        for slot, operand in variation.tensors():
            if variation.formal(slot).type_str == constraint:
                widened = widened.with_operand(slot, value=operand.value.astype(wide), source="input")
        exact = self._run(self.evaluator, *widened.build([results[0].astype(wide), *results[1:]]))
        if exact is None or not np.isfinite(exact[0]).all():
            return False
        return not np.array_equal(np.trunc(exact[0]) if variation.op_type == "Div" else exact[0], results[0])

    def _run(self, runner: Runner, model: onnx.ModelProto, inputs: dict[str, Any]) -> list[Any] | None:
        try:
            outcome = runner.run(Model(model), write_values(self.workspace.path / "inputs.bin", inputs))
        except ResourceError:  # a variation can ask for an enormous output
            return None
        try:
            stored: Sequence[Any] = list(outcome.values.values())
            if outcome.failure or sum(value.size for value in stored) > MOST_ELEMENTS:
                return None
            return [value.read() for value in stored]
        finally:
            outcome.discard()


class CheckedEvaluator(Evaluator):
    """`onnx.reference`, for a model that passes the checker and strict shape inference."""

    def convert(self, job: Job) -> Converted:
        onnx.checker.check_model(job.model, full_check=True)
        return super().convert(job)


def agree(first: Any, second: Any, tolerance: float) -> bool:
    """Whether two sources of truth give the same outputs. A target is never judged here, only by `diff`.

    Floats may differ by `tolerance` of each value, and a tenth of that of the largest one.
    """
    if isinstance(first, list) and isinstance(second, list):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(agree(a, b, tolerance) for a, b in pairs)
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        return first is None and second is None
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if "float" not in first.dtype.name:
        return bool(np.array_equal(first, second))
    if first.itemsize <= 2:
        tolerance = max(tolerance, 1e-2)
    first, second = first.astype(np.float64), second.astype(np.float64)
    largest = np.abs(first[np.isfinite(first)]).max(initial=1e-2)
    with np.errstate(all="ignore"):
        return bool(np.allclose(first, second, tolerance, tolerance * largest / 10, equal_nan=True))


def _is_forbidden(variation: Variation) -> bool:
    """Whether the spec rules out what the checker lets through."""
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
    if any(arrays.has_negative(v) and not spec.may_be_negative(schema, name) for name, v in integers.items()):
        return True
    words = {name: value for name, value in attributes.items() if isinstance(value, bytes)}
    if any(spec.is_of_another_version(schema, name, word) for name, word in words.items()):
        return True
    if "pads" in attributes and attributes.get("auto_pad", b"NOTSET") != b"NOTSET":
        return True
    return variation.op_type.startswith("Scatter") and _writes_twice(variation)


def _is_open(variation: Variation, results: Sequence[Any]) -> bool:
    """Judged by the outputs: a value outside the function's domain or a cast's range, or at a jump."""
    given = [operand.value for _, operand in variation.tensors()]
    made = [result for result in results if isinstance(result, np.ndarray)]
    if any(map(_has_nan, made)) and not any(map(_has_nan, given)):
        return True
    if (
        variation.op_type.startswith("Cast")
        and arrays.is_float(given[0].dtype)
        and arrays.is_integer(made[0].dtype)
    ):
        return not np.array_equal(np.trunc(given[0].astype(np.float64)), made[0].astype(np.float64))
    return variation.op_type == "Mod" and arrays.is_float(given[0].dtype) and _nearly_divides(*given)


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
    return arrays.is_float(array.dtype) and bool(np.isnan(array.astype(np.float64)).any())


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
