"""Reductions, and the normalisations that are built on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from onnxdbg.repairing.builder import Builder, require
from onnxdbg.repairing.rules.layout import take
from onnxdbg.repairing.rules.table import Level, expansion

MOST_TERMS = 64
PAIRWISE = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
Reducer = Callable[[str, str], str]  # (operator, operand) -> its reduction over the node's axes


def _axes(b: Builder, x: str) -> list[int]:
    if b.op.startswith("Global"):
        return list(range(2, b.rank(x)))
    axes = b.get("axes") or ([] if b.get("noop_with_empty_axes") else range(b.rank(x)))
    return sorted(axis % b.rank(x) for axis in axes)


def _mean(b: Builder, x: str, axes: Sequence[int]) -> str:
    return b.ReduceMean(x, axes=list(axes), keepdims=1)


def _mean_by_sum(b: Builder, x: str, over: Reducer) -> str:
    count = reduce(b.Mul, [b.extent(x, axis) for axis in _axes(b, x)], b.constant(1))
    return b.Div(over("ReduceSum", x), b.cast(count, b.dtype(x)))


def _log_sum_exp(b: Builder, x: str, over: Reducer) -> str:
    require(b.is_float(x) and _axes(b, x))
    largest = np.finfo(b.dtype(x)).max  # so that a row of -inf is not shifted to NaN
    top = b.Min(b.Max(b.ReduceMax(x, axes=_axes(b, x), keepdims=1), -largest), largest)
    return b.Add(b.Log(over("ReduceSum", b.Exp(b.Sub(x, top)))), over("ReduceMax", top))


def _by_opposite(b: Builder, x: str, over: Reducer) -> str:
    require(b.is_float(x))
    return b.Neg(over("ReduceMax" if b.op == "ReduceMin" else "ReduceMin", b.Neg(x)))


REDUCTIONS: list[tuple[str, Callable[[Builder, str, Reducer], str]]] = [
    ("ReduceL1", lambda b, x, over: over("ReduceSum", b.Abs(x))),
    ("ReduceL2", lambda b, x, over: b.Sqrt(over("ReduceSum", b.Mul(x, x)))),
    ("ReduceSumSquare", lambda b, x, over: over("ReduceSum", b.Mul(x, x))),
    ("ReduceLogSum", lambda b, x, over: b.Log(over("ReduceSum", x))),
    ("ReduceLogSumExp", _log_sum_exp),
    ("ReduceMean", _mean_by_sum),
    ("ReduceMin ReduceMax", _by_opposite),
    ("GlobalAveragePool", lambda b, x, over: over("ReduceMean", x)),
    ("GlobalMaxPool", lambda b, x, over: over("ReduceMax", x)),
    (
        "GlobalLpPool",
        lambda b, x, over: b.Pow(over("ReduceSum", b.Pow(b.Abs(x), b.get("p"))), 1 / b.get("p")),
    ),
    (" ".join([*PAIRWISE, "ReduceMean"]), lambda b, x, over: over(b.op, x) if not _axes(b, x) else ""),
]


def _add_reduction(ops: str, form: Callable[[Builder, str, Reducer], str]) -> None:
    @expansion(ops, "with simpler reductions")
    def expand(b: Builder, x: str, *_: str) -> str:
        keywords = {"axes": _axes(b, x), "keepdims": b.get("keepdims", 1)}
        return form(b, x, lambda op, name: b.emit(op, [name], keywords)[0] if keywords["axes"] else name)


for _ops, _form in REDUCTIONS:
    _add_reduction(_ops, _form)


@expansion(" ".join([*PAIRWISE, "ReduceMean"]), "one axis at a time")
def axis_by_axis(b: Builder, x: str, *_: str) -> str:
    axes = _axes(b, x)
    require(axes and (len(axes) > 1 or not b.get("keepdims")) and (b.op != "ReduceMean" or b.is_float(x)))
    for axis in axes:
        (x,) = b.emit(b.op, [x], {"axes": [axis], "keepdims": 1})
    return x if b.get("keepdims") else b.Squeeze(x, axes=axes)


@expansion(" ".join(PAIRWISE), "term by term", Level.TABULATE)
def term_by_term(b: Builder, x: str, *_: str) -> str:
    result, op = x, PAIRWISE[b.op]
    op = {"Max": "Or", "Min": "And"}[op] if b.dtype(x) == "bool" else op
    for axis in reversed(_axes(b, x)):
        require(0 < b.size(x, axis) <= MOST_TERMS)
        terms = [
            take(b, result, axis, [place] if b.get("keepdims") else place) for place in range(b.size(x, axis))
        ]
        result = reduce(getattr(b, op), terms)
    return result


@expansion("Softmax LogSoftmax", "with Exp and ReduceSum")
def softmax_by_exp(b: Builder, x: str) -> str:
    axes = [b.axis(x)] if b.opset >= 13 else list(range(b.axis(x), b.rank(x)))
    shifted = b.Sub(x, b.ReduceMax(x, axes=axes, keepdims=1))
    powers = b.Exp(shifted)
    total = b.ReduceSum(powers, axes=axes, keepdims=1)
    return b.Div(powers, total) if b.op == "Softmax" else b.Sub(shifted, b.Log(total))


def _normalised(b: Builder, x: str, axes: Sequence[int], *, centred: bool = True) -> tuple[str, str, str]:
    """With the mean and the inverse deviation, which are float32 for half-precision data."""
    wide = b.cast(x, np.float32) if b.dtype(x).itemsize < 4 else x
    mean = _mean(b, wide, axes) if centred else ""
    offsets = b.Sub(wide, mean) if centred else wide
    inverse = b.Div(1, b.Sqrt(b.Add(_mean(b, b.Mul(offsets, offsets), axes), b.get("epsilon", 1e-5))))
    return b.cast(b.Mul(offsets, inverse), b.dtype(x)), mean, inverse


def _by_channel(b: Builder, name: str, x: str) -> str:
    return b.unsqueeze(b.cast(name, b.dtype(x)), range(1, b.rank(x) - 1))


@expansion("LayerNormalization", "with ReduceMean")
def layer_norm(b: Builder, x: str, scale: str, bias: str = "") -> list[str]:
    unit, *statistics = _normalised(b, x, range(b.axis(x, -1), b.rank(x)))
    scaled = b.Mul(unit, scale)
    return [b.Add(scaled, bias) if bias else scaled, *(b.cast(name, np.float32) for name in statistics)]


@expansion("RMSNormalization SimplifiedLayerNormalization", "with ReduceMean")
def rms_norm(b: Builder, x: str, scale: str) -> str:
    return b.Mul(_normalised(b, x, range(b.axis(x, -1), b.rank(x)), centred=False)[0], scale)


@expansion(
    "com.microsoft:SkipLayerNormalization com.microsoft:SkipSimplifiedLayerNormalization", "with ReduceMean"
)
def skip_norm(b: Builder, x: str, skip: str, scale: str, *rest: str) -> list[str]:
    centred = b.op == "SkipLayerNormalization"
    shift, bias = (b.input(3), b.input(4)) if centred else ("", b.input(3))
    total = reduce(b.Add, filter(None, (x, skip, bias)))
    wide = b.cast(total, np.float32)
    offsets = b.Sub(wide, _mean(b, wide, [-1])) if centred else wide
    spread = b.Sqrt(b.Add(_mean(b, b.Mul(offsets, offsets), [-1]), b.get("epsilon", 1e-12)))
    scaled = b.Mul(b.cast(b.Div(offsets, spread), b.dtype(x)), scale)
    return [b.Add(scaled, shift) if shift else scaled, "", "", total]


@expansion("InstanceNormalization", "with ReduceMean")
def instance_norm(b: Builder, x: str, scale: str, bias: str) -> str:
    unit = _normalised(b, x, range(2, b.rank(x)))[0]
    return b.Add(b.Mul(unit, _by_channel(b, scale, x)), _by_channel(b, bias, x))


@expansion("BatchNormalization", "with Mul and Add")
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


@expansion("LpNormalization", "with ReduceSum")
def lp_norm(b: Builder, x: str) -> str:
    total = b.ReduceSum(b.Abs(x) if b.get("p") == 1 else b.Mul(x, x), axes=[b.axis(x)], keepdims=1)
    return b.Div(x, b.Where(b.Greater(total, 0), total if b.get("p") == 1 else b.Sqrt(total), 1))


@expansion("LRN", "with Gather and ReduceSum")
def local_response(b: Builder, x: str) -> str:
    size, channels = b.get("size"), b.size(x, 1)
    pads = np.zeros((2, b.rank(x)), np.int64)
    pads[:, 1] = (size - 1) // 2, size // 2
    windows = take(
        b, b.Pad(b.Mul(x, x), pads=pads.ravel()), 1, np.arange(channels)[:, None] + np.arange(size)
    )
    energy = b.Mul(b.ReduceSum(windows, axes=[2], keepdims=0), b.get("alpha") / size)
    return b.Div(x, b.Pow(b.Add(energy, b.get("bias")), b.get("beta")))
