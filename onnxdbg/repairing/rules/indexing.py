"""Gathering, scattering and ranking, in terms of a flat Gather or of comparisons."""

from __future__ import annotations

import math

import numpy as np

from onnxdbg.repairing.builder import MOST_TABLE_ITEMS, Builder, require
from onnxdbg.repairing.rules.layout import positions, take
from onnxdbg.repairing.rules.operands import from_the_start
from onnxdbg.repairing.rules.table import Level, expansion

COMBINED_BY = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def _strides(shape: list[int]) -> np.ndarray:
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)


def _element_places(b: Builder, data: str, indices: str) -> str:
    """Where in the flat data each index of a GatherElements or ScatterElements points."""
    axis, strides, shape = b.axis(data), _strides(b.shape(data)), b.shape(indices)
    require(math.prod(shape) <= MOST_TABLE_ITEMS)
    grids = np.indices(shape, np.int64, sparse=True)
    base = sum((grid * strides[other] for other, grid in enumerate(grids) if other != axis), np.int64(0))
    return b.Add(b.Mul(b.cast(from_the_start(b, data, indices), np.int64), strides[axis]), np.asarray(base))


def _row_places(b: Builder, data: str, indices: str) -> tuple[str, list[int]]:
    """For GatherND or ScatterND: the row of each index, and the shape of the data as rows."""
    shape, batches = b.shape(data), b.get("batch_dims", 0)
    depth = batches + b.size(indices, -1)
    weighted = b.Mul(from_the_start(b, data, indices), _strides(shape[:depth])[batches:])
    rows = b.ReduceSum(weighted, axes=[b.rank(indices) - 1], keepdims=0)
    if batches:
        starts = np.arange(math.prod(shape[:batches])) * math.prod(shape[batches:depth])
        rows = b.Add(rows, starts.reshape(shape[:batches] + [1] * (b.rank(indices) - 1 - batches)))
    return rows, [math.prod(shape[:depth]), *shape[depth:]]


def _to_last(b: Builder, x: str, axis: int) -> list[int]:
    """The order that swaps this axis with the last, and so also swaps them back."""
    order = list(range(b.rank(x)))
    order[axis], order[-1] = order[-1], order[axis]
    return order


@expansion("GatherElements", "with a Gather from the flat data")
def elements_by_gather(b: Builder, data: str, indices: str) -> str:
    return b.Gather(b.reshape(data, [-1]), _element_places(b, data, indices))


@expansion("GatherND", "with a Gather of rows")
def rows_by_gather(b: Builder, data: str, indices: str) -> str:
    rows, shape = _row_places(b, data, indices)
    return b.Gather(b.reshape(data, shape), rows)


@expansion("Gather", "with GatherND along the first axis")
def gather_by_rows(b: Builder, data: str, indices: str) -> str:
    axis, rank, extra = b.axis(data), b.rank(data), b.rank(indices)
    front = b.transpose(data, [axis, *range(axis), *range(axis + 1, rank)])
    picked = b.GatherND(front, b.unsqueeze(b.cast(from_the_start(b, data, indices), np.int64), [extra]))
    return b.transpose(
        picked, [*range(extra, extra + axis), *range(extra), *range(extra + axis, extra + rank - 1)]
    )


@expansion("Scatter", "with ScatterElements", Level.OPERANDS)
def scatter_renamed(b: Builder, *inputs: str) -> str:
    return b.ScatterElements(*inputs, axis=b.get("axis"))


@expansion("ScatterElements", "with a ScatterND into the flat data")
def elements_by_rows(b: Builder, data: str, indices: str, updates: str) -> str:
    places = b.reshape(_element_places(b, data, indices), [-1, 1])
    reduction = None if b.get("reduction", "none") == "none" else b.get("reduction")
    flat = b.ScatterND(b.reshape(data, [-1]), places, b.reshape(updates, [-1]), reduction=reduction)
    return b.reshape(flat, b.shape(data))


@expansion("Scatter ScatterElements ScatterND", "by comparing each index with each place", Level.TABULATE)
def scatter_by_comparing(b: Builder, data: str, indices: str, updates: str) -> str:
    if b.op == "ScatterND":
        places, (rows, *rest) = _row_places(b, data, indices)
    else:
        places, rows, rest = _element_places(b, data, indices), math.prod(b.shape(data)), []
    width = math.prod(rest)
    count, reduction = math.prod(b.shape(updates)) // max(width, 1), b.get("reduction", "none")
    require(0 < rows * count * (1 if reduction == "none" else width) <= MOST_TABLE_ITEMS)
    hits = b.Equal(np.arange(rows)[:, None], b.reshape(places, [1, count]))
    old, new = b.reshape(data, [rows, width]), b.reshape(updates, [count, width])
    if reduction == "none":
        last = b.ReduceMax(
            b.Where(hits, np.arange(rows, rows + count), np.arange(rows)[:, None]), axes=[1], keepdims=0
        )
        return b.reshape(b.Gather(b.Concat(old, new, axis=0), last), b.shape(data))
    require(reduction in COMBINED_BY)
    neutral = {"add": 0, "mul": 1}.get(reduction)
    spread = b.Where(
        b.unsqueeze(hits, [2]),
        new,
        b.extreme(data, lowest=reduction == "max") if neutral is None else neutral,
    )
    op = {"add": "Sum", "mul": "Prod"}.get(reduction, COMBINED_BY[reduction])
    (gathered,) = b.emit(f"Reduce{op}", [spread], {"axes": [1], "keepdims": 0})
    return b.reshape(b.emit(COMBINED_BY[reduction], [old, gathered], {})[0], b.shape(data))


@expansion("OneHot", "with Equal and Where")
def one_hot_by_equal(b: Builder, indices: str, depth: str, values: str) -> str:
    rank, size = b.rank(b.result), int(b.value(depth).item())
    axis, whole = b.get("axis") % rank, b.cast(indices, np.int64)
    if b.opset >= 11:
        whole = b.Where(b.Less(whole, 0), b.Add(whole, size), whole)
    hits = b.Equal(b.unsqueeze(whole, [axis]), np.arange(size).reshape([-1] + [1] * (rank - axis - 1)))
    return b.Where(hits, take(b, values, 0, 1), take(b, values, 0, 0))


def _best_place(b: Builder, x: str, axis: int, *, largest: bool, last: bool, keepdims: int) -> str:
    (best,) = b.emit("ReduceMax" if largest else "ReduceMin", [x], {"axes": [axis], "keepdims": 1})
    places = b.Where(b.Equal(x, best), positions(b, x, axis), np.int64(0) if last else b.extent(x, axis))
    return b.emit("ReduceMax" if last else "ReduceMin", [places], {"axes": [axis], "keepdims": keepdims})[0]


@expansion("ArgMax ArgMin", "with Equal and a reduction")
def argument_by_equal(b: Builder, x: str) -> str:
    last = bool(b.get("select_last_index"))
    return _best_place(b, x, b.axis(x), largest=b.op == "ArgMax", last=last, keepdims=b.get("keepdims"))


@expansion("Hardmax", "with Equal and a reduction")
def hardmax_by_equal(b: Builder, x: str) -> str:
    require(b.opset >= 13 or b.axis(x) == b.rank(x) - 1)
    first = _best_place(b, x, b.axis(x), largest=True, last=False, keepdims=1)
    return b.cast(b.Equal(first, positions(b, x, b.axis(x))), b.dtype(x))


@expansion("TopK", "along the last axis, for the largest values")
def top_along_last(b: Builder, x: str, *k: str) -> list[str]:
    order, smallest = _to_last(b, x, b.axis(x)), not b.get("largest", 1)
    require(b.is_float(x) or not smallest)
    moved = b.transpose(b.Neg(x) if smallest else x, order)
    values, places = b.again(moved, *k, axis=-1, largest=1 if smallest else None)
    return [b.transpose(b.Neg(values) if smallest else values, order), b.transpose(places, order)]


@expansion("TopK", "by counting the values that come before each one", Level.TABULATE)
def top_by_ranks(b: Builder, x: str, k: str = "") -> list[str]:
    """The counts are float32, which every device computes in, and which is exact at these sizes."""
    axis, rank = b.axis(x), b.rank(x)
    size, count, order = b.size(x, axis), int(b.value(k).item() if k else b.get("k")), _to_last(b, x, axis)
    require(math.prod(b.facts.shape(x)) * size <= MOST_TABLE_ITEMS)
    moved, steps = b.transpose(x, order), np.arange(size, dtype=np.float32)
    own, others = b.unsqueeze(moved, [rank]), b.unsqueeze(moved, [rank - 1])
    better = (b.Greater if b.get("largest", 1) else b.Less)(others, own)
    ahead = b.Or(better, b.And(b.Equal(others, own), steps < steps[:, None]))
    ranks = b.ReduceSum(b.cast(ahead, np.float32), axes=[rank], keepdims=1)
    chosen = b.cast(b.Equal(ranks, steps[:count]), np.float32)
    places = b.ReduceSum(b.Mul(chosen, steps[:, None]), axes=[rank - 1], keepdims=0)
    places = b.cast(b.cast(places, np.int32), np.int64)
    return [b.transpose(name, order) for name in (b.GatherElements(moved, places, axis=rank - 1), places)]


@expansion("CumSum CumProd", "along every axis, and picks the one that is asked for", Level.TABULATE)
def running_along_any_axis(b: Builder, x: str, axis: str) -> str:
    require(b.facts.value_needs[axis] != frozenset())
    rank, asked = b.rank(x), b.reshape(b.cast(axis, np.int64), [])
    result = b.again(x, np.int64(0))[0]
    for other in range(1, rank):
        is_asked = b.Or(b.Equal(asked, other), b.Equal(asked, other - rank))
        result = b.Where(is_asked, b.again(x, np.int64(other))[0], result)
    return result


@expansion("NonMaxSuppression", "on the boxes' corners", Level.OPERANDS)
def boxes_by_corners(b: Builder, boxes: str, *rest: str) -> list[str]:
    require(b.get("center_point_box"))
    centres, halves = take(b, boxes, 2, [1, 0]), b.Mul(take(b, boxes, 2, [3, 2]), 0.5)
    return b.again(
        b.Concat(b.Sub(centres, halves), b.Add(centres, halves), axis=2), *rest, center_point_box=None
    )


@expansion("CumSum CumProd", "by combining shifted copies")
def running_by_shifts(b: Builder, x: str, axis_input: str) -> str:
    axis = b.value(axis_input).item() % b.rank(x)
    size, step = b.size(x, axis), -1 if b.get("reverse") else 1
    combine, neutral = (b.Add, 0) if b.op == "CumSum" else (b.Mul, 1)

    def shifted(name: str, distance: int) -> str:
        source = np.arange(size) - step * distance
        inside = ((source >= 0) & (source < size)).reshape([-1] + [1] * (b.rank(x) - axis - 1))
        return b.Where(inside, take(b, name, axis, source.clip(0, size - 1)), neutral)

    total = shifted(x, 1) if b.get("exclusive") else x
    for level in range((size - 1).bit_length()):
        total = combine(total, shifted(total, 1 << level))
    return total
