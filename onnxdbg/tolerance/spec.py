"""Differences that the ONNX specification leaves open. Each rule gives its reason, or None."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from onnxdbg.base.store import numpy_dtype
from onnxdbg.base.thresholds import (
    BEYOND_ANY_AXIS,
    LEAST_DRAWS,
    RANDOM_SIGMAS,
    RANDOM_SPREAD_FACTOR,
    TEXT_DECIMALS_ERROR,
)
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.graph import ops
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import subgraphs, walk
from onnxdbg.measure.precision import is_float, outside_range
from onnxdbg.tolerance.mismatch import NodeMismatch
from onnxdbg.tolerance.retest import is_right_on

INT32_MAX = 2**31 - 1


def random_values(node: NodeMismatch) -> Decision | None:
    """The values are free, but enough of them must have about the same mean and spread."""
    if node.at not in node.trace.random:
        return None
    if node.expected.size < LEAST_DRAWS or node.op not in ops.RANDOM - {"Bernoulli", "Multinomial"}:
        return Reason.RANDOM()
    expected, actual = node.expected.astype(np.float64), node.actual.astype(np.float64)
    spread = expected.std() + node.precision.rounding * abs(expected.mean())
    near = abs(actual.mean() - expected.mean()) <= RANDOM_SIGMAS * spread * np.sqrt(
        2 / expected.size
    ) + node.precision.rounding * abs(expected.mean())
    alike = expected.std() / RANDOM_SPREAD_FACTOR <= actual.std() <= spread * RANDOM_SPREAD_FACTOR
    return Reason.RANDOM() if near and alike else None


def nan_through_comparison(node: NodeMismatch) -> str | None:
    if node.op not in ops.SILENT_ON_NAN:
        return None
    poisoned = {name: array for name, array in node.float_inputs.items() if np.isnan(array).any()}
    if not poisoned:
        return None
    # An output is free if it depends on what stands in the place of a NaN.
    low, high = (
        node.on_reference({n: np.where(np.isnan(a), a.dtype.type(fill), a) for n, a in poisoned.items()})
        for fill in (-np.inf, np.inf)
    )
    if low is None or high is None:
        return None
    free = (low != high) | (low != node.expected)
    if node.op in ("ArgMax", "ArgMin", "TopK", "Hardmax"):
        axis = node.attribute("axis", 0 if node.op.startswith("Arg") else -1)
        rows = np.isnan(node.input(0)).any(axis, keepdims=free.ndim == node.input(0).ndim)
        free = free | rows
    return f"the spec does not say what {node.op} makes of NaN" if node.agrees_outside(free) else None


def cast_out_of_range(node: NodeMismatch) -> str | None:
    if node.op not in ops.CASTS or "int" not in node.expected.dtype.name:
        return None
    source = node.input(0)
    if is_float(source.dtype.name) and node.agrees_outside(outside_range(source, node.expected.dtype)):
        return "casting a float that is out of the integer's range is undefined"
    return None


def after_cast_out_of_range(node: NodeMismatch) -> str | None:
    """The reference makes a huge number of such a cast, which the target need never have met and may not hold."""
    trace, graph = node.trace, node.trace.graph
    inputs = {name: trace.array(name, node.given) for name in graph.reads[node.at] if name in graph.producer}
    huge = {
        name: places
        for name, values in inputs.items()
        if isinstance(values, np.ndarray) and values.dtype.kind in "iuf"
        if (places := np.abs(values.astype(np.float64)) >= INT32_MAX).any()
    }
    before = graph.producers_of(huge)
    cast = next(
        (at for at in reversed(before) if graph.ops[at] in ops.CASTS and undefined_places(trace, at).any()),
        None,
    )
    if cast is None:
        return None
    tamed = [
        {n: np.where(huge[n], inputs[n].dtype.type(fill), inputs[n]) for n in huge}
        for fill in (1, 0, INT32_MAX // 2)
    ]
    others = (result for result in map(node.on_reference, tamed) if result is not None)
    free = np.logical_or.reduce(
        [np.zeros(node.expected.shape, bool), *(other != node.expected for other in others)]
    )
    if node.agrees_outside(free) and is_right_on(
        trace, node.run.rerun, [node.at], node.tensor.name, tamed[0]
    ):
        return f"it differs only where it reads the result of an undefined cast at {graph.names[cast]}"
    return None


def undefined_places(trace: ReferenceTrace, cast: int) -> np.ndarray:
    """Where a cast meets a float that is out of its integer's range."""
    source, dtype = trace.graph.nodes[cast].input[0], trace.dtype(trace.graph.writes[cast][0])
    if "int" in dtype and is_float(trace.dtype(source)):
        return outside_range(trace.array(source), numpy_dtype(dtype))
    return np.zeros((), bool)


def integer_overflow(node: NodeMismatch) -> str | None:
    if node.op not in ops.MAY_OVERFLOW or node.expected.dtype.kind not in "iu":
        return None
    exact = node.in_float64(integers=True)
    if exact is not None and node.agrees_outside(outside_range(exact, node.expected.dtype)):
        return f"the result overflows {node.expected.dtype.name}, which may wrap or saturate"
    return None


def unused_dropout_mask(node: NodeMismatch) -> str | None:
    if node.op == "Dropout" and node.trace.graph.opset < 12 and node.tensor is not node.siblings[0]:
        return "before opset 12, Dropout's mask is not filled in at inference"
    return None


def clamped_slice_bound(node: NodeMismatch) -> Decision | None:
    """Exporters write "to the end" as the largest int64, and a converter may keep a smaller number for it."""
    if node.expected.dtype != np.int64 or not _only_bounds_slices(node.trace.graph, node.tensor.name):
        return None
    actual, expected = (side.clip(-BEYOND_ANY_AXIS, BEYOND_ANY_AXIS) for side in (node.actual, node.expected))
    return Reason.SLICE_BOUND() if node.agrees(actual, expected) else None


def _only_bounds_slices(graph: Graph, name: str) -> bool:
    def is_bound(at: int) -> bool:
        if graph.ops[at] in ops.PACKING | {"Min", "Max", "Clip", "Where", "Gather"}:
            return _only_bounds_slices(graph, graph.writes[at][0])
        if inner := subgraphs(graph.nodes[at]).values():
            nodes = walk([graph.nodes[at]])
            leaves = any(output.name == name for body in inner for output in body.output)
            return not leaves and all(
                n.op_type == "Slice" and name != n.input[0] for n in nodes if name in n.input
            )
        return graph.ops[at] == "Slice" and name != graph.nodes[at].input[0]

    return name not in graph.outputs and all(map(is_bound, graph.consumers.get(name, ())))


def wide_shift(node: NodeMismatch) -> str | None:
    if node.op != "BitShift" or node.trace.graph.opset >= 28:
        return None
    beyond = np.broadcast_to(node.input(1) >= 8 * node.expected.itemsize, node.expected.shape)
    return (
        "before opset 28, a shift by the type's width or more is undefined"
        if node.agrees_outside(beyond)
        else None
    )


def float_as_text(node: NodeMismatch) -> str | None:
    if node.op not in ops.CASTS or not is_float(node.input(0).dtype.name):
        return None
    try:
        written = node.actual.astype(np.float64)
    except ValueError:
        return None
    source = node.input(0).astype(np.float64)
    same = np.isclose(written, source, node.precision.l2, TEXT_DECIMALS_ERROR, equal_nan=True)
    return "the spec does not say how a float is spelled as text" if same.all() else None


def unsorted_top_k(node: NodeMismatch) -> str | None:
    if node.op != "TopK" or node.attribute("sorted", 1):
        return None
    axis = node.attribute("axis", -1)
    if not node.agrees(np.sort(node.actual, axis), np.sort(node.expected, axis)):
        return None
    if len(node.siblings) == 2:  # the values must still belong to their indices
        values, indices = (tensor.actual for tensor in node.siblings)
        source = node.input(0)
        picked = np.take_along_axis(source, np.clip(indices, 0, source.shape[axis] - 1), axis)
        if not node.agrees(values, picked):
            return None
    return "TopK with sorted=0 may give its elements in any order"


def unsorted_boxes(node: NodeMismatch) -> str | None:
    if node.op == "NonMaxSuppression" and sorted(node.actual.tolist()) == sorted(node.expected.tolist()):
        return "NonMaxSuppression may give its rows in any order"
    return None


def scatter_to_one_place(node: NodeMismatch) -> str | None:
    """An element that is written several times may hold any of those updates."""
    if node.op not in ops.SCATTERS or node.attribute("reduction", b"none") != b"none":
        return None
    places = np.arange(node.expected.size).reshape(node.expected.shape)
    indices, updates = node.input(1), node.input(2).ravel()
    if node.op == "ScatterND":
        written = places[tuple(np.moveaxis(indices, -1, 0))].ravel()
    else:
        coordinates = list(np.indices(indices.shape))
        coordinates[node.attribute("axis", 0)] = indices
        written = places[tuple(coordinates)].ravel()
    step = 2 * node.precision.rounding if node.is_float else 0
    kept = np.isclose(node.actual.ravel()[written].astype(np.float64), updates.astype(np.float64), step, 0)
    free = np.isin(places, written[kept & (np.bincount(written)[written] > 1)])
    return (
        "the spec does not say which update wins where indices repeat" if node.agrees_outside(free) else None
    )


def max_pool_ties(node: NodeMismatch) -> str | None:
    """An index may point at another element of the window that is just as large."""
    if node.op != "MaxPool" or node.tensor is node.siblings[0]:
        return None
    source = node.input(0)
    if node.actual.min() < 0 or node.actual.max() >= source.size:
        return None
    plane = math.prod(source.shape[2:])
    order: Literal["C", "F"] = "F" if node.attribute("storage_order", 0) else "C"
    right, chosen = (
        np.array([index // plane, *np.unravel_index(index % plane, source.shape[2:], order)])
        for index in (node.expected, node.actual)
    )
    kernel = np.array(node.attribute("kernel_shape"))
    extent = np.array([0, *((kernel - 1) * node.attribute("dilations", 1))])
    near = (np.moveaxis(np.abs(right - chosen), 0, -1) <= extent).all(axis=-1)
    # In reduced precision, values that round to one number tie too.
    values = source.reshape(-1, *source.shape[2:]).astype(np.float64)
    step = 2 * node.precision.rounding if node.precision.reduced else 0
    tied = np.isclose(values[tuple(chosen)], values[tuple(right)], step, 0)
    return (
        "the spec does not say which of equal values MaxPool points at"
        if node.agrees_outside(near & tied)
        else None
    )
