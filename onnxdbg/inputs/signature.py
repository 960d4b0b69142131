"""What a graph declares about its inputs."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx

from onnxdbg.base.errors import OnnxdbgError

Dim = int | str | None  # fixed, named, or unknown


@dataclass(frozen=True)
class Input:
    """For a sequence, `dtype` and `dims` are those of each item."""

    name: str
    dtype: np.dtype
    dims: tuple[Dim, ...] | None  # None: any rank
    sequence: bool = False
    optional: bool = False
    has_default: bool = False

    def __str__(self) -> str:
        text = type_text(self.dtype, self.dims)
        return f"a sequence of {text}" if self.sequence else text


def type_text(dtype: np.dtype, dims: Iterable[Dim] | None) -> str:
    name = "string" if dtype.kind in "OUST" else dtype.name
    return name if dims is None else f"{name}[{','.join('?' if dim is None else str(dim) for dim in dims)}]"


def is_called(value: Input, pattern: str) -> bool:
    """Whether a word of its name matches."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", value.name).lower()
    return re.search(rf"(?<![a-z])({pattern})(?![a-z])", words) is not None


def input_called(label: str, declared: Iterable[Input]) -> str | None:
    """The name of the one input that a file's name or another tool stands for, as `input_1` does for `input.1`."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]+", "_", name).strip("_")

    alike = [value.name for value in declared if plain(value.name) == plain(label)]
    return label if label in alike else alike[0] if len(alike) == 1 else None


def signature(graph: onnx.GraphProto) -> list[Input]:
    defaults = {tensor.name for tensor in graph.initializer}
    return [_input(value, value.name in defaults) for value in graph.input]


def dims_of(tensor_type: onnx.TypeProto.Tensor) -> tuple[Dim, ...] | None:
    return tuple(map(_dim, tensor_type.shape.dim)) if tensor_type.HasField("shape") else None


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?", "-1", "None") else dim.dim_param


def _input(value: onnx.ValueInfoProto, has_default: bool) -> Input:
    kind = value.type
    if optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    if (which := kind.WhichOneof("value")) not in ("tensor_type", None):
        raise OnnxdbgError(
            f"The input {value.name!r} holds a {str(which).removesuffix('_type').replace('_', ' ')}, and "
            "only tensors, sequences of tensors and optionals can be fed. Cut off the nodes that read it "
            "with onnx.utils.extract_model."
        )
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
    except KeyError:
        raise OnnxdbgError(
            f"The input {value.name!r} has no element type that onnx {onnx.__version__} knows. "
            "Declare one in graph.input."
        ) from None
    return Input(value.name, dtype, dims_of(kind.tensor_type), sequence, optional, has_default)
