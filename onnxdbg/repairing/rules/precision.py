"""Computing in another type: a wider one, or plain arithmetic in the place of quantized codes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import onnx

from onnxdbg.repairing.builder import Builder, NotApplicableError, Place, require
from onnxdbg.repairing.facts import Facts
from onnxdbg.repairing.patch import Patch

HALVES = ("float16", "bfloat16")
WIDER = {
    **dict.fromkeys(HALVES, "float32"),
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "int32"),
    **dict.fromkeys(("int32", "uint32"), "int64"),
}
# Operators whose result has another meaning in a wider type, or that name a type themselves.
TIED_TO_TYPE = "Cast CastLike BitCast BitShift BitwiseNot QuantizeLinear DequantizeLinear Constant".split()
# Operators that only pick or compare, so that small integers may pass through them as floats.
PICKING = """Abs ArgMax ArgMin Clip Equal Greater GreaterOrEqual Less LessOrEqual Max MaxPool Min ReduceMax ReduceMin
Relu Sign TopK Where"""


def in_type(b: Builder, inputs: Sequence[str], wider: dict[str, str]) -> list[str]:
    """The node with the operands that share its main type cast by `wider`, and its results cast back."""
    require(b.schema and inputs and b.op not in TIED_TO_TYPE and not b.op.startswith("QLinear"))
    assert b.schema
    formals = [b.schema.inputs[min(slot, len(b.schema.inputs) - 1)].type_str for slot in range(len(inputs))]
    main = int(b.op == "Where")
    narrow = b.dtype(inputs[main])
    require(narrow.name in wider and (b.op != "ReduceL2" or narrow.name in HALVES))  # that may saturate
    chosen = [
        name and (formal == formals[main] or (narrow.name in HALVES and b.dtype(name) == narrow))
        for name, formal in zip(inputs, formals, strict=True)
    ]
    results = b.again(
        *(b.cast(n, wider[narrow.name]) if yes else n for n, yes in zip(inputs, chosen, strict=True))
    )
    return [
        b.cast(new, narrow, always=True) if old and b.dtype(old) == narrow else new
        for old, new in zip(b.node.output, results, strict=True)
    ]


def overflowing_stretch(place: Place) -> Iterator[Patch]:
    """From the culprits on, for as long as a result does not fit float16."""
    facts, graph = place.facts, place.facts.graph
    stretch = {graph.position[node.name] for node in place.culprits if node.name in graph.position}
    for at in range(min(stretch, default=len(graph)), len(graph)):
        if at in stretch and any(_overflows(facts, name) for name in graph.writes[at]):
            stretch.update(graph.children(at))
    try:
        require(stretch)
        yield _in_float32(facts, [graph.nodes[at] for at in sorted(stretch)])
    except NotApplicableError:
        return


def group_in_float32(place: Place) -> Iterator[Patch]:
    try:
        require(len(place.culprits) > 1)
        yield _in_float32(place.facts, place.culprits)
    except NotApplicableError:
        return


def widen(b: Builder, *inputs: str) -> list[str]:
    return in_type(b, inputs, WIDER)


def small_integers_as_floats(b: Builder, *inputs: str) -> list[str]:
    return in_type(b, inputs, dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "float32"))


def _overflows(facts: Facts, name: str) -> bool:
    halved = facts.knows(name) and facts.dtype(name) == np.float16
    return halved and any(not np.isfinite(t[name].read()).all() for t in facts.traces if name in t)


def _in_float32(facts: Facts, nodes: Sequence[onnx.NodeProto]) -> Patch:
    """Each node reads the float32 result of the one before it, so that nothing is rounded in between."""
    patches, wide = [], dict[str, str]()
    for node in nodes:
        b = Builder(facts, node)
        results = in_type(b, node.input, dict.fromkeys(HALVES, "float32"))
        for cast in b.nodes:
            if cast.op_type == "Cast" and cast.input[0] in wide:
                cast.CopyFrom(onnx.helper.make_node("Identity", [wide[cast.input[0]]], cast.output))
        patches.append(b.finish("float32", "", results))
        wide |= {
            one.output[0]: one.input[0]
            for one in b.nodes
            if one.op_type == "Cast" and one.output[0] in node.output
        }
    return replace(reduce(Patch.then, patches), description="Computes these nodes in float32.")


def _along(b: Builder, parameter: str, x: str, axis: int) -> str:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if block := b.get("block_size", 0):
        return b.Gather(parameter, b.Div(b.steps(b.dim(x, axis)), block), axis=axis % b.rank(x))
    if b.rank(parameter) != 1:
        return parameter
    if b.size(parameter, 0) == 1:
        return b.reshape(parameter, [])
    return b.unsqueeze(parameter, range(1, b.rank(x) - axis % b.rank(x)))


def _centred(b: Builder, x: str, zero: str, axis: int, dtype: type = np.float32) -> str:
    wide = b.cast(x, dtype)
    return b.Sub(wide, b.cast(_along(b, zero, x, axis), dtype)) if zero else wide


def _codes(b: Builder, steps: str, zero: str) -> str:
    """Values that are counted in steps of the scale, as the integers of the node's result."""
    dtype = b.dtype(b.result)
    require(dtype.kind in "iu")
    rounded = b.Add(b.Round(steps), b.cast(zero, np.float32)) if zero else b.Round(steps)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return b.cast(
        b.Where(b.Greater(rounded, low), b.Min(rounded, high), low), dtype
    )  # a NaN gets the lowest code


def dequantize(b: Builder, x: str, scale: str, zero: str = "") -> str:
    axis = b.get("axis", 1)
    values = b.Mul(_centred(b, x, zero, axis), b.cast(_along(b, scale, x, axis), np.float32))
    return b.cast(values, b.dtype(b.result))


def quantize(b: Builder, x: str, scale: str, zero: str = "") -> str:
    axis = b.get("axis", 1)
    steps = b.Div(b.cast(x, np.float32), b.cast(_along(b, scale, x, axis), np.float32))
    return _codes(b, steps, zero and _along(b, zero, x, axis))


def _integer_product(b: Builder, left: str, left_zero: str, right: str, right_zero: str) -> str:
    return b.MatMul(_centred(b, left, left_zero, -2, np.int32), _centred(b, right, right_zero, -1, np.int32))


def _integer_conv(b: Builder, x: str, x_zero: str, weights: str, weights_zero: str) -> str:
    """In float32, as ONNX has no Conv of integers; so only where every sum is exact in it."""
    require(np.prod(b.shape(weights)[1:]) * 255 * 255 < 2**24)
    attributes = {one.name: one for one in b.node.attribute}
    return b.Conv(_centred(b, x, x_zero, 1), _centred(b, weights, weights_zero, 0), **attributes)


def matmul_integer(b: Builder, left: str, right: str, left_zero: str = "", right_zero: str = "") -> str:
    return _integer_product(b, left, left_zero, right, right_zero)


def conv_integer(b: Builder, x: str, weights: str, x_zero: str = "", weights_zero: str = "") -> str:
    return b.cast(_integer_conv(b, x, x_zero, weights, weights_zero), np.int32)


def product_of_codes(b: Builder, *inputs: str) -> str:
    x, x_scale, x_zero, weights, weights_scale, weights_zero, scale, zero = inputs[:8]
    if b.op == "QLinearMatMul":
        sums, axes = _integer_product(b, x, x_zero, weights, weights_zero), (-2, -1)
    else:
        sums, axes = _integer_conv(b, x, x_zero, weights, weights_zero), (1, 1)
    sums = b.cast(sums, np.float32)
    if b.input(8):
        sums = b.Add(sums, b.cast(_along(b, b.input(8), b.result, 1), np.float32))
    first, second = (
        b.cast(_along(b, name, b.result, axis), np.float32)
        for name, axis in zip((x_scale, weights_scale), axes, strict=True)
    )
    return _codes(b, b.Mul(sums, b.Div(b.Mul(first, second), b.cast(scale, np.float32))), zero)
