"""How far a region of the rewrite moves when its codes move by one step, which bounds its rounding."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from onnxdbg.base.store import Stored
from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.edit import Editor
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
