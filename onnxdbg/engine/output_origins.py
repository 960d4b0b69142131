"""What the nodes behind a final output tell of how close two right answers can be expected to be."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import onnx

from onnxdbg.base.thresholds import MAX_ERROR, NEXT_TO_NOTHING
from onnxdbg.engine.found import Found
from onnxdbg.graph import ops
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import walk
from onnxdbg.measure.outputs import Traits
from onnxdbg.measure.parts import largest_magnitude
from onnxdbg.measure.precision import REAL_FLOATS, Precision, coarsest

_PROBABILITIES = ("Sigmoid", "Softmax", "HardSigmoid")
_JOINS = ("Concat", "Mul", "Min", "Max", "Mean")  # what these make of probabilities is one too
_PASSES_ON = (
    ops.MOVES_DATA
    | ops.CONVERSIONS
    | {"Clip", "Resize", "TopK", "MaxPool", "AveragePool", "ReduceMax", "ReduceMin", "ReduceMean"}
)


class OutputOrigins:
    """Reads the graph only when it is asked, since most outputs need none of this."""

    def __init__(self, found: Found) -> None:
        self._found = found

    def traits(self, sample: int, name: str) -> Traits:
        makers, floor = set(_makers(self._producers, name)), 0.0
        if makers.issubset(_PROBABILITIES):
            floor = NEXT_TO_NOTHING
        elif makers <= ops.APPROXIMATED:
            floor = min(NEXT_TO_NOTHING, self.precision.rounding / MAX_ERROR)
        inputs = [t.expected for t in self._found.each[sample].inputs if t.expected_dtype in REAL_FLOATS]
        return Traits(
            self.precision,
            floor,
            has_probabilities=not makers.isdisjoint(_PROBABILITIES),
            input_size=max([1.0, *map(largest_magnitude, inputs)]),
            selections=self._selections(sample, name),
        )

    @functools.cached_property
    def precision(self) -> Precision:
        """The coarsest in which the target, the model or its rewrite computes."""
        found = self._found
        dtypes = {t.actual_dtype or t.expected_dtype or "" for step in found.steps for t in step.outputs}
        if found.converted_graph:
            graph = onnx.load_from_string(found.converted_graph).graph
            codes = {tensor.data_type for tensor in graph.initializer}
            codes |= {
                a.i for node in graph.node if node.op_type == "Cast" for a in node.attribute if a.name == "to"
            }
            dtypes |= {onnx.helper.tensor_dtype_to_np_dtype(code).name for code in codes if code}
        return coarsest([found.target.precision, found.reference.precision, *dtypes])

    @functools.cached_property
    def drawn_apart(self) -> set[str]:
        """The tensors that follow from random values which the two sides drew each for itself."""
        graph, found = self._graph, self._found
        unchecked = {step.node for step in found.steps if step.verdict == "unchecked"}
        apart = [at for at in graph.random if not found.shares_draws or graph.names[at] in unchecked]
        return (
            set(graph.all_writes([*apart, *graph.downstream(apart, range(len(graph)))])) if apart else set()
        )

    @functools.cached_property
    def _graph(self) -> Graph:
        return Graph(self._found.model, [tensor.name for tensor in self._found.inputs])

    @functools.cached_property
    def _producers(self) -> dict[str, onnx.NodeProto]:
        return {name: node for node in walk(self._graph.nodes) for name in node.output}

    def _selections(self, sample: int, name: str) -> set[int]:
        graph, counts = self._graph, set()
        selecting = {at for at, op in enumerate(graph.ops) if op in ("TopK", "NonMaxSuppression")}
        if not selecting:
            return set()
        shapes = {t.name: t.expected_shape for node in self._found.each[sample].nodes for t in node.outputs}
        for at in selecting.intersection(graph.producers_of([name])):
            if shape := shapes.get(graph.writes[at][0]):
                counts.add(shape[graph.attribute(at, "axis", -1) if graph.ops[at] == "TopK" else 0])
        return counts


def _makers(producers: Mapping[str, onnx.NodeProto], output: str) -> Iterator[str]:
    """The operators that compute the values of a tensor, past those that only move, pick or join values."""
    pending, seen = [output], set()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        if (node := producers.get(name)) is None:
            yield ""
        elif node.op_type == "If":
            slot = list(node.output).index(name)
            pending += [branch.g.output[slot].name for branch in node.attribute]
        elif node.op_type in _JOINS or node.op_type == "Where":
            pending += node.input[node.op_type == "Where" :]
        elif node.op_type in _PASSES_ON:
            pending += node.input[:1]
        else:
            yield "Sigmoid" if _is_spelled_out_sigmoid(producers, node) else node.op_type


def _is_spelled_out_sigmoid(producers: Mapping[str, onnx.NodeProto], node: onnx.NodeProto) -> bool:
    below = producers.get(node.input[-1]) if node.op_type in ("Div", "Reciprocal") else None
    terms = below.input if below and below.op_type == "Add" else ()
    return any(term in producers and producers[term].op_type == "Exp" for term in terms)
