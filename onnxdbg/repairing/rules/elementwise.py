"""Elementwise operators in terms of simpler ones.

No form overflows or cancels where the operator does not, and none turns a NaN into a number. Constants stay within
float16, in which some targets compute.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import ml_dtypes
import numpy as np

from onnxdbg.repairing.builder import Builder, require

# Steps that several forms share


def clamp(b: Builder, x: str, low: float, high: float) -> str:
    """Some runtimes keep a NaN only in the last operand of Max and Min."""
    return b.Min(high, b.Max(low, x))


def _half_of_overflow(b: Builder, x: str) -> int:
    """At twice this, exp has long been infinite, and its reciprocal is 0."""
    return 374 if b.dtype(x) == np.float64 else 53


def exp(b: Builder, x: str) -> str:
    """As the square of exp(x / 2), which still reaches 0 and infinity. Beyond ±88 some accelerators wrap around."""
    bound = _half_of_overflow(b, x)
    root = b.Exp(clamp(b, b.Mul(x, 0.5), -bound, bound))
    return b.Mul(root, root)


def is_nan(b: Builder, x: str) -> str:
    return b.Not(b.Equal(x, x))


def _log1p(b: Builder, x: str) -> str:
    """log(1 + x) for x up to 2, with what the addition rounds away added back."""
    total = b.Add(x, 1)
    # Abs changes nothing here, but keeps an optimiser from cancelling the two ones.
    return b.Add(b.Log(total), b.Sub(x, b.Sub(b.Abs(total), 1)))


def _expm1(b: Builder, x: str) -> str:
    return b.Mul(b.Tanh(b.Mul(x, 0.5)), b.Add(exp(b, x), 1))


def _near_zero(b: Builder, x: str, coefficients: Sequence[float], elsewhere: str) -> str:
    """For small x, the odd power series x * (1 + c0 x² + c1 x⁴ + ...)."""
    square = b.Mul(x, x)
    series = b.Mul(square, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        series = b.Mul(square, b.Add(series, coefficient))
    return b.Where(b.Less(b.Abs(x), 0.125), b.Mul(x, b.Add(series, 1)), elsewhere)


def _opposed(b: Builder, x: str, y: str) -> str:
    return b.Or(b.And(b.Less(x, 0), b.Greater(y, 0)), b.And(b.Greater(x, 0), b.Less(y, 0)))


# Arithmetic


def absolute(b: Builder, x: str) -> str:
    """Not Max(x, -x), which may give -0."""
    return x if b.dtype(x).kind == "u" else b.Sub(b.Max(0, x), b.Min(0, x))


def sign(b: Builder, x: str) -> str:
    rest = x if b.dtype(x).kind == "u" else b.Where(b.Less(x, 0), -1, x)
    return b.Where(b.Greater(x, 0), 1, rest)


def div_by_reciprocal(b: Builder, x: str, y: str) -> str:
    """A divisor whose reciprocal could overflow or underflow is first scaled, with the dividend, by a power of two."""
    require(b.is_float(x))
    factor = 2.0 ** (ml_dtypes.finfo(b.dtype(x)).nmant + 1)
    size = b.Abs(y)
    scale = b.Where(b.Greater(size, factor), b.constant(1 / factor, b.dtype(x)), 1)
    scale = b.Where(b.Less(size, 1 / factor), factor, scale)
    return b.Mul(b.Mul(x, scale), b.Reciprocal(b.Mul(y, scale)))


def div_towards_zero(b: Builder, x: str, y: str) -> str:
    """Right whether the target's Div rounds down or towards zero."""
    require(b.dtype(x).kind == "i")
    quotient = b.Div(x, y)
    return b.Where(_opposed(b, b.Sub(x, b.Mul(quotient, y)), x), b.Add(quotient, 1), quotient)


def mod_by_div(b: Builder, x: str, y: str) -> str:
    require(not b.is_float(x))
    rest = b.Sub(x, b.Mul(b.Div(x, y), y))
    if b.get("fmod") or b.dtype(x).kind == "u":
        return rest
    return b.Where(_opposed(b, rest, y), b.Add(rest, y), rest)


def mod_with_sign_set(b: Builder, x: str, y: str) -> str:
    """Right whichever sign the target gives a remainder. The lowest integer has no magnitude to work on."""
    require(b.dtype(x).kind != "u")
    if b.is_float(x):
        require(b.get("fmod"))
        rest = b.Mod(b.Abs(x), b.Abs(y), fmod=1)
        return b.Where(b.Less(x, 0), b.Neg(rest), rest)
    rest = b.Mod(x, y)
    if b.get("fmod"):
        return b.Where(_opposed(b, rest, x), b.Sub(rest, y), rest)
    return b.Where(_opposed(b, rest, y), b.Add(rest, y), rest)


def sqrt_by_pow(b: Builder, x: str) -> str:
    """Pow gives infinity for -inf."""
    return b.Where(b.Less(x, 0), math.nan, b.Pow(b.Abs(x), 0.5))


def whole_power(b: Builder, x: str, y: str) -> str:
    exponent = b.value(y)
    require(exponent.size == 1 and exponent.ndim <= b.rank(x) and exponent.item() in range(-8, 9))
    count = int(exponent.item())
    require(count > 0 or (count and b.is_float(x)))
    return reduce(b.Mul, [x if count > 0 else b.Div(1, x)] * abs(count))


def power_in_one_type(b: Builder, x: str, y: str) -> str:
    require(b.dtype(x) != b.dtype(y) or not b.is_float(x))
    holds = b.is_float(x) and b.dtype(y).itemsize <= b.dtype(x).itemsize
    common = b.dtype(x) if holds or (b.is_float(x) and not b.is_float(y)) else np.dtype(np.float64)
    base, exponent = b.cast(x, common), b.cast(y, common)
    if b.is_float(y):
        return b.cast(b.Pow(base, exponent), b.dtype(x))
    # A large integer may lose its last bit as a float, and with it the sign of the result.
    size, odd = b.Pow(b.Abs(base), exponent), b.Not(b.Equal(b.Mul(b.Div(y, 2), 2), y))
    negative = b.Or(b.Less(base, 0), b.Less(b.Div(1, base), 0))
    return b.cast(b.Mul(size, b.Where(b.And(odd, negative), b.constant(-1, common), 1)), b.dtype(x))


def mean_by_add(b: Builder, *inputs: str) -> str:
    return reduce(b.Add, [b.Div(name, len(inputs)) for name in inputs])


def extreme_by_where(b: Builder, *inputs: str) -> str:
    def pick(x: str, y: str) -> str:
        kept = b.Where(b.Equal(y, y), x, y) if b.is_float(y) else x
        return b.Where(b.Less(x, y) if b.op == "Max" else b.Less(y, x), y, kept)

    return reduce(pick, inputs)


def clip(b: Builder, x: str, *_: str) -> str:
    low, high = (b.input(slot) if b.opset >= 11 else b.get(name) for slot, name in ((1, "min"), (2, "max")))
    x = x if low == "" else b.Max(x, low)
    return x if high == "" else b.Min(x, high)


def round_to_even(b: Builder, x: str) -> str:
    low = b.Floor(x)
    rest, odd = b.Sub(x, low), b.Greater(b.Sub(low, b.Mul(b.Floor(b.Mul(low, 0.5)), 2)), 0.5)
    up = b.Or(b.Greater(rest, 0.5), b.And(b.Not(b.Less(rest, 0.5)), odd))
    return b.Where(up, b.Add(low, 1), low)


def is_inf(b: Builder, x: str) -> str:
    """Halving changes every finite number above 1. The largest number would depend on the target's precision."""
    sides = [x] * b.get("detect_positive") + [b.Neg(x)] * b.get("detect_negative")
    tests = [b.And(b.Greater(side, 1), b.Equal(b.Mul(side, 0.5), side)) for side in sides]
    return reduce(b.Or, tests) if tests else b.Less(x, x)


# Activations


def leaky(b: Builder, x: str, slope: str = "") -> str:
    return b.Where(b.Less(x, 0), b.Mul(x, slope or b.get("alpha")), x)


def leaky_by_relu(b: Builder, x: str, slope: str = "") -> str:
    require(not slope or np.isfinite(b.value(slope)).all())  # or it would spoil the positive side
    return b.Sub(b.Relu(x), b.Mul(b.Relu(b.Neg(x)), slope or b.get("alpha")))


def elu(b: Builder, x: str) -> str:
    """Also Celu and Selu."""
    alpha = b.get("alpha")
    result = b.Where(b.Greater(x, 0), x, b.Mul(_expm1(b, b.Div(x, alpha) if b.op == "Celu" else x), alpha))
    return b.Mul(result, b.get("gamma")) if b.op == "Selu" else result


def shrink(b: Builder, x: str) -> str:
    limit, bias = b.get("lambd"), b.get("bias")
    return b.Where(b.Less(x, -limit), b.Add(x, bias), b.Where(b.Greater(x, limit), b.Sub(x, bias), 0))


def sigmoid_by_exp(b: Builder, x: str) -> str:
    return b.Div(1, b.Add(exp(b, b.Neg(x)), 1))


def tanh_by_sigmoid(b: Builder, x: str) -> str:
    return _near_zero(b, x, [-1 / 3, 2 / 15, -17 / 315], b.Sub(b.Mul(b.Sigmoid(b.Mul(x, 2)), 2), 1))


def softplus(b: Builder, x: str) -> str:
    return b.Add(b.Max(0, x), _log1p(b, exp(b, b.Neg(b.Abs(x)))))


def hard_sigmoid(b: Builder, x: str) -> str:
    """Also HardSwish."""
    gate = clamp(b, b.Add(b.Mul(x, b.get("alpha", 1 / 6)), b.get("beta", 0.5)), 0, 1)
    return b.Mul(x, gate) if b.op == "HardSwish" else gate


def gelu(b: Builder, x: str, bias: str = "") -> str:
    x = b.Add(x, bias) if bias else x
    if b.op == "FastGelu" or b.get("approximate") == "tanh":
        curve = b.Tanh(b.Mul(b.Add(x, b.Mul(b.Mul(b.Mul(x, x), x), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        curve = b.Erf(b.Mul(x, math.sqrt(0.5)))
    return b.Mul(b.Mul(x, 0.5), b.Add(curve, 1))


def quick_gelu(b: Builder, x: str) -> str:
    return b.Mul(x, b.Sigmoid(b.Mul(x, b.get("alpha", 1.702))))


def dropout(b: Builder, x: str, ratio: str = "", training: str = "") -> list[str]:
    require(not training or not b.value(training).any() or (ratio and not b.value(ratio).any()))
    return [x, b.Expand(np.array(True), b.Shape(x))] if b.wants(1) else [x]


# Trigonometric and hyperbolic functions


def sin_by_tan(b: Builder, x: str) -> str:
    half = b.Tan(b.Mul(x, 0.5))
    return b.Div(2, b.Add(half, b.Div(1, half)))


def sin_by_cos(b: Builder, x: str) -> str:
    """The shift by a quarter turn is rounded to the spacing of x, so a large x loses its digits."""
    return b.within(x, 256, _near_zero(b, x, [-1 / 6, 1 / 120], b.Cos(b.Sub(x, math.pi / 2))))


def cos_by_sin(b: Builder, x: str) -> str:
    half = b.Sin(b.Mul(x, 0.5))
    return b.Sub(1, b.Mul(b.Mul(half, half), 2))


def cosh(b: Builder, x: str) -> str:
    """From the root of exp(|x|), which itself overflows before its half does."""
    root = b.Exp(b.Min(_half_of_overflow(b, x), b.Mul(b.Abs(x), 0.5)))
    return b.Add(b.Mul(b.Mul(root, 0.5), root), b.Div(b.Div(0.5, root), root))


def asinh(b: Builder, x: str) -> str:
    """log(a + sqrt(a² + 1)), with the larger of a and 1 taken out of the logarithm."""
    size = b.Abs(x)
    large, small = b.Max(1, size), b.Min(1, size)
    ratio = b.Div(small, large)
    square = b.Mul(ratio, ratio)
    rest = b.Add(small, b.Div(square, b.Add(b.Sqrt(b.Add(square, 1)), 1)))
    result = b.Add(b.Log(large), _log1p(b, rest))
    return b.Where(b.Greater(x, 0), result, b.Where(b.Less(x, 0), b.Neg(result), x))


def acosh(b: Builder, x: str) -> str:
    """log(x) + log(1 + sqrt(1 - 1/x²)). The second term is constant long before x² overflows."""
    held = b.Min(x, 2.0**14)
    root = b.Sqrt(b.Mul(b.Div(b.Sub(held, 1), held), b.Div(b.Add(held, 1), held)))
    return b.Add(b.Log(x), _log1p(b, root))


def atanh(b: Builder, x: str) -> str:
    return b.Mul(b.Sub(_log1p(b, x), _log1p(b, b.Neg(x))), 0.5)


# Logic, bits and casts


def logic_on_integers(b: Builder, *inputs: str) -> str:
    numbers = [b.cast(name, np.int32) for name in inputs]
    if b.op == "Not":
        return b.Less(numbers[0], 1)
    return b.Greater((b.Mul if b.op == "And" else b.Add)(*numbers), 0)


def where_of_booleans(b: Builder, condition: str, x: str, y: str) -> str:
    require(b.dtype(x) == "bool")
    return b.select(condition, x, y, np.dtype(bool))


def shift(b: Builder, x: str, y: str) -> str:
    """A shift by the type's width or more gives 0."""
    dtype = b.dtype(x)
    require(dtype.kind == "u")
    bits, count = 8 * dtype.itemsize, b.cast(y, np.int64)
    count = b.Where(b.Or(b.Less(count, 0), b.Greater(count, bits)), bits, count)
    powers = [1 << bit for bit in range(bits)]
    if b.get("direction") == "LEFT":
        return b.Mul(x, b.Gather(np.array([*powers, 0], dtype), count))
    kept = b.Gather(np.array([1] * bits + [0], dtype), count)
    return b.Mul(b.Div(x, b.Gather(np.array([*powers, 1], dtype), count)), kept)


def cast_in_steps(b: Builder, x: str) -> str:
    wanted = b.dtype(b.result)
    if wanted == "bool" and b.dtype(x) != "bool":
        return b.Not(b.Equal(x, 0))
    if b.dtype(x) == "bool":
        return b.Where(x, b.constant(1, wanted), 0)
    require(b.is_float(x) and wanted.kind in "iu")
    return b.cast(b.Where(b.Less(x, 0), b.Ceil(x), b.Floor(x)), wanted)
