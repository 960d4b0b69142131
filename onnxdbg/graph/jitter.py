"""A copy of a model that rounds a little differently after each node, to see how far rounding can carry."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxdbg.graph.model import Model

FIRST_OPSET = 7  # Sin, and broadcasting


@dataclass(frozen=True)
class Jitter:
    dtype: str
    typical: float  # the tensor's typical magnitude
    relative: float
    absolute: float = 0.0


def jittered(model: Model, jitters: Mapping[str, Jitter], draw: int) -> Model:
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
            if name in jitters:
                copy.output[slot] = f"{name}~exact"
                _add_noise(graph, name, jitters[name], random.uniform(1e3, 3e3))
    return Model(proto, model.weights)


def _add_noise(graph: onnx.GraphProto, name: str, jitter: Jitter, frequency: float) -> None:
    wide = np.dtype("float64" if jitter.dtype == "float64" else "float32")

    def constant(role: str, value: float) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array(value, wide), f"{name}~{role}"))
        return f"{name}~{role}"

    def emit(op: str, inputs: list[str], role: str, **attributes: Any) -> str:
        graph.node.append(helper.make_node(op, inputs, [f"{name}~{role}"], **attributes))
        return f"{name}~{role}"

    def cast(source: str, dtype: np.dtype, role: str) -> str:
        if jitter.dtype == wide.name:
            return source
        return emit("Cast", [source], role, to=helper.np_dtype_to_tensor_dtype(dtype))

    exact = cast(f"{name}~exact", wide, "wide")
    phase = emit("Mul", [exact, constant("frequency", frequency / jitter.typical)], "phase")
    size = emit("Mul", [exact, constant("relative", jitter.relative)], "size")
    if jitter.absolute:
        size = emit("Add", [size, constant("absolute", jitter.absolute)], "larger")
    noise = emit("Mul", [emit("Sin", [phase], "wave"), size], "noise")
    cast(emit("Add", [exact, noise], "noisy"), np.dtype(jitter.dtype), "narrow")
    graph.node[-1].output[0] = name
