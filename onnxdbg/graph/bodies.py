"""The inside of an If, a Loop, a Scan or a call of a local function, as a graph that stands alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx

from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.model import Model, captures, subgraphs, walk
from onnxdbg.graph.types import Value, is_array, value_info


def bodies(graph: Graph, node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    """Each body by the path that its nodes' names start with."""
    if function := graph.function(node):
        return {f"{node.name}/": instantiate(function, node)}
    return {f"{node.name}/{name}/": body for name, body in subgraphs(node).items()}


def standalone(
    graph: Graph,
    node: onnx.NodeProto,
    body: onnx.GraphProto,
    arguments: Mapping[str, Value],
    known: Mapping[str, Value],
) -> tuple[Model, dict[str, Value]]:
    """The body as a model with its feeds. `arguments` are the values that change from one pass to the next."""
    source = graph.model.proto
    proto = onnx.ModelProto(ir_version=max(source.ir_version, 4), functions=source.functions)
    function = graph.function(node)
    opsets = {o.domain: o for o in (*source.opset_import, *(function.opset_import if function else ()))}
    proto.opset_import.extend(opsets.values())
    inner = proto.graph
    inner.name = body.name or "body"
    inner.node.extend(body.node)
    inner.initializer.extend(body.initializer)
    outer = {name: name for name in captures(body)}
    if function:
        outer = {formal: actual for formal, actual in zip(function.input, node.input, strict=False) if actual}
    feeds = dict(arguments)
    for name, actual in outer.items():
        if actual in graph.initializers:
            inner.initializer.append(graph.initializers[actual])
            inner.initializer[-1].name = name
        elif graph.origin[actual] != Origin.DATA and is_array(known[actual]):
            inner.initializer.append(onnx.numpy_helper.from_array(known[actual].read(), name))
        else:
            feeds[name] = known[actual]
    declared = {value.name: value for value in body.input}
    for name, value in feeds.items():
        inner.input.append(
            value_info(name, value) if is_array(value) or name not in declared else declared[name]
        )
    written = {name for child in body.node for name in child.output}
    inner.output.extend(
        onnx.ValueInfoProto(name=n) for n in dict.fromkeys(v.name for v in body.output) if n in written
    )
    return Model(proto, graph.model.weights), feeds


def instantiate(function: onnx.FunctionProto, call: onnx.NodeProto) -> onnx.GraphProto:
    body = onnx.GraphProto(name=function.name, node=function.node)
    body.output.extend(onnx.ValueInfoProto(name=name) for name in function.output)
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    passed = {formal for formal, actual in zip(function.input, call.input, strict=False) if actual}
    omitted = set(function.input) - passed
    for node in walk(body.node):
        node.input[:] = ["" if name in omitted else name for name in node.input]
        if any(attribute.ref_attr_name for attribute in node.attribute):
            resolved = list(_resolve(node.attribute, given))
            del node.attribute[:]
            node.attribute.extend(resolved)
    return body


def _resolve(
    attributes: Iterable[onnx.AttributeProto], given: Mapping[str, onnx.AttributeProto]
) -> Iterable[onnx.AttributeProto]:
    for attribute in attributes:
        value = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if value is not None:
            copy = onnx.AttributeProto()
            copy.CopyFrom(value)
            copy.name = attribute.name
            yield copy
