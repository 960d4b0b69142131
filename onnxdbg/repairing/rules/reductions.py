"""Reductions, and the normalisations that are built on them.

Values are scaled before they are squared, and divided before they are added, since a target that computes in
float16 overflows on the square of 256.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import ml_dtypes
import numpy as np

from onnxdbg.repairing.builder import Builder, require
from onnxdbg.repairing.rules.elementwise import clamp, exp
from onnxdbg.repairing.rules.layout import take

MOST_TERMS = 64
PAIRWISE = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}


def _axes(b: Builder) -> list[int]:
    rank = b.rank(b.input(0))
    if b.op.startswith("Global"):
        return list(range(2, rank))
    axes = b.get("axes") or ([] if b.get("noop_with_empty_axes") else range(rank))
    return sorted(axis % rank for axis in axes)


def over(b: Builder, op: str, x: str, keepdims: int | None = None) -> str:
    """The reduction `op` of `x` over the node's own axes."""
    keywords = {"axes": _axes(b), "keepdims": b.get("keepdims", 1) if keepdims is None else keepdims}
    return b.emit(op, [x], keywords)[0] if keywords["axes"] else x


def _like_result(b: Builder, kept: str) -> str:
    return kept if b.get("keepdims", 1) or not _axes(b) else b.Squeeze(kept, axes=_axes(b))


def _at_least_float32(b: Builder, x: str) -> str:
    return b.cast(x, np.float32) if b.dtype(x).itemsize < 4 else x


def _as_divisor(b: Builder, size: str) -> str:
    """`size`, or 1 where it is zero or not finite."""
    return b.Where(b.Less(b.Mul(size, 0.5), size), size, 1)


def _scaled_norm(b: Builder, x: str, p: float, axes: Sequence[int]) -> tuple[str, str]:
    """Two factors of the p-norm, neither of which overflows."""
    size = b.Abs(x)
    scale = _as_divisor(b, b.ReduceMax(size, axes=list(axes), keepdims=1))
    unit = b.Div(size, scale)
    powers = unit if p == 1 else b.Mul(unit, unit) if p == 2 else b.Pow(unit, p)
    total = b.ReduceSum(powers, axes=list(axes), keepdims=1)
    return scale, total if p == 1 else b.Sqrt(total) if p == 2 else b.Pow(total, 1 / p)


def norm(b: Builder, x: str, *_: str) -> str:
    """ReduceL2 or GlobalLpPool."""
    if not _axes(b):
        return b.Abs(x)
    if b.is_float(x):
        result = b.Mul(*_scaled_norm(b, _at_least_float32(b, x), b.get("p", 2), _axes(b)))
        return b.cast(_like_result(b, result), b.dtype(x))
    wide = b.cast(x, np.float64)
    root = b.Sqrt(over(b, "ReduceSum", b.Mul(wide, wide)))
    return b.cast(b.Min(root, np.nextafter(np.iinfo(b.dtype(x)).max + 1.0, 0)), b.dtype(x))


def mean_by_sum(b: Builder, x: str, *_: str) -> str:
    size = math.prod(b.dim(x, axis) for axis in _axes(b))
    if b.is_float(x):
        wide = _at_least_float32(b, x)
        return b.cast(over(b, "ReduceSum", b.Div(wide, b.cast(b.scalar(size), b.dtype(wide)))), b.dtype(x))
    # The sum may overflow where the mean does not, so quotients and remainders are added apart.
    require(b.dtype(x) != np.uint64)
    wide = b.cast(x, np.int64)
    parts = b.Div(wide, size)
    rests = over(b, "ReduceSum", b.Sub(wide, b.Mul(parts, size)))
    carried = b.Div(rests, size)
    whole, rest = b.Add(over(b, "ReduceSum", parts), carried), b.Sub(rests, b.Mul(carried, size))
    whole = b.Where(b.And(b.Greater(whole, 0), b.Less(rest, 0)), b.Sub(whole, 1), whole)
    return b.cast(b.Where(b.And(b.Less(whole, 0), b.Greater(rest, 0)), b.Add(whole, 1), whole), b.dtype(x))


def log_sum_exp(b: Builder, x: str, *_: str) -> str:
    require(b.is_float(x))
    if not _axes(b):
        return x
    largest, top = float(ml_dtypes.finfo(b.dtype(x)).max), over(b, "ReduceMax", x, 1)
    shift = clamp(b, top, -largest, largest)  # so that a row of -inf is not shifted to NaN
    total = over(b, "ReduceSum", exp(b, b.Sub(x, shift)))
    return b.Add(b.Log(total), _like_result(b, top))


def by_opposite(b: Builder, x: str, *_: str) -> str:
    require(b.is_float(x))
    return b.Neg(over(b, "ReduceMax" if b.op == "ReduceMin" else "ReduceMin", b.Neg(x)))


def over_no_axis(b: Builder, x: str, *_: str) -> str:
    require(not _axes(b))
    return x


def axis_by_axis(b: Builder, x: str, *_: str) -> str:
    axes = _axes(b)
    require(axes and (len(axes) > 1 or not b.get("keepdims")) and (b.op != "ReduceMean" or b.is_float(x)))
    for axis in axes:
        (x,) = b.emit(b.op, [x], {"axes": [axis], "keepdims": 1})
    return _like_result(b, x)


def term_by_term(b: Builder, x: str, *_: str) -> str:
    result, op = x, PAIRWISE[b.op]
    op = {"Max": "Or", "Min": "And"}[op] if b.dtype(x) == "bool" else op
    for axis in reversed(_axes(b)):
        require(0 < b.size(x, axis) <= MOST_TERMS)
        terms = [
            take(b, result, axis, [place] if b.get("keepdims") else place) for place in range(b.size(x, axis))
        ]
        result = reduce(getattr(b, op), terms)
    return result


def softmax_by_exp(b: Builder, x: str) -> str:
    axes = [b.axis(x)] if b.opset >= 13 else list(range(b.axis(x), b.rank(x)))
    shifted = b.Sub(x, b.ReduceMax(x, axes=axes, keepdims=1))
    powers = exp(b, shifted)
    total = b.ReduceSum(powers, axes=axes, keepdims=1)
    return b.Div(powers, total) if b.op == "Softmax" else b.Sub(shifted, b.Log(total))


def _mean(b: Builder, x: str, axes: Sequence[int]) -> str:
    return b.ReduceMean(x, axes=list(axes), keepdims=1)


def _normalised(
    b: Builder, x: str, axes: Sequence[int], epsilon: float, *, centred: bool = True
) -> tuple[str, str, str]:
    """With the mean and the inverse deviation, which are float32 for half-precision data."""
    offsets, mean = _at_least_float32(b, x), ""
    if centred:
        mean = _mean(b, offsets, axes)
        offsets = b.Sub(offsets, mean)
        # The mean of a row with a large offset is rounded by more than the row's own spread can bear.
        offsets = b.Sub(offsets, _mean(b, offsets, axes))
    scale = b.Max(b.ReduceMax(b.Abs(offsets), axes=list(axes), keepdims=1), math.sqrt(epsilon))
    scale = scale if centred else _as_divisor(b, scale)  # a centred row with an infinity is NaN anyway
    unit, floor = b.Div(offsets, scale), b.Div(math.sqrt(epsilon), scale)
    spread = b.Sqrt(b.Add(_mean(b, b.Mul(unit, unit), axes), b.Mul(floor, floor)))
    return b.cast(b.Div(unit, spread), b.dtype(x)), mean, b.Div(1, b.Mul(spread, scale))


def _by_channel(b: Builder, name: str, x: str) -> str:
    return b.unsqueeze(b.cast(name, b.dtype(x)), range(1, b.rank(x) - 1))


def layer_norm(b: Builder, x: str, scale: str, bias: str = "") -> list[str]:
    unit, *statistics = _normalised(b, x, range(b.axis(x, -1), b.rank(x)), b.get("epsilon", 1e-5))
    scaled = b.Mul(unit, scale)
    return [b.Add(scaled, bias) if bias else scaled, *(b.cast(name, np.float32) for name in statistics)]


def rms_norm(b: Builder, x: str, scale: str) -> str:
    unit = _normalised(b, x, range(b.axis(x, -1), b.rank(x)), b.get("epsilon", 1e-5), centred=False)[0]
    return b.Mul(b.cast(unit, b.dtype(scale)), scale)


def skip_norm(b: Builder, x: str, skip: str, scale: str, *rest: str) -> list[str]:
    centred = b.op == "SkipLayerNormalization"
    shift, bias = (b.input(3), b.input(4)) if centred else ("", b.input(3))
    total = reduce(b.Add, filter(None, (x, skip, bias)))
    scaled = b.Mul(_normalised(b, total, [-1], b.get("epsilon", 1e-12), centred=centred)[0], scale)
    return [b.Add(scaled, shift) if shift else scaled, "", "", total]


def instance_norm(b: Builder, x: str, scale: str, bias: str) -> str:
    unit = _normalised(b, x, range(2, b.rank(x)), b.get("epsilon"))[0]
    return b.Add(b.Mul(unit, _by_channel(b, scale, x)), _by_channel(b, bias, x))


def group_norm(b: Builder, x: str, scale: str, bias: str) -> str:
    groups = b.Reshape(x, shape=[0, b.get("num_groups"), -1])
    unit = _normalised(b, groups, [2], b.get("epsilon"))[0]
    if b.opset < 21:  # one scale and one bias for each group, not for each channel
        return b.reshape(b.Add(b.Mul(unit, b.unsqueeze(scale, [1])), b.unsqueeze(bias, [1])), b.dims(x))
    return b.Add(b.Mul(b.reshape(unit, b.dims(x)), _by_channel(b, scale, x)), _by_channel(b, bias, x))


def mean_variance_norm(b: Builder, x: str) -> str:
    """The epsilon only keeps a constant row from 0 / 0."""
    return _normalised(b, x, _axes(b), 1e-36)[0]


def batch_norm(b: Builder, x: str, *parameters: str) -> list[str]:
    scale, bias, mean, variance = (_by_channel(b, name, x) for name in parameters)
    running = []
    if b.get("training_mode"):
        axes, kept = [0, *range(2, b.rank(x))], b.get("momentum")
        mean = _mean(b, x, axes)
        variance = _mean(b, b.Mul(b.Sub(x, mean), b.Sub(x, mean)), axes)
        pairs = zip(parameters[2:], (mean, variance), strict=True)
        running = [b.Add(b.Mul(old, kept), b.Mul(b.reshape(new, [-1]), 1 - kept)) for old, new in pairs]
    return [
        b.Add(b.Mul(b.Sub(x, mean), b.Div(scale, b.Sqrt(b.Add(variance, b.get("epsilon"))))), bias),
        *running,
    ]


def lp_norm(b: Builder, x: str) -> str:
    scale, rest = _scaled_norm(b, x, b.get("p"), [b.axis(x)])
    return b.Div(b.Div(x, scale), b.Where(b.Less(rest, 0.5), 1, rest))  # a row of zeros stays one


def local_response(b: Builder, x: str) -> str:
    size, channels = b.get("size"), b.dim(x, 1)
    pads = np.zeros((2, b.rank(x)), np.int64)
    pads[:, 1] = (size - 1) // 2, size // 2
    squares = b.Pad(b.Mul(b.Mul(x, b.get("alpha") / size), x), pads=pads.ravel())
    energy = reduce(b.Add, [b.slice(squares, 1, start, channels + start) for start in range(size)])
    return b.Div(x, b.Pow(b.Add(energy, b.get("bias")), b.get("beta")))
