"""What precision a region of the rewrite gives up, read from its own types and scales."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property

import onnx

from onnxdbg.base.store import Stored
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.model import subgraphs, walk
from onnxdbg.measure.precision import Precision, coarsest
from onnxdbg.search.regions.cut import Region
from onnxdbg.search.rewrite import quant_params
from onnxdbg.search.rewrite.nodes import operand
from onnxdbg.search.rewrite.pairs import GraphAlignment
from onnxdbg.search.rewrite.quant_params import INTERNAL_QUANTIZERS, QUANTIZED_OPS, RESULT_SCALE, QuantParams
from onnxdbg.search.rewrite.runner import RewriteRunner
from onnxdbg.search.rewrite.weights import constant_dtype

NARROW: dict[int, str] = {onnx.TensorProto.FLOAT16: "float16", onnx.TensorProto.BFLOAT16: "bfloat16"}
QUANTIZERS = frozenset({"DynamicQuantizeLinear", *RESULT_SCALE, *INTERNAL_QUANTIZERS})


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
        return quant_params.dequantized_params(self.theirs, at)

    def last_quantizer(self, name: str) -> int | None:
        theirs, at = self.theirs, self._last_node(name)
        if at is None:
            return None
        codes = operand(theirs, at, 0) if theirs.ops[at] == "DequantizeLinear" else theirs.writes[at][0]
        source = theirs.producer.get(quant_params.source_of(theirs, codes))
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
            op == "QuantizeLinear" and bool(quant_params.result_params(self.theirs, at))
        )

    def _last_node(self, name: str) -> int | None:
        theirs, at = self.theirs, self.theirs.producer.get(self.alignment.pairs[name].name)
        while at in self.region.others and theirs.ops[at] in ("Cast", "Identity"):
            at = theirs.producer.get(operand(theirs, at, 0))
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
