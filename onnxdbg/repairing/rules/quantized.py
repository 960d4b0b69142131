"""Quantization and integer products, as plain arithmetic."""

from __future__ import annotations

import numpy as np

from onnxdbg.repairing.builder import Builder, require
from onnxdbg.repairing.rules.layout import take
from onnxdbg.repairing.rules.table import expansion


def _along(b: Builder, parameter: str, x: str, axis: int) -> str:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if block := b.get("block_size", 0):
        return take(b, parameter, axis % b.rank(x), np.arange(b.size(x, axis)) // block)
    if b.rank(parameter) != 1:
        return parameter
    if b.size(parameter, 0) == 1:
        return b.reshape(parameter, [])
    return b.unsqueeze(parameter, range(1, b.rank(x) - axis % b.rank(x)))


def _centred(b: Builder, x: str, zero: str, axis: int, dtype: type = np.float32) -> str:
    wide = b.cast(x, dtype)
    return b.Sub(wide, b.cast(_along(b, zero, x, axis), dtype)) if zero else wide


def _codes(b: Builder, steps: str, zero: str) -> str:
    """Values that are counted in steps of the scale, as the integers of the node's result."""
    dtype = b.dtype(b.result)
    require(dtype.kind in "iu")
    rounded = b.Add(b.Round(steps), b.cast(zero, np.float32)) if zero else b.Round(steps)
    return b.cast(b.Min(b.Max(rounded, np.iinfo(dtype).min), np.iinfo(dtype).max), dtype)


@expansion("DequantizeLinear", "with Sub and Mul")
def dequantize(b: Builder, x: str, scale: str, zero: str = "") -> str:
    axis = b.get("axis", 1)
    values = b.Mul(_centred(b, x, zero, axis), b.cast(_along(b, scale, x, axis), np.float32))
    return b.cast(values, b.dtype(b.result))


@expansion("QuantizeLinear", "with Div and Round")
def quantize(b: Builder, x: str, scale: str, zero: str = "") -> str:
    axis = b.get("axis", 1)
    steps = b.Div(b.cast(x, np.float32), b.cast(_along(b, scale, x, axis), np.float32))
    return _codes(b, steps, zero and _along(b, zero, x, axis))


def _integer_product(b: Builder, left: str, left_zero: str, right: str, right_zero: str) -> str:
    return b.MatMul(_centred(b, left, left_zero, -2, np.int32), _centred(b, right, right_zero, -1, np.int32))


def _integer_conv(b: Builder, x: str, x_zero: str, weights: str, weights_zero: str) -> str:
    """In float32, as ONNX has no Conv of integers; so only where every sum is exact in it."""
    require(np.prod(b.shape(weights)[1:]) * 255 * 255 < 2**24)
    attributes = {one.name: one for one in b.node.attribute}
    return b.Conv(_centred(b, x, x_zero, 1), _centred(b, weights, weights_zero, 0), **attributes)


@expansion("MatMulInteger", "with a MatMul of int32")
def matmul_integer(b: Builder, left: str, right: str, left_zero: str = "", right_zero: str = "") -> str:
    return _integer_product(b, left, left_zero, right, right_zero)


@expansion("ConvInteger", "with Conv")
def conv_integer(b: Builder, x: str, weights: str, x_zero: str = "", weights_zero: str = "") -> str:
    return b.cast(_integer_conv(b, x, x_zero, weights, weights_zero), np.int32)


@expansion("QLinearMatMul QLinearConv", "on the codes, and rescales the result")
def product_of_codes(b: Builder, *inputs: str) -> str:
    x, x_scale, x_zero, weights, weights_scale, weights_zero, scale, zero = inputs[:8]
    if b.op == "QLinearMatMul":
        sums, axes = _integer_product(b, x, x_zero, weights, weights_zero), (-2, -1)
    else:
        sums, axes = _integer_conv(b, x, x_zero, weights, weights_zero), (1, 1)
    sums = b.cast(sums, np.float32)
    if b.input(8):
        sums = b.Add(sums, b.cast(_along(b, b.input(8), b.result, 1), np.float32))
    first, second = (
        b.cast(_along(b, name, b.result, axis), np.float32)
        for name, axis in zip((x_scale, weights_scale), axes, strict=True)
    )
    return _codes(b, b.Mul(sums, b.Div(b.Mul(first, second), b.cast(scale, np.float32))), zero)
