"""Values and models that are rounded a little differently, to see how far rounding can carry."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxdbg.graph import ops
from onnxdbg.graph.index import Origin
from onnxdbg.graph.model import Model
from onnxdbg.measure.precision import Precision
from onnxdbg.tolerance.mismatch import NodeMismatch

FIRST_OPSET = 7  # Sin, and broadcasting


@dataclass(frozen=True)
class Noise:
    """How much is added to one tensor."""

    dtype: str
    typical: float  # the tensor's typical magnitude
    relative: float
    absolute: float = 0.0


def perturb_floats(model: Model, noises: Mapping[str, Noise], draw: int) -> Model:
    """The noise is a function of the value, so that ties stay ties and no shape has to be known."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    graph = proto.graph
    del graph.node[:]
    random = np.random.default_rng(draw)
    for node in model.proto.graph.node:
        copy = graph.node.add()
        copy.CopyFrom(node)
        for slot, name in enumerate(node.output):
            if name in noises:
                copy.output[slot] = f"{name}~exact"
                _add_noise(graph, name, noises[name], random.uniform(1e3, 3e3))
    return Model(proto, model.weights)


def _add_noise(graph: onnx.GraphProto, name: str, noise: Noise, frequency: float) -> None:
    wide = np.dtype("float64" if noise.dtype == "float64" else "float32")

    def constant(role: str, value: float) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array(value, wide), f"{name}~{role}"))
        return f"{name}~{role}"

    def emit(op: str, inputs: list[str], role: str, **attributes: Any) -> str:
        graph.node.append(helper.make_node(op, inputs, [f"{name}~{role}"], **attributes))
        return f"{name}~{role}"

    def cast(source: str, dtype: np.dtype, role: str) -> str:
        if noise.dtype == wide.name:
            return source
        return emit("Cast", [source], role, to=helper.np_dtype_to_tensor_dtype(dtype))

    exact = cast(f"{name}~exact", wide, "wide")
    phase = emit("Mul", [exact, constant("frequency", frequency / noise.typical)], "phase")
    size = emit("Mul", [exact, constant("relative", noise.relative)], "size")
    if noise.absolute:
        size = emit("Add", [size, constant("absolute", noise.absolute)], "larger")
    added = emit("Mul", [emit("Sin", [phase], "wave"), size], "noise")
    cast(emit("Add", [exact, added], "noisy"), np.dtype(noise.dtype), "narrow")
    graph.node[-1].output[0] = name


def is_round(values: np.ndarray, precision: Precision) -> np.ndarray:
    """Where a value is held exactly, with bits to spare if the precision is float32."""
    with np.errstate(all="ignore"):
        if precision.reduced:
            return np.asarray(precision.round(values) == values)
        return np.asarray(
            (values.astype(np.float16).astype(values.dtype) == values) | (values == np.rint(values))
        )


def perturb_inputs(node: NodeMismatch, draw: int, *, spare_round: bool) -> dict[str, np.ndarray]:
    """Draw 0 rounds to the target's precision; the others move data as far in either direction."""
    precision, trace, changed = node.precision, node.trace, {}
    for name, values in node.float_inputs.items():
        if draw == 0:
            moved = precision.round(values)
        elif spare_round and not _may_have_moved(node, name):
            continue
        else:
            wide = values.astype(np.float64)
            # A function of the value, so that equal values stay equal. Each second draw mirrors the last.
            # The root keeps evenly spaced values from moving together in every draw.
            wave = np.sin(1e9 * np.sqrt(np.frexp(wide)[0] + (draw + 1) // 2)) * (-1) ** draw
            step = max(precision.rounding * (1 + spare_round), float(np.finfo(np.float32).eps))
            moved = (wide * (1 + step * (np.sign(wave) if spare_round else wave))).astype(values.dtype)
            if spare_round or trace.graph.origin[name] == Origin.CONSTANT:
                spared = is_round(values, precision)
                if (original := trace.array(name)).shape == values.shape:
                    spared = spared & is_round(original, precision)
                moved = np.where(spared, values, moved)
        moved = np.where(np.isfinite(moved), moved, values)
        if not np.array_equal(moved, values, equal_nan=True):
            changed[name] = moved
    return changed


def _may_have_moved(node: NodeMismatch, name: str) -> bool:
    if node.trace.graph.origin[name] == Origin.CONSTANT:
        return False
    return node.op not in ops.EXACT or node.precision.reduced or name in node.given
