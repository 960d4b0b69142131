"""One node that differs from the reference on the same inputs, as the rules get it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from onnxdbg.base.records import Limit, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.engine.reference import ReferenceTrace, in_float64
from onnxdbg.engine.subgraphs import SubgraphRun
from onnxdbg.graph import ops
from onnxdbg.measure.compare import Mismatch
from onnxdbg.measure.distance import HALF_MAX, measure, saturation_limit
from onnxdbg.measure.precision import REAL_FLOATS, Precision, is_float, is_real_float


@dataclass
class NodeMismatch:
    """One output of one node that differs, with what a rule may ask about it."""

    run: SubgraphRun
    at: int
    given: Mapping[str, Stored]  # the inputs, where they are not the reference's
    tensor: Tensor  # the output that differs
    siblings: list[Tensor]  # all of the node's outputs
    fused_with: Sequence[int] = ()  # nodes that ran with it, unexposed, so that a retest needs them too

    @property
    def trace(self) -> ReferenceTrace:
        return self.run.trace

    @property
    def op(self) -> str:
        return self.trace.graph.ops[self.at]

    @cached_property
    def expected(self) -> np.ndarray:
        return self.tensor.expected

    @cached_property
    def actual(self) -> np.ndarray:
        return self.tensor.actual

    @cached_property
    def precision(self) -> Precision:
        return self.trace.precision([self.at])

    @cached_property
    def float_inputs(self) -> dict[str, np.ndarray]:
        """Without the large weights."""
        graph = self.trace.graph
        names = [
            n
            for n in graph.reads[self.at]
            if n not in graph.initializers or _is_inline(graph.initializers[n])
        ]
        arrays = {name: self.trace.array(name, self.given) for name in names}
        return {n: a for n, a in arrays.items() if isinstance(a, np.ndarray) and is_real_float(a.dtype)}

    @property
    def is_float(self) -> bool:
        return is_float(self.expected.dtype.name)

    @cached_property
    def gap(self) -> np.ndarray:
        return gap(self.actual, self.expected)

    @property
    def is_exact(self) -> bool:
        return self.is_float and not self.fused_with and is_compared_exactly(self.trace, self.at)

    @property
    def nodes(self) -> list[int]:
        return sorted({self.at, *self.fused_with})

    def input(self, slot: int) -> np.ndarray:
        return self.trace.array(self.trace.graph.nodes[self.at].input[slot], self.given)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.trace.graph.attribute(self.at, name, default)

    def agrees(
        self, actual: np.ndarray, expected: np.ndarray | None = None, limit: Limit | None = None
    ) -> bool:
        """Whether `actual` would have passed."""
        masks = self.tensor.name in self.trace.masks
        difference = measure(self.expected if expected is None else expected, actual, masks=masks)
        limit = limit or self.tensor.limit
        if difference is None or limit is None or difference.unequal or difference.nonfinite:
            return False
        if self.is_exact and difference.l2:
            return not count_changed(self.expected if expected is None else expected, actual, self.precision)
        return limit.allows(difference)

    def agrees_outside(self, free: np.ndarray) -> bool:
        """Whether all that differs lies where `free` is true."""
        return bool(free.any()) and self.agrees(np.where(free, self.expected, self.actual))

    def on_reference(self, changed: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """The output when some inputs are replaced; None if the reference fails or the shape changes."""
        stored = self.trace.session.workspace.store(changed)
        outcome = self.trace.replay([self.at], [self.tensor.name], {**self.given, **stored})
        result = None if outcome.failure else outcome.values[self.tensor.name].read()
        outcome.discard()
        return result if result is not None and result.shape == self.expected.shape else None

    def in_float64(self, *, integers: bool = False) -> np.ndarray | None:
        """With `integers`, the operands that have the output's integer type are widened too."""
        reads = self.trace.graph.reads[self.at]
        operands = reads[:1] if self.op.startswith(("Reduce", "Cum")) else reads
        also = [
            n for n in operands if integers and self.trace.array(n, self.given).dtype == self.expected.dtype
        ]
        exact = in_float64(self.trace, [self.at], self.tensor.name, self.given, also)
        return exact if exact is not None and exact.shape == self.expected.shape else None


def is_misshapen(tensor: Tensor) -> bool:
    """Whether its dtype or its shape is wrong, so that there are no values to compare."""
    return tensor.actual_dtype != tensor.expected_dtype or tensor.difference is None


def _is_inline(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location != onnx.TensorProto.EXTERNAL


def gap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(first.astype(np.float64) - second.astype(np.float64)))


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
