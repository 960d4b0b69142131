"""The arguments of each pass through a Loop's or a Scan's body, as the reference computes them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import onnx

from onnxdbg.locate.bench import Bench

# Yields the arguments of a pass, and is sent a function that reads the tensors of that pass.
Passes = Generator[dict[str, Any], Callable[[str], Any], None]


def passes(bench: Bench, at: int, body: onnx.GraphProto) -> Passes | None:
    """None for an operator whose body we cannot follow."""
    graph = bench.graph
    node = graph.nodes[at]
    if graph.function(node) or node.op_type == "If":
        return _once()
    if node.op_type == "Loop":
        return _loop(bench, node, body)
    if node.op_type == "Scan" and graph.opset >= 9:
        return _scan(bench, at, body)
    if node.op_type == "SequenceMap":
        return _sequence_map(bench, node, body)
    return None


def _once() -> Passes:
    yield {}


def _loop(bench: Bench, node: onnx.NodeProto, body: onnx.GraphProto) -> Passes:
    names = [*node.input, *[""] * (2 - len(node.input))]
    trips, condition, *state = (bench.array(name) if name else None for name in names)
    formals = [value.name for value in body.input]
    go_on = np.array(True) if condition is None else condition
    counter_shape = (1,) * len(body.input[0].type.tensor_type.shape.dim)
    for trip in itertools.count() if trips is None else range(int(trips.item())):
        if not go_on.item():
            return
        read = yield dict(zip(formals, [np.full(counter_shape, trip, np.int64), go_on, *state], strict=True))
        go_on, *state = (read(output.name) for output in body.output[: 1 + len(state)])


def _scan(bench: Bench, at: int, body: onnx.GraphProto) -> Passes:
    graph = bench.graph
    arrays = [bench.array(name) for name in graph.nodes[at].input]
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


def _sequence_map(bench: Bench, node: onnx.NodeProto, body: onnx.GraphProto) -> Passes:
    arguments = [bench.array(name) for name in node.input]
    for item in range(len(arguments[0])):
        yield {
            v.name: a[item] if isinstance(a, list) else a for v, a in zip(body.input, arguments, strict=True)
        }
