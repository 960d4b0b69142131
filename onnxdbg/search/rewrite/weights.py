"""The quantized or narrowed weights of a region, each beside the original weight that it stands for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from onnxdbg.base.thresholds import MOST_WEIGHT_STEPS, SMALLEST_HALF
from onnxdbg.graph.index import Graph
from onnxdbg.measure.precision import coarsest
from onnxdbg.search.rewrite.quant_params import (
    QuantParams,
    dequantized_params,
    params_at,
    params_of,
    source_of,
)

# For each quantized operand: the slots of its codes, scale and zero point, and the axis of its scales.
OPERANDS = {
    "QLinearConv": [(3, 4, 5, 0)],
    "DynamicQuantizeMatMul": [(1, 2, 3, -1)],
    "MatMulIntegerToFloat": [(1, 3, 5, -1)],
    "QAttention": [(1, 4, 7, -1)],
    **{op: [(0, 1, 2, -2), (3, 4, 5, -1)] for op in ("QLinearMatMul", "QLinearAdd", "QLinearMul", "QGemm")},
}
OTHER_CODES = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "MatMulNBits", "MatMulBnb4"), (0, 1)),
    "DynamicQuantizeLSTM": (1, 2),
    "GatherBlockQuantized": (0,),
    "QEmbedLayerNormalization": (2, 3, 4, 5, 6),
}
BIAS_SLOT = {"QLinearConv": 8, "QGemm": 6}


@dataclass(frozen=True, eq=False)
class Weight:
    """A constant of the rewrite that is quantized or narrowed."""

    name: str  # of the rewrite's tensor that holds the codes
    values: np.ndarray  # what they mean
    quant: QuantParams | None = None  # None for a narrow float

    @property
    def is_bias(self) -> bool:
        """In int32, whose scale is not chosen to fit it, so that clipping it is never ordinary."""
        return self.quant is not None and self.quant.zero.dtype == np.int32


@dataclass(eq=False)
class WeightPair:
    """A Weight beside the original weight that it stands for."""

    weight: Weight
    name: str  # in the original
    original: np.ndarray  # laid out as the weight is
    shape: tuple[int, ...]
    transposed: bool

    @cached_property
    def steps(self) -> float:
        """How far the furthest element is from the original's, once that is clipped to the range."""
        quant, values, original = self.weight.quant, self.weight.values.astype(np.float32), self.original
        if quant:
            original = original if self.weight.is_bias else np.clip(original, *quant.bounds(original.shape))
            step = quant.step(original) + 1e-6 * np.abs(original)
        else:
            step = 2 * coarsest([self.weight.values.dtype.name]).rounding * np.abs(original) + SMALLEST_HALF
        return float(np.nan_to_num(np.abs(values - original) / step).max(initial=0))

    @property
    def faithful(self) -> bool:
        return self.steps <= MOST_WEIGHT_STEPS

    def as_original(self, *, ideal: bool = False) -> np.ndarray:
        """The weight in the original's layout. With `ideal`, as rounding to the nearest leaves it."""
        quant, values = self.weight.quant, self.weight.values
        if ideal and self.weight.is_bias:
            values = self.original
        elif ideal:
            values = (
                quant.decode(quant.encode(self.original)) if quant else self.original.astype(values.dtype)
            )
        return (values.T if self.transposed else values).reshape(self.shape).astype(self.original.dtype)

    def describe(self) -> str:
        values, original = (a.astype(np.float64) for a in (self.weight.values, self.original))
        text = f'"{self.weight.name}" is up to {self.steps:.3g} steps of its rounding away from "{self.name}"'
        gap, gain = values - original, float(np.vdot(values, original) / (np.vdot(original, original) or 1))
        if self.weight.quant is None:
            return f"{text}."
        if np.linalg.norm(values - gain * original) < np.linalg.norm(gap) / 1.5:
            return f"{text}. It is {gain:.3g} times as large, so check its scale."
        if gap.std() < abs(gap.mean()):
            return f"{text}. It is shifted by {gap.mean():.3g}, so check its zero point."
        return f"{text}. Check its codes and scales, and the axis along which these apply."


def weights_of(graph: Graph, nodes: Sequence[int]) -> list[Weight]:
    found: dict[str, Weight] = {}
    for at in nodes:
        with contextlib.suppress(ValueError):  # scales that do not fit the codes
            found.update((weight.name, weight) for weight in _quantized(graph, at))
        for name in graph.reads[at] if graph.ops[at] != "DequantizeLinear" else ():
            if is_narrow(graph, name):
                found[name] = Weight(name, graph.constant(name))
    return list(found.values())


def unread_codes(graph: Graph, nodes: Sequence[int]) -> Iterator[str]:
    """The codes that operators hold in a layout which `weights_of` does not know, or not always."""
    for at in nodes:
        names = (graph.operand(at, slot) for slot in OTHER_CODES.get(graph.ops[at], ()))
        yield from (name for name in names if "int" in constant_dtype(graph, name))


def is_narrow(graph: Graph, name: str) -> bool:
    return constant_dtype(graph, name) in ("float16", "bfloat16")


def constant_dtype(graph: Graph, name: str) -> str:
    if not graph.is_constant(name):
        return ""
    tensor = graph.initializers.get(name) or graph.attribute(graph.producer[name], "value")
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name if tensor else ""


def pair_weights(weights: Sequence[Weight], originals: Mapping[str, np.ndarray]) -> list[WeightPair]:
    """One to one, by size and nearness. A wrong match costs nothing, as it explains no output."""
    candidates = []
    for weight in weights:
        values = weight.values
        for name, original in originals.items():
            layouts = [(original.reshape(values.shape), False)] if original.size == values.size else []
            if original.ndim == 2 and original.T.shape == values.shape:
                layouts.append((original.T, True))
            for laid, transposed in layouts:
                gap = np.linalg.norm(values.astype(np.float32) - laid) / (np.linalg.norm(laid) or 1)
                candidates.append(
                    (np.nan_to_num(gap), WeightPair(weight, name, laid, original.shape, transposed))
                )
    found: list[WeightPair] = []
    for _, candidate in sorted(candidates, key=lambda item: item[0]):
        if all(candidate.name != m.name and candidate.weight is not m.weight for m in found):
            found.append(candidate)
    return found


def _quantized(graph: Graph, at: int) -> Iterator[Weight]:
    op = graph.ops[at]
    if op == "DequantizeLinear":
        yield from _decoded(graph, source_of(graph, graph.operand(at, 0)), dequantized_params(graph, at))
    elif op == "MatMulNBits":
        yield from _unpacked(graph, at)
    elif op in ("MatMulInteger", "ConvInteger"):
        for slot in (0, 1):
            axis = 0 if op == "ConvInteger" else slot - 2
            yield from _operand(graph, at, slot, _later_scale(graph, at), slot + 2, axis)
    for slot, scale, zero, axis in OPERANDS.get(op, ()):
        axis = 0 if slot and graph.attribute(at, "transB") else axis
        yield from _operand(graph, at, slot, graph.constant(graph.operand(at, scale)), zero, axis)
    if op in BIAS_SLOT:
        scales = [params_at(graph, at, slot, np.dtype("uint8")) for slot in (1, 4)]
        if scales[0] and scales[1]:
            quant = QuantParams(scales[0].scale * scales[1].scale, np.zeros((), np.int32), -1)
            yield from _decoded(graph, graph.operand(at, BIAS_SLOT[op]), quant)


def _operand(
    graph: Graph, at: int, slot: int, scale: np.ndarray | None, zero: int, axis: int
) -> Iterator[Weight]:
    name = graph.operand(at, slot)
    if scale is not None and (dtype := constant_dtype(graph, name)):
        point = graph.constant(graph.operand(at, zero))
        yield from _decoded(
            graph, name, QuantParams(scale.ravel(), np.zeros((), dtype) if point is None else point, axis)
        )


def _decoded(graph: Graph, name: str, quant: QuantParams | None) -> Iterator[Weight]:
    codes = graph.constant(name)
    if codes is None and name in graph.producer and graph.ops[graph.producer[name]] == "QuantizeLinear":
        floats, encoding = graph.constant(graph.operand(graph.producer[name], 0)), params_of(graph, name)
        codes = encoding.encode(floats) if encoding and floats is not None else None
    if quant and codes is not None:
        yield Weight(name, quant.decode(codes), quant)


def _later_scale(graph: Graph, at: int) -> np.ndarray | None:
    """An integer product is cast and then multiplied by the weight's scale times the input's."""
    for cast in graph.children(at):
        for product in graph.children(cast):
            for factors in graph.parents(product) if graph.ops[product] == "Mul" else ():
                scales = [name for name in graph.reads[factors] if graph.is_constant(name)]
                if graph.ops[factors] == "Mul" and scales:
                    return np.asarray(graph.constant(scales[0]))
    return None


def _unpacked(graph: Graph, at: int) -> Iterator[Weight]:
    packed, scales, zeros = (graph.constant(graph.operand(at, slot)) for slot in (1, 2, 3))
    bits, rows, length = (graph.attribute(at, name, 4) for name in ("bits", "N", "K"))
    if packed is None or scales is None or (zeros is not None and zeros.dtype != np.uint8):
        return

    def fields(array: np.ndarray) -> np.ndarray:
        shifted = array.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return (shifted & (2**bits - 1)).reshape(rows, -1)

    scales = scales.reshape(rows, -1)
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if zeros is None else fields(zeros)[:, : scales.shape[1]]
    quant = QuantParams(scales, zeros.astype(f"uint{bits}"), 1, graph.attribute(at, "block_size"))
    yield Weight(graph.operand(at, 1), quant.decode(fields(packed)[:, :length]), quant)
