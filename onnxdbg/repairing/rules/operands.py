"""Saying outright what an operator would otherwise work out: axes, indices, sizes, broadcasting and defaults."""

from __future__ import annotations

import numpy as np

from onnxdbg.repairing.builder import Builder, require
from onnxdbg.repairing.rules.table import Level, node_rule

BROADCASTING = """Add Sub Mul Div Mod Pow And Or Xor Equal Less Greater LessOrEqual GreaterOrEqual Max Min Mean Sum
Where PRelu BitShift BitwiseAnd BitwiseOr BitwiseXor"""
INDEXED = "Gather GatherElements Scatter ScatterElements GatherND ScatterND"


def from_the_start(b: Builder, data: str, indices: str) -> str:
    """The node's indices into `data`, with none that is negative."""
    if b.op.endswith("ND"):
        first, count = b.get("batch_dims", 0), b.size(indices, -1)
        sizes = b.concat([b.unsqueeze(b.extent(data, first + axis), [0]) for axis in range(count)], 0)
    else:
        sizes = b.extent(data, b.axis(data))
    return b.Where(b.Less(indices, 0), b.Add(indices, b.cast(sizes, b.dtype(indices))), indices)


def split_sizes(b: Builder, x: str) -> list[int]:
    if sizes := b.get("split"):
        return list(sizes)
    total, count = b.size(x, b.axis(x)), len(b.node.output)
    part = -(-total // count)
    return [max(0, min(part, total - part * number)) for number in range(count)]


def slice_ranges(b: Builder, x: str) -> dict[int, range]:
    """For each sliced axis, the positions that are kept."""
    starts, ends = b.get("starts"), b.get("ends")
    axes, steps = b.get("axes") or range(len(starts)), b.get("steps") or [1] * len(starts)
    ranges = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = b.size(x, axis)
        # ONNX clamps a start before the first item to that item, where Python keeps nothing.
        ranges[axis % b.rank(x)] = range(size)[max(start, -size) : end : step]
    return ranges


@node_rule("non-negative-indices", Level.OPERANDS, INDEXED, "Counts {op}'s negative indices from the start.")
def non_negative_indices(b: Builder, data: str, indices: str, *rest: str) -> list[str]:
    require(indices not in b.facts.initializers or (b.facts.array(indices) < 0).any())
    return b.again(data, from_the_start(b, data, indices), *rest)


@node_rule("explicit-axes", Level.OPERANDS, None, "Lists {op}'s axes, counted from the start.")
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


@node_rule("explicit-sizes", Level.OPERANDS, "Split", "Gives Split the size of each part.")
def explicit_split(b: Builder, x: str, *_: str) -> list[str]:
    return b.again(x, split=split_sizes(b, x), num_outputs=None)


@node_rule("explicit-sizes", Level.OPERANDS, "Slice", "Gives Slice bounds that lie within its operand.")
def explicit_slice(b: Builder, x: str, *_: str) -> str:
    kept = {axis: one if one else range(0) for axis, one in slice_ranges(b, x).items()}
    ends = [one.stop if one.stop >= 0 else -b.size(x, axis) - 1 for axis, one in kept.items()]
    steps = [one.step for one in kept.values()] if b.opset >= 10 else None
    return b.Slice(x, starts=[one.start for one in kept.values()], ends=ends, axes=list(kept), steps=steps)


@node_rule("explicit-sizes", Level.OPERANDS, "Reshape Expand", "Gives {op} every size of its result.")
def explicit_shape(b: Builder, x: str, *_: str) -> str:
    shape = b.shape(b.result)
    if b.op == "Reshape":
        return b.reshape(x, shape)
    return b.Expand(b.unsqueeze(x, range(len(shape) - b.rank(x))), shape=shape)


@node_rule("explicit-defaults", Level.OPERANDS, None, "Writes out the defaults of {op}'s attributes.")
def explicit_defaults(b: Builder, *inputs: str) -> list[str]:
    require(b.schema)
    assert b.schema
    given = {one.name for one in b.node.attribute}
    defaults = {n: one.default_value for n, one in b.schema.attributes.items() if one.default_value.type}
    return b.again(*inputs, **{name: value for name, value in defaults.items() if name not in given})


@node_rule(
    "explicit-defaults", Level.OPERANDS, None, "Gives {op} the operands that it leaves to their default."
)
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


@node_rule("explicit-broadcast", Level.OPERANDS, BROADCASTING, "Gives {op}'s operands the same rank.")
def same_rank(b: Builder, *inputs: str) -> list[str]:
    rank = b.rank(b.result)
    return b.again(*(b.unsqueeze(name, range(rank - b.rank(name))) for name in inputs))


@node_rule(
    "explicit-broadcast", Level.EXPAND, BROADCASTING, "Expands {op}'s operands to the shape of its result."
)
def same_shape(b: Builder, *inputs: str) -> list[str]:
    shape = b.shape(b.result)
    return b.again(*(name if b.shape(name) == shape else b.Expand(name, shape=shape) for name in inputs))


@node_rule("drop-empty", Level.OPERANDS, "Concat", "Leaves the empty operands out of Concat.")
def without_empty_operands(b: Builder, *inputs: str) -> str:
    empty = [name for name in inputs if b.facts.knows(name) and 0 in b.facts.shape(name)]
    require(0 < len(empty) < len(inputs) and all(0 in b.shape(name) for name in empty))
    return b.concat([name for name in inputs if name not in empty], b.axis(b.result))
