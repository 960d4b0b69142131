"""Putting a body in the place of its node: an operator's ONNX function, a local function or a branch."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping

import numpy as np
import onnx

from onnxdbg.graph.bodies import instantiate
from onnxdbg.graph.model import reads, subgraphs, walk
from onnxdbg.graph.ops import find_schema
from onnxdbg.graph.opset import STANDARD
from onnxdbg.graph.types import element_type, inferred_types
from onnxdbg.repairing.builder import Builder, require
from onnxdbg.repairing.facts import NOTHING

MOST_UNROLLED_NODES = 4000
MOST_SIZES = 64  # in a constant that shape inference may need to read
MAY_FAIL = ("Gather", "Scatter", "Reshape", "Squeeze", "Div", "Mod", "Loop", "TopK")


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
            ours, theirs = find_schema(node.op_type, b.opset), find_schema(node.op_type, opset)
            require(ours and theirs and len(ours.inputs) == len(theirs.inputs))
    return splice(b, body, dict(zip(function.input, call.input, strict=False)))


def inline_branch(b: Builder, condition: str) -> list[str]:
    return splice(b, subgraphs(b.node)["then_branch" if b.value(condition).item() else "else_branch"], {})


def inline_function(b: Builder, *_: str) -> list[str]:
    function = b.facts.graph.function(b.node)
    require(function)
    assert function
    return _call(b, function, b.node)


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


def scalar_condition(b: Builder, *inputs: str) -> list[str]:
    body = copy.deepcopy(subgraphs(b.node)["body"])
    shape, scalar = b.new_tensor("no_axes"), b.new_tensor("condition")
    body.initializer.append(onnx.numpy_helper.from_array(np.zeros(0, np.int64), shape))
    body.node.append(onnx.helper.make_node("Reshape", [body.output[0].name, shape], [scalar], scalar))
    body.output[0].CopyFrom(onnx.helper.make_tensor_value_info(scalar, onnx.TensorProto.BOOL, []))
    return b.again(*inputs, body=body)


def non_negative_count(b: Builder, count: str, *rest: str) -> list[str]:
    """A negative count means no pass in ONNX, but no limit in OpenVINO's own Loop."""
    require(count and (b.facts.value_needs.get(count) != NOTHING or b.value(count) < 0))
    return b.again(b.Where(b.Less(count, 0), 0, count), *rest)


def both_branches(b: Builder, condition: str) -> list[str]:
    """Only for branches that cannot fail on the data for which they were not meant."""
    branches = [subgraphs(b.node)[name] for name in ("then_branch", "else_branch")]
    require(not any(node.op_type.startswith(MAY_FAIL) for body in branches for node in walk(body.node)))
    flag = b.reshape(condition, [])
    pairs = list(zip(*(splice(b, body, {}) for body in branches), strict=True))
    shapes, results = _inferred_shapes(b), []
    for name, (first, second) in zip(b.node.output, pairs, strict=True):
        require(first in shapes and second in shapes and len(shapes[first]) == len(shapes[second]))
        if shapes[first] == shapes[second] and None not in shapes[first]:
            results.append(b.select(flag, first, second, b.dtype(name)))
        else:
            b.computes_sizes = True
            results.append(_of_either_shape(b, flag, first, second))
    return results


def _of_either_shape(b: Builder, flag: str, first: str, second: str) -> str:
    """Where would broadcast the two, so the one that is picked is cut out of both laid end to end."""
    flat = [b.reshape(name, [-1]) for name in (first, second)]
    joined, middle = b.concat(flat, 0), b.Shape(flat[0])
    start, end = b.Where(flag, 0, middle), b.Where(flag, middle, b.Shape(joined))
    shape = b.Where(flag, b.Shape(first), b.Shape(second))
    return b.Reshape(b.Slice(joined, starts=start, ends=end), shape, allowzero=1 if b.opset >= 14 else None)


def _inferred_shapes(b: Builder) -> dict[str, list[int | str | None]]:
    """Of the new nodes' results. A size that may change gets a name, so that equal names mean equal sizes."""
    made = {name for node in b.nodes for name in node.output}
    graph = onnx.GraphProto(node=b.nodes)
    for name in {name for node in b.nodes for name in reads(node)} - made:
        tensor = b.constants.get(name)
        if tensor is None and b.facts.value_needs.get(name) == NOTHING:
            tensor = b.facts.initializers.get(name)
        if tensor is not None:
            graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
            graph.initializer.extend([tensor] if math.prod(tensor.dims) <= MOST_SIZES else [])
        else:
            graph.input.add(name=name, type=_type(b, name))
    model = onnx.ModelProto(
        graph=graph, ir_version=onnx.IR_VERSION, opset_import=b.facts.graph.model.proto.opset_import
    )
    return {
        name: [
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in known.shape.dim
        ]
        for name, value in inferred_types(model).items()
        if (known := value.type.tensor_type).HasField("shape")
    }


def _type(b: Builder, name: str) -> onnx.TypeProto:
    if not name:
        return onnx.TypeProto()
    dtype, dims = b.dtype(name), list[int | str]()
    for axis in range(b.rank(name)):
        needs = b.facts.size_needs(name, axis)
        is_fixed = needs == NOTHING or (b.fix_sizes and needs is not None)
        dims.append(b.size(name, axis) if is_fixed else f"{name}[{axis}]")
    return onnx.helper.make_tensor_type_proto(
        element_type("string" if dtype.kind == "O" else dtype.name), dims
    )
