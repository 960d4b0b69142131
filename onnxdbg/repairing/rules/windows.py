"""Convolutions and pools."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxdbg.repairing.builder import MOST_TABLE_ITEMS, Builder, require
from onnxdbg.repairing.rules.layout import take
from onnxdbg.repairing.rules.table import Level, expansion, node_rule

MOST_GROUPS = 64
POOLS = "MaxPool AveragePool LpPool"


@dataclass(frozen=True)
class Window:
    """The attributes of a convolution or a pool, with nothing left to a default or to `auto_pad`."""

    kernel_shape: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]

    @classmethod
    def of(cls, b: Builder, x: str) -> Window:
        count = b.rank(x) - 2
        weights = b.input(3 if b.op == "QLinearConv" else 1)
        kernel = b.get("kernel_shape") or [b.size(weights, 2 + axis) for axis in range(count)]
        strides, dilations = b.get("strides", [1] * count), b.get("dilations", [1] * count)
        pads, automatic = b.get("pads", [0] * 2 * count), b.get("auto_pad")
        if automatic.startswith("SAME") or b.get("output_shape"):
            extra, totals = b.get("output_padding", [0] * count), []
            for axis in range(count):
                before, after = b.size(x, 2 + axis), b.size(b.result, 2 + axis)
                before, after = (after, before) if b.op == "ConvTranspose" else (before, after)
                total = (
                    (after - 1) * strides[axis]
                    + (kernel[axis] - 1) * dilations[axis]
                    + 1
                    + extra[axis]
                    - before
                )
                totals.append(total)
            # Where a transposed convolution must grow, it does so at the end.
            starts = [max(total if automatic == "SAME_UPPER" else total + 1, 0) // 2 for total in totals]
            ends = [total - start for total, start in zip(totals, starts, strict=True)]
            pads = starts + (ends if b.op == "ConvTranspose" else [max(end, 0) for end in ends])
        return cls(kernel, strides, dilations, pads)

    def attributes(self, b: Builder) -> dict[str, object]:
        known = b.schema.attributes if b.schema else {}
        return {"auto_pad": None, "output_shape": None} | {k: v for k, v in vars(self).items() if k in known}

    def all_pads(self) -> list[int]:
        """For Pad, which also counts the batch and the channels."""
        count = len(self.strides)
        return [0, 0, *self.pads[:count], 0, 0, *self.pads[count:]]

    def taps(self, axis: int, count: int) -> np.ndarray:
        """For each of `count` windows along a spatial axis, the places that it reads. Some lie in the padding."""
        starts = np.arange(count)[:, None] * self.strides[axis] - self.pads[axis]
        return starts + np.arange(self.kernel_shape[axis]) * self.dilations[axis]


@node_rule(
    "explicit-padding", Level.OPERANDS, f"Conv ConvTranspose {POOLS}", "Writes out {op}'s window and padding."
)
def explicit_window(b: Builder, x: str, *rest: str) -> list[str]:
    window = Window.of(b, x)
    require(min(window.pads) >= 0)
    return b.again(x, *rest, **window.attributes(b))


@node_rule("explicit-padding", Level.OPERANDS, f"Conv {POOLS}", "Moves {op}'s padding into a Pad.")
def separate_pad(b: Builder, x: str, *rest: str) -> list[str]:
    window = Window.of(b, x)
    require(any(window.pads) and not b.get("ceil_mode") and not b.wants(1))
    require(b.op != "AveragePool" or b.get("count_include_pad"))
    filler = b.extreme(x, lowest=True) if b.op == "MaxPool" else None
    padded = b.Pad(x, pads=window.all_pads(), **{"constant_value" if b.opset >= 11 else "value": filler})
    return b.again(padded, *rest, **window.attributes(b) | {"pads": None})


@expansion("Conv ConvTranspose", "with its bias added afterwards")
def separate_bias(b: Builder, x: str, weights: str, bias: str = "") -> str:
    require(bias)
    return b.Add(b.again(x, weights)[0], b.unsqueeze(bias, range(1, b.rank(x) - 1)))


@expansion("Conv ConvTranspose", "one group at a time")
def group_by_group(b: Builder, x: str, weights: str, bias: str = "") -> str:
    groups = b.get("group")
    require(1 < groups <= MOST_GROUPS)

    def part(name: str, axis: int, group: int) -> str:
        size = b.size(name, axis) // groups if name else 0
        return name and b.slice(name, axis, group * size, (group + 1) * size)

    parts = [b.again(part(x, 1, g), part(weights, 0, g), part(bias, 0, g), group=1)[0] for g in range(groups)]
    return b.concat(parts, 1)


@expansion("ConvTranspose", "with a Conv of the input spread out")
def transposed_by_conv(b: Builder, x: str, weights: str, bias: str = "") -> str:
    window, count, groups = Window.of(b, x), b.rank(x) - 2, b.get("group")
    spread = b.Pad(x, pads=[0] * (count + 4) + [1] * count)  # a zero to point at
    for axis in range(count):
        size, stride = b.size(x, 2 + axis), window.strides[axis]
        reach = (window.kernel_shape[axis] - 1) * window.dilations[axis]
        places = np.arange(b.size(b.result, 2 + axis) + reach) - reach + window.pads[axis]
        real = (places >= 0) & (places % stride == 0) & (places // stride < size)
        spread = take(b, spread, 2 + axis, np.where(real, places // stride, size))
    kernel = b.reshape(weights, [groups, -1, b.size(weights, 1), math.prod(window.kernel_shape)])
    kernel = take(b, b.transpose(kernel, [0, 2, 1, 3]), 3, range(math.prod(window.kernel_shape))[::-1])
    kernel = b.reshape(kernel, [groups * b.size(weights, 1), -1, *window.kernel_shape])
    return b.Conv(
        spread, kernel, bias, group=groups, dilations=window.dilations, kernel_shape=window.kernel_shape
    )


@expansion("Conv", "with Gather and MatMul", Level.TABULATE)
def conv_by_matmul(b: Builder, x: str, weights: str, bias: str = "") -> str:
    window, count, groups = Window.of(b, x), b.rank(x) - 2, b.get("group")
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


@expansion("LpPool", "on magnitudes", Level.OPERANDS)
def pool_magnitudes(b: Builder, x: str) -> list[str]:
    return b.again(b.Abs(x))


@expansion(POOLS, "with Gather and a reduction, one axis at a time")
def pool_by_gather(b: Builder, x: str) -> list[str]:
    require(not b.wants(1))
    window, count = Window.of(b, x), b.rank(x) - 2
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


@expansion("MaxPool", "and its indices with Gather and ArgMax", Level.TABULATE)
def pool_with_indices(b: Builder, x: str) -> list[str]:
    require(b.wants(1))
    window, (batch, channels, *sizes), after = Window.of(b, x), b.shape(x), b.shape(b.result)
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
