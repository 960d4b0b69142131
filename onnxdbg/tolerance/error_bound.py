"""The rounding error that a node may have by what it computes, such as a long sum."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from onnxdbg.base.records import Limit
from onnxdbg.base.store import Stored
from onnxdbg.base.thresholds import (
    MOST_SUM_ERROR,
    MULTI_STEP_FACTOR,
    PEAK_OVER_L2,
    SUM_ERROR_PER_TERM,
    WINOGRAD_L2,
)
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.graph import ops
from onnxdbg.graph.types import is_array


def error_bound(trace: ReferenceTrace, nodes: Sequence[int]) -> tuple[Limit, str]:
    """The widest limit that any of these nodes has a right to on ordinary values, and why."""
    precision = trace.precision(nodes)
    widest = (precision.l2, f"rounding in {precision.name}")
    for at in nodes:
        op = trace.graph.ops[at]
        if op in ops.MULTI_STEP or trace.graph.is_container(at):
            widest = max(
                widest, (MULTI_STEP_FACTOR * precision.l2, f"rounding adds up over the steps inside {op}")
            )
        if op == "Conv" and _may_use_winograd(trace, at):
            widest = max(
                widest, (WINOGRAD_L2, "a fast convolution (Winograd's) rounds more than a plain one")
            )
        if (terms := _terms(trace, at)) > 1:
            # Adding one term at a time, as simple kernels do, loses up to half an ulp at each.
            error = min(terms * SUM_ERROR_PER_TERM, MOST_SUM_ERROR)
            widest = max(widest, (error, f"rounding adds up in a sum of {terms:,} terms"))
    return Limit(widest[0], PEAK_OVER_L2 * widest[0]), widest[1]


def offset_bound(trace: ReferenceTrace, nodes: Sequence[int], given: Mapping[str, Stored]) -> Limit:
    """The limit for a normalization among these nodes, by the offset of its input."""
    offset = max((_offset(trace, at, given) for at in nodes if _normalizes(trace, at, nodes)), default=0.0)
    # A variance taken as E[x^2] - E[x]^2 cancels by the square of the offset.
    error = 2 * trace.precision(nodes).rounding * offset**2
    return Limit(error, PEAK_OVER_L2 * error)


def _terms(trace: ReferenceTrace, at: int) -> int:
    """How many numbers are added up for one element of the output."""
    graph = trace.graph
    op, inputs = graph.ops[at], graph.nodes[at].input
    if not inputs or not inputs[0] or not graph.writes[at]:
        return 1
    shape, result = trace.shape(inputs[0]), trace.shape(graph.writes[at][0])
    if not shape or not math.prod(shape) or not math.prod(result):
        return 1
    if op in ops.SUMMING:
        return math.prod(shape) // math.prod(result)
    if op in ("MatMul", "Gemm"):
        return shape[0 if graph.attribute(at, "transA") else -1]
    if op in ("Conv", "ConvTranspose"):
        return math.prod(trace.shape(inputs[1])[1:])
    if op in ("Softmax", "LogSoftmax"):
        return shape[graph.attribute(at, "axis", -1)]
    if op == "CumSum":
        return shape[int(trace.array(inputs[1]).item())]
    return row_length(trace, at) if op in ops.NORMALIZATIONS else 1


def _may_use_winograd(trace: ReferenceTrace, at: int) -> bool:
    graph = trace.graph
    is_dense = all(step == 1 for name in ("strides", "dilations") for step in graph.attribute(at, name, ()))
    kernel = trace.shape(graph.nodes[at].input[1])[2:]
    return (
        bool(trace.dumped_in or trace.session.target.facts.get("winograd"))
        and is_dense
        and math.prod(kernel) > 1
    )


def _normalizes(trace: ReferenceTrace, at: int, nodes: Sequence[int]) -> bool:
    graph = trace.graph
    if graph.ops[at] == "ReduceMean":  # spelled out, for an optimiser to fuse
        return any(graph.ops[child] == "Sub" and child in nodes for child in graph.children(at))
    return graph.ops[at] in ops.NORMALIZATIONS


def row_length(trace: ReferenceTrace, at: int) -> int:
    graph = trace.graph
    shape = trace.shape(graph.nodes[at].input[0])
    if graph.ops[at] == "LayerNormalization":
        return math.prod(shape[graph.attribute(at, "axis", -1) :])
    if graph.ops[at] == "GroupNormalization":
        return math.prod(shape[1:]) // graph.attribute(at, "num_groups", 1)
    return _terms(trace, at) if graph.ops[at] == "ReduceMean" else math.prod(shape[2:])


def _offset(trace: ReferenceTrace, at: int, given: Mapping[str, Stored]) -> float:
    """The mean of a normalized row over its standard deviation, as a root mean square over the rows."""
    name = trace.graph.nodes[at].input[0]
    length = row_length(trace, at)
    if name not in trace.expected or not is_array(trace.expected[name]) or length < 2:
        return 0.0
    values = trace.array(name, given)
    if not values.size or values.size % length:
        return 0.0
    rows = values.astype(np.float64).reshape(-1, length)
    with np.errstate(all="ignore"):
        variance = rows.var(axis=1)
        ratios = np.nan_to_num(
            rows.mean(axis=1) ** 2 / (variance + trace.graph.attribute(at, "epsilon", 1e-5))
        )
    # A constant row, such as padding, has an endless offset, but must not excuse the other rows.
    return math.sqrt(float(ratios[variance > 0].mean())) if (variance > 0).any() else 0.0
