"""Elementwise operators in terms of simpler ones. Each form also holds for infinities and very large values."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from onnxdbg.repairing.builder import Builder, require
from onnxdbg.repairing.rules.table import Level, expansion

Form = Callable[..., str]


def sigmoid_by_exp(b: Builder, x: str) -> str:
    return b.Div(1, b.Add(b.Exp(b.Neg(x)), 1))


def softplus(b: Builder, x: str) -> str:
    return b.Add(b.Relu(x), b.Log(b.Add(b.Exp(b.Neg(b.Abs(x))), 1)))


def clamp(b: Builder, x: str, low: float, high: float) -> str:
    return b.Min(b.Max(x, low), high)


def gelu(b: Builder, x: str, *, tanh: bool = False) -> str:
    if tanh:
        curve = b.Tanh(b.Mul(b.Add(x, b.Mul(b.Mul(b.Mul(x, x), x), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        curve = b.Erf(b.Mul(x, math.sqrt(0.5)))
    return b.Mul(b.Mul(x, 0.5), b.Add(curve, 1))


def round_to_even(b: Builder, x: str) -> str:
    low = b.Floor(x)
    rest, odd = b.Sub(x, low), b.Greater(b.Sub(low, b.Mul(b.Floor(b.Mul(low, 0.5)), 2)), 0.5)
    up = b.Or(
        b.Greater(rest, 0.5), b.And(b.Greater(rest, np.nextafter(*np.array([0.5, 0], b.dtype(x)))), odd)
    )
    return b.Where(up, b.Add(low, 1), low)


def _is_inf(b: Builder, x: str) -> str:
    largest = np.finfo(b.dtype(x)).max
    tests = [b.Greater(x, largest)] * b.get("detect_positive") + [b.Less(x, -largest)] * b.get(
        "detect_negative"
    )
    return reduce(b.Or, tests) if tests else b.Less(x, x)


def _leaky(b: Builder, x: str, slope: str | float) -> str:
    return b.Where(b.Less(x, 0), b.Mul(x, slope), x)


def _elu(b: Builder, x: str, alpha: float, width: float = 1) -> str:
    return b.Where(b.Greater(x, 0), x, b.Mul(b.Sub(b.Exp(x if width == 1 else b.Div(x, width)), 1), alpha))


def _sign(b: Builder, x: str) -> str:
    return b.Where(b.Greater(x, 0), 1, b.Where(b.Less(x, 0), -1, x))


def _shrink(b: Builder, x: str) -> str:
    limit, bias = b.get("lambd"), b.get("bias")
    return b.Where(b.Less(x, -limit), b.Add(x, bias), b.Where(b.Greater(x, limit), b.Sub(x, bias), 0))


def _clip(b: Builder, x: str, *_: str) -> str:
    low, high = (b.input(slot) if b.opset >= 11 else b.get(name) for slot, name in ((1, "min"), (2, "max")))
    x = x if low == "" else b.Max(x, low)
    return x if high == "" else b.Min(x, high)


def _integer_mod(b: Builder, x: str, y: str) -> str:
    require(not b.is_float(x))
    rest = b.Sub(x, b.Mul(b.Div(x, y), y))
    if b.get("fmod") or b.dtype(x).kind == "u":
        return rest
    opposed = b.Or(b.And(b.Less(rest, 0), b.Greater(y, 0)), b.And(b.Greater(rest, 0), b.Less(y, 0)))
    return b.Where(opposed, b.Add(rest, y), rest)


def _mod_of_magnitudes(b: Builder, x: str, y: str) -> str:
    """On operands that are not negative, every convention for a remainder agrees."""
    require(b.get("fmod"))
    rest = b.Mod(b.Abs(x), b.Abs(y), fmod=int(b.is_float(x)))
    return b.Where(b.Less(x, 0), b.Neg(rest), rest)


def _div_of_magnitudes(b: Builder, x: str, y: str) -> str:
    require(b.dtype(x).kind == "i")
    size = b.Div(b.Abs(x), b.Abs(y))
    return b.Where(b.Xor(b.Less(x, 0), b.Less(y, 0)), b.Neg(size), size)


def _whole_power(b: Builder, x: str, y: str) -> str:
    exponent = b.value(y)
    require(
        exponent.size == 1
        and exponent.ndim <= b.rank(x)
        and exponent.item() in range(-8, 9)
        and exponent.item()
    )
    require(exponent.item() > 0 or b.is_float(x))
    product = reduce(b.Mul, [x] * abs(int(exponent.item())))
    return product if exponent.item() > 0 else b.Div(1, product)


def _power_in_one_type(b: Builder, x: str, y: str) -> str:
    require(b.dtype(x) != b.dtype(y) or not b.is_float(x))
    common = b.dtype(x) if b.is_float(x) else np.dtype(np.float64)
    return b.cast(b.Pow(b.cast(x, common), b.cast(y, common)), b.dtype(x))


def _shift(b: Builder, x: str, y: str) -> str:
    require(b.dtype(x).kind == "u")
    bits = 8 * b.dtype(x).itemsize
    factor = b.Gather(np.array([1 << bit for bit in range(bits)], b.dtype(x)), b.cast(y, np.int64))
    return b.Mul(x, factor) if b.get("direction") == "LEFT" else b.Div(x, factor)


def _as_integers(b: Builder, op: str, *inputs: str) -> str:
    return b.Greater(b.emit(op, [b.cast(name, np.int32) for name in inputs], {})[0], 0)


def _cast_in_steps(b: Builder, x: str) -> str:
    wanted = b.dtype(b.result)
    if wanted == "bool" and b.dtype(x) != "bool":
        return b.Not(b.Equal(x, 0))
    if b.dtype(x) == "bool":
        return b.Where(x, b.constant(1, wanted), 0)
    require(b.is_float(x) and wanted.kind in "iu")
    return b.cast(b.Where(b.Less(x, 0), b.Ceil(x), b.Floor(x)), wanted)


def _dropout(b: Builder, x: str, ratio: str = "", training: str = "") -> list[str]:
    require(not training or not b.value(training).any() or (ratio and not b.value(ratio).any()))
    return [x, b.Expand(np.array(True), b.Shape(x))] if b.wants(1) else [x]


def _where_of_booleans(b: Builder, condition: str, x: str, y: str) -> str:
    require(b.dtype(x) == "bool")
    return b.Or(b.And(condition, x), b.And(b.Not(condition), y))


FORMS: list[tuple[str, str, Form]] = [
    ("Abs", "with Max", lambda b, x: b.Max(x, b.Neg(x))),
    ("Neg", "with Mul", lambda b, x: b.Mul(x, -1) if b.dtype(x).kind != "u" else b.Sub(0, x)),
    ("Add", "with Sub", lambda b, x, y: b.Sub(x, b.Neg(y))),
    ("Sub", "with Add", lambda b, x, y: b.Add(x, b.Neg(y))),
    ("Add Mul Max Min And Or Xor Equal", "with its operands swapped", lambda b, *xs: b.again(*xs[::-1])[0]),
    ("Div", "with Reciprocal", lambda b, x, y: b.Mul(x, b.Reciprocal(y)) if b.is_float(x) else ""),
    ("Div", "on magnitudes, and sets the sign", _div_of_magnitudes),
    ("Reciprocal", "with Div", lambda b, x: b.Div(1, x)),
    ("Sqrt", "with Pow", lambda b, x: b.Pow(b.Add(x, 0), 0.5)),
    ("Exp", "with Pow", lambda b, x: b.Pow(math.e, x)),
    ("Pow", "by multiplying", _whole_power),
    ("Pow", "with both operands in one float type", _power_in_one_type),
    ("Mod", "with Div", _integer_mod),
    ("Mod", "on magnitudes, and sets the sign", _mod_of_magnitudes),
    ("Sign", "with Where", _sign),
    ("Floor", "with Ceil", lambda b, x: b.Neg(b.Ceil(b.Neg(x)))),
    ("Ceil", "with Floor", lambda b, x: b.Neg(b.Floor(b.Neg(x)))),
    ("Round", "with Floor", round_to_even),
    ("IsInf", "by comparing", _is_inf),
    ("IsNaN", "by comparing", lambda b, x: b.Not(b.Equal(x, x))),
    ("Relu", "with Max", lambda b, x: b.Max(x, 0)),
    ("Relu", "with Where", lambda b, x: b.Where(b.Less(x, 0), 0, x)),
    ("LeakyRelu", "with Where", lambda b, x: _leaky(b, x, b.get("alpha"))),
    ("PRelu", "with Where", _leaky),
    ("PRelu", "with Relu", lambda b, x, slope: b.Sub(b.Relu(x), b.Mul(b.Relu(b.Neg(x)), slope))),
    ("Elu", "with Exp", lambda b, x: _elu(b, x, b.get("alpha"))),
    ("Celu", "with Exp", lambda b, x: _elu(b, x, b.get("alpha"), b.get("alpha"))),
    ("Selu", "with Exp", lambda b, x: b.Mul(_elu(b, x, b.get("alpha")), b.get("gamma"))),
    ("ThresholdedRelu", "with Where", lambda b, x: b.Where(b.Greater(x, b.get("alpha")), x, 0)),
    ("Shrink", "with Where", _shrink),
    ("Sigmoid", "with Exp", sigmoid_by_exp),
    ("Tanh", "with Sigmoid", lambda b, x: b.Sub(b.Mul(b.Sigmoid(b.Mul(x, 2)), 2), 1)),
    ("Softplus", "with Log and Exp", softplus),
    ("Softsign", "with Div", lambda b, x: b.Div(x, b.Add(b.Abs(x), 1))),
    ("Mish", "with Tanh", lambda b, x: b.Mul(x, b.Tanh(softplus(b, x)))),
    (
        "HardSigmoid",
        "with Max and Min",
        lambda b, x: clamp(b, b.Add(b.Mul(x, b.get("alpha")), b.get("beta")), 0, 1),
    ),
    ("HardSwish", "with Max and Min", lambda b, x: b.Mul(x, clamp(b, b.Add(b.Div(x, 6), 0.5), 0, 1))),
    (
        "Gelu com.microsoft:Gelu",
        "by its formula",
        lambda b, x: gelu(b, x, tanh=b.get("approximate") == "tanh"),
    ),
    ("com.microsoft:BiasGelu", "by its formula", lambda b, x, bias: gelu(b, b.Add(x, bias))),
    (
        "com.microsoft:FastGelu",
        "by its formula",
        lambda b, x, bias="": gelu(b, b.Add(x, bias) if bias else x, tanh=True),
    ),
    (
        "com.microsoft:QuickGelu",
        "with Sigmoid",
        lambda b, x: b.Mul(x, b.Sigmoid(b.Mul(x, b.get("alpha", 1.702)))),
    ),
    ("Tan", "with Sin and Cos", lambda b, x: b.Div(b.Sin(x), b.Cos(x))),
    ("Sin", "with Cos", lambda b, x: b.Cos(b.Sub(x, math.pi / 2))),
    ("Cos", "with Sin", lambda b, x: b.Sin(b.Add(x, math.pi / 2))),
    ("Sinh", "with Exp", lambda b, x: b.Mul(b.Sub(b.Exp(x), b.Exp(b.Neg(x))), 0.5)),
    ("Cosh", "with Exp", lambda b, x: b.Mul(b.Add(b.Exp(x), b.Exp(b.Neg(x))), 0.5)),
    ("Asin", "with Atan", lambda b, x: b.Atan(b.Div(x, b.Sqrt(b.Mul(b.Sub(1, x), b.Add(1, x)))))),
    ("Acos", "with Atan", lambda b, x: b.Mul(b.Atan(b.Sqrt(b.Div(b.Sub(1, x), b.Add(1, x)))), 2)),
    ("Atanh", "with Log", lambda b, x: b.Mul(b.Log(b.Div(b.Add(1, x), b.Sub(1, x))), 0.5)),
    ("Acosh", "with Log", lambda b, x: b.Log(b.Add(x, b.Mul(b.Sqrt(b.Add(x, 1)), b.Sqrt(b.Sub(x, 1)))))),
    (
        "Asinh",
        "with Log",
        lambda b, x: b.Mul(_sign(b, x), b.Log(b.Add(b.Abs(x), b.Sqrt(b.Add(b.Mul(x, x), 1))))),
    ),
    ("Clip", "with Max and Min", _clip),
    ("Sum", "with Add", lambda b, *xs: reduce(b.Add, xs)),
    ("Mean", "with Add", lambda b, *xs: b.Div(reduce(b.Add, xs), len(xs))),
    ("Max", "two operands at a time", lambda b, *xs: reduce(b.Max, xs)),
    ("Min", "two operands at a time", lambda b, *xs: reduce(b.Min, xs)),
    ("Max", "with Where", lambda b, *xs: reduce(lambda x, y: b.Where(b.Less(x, y), y, x), xs)),
    ("Min", "with Where", lambda b, *xs: reduce(lambda x, y: b.Where(b.Less(y, x), y, x), xs)),
    ("Less", "with Greater", lambda b, x, y: b.Greater(y, x)),
    ("Greater", "with Less", lambda b, x, y: b.Less(y, x)),
    ("LessOrEqual", "with Less and Equal", lambda b, x, y: b.Or(b.Less(x, y), b.Equal(x, y))),
    ("GreaterOrEqual", "with Less and Equal", lambda b, x, y: b.Or(b.Less(y, x), b.Equal(x, y))),
    ("Equal", "with two comparisons", lambda b, x, y: b.And(b.LessOrEqual(x, y), b.LessOrEqual(y, x))),
    ("Not", "on integers", lambda b, x: b.Less(b.cast(x, np.int32), 1)),
    ("And", "on integers", lambda b, x, y: _as_integers(b, "Mul", x, y)),
    ("Or", "on integers", lambda b, x, y: _as_integers(b, "Add", x, y)),
    ("Xor", "with And and Or", lambda b, x, y: b.And(b.Or(x, y), b.Not(b.And(x, y)))),
    ("Where", "with And and Or", _where_of_booleans),
    ("Where", "with the opposite condition", lambda b, condition, x, y: b.Where(b.Not(condition), y, x)),
    ("BitShift", "with powers of two", _shift),
    ("BitwiseNot", "with Sub", lambda b, x: b.Sub(~np.zeros((), b.dtype(x)), x)),
    ("BitwiseOr", "with BitwiseAnd", lambda b, x, y: b.Add(b.Sub(x, b.BitwiseAnd(x, y)), y)),
    ("BitwiseXor", "with BitwiseAnd", lambda b, x, y: b.Sub(b.BitwiseOr(x, y), b.BitwiseAnd(x, y))),
    ("BitwiseAnd", "with BitwiseOr", lambda b, x, y: b.Sub(b.BitwiseOr(x, y), b.BitwiseXor(x, y))),
    ("Cast", "with its rounding or its test spelled out", _cast_in_steps),
]
for ops, into, form in FORMS:
    expansion(ops, into)(form)
expansion("Dropout", "as the identity that it is outside training", Level.FOLD)(_dropout)
