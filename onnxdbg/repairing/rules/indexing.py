"""Gathering, scattering and ranking, in terms of a flat Gather or of comparisons."""

from __future__ import annotations

import math

import numpy as np

from onnxdbg.repairing.builder import MOST_TABLE_ITEMS, Builder, Size, require
from onnxdbg.repairing.rules.elementwise import is_nan
from onnxdbg.repairing.rules.layout import positions, take
from onnxdbg.repairing.rules.operands import from_the_start

MOST_SLICES = 64
COMBINED_BY = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def _strides(shape: list[Size]) -> list[Size]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _element_places(b: Builder, data: str, indices: str) -> str:
    """Where in the flat data each index of a GatherElements or ScatterElements points."""
    axis, strides = b.axis(data), _strides(b.dims(data))
    places = b.Mul(b.cast(from_the_start(b, data, indices), np.int64), strides[axis])
    for other, stride in enumerate(strides):
        if other != axis:
            places = b.Add(places, b.Mul(positions(b, indices, other), stride))
    return places


def _row_places(b: Builder, data: str, indices: str) -> tuple[str, list[Size]]:
    """For GatherND or ScatterND: the row of each index, and the shape of the data as rows."""
    shape, batches = b.dims(data), b.get("batch_dims", 0)
    depth = batches + b.size(indices, -1)
    strides = _strides(shape[:depth])
    weighted = b.Mul(from_the_start(b, data, indices), b.vector(strides[batches:]))
    rows = b.ReduceSum(weighted, axes=[b.rank(indices) - 1], keepdims=0)
    for axis in range(batches):
        starts = b.Mul(b.steps(shape[axis]), strides[axis])
        rows = b.Add(rows, b.unsqueeze(starts, range(1, b.rank(indices) - 1 - axis)))
    return rows, [math.prod(shape[:depth]), *shape[depth:]]


def _to_last(b: Builder, x: str, axis: int) -> list[int]:
    """The order that swaps this axis with the last, and so also swaps them back."""
    order = list(range(b.rank(x)))
    order[axis], order[-1] = order[-1], order[axis]
    return order


def elements_by_gather(b: Builder, data: str, indices: str) -> str:
    return b.Gather(b.reshape(data, [-1]), _element_places(b, data, indices))


def rows_by_gather(b: Builder, data: str, indices: str) -> str:
    rows, shape = _row_places(b, data, indices)
    return b.Gather(b.reshape(data, shape), rows)


def gather_by_rows(b: Builder, data: str, indices: str) -> str:
    axis, rank, extra = b.axis(data), b.rank(data), b.rank(indices)
    front = b.transpose(data, [axis, *range(axis), *range(axis + 1, rank)])
    picked = b.GatherND(front, b.unsqueeze(b.cast(from_the_start(b, data, indices), np.int64), [extra]))
    return b.transpose(
        picked, [*range(extra, extra + axis), *range(extra), *range(extra + axis, extra + rank - 1)]
    )


def gather_by_slices(b: Builder, data: str, indices: str) -> str:
    places, axis = b.value(indices), b.axis(data)
    require(places.ndim <= 1 and 0 < places.size <= MOST_SLICES)
    starts = [int(place) if place >= 0 else b.dim(data, axis) + int(place) for place in places.flat]
    picked = b.concat([b.slice(data, axis, start, start + 1) for start in starts], axis)
    return picked if places.ndim else b.Squeeze(picked, axes=[axis])


def elements_by_rows(b: Builder, data: str, indices: str, updates: str) -> str:
    places = b.reshape(_element_places(b, data, indices), [-1, 1])
    reduction = None if b.get("reduction", "none") == "none" else b.get("reduction")
    flat = b.ScatterND(b.reshape(data, [-1]), places, b.reshape(updates, [-1]), reduction=reduction)
    return b.reshape(flat, b.dims(data))


def scatter_by_comparing(b: Builder, data: str, indices: str, updates: str) -> str:
    b.fix_sizes = True  # the table grows with both sizes
    b.shape(data)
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


def one_hot_by_equal(b: Builder, indices: str, depth: str, values: str) -> str:
    rank, size = b.rank(b.result), int(b.value(depth).item())
    axis, whole = b.get("axis") % rank, b.cast(indices, np.int64)
    if b.opset >= 11:
        whole = b.Where(b.Less(whole, 0), b.Add(whole, size), whole)
    hits = b.Equal(b.unsqueeze(whole, [axis]), np.arange(size).reshape([-1] + [1] * (rank - axis - 1)))
    return b.Where(hits, take(b, values, 0, 1), take(b, values, 0, 0))


def _best_place(b: Builder, x: str, axis: int, *, largest: bool, last: bool) -> str:
    """With the axis kept. A NaN is passed over unless it comes first, as in a loop that compares with the best."""
    numbers = b.Where(b.Equal(x, x), x, b.extreme(x, lowest=largest)) if b.is_float(x) else x
    (best,) = b.emit("ReduceMax" if largest else "ReduceMin", [numbers], {"axes": [axis], "keepdims": 1})
    places = b.Where(b.Equal(x, best), positions(b, x, axis), 0 if last else b.dim(x, axis))
    (place,) = b.emit("ReduceMax" if last else "ReduceMin", [places], {"axes": [axis], "keepdims": 1})
    if not b.is_float(x):
        return place
    # A kernel that starts from the lowest finite number finds nothing in a row of -inf.
    return b.Where(b.Or(is_nan(b, take(b, x, axis, [0])), b.Equal(place, b.dim(x, axis))), 0, place)


def argument_by_equal(b: Builder, x: str) -> str:
    last = bool(b.get("select_last_index"))
    place = _best_place(b, x, b.axis(x), largest=b.op == "ArgMax", last=last)
    return place if b.get("keepdims") else b.Squeeze(place, axes=[b.axis(x)])


def hardmax_by_equal(b: Builder, x: str) -> str:
    require(b.opset >= 13 or b.axis(x) == b.rank(x) - 1)
    first = _best_place(b, x, b.axis(x), largest=True, last=False)
    return b.cast(b.Equal(first, positions(b, x, b.axis(x))), b.dtype(x))


def top_along_last(b: Builder, x: str, *k: str) -> list[str]:
    order, smallest = _to_last(b, x, b.axis(x)), not b.get("largest", 1)
    require(b.is_float(x) or not smallest)
    moved = b.transpose(x, order)
    # A NaN counts as the largest value, so it must stay last among the smallest.
    keys = b.Where(b.Equal(moved, moved), b.Neg(moved), -np.inf) if smallest else moved
    values, places = b.again(keys, *k, axis=-1, largest=1 if smallest else None)
    values = b.GatherElements(moved, places, axis=b.rank(x) - 1) if smallest else values
    return [b.transpose(values, order), b.transpose(places, order)]


def _above(b: Builder, x: str, y: str) -> str:
    """x > y, where a NaN is above every number."""
    above = b.Greater(x, y)
    return b.Or(above, b.And(is_nan(b, x), b.Equal(y, y))) if b.is_float(x) else above


def top_by_ranks(b: Builder, x: str, k: str = "") -> list[str]:
    """The counts are float32, which every device computes in, and which is exact at these sizes."""
    axis, rank = b.axis(x), b.rank(x)
    size, count, order = b.size(x, axis), int(b.value(k).item() if k else b.get("k")), _to_last(b, x, axis)
    require(math.prod(b.facts.shape(x)) * size <= MOST_TABLE_ITEMS)
    moved, steps = b.transpose(x, order), np.arange(size, dtype=np.float32)
    own, others = b.unsqueeze(moved, [rank]), b.unsqueeze(moved, [rank - 1])
    high, low = (others, own) if b.get("largest", 1) else (own, others)
    better, worse = _above(b, high, low), _above(b, low, high)
    ahead = b.Or(better, b.And(b.Not(worse), steps < steps[:, None]))
    ranks = b.ReduceSum(b.cast(ahead, np.float32), axes=[rank], keepdims=1)
    chosen = b.cast(b.Equal(ranks, steps[:count]), np.float32)
    places = b.ReduceSum(b.Mul(chosen, steps[:, None]), axes=[rank - 1], keepdims=0)
    places = b.cast(b.cast(places, np.int32), np.int64)
    return [b.transpose(name, order) for name in (b.GatherElements(moved, places, axis=rank - 1), places)]


def running_along_any_axis(b: Builder, x: str, axis: str) -> str:
    require(b.facts.value_needs[axis] != frozenset())
    rank, asked = b.rank(x), b.reshape(b.cast(axis, np.int64), [])
    result = b.again(x, np.int64(0))[0]
    for other in range(1, rank):
        is_asked = b.Or(b.Equal(asked, other), b.Equal(asked, other - rank))
        result = b.Where(is_asked, b.again(x, np.int64(other))[0], result)
    return result


def boxes_by_corners(b: Builder, boxes: str, *rest: str) -> list[str]:
    require(b.get("center_point_box"))
    # A box of negative size overlaps nothing, whereas its corners would be sorted.
    centres, halves = take(b, boxes, 2, [1, 0]), b.Mul(b.Relu(take(b, boxes, 2, [3, 2])), 0.5)
    return b.again(
        b.Concat(b.Sub(centres, halves), b.Add(centres, halves), axis=2), *rest, center_point_box=None
    )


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
