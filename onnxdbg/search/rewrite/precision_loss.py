"""What precision a region gives up, by its own types and scales, and whether that explains its error.

Whatever rounding can be seen is taken out exactly: the original is run again on the rounded inputs and with
the rounded weights, and may then be half a step of the output's scale away. Only rounding that is hidden
inside the region, or in a weight that was folded into another, is left to an estimate.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxdbg.base.records import Difference, Limit
from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.base.thresholds import (
    CODE_NOISE_PEAK_MARGIN,
    GROUP_DRAWS,
    MOST_TUNED_STEPS,
    TUNED_ERROR_FACTOR,
)
from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.edit import Editor
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.model import subgraphs, walk
from onnxdbg.graph.types import is_array
from onnxdbg.measure.distance import measure
from onnxdbg.measure.precision import Precision, coarsest, is_float
from onnxdbg.search.regions.cut import Region, Values
from onnxdbg.search.rewrite.calibration import CalibrationStats, calibration_stats
from onnxdbg.search.rewrite.pairs import GraphAlignment
from onnxdbg.search.rewrite.quant_params import (
    INTERNAL_QUANTIZERS,
    QUANTIZED_OPS,
    RESULT_SCALE,
    QuantParams,
    dequantized_params,
    result_params,
    source_of,
)
from onnxdbg.search.rewrite.runner import RewriteRunner
from onnxdbg.search.rewrite.weights import (
    Weight,
    WeightPair,
    constant_dtype,
    pair_weights,
    unread_codes,
    weights_of,
)

NARROW: dict[int, str] = {onnx.TensorProto.FLOAT16: "float16", onnx.TensorProto.BFLOAT16: "bfloat16"}
QUANTIZERS = frozenset({"DynamicQuantizeLinear", *RESULT_SCALE, *INTERNAL_QUANTIZERS})
NEAR_INT32_LIMIT = 0.99 * 2**31

DYNAMIC_CODES = QuantParams(np.ones(()), np.zeros((), np.uint8))


class PrecisionLoss:
    """Where and how one region of the rewrite rounds, by its types and quantizers."""

    def __init__(
        self, runner: RewriteRunner, alignment: GraphAlignment, region: Region, results: Mapping[str, Stored]
    ) -> None:
        """`results` are the region's outputs, as the rewrite has them."""
        self.alignment = alignment
        self.region = region
        self.theirs = theirs = alignment.theirs
        expected, pairs = runner.trace.expected, alignment.pairs
        self.fed = runner.all_fed(region.other_inputs, pairs)
        before = {expected[name].dtype for name in (*region.inputs, *region.outputs)}
        before.update(_float_types(alignment.ours, region.nodes))
        after = {value.dtype for value in (*self.fed.values(), *results.values())}
        after.update(_float_types(theirs, region.others))
        runners = [runner.worker.info.precision, runner.session.reference.info.precision]
        self.before: Precision = coarsest([*before, *runners])
        self.precision: Precision = coarsest([*before, *after, *runners])
        coded = any(pairs[name].quant for name in (*region.other_inputs, *region.outputs))
        self.quantized = coded or _quantized_ops(theirs, region.others) != _quantized_ops(
            alignment.ours, region.nodes
        )

    @property
    def lossy(self) -> bool:
        return self.quantized or self.precision != self.before

    @property
    def name(self) -> str:
        return "quantization" if self.quantized else f"rounding in {self.precision.name}"

    @property
    def computes_in_float32(self) -> bool:
        """Whether each node but the Casts reads only what was cast to float32, or made from that."""
        theirs = self.theirs
        wide = {name for name, value in self.fed.items() if value.dtype != "float16"}
        for at in self.region.others:
            if theirs.ops[at] == "Cast":
                wide.update(() if theirs.attribute(at, "to") in NARROW else theirs.writes[at])
            elif all(
                n in wide or constant_dtype(theirs, n) not in ("", *NARROW.values()) for n in theirs.reads[at]
            ):
                wide.update(theirs.writes[at])
            else:
                return False
        return True

    def result_params(self, name: str) -> QuantParams | None:
        """The values that this output can take, where the region ends by quantizing it."""
        counterpart, at = self.alignment.pairs[name], self._last_node(name)
        if counterpart.quant or at is None or self.theirs.ops[at] != "DequantizeLinear":
            return counterpart.quant
        return dequantized_params(self.theirs, at)

    def last_quantizer(self, name: str) -> int | None:
        theirs, at = self.theirs, self._last_node(name)
        if at is None:
            return None
        codes = theirs.operand(at, 0) if theirs.ops[at] == "DequantizeLinear" else theirs.writes[at][0]
        source = theirs.producer.get(source_of(theirs, codes))
        return source if source in self.region.others and theirs.ops[source] in RESULT_SCALE else None

    @cached_property
    def entries(self) -> dict[str, int]:
        """For each input that the region reads only through one rounding node, that node."""
        theirs, found = self.theirs, {}
        for name in set(self.region.inputs).intersection(self.region.other_inputs):
            readers = [
                at
                for at in theirs.consumers[self.alignment.pairs[name].name]
                if at in self.region.others and theirs.ops[at] != "Shape"
            ]
            if len(readers) == 1 and self._rounds(readers[0]):
                found[name] = readers[0]
        return found

    @cached_property
    def inner_quantizers(self) -> list[int]:
        """Those that round data neither on its way in nor on its way out."""
        theirs = self.theirs
        ends = {*self.entries.values(), *map(self.last_quantizer, self.region.outputs)}
        return [
            at
            for at in self.region.others
            if theirs.ops[at] in QUANTIZERS
            and at not in ends
            and theirs.node_origin(at) == Origin.DATA
            and (theirs.ops[at] != "MatMulNBits" or theirs.attribute(at, "accuracy_level", 0) > 1)
        ]

    def _rounds(self, at: int) -> bool:
        op = self.theirs.ops[at]
        if op == "Cast":
            return self.theirs.attribute(at, "to") in NARROW
        return op == "DynamicQuantizeLinear" or (
            op == "QuantizeLinear" and bool(result_params(self.theirs, at))
        )

    def _last_node(self, name: str) -> int | None:
        theirs, at = self.theirs, self.theirs.producer.get(self.alignment.pairs[name].name)
        while at in self.region.others and theirs.ops[at] in ("Cast", "Identity"):
            at = theirs.producer.get(theirs.operand(at, 0))
        return at if at in self.region.others else None


def _quantized_ops(graph: Graph, nodes: tuple[int, ...]) -> Counter[str]:
    return Counter(n.op_type for n in walk(graph.nodes[at] for at in nodes) if n.op_type in QUANTIZED_OPS)


def _float_types(graph: Graph, nodes: tuple[int, ...]) -> Iterator[str]:
    yield from (constant_dtype(graph, name) for at in nodes for name in graph.reads[at])
    for node in walk(graph.nodes[at] for at in nodes):
        if node.op_type == "Cast":
            yield from (NARROW.get(a.i, "") for a in node.attribute if a.name == "to")
        for body in subgraphs(node).values():
            yield from (NARROW.get(tensor.data_type, "") for tensor in body.initializer)


class QuantErrorModel:
    """The error that a region's own scales and types explain."""

    def __init__(
        self, runner: RewriteRunner, loss: PrecisionLoss, actual: Values, given: Values, baseline: Values
    ) -> None:
        """`baseline` is the original's answer to `given`: the reference's inputs in the rewrite's types."""
        self.runner = runner
        self.loss = loss
        self.region = loss.region
        self.actual = actual
        self.given = given
        self.baseline = baseline
        self.limit = loss.precision.limit()
        self.altered: list[
            WeightPair
        ] = []  # weights that account for the difference, and are not mere rounding
        self.unknown = False  # whether the reach of its rounding could not be measured

    def explains(self) -> bool:
        """Whether rounding explains the rewrite's values. If not, `baseline` keeps the known rounding."""
        if self._agrees(self.baseline):
            return True
        faithful = [one for one in self._weight_pairs if one.faithful]
        self.baseline = self._replay(faithful)
        if self._agrees(self.baseline):
            return True
        if len(faithful) < len(self._weight_pairs) and self._agrees(
            complete := self._replay(self._weight_pairs)
        ):
            self.altered = [one for one in self._weight_pairs if not one.faithful]
            return self._is_tuned(complete)
        return self.loss.quantized and self._within_reach(faithful)

    def overflowing_biases(self) -> Iterator[str]:
        for weight in self._weights:
            wide = weight.is_bias and weight.values.size
            if weight.quant and wide and np.abs(weight.values / weight.quant.scale).max() > NEAR_INT32_LIMIT:
                yield f'The codes of "{weight.name}" are at the limit of int32. Give the weights a larger scale.'

    def calibration(self) -> list[CalibrationStats]:
        """How well each fixed scale that this region brings suits the reference's values."""
        theirs, array, found = self.runner.theirs, self.runner.trace.array, []
        for name, at in self.loss.entries.items():
            if quant := result_params(theirs, at):
                found.append(calibration_stats(name, array(name), quant))
        for name in self.region.outputs:
            quant = self.loss.result_params(name)
            if quant and (
                self.loss.last_quantizer(name) is not None or self.loss.alignment.pairs[name].quant
            ):
                found.append(calibration_stats(name, array(name), quant))
        for one in self._weight_pairs:
            if one.weight.quant and (one.faithful or one in self.altered):
                found.append(calibration_stats(one.name, one.original, one.weight.quant, weight=True))
        return [one for one in found if one]

    def unexplained(self, name: str, start: Values) -> Any:
        """`start`, moved by just the part of the difference that visible rounding leaves."""
        base, actual, nearest = (
            start[name].read(),
            self.actual[name].read(),
            self._nearest(name, self.baseline),
        )
        if not isinstance(actual, np.ndarray) or not actual.shape == base.shape == nearest.shape:
            return actual
        if not is_float(actual.dtype.name):
            return np.where(actual == nearest, base, actual)
        moved = base + (actual - nearest)
        return np.where(np.isfinite(moved), moved, actual)

    def _nearest(self, name: str, baseline: Values) -> Any:
        """The baseline, moved towards the rewrite's values as far as the rounding of the output allows."""
        base, actual = baseline[name].read(), self.actual[name].read()
        if not isinstance(base, np.ndarray) or np.shape(actual) != base.shape or not self.loss.quantized:
            return base
        last, quant = self.loss.last_quantizer(name), self.loss.result_params(name)
        reach: float | np.ndarray = 1.0
        if quant and is_float(base.dtype.name):
            # Fused kernels use tables and fixed-point arithmetic, which can be a whole step off.
            exact = last is None or self.runner.theirs.ops[last] == "QuantizeLinear"
            with contextlib.suppress(ValueError):
                reach = quant.step(base) * (0.501 if exact else 1.001)
                if last is not None:
                    base = np.clip(base, *quant.bounds(base.shape)).astype(base.dtype)
        elif last is None or is_float(base.dtype.name):
            return base
        wide = base.astype(np.float64)
        return np.asarray(np.clip(actual, wide - reach, wide + reach)).astype(base.dtype)

    def _agrees(self, baseline: Values, noise: Mapping[str, Difference] | None = None) -> bool:
        for name, value in self.actual.items():
            difference = measure(self._nearest(name, baseline), value.read())
            extra = (noise or {}).get(name, Difference())
            limit = Limit(self.limit.l2 + extra.l2, self.limit.peak + CODE_NOISE_PEAK_MARGIN * extra.peak)
            if difference is None or difference.nonfinite or (difference.unequal and not extra.unequal):
                return False
            if difference.l2 > limit.l2 or difference.peak > limit.peak:
                return False
        return True

    @cached_property
    def _weight_pairs(self) -> list[WeightPair]:
        trace, ours = self.runner.trace, self.runner.ours
        read = (name for at in ours.main_nodes(self.region.nodes) for name in ours.reads[at])
        names = [n for n in dict.fromkeys(read) if ours.origin[n] == Origin.CONSTANT and n not in self.given]
        arrays = {name: trace.array(name) for name in names} if self._weights else {}
        floats = {n: a for n, a in arrays.items() if isinstance(a, np.ndarray) and is_float(a.dtype.name)}
        return pair_weights(self._weights, floats)

    @cached_property
    def _weights(self) -> list[Weight]:
        return weights_of(self.runner.theirs, self.region.others)

    @cached_property
    def _rounded_inputs(self) -> dict[str, Stored]:
        """The inputs as the region's first nodes round them. They are run, so that ties go the same way."""
        runner, entries, theirs = self.runner, self.loss.entries, self.runner.theirs
        nodes = theirs.producers_of(theirs.all_writes(entries.values()), self.loss.fed)
        made = (
            runner.on_rewrite(nodes, theirs.all_writes(entries.values()), self.loss.fed).values
            if nodes
            else {}
        )
        rounded = dict(self.given)
        for name, at in entries.items() if made else ():
            codes, *others = (made[result].read() for result in theirs.writes[at])
            quant = QuantParams(*others) if len(others) == 2 else result_params(theirs, at)
            expected = runner.trace.expected[name]
            with contextlib.suppress(ValueError):
                values = (quant.decode(codes) if quant else codes).astype(numpy_dtype(expected.dtype))
                if is_float(expected.dtype):
                    rounded[name] = runner.store(values)
        return rounded

    def _replay(self, weights: Sequence[WeightPair], *, ideal: bool = False) -> Values:
        runner, region = self.runner, self.region
        changed = runner.session.workspace.store({one.name: one.as_original(ideal=ideal) for one in weights})
        outcome = runner.on_original(region.nodes, region.outputs, {**self._rounded_inputs, **changed})
        return self.baseline if outcome.failure else outcome.values

    def _is_tuned(self, complete: Values) -> bool:
        """Some quantizers move weights and biases by several steps, but only to make the result better."""
        if any(one.steps > MOST_TUNED_STEPS and one.original.ndim > 1 for one in self.altered):
            return False
        exact, ideal = self._replay([]), self._replay(self._weight_pairs, ideal=True)
        for name in self.region.outputs:
            theirs, plain = (measure(exact[name].read(), side[name].read()) for side in (complete, ideal))
            if theirs is None or plain is None or theirs.l2 > TUNED_ERROR_FACTOR * plain.l2:
                return False
        return True

    def _within_reach(self, faithful: Sequence[WeightPair]) -> bool:
        """Whether codes that we cannot read or replay could have caused the difference.

        The bound is the effect of moving each by a full step, about 3.5 times that of rounding it.
        """
        runner, region, pairs, theirs = (
            self.runner,
            self.region,
            self.loss.alignment.pairs,
            self.runner.theirs,
        )
        weights = {weight.name for weight in self._weights if weight.quant}
        weights.update(unread_codes(theirs, region.others))
        weights.difference_update(one.weight.name for one in faithful)
        if not weights and not self.loss.inner_quantizers:
            return False
        outputs = [name for name in region.outputs if is_array(self.actual[name])]
        wanted = self.loss.alignment.their_names(outputs)
        for draw in range(GROUP_DRAWS):
            moved = _perturb_codes(
                runner, region.others, wanted, self.loss.fed, weights, self.loss.inner_quantizers, draw
            )
            self.unknown = not moved
            noise = {}
            for name in outputs if moved else ():
                value = runner.decoded(name, pairs[name], moved[pairs[name].name])
                noise[name] = measure(self.actual[name].read(), value.read()) or Difference()
            if self._agrees(self.baseline, noise):
                return True
        return False


def _perturb_codes(
    runner: RewriteRunner,
    nodes: Sequence[int],
    outputs: Sequence[str],
    given: Mapping[str, Stored],
    weights: Collection[str],
    quantizers: Collection[int],
    draw: int,
) -> dict[str, Stored]:
    """The outputs with these weights' codes and these nodes' results moved up or down; none on failure."""
    graph, random = runner.theirs, np.random.default_rng(draw)
    moved = runner.session.workspace.store(
        {n: _moved(graph, n, random) for n in weights if graph.is_constant(n)}
    )
    kept = [at for at in nodes if moved.keys().isdisjoint(graph.writes[at])]
    subgraph = Cutter(graph, {**given, **moved}).cut(kept, [], static=True)
    body = subgraph.model.proto.graph
    edit = Editor(body)
    del body.node[:]
    for at in kept:
        node, seed = onnx.NodeProto(), float(draw + at)
        node.CopyFrom(graph.nodes[at])
        if at in quantizers and graph.ops[at] in INTERNAL_QUANTIZERS:
            node.input[0] = _add_step_of_range(edit, node.input[0], seed)
            body.node.append(node)
        elif at in quantizers or not set(weights).isdisjoint(graph.writes[at]):
            codes, node.output[0] = node.output[0], f"{node.output[0]}~exact"
            body.node.append(node)
            _add_step(edit, node.output[0], codes, result_params(graph, at) or DYNAMIC_CODES, seed)
        else:
            body.node.append(node)
    body.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return runner.submit(subgraph).values


def _moved(graph: Graph, name: str, random: np.random.Generator) -> np.ndarray:
    codes = graph.constant(name)
    reader = graph.consumers[name][0]
    if graph.ops[reader] in (
        "MatMulNBits",
        "MatMulBnb4",
    ):  # several codes to a byte: flip the lowest bit of each
        bits = graph.attribute(reader, "bits", 4)
        return np.asarray(codes ^ np.uint8(sum(1 << shift for shift in range(0, 8, bits))))
    quant = QuantParams(np.ones(()), np.zeros((), codes.dtype))
    values = codes.astype(np.float64)
    moved = values + random.choice([-1, 1], codes.shape) * quant.step(values)
    return np.asarray(np.clip(moved, *quant.codes)).astype(codes.dtype)


def _add_step(edit: Editor, source: str, result: str, quant: QuantParams, seed: float) -> None:
    wide = edit.add("Cast", source, to=onnx.TensorProto.FLOAT)
    low, high = (edit.constant(np.float32(code)) for code in quant.codes)
    moved = edit.add("Min", edit.add("Max", edit.add("Add", wide, _signs(edit, wide, seed)), low), high)
    edit.add("Cast", moved, output=result, to=helper.np_dtype_to_tensor_dtype(quant.zero.dtype))


def _add_step_of_range(edit: Editor, source: str, seed: float) -> str:
    span = edit.add("Sub", *(edit.add(op, source, keepdims=0) for op in ("ReduceMax", "ReduceMin")))
    step = edit.add("Div", span, edit.constant(np.float32(255)))
    return edit.add("Add", source, edit.add("Mul", _signs(edit, source, seed), step))


def _signs(edit: Editor, like: str, seed: float) -> str:
    return edit.add("Sign", edit.add("RandomUniformLike", like, low=-1.0, high=1.0, seed=seed))
