"""The arguments of each iteration of a Loop's or a Scan's body, as the reference computes them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import onnx

from onnxdbg.engine.reference import ReferenceTrace

# Yields the arguments of an iteration, and is sent a function that reads the tensors of that one.
Iterations = Generator[dict[str, Any], Callable[[str], Any], None]


def iterations(trace: ReferenceTrace, at: int, body: onnx.GraphProto) -> Iterations | None:
    """None for an operator whose body we cannot follow."""
    graph = trace.graph
    node = graph.nodes[at]
    if graph.function(node) or node.op_type == "If":
        return _once()
    if node.op_type == "Loop":
        return _loop(trace, node, body)
    if node.op_type == "Scan" and graph.opset >= 9:
        return _scan(trace, at, body)
    if node.op_type == "SequenceMap":
        return _sequence_map(trace, node, body)
    return None


def _once() -> Iterations:
    yield {}


def _loop(trace: ReferenceTrace, node: onnx.NodeProto, body: onnx.GraphProto) -> Iterations:
    names = [*node.input, *[""] * (2 - len(node.input))]
    trips, condition, *state = (trace.array(name) if name else None for name in names)
    formals = [value.name for value in body.input]
    go_on = np.array(True) if condition is None else condition
    counter_shape = (1,) * len(body.input[0].type.tensor_type.shape.dim)
    for trip in itertools.count() if trips is None else range(int(trips.item())):
        if not go_on.item():
            return
        read = yield dict(zip(formals, [np.full(counter_shape, trip, np.int64), go_on, *state], strict=True))
        go_on, *state = (read(output.name) for output in body.output[: 1 + len(state)])


def _scan(trace: ReferenceTrace, at: int, body: onnx.GraphProto) -> Iterations:
    graph = trace.graph
    arrays = [trace.array(name) for name in graph.nodes[at].input]
    scanned = graph.attribute(at, "num_scan_inputs")
    state, axes = arrays[:-scanned], graph.attribute(at, "scan_input_axes", [0] * scanned)
    backwards = graph.attribute(at, "scan_input_directions", [0] * scanned)
    rows = [
        np.moveaxis(array, axis, 0)[:: -1 if back else 1]
        for array, axis, back in zip(arrays[-scanned:], axes, backwards, strict=True)
    ]
    for row in zip(*rows, strict=True):
        read = yield dict(zip((value.name for value in body.input), [*state, *row], strict=True))
        state = [read(output.name) for output in body.output[: len(state)]]


def _sequence_map(trace: ReferenceTrace, node: onnx.NodeProto, body: onnx.GraphProto) -> Iterations:
    arguments = [trace.array(name) for name in node.input]
    for item in range(len(arguments[0])):
        yield {
            v.name: a[item] if isinstance(a, list) else a for v, a in zip(body.input, arguments, strict=True)
        }
