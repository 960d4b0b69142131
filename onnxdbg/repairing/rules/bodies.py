"""Putting a body in the place of its node: an operator's ONNX function, a local function, a branch or a loop."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from onnxdbg.graph.bodies import instantiate
from onnxdbg.graph.model import subgraphs, walk
from onnxdbg.graph.opset import STANDARD
from onnxdbg.graph.types import element_type
from onnxdbg.repairing.builder import Builder, require, schema
from onnxdbg.repairing.rules.table import Level, node_rule

MOST_UNROLLED_NODES = 4000


def splice(b: Builder, body: onnx.GraphProto, arguments: Mapping[str, str]) -> list[str]:
    """Add a copy of the body's nodes under new names, and return its outputs."""
    body, names = copy.deepcopy(body), {"": "", **arguments}
    for tensor in body.initializer:
        if tensor.name not in arguments:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            names[tensor.name] = tensor.name = b.new_tensor(tensor.name, dtype)
            b.constants[tensor.name] = tensor
    for graph in (body, *(inner for node in walk(body.node) for inner in subgraphs(node).values())):
        own = [name for node in graph.node for name in node.output]
        if graph is not body:
            own += [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
        names.update({name: b.new_tensor(name) for name in own if name})
    for node in walk(body.node):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names[name] for name in node.output]
        for graph in subgraphs(node).values():
            for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
                value.name = names.get(value.name, value.name)  # type: ignore[attr-defined]
    b.nodes += body.node
    require(len(b.nodes) <= MOST_UNROLLED_NODES)
    return [names.get(value.name, value.name) for value in body.output]


def _call(b: Builder, function: onnx.FunctionProto, call: onnx.NodeProto) -> list[str]:
    """The body may be written for another opset, as long as its operators read the same in the model's."""
    body = instantiate(function, call)
    opset = max((one.version for one in function.opset_import if one.domain in STANDARD), default=b.opset)
    imported = {one.domain for one in b.facts.graph.model.proto.opset_import}
    for node in walk(body.node):
        require(node.domain in imported or node.domain in STANDARD)
        if node.domain in STANDARD:
            ours, theirs = schema(node.op_type, b.opset), schema(node.op_type, opset)
            require(ours and theirs and len(ours.inputs) == len(theirs.inputs))
    return splice(b, body, dict(zip(function.input, call.input, strict=False)))


@node_rule("inline-if", Level.FOLD, "If", "Keeps only the branch that the fixed condition takes.")
def inline_branch(b: Builder, condition: str) -> list[str]:
    return splice(b, subgraphs(b.node)["then_branch" if b.value(condition).item() else "else_branch"], {})


@node_rule("inline-function", Level.OPERANDS, None, "Puts the body of the function {op} in its place.")
def inline_function(b: Builder, *_: str) -> list[str]:
    function = b.facts.graph.function(b.node)
    require(function)
    assert function
    return _call(b, function, b.node)


@node_rule("function-body", Level.EXPAND, None, "Computes {op} by the function that defines it in ONNX.")
def function_body(b: Builder, *inputs: str) -> list[str]:
    require(b.schema)
    known: onnx.defs.OpSchema = b.schema  # type: ignore[assignment]
    call = copy.deepcopy(b.node)
    given = {one.name for one in call.attribute}
    call.attribute.extend(
        one.default_value
        for name, one in known.attributes.items()
        if one.default_value.type and name not in given
    )
    dependent = known.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    versions = sorted(dependent or known.function_opset_versions)  # type: ignore[attr-defined]
    require(versions)
    version = max((one for one in versions if one <= b.opset), default=versions[0])
    if dependent:
        types = [_type(b, name).SerializeToString() for name in inputs]
        data = known.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, call.SerializeToString(), types
        )
    else:
        data = known.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    require(data)
    return _call(b, onnx.FunctionProto.FromString(data), call)


@node_rule(
    "scalar-condition", Level.OPERANDS, "Loop", "Makes the condition that the Loop's body returns a scalar."
)
def scalar_condition(b: Builder, *inputs: str) -> list[str]:
    body = copy.deepcopy(subgraphs(b.node)["body"])
    shape, scalar = b.new_tensor("no_axes"), b.new_tensor("condition")
    body.initializer.append(onnx.numpy_helper.from_array(np.zeros(0, np.int64), shape))
    body.node.append(onnx.helper.make_node("Reshape", [body.output[0].name, shape], [scalar], scalar))
    body.output[0].CopyFrom(onnx.helper.make_tensor_value_info(scalar, onnx.TensorProto.BOOL, []))
    return b.again(*inputs, body=body)


@node_rule("both-branches", Level.TABULATE, "If", "Computes both branches of the If, and picks with Where.")
def both_branches(b: Builder, condition: str) -> list[str]:
    """Only for branches that cannot fail on the data for which they were not meant."""
    branches = [subgraphs(b.node)[name] for name in ("then_branch", "else_branch")]
    risky = ("Gather", "Scatter", "Reshape", "Squeeze", "Div", "Mod", "Loop", "TopK")
    require(not any(node.op_type.startswith(risky) for body in branches for node in walk(body.node)))
    for name in b.node.output:
        b.shape(name)  # the same on both sides
    flag = b.reshape(condition, [])
    return [b.Where(flag, *pair) for pair in zip(*(splice(b, body, {}) for body in branches), strict=True)]


@node_rule("unroll", Level.TABULATE, "Loop", "Writes out each pass of the Loop.")
def unroll_loop(b: Builder, count: str, condition: str = "", *initial: str) -> list[str]:
    body = subgraphs(b.node)["body"]
    require(count and (not condition or (b.value(condition).item() and _goes_on(body))))
    carried, stacks = list(initial), list[Sequence[str]]()
    for number in range(b.value(count).item()):
        given = [b.constant(number), b.constant(True), *carried]
        results = splice(b, body, {value.name: name for value, name in zip(body.input, given, strict=True)})[
            1:
        ]
        carried = results[: len(carried)]
        stacks.append(results[len(carried) :])
    require(stacks)
    return [*carried, *(_stack(b, items, 0) for items in zip(*stacks, strict=True))]


@node_rule("unroll", Level.TABULATE, "Scan", "Writes out each pass of the Scan.")
def unroll_scan(b: Builder, *inputs: str) -> list[str]:
    require(b.opset >= 9)
    body, count = subgraphs(b.node)["body"], b.get("num_scan_inputs")
    carried, scanned = list(inputs[:-count]), inputs[-count:]
    axes, backwards = b.get("scan_input_axes", [0] * count), b.get("scan_input_directions", [0] * count)
    length, stacks = b.size(scanned[0], axes[0]), list[Sequence[str]]()
    require(length)
    for number in range(length):
        items = [
            b.Gather(name, np.int64(length - 1 - number if back else number), axis=axis)
            for name, axis, back in zip(scanned, axes, backwards, strict=True)
        ]
        results = splice(b, body, {v.name: n for v, n in zip(body.input, [*carried, *items], strict=True)})
        carried = results[: len(carried)]
        stacks.append(results[len(carried) :])
    zeros = [0] * len(stacks[0])
    columns = zip(
        zip(*stacks, strict=True),
        b.get("scan_output_axes", zeros),
        b.get("scan_output_directions", zeros),
        strict=True,
    )
    return [*carried, *(_stack(b, items[::-1] if back else items, axis) for items, axis, back in columns)]


def _stack(b: Builder, items: Sequence[str], axis: int) -> str:
    return b.concat([b.unsqueeze(item, [axis]) for item in items], axis)


def _goes_on(body: onnx.GraphProto) -> bool:
    """Whether the body hands its condition on unchanged, or returns a constant true."""
    name, makers = body.output[0].name, {node.output[0]: node for node in body.node}
    while name in makers and makers[name].op_type == "Identity":
        name = makers[name].input[0]
    constants = {tensor.name: tensor for tensor in body.initializer}
    constants |= {n: node.attribute[0].t for n, node in makers.items() if node.op_type == "Constant"}
    return name == body.input[1].name or (
        name in constants and bool(onnx.numpy_helper.to_array(constants[name]).all())
    )


def _type(b: Builder, name: str) -> onnx.TypeProto:
    if not name:
        return onnx.TypeProto()
    dtype, rank = b.dtype(name), b.rank(name)
    dims = [
        None if b.facts.size_needs(name, a) != frozenset() else b.facts.shape(name)[a] for a in range(rank)
    ]
    return onnx.helper.make_tensor_type_proto(
        element_type("string" if dtype.kind == "O" else dtype.name), dims
    )
