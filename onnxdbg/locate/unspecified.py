"""Differences that the ONNX specification leaves open. Each rule gives its reason, or None."""

from __future__ import annotations

import numpy as np

from onnxdbg.graph.index import Graph
from onnxdbg.inspectors._precision import is_float, outside_range
from onnxdbg.locate.exhibit import Exhibit
from onnxdbg.locate.roles import downstream

# Defined by comparisons, and silent on what a NaN does to them.
SILENT_ON_NAN = frozenset(
    """Relu LeakyRelu PRelu ThresholdedRelu Clip HardSigmoid HardSwish Shrink Sign Max Min ReduceMax ReduceMin
    MaxPool GlobalMaxPool ArgMax ArgMin TopK Hardmax QuantizeLinear""".split()
)
RANDOM = "its values are random; later nodes got the reference's draw"
SLICE_BOUND = "it only bounds a Slice, for which any very large value means the same"
PACKING_OPS = frozenset({"Unsqueeze", "Squeeze", "Concat", "Reshape", "Identity", "Cast"})
MAY_OVERFLOW = frozenset(
    """Add Sub Mul Neg Abs Pow Sum MatMul Gemm CumSum ReduceSum ReduceProd ReduceSumSquare
    ReduceL1""".split()
)


def random_values(exhibit: Exhibit) -> str | None:
    return RANDOM if exhibit.at in exhibit.bench.random else None


def unsorted_top_k(exhibit: Exhibit) -> str | None:
    if exhibit.op != "TopK" or exhibit.attribute("sorted", 1):
        return None
    axis = exhibit.attribute("axis", -1)
    if not exhibit.agrees(np.sort(exhibit.actual, axis), np.sort(exhibit.expected, axis)):
        return None
    if len(exhibit.siblings) == 2:  # the values must still belong to their indices
        values, indices = (tensor.actual for tensor in exhibit.siblings)
        source = exhibit.input(0)
        picked = np.take_along_axis(source, np.clip(indices, 0, source.shape[axis] - 1), axis)
        if not exhibit.agrees(values, picked):
            return None
    return "TopK with sorted=0 may give its elements in any order"


def nan_through_comparison(exhibit: Exhibit) -> str | None:
    if exhibit.op not in SILENT_ON_NAN:
        return None
    poisoned = {name: array for name, array in exhibit.float_inputs.items() if np.isnan(array).any()}
    if not poisoned:
        return None
    # An output is free if it depends on what stands in the place of a NaN.
    low, high = (
        exhibit.on_reference({n: np.where(np.isnan(a), a.dtype.type(fill), a) for n, a in poisoned.items()})
        for fill in (-np.inf, np.inf)
    )
    if low is None or high is None:
        return None
    free = (low != high) | (low != exhibit.expected)
    if exhibit.op in ("ArgMax", "ArgMin", "TopK", "Hardmax"):
        axis = exhibit.attribute("axis", 0 if exhibit.op.startswith("Arg") else -1)
        rows = np.isnan(exhibit.input(0)).any(axis, keepdims=free.ndim == exhibit.input(0).ndim)
        free = free | rows
    return f"the spec does not say what {exhibit.op} makes of NaN" if exhibit.agrees_outside(free) else None


def cast_out_of_range(exhibit: Exhibit) -> str | None:
    if exhibit.op not in ("Cast", "CastLike") or "int" not in exhibit.expected.dtype.name:
        return None
    source = exhibit.input(0)
    if is_float(source.dtype.name) and exhibit.agrees_outside(outside_range(source, exhibit.expected.dtype)):
        return "casting a float that is out of the integer's range is undefined"
    return None


def after_cast_out_of_range(exhibit: Exhibit) -> str | None:
    """What the reference makes of such a cast is arbitrary, and so is all that is computed from it."""
    bench, graph, name = exhibit.bench, exhibit.bench.graph, exhibit.tensor.name
    before = graph.ancestors(exhibit.at, range(len(graph))) if bench.undefined else []
    casts = [at for at in before if at in bench.undefined and at != exhibit.at]
    if not casts:
        return None
    between = [at for at in downstream(graph, casts, before) if at not in bench.random]
    original = bench.array(name)
    free = np.zeros(exhibit.expected.shape, bool)
    results = {at: bench.array(graph.writes[at][0]) for at in casts}
    for fill in (0, 1):
        filled = {
            graph.writes[at][0]: np.where(bench.undefined[at], values.dtype.type(fill), values)
            for at, values in results.items()
        }
        outcome = bench.on_reference(between, [name], bench.lab.workspace.store(filled))
        if not outcome.failure and outcome.values[name].shape == original.shape == free.shape:
            other = outcome.values[name].read()
            free |= (other != original) & ((other == other) | (original == original))
        outcome.discard()
    if exhibit.agrees_outside(free):
        return f"it differs only where it depends on an undefined cast at {graph.names[casts[-1]]}"
    return None


def integer_overflow(exhibit: Exhibit) -> str | None:
    if exhibit.op not in MAY_OVERFLOW or exhibit.expected.dtype.kind not in "iu":
        return None
    exact = exhibit.in_float64(integers=True)
    if exact is not None and exhibit.agrees_outside(outside_range(exact, exhibit.expected.dtype)):
        return f"the result overflows {exhibit.expected.dtype.name}, which may wrap or saturate"
    return None


def unused_dropout_mask(exhibit: Exhibit) -> str | None:
    if (
        exhibit.op == "Dropout"
        and exhibit.bench.graph.opset < 12
        and exhibit.tensor is not exhibit.siblings[0]
    ):
        return "before opset 12, Dropout's mask is not filled in at inference"
    return None


def clamped_slice_bound(exhibit: Exhibit) -> str | None:
    """Exporters write "to the end" as the largest int64, and a converter may keep it in 32 bits."""
    if exhibit.expected.dtype != np.int64 or not _only_bounds_slices(
        exhibit.bench.graph, exhibit.tensor.name
    ):
        return None
    narrow = np.iinfo(np.int32)
    if exhibit.agrees(
        exhibit.actual.clip(-narrow.max, narrow.max), exhibit.expected.clip(-narrow.max, narrow.max)
    ):
        return SLICE_BOUND
    return None


def _only_bounds_slices(graph: Graph, name: str) -> bool:
    def is_bound(at: int) -> bool:
        if graph.ops[at] in PACKING_OPS:
            return _only_bounds_slices(graph, graph.writes[at][0])
        return graph.ops[at] == "Slice" and name != graph.nodes[at].input[0]

    return name not in graph.outputs and all(map(is_bound, graph.consumers.get(name, ())))


RULES = (
    random_values,
    unsorted_top_k,
    nan_through_comparison,
    cast_out_of_range,
    after_cast_out_of_range,
    integer_overflow,
    unused_dropout_mask,
    clamped_slice_bound,
)
