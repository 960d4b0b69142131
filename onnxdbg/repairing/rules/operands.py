"""The same operator with other operands or results: spelled out, cast, reshaped, or kept from being fused."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import onnx
from onnx import helper

from onnxdbg.repairing.builder import Builder, NotApplicableError, Place, RunTimeSize, Size, require
from onnxdbg.repairing.facts import NOTHING
from onnxdbg.repairing.patch import Patch

INT32_MAX = 2**31 - 1
BROADCASTING = """Add Sub Mul Div Mod Pow And Or Xor Equal Less Greater LessOrEqual GreaterOrEqual Max Min Mean Sum
Where PRelu BitShift BitwiseAnd BitwiseOr BitwiseXor"""
INDEXED = "Gather GatherElements Scatter ScatterElements GatherND ScatterND"
MOST_SINGLE_EDGES = 3
# Optimisers remove an Identity, and adding 0 or multiplying by 1, before they fuse.
BARRIERS: dict[str, Callable[[Builder, str], str]] = {
    "Max(x, x)": lambda b, x: b.And(x, x) if b.dtype(x) == "bool" else b.Max(x, x),
    "Neg(Neg(x))": lambda b, x: b.Not(b.Not(x)) if b.dtype(x) == "bool" else b.Neg(b.Neg(x)),
    "Squeeze(Unsqueeze(x))": lambda b, x: b.Squeeze(b.unsqueeze(x, [0]), axes=[0]),
}


def from_the_start(b: Builder, data: str, indices: str) -> str:
    """The node's indices into `data`, with none that is negative."""
    if b.op.endswith("ND"):
        first, count = b.get("batch_dims", 0), b.size(indices, -1)
        sizes = b.vector([b.dim(data, first + axis) for axis in range(count)])
    else:
        sizes = b.scalar(b.dim(data, b.axis(data)))
    return b.Where(b.Less(indices, 0), b.Add(indices, b.cast(sizes, b.dtype(indices))), indices)


def split_sizes(b: Builder, x: str) -> list[Size]:
    given = b.input(1)
    if given and b.facts.value_needs[given] != NOTHING and not b.fix_sizes:
        b.computes_sizes = True
        return [RunTimeSize(b, b.Gather(given, np.int64(number))) for number in range(len(b.node.output))]
    if sizes := b.get("split"):
        return list(sizes)
    total, count = b.dim(x, b.axis(x)), len(b.node.output)
    part = (total + (count - 1)) // count
    if isinstance(total, RunTimeSize):
        return [part] * (count - 1) + [total - part * (count - 1)]
    return [max(0, min(part, total - part * number)) for number in range(count)]


def slice_bounds(b: Builder, x: str) -> dict[int, tuple[Size, Size, int]]:
    """For each sliced axis, the arguments of the `range` of positions that are kept."""
    starts, ends = b.get("starts"), b.get("ends")
    axes, steps = b.get("axes") or range(len(starts)), b.get("steps") or [1] * len(starts)
    bounds = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = b.dim(x, axis)
        last = size - int(step < 0)
        bounds[axis % b.rank(x)] = (
            _position(b, start, size, 0, last),
            _position(b, end, size, -int(step < 0), last),
            step,
        )
    return bounds


def _position(b: Builder, index: int, size: Size, low: int, high: Size) -> Size:
    index = max(-INT32_MAX, min(index, INT32_MAX))  # some targets narrow int64
    place = size + index if index < 0 else index
    if isinstance(size, RunTimeSize):
        return RunTimeSize(b, b.Min(b.Max(b.scalar(place), low), high))
    return min(max(place, low), high)


def non_negative_indices(b: Builder, data: str, indices: str, *rest: str) -> list[str]:
    require(indices not in b.facts.initializers or (b.facts.array(indices) < 0).any())
    return b.again(data, from_the_start(b, data, indices), *rest)


def explicit_axes(b: Builder, x: str = "", *rest: str) -> list[str]:
    require(b.schema and x)
    assert b.schema
    names = {*b.schema.attributes, *(one.name for one in b.schema.inputs)}
    rank = b.rank(b.result if b.op in ("Unsqueeze", "OneHot") else x)
    if b.op == "Transpose":
        return b.again(x, perm=b.get("perm") or list(range(rank))[::-1])
    if "axis" in names:
        require(b.get("axis") is not None and np.ndim(b.get("axis")) == 0 and b.get("axis") < 0)
        return b.again(x, *rest, axis=b.get("axis") + rank)
    require("axes" in names)
    axes = b.get("axes")
    if not axes and b.op == "Squeeze":
        axes = [axis for axis, size in enumerate(b.shape(x)) if size == 1]
    elif not axes and b.op == "Slice":
        axes = range(b.size(rest[0], 0) if rest else len(b.get("starts")))
    elif not axes and b.op.startswith("Reduce") and not b.get("noop_with_empty_axes"):
        axes = range(rank)
    require(axes)
    axes = [axis % rank for axis in axes]
    return b.again(x, *rest, axes=sorted(axes) if b.op.startswith(("Reduce", "Squeeze", "Unsq")) else axes)


def explicit_split(b: Builder, x: str, *_: str) -> list[str]:
    sizes = split_sizes(b, x)
    require(not b.input(1) or not isinstance(sizes[0], RunTimeSize))
    return b.again(x, split=sizes, num_outputs=None)


def explicit_slice(b: Builder, x: str, *_: str) -> str:
    sizes = {axis: b.size(x, axis) for axis in b.get("axes") or range(len(b.get("starts")))}
    b.fix_sizes = True
    kept = {axis: range(*bounds) or range(0) for axis, bounds in slice_bounds(b, x).items()}
    ends = [
        one.stop if one.stop >= 0 else -size - 1
        for size, one in zip(sizes.values(), kept.values(), strict=True)
    ]
    steps = [one.step for one in kept.values()] if b.opset >= 10 else None
    return b.Slice(x, starts=[one.start for one in kept.values()], ends=ends, axes=list(kept), steps=steps)


def explicit_shape(b: Builder, x: str, *_: str) -> str:
    shape = b.shape(b.result)
    if b.op == "Reshape":
        return b.reshape(x, shape)
    return b.Expand(b.unsqueeze(x, range(len(shape) - b.rank(x))), shape=shape)


def explicit_defaults(b: Builder, *inputs: str) -> list[str]:
    require(b.schema)
    assert b.schema
    given = {one.name for one in b.node.attribute}
    defaults = {n: one.default_value for n, one in b.schema.attributes.items() if one.default_value.type}
    return b.again(*inputs, **{name: value for name, value in defaults.items() if name not in given})


def explicit_inputs(b: Builder, *inputs: str) -> list[str]:
    if b.op == "Clip" and b.opset >= 11:
        return b.again(inputs[0], *(b.input(s) or b.extreme(inputs[0], lowest=s == 1) for s in (1, 2)))
    if b.op in ("QuantizeLinear", "DequantizeLinear") and not b.input(2):
        codes = b.result if b.op == "QuantizeLinear" else inputs[0]
        return b.again(*inputs[:2], np.zeros(b.shape(inputs[1]), b.dtype(codes)))
    if b.op == "LayerNormalization" and not b.input(2):
        return b.again(*inputs[:2], np.zeros(b.shape(inputs[1]), b.dtype(inputs[1])))
    require(b.op in ("Conv", "ConvTranspose", "Gemm") and not b.input(2))
    return b.again(*inputs[:2], np.zeros(b.size(b.result, 1), b.dtype(b.result)))


def same_rank(b: Builder, *inputs: str) -> list[str]:
    rank = b.rank(b.result)
    return b.again(*(b.unsqueeze(name, range(rank - b.rank(name))) for name in inputs))


def same_shape(b: Builder, *inputs: str) -> list[str]:
    if b.fix_sizes or b.facts.shape_needs[b.result] == NOTHING:
        shape = b.shape(b.result)
        return b.again(*(name if b.shape(name) == shape else b.Expand(name, shape=shape) for name in inputs))
    b.computes_sizes = True
    whole = inputs[0]
    for name in inputs[1:]:
        whole = b.Expand(whole, b.Shape(name)) if b.rank(name) else whole
    sizes = b.Shape(whole)
    return b.again(whole, *(b.Expand(name, sizes) for name in inputs[1:]))


def without_empty_operands(b: Builder, *inputs: str) -> str:
    empty = [name for name in inputs if b.facts.knows(name) and 0 in b.facts.shape(name)]
    require(0 < len(empty) < len(inputs) and all(0 in b.shape(name) for name in empty))
    return b.concat([name for name in inputs if name not in empty], b.axis(b.result))


def _results(b: Builder, inputs: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each output that is read, with the same output of a copy of the node."""
    pairs = zip(b.node.output, b.again(*inputs), strict=True)
    return [(old if old in b.facts.used else "", new) for old, new in pairs]


def cast_integer_results(b: Builder, *inputs: str) -> list[str]:
    require(len(b.node.output) > 1)
    return [
        b.cast(new, b.dtype(old), always=True) if old and not b.is_float(old) else new
        for old, new in _results(b, inputs)
    ]


def cast_results(b: Builder, *inputs: str) -> list[str]:
    return [b.cast(new, b.dtype(old), always=True) if old else new for old, new in _results(b, inputs)]


def reshape_results(b: Builder, *inputs: str) -> list[str]:
    return [b.reshape(new, b.shape(old)) if old else new for old, new in _results(b, inputs)]


def restore_shape(b: Builder, *inputs: str) -> list[str]:
    require(b.op != "Reshape")
    return reshape_results(b, *inputs)


def restore_operand_shape(b: Builder, *inputs: str) -> list[str]:
    require(inputs and inputs[0] in b.facts.graph.producer)
    return b.again(b.reshape(inputs[0], b.shape(inputs[0])), *inputs[1:])


def widen_indices(b: Builder, data: str, indices: str, *rest: str) -> list[str]:
    return b.again(data, b.cast(indices, np.int64), *rest)


def cast_like(b: Builder, x: str, like: str) -> str:
    return b.Cast(
        x, to=helper.np_dtype_to_tensor_dtype(b.dtype(like)), saturate=None if b.get("saturate", 1) else 0
    )


def scalar_operands(b: Builder, *inputs: str) -> list[str]:
    slots = {"Clip": (1, 2), "Range": (0, 1, 2), "CumSum": (1,), "Trilu": (1,), "Pad": (2,), "OneHot": (1,)}
    slots |= dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), (1, 2)) | {"If": (0,), "Loop": (0, 1)}
    boxed = [name for slot in slots.get(b.op, ()) if (name := b.input(slot)) and b.rank(name)]
    require(boxed and all(math.prod(b.shape(name)) == 1 for name in boxed))
    return b.again(*(b.reshape(name, []) if name in boxed else name for name in inputs))


def break_fusion(place: Place) -> Iterator[Patch]:
    makers = {name: node.name for node in place.nodes for name in node.output if node.op_type != "Constant"}
    blamed = {node.name for node in place.culprits}
    edges = [
        (node, name)
        for node in place.nodes
        for name in dict.fromkeys(node.input)
        if name and name in makers and blamed & {node.name, makers[name]}
    ]
    # Arithmetic on sizes is not fused, and `fold` deals with it.
    edges = [edge for edge in edges if place.facts.knows(edge[1]) and not place.facts.value_needs[edge[1]]]
    edges.sort(key=lambda edge: not blamed >= {edge[0].name, makers[edge[1]]})
    for barrier in BARRIERS:
        for chosen in [*([edge] for edge in edges[:MOST_SINGLE_EDGES]), *([edges] if len(edges) > 1 else [])]:
            try:
                yield _with_barriers(place, barrier, chosen)
            except NotApplicableError:
                continue


def _with_barriers(place: Place, barrier: str, edges: Sequence[tuple[onnx.NodeProto, str]]) -> Patch:
    patches = []
    for node in place.nodes:
        if names := [name for reader, name in edges if reader is node]:
            b = Builder(place.facts, node)
            guarded = {name: BARRIERS[barrier](b, name) for name in names}
            patches.append(b.finish("break-fusion", "", b.again(*(guarded.get(n, n) for n in node.input))))
    description = f"Passes an operand through {barrier}, which changes no value but prevents a fusion."
    return replace(reduce(Patch.then, patches), description=description)
