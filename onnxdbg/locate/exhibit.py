"""One node that differs from the reference on the same inputs, laid out for those who might excuse it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from onnxdbg.errors import OnnxdbgError
from onnxdbg.graph.cut import Piece
from onnxdbg.graph.model import Model
from onnxdbg.inspectors._measure import measure
from onnxdbg.inspectors._precision import Precision, is_float
from onnxdbg.locate.bench import Bench
from onnxdbg.records import Limit, Tensor
from onnxdbg.runner.store import Stored


@dataclass
class Exhibit:
    bench: Bench
    at: int
    given: Mapping[str, Stored]  # the inputs, where they are not the reference's
    tensor: Tensor  # the output that differs
    siblings: list[Tensor]  # all of the node's outputs

    @property
    def op(self) -> str:
        return self.bench.graph.ops[self.at]

    @cached_property
    def expected(self) -> np.ndarray:
        return self.tensor.expected

    @cached_property
    def actual(self) -> np.ndarray:
        return self.tensor.actual

    @cached_property
    def precision(self) -> Precision:
        return self.bench.precision([self.at])

    @cached_property
    def float_inputs(self) -> dict[str, np.ndarray]:
        """Without the large weights."""
        graph = self.bench.graph
        names = [
            n
            for n in graph.reads[self.at]
            if n not in graph.initializers or _is_inline(graph.initializers[n])
        ]
        arrays = {name: self.bench.array(name, self.given) for name in names}
        return {n: a for n, a in arrays.items() if isinstance(a, np.ndarray) and _is_real_float(a.dtype)}

    def input(self, slot: int) -> np.ndarray:
        return self.bench.array(self.bench.graph.nodes[self.at].input[slot], self.given)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.bench.graph.attribute(self.at, name, default)

    def agrees(
        self, actual: np.ndarray, expected: np.ndarray | None = None, limit: Limit | None = None
    ) -> bool:
        """Whether `actual` would have passed."""
        difference = measure(self.expected if expected is None else expected, actual)
        limit = limit or self.tensor._limit
        if difference is None or limit is None or difference.unequal or difference.nonfinite:
            return False
        return difference.l2 <= limit.l2 and difference.peak <= limit.peak

    def agrees_outside(self, free: np.ndarray) -> bool:
        """Whether all that differs lies where `free` is true."""
        return bool(free.any()) and self.agrees(np.where(free, self.expected, self.actual))

    def on_reference(self, changed: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """The output when some inputs are replaced; None if the reference fails or the shape changes."""
        stored = self.bench.lab.workspace.store(changed)
        outcome = self.bench.on_reference([self.at], [self.tensor.name], {**self.given, **stored})
        result = None if outcome.failure else outcome.values[self.tensor.name].read()
        outcome.discard()
        return result if result is not None and result.shape == self.expected.shape else None

    def in_float64(self, *, integers: bool = False) -> np.ndarray | None:
        """With `integers`, the operands that have the output's integer type are widened too."""
        reads = self.bench.graph.reads[self.at]
        operands = reads[:1] if self.op.startswith(("Reduce", "Cum")) else reads
        also = [
            n for n in operands if integers and self.bench.array(n, self.given).dtype == self.expected.dtype
        ]
        exact = in_float64(self.bench, [self.at], self.tensor.name, self.given, also)
        return exact if exact is not None and exact.shape == self.expected.shape else None


def in_float64(
    bench: Bench,
    nodes: Sequence[int],
    name: str,
    given: Mapping[str, Stored] | None = None,
    also: Collection[str] = (),
) -> np.ndarray | None:
    """One output of these nodes by onnx.reference, with their float inputs and `also` widened."""
    inside = set(bench.graph.all_writes(nodes))
    arrays = {n: bench.array(n, given) for at in nodes for n in bench.graph.reads[at] if n not in inside}
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        return None
    arrays = {
        n: a.astype(np.float64) if n in also or _is_real_float(a.dtype) else a for n, a in arrays.items()
    }
    proto = bench.cutter.cut(nodes, [], static=True).model.proto
    proto.graph.ClearField("initializer")
    proto.graph.ClearField("input")
    proto.graph.input.extend(onnx.ValueInfoProto(name=read) for read in arrays)
    proto.graph.output.add(name=name)
    value = evaluate(
        bench, Piece(Model(proto, bench.graph.model.weights), bench.lab.workspace.store(arrays))
    ).get(name)
    return None if value is None else value.read()


def evaluate(bench: Bench, piece: Piece[Stored]) -> dict[str, Stored]:
    """The outputs by onnx.reference; none where it cannot run the piece."""
    with contextlib.suppress(OnnxdbgError):
        return bench.lab.evaluator.run(piece.model, piece.feeds).values
    return {}


def _is_inline(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location != onnx.TensorProto.EXTERNAL


def _is_real_float(dtype: np.dtype) -> bool:
    return is_float(dtype.name) and dtype.kind != "c" and dtype.itemsize > 1
