"""What a graph declares about its inputs, and a value fitted to that without ever changing an integer."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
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


def is_float(dtype: np.dtype) -> bool:
    """By name, since numpy does not class bfloat16 and the 8-bit and 4-bit types."""
    return "float" in dtype.name or "complex" in dtype.name


def fit_value(value: Any, declared: Input, notes: list[str]) -> Any:
    if value is None:
        if declared.optional:
            return None
        raise _refusal(declared, "None", "Only an optional input can be empty.")
    if not declared.sequence:
        return _fit_array(value, declared, notes)
    if not isinstance(value, (list, tuple)) and not (isinstance(value, np.ndarray) and value.ndim):
        raise _refusal(declared, type(value).__name__, "Pass a list of arrays.")
    return [_fit_array(item, declared, notes) for item in value]


def _refusal(declared: Input, came: str, remedy: str) -> OnnxdbgError:
    return OnnxdbgError(f"Input {declared.name!r}: expected {declared}, got {came}. {remedy}")


def _fit_array(value: Any, declared: Input, notes: list[str]) -> np.ndarray:
    try:
        array = np.asarray(_detached(value))
        if array.dtype == object and declared.dtype != object:
            array = np.array(array.tolist())  # numbers, as from a table with mixed columns
    except Exception as error:  # the value's own __array__ may raise anything
        raise _refusal(declared, type(value).__name__, f"numpy cannot make an array of it: {error}") from None
    came = (
        type(value).__name__
        if array.dtype == object and not array.ndim
        else type_text(array.dtype, array.shape)
    )
    if problem := _shape_problem(array.shape, declared):
        raise _refusal(declared, came, problem)
    if declared.dtype == object:
        return _as_strings(array, declared, came)
    if (
        _is_untyped(array.dtype)
        and array.itemsize == declared.dtype.itemsize
        and declared.dtype.isbuiltin == 2
    ):
        notes.append(
            f"The input {declared.name!r} came as raw bytes, which were read as {declared.dtype.name}."
        )
        array = array.view(declared.dtype)  # numpy saves bfloat16 and its kin without their type
    if array.dtype.kind in "OUSTMm" or _is_untyped(array.dtype):
        raise _refusal(declared, came, "Pass numbers.")
    if array.dtype.name != declared.dtype.name:
        notes.append(
            f"The input {declared.name!r} was cast from {array.dtype.name} to {declared.dtype.name}."
        )
        array = _cast(array, declared, came)
    return np.asarray(array, declared.dtype, order="C")


def _detached(value: Any) -> Any:
    """numpy takes no torch tensor that needs a gradient, is on a GPU, or has a type that numpy lacks."""
    if isinstance(value, (list, tuple)) and value and hasattr(value[0], "detach"):
        return [_detached(item) for item in value]
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    name = str(value.dtype).removeprefix("torch.")
    return (
        value.float().numpy().astype(getattr(ml_dtypes, name))
        if name.startswith(("bfloat", "float8"))
        else value.numpy()
    )


def _is_untyped(dtype: np.dtype) -> bool:
    return dtype.name.startswith("void")


def _shape_problem(shape: tuple[int, ...], declared: Input) -> str | None:
    if declared.dims is None:
        return None
    if len(shape) != len(declared.dims):
        hint = "Is the batch axis missing?" if len(shape) == len(declared.dims) - 1 else "Reshape it."
        return f"Its rank must be {len(declared.dims)}, not {len(shape)}. {hint}"
    for axis, (dim, size) in enumerate(zip(declared.dims, shape, strict=True)):
        if isinstance(dim, int) and dim != size:
            return f"The model fixes axis {axis} at {dim}, not {size}: reshape, transpose or resize it."
    return None


def _as_strings(array: np.ndarray, declared: Input, came: str) -> np.ndarray:
    items = array.ravel().tolist()
    if not all(isinstance(item, (str, bytes)) for item in items):
        raise _refusal(declared, came if array.dtype != object else "other objects", "Pass strings.")
    try:
        texts = [item.decode("utf-8") if isinstance(item, bytes) else str(item) for item in items]
    except UnicodeDecodeError:
        raise _refusal(declared, "bytes that are not UTF-8", "Decode them first.") from None
    return np.array(texts, object).reshape(array.shape)


def _cast(array: np.ndarray, declared: Input, came: str) -> np.ndarray:
    dtype = declared.dtype
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise _refusal(declared, came, "Pass real numbers.")
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        # Not every pair of the narrow types has a direct cast.
        source = array.astype(np.float64) if array.dtype.isbuiltin == 2 else array
        result = source.astype(dtype)
        wide = result.astype(np.float64) if dtype.isbuiltin == 2 else result
        if is_float(array.dtype) and is_float(dtype):
            changed = np.isfinite(source) != np.isfinite(wide)
        else:
            # The first test catches a wrapped sign, the second a large integer rounded to a float.
            changed = (wide != source) | (wide.astype(source.dtype) != source)
    if changed.any():
        example = source[changed].flat[0]
        raise _refusal(declared, came, f"A cast would change the value {example}: pass values that fit.")
    return result
