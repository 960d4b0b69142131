"""Nodes whose honest rounding error is larger than that of one step, by what they compute."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from onnxdbg.graph.types import is_array
from onnxdbg.inspectors._precision import PEAK_OVER_L2
from onnxdbg.locate.bench import Bench
from onnxdbg.records import Limit
from onnxdbg.runner.store import Stored

FLOAT32_ULP = 2.0**-23
MOST_FOR_SUMS = 1e-2
MANY_STEPS = 4
COMPOSITE_OPS = frozenset({"LSTM", "GRU", "RNN", "Attention", "MultiHeadAttention", "DFT", "STFT", "Det"})
NORMALIZATIONS = frozenset(
    {"LayerNormalization", "InstanceNormalization", "GroupNormalization", "MeanVarianceNormalization"}
)
SUMMING_OPS = frozenset(
    """ReduceSum ReduceMean ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp
    GlobalAveragePool GlobalLpPool AveragePool""".split()
)


def slack(bench: Bench, nodes: Sequence[int], given: Mapping[str, Stored]) -> tuple[Limit, str]:
    """The widest limit that any of these nodes has a right to, and why."""
    precision = bench.precision(nodes)
    widest = (precision.l2, f"rounding in {precision.name}")
    for at in nodes:
        op = bench.graph.ops[at]
        if op in COMPOSITE_OPS or bench.graph.is_container(at):
            widest = max(widest, (MANY_STEPS * precision.l2, f"rounding adds up over the steps inside {op}"))
        if (terms := _terms(bench, at)) > 1:
            # Adding one term at a time, as simple kernels do, loses up to half an ulp at each.
            error = min(terms * FLOAT32_ULP / 8, MOST_FOR_SUMS)
            widest = max(widest, (error, f"rounding adds up in a sum of {terms:,} terms"))
        if _normalizes(bench, at, nodes):
            # A variance taken as E[x^2] - E[x]^2 cancels by the square of the offset.
            error = 2 * precision.rounding * _offset(bench, at, given) ** 2
            widest = max(widest, (error, "normalizing values with a large offset magnifies rounding"))
    return Limit(widest[0], PEAK_OVER_L2 * widest[0]), widest[1]


def _terms(bench: Bench, at: int) -> int:
    """How many numbers are added up for one element of the output."""
    graph = bench.graph
    op, inputs = graph.ops[at], graph.nodes[at].input
    if not inputs or not inputs[0] or not graph.writes[at]:
        return 1
    shape, result = bench.shape(inputs[0]), bench.shape(graph.writes[at][0])
    if not shape or not math.prod(shape) or not math.prod(result):
        return 1
    if op in SUMMING_OPS:
        return math.prod(shape) // math.prod(result)
    if op in ("MatMul", "Gemm"):
        return shape[0 if graph.attribute(at, "transA") else -1]
    if op in ("Conv", "ConvTranspose"):
        return math.prod(bench.shape(inputs[1])[1:])
    if op in ("Softmax", "LogSoftmax"):
        return shape[graph.attribute(at, "axis", -1)]
    if op == "CumSum":
        return shape[int(bench.array(inputs[1]).item())]
    return row_length(bench, at) if op in NORMALIZATIONS else 1


def _normalizes(bench: Bench, at: int, nodes: Sequence[int]) -> bool:
    graph = bench.graph
    if graph.ops[at] == "ReduceMean":  # spelled out, for an optimiser to fuse
        return any(graph.ops[child] == "Sub" and child in nodes for child in graph.children(at))
    return graph.ops[at] in NORMALIZATIONS


def row_length(bench: Bench, at: int) -> int:
    graph = bench.graph
    shape = bench.shape(graph.nodes[at].input[0])
    if graph.ops[at] == "LayerNormalization":
        return math.prod(shape[graph.attribute(at, "axis", -1) :])
    if graph.ops[at] == "GroupNormalization":
        return math.prod(shape[1:]) // graph.attribute(at, "num_groups", 1)
    return _terms(bench, at) if graph.ops[at] == "ReduceMean" else math.prod(shape[2:])


def _offset(bench: Bench, at: int, given: Mapping[str, Stored]) -> float:
    """The mean of a normalized row over its standard deviation, as a root mean square over the rows."""
    name = bench.graph.nodes[at].input[0]
    length = row_length(bench, at)
    if name not in bench.expected or not is_array(bench.expected[name]) or length < 2:
        return 0.0
    values = bench.array(name, given)
    if not values.size or values.size % length:
        return 0.0
    rows = values.astype(np.float64).reshape(-1, length)
    with np.errstate(all="ignore"):
        variance = rows.var(axis=1)
        ratios = np.nan_to_num(
            rows.mean(axis=1) ** 2 / (variance + bench.graph.attribute(at, "epsilon", 1e-5))
        )
    # A constant row, such as padding, has an endless offset, but must not excuse the other rows.
    return math.sqrt(float(ratios[variance > 0].mean())) if (variance > 0).any() else 0.0
