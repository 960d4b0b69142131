"""One region as a Case: both of its sides, with the same inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import onnx
from onnx import helper, numpy_helper

from onnxdbg.base.records import Case, Limit
from onnxdbg.base.store import Stored
from onnxdbg.engine.cases import with_weights
from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import subgraphs, walk
from onnxdbg.graph.types import element_type, is_array, value_info
from onnxdbg.search.rewrite.alignment import GraphAlignment, Region
from onnxdbg.search.rewrite.judge import RegionCheck
from onnxdbg.search.rewrite.quant_params import QuantParams
from onnxdbg.search.rewrite.runner import RewriteRunner


def case_maker(
    runner: RewriteRunner, alignment: GraphAlignment, region: Region, check: RegionCheck
) -> Callable[[], Case]:
    """The case is built on demand, since it copies weights. The function holds no worker."""
    expected, workspace, pairs, dangling = (
        runner.trace.expected,
        runner.session.workspace,
        alignment.pairs,
        runner.rewrite.dangling,
    )
    target, versions, timeout = runner.worker.target, runner.worker.facts["versions"], runner.session.timeout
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

    def make() -> Case:
        model = _subgraph(alignment.ours, region.nodes, inputs)
        converted = _subgraph(
            alignment.theirs, region.others, {pairs[name].name: value for name, value in fed.items()}
        )
        body = converted.graph
        kept = [tensor for tensor in body.initializer if tensor.name not in dangling]
        del body.initializer[:]
        body.initializer.extend(kept)
        changed = {name for name, value in fed.items() if value.dtype != inputs[name].dtype} | converted_back
        inner = {name: f"{name}_converted" if name in changed else name for name in (*fed, *outputs)}
        names = {name: f"{name}_rewritten" for name in (*inputs, *outputs)}
        _rename(body, names | {pairs[name].name: new for name, new in inner.items()})
        for name in filter(changed.__contains__, inner):
            quant = pairs[name].quant
            if name in fed:
                lead_in = _conversion(body, name, inner[name], fed[name].dtype, quant, "QuantizeLinear")
                for place, node in enumerate(lead_in):
                    body.node.insert(place, node)
            else:
                body.node.extend(
                    _conversion(body, inner[name], name, outputs[name].dtype, quant, "DequantizeLinear")
                )
        for proto in (model, converted):
            _declare(proto.graph, inputs, outputs)
        for output in body.output:  # a wrong type or rank is the fault to show, and must not be refused
            if check.kind in ("dtype", "shape"):
                value = check.actual[output.name]
                output.CopyFrom(value_info(output.name, value, [None] * len(value.shape)))
        return Case(
            model=model.SerializeToString(),
            inputs={name: workspace.keep(value) for name, value in inputs.items()},
            expected={name: workspace.keep(value) for name, value in outputs.items()},
            code=target.code(converted),
            versions=versions,
            limit=limit,
            timeout=timeout,
            python=target.python,
            converted=converted.SerializeToString(),
        )

    return make


def _subgraph(graph: Graph, nodes: tuple[int, ...], inputs: Mapping[str, Stored]) -> onnx.ModelProto:
    proto = with_weights(Cutter(graph, inputs).cut(nodes, [], static=True).model)
    kept = [tensor for tensor in proto.graph.initializer if tensor.name not in inputs]
    del proto.graph.initializer[:]
    proto.graph.initializer.extend(kept)
    return proto


def _declare(body: onnx.GraphProto, inputs: Mapping[str, Stored], outputs: Mapping[str, Stored]) -> None:
    del body.input[:]
    body.input.extend(value_info(name, value) for name, value in inputs.items())
    for name, value in outputs.items():
        body.output.append(value_info(name, value, [None] * len(value.shape) if is_array(value) else None))


def _rename(body: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for tensor in body.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in walk(body.node):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for graph in subgraphs(node).values():
            for value in (*graph.input, *graph.output):
                value.name = names.get(value.name, value.name)
            for tensor in graph.initializer:
                tensor.name = names.get(tensor.name, tensor.name)


def _conversion(
    body: onnx.GraphProto, source: str, result: str, dtype: str, quant: QuantParams | None, coding: str
) -> Iterator[onnx.NodeProto]:
    if quant is None:
        if not dtype.startswith("sequence"):
            # Next to a Cast, onnxruntime would keep float32 throughout, and neither round nor overflow.
            yield helper.make_node("Identity", [source], [f"{result}~before"])
            yield helper.make_node("Cast", [f"{result}~before"], [f"{result}~after"], to=element_type(dtype))
            yield helper.make_node("Identity", [f"{result}~after"], [result])
        return
    operands = [
        numpy_helper.from_array(array, f"{result}~{role}")
        for role, array in (("scale", quant.scale), ("zero", quant.zero))
    ]
    body.initializer.extend(operands)
    axis = quant.axis if quant.scale.size > 1 else None
    yield helper.make_node(coding, [source, *(tensor.name for tensor in operands)], [result], axis=axis)
