"""Operators that only move data, or that describe a shape, in terms of one another."""

from __future__ import annotations

import itertools
import math

import numpy as np
from onnx import numpy_helper

from onnxdbg.repairing.builder import MOST_TABLE_ITEMS, Builder, require
from onnxdbg.repairing.rules.operands import slice_ranges, split_sizes
from onnxdbg.repairing.rules.table import Level, expansion


def positions(b: Builder, x: str, axis: int) -> str:
    """0, 1, 2 and so on along that axis of `x`, shaped to broadcast against it."""
    axis %= b.rank(x)
    steps = b.Range(np.int64(0), b.extent(x, axis), np.int64(1))
    return b.unsqueeze(steps, range(1, b.rank(x) - axis))


def take(b: Builder, x: str, axis: int, places: object) -> str:
    return b.Gather(x, np.asarray(places, np.int64), axis=axis)


@expansion("Split", "with Slice")
def split_by_slices(b: Builder, x: str, *_: str) -> list[str]:
    bounds = itertools.pairwise(itertools.accumulate(split_sizes(b, x), initial=0))
    return [b.slice(x, b.axis(x), start, end) for start, end in bounds]


@expansion("Slice", "with Gather")
def slice_by_gather(b: Builder, x: str, *_: str) -> str:
    for axis, kept in slice_ranges(b, x).items():
        x = take(b, x, axis, kept)
    return x


@expansion("Shape", "as a part of the whole shape")
def shape_by_slice(b: Builder, x: str) -> str:
    axes = range(b.rank(x))[b.get("start") : b.get("end")]
    require(len(axes) < b.rank(x))
    return take(b, b.Shape(x), 0, axes)


@expansion("Size", "from the shape")
def size_by_shape(b: Builder, x: str) -> str:
    total = b.constant(1)
    for axis in range(b.rank(x)):
        total = b.Mul(total, b.extent(x, axis))
    return total


@expansion("Flatten Squeeze Unsqueeze", "with Reshape")
def by_reshape(b: Builder, x: str, *_: str) -> str:
    return b.reshape(x, b.shape(b.result))


@expansion("Reshape", "by way of a flat tensor")
def reshape_in_steps(b: Builder, x: str, *_: str) -> str:
    return b.reshape(b.reshape(x, [-1]), b.shape(b.result))


@expansion("Expand", "by broadcasting")
def expand_by_broadcast(b: Builder, x: str, shape: str) -> str:
    ones = b.ConstantOfShape(shape, value=numpy_helper.from_array(np.ones(1, b.dtype(x))))
    return b.And(x, ones) if b.dtype(x) == "bool" else b.Mul(x, ones)


@expansion("Expand Tile", "with Gather")
def repeat_by_gather(b: Builder, x: str, *_: str) -> str:
    after, before = b.shape(b.result), b.shape(x)
    before = [1] * (len(after) - len(before)) + before
    x = b.unsqueeze(x, range(len(after) - b.rank(x)))
    for axis, (old, new) in enumerate(zip(before, after, strict=True)):
        x = x if old == new else take(b, x, axis, np.arange(new) % old)
    return x


@expansion("ConstantOfShape", "with Expand")
def fill_by_expand(b: Builder, shape: str) -> str:
    value = b.get("value")
    return b.Expand(np.float32(0) if value is None else numpy_helper.to_array(value).reshape(()), shape)


@expansion("Range", "from a constant ramp")
def range_by_ramp(b: Builder, start: str, limit: str, delta: str) -> str:
    return b.Add(start, b.Mul(np.arange(b.size(b.result, 0), dtype=b.dtype(start)), delta))


@expansion("Transpose", "one pair of axes at a time")
def transpose_in_steps(b: Builder, x: str) -> str:
    rank = b.rank(x)
    held = list(range(rank))
    for place, axis in enumerate(b.get("perm") or held[::-1]):
        swap, other = list(range(rank)), held.index(axis)
        swap[place], swap[other], held[place], held[other] = other, place, axis, held[place]
        x = b.transpose(x, swap)
    return x


@expansion("Concat", "two operands at a time")
def concat_in_pairs(b: Builder, x: str, *rest: str) -> str:
    for other in rest:
        x = b.Concat(x, other, axis=b.axis(b.result))
    return x


@expansion("DepthToSpace SpaceToDepth", "with Reshape and Transpose")
def blocks_by_transpose(b: Builder, x: str) -> str:
    block, channels_first = b.get("blocksize"), b.get("mode") == "CRD"
    channels, height, width = (b.size(x, axis) for axis in (1, 2, 3))
    if b.op == "SpaceToDepth":
        split = [-1, channels, height // block, block, width // block, block]
        order = [0, 1, 3, 5, 2, 4] if channels_first else [0, 3, 5, 1, 2, 4]
        final = [-1, channels * block**2, height // block, width // block]
    else:
        depth = channels // block**2
        split = [-1, *([depth, block, block] if channels_first else [block, block, depth]), height, width]
        order = [0, 1, 4, 2, 5, 3] if channels_first else [0, 3, 4, 1, 5, 2]
        final = [-1, depth, height * block, width * block]
    return b.reshape(b.transpose(b.reshape(x, split), order), final)


def _pads(b: Builder, x: str) -> list[tuple[int, int]]:
    """Before and after, for every axis."""
    pads, rank = b.get("pads"), b.rank(x)
    axes = [axis % rank for axis in b.get("axes") or range(rank)]
    given = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    return [given.get(axis, (0, 0)) for axis in range(rank)]


@expansion("Pad", "with pads for every axis, after a Slice for those that are negative", Level.OPERANDS)
def pad_after_crop(b: Builder, x: str, _: str = "", value: str = "", axes: str = "") -> str:
    pads = _pads(b, x)
    require(axes or min(map(min, pads)) < 0)
    for axis, (before, after) in enumerate(pads):
        if min(before, after) < 0:
            x = b.slice(x, axis, max(-before, 0), after if after < 0 else np.iinfo(np.int64).max)
    flat = [max(pair[side], 0) for side in (0, 1) for pair in pads]
    return b.again(x, "", value, pads=flat)[0] if any(flat) else x


@expansion("Pad", "with Gather and Where")
def pad_by_gather(b: Builder, x: str, _: str = "", value: str = "", axes: str = "") -> str:
    mode, result = b.get("mode"), x
    for axis, (before, after) in enumerate(_pads(b, x)):
        if not before and not after:
            continue
        kept = np.arange(max(-before, 0), b.size(x, axis) + min(after, 0))
        require(kept.size)
        widths = (max(before, 0), max(after, 0))
        result = take(b, result, axis, np.pad(kept, widths, "edge" if mode == "constant" else mode))
        if mode == "constant":
            inside = np.pad(np.ones(kept.size, bool), widths).reshape([-1] + [1] * (b.rank(x) - axis - 1))
            result = b.Where(inside, result, value or b.get("value", 0))
    return result


@expansion("Trilu", "with Where")
def triangle_by_where(b: Builder, x: str, k: str = "") -> str:
    offset = b.Sub(positions(b, x, -1), positions(b, x, -2))
    outside = (b.Less if b.get("upper") else b.Greater)(offset, k or 0)
    return b.And(b.Not(outside), x) if b.dtype(x) == "bool" else b.Where(outside, 0, x)


@expansion("ReverseSequence", "with GatherElements")
def reverse_by_gather(b: Builder, x: str, lengths: str) -> str:
    time, batch = b.get("time_axis"), b.get("batch_axis")
    steps, lengths = positions(b, x, time), b.unsqueeze(lengths, range(1, b.rank(x) - batch))
    source = b.Where(b.Less(steps, lengths), b.Sub(b.Sub(lengths, 1), steps), steps)
    return b.GatherElements(x, b.Expand(source, b.Shape(x)), axis=time)


@expansion("Col2Im", "with Gather and ReduceSum", Level.TABULATE)
def columns_by_gather(b: Builder, x: str, *_: str) -> str:
    image, block = b.get("image_shape"), b.get("block_shape")
    count, taps, columns = len(image), math.prod(block), b.size(x, 2)
    pads, ones = b.get("pads", [0] * 2 * count), [1] * count
    require(math.prod(image) * taps <= MOST_TABLE_ITEMS)
    pixels = np.pad(
        np.arange(math.prod(image)).reshape(image), np.reshape(pads, (2, -1)).T, constant_values=-1
    )
    strides, dilations = b.get("strides", ones), b.get("dilations", ones)
    sources = np.full((math.prod(image) + 1, taps), taps * columns)  # the place of an added zero
    for tap, offsets in enumerate(itertools.product(*map(range, block))):
        window = tuple(
            slice(offset * dilation, size - (width - 1 - offset) * dilation, stride)
            for offset, dilation, size, width, stride in zip(
                offsets, dilations, pixels.shape, block, strides, strict=True
            )
        )
        sources[pixels[window].ravel(), tap] = tap * columns + np.arange(columns)
    flat = b.Pad(b.reshape(x, [-1, taps * columns]), pads=[0, 0, 0, 1])
    summed = b.ReduceSum(take(b, flat, 1, sources[:-1]), axes=[2], keepdims=0)
    return b.reshape(summed, [-1, b.size(x, 1) // taps, *image])
