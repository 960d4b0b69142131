"""Runs a form at the edges of its operands' values and sizes, and compares it with the original element by element.

The original's answer on the reference is taken as right. A difference from it is put aside only for one of the
reasons in `Example.excuses`.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import onnx
from onnx import numpy_helper

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.thresholds import PEAK_OVER_L2
from onnxdbg.graph import ops
from onnxdbg.graph.cut import Subgraph
from onnxdbg.graph.model import Model, reads, subgraphs, walk
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.measure.precision import Precision, is_real_float, outside_range
from onnxdbg.repairing import fresh
from onnxdbg.repairing.facts import shape_slots
from onnxdbg.repairing.runs import Runs, Values

Arrays = dict[str, np.ndarray]

ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BiasGelu BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
    CastLike Ceil Celu Clip Constant Cos Cosh Div Dropout Elu Equal Erf Exp FastGelu Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow
    PRelu QuickGelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan
    Tanh ThresholdedRelu Where Xor""".split()
)
UNROUNDED = ops.MOVES_DATA | ops.EXACT | ops.STEP_FUNCTIONS
MOST_COMBINATIONS = 4096  # of the edge values of an elementwise operator's operands
MOST_MIXED_DRAWS = 12
MOST_VARIED_SIZES = 3
# Of a model for onnx.reference, which has Python loops for most operators that numpy lacks.
MOST_SLOW_ITEMS, MOST_FAST_ITEMS = 1 << 13, 1 << 22
FAST_IN_NUMPY = ELEMENTWISE | ops.NORMALIZATIONS | ops.EXPONENTIALS | ops.SUMMING - {"AveragePool"}
EDGE_VALUES, SIZES = "edge values", "the sizes "


class Edges:
    """Draws the examples for some nodes. `free` are the feeds whose value may change, `axes` the sizes that may."""

    def __init__(
        self,
        runs: Runs,
        original: Subgraph,
        free: Collection[str],
        axes: Collection[tuple[str, int]],
        precision: Precision,
    ) -> None:
        self.runs, self.model, self.feeds, self.axes, self.precision = (
            runs,
            original.model,
            original.feeds,
            axes,
            precision,
        )
        nodes = list(walk(self.model.proto.graph.node))
        self.ops = {node.op_type for node in nodes} - {"Constant"}
        self.is_elementwise = self.ops <= ELEMENTWISE
        self.arrays: Arrays = {name: value.read() for name, value in self.feeds.items() if is_array(value)}
        self.free = [name for name, array in self.arrays.items() if name in free and _is_number(array)]
        # An extreme size or trip count would exhaust the machine, and a zero divisor may end the process.
        self.parameters = _sources(nodes, (name for node in nodes for name in _parameters(node)))
        self._divisors = _sources(nodes, (node.input[1] for node in nodes if node.op_type in ("Div", "Mod")))
        self._data = [name for name in self.free if name not in self.parameters]

    def run(self, model: Model, arrays: Arrays, *, on_target: bool = False) -> Arrays | None:
        """The outputs, or None for a failure. The model is declared with the shapes of the arrays."""
        feeds = {**self.feeds, **self.runs.workspace.store(arrays)}
        model = self.declared(model, arrays, feeds)
        outcome = (self.runs.on_target if on_target else self.runs.on_reference)(model, feeds)
        found = None if outcome.failure else arrays_of(outcome.values)
        outcome.discard()
        return found

    def declared(self, model: Model, arrays: Arrays, feeds: Values) -> Model:
        if all(array.shape == self.arrays[name].shape for name, array in arrays.items()):
            return model
        proto = onnx.ModelProto()
        proto.CopyFrom(model.proto)
        for value in proto.graph.input:
            if value.name in arrays:
                value.CopyFrom(value_info(value.name, feeds[value.name]))
        return Model(proto, model.weights)

    def table(self, reach: Callable[[np.dtype], fresh.Reach]) -> Example | None:
        """For elementwise nodes: all combinations of edge values, in one run."""
        constants = (math.prod(tensor.dims) for tensor in self.model.proto.graph.initializer)
        if not self.is_elementwise or self._data != list(self.feeds) or max(constants, default=1) > 1:
            return None
        columns = [self._edge_values(name, reach) for name in self._data]
        if math.prod(map(len, columns)) <= MOST_COMBINATIONS:
            columns = [grid.ravel() for grid in np.meshgrid(*columns)]
        else:
            random = np.random.default_rng(0)
            columns = [random.choice(column, MOST_COMBINATIONS) for column in columns]
        shape = [1] * (max((self.arrays[name].ndim for name in self._data), default=0) - 1) + [-1]
        if len(shape) == 1 and not any(self.arrays[name].ndim for name in self._data):
            return None
        arrays = {name: column.reshape(shape) for name, column in zip(self._data, columns, strict=True)}
        return next(self._examples([(EDGE_VALUES, arrays)]), None)

    def values(self, reach: Callable[[np.dtype], fresh.Reach]) -> Iterator[Example]:
        """In the shapes of the sample."""
        return self._examples(self._mixed(reach) if self.is_elementwise else self._rows(reach))

    def sizes(self, *, few: bool = False) -> Iterator[Example]:
        """Axes of equal size change together, since they may have to stay equal."""
        sizes = list(dict.fromkeys(self.arrays[name].shape[axis] for name, axis in self.axes))
        changes = [{size: size + 1 for size in sizes}]
        if not few:
            changes += [dict.fromkeys(sizes, 1), {size: size + 2 for size in sizes}]
            least = int(bool(self.ops & {"RNN", "GRU", "LSTM"}))  # onnxruntime aborts on an empty batch
            changes += [{size: new} for size in sizes[-MOST_VARIED_SIZES:] for new in (least, 1, size + 1)]
        random, drawn = np.random.default_rng(0), {}
        for change in changes:
            arrays = {}
            for name, array in self.arrays.items():
                shape = [change.get(n, n) if (name, a) in self.axes else n for a, n in enumerate(array.shape)]
                if tuple(shape) != array.shape:
                    arrays[name] = self._held(name, fresh.resized(array, shape, random))
            drawn[SIZES + ", ".join(str(list(one.shape)) for one in arrays.values())] = arrays
        return self._examples(drawn.items())

    def _examples(self, drawn: Iterable[tuple[str, Arrays]]) -> Iterator[Example]:
        for label, arrays in drawn:
            expected = self.run(self.model, arrays) if arrays else None
            if expected is not None:  # else these inputs are not valid
                yield Example(self, label, arrays, expected)

    def _held(self, name: str, values: np.ndarray | Sequence[float]) -> np.ndarray:
        """In the feed's dtype, and already rounded as the runtime would."""
        dtype = self.arrays[name].dtype
        with np.errstate(all="ignore"):
            array = np.array(values, dtype)
            return self.precision.round(array) if is_real_float(dtype) and self.precision.reduced else array

    def _edge_values(self, name: str, reach: Callable[[np.dtype], fresh.Reach]) -> np.ndarray:
        values = self._held(name, reach(self.arrays[name].dtype).edges)
        is_divisor = name in self._divisors and values.dtype.kind in "iu"
        return values[~np.isin(values, (0, -1))] if is_divisor else values

    def _mixed(self, reach: Callable[[np.dtype], fresh.Reach]) -> Iterator[tuple[str, Arrays]]:
        random, edges = (
            np.random.default_rng(0),
            {name: self._edge_values(name, reach) for name in self._data},
        )
        size = max((self.arrays[name].size for name in edges), default=0)
        count = min(-(-2 * max(map(len, edges.values())) // size), MOST_MIXED_DRAWS) if size else 0
        count = max(count, 4) if len(edges) > 1 else count
        drawn = {
            name: random.permutation(np.resize(random.permutation(values), count * self.arrays[name].size))
            for name, values in edges.items()
        }
        for number in range(count):
            yield EDGE_VALUES, {n: v[number::count].reshape(self.arrays[n].shape) for n, v in drawn.items()}

    def _rows(self, reach: Callable[[np.dtype], fresh.Reach]) -> Iterator[tuple[str, Arrays]]:
        """The first operand takes each edge in turn, and so do the others where data is only moved."""
        random, arrays = np.random.default_rng(0), self.arrays
        data = [name for name in self._data if arrays[name].size]
        floats = [name for name in data if is_real_float(arrays[name].dtype)]
        drawn = {
            name: fresh.float_edges(arrays[name].shape, reach(arrays[name].dtype), random) for name in floats
        }
        first = floats if self.ops <= UNROUNDED | ELEMENTWISE | {"If"} else floats[:1]
        for label in drawn[first[0]] if first else ():
            yield (
                label,
                {name: self._held(name, drawn[name][label]) for name in first if label in drawn[name]},
            )
        if floats[1:] and first != floats:
            # Such as coordinates, which must still fit an integer.
            far = drawn[floats[1]]["huge values"].clip(-1e9, 1e9) * random.random(arrays[floats[1]].shape)
            yield "huge values", {floats[1]: self._held(floats[1], far)}
        counted = [name for name in data if arrays[name].dtype.kind in "iu"]
        extreme = [name for name in counted if name == data[0] or arrays[name].itemsize == 1]
        for label, part in (("extreme integers", slice(None)), ("large integers", slice(-2, None))):
            edges = {name: self._edge_values(name, reach)[part] for name in extreme}
            yield label, {name: random.choice(values, arrays[name].shape) for name, values in edges.items()}
        if self.ops.isdisjoint(ops.SCATTERS):  # the order of writes to one place is left open
            others = [name for name in self.free if name not in floats and arrays[name].dtype.kind in "iub"]
            yield "integers of 1", {name: np.ones_like(arrays[name]) for name in others}
            yield "integers of 0", {n: np.zeros_like(arrays[n]) for n in others if n not in self._divisors}


class Example:
    """Some inputs, and what the original nodes make of them. Further runs are made only to explain a difference."""

    def __init__(self, edges: Edges, label: str, arrays: Arrays, expected: Arrays) -> None:
        self.edges, self.label, self.arrays, self.expected = edges, label, arrays, expected
        self.precision = edges.precision
        inputs = edges.arrays | arrays
        self._floats = {name: inputs[name] for name in edges.free if is_real_float(inputs[name].dtype)}

    @property
    def is_resized(self) -> bool:
        return self.label.startswith(SIZES)

    @property
    def is_empty(self) -> bool:
        return any(not array.size for array in self.arrays.values())

    def wrong(
        self, name: str, actual: np.ndarray, least: float | np.ndarray = 0, *, on_target: bool = False
    ) -> np.ndarray:
        """Where an output of the right shape is wrong. A difference of `least` is too small to count."""
        expected = self.expected[name]
        if not _is_number(expected):
            return np.asarray(actual.astype(str) != expected.astype(str))
        with np.errstate(all="ignore"):
            wrong = ~self.close(actual, expected, least + self.cancellation(expected))
            for excuse in self.excuses(name, actual, on_target=on_target) if wrong.any() else ():
                if not (wrong := wrong & ~excuse).any():
                    break
            if self.edges.is_elementwise and not on_target and is_real_float(expected.dtype):
                wrong |= self._makes_negative_zero(actual, expected)
        return wrong

    def close(self, actual: np.ndarray, wanted: np.ndarray, slack: float | np.ndarray = 0) -> np.ndarray:
        """Relative to each element itself, so that a huge one cannot hide a wrong small one."""
        same = np.asarray(actual == wanted)
        if not is_real_float(wanted.dtype) or same.all():
            return same
        ours, theirs = actual.astype(np.float64), wanted.astype(np.float64)
        slack = slack + PEAK_OVER_L2 * self.precision.l2 * np.abs(theirs) + self.precision.tiny
        near = (np.abs(ours - theirs) <= slack) & np.isfinite(ours) & np.isfinite(theirs)
        return np.asarray(same | near | (np.isnan(ours) & np.isnan(theirs)))

    def excuses(self, name: str, actual: np.ndarray, *, on_target: bool) -> Iterator[np.ndarray]:
        """Masks of the elements that may differ, the cheapest first."""
        expected, used = self.expected[name], self.edges.ops
        ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
        if used & ops.REQUANTIZING and expected.dtype.kind in "iu":
            yield np.abs(ours - theirs) <= 1  # scales may be multiplied in any order
        if self.is_empty and not all(op.startswith("Reduce") for op in used):
            yield np.ones((), bool)  # the reference may not even write a sum of no products
        if "MaxPool" in used:  # a window of -inf may give the lowest number that a kernel starts from
            yield np.isneginf(ours) & (theirs <= fresh.Reach.of(expected.dtype).lowest)
        if self._adds_products:  # whether inf - inf arises depends on the order of a sum
            yield ~np.isfinite(ours) & ~np.isfinite(theirs)
        if any(not np.isfinite(array).all() for array in self._floats.values()):
            yield from self._not_finite(name, actual, on_target=on_target)
        if not used <= UNROUNDED:
            yield self._ill_conditioned(name, ours, on_target=on_target)
        yield from self._by_second_opinion(name, actual)

    @property
    def _adds_products(self) -> bool:
        used = self.edges.ops
        return any(op not in UNROUNDED | ELEMENTWISE and not op.startswith("Reduce") for op in used)

    def cancellation(self, expected: np.ndarray) -> float:
        """A sum is accurate next to its terms. For those stands the largest result, or among outliers a typical one."""
        if self.edges.ops <= UNROUNDED | ELEMENTWISE or not is_real_float(expected.dtype):
            return 0
        sizes = np.abs(expected.astype(np.float64))
        sizes = sizes[np.isfinite(sizes)]
        if not sizes.size:
            return 0
        return (
            2 * self.precision.l2 * float(np.median(sizes) if self.label == fresh.OUTLIERS else sizes.max())
        )

    def _not_finite(self, name: str, actual: np.ndarray, *, on_target: bool) -> Iterator[np.ndarray]:
        expected, edges = self.expected[name], self.edges
        if edges.ops & ops.SILENT_ON_NAN and (on_target or not edges.is_elementwise):
            # The specification lets a NaN count as the lowest value or the highest, or spread.
            low = self._changed(name, lambda one: np.where(np.isnan(one), -np.inf, one))
            high = self._changed(name, lambda one: np.where(np.isnan(one), np.inf, one))
            yield self.close(actual, low) | self.close(actual, high)
            if is_real_float(expected.dtype):  # an index must still be one of those
                yield (low != high) | (low != expected)
        if self._adds_products:
            # A runtime may skip a term whose weight is 0, or multiply it and get NaN.
            low = self._changed(name, lambda one: np.where(np.isfinite(one), one, -9))
            high = self._changed(name, lambda one: np.where(np.isfinite(one), one, 9))
            slack = self.cancellation(low)
            yield self.close(low, high, slack) & self.close(actual, low, slack)
            if edges.ops & ops.MULTI_STEP:
                yield np.asarray(actual != actual)

    def _ill_conditioned(self, name: str, ours: np.ndarray, *, on_target: bool) -> np.ndarray:
        """Where a few roundings of the inputs move the original's own answer as far."""
        theirs, step = self.expected[name].astype(np.float64), 4 * self.precision.rounding
        moved, overflows = np.zeros(theirs.shape), np.zeros(theirs.shape, bool)
        for pattern, signed in itertools.product((1, 2), (step, -step)):
            other = self._changed(name, partial(_nudged, pattern, signed)).astype(np.float64)
            moved = np.fmax(moved, np.where(np.isfinite(other), np.abs(other - theirs), 0))
            overflows |= np.isinf(other) & (other == ours)
        if on_target:  # where not one digit is left in its precision, any number will do
            moved = np.where(np.isfinite(ours) & (moved > np.abs(theirs) / 2) & (moved > 0.5), np.inf, moved)
        elif self.edges.is_elementwise and len(self._floats) == 1:
            moved = np.minimum(
                moved, 4 * step
            )  # nothing need round a lone operand, so sin(1e20) has one answer
        return np.asarray(overflows | (np.isfinite(theirs) & (np.abs(ours - theirs) <= moved)))

    def _by_second_opinion(self, name: str, actual: np.ndarray) -> Iterator[np.ndarray]:
        """Where the result has no defined value, or the reference is itself off by as much."""
        expected, known = self.expected[name], False
        ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
        for exact in (one[name] for one in self._second_opinions() if name in one):
            if exact.shape != expected.shape:
                continue
            known = True
            if expected.dtype.kind in "iu" and exact.dtype.kind == "f":
                yield outside_range(exact, expected.dtype) | (ours == np.trunc(exact))
            elif not is_real_float(expected.dtype):
                yield np.asarray(actual == exact)
            else:
                rounded, slack = exact.astype(expected.dtype), self.cancellation(exact)
                overflowed = ~self.close(expected, rounded, slack) & ~np.isfinite(theirs)
                as_far = np.abs(ours - exact) <= 4 * np.abs(theirs - exact)
                yield np.isfinite(exact) & (self.close(actual, rounded, slack) | as_far | overflowed)
        if not known and is_real_float(expected.dtype):
            # With nothing to tell whether the reference overflowed or cancelled, a number is given the benefit.
            if self.edges.is_elementwise:
                yield self.close(actual, expected, 16 * self.precision.rounding)
            elif self.label in fresh.STRAINING:
                yield np.isfinite(ours)

    def _makes_negative_zero(self, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """1/x would tell. Runtimes disagree on what becomes of a -0 that is given, so that is left open."""
        made = (actual == 0) & (expected == 0) & np.signbit(actual) & ~np.signbit(expected)
        for array in self._floats.values() if made.any() else ():
            given = (array == 0) & np.signbit(array)
            made = made & ~(given if given.shape == made.shape else given.any())
        return np.asarray(made)

    def _changed(self, name: str, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The original's output with every float input changed."""
        arrays = {
            key: np.asarray(change(array.astype(np.float64))).astype(array.dtype)
            for key, array in self._floats.items()
            if key not in self.edges.parameters
        }
        found = (self.edges.run(self.edges.model, self.arrays | arrays) if arrays else None) or {}
        return (
            found[name]
            if name in found and found[name].shape == self.expected[name].shape
            else self.expected[name]
        )

    def _second_opinions(self) -> Iterator[Arrays]:
        """The outputs in float64, where integers too can be seen to overflow: by the reference, then by onnx."""
        edges, runs, arrays = self.edges, self.edges.runs, self.edges.arrays | self.arrays
        size = sum(one.size for one in (*arrays.values(), *self.expected.values()))
        if len(arrays) < len(edges.feeds) or size > MOST_FAST_ITEMS:
            return
        counted = set[np.dtype]()
        if edges.ops & (ops.MAY_OVERFLOW | ops.SUMMING | ops.CASTS):
            counted = {one.dtype for one in self.expected.values() if one.dtype.kind in "iu"}
        proto = edges.model.with_weights()
        arrays |= {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
        widened = {
            key: array.astype(np.float64)
            for key, array in arrays.items()
            if key not in edges.parameters and (is_real_float(array.dtype) or array.dtype in counted)
        }
        feeds = runs.workspace.store(arrays | widened)
        _in_float64(proto.graph, feeds, counted)
        is_new = any(arrays[key].dtype != np.float64 for key in widened)
        values = runs.on_reference(Model(proto), feeds).values if is_new else {}
        yield arrays_of(values)
        # The reference's kernels for elementwise functions are no better in float64.
        if (not values or edges.is_elementwise) and (size <= MOST_SLOW_ITEMS or edges.ops <= FAST_IN_NUMPY):
            with contextlib.suppress(OnnxdbgError):
                yield arrays_of(runs.session.evaluator.run(Model(proto), feeds).values)


def _in_float64(graph: onnx.GraphProto, feeds: Values, integers: Collection[np.dtype]) -> None:
    """In place: the graph takes these feeds, and neither rounds its floats nor casts a result to these integers."""
    outputs = [value.name for value in graph.output]
    for node in graph.node:
        for to in (one for one in node.attribute if one.name == "to" and node.op_type == "Cast"):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(to.i)
            if is_real_float(dtype) or (node.output[0] in outputs and dtype in integers):
                to.i = onnx.TensorProto.DOUBLE
        if node.op_type == "GroupNormalization":  # which otherwise goes back to float32 inside
            others = [one for one in node.attribute if one.name != "stash_type"]
            del node.attribute[:]
            node.attribute.extend(
                [*others, onnx.helper.make_attribute("stash_type", onnx.TensorProto.DOUBLE)]
            )
    del graph.initializer[:], graph.input[:], graph.output[:]
    graph.input.extend(value_info(name, value) for name, value in feeds.items())
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)


def arrays_of(values: Values) -> Arrays:
    """The items of a sequence count as outputs of their own."""
    named = [
        pair
        for name, value in values.items()
        for pair in [(name, value), *((f"{name}[{at}]", item) for at, item in enumerate(value.items or ()))]
    ]
    return {name: np.array(value.read()) for name, value in named if is_array(value)}


def _is_number(array: np.ndarray) -> bool:
    return array.dtype.kind in "iub" or is_real_float(array.dtype)


def _nudged(pattern: int, step: float, array: np.ndarray) -> np.ndarray:
    """Up or down as if at random, but alike for equal values, so that ties and constant rows stay what they are."""
    mixed = np.ascontiguousarray(array).view(np.uint64).reshape(array.shape)
    for _ in range(pattern + 1):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(array * np.where(mixed >> np.uint64(63), 1 + step, 1 - step))


def _parameters(node: onnx.NodeProto) -> list[str]:
    """The tensors that decide the size of a node's result, its axis, or how long it runs."""
    if node.op_type == "Loop":
        return [node.input[0], subgraphs(node)["body"].output[0].name]
    slots = (1,) if node.op_type.startswith("Cum") else shape_slots(node)
    return [name for slot, name in enumerate(node.input) if slot in slots]


def _sources(nodes: Sequence[onnx.NodeProto], names: Iterable[str]) -> set[str]:
    """These tensors, and all from whose values they are computed."""
    found, count = set(names) - {""}, 0
    while count < len(found):
        count = len(found)
        for node in nodes:
            bodies = subgraphs(node).values()
            carried = [value.name for body in bodies for value in body.input[2 * (node.op_type == "Loop") :]]
            if node.op_type not in ("Shape", "Size") and not found.isdisjoint([*node.output, *carried]):
                found.update(reads(node), (value.name for body in bodies for value in body.output))
    return found
