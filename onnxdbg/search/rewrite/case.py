"""One region as a Case: both of its sides, with the same inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx

from onnxdbg.base.records import Case, Limit
from onnxdbg.base.store import Stored
from onnxdbg.engine.cases import RunnableCase, case_maker, with_weights
from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.edit import Editor, keep_only, rename
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model
from onnxdbg.graph.types import element_type, is_array, value_info
from onnxdbg.search.regions.cut import Region
from onnxdbg.search.rewrite.judge import RewriteCheck
from onnxdbg.search.rewrite.pairs import GraphAlignment
from onnxdbg.search.rewrite.quant_params import QuantParams
from onnxdbg.search.rewrite.runner import RewriteRunner


def region_case(
    runner: RewriteRunner, alignment: GraphAlignment, region: Region, check: RewriteCheck
) -> Callable[[], Case]:
    """The case is built on demand, since it copies weights. The function holds no worker."""
    expected, pairs, dangling = runner.trace.expected, alignment.pairs, runner.rewrite.dangling
    fed = {name: runner.fed(name, pairs[name]) for name in region.other_inputs}
    unpaired = [
        name for at in region.nodes for name in alignment.ours.reads[at] if name in runner.trace.feeds
    ]
    inputs = {name: expected[name] for name in (*region.inputs, *region.other_inputs, *unpaired)}
    outputs = {name: expected[name] for name in region.outputs}
    limit = check.limit if check.own else runner.trace.limit(region.nodes)
    if check.lossy and runner.session.tolerance is None:
        # A script cannot tell what the scales explain, so it draws the line at half of the error seen.
        limit = Limit(min(check.error, 1) / 2, float("inf"))
    converted_back = {name for name in check.raw if check.raw[name] is not check.actual[name]}

    def build() -> tuple[RunnableCase, onnx.ModelProto]:
        model = _subgraph(alignment.ours, region.nodes, inputs)
        converted = _subgraph(
            alignment.theirs, region.others, {pairs[name].name: value for name, value in fed.items()}
        )
        body = converted.graph
        keep_only(body.initializer, lambda tensor: tensor.name not in dangling)
        changed = {name for name, value in fed.items() if value.dtype != inputs[name].dtype} | converted_back
        inner = {name: f"{name}_converted" if name in changed else name for name in (*fed, *outputs)}
        names = {name: f"{name}_rewritten" for name in (*inputs, *outputs)}
        rename(body, names | {pairs[name].name: new for name, new in inner.items()})
        nodes = onnx.GraphProto(node=body.node).node
        del body.node[:]
        edit = Editor(body, [*names, *(name for node in nodes for name in (node.name, *node.output))])
        for name in (name for name in fed if name in changed):
            _convert(edit, name, inner[name], fed[name].dtype, pairs[name].quant, "QuantizeLinear")
        body.node.extend(nodes)
        for name in (name for name in outputs if name in changed):
            _convert(edit, inner[name], name, outputs[name].dtype, pairs[name].quant, "DequantizeLinear")
        for proto in (model, converted):
            _declare(proto.graph, inputs, outputs)
        for output in body.output:  # a wrong type or rank is the fault to show, and must not be refused
            if check.kind in ("dtype", "shape"):
                value = check.actual[output.name]
                output.CopyFrom(value_info(output.name, value, [None] * len(value.shape)))
        return RunnableCase(Model(model), inputs, outputs, limit), converted

    make, timeout = case_maker(runner.worker, build), runner.session.timeout
    return lambda: replace(make(), timeout=timeout)


def _subgraph(graph: Graph, nodes: tuple[int, ...], inputs: Mapping[str, Stored]) -> onnx.ModelProto:
    proto = with_weights(Cutter(graph, inputs).cut(nodes, [], static=True).model)
    keep_only(proto.graph.initializer, lambda tensor: tensor.name not in inputs)
    return proto


def _declare(body: onnx.GraphProto, inputs: Mapping[str, Stored], outputs: Mapping[str, Stored]) -> None:
    del body.input[:]
    body.input.extend(value_info(name, value) for name, value in inputs.items())
    for name, value in outputs.items():
        body.output.append(value_info(name, value, [None] * len(value.shape) if is_array(value) else None))


def _convert(
    edit: Editor, source: str, result: str, dtype: str, quant: QuantParams | None, coding: str
) -> None:
    if quant:
        axis = quant.axis if quant.scale.size > 1 else None
        edit.add(
            coding, source, edit.constant(quant.scale), edit.constant(quant.zero), output=result, axis=axis
        )
    elif not dtype.startswith("sequence"):
        # Next to a Cast, onnxruntime would keep float32 throughout, and neither round nor overflow.
        cast = edit.add("Cast", edit.add("Identity", source), to=element_type(dtype))
        edit.add("Identity", cast, output=result)
