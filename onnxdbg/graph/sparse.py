"""Making sparse initializers and constants dense."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.graph import limits
from onnxdbg.graph.model import subgraphs, walk


def sparse_tensors(proto: onnx.ModelProto) -> Iterator[onnx.SparseTensorProto]:
    graphs, constants = _holders(proto)
    for graph in graphs:
        yield from graph.sparse_initializer
    yield from (attribute.sparse_tensor for attribute in constants)


def make_dense(proto: onnx.ModelProto) -> int:
    """Work in place, and count the tensors."""
    graphs, constants = _holders(proto)
    count = len(constants)
    for graph in graphs:
        count += len(graph.sparse_initializer)
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for attribute in constants:
        attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    return count


def _holders(proto: onnx.ModelProto) -> tuple[list[onnx.GraphProto], list[onnx.AttributeProto]]:
    graphs, constants = [proto.graph], []
    for body in (proto.graph.node, *(function.node for function in proto.functions)):
        for node in walk(body):
            graphs += subgraphs(node).values()
            if node.op_type == "Constant":
                constants += [a for a in node.attribute if a.HasField("sparse_tensor")]
    return [graph for graph in graphs if graph.sparse_initializer], constants


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    try:
        values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        size = math.prod(shape) * values.itemsize
        if size >= limits.MAX_GENERATED_BYTES:
            raise OnnxdbgError(
                f"The sparse tensor {name!r} would take {limits.size_text(size)} when dense, and the limit "
                f"is {limits.size_text(limits.MAX_GENERATED_BYTES)}. Store it dense, as external data."
            )
        dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        if indices.ndim == 2:
            dense[tuple(indices.T)] = values
        else:
            dense.reshape(-1)[indices] = values
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise OnnxdbgError(
            f"The sparse tensor {name!r} is damaged ({error}). Export the model again."
        ) from None
    return numpy_helper.from_array(dense, name)
