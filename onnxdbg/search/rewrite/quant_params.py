"""The values that a quantized tensor can hold, as the rewrite's own scales and zero points define them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from onnxdbg.graph.index import Graph
from onnxdbg.measure.precision import is_float

# The slot of the scale of an operator's quantized result. Its zero point comes next.
RESULT_SCALE = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    "QGemm": 7,
    "QLinearWhere": 7,
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(
        """QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearAveragePool QLinearGlobalAveragePool
        QLinearReduceMean""".split(),
        3,
    ),
}
# These quantize their first input inside, by its range.
INTERNAL_QUANTIZERS = frozenset({"DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MatMulNBits"})
QUANTIZED_OPS = frozenset(
    """DequantizeLinear DynamicQuantizeLinear MatMulInteger ConvInteger MatMulIntegerToFloat QAttention
    GatherBlockQuantized QEmbedLayerNormalization MatMulBnb4""".split()
).union(RESULT_SCALE, INTERNAL_QUANTIZERS)
# These move codes about, and leave their meaning alone.
KEEPS_CODES = frozenset(
    """Identity Reshape Transpose Flatten Squeeze Unsqueeze Gather GatherElements Slice Split Pad MaxPool
    Resize Relu Expand Tile DepthToSpace SpaceToDepth""".split()
)


@dataclass(frozen=True, eq=False)
class QuantParams:
    """value = (code - zero) * scale. The methods raise ValueError for a shape that the scales do not fit."""

    scale: np.ndarray
    zero: np.ndarray  # its dtype is that of the codes
    axis: int = 1
    block: int = 0

    @property
    def codes(self) -> tuple[float, float]:
        """The lowest and the highest."""
        dtype = self.zero.dtype
        info: Any = ml_dtypes.finfo(dtype) if is_float(dtype.name) else ml_dtypes.iinfo(dtype)
        return float(info.min), float(info.max)

    def encode(self, values: np.ndarray) -> np.ndarray:
        scale, zero = self._spread(values.shape)
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(values.astype(np.float32) / scale)
        steps = steps if is_float(self.zero.dtype.name) else np.rint(steps)
        return np.asarray(np.clip(steps + zero, *self.codes)).astype(self.zero.dtype)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        scale, zero = self._spread(codes.shape)
        return np.asarray((codes.astype(np.float32) - zero) * scale)

    def bounds(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        scale, zero = self._spread(shape)
        first, last = ((code - zero) * scale for code in self.codes)
        return np.minimum(first, last), np.maximum(first, last)

    def step(self, values: np.ndarray) -> np.ndarray:
        """The distance to the next value that can be held, which in an 8-bit float grows with the value."""
        scale = np.abs(self._spread(values.shape)[0])
        if not is_float(self.zero.dtype.name):
            return np.asarray(scale)
        info = ml_dtypes.finfo(self.zero.dtype)
        return np.asarray(
            np.maximum(np.abs(values) * float(info.eps), scale * float(info.smallest_subnormal))
        )

    def _spread(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        spread = []
        for array in (self.scale.astype(np.float32), self.zero.astype(np.float32)):
            if array.size == 1:
                spread.append(array.reshape(()))
                continue
            if not -len(shape) <= self.axis < len(shape):
                raise ValueError("no such axis")
            if self.block:
                array = np.repeat(array, self.block, self.axis).take(
                    range(shape[self.axis]), self.axis, mode="clip"
                )
            elif array.ndim == 1:
                array = array.reshape(-1, *[1] * (len(shape) - 1 - self.axis % len(shape)))
            np.broadcast_to(array, shape)
            spread.append(array)
        return spread


def params_at(
    graph: Graph, at: int, scale_slot: int, dtype: np.dtype, axis: int | None = None
) -> QuantParams | None:
    """The grid that a node's operands give, if they are constants. `dtype` is for a missing zero point."""
    scale, zero_name = graph.constant(graph.operand(at, scale_slot)), graph.operand(at, scale_slot + 1)
    zero = graph.constant(zero_name) if zero_name else np.zeros((), dtype)
    if scale is None or zero is None:
        return None
    axis = graph.attribute(at, "axis", 1) if axis is None else axis
    return QuantParams(scale, zero, axis, graph.attribute(at, "block_size", 0))


def result_params(graph: Graph, at: int) -> QuantParams | None:
    if graph.ops[at] not in RESULT_SCALE:
        return None
    element = graph.attribute(at, "output_dtype") or onnx.TensorProto.UINT8
    return params_at(graph, at, RESULT_SCALE[graph.ops[at]], onnx.helper.tensor_dtype_to_np_dtype(element))


def source_of(graph: Graph, codes: str) -> str:
    """The tensor that these codes were picked or moved from."""
    while codes in graph.producer and graph.ops[graph.producer[codes]] in KEEPS_CODES:
        codes = graph.operand(graph.producer[codes], 0)
    return codes


def params_of(graph: Graph, codes: str) -> QuantParams | None:
    """What the codes mean to the node that made them."""
    source = source_of(graph, codes)
    quant = result_params(graph, graph.producer[source]) if source in graph.producer else None
    return quant if quant and (source == codes or quant.scale.size == 1) else None


def dequantized_params(graph: Graph, at: int) -> QuantParams | None:
    """What the codes mean to a DequantizeLinear."""
    source = source_of(graph, graph.operand(at, 0))
    if made := params_of(graph, source):
        return params_at(graph, at, 1, made.zero.dtype)
    if source in graph.initializers:
        element = graph.initializers[source].data_type
        return params_at(graph, at, 1, onnx.helper.tensor_dtype_to_np_dtype(element))
    return params_at(graph, at, 1, graph.constant(source).dtype) if graph.is_constant(source) else None
