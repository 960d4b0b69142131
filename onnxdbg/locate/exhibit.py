"""One node that differs from the reference on the same inputs, laid out for those who might excuse it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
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
        """The output by onnx.reference with float inputs, or those of the output's integer type, widened."""
        bench, name = self.bench, self.tensor.name
        arrays = {read: bench.array(read, self.given) for read in bench.graph.reads[self.at]}
        for read, array in arrays.items():
            if not isinstance(array, np.ndarray):
                return None
            is_operand = read == bench.graph.reads[self.at][0] or not self.op.startswith(("Reduce", "Cum"))
            if _is_real_float(array.dtype) or (
                integers and is_operand and array.dtype == self.expected.dtype
            ):
                arrays[read] = array.astype(np.float64)
        proto = bench.cutter.cut([self.at], [], static=True).model.proto
        proto.graph.ClearField("initializer")
        proto.graph.ClearField("input")
        proto.graph.input.extend(onnx.ValueInfoProto(name=read) for read in arrays)
        proto.graph.output.add(name=name)
        piece = Piece(Model(proto, bench.graph.model.weights), bench.lab.workspace.store(arrays))
        value = evaluate(bench, piece).get(name)
        return value.read() if value is not None and value.shape == self.expected.shape else None


def evaluate(bench: Bench, piece: Piece[Stored]) -> dict[str, Stored]:
    """The outputs by onnx.reference; none where it cannot run the piece."""
    with contextlib.suppress(OnnxdbgError):
        return bench.lab.evaluator.run(piece.model, piece.feeds).values
    return {}


def _is_inline(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location != onnx.TensorProto.EXTERNAL


def _is_real_float(dtype: np.dtype) -> bool:
    return is_float(dtype.name) and dtype.kind != "c" and dtype.itemsize > 1
