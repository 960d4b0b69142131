"""Differences that the ONNX specification leaves open. Each rule gives its reason, or None."""

from __future__ import annotations

import numpy as np

from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.graph import ops
from onnxdbg.graph.index import Graph
from onnxdbg.inspectors._precision import is_float, outside_range
from onnxdbg.runner.store import numpy_dtype
from onnxdbg.tolerance.mismatch import NodeMismatch


def random_values(node: NodeMismatch) -> Decision | None:
    return Reason.RANDOM() if node.at in node.trace.random else None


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
    """What the reference makes of such a cast is arbitrary, and so is all that is computed from it."""
    trace, graph, name = node.trace, node.trace.graph, node.tensor.name
    before = (
        graph.ancestors(node.at, range(len(graph))) if "Cast" in graph.ops or "CastLike" in graph.ops else []
    )
    undefined = {at: _undefined(trace, at) for at in before if graph.ops[at] in ops.CASTS and at != node.at}
    casts = [at for at, places in undefined.items() if places.any()]
    if not casts:
        return None
    between = [at for at in graph.downstream(casts, before) if at not in trace.random]
    original = trace.array(name)
    free = np.zeros(node.expected.shape, bool)
    results = {at: trace.array(graph.writes[at][0]) for at in casts}
    for fill in (0, 1):
        filled = {
            graph.writes[at][0]: np.where(undefined[at], values.dtype.type(fill), values)
            for at, values in results.items()
        }
        outcome = trace.replay(between, [name], trace.session.workspace.store(filled))
        if not outcome.failure and outcome.values[name].shape == original.shape == free.shape:
            other = outcome.values[name].read()
            free |= (other != original) & ((other == other) | (original == original))
        outcome.discard()
    if node.agrees_outside(free):
        return f"it differs only where it depends on an undefined cast at {graph.names[casts[-1]]}"
    return None


def _undefined(trace: ReferenceTrace, cast: int) -> np.ndarray:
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
    """Exporters write "to the end" as the largest int64, and a converter may keep it in 32 bits."""
    if node.expected.dtype != np.int64 or not _only_bounds_slices(node.trace.graph, node.tensor.name):
        return None
    narrow = np.iinfo(np.int32)
    if node.agrees(node.actual.clip(-narrow.max, narrow.max), node.expected.clip(-narrow.max, narrow.max)):
        return Reason.SLICE_BOUND()
    return None


def _only_bounds_slices(graph: Graph, name: str) -> bool:
    def is_bound(at: int) -> bool:
        if graph.ops[at] in ops.PACKING:
            return _only_bounds_slices(graph, graph.writes[at][0])
        return graph.ops[at] == "Slice" and name != graph.nodes[at].input[0]

    return name not in graph.outputs and all(map(is_bound, graph.consumers.get(name, ())))
