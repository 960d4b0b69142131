"""ONNX types for values seen at run time, and what shape inference knows before a run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import ml_dtypes  # noqa: F401 (teaches numpy the names of bfloat16, float8 and the 4-bit types)
import numpy as np
import onnx
from onnx import helper


class Value(Protocol):
    """A value on disk, as `base.store.Stored` describes it."""

    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def items(self) -> Sequence[Value] | None: ...
    def read(self) -> Any: ...


def is_array(value: Value) -> bool:
    return value.items is None and value.dtype != "none"


def element_type(dtype: str) -> int:
    return onnx.TensorProto.STRING if dtype == "string" else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def value_info(
    name: str, value: Value, dims: Sequence[int | str | None] | None = None
) -> onnx.ValueInfoProto:
    """The type of `value`, with its own shape unless `dims` says otherwise."""
    if value.items:
        return helper.make_tensor_sequence_value_info(name, element_type(value.items[0].dtype), None)
    if not is_array(value):
        return onnx.ValueInfoProto(name=name)
    return helper.make_tensor_value_info(
        name, element_type(value.dtype), value.shape if dims is None else dims
    )


def inferred_types(
    proto: onnx.ModelProto, feeds: Mapping[str, Value] | None = None
) -> dict[str, onnx.ValueInfoProto]:
    """What inference can tell of each tensor, with the inputs' shapes fixed if `feeds` is given."""
    if feeds:
        original, proto = proto, onnx.ModelProto()
        proto.CopyFrom(original)
        del proto.graph.value_info[:]
        for value in proto.graph.input:
            if value.name in feeds and value.type.HasField("tensor_type"):
                value.CopyFrom(value_info(value.name, feeds[value.name]))
    try:
        graph = onnx.shape_inference.infer_shapes(proto).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        graph = proto.graph
    return {value.name: value for value in (*graph.output, *graph.value_info)}


def static_dims(info: onnx.ValueInfoProto | None) -> list[int | None] | None:
    """None for an unknown dimension, or in place of the list for an unknown rank."""
    if info is None or not info.type.tensor_type.HasField("shape"):
        return None
    dims = info.type.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims]


def static_bytes(info: onnx.ValueInfoProto | None) -> int | None:
    dims = static_dims(info)
    if info is None or dims is None or None in dims or not info.type.tensor_type.elem_type:
        return None
    itemsize = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type).itemsize
    return math.prod(dim or 0 for dim in dims) * itemsize
