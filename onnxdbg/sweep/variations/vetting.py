"""Which variations are kept: the checker accepts them, and onnxruntime and `onnx.reference` agree on them.

All three can crash or hang on an odd node, so they run in workers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxdbg.base.errors import ResourceError
from onnxdbg.base.store import write_values
from onnxdbg.base.workspace import Workspace
from onnxdbg.graph.model import Model
from onnxdbg.sweep.agreement import agree
from onnxdbg.sweep.variations import spec, undefined, values
from onnxdbg.sweep.variations.checked import CheckedEvaluator
from onnxdbg.sweep.variations.shapes import Changes
from onnxdbg.sweep.variations.variation import Variation
from onnxdbg.targets.resolve import default_reference
from onnxdbg.worker.runner import Runner

TIMEOUT_SECONDS = 5
TOLERANCE = 1e-4
MOST_ELEMENTS = 200_000
# What a wrong guess raises while it is being put together.
MALFORMED = (ValueError, TypeError, IndexError, KeyError, OverflowError, onnx.defs.SchemaError)


@dataclass(frozen=True, eq=False)
class Vetted:
    variation: Variation
    model: bytes
    inputs: dict[str, Any]


def well_formed(changes: Changes) -> Changes:
    """The changes up to the first that an odd node, such as one with a string for a size, cannot take."""
    with suppress(*MALFORMED):
        yield from changes


class Vetter:
    def __init__(self) -> None:
        self.workspace = Workspace()
        self.reference = Runner(default_reference(), self.workspace, TIMEOUT_SECONDS)
        self.evaluator = Runner(CheckedEvaluator(), self.workspace, TIMEOUT_SECONDS)
        self._verdicts: dict[bytes, Vetted | None] = {}

    def __enter__(self) -> Vetter:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for runner in (self.reference, self.evaluator):
            (runner.abort if kind else runner.close)()
        self.workspace.remove()

    def load(self) -> None:
        """Wait for the workers, or raise why one does not load."""
        for runner in (self.reference, self.evaluator):
            runner.facts  # noqa: B018

    def vet(self, make: Callable[[], Variation]) -> Vetted | None:
        """Equal variations give the very same object."""
        try:
            with np.errstate(all="ignore"):
                variation = make()
                if variation.size > MOST_ELEMENTS or undefined.is_forbidden(variation):
                    return None
                key = variation.fingerprint()
        except MALFORMED:
            return None
        if key not in self._verdicts:
            self._verdicts[key] = self._judge(variation)
        return self._verdicts[key]

    def _judge(self, variation: Variation) -> Vetted | None:
        results = self._run(self.reference, *variation.build())
        if results is None or undefined.is_open(variation, results):
            return None
        model, inputs = variation.build(results)
        if not agree(results, self._run(self.evaluator, model, inputs), TOLERANCE):
            return None
        return (
            None
            if self._inexact(variation, results)
            else Vetted(variation, model.SerializeToString(), inputs)
        )

    def _inexact(self, variation: Variation, results: list[Any]) -> bool:
        """Whether integer arithmetic overflowed, or rounded in a way that the spec does not settle."""
        schema, wide = variation.schema, np.dtype(np.float64)
        first = next((operand.value for slot, operand in variation.tensors("data") if slot == 0), None)
        if first is None or not values.is_integer(first.dtype) or not variation.outputs[0]:
            return False
        constraint = schema.inputs[0].type_str
        if schema.outputs[0].type_str != constraint or wide not in spec.allowed_dtypes(
            schema, schema.inputs[0]
        ):
            return False
        twin = variation
        for slot, operand in variation.tensors():
            if variation.formal(slot).type_str == constraint:
                twin = twin.with_operand(slot, value=operand.value.astype(wide), source="input")
        exact = self._run(self.evaluator, *twin.build([results[0].astype(wide), *results[1:]]))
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
