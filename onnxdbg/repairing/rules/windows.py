"""Operators that compute each result from a window of pixels: convolutions, pools, resizing and sampling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from onnxdbg.repairing.builder import MOST_TABLE_ITEMS, Builder, RunTimeSize, Size, require
from onnxdbg.repairing.facts import NOTHING
from onnxdbg.repairing.rules.elementwise import round_to_even
from onnxdbg.repairing.rules.layout import TO_THE_END, take

MOST_GROUPS = 64
MOST_TAPS = 64
MOST_FACTOR = 16
ROUNDING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


@dataclass(frozen=True)
class Window:
    """The attributes of a convolution or a pool, with nothing left to a default or to `auto_pad`."""

    kernel_shape: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[Size]

    @classmethod
    def of(cls, b: Builder, x: str) -> Window:
        count = b.rank(x) - 2
        weights = b.input(3 if b.op == "QLinearConv" else 1)
        kernel = b.get("kernel_shape") or [b.size(weights, 2 + axis) for axis in range(count)]
        strides, dilations = b.get("strides", [1] * count), b.get("dilations", [1] * count)
        window = cls(kernel, strides, dilations, b.get("pads", [0] * 2 * count))
        if not b.get("auto_pad").startswith("SAME") and not b.get("output_shape"):
            return window
        varies = any(b.facts.size_needs(x, 2 + axis) != NOTHING for axis in range(count))
        if varies and (pads := window.same_padding_of_any_size(b)):
            return replace(window, pads=pads)
        totals = [window.same_padding(b, x, axis) for axis in range(count)]
        halves = [(total + int(b.get("auto_pad") != "SAME_UPPER")) // 2 for total in totals]
        # Where a transposed convolution must grow, it does so at the end.
        starts = [half if isinstance(half, RunTimeSize) else max(half, 0) for half in halves]
        return replace(
            window, pads=starts + [total - start for total, start in zip(totals, starts, strict=True)]
        )

    @classmethod
    def fixed(cls, b: Builder, x: str) -> Window:
        """With padding that is a number, even if that fixes a size."""
        b.fix_sizes = True
        window = cls.of(b, x)
        require(window.is_static)
        return window

    @property
    def is_static(self) -> bool:
        return not any(isinstance(pad, RunTimeSize) for pad in self.pads)

    def span(self, axis: int) -> int:
        return (self.kernel_shape[axis] - 1) * self.dilations[axis] + 1

    def same_padding_of_any_size(self, b: Builder) -> list[Size] | None:
        """Where the start is padded alike at every size. What the end has too much, no window reaches."""
        if b.op == "ConvTranspose" or b.get("ceil_mode") or (b.op != "Conv" and max(self.dilations) > 1):
            return None
        extra, starts = int(b.get("auto_pad") != "SAME_UPPER"), []
        for axis, stride in enumerate(self.strides):
            span = self.span(axis)
            if (start := (span - 1 + extra) // 2) != (max(span - stride, 0) + extra) // 2:
                return None
            starts.append(start)
        return [*starts, *(self.span(axis) - 1 - start for axis, start in enumerate(starts))]

    def same_padding(self, b: Builder, x: str, axis: int) -> Size:
        """Of both ends together, for `auto_pad` or `output_shape`."""
        stride, span = self.strides[axis], self.span(axis)
        if b.op == "ConvTranspose":
            span += b.get("output_padding", [0] * len(self.strides))[axis]
            if not b.get("output_shape"):
                return span - stride
            return (b.size(x, 2 + axis) - 1) * stride + span - b.size(b.result, 2 + axis)
        if b.op != "Conv" and self.dilations[axis] > 1:  # runtimes disagree, so follow the reference's result
            return max((b.size(b.result, 2 + axis) - 1) * stride + span - b.size(x, 2 + axis), 0)
        # It depends on the size only by how much of the last stride is left.
        by_remainder = [max(span - (rest or stride), 0) for rest in range(stride)]
        if len(set(by_remainder)) == 1:
            return by_remainder[0]
        rest = b.dim(x, 2 + axis) % stride
        if isinstance(rest, RunTimeSize):
            return RunTimeSize(b, b.Gather(np.array(by_remainder, np.int64), rest))
        return by_remainder[rest]

    def attributes(self, b: Builder) -> dict[str, object]:
        known = b.schema.attributes if b.schema else {}
        return {"auto_pad": None, "output_shape": None} | {k: v for k, v in vars(self).items() if k in known}

    def all_pads(self) -> list[Size]:
        """For Pad, which also counts the batch and the channels."""
        count = len(self.strides)
        return [0, 0, *self.pads[:count], 0, 0, *self.pads[count:]]

    def taps(self, axis: int, count: int) -> np.ndarray:
        """For each of `count` windows along a spatial axis, the places that it reads. Some lie in the padding."""
        starts = np.arange(count)[:, None] * self.strides[axis] - self.pads[axis]
        return starts + np.arange(self.kernel_shape[axis]) * self.dilations[axis]


def explicit_window(b: Builder, x: str, *rest: str) -> list[str]:
    window = Window.fixed(b, x)
    require(min(window.pads) >= 0)
    return b.again(x, *rest, **window.attributes(b))


def _padded(b: Builder, x: str, window: Window, filler: object = None) -> str:
    if not any(window.pads):
        return x
    return b.Pad(x, pads=window.all_pads(), **{"constant_value" if b.opset >= 11 else "value": filler})


def _filler(b: Builder, x: str) -> np.ndarray | None:
    return b.extreme(x, lowest=True) if b.op == "MaxPool" else None


def _leaves_out_padding(b: Builder, window: Window) -> bool:
    return b.op == "AveragePool" and any(window.pads) and not b.get("count_include_pad")


def _ones(b: Builder, x: str) -> str:
    """One channel of ones, as large as that of `x`."""
    return b.Expand(b.constant(1, b.dtype(x)), shape=[1, 1, *b.dims(x)[2:]])


def separate_pad(b: Builder, x: str, *rest: str) -> str:
    window = Window.of(b, x)
    require(any(window.pads) and not b.get("ceil_mode") and not b.wants(1))

    def unpadded(name: str) -> str:
        return b.again(
            _padded(b, name, window, _filler(b, x)), *rest, **window.attributes(b) | {"pads": None}
        )[0]

    return b.Div(unpadded(x), unpadded(_ones(b, x))) if _leaves_out_padding(b, window) else unpadded(x)


def _shifted(b: Builder, padded: str, window: Window, axis: int, tap: int) -> str:
    """What one tap of the window reads along a spatial axis, at any size."""
    start = tap * window.dilations[axis]
    end = start + 1 - window.span(axis) or TO_THE_END
    return b.Slice(padded, starts=[start], ends=[end], axes=[2 + axis], steps=[window.strides[axis]])


def pool_by_slices(b: Builder, x: str) -> str:
    window = Window.of(b, x)
    require(not b.get("ceil_mode") and not b.wants(1) and sum(window.kernel_shape) <= MOST_TAPS)

    def pooled(name: str) -> str:
        name = _padded(b, name, window, _filler(b, x))
        for axis, width in enumerate(window.kernel_shape):
            name = b.Div(name, width) if b.op == "AveragePool" else name
            taps = [_shifted(b, name, window, axis, tap) for tap in range(width)]
            name = reduce(b.Max if b.op == "MaxPool" else b.Add, taps)
        return name

    if b.op == "LpPool":
        return b.Pow(pooled(b.Pow(b.Abs(x), b.get("p"))), 1 / b.get("p"))
    return b.Div(pooled(x), pooled(_ones(b, x))) if _leaves_out_padding(b, window) else pooled(x)


def conv_by_slices(b: Builder, x: str, weights: str, bias: str = "") -> str:
    window, rank, groups = Window.of(b, x), b.rank(x), b.get("group")
    require(math.prod(window.kernel_shape) <= MOST_TAPS)
    taps = [_padded(b, x, window)]
    for axis, width in enumerate(window.kernel_shape):
        taps = [_shifted(b, name, window, axis, tap) for name in taps for tap in range(width)]
    # With the channels last, a Reshape can keep the other sizes without knowing them.
    stacked = b.concat([b.unsqueeze(b.transpose(one, [0, *range(2, rank), 1]), [rank]) for one in taps], rank)
    filters, depth, kept = b.size(weights, 0), b.size(weights, 1) * len(taps), [0] * (rank - 1)
    matrix = b.transpose(b.reshape(weights, [groups, filters // groups, depth]), [0, 2, 1])
    if groups == 1:
        product = b.MatMul(b.Reshape(stacked, shape=[*kept, depth]), b.Squeeze(matrix, axes=[0]))
    else:
        product = b.MatMul(b.Reshape(stacked, shape=[*kept, groups, 1, depth]), matrix)
        product = b.Reshape(product, shape=[*kept, filters])
    return b.transpose(b.Add(product, bias) if bias else product, [0, rank - 1, *range(1, rank - 1)])


def separate_bias(b: Builder, x: str, weights: str, bias: str = "") -> str:
    require(bias)
    return b.Add(b.again(x, weights)[0], b.unsqueeze(bias, range(1, b.rank(x) - 1)))


def group_by_group(b: Builder, x: str, weights: str, bias: str = "") -> str:
    groups = b.get("group")
    require(1 < groups <= MOST_GROUPS)

    def part(name: str, axis: int, group: int) -> str:
        size = b.size(name, axis) // groups if name else 0
        return name and b.slice(name, axis, group * size, (group + 1) * size)

    parts = [b.again(part(x, 1, g), part(weights, 0, g), part(bias, 0, g), group=1)[0] for g in range(groups)]
    return b.concat(parts, 1)


def transposed_by_conv(b: Builder, x: str, weights: str, bias: str = "") -> str:
    window, count, groups = Window.fixed(b, x), b.rank(x) - 2, b.get("group")
    spread = b.Pad(x, pads=[0] * (count + 4) + [1] * count)  # a zero to point at
    for axis in range(count):
        size, stride = b.size(x, 2 + axis), window.strides[axis]
        reach = window.span(axis) - 1
        places = np.arange(b.size(b.result, 2 + axis) + reach) - reach + window.pads[axis]
        real = (places >= 0) & (places % stride == 0) & (places // stride < size)
        spread = take(b, spread, 2 + axis, np.where(real, places // stride, size))
    kernel = b.reshape(weights, [groups, -1, b.size(weights, 1), math.prod(window.kernel_shape)])
    kernel = take(b, b.transpose(kernel, [0, 2, 1, 3]), 3, range(math.prod(window.kernel_shape))[::-1])
    kernel = b.reshape(kernel, [groups * b.size(weights, 1), -1, *window.kernel_shape])
    return b.Conv(
        spread, kernel, bias, group=groups, dilations=window.dilations, kernel_shape=window.kernel_shape
    )


def conv_by_matmul(b: Builder, x: str, weights: str, bias: str = "") -> str:
    window, count, groups = Window.fixed(b, x), b.rank(x) - 2, b.get("group")
    sizes, filters = [b.size(b.result, 2 + axis) for axis in range(count)], b.size(weights, 0)
    require(math.prod([*b.facts.shape(x)[:2], *sizes, *window.kernel_shape]) <= MOST_TABLE_ITEMS)
    patches = b.Pad(x, pads=window.all_pads()) if any(window.pads) else x
    for axis in reversed(range(count)):
        patches = take(b, patches, 2 + axis, window.taps(axis, sizes[axis]) + window.pads[axis])
    patches = b.transpose(patches, [0, 1, *range(3, 2 + 2 * count, 2), *range(2, 2 + 2 * count, 2)])
    columns = b.Reshape(patches, shape=[0, groups, -1, math.prod(sizes)])
    product = b.reshape(
        b.MatMul(b.reshape(weights, [groups, filters // groups, -1]), columns), [-1, filters, *sizes]
    )
    return b.Add(product, b.unsqueeze(bias, range(1, count + 1))) if bias else product


def pool_magnitudes(b: Builder, x: str) -> list[str]:
    return b.again(b.Abs(x))


def pool_by_gather(b: Builder, x: str) -> list[str]:
    require(not b.wants(1))
    window, count = Window.fixed(b, x), b.rank(x) - 2
    result = b.Pow(b.Abs(x), b.get("p")) if b.op == "LpPool" else x
    for axis in range(count):
        size, taps = b.size(x, 2 + axis), window.taps(axis, b.size(b.result, 2 + axis))
        inside, trailing = (taps >= 0) & (taps < size), [1] * (count - axis - 1)
        result = take(b, result, 2 + axis, _nearest_inside(taps, inside))
        if b.op == "MaxPool":
            result = b.ReduceMax(result, axes=[3 + axis], keepdims=0)
            continue
        result = result if inside.all() else b.Where(inside.reshape(*taps.shape, *trailing), result, 0)
        result = b.ReduceSum(result, axes=[3 + axis], keepdims=0)
        if b.op == "AveragePool":
            counted = taps < size + window.pads[count + axis] if b.get("count_include_pad") else inside
            result = b.Div(result, counted.sum(1).reshape(-1, *trailing).astype(b.dtype(x)))
    return [b.Pow(result, 1 / b.get("p")) if b.op == "LpPool" else result]


def pool_with_indices(b: Builder, x: str) -> list[str]:
    require(b.wants(1))
    window, (batch, channels, *sizes), after = Window.fixed(b, x), b.shape(x), b.shape(b.result)
    require(math.prod([*after, *window.kernel_shape]) <= MOST_TABLE_ITEMS)

    def table(order: str) -> np.ndarray:
        places = np.arange(math.prod(sizes)).reshape(sizes, order=order)  # type: ignore[call-overload]
        for axis in reversed(range(len(sizes))):
            taps = window.taps(axis, after[2 + axis])
            places = places.take(_nearest_inside(taps, (taps >= 0) & (taps < sizes[axis])), axis)
        places = places.transpose(*range(0, places.ndim, 2), *range(1, places.ndim, 2))
        return np.asarray(places.reshape(math.prod(after[2:]), -1), np.int64)

    read, told = table("C"), table("F" if b.get("storage_order") else "C")
    windows = take(b, b.reshape(x, [batch * channels, -1]), 1, read)
    best = b.Add(b.ArgMax(windows, axis=2, keepdims=0), np.arange(len(told)) * told.shape[1])
    places = b.Add(b.Gather(told.ravel(), best), np.arange(batch * channels)[:, None] * math.prod(sizes))
    return [b.reshape(b.ReduceMax(windows, axes=[2], keepdims=0), after), b.reshape(places, after)]


def _nearest_inside(taps: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """A tap in the padding reads its window's first real value once more, which changes no maximum."""
    require(inside.any(1).all())
    return np.where(inside, taps, taps[np.arange(len(taps)), inside.argmax(1)][:, None])


def _scales(b: Builder, x: str) -> dict[int, np.float32]:
    """By axis, in float32 as runtimes compute them, since that decides which pixel is the nearest."""
    axes = [axis % b.rank(x) for axis in b.get("axes") or range(b.rank(x))]
    if scales := b.get("scales"):
        return dict(zip(axes, np.array(scales, np.float32), strict=True))
    ratios = [
        np.float32(size) / np.float32(b.size(x, axis))
        for axis, size in zip(axes, b.get("sizes"), strict=True)
    ]
    choose = {"not_larger": min, "not_smaller": max}.get(b.get("keep_aspect_ratio_policy"))
    return dict(zip(axes, [choose(ratios)] * len(axes) if choose else ratios, strict=True))


def _sources(b: Builder, before: int, after: int, scale: np.float32, roi: list[float]) -> np.ndarray:
    """The place in the input from which each output pixel is taken."""
    mode, steps = b.get("coordinate_transformation_mode", "asymmetric"), np.arange(after, dtype=np.float32)
    centred = (steps + 0.5) / scale - 0.5
    if mode == "tf_crop_and_resize":
        start, end = np.array(roi, np.float32)
        spread = steps * (end - start) * (before - 1) / max(after - 1, 1)
        return np.asarray(
            start * (before - 1) + spread if after > 1 else steps + (start + end) * (before - 1) / 2
        )
    forms = {
        "asymmetric": steps / scale,
        "half_pixel": centred,
        "pytorch_half_pixel": centred if after > 1 else steps,
        "half_pixel_symmetric": centred + before / 2 * (1 - after / (scale * before)),
        "align_corners": steps * (before - 1) / max(after - 1, 1),
        "tf_half_pixel_for_nn": (steps + 0.5) / scale,
    }
    require(mode in forms)
    return forms[mode]


def _filter(b: Builder, sources: np.ndarray, before: int, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that each output reads, and their weights."""
    cubic, squeeze = b.get("mode") == "cubic", min(scale, 1) if b.get("antialias") else 1
    reach = math.ceil((2 if cubic else 1) / squeeze)
    taps = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    gap = np.abs(taps - sources[:, None].astype(np.float64)) * squeeze
    weights = np.maximum(1 - gap, 0)
    if cubic:
        a = b.get("cubic_coeff_a")
        far = np.where(gap < 2, a * (((gap - 5) * gap + 8) * gap - 4), 0)
        weights = np.where(gap <= 1, ((a + 2) * gap - a - 3) * gap**2 + 1, far)
    if b.get("exclude_outside"):
        weights = np.where((taps >= 0) & (taps < before), weights, 0)
    total = weights.sum(1, keepdims=True)
    # A tap without weight must not bring in a pixel that is not finite.
    taps = np.where(weights == 0, np.take_along_axis(taps, weights.argmax(1)[:, None], 1), taps)
    return taps.clip(0, before - 1), weights / np.where(total, total, 1)


def resize_by_copies(b: Builder, x: str, *_: str) -> str:
    """For whole factors, where each pixel becomes the same mixes of its neighbours, whatever the size."""
    require(b.get("coordinate_transformation_mode") not in ("align_corners", "tf_crop_and_resize"))
    require(b.get("scales") and not b.get("exclude_outside"))
    result, rank = x, b.rank(x)
    for axis, scale in _scales(b, x).items():
        require(scale in range(1, MOST_FACTOR + 1))
        if scale == 1:
            continue
        factor, order = int(scale), [*range(axis), *range(axis + 1, rank), axis]
        middle = 4  # of a row that is long enough for no tap to reach its ends
        sources = _sources(b, 2 * middle, 2 * middle * factor, scale, [])[middle * factor :][:factor]
        if b.get("mode") == "nearest":
            taps = ROUNDING[b.get("nearest_mode", "floor")](sources).astype(np.int64)[:, None]
            weights = np.ones(taps.shape)
        else:
            require(b.is_float(x))
            taps, weights = _filter(b, sources, 2 * middle, factor)
        rows = b.unsqueeze(b.transpose(result, order), [rank])
        moved = {tap: _neighbours(b, rows, rank - 1, tap - middle) for tap in np.unique(taps).tolist()}
        phases = []
        for places, shares in zip(taps, weights, strict=True):
            terms = [
                (moved[int(tap)], float(share)) for tap, share in zip(places, shares, strict=True) if share
            ]
            phases.append(
                reduce(b.Add, [name if share == 1 else b.Mul(name, share) for name, share in terms])
            )
        spread = b.Reshape(b.concat(phases, rank), shape=[0] * (rank - 1) + [-1])
        result = b.transpose(spread, np.argsort(order).tolist())
    return result


def _neighbours(b: Builder, x: str, axis: int, offset: int) -> str:
    """x[i + offset] for each i, where the first and the last pixel go on beyond the ends."""
    for _ in range(abs(offset)):
        ends = [(1, TO_THE_END), (-1, TO_THE_END)] if offset > 0 else [(0, 1), (0, -1)]
        x = b.concat([b.slice(x, axis, *one) for one in ends], axis)
    return x


def resize_by_gather(b: Builder, x: str, *_: str) -> str:
    cropping = b.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    scales, result, outside = _scales(b, x), x, np.zeros((), bool)
    roi = b.get("roi") if cropping else []
    for number, (axis, scale) in enumerate(scales.items()):
        span = roi[number :: len(scales)]
        if scale == 1 and span in ([], [0, 1]):
            continue
        before, trailing = b.size(x, axis), [1] * (b.rank(x) - axis - 1)
        sources = _sources(b, before, b.size(b.result, axis), scale, span)
        outside = outside | ((sources < 0) | (sources > before - 1)).reshape(-1, *trailing)
        if b.get("mode") == "nearest":
            nearest = ROUNDING[b.get("nearest_mode", "floor" if scale >= 1 else "ceil")](sources)
            result = take(b, result, axis, nearest.clip(0, before - 1))
            continue
        require(b.is_float(x))
        taps, weights = _filter(b, sources, before, float(scale))
        terms = b.Mul(take(b, result, axis, taps), weights.reshape(*taps.shape, *trailing).astype(b.dtype(x)))
        result = b.ReduceSum(terms, axes=[axis + 1], keepdims=0)
    return b.Where(outside, b.get("extrapolation_value"), result) if cropping and outside.any() else result


def grid_by_gather(b: Builder, x: str, grid: str) -> str:
    require("cubic" not in b.get("mode"))
    batch, channels, *sizes = b.dims(x)
    places = b.dims(grid)[1:-1]
    points = b.reshape(grid, [batch, 1, math.prod(places), len(sizes)])
    choices = [  # the grid lists the last axis first
        _grid_taps(b, take(b, points, 3, len(sizes) - 1 - axis), size, math.prod(sizes[axis + 1 :]))
        for axis, size in enumerate(sizes)
    ]
    flat, terms = b.reshape(x, [batch, channels, math.prod(sizes)]), []
    for corner in itertools.product(*choices):
        offsets, weights, inside = zip(*corner, strict=True)
        picked = b.GatherElements(flat, b.Tile(reduce(b.Add, offsets), repeats=[1, channels, 1]), axis=2)
        term = b.Mul(picked, b.cast(reduce(b.Mul, weights), b.dtype(x)))
        # Not a weight of 0, which would make NaN of an infinite pixel.
        terms.append(b.Where(reduce(b.And, inside), term, 0) if b.get("padding_mode") == "zeros" else term)
    return b.reshape(reduce(b.Add, terms), [batch, channels, *places])


def _grid_taps(b: Builder, coordinate: str, size: Size, stride: Size) -> list[tuple[str, str, str]]:
    """Along one axis, for each pixel that is read: its offset in the flat image, its weight, and whether it exists."""
    last = b.cast(b.scalar(size - 1), b.dtype(coordinate))
    if b.get("padding_mode") == "reflection":
        turns = b.Mul(b.Add(coordinate, 1), 0.25)
        coordinate = b.Sub(b.Mul(b.Abs(b.Sub(turns, b.Floor(b.Add(turns, 0.5)))), 4), 1)
    if b.get("align_corners"):
        place = b.Mul(b.Mul(b.Add(coordinate, 1), 0.5), last)
    else:
        place = b.Mul(b.Sub(b.Mul(b.Add(coordinate, 1), b.Add(last, 1)), 1), 0.5)
    # Far outside, a place and its neighbour are one float, and their weights would not add up to 1.
    place = b.Min(b.Max(place, -2), b.Add(last, 2))
    if b.get("mode") == "nearest":
        taps = [(round_to_even(b, place), b.constant(1, b.dtype(place)))]
    else:
        low = b.Floor(place)
        taps = [(low, b.Sub(b.Add(low, 1), place)), (b.Add(low, 1), b.Sub(place, low))]
    found = []
    for tap, weight in taps:
        held = b.Where(b.Greater(tap, 0), b.Min(tap, last), 0)  # also for NaN
        found.append(
            (b.Mul(b.cast(held, np.int64), stride), weight, b.Not(b.Or(b.Less(tap, 0), b.Greater(tap, last))))
        )
    return found
