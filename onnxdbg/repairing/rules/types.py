"""Putting a result's dtype or shape right."""

from __future__ import annotations

import math

import numpy as np
from onnx import helper

from onnxdbg.repairing.builder import Builder, require
from onnxdbg.repairing.rules.table import Level, node_rule

SHOWN_LATER = ("error", "unsupported")  # the next node may be the one that trips over it


def _results(b: Builder, inputs: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each output that is read, with the same output of a copy of the node."""
    pairs = zip(b.node.output, b.again(*inputs), strict=True)
    return [(old if old in b.facts.used else "", new) for old, new in pairs]


@node_rule(
    "cast-result", Level.TYPE, None, "Casts the integer result of {op} to its declared type.", ["dtype"]
)
def cast_indices(b: Builder, *inputs: str) -> list[str]:
    require(len(b.node.output) > 1)
    return [
        b.cast(new, b.dtype(old), always=True) if old and not b.is_float(old) else new
        for old, new in _results(b, inputs)
    ]


@node_rule("cast-result", Level.TYPE, None, "Casts the result of {op} to its declared type.", ["dtype"])
def cast_results(b: Builder, *inputs: str) -> list[str]:
    return [b.cast(new, b.dtype(old), always=True) if old else new for old, new in _results(b, inputs)]


@node_rule("reshape-result", Level.TYPE, None, "Reshapes the result of {op} to its shape.", ["shape"])
def reshape_results(b: Builder, *inputs: str) -> list[str]:
    return [b.reshape(new, b.shape(old)) if old else new for old, new in _results(b, inputs)]


@node_rule("restore-shape", Level.OPERANDS, None, "States the static shape of {op}'s result.", SHOWN_LATER)
def restore_shape(b: Builder, *inputs: str) -> list[str]:
    require(b.op != "Reshape")
    return reshape_results(b, *inputs)


@node_rule("restore-shape", Level.OPERANDS, None, "States the static shape of {op}'s operand.", SHOWN_LATER)
def restore_operand_shape(b: Builder, *inputs: str) -> list[str]:
    require(inputs and inputs[0] in b.facts.graph.producer)
    return b.again(b.reshape(inputs[0], b.shape(inputs[0])), *inputs[1:])


@node_rule(
    "cast-indices", Level.OPERANDS, "Gather GatherElements ScatterElements", "Gives {op} int64 indices."
)
def widen_indices(b: Builder, data: str, indices: str, *rest: str) -> list[str]:
    return b.again(data, b.cast(indices, np.int64), *rest)


@node_rule("expand", Level.OPERANDS, "CastLike", "Names the type of a CastLike in a Cast.")
def cast_like(b: Builder, x: str, like: str) -> str:
    return b.Cast(
        x, to=helper.np_dtype_to_tensor_dtype(b.dtype(like)), saturate=None if b.get("saturate", 1) else 0
    )


@node_rule("scalar-operand", Level.OPERANDS, None, "Gives {op} its one-element operands as scalars.")
def scalar_operands(b: Builder, *inputs: str) -> list[str]:
    slots = {"Clip": (1, 2), "Range": (0, 1, 2), "CumSum": (1,), "Trilu": (1,), "Pad": (2,), "OneHot": (1,)}
    slots |= dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), (1, 2)) | {"If": (0,), "Loop": (0, 1)}
    boxed = [name for slot in slots.get(b.op, ()) if (name := b.input(slot)) and b.rank(name)]
    require(boxed and all(math.prod(b.shape(name)) == 1 for name in boxed))
    return b.again(*(b.reshape(name, []) if name in boxed else name for name in inputs))
