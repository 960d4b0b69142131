"""How far a region of the rewrite moves when its codes move by one step, which bounds its rounding."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxdbg.base.store import Stored
from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.index import Graph
from onnxdbg.search.rewrite.nodes import constant, is_constant
from onnxdbg.search.rewrite.quant_params import INTERNAL_QUANTIZERS, QuantParams, result_params
from onnxdbg.search.rewrite.runner import RewriteRunner

DYNAMIC_CODES = QuantParams(np.ones(()), np.zeros((), np.uint8))


def perturb_codes(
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
        {n: _moved(graph, n, random) for n in weights if is_constant(graph, n)}
    )
    kept = [at for at in nodes if moved.keys().isdisjoint(graph.writes[at])]
    subgraph = Cutter(graph, {**given, **moved}).cut(kept, [], static=True)
    body = subgraph.model.proto.graph
    del body.node[:]
    for at in kept:
        node, emit = onnx.NodeProto(), _Emitter(body, f"{graph.names[at]}~", float(draw + at))
        node.CopyFrom(graph.nodes[at])
        if at in quantizers and graph.ops[at] in INTERNAL_QUANTIZERS:
            node.input[0] = emit.moved_by_range(node.input[0])
            body.node.append(node)
        elif at in quantizers or not set(weights).isdisjoint(graph.writes[at]):
            codes, node.output[0] = node.output[0], f"{node.output[0]}~exact"
            body.node.append(node)
            emit.moved_codes(node.output[0], codes, result_params(graph, at) or DYNAMIC_CODES)
        else:
            body.node.append(node)
    body.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return runner.submit(subgraph).values


def _moved(graph: Graph, name: str, random: np.random.Generator) -> np.ndarray:
    codes = constant(graph, name)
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


class _Emitter:
    """Appends the nodes that move codes by one step."""

    def __init__(self, body: onnx.GraphProto, prefix: str, seed: float) -> None:
        self.body = body
        self.prefix = prefix
        self.seed = seed

    def moved_codes(self, source: str, result: str, quant: QuantParams) -> None:
        wide = self._node("Cast", source, to=onnx.TensorProto.FLOAT)
        low, high = (self._number(code) for code in quant.codes)
        moved = self._node("Min", self._node("Max", self._node("Add", wide, self._signs(wide)), low), high)
        element = helper.np_dtype_to_tensor_dtype(quant.zero.dtype)
        self.body.node.append(helper.make_node("Cast", [moved], [result], to=element))

    def moved_by_range(self, source: str) -> str:
        span = self._node("Sub", *(self._node(op, source, keepdims=0) for op in ("ReduceMax", "ReduceMin")))
        step = self._node("Div", span, self._number(255))
        return self._node("Add", source, self._node("Mul", self._signs(source), step))

    def _signs(self, like: str) -> str:
        return self._node("Sign", self._node("RandomUniformLike", like, low=-1.0, high=1.0, seed=self.seed))

    def _number(self, value: float) -> str:
        name = f"{self.prefix}number{len(self.body.initializer)}"
        self.body.initializer.append(numpy_helper.from_array(np.array(value, np.float32), name))
        return name

    def _node(self, op: str, *inputs: str, **attributes: float) -> str:
        name = f"{self.prefix}{len(self.body.node)}"
        self.body.node.append(helper.make_node(op, inputs, [name], None, None, None, None, **attributes))
        return name
