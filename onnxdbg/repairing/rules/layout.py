"""Operators that only move data, or that describe a shape, in terms of one another."""

from __future__ import annotations

import itertools
import math

import numpy as np
from onnx import numpy_helper

from onnxdbg.repairing.builder import MOST_TABLE_ITEMS, Builder, RunTimeSize, Size, require
from onnxdbg.repairing.rules.operands import slice_bounds, split_sizes

TO_THE_END = 2**31 - 1  # as the end of a Slice, also on targets that narrow int64
MOST_COPIES = 64


def positions(b: Builder, x: str, axis: int) -> str:
    """0, 1, 2 and so on along that axis of `x`, shaped to broadcast against it."""
    axis %= b.rank(x)
    steps = b.steps(b.dim(x, axis))
    return b.unsqueeze(steps, range(1, b.rank(x) - axis))


def take(b: Builder, x: str, axis: int, places: object) -> str:
    return b.Gather(x, np.asarray(places, np.int64), axis=axis)


def split_by_slices(b: Builder, x: str, *_: str) -> list[str]:
    bounds = itertools.pairwise(itertools.accumulate(split_sizes(b, x), initial=0))
    return [b.slice(x, b.axis(x), start, end) for start, end in bounds]


def slice_by_gather(b: Builder, x: str, *_: str) -> str:
    result = x
    for axis, (start, end, step) in slice_bounds(b, x).items():
        if isinstance(start, RunTimeSize):
            result = b.Gather(result, b.Range(start, end, step), axis=axis)
        else:
            result = take(b, result, axis, range(start, end, step))
    return result


def shape_by_slice(b: Builder, x: str) -> str:
    axes = range(b.rank(x))[b.get("start") : b.get("end")]
    require(len(axes) < b.rank(x))
    return take(b, b.Shape(x), 0, axes)


def size_by_shape(b: Builder, x: str) -> str:
    return b.scalar(math.prod(b.dims(x)))


def flatten_by_reshape(b: Builder, x: str) -> str:
    sizes, axis = b.dims(x), b.get("axis")
    rows, columns = math.prod(sizes[:axis]), math.prod(sizes[axis:])
    if len(sizes[:axis]) == 1 and isinstance(rows, RunTimeSize) and isinstance(columns, RunTimeSize):
        return b.Reshape(x, shape=[0, -1])
    return b.reshape(x, [rows, columns])


def squeeze_by_reshape(b: Builder, x: str, *_: str) -> str:
    """Also Unsqueeze."""
    if not (axes := b.get("axes")):
        return b.reshape(x, b.shape(b.result))
    sizes = b.dims(x)
    if b.op == "Squeeze":
        dropped = {axis % len(sizes) for axis in axes}
        return b.reshape(x, [size for axis, size in enumerate(sizes) if axis not in dropped])
    for axis in sorted(axis % b.rank(b.result) for axis in axes):
        sizes.insert(axis, 1)
    return b.reshape(x, sizes)


def reshape_in_steps(b: Builder, x: str, *_: str) -> str:
    return b.reshape(b.reshape(x, [-1]), b.shape(b.result))


def expand_by_broadcast(b: Builder, x: str, shape: str) -> str:
    ones = b.ConstantOfShape(shape, value=numpy_helper.from_array(np.ones(1, b.dtype(x))))
    return b.And(x, ones) if b.dtype(x) == "bool" else b.Mul(x, ones)


def repeat_by_gather(b: Builder, x: str, operand: str) -> str:
    """Expand or Tile."""
    rank = b.rank(b.result)
    before = [1] * (rank - b.rank(x)) + b.dims(x)
    counts = b.value(operand).tolist()
    result = b.unsqueeze(x, range(rank - b.rank(x)))
    for axis, (old, count) in enumerate(zip(before, [1] * (rank - len(counts)) + counts, strict=True)):
        new = count if b.op == "Expand" else old * count
        if count == 1 or old == new:
            continue
        if isinstance(old, RunTimeSize):
            steps = b.steps(new)
            result = b.Gather(result, b.Sub(steps, b.Mul(b.Div(steps, old), old)), axis=axis)
        else:
            result = take(b, result, axis, np.arange(new) % old)
    return result


def tile_by_concat(b: Builder, x: str, repeats: str) -> str:
    for axis, count in enumerate(b.value(repeats).tolist()):
        require(0 < count <= MOST_COPIES)
        x = b.concat([x] * count, axis)
    return x


def fill_by_expand(b: Builder, shape: str) -> str:
    value = b.get("value")
    return b.Expand(np.float32(0) if value is None else numpy_helper.to_array(value).reshape(()), shape)


def range_by_ramp(b: Builder, start: str, limit: str, delta: str) -> str:
    return b.Add(start, b.Mul(np.arange(b.size(b.result, 0), dtype=b.dtype(start)), delta))


def transpose_in_steps(b: Builder, x: str) -> str:
    rank = b.rank(x)
    held = list(range(rank))
    for place, axis in enumerate(b.get("perm") or held[::-1]):
        swap, other = list(range(rank)), held.index(axis)
        swap[place], swap[other], held[place], held[other] = other, place, axis, held[place]
        x = b.transpose(x, swap)
    return x


def concat_in_pairs(b: Builder, x: str, *rest: str) -> str:
    for other in rest:
        x = b.Concat(x, other, axis=b.axis(b.result))
    return x


def blocks_by_transpose(b: Builder, x: str) -> str:
    block, channels_first = b.get("blocksize"), b.get("mode") == "CRD"
    batch, channels, height, width = b.dims(x)
    if b.op == "SpaceToDepth":
        split = [batch, channels, height // block, block, width // block, block]
        order = [0, 1, 3, 5, 2, 4] if channels_first else [0, 3, 5, 1, 2, 4]
        final = [batch, channels * block**2, height // block, width // block]
    else:
        depth = channels // block**2
        split = [batch, *([depth, block, block] if channels_first else [block, block, depth]), height, width]
        order = [0, 1, 4, 2, 5, 3] if channels_first else [0, 3, 4, 1, 5, 2]
        final = [batch, depth, height * block, width * block]
    return b.reshape(b.transpose(b.reshape(x, split), order), final)


def _pads(b: Builder, x: str) -> list[tuple[int, int]]:
    """Before and after, for every axis."""
    pads, rank = b.get("pads"), b.rank(x)
    axes = [axis % rank for axis in b.get("axes") or range(rank)]
    given = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    return [given.get(axis, (0, 0)) for axis in range(rank)]


def pad_and_crop(b: Builder, x: str, _: str = "", value: str = "", axes: str = "") -> str:
    pads = _pads(b, x)
    require(axes or min(map(min, pads)) < 0)

    def cropped(name: str) -> str:
        for axis, (before, after) in enumerate(pads):
            if min(before, after) < 0:
                name = b.slice(name, axis, max(-before, 0), after if after < 0 else TO_THE_END)
        return name

    def padded(name: str) -> str:
        flat = [max(pair[side], 0) for side in (0, 1) for pair in pads]
        return b.again(name, "", value, pads=flat)[0] if any(flat) else name

    # A crop may reach into the constants that the other side adds. The other modes copy from what is left.
    return cropped(padded(x)) if b.get("mode") == "constant" else padded(cropped(x))


def pad_by_gather(b: Builder, x: str, _: str = "", value: str = "", axes: str = "") -> str:
    mode, result = b.get("mode"), x
    for axis, (before, after) in enumerate(_pads(b, x)):
        if not before and not after:
            continue
        size = b.dim(x, axis)
        require(size != 0)
        places = b.Sub(b.steps(size + before + after), before)
        result = b.Gather(result, _padded_places(b, mode, places, size, before, after), axis=axis)
        if mode == "constant":
            inside = b.And(b.Greater(places, -1), b.Less(places, size))
            inside = b.unsqueeze(inside, range(1, b.rank(x) - axis))
            result = b.select(inside, result, value or b.get("value", 0), b.dtype(x))
    return result


def _padded_places(b: Builder, mode: str, places: str, size: Size, before: int, after: int) -> str:
    """Where in the data each place of the result is copied from."""
    first, count = (
        (0, size) if mode == "constant" else (max(-before, 0), size + min(before, 0) + min(after, 0))
    )
    places, last = b.Sub(places, first), b.scalar(count - 1)
    if mode in ("wrap", "reflect"):
        period = b.scalar(count) if mode == "wrap" else b.Mul(last, 2)
        period = b.Where(b.Less(period, 1), 1, period)
        places = b.Mod(b.Add(places, b.Mul(period, max(before, 0))), period)
        return b.Add(b.Where(b.Greater(places, last), b.Sub(period, places), places), first)
    return b.Add(b.Where(b.Less(places, 0), 0, b.Where(b.Greater(places, last), last, places)), first)


def triangle_by_where(b: Builder, x: str, k: str = "") -> str:
    offset = b.Sub(positions(b, x, -1), positions(b, x, -2))
    outside = (b.Less if b.get("upper") else b.Greater)(offset, k or 0)
    return b.select(outside, 0, x, b.dtype(x))


def reverse_by_gather(b: Builder, x: str, lengths: str) -> str:
    time, batch = b.get("time_axis"), b.get("batch_axis")
    steps, lengths = positions(b, x, time), b.unsqueeze(lengths, range(1, b.rank(x) - batch))
    source = b.Where(b.Less(steps, lengths), b.Sub(b.Sub(lengths, 1), steps), steps)
    return b.GatherElements(x, b.Expand(source, b.Shape(x)), axis=time)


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
