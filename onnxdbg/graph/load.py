"""From whatever a user calls a model to a Model."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import size_text
from onnxdbg.base.writing import expand
from onnxdbg.graph import limits
from onnxdbg.graph.limits import TOO_DEEP, check_structure
from onnxdbg.graph.model import (
    LFS_POINTER,
    LFS_REMEDY,
    Model,
    ModelLocation,
    all_graphs,
    sparse_constants,
)
from onnxdbg.graph.order import sort_and_name
from onnxdbg.graph.weights import locate_weights, move_weights_out

MAX_PROTOBUF_BYTES = 2**31
LOOKALIKES = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or an .npz file. Export the model to ONNX",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\x89HDF": "an HDF5 file, such as a Keras model. Export the model to ONNX",
    b"\x93NUMPY": "a numpy array. Pass the model first and the inputs second",
    b"<!doctype html": "a web page. Download the raw file instead",
    b"<html": "a web page. Download the raw file instead",
}


def load_model(source: Any, scratch: Path, notes: list[str]) -> Model:
    """Read a path, bytes, a ModelProto or an onnx_ir.Model, and leave it as it is."""
    if isinstance(source, Model):  # as a repair hands it to its check
        return source
    proto, origin = read_source(source)
    if not proto.graph.output:
        raise OnnxdbgError(
            "The model has no outputs, so there is nothing to compare. Add one to graph.output."
        )
    if not proto.opset_import:
        raise OnnxdbgError(
            "The model imports no opset, so it may be truncated. Download or export it again, "
            "or set its opset_import."
        )
    check_structure(proto)
    weights = locate_weights(proto, origin)
    changes = []
    if count := _make_dense(proto):
        changes.append("its sparse tensors made dense")
        notes.append(
            f"Sparse tensors ({count}) were made dense, so the target was not tried on the sparse form."
        )
    if sort_and_name(proto):
        changes.append("its nodes sorted")
        notes.append(
            "The model's nodes were not in topological order, as ONNX requires, and were sorted. "
            "A converter may refuse the model as it is."
        )
    weights = weights or move_weights_out(proto, scratch)
    # Protobuf frees a cleared field only with its whole message.
    small = onnx.ModelProto()
    small.CopyFrom(proto)
    return Model(small, weights, tuple(changes))


def read_source(source: Any) -> tuple[onnx.ModelProto, ModelLocation | None]:
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        return proto, None
    if isinstance(source, (bytes, bytearray, memoryview)):
        return _parse_binary(bytes(source), "The model given as bytes"), None
    if isinstance(source, (str, os.PathLike)):
        path = expand(source)
        return _read_file(path), ModelLocation(path.absolute().parent, path.absolute())
    if type(source).__name__ == "ONNXProgram":  # what torch.onnx.export returns
        source = source.model
    if any(kind.__module__.partition(".")[0] == "onnx_ir" for kind in type(source).__mro__):
        import onnx_ir

        if isinstance(source, onnx_ir.Model):
            return _from_ir(source)
    raise OnnxdbgError(
        f"A model is a path, bytes, an onnx.ModelProto or an onnx_ir.Model, not {type(source).__name__}."
    )


def _read_bytes(path: Path) -> bytes:
    """The content of a user's file, or a refusal."""
    try:
        if path.is_file() and path.stat().st_size >= MAX_PROTOBUF_BYTES:
            raise OnnxdbgError(
                f"{path} is {size_text(path.stat().st_size)}, more than the 2 GB that an ONNX file holds. "
                "If it holds external weights, pass the .onnx file beside it."
            )
        return path.read_bytes()
    except FileNotFoundError:
        remedy = "It is a link whose target is gone." if path.is_symlink() else "Check the path."
        raise OnnxdbgError(f"The model file {path} does not exist. {remedy}") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OnnxdbgError(f"Cannot read the model file {str(path)[:300]}: {reason}.") from None


def _read_file(path: Path) -> onnx.ModelProto:
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises on a name that is too long)
        found = sorted([*path.glob("*.onnx"), *path.glob("*.onnxtxt"), *path.glob("onnx/*.onnx")])
        hint = f", such as {found[0]}" if found else ""
        raise OnnxdbgError(f"{path} is a folder. Pass the model's file{hint}.")
    data = _read_bytes(path)
    form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    if form in (None, "protobuf"):
        return _parse_binary(data, str(path))
    _refuse_lookalike(data, str(path))
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise OnnxdbgError(
            f"{path} is not UTF-8 text. Save it as UTF-8 or, if it is a binary model, name it .onnx."
        ) from None
    try:
        if form == "onnxtxt":
            return onnx.parser.parse_model(text)
        return onnx.load_model_from_string(text, format=form)
    except Exception as error:  # each of the parsers has its own, and the C++ one leaks others
        detail = error.args[0] if error.args else ""
        detail = detail.decode("utf-8", "replace") if isinstance(detail, bytes) else str(detail)
        raise OnnxdbgError(
            f"{path} is not a model in ONNX's {form} format. Mend it:\n{detail[:600]}"
        ) from None


def _refuse_lookalike(data: bytes, label: str) -> None:
    if not data:
        raise OnnxdbgError(f"{label} is empty. Download or export the model again.")
    if data.startswith(LFS_POINTER):
        raise OnnxdbgError(f"{label} is a Git LFS pointer, not the model. {LFS_REMEDY}")
    start = data[:64].lstrip().lower()
    for magic, what in LOOKALIKES.items():
        if start.startswith(magic.lower()):
            raise OnnxdbgError(f"{label} is not an ONNX model: it is {what}.")
    if data[4:8] == b"ORTM":
        raise OnnxdbgError(
            f"{label} is in onnxruntime's own format. Pass the .onnx file that it was made from."
        )


def _parse_binary(data: bytes, label: str) -> onnx.ModelProto:
    _refuse_lookalike(data, label)
    try:
        proto = onnx.ModelProto.FromString(data)
        if proto.HasField("graph"):
            return proto
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise OnnxdbgError(TOO_DEEP) from None
    if data.startswith(b"\x08"):  # the tag of ir_version, which every writer puts first
        raise OnnxdbgError(
            f"{label} is truncated or damaged: it starts as an ONNX model, but its {size_text(len(data))} do "
            "not hold a whole one. Download or export it again."
        )
    hint = "If it is ONNX's text format, name it .onnxtxt." if b"ir_version" in data[:200] else ""
    raise OnnxdbgError(f"{label} is not an ONNX model. {hint or 'Pass the .onnx file that was exported.'}")


def _from_ir(model: Any) -> tuple[onnx.ModelProto, ModelLocation | None]:
    import onnx_ir

    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    for graph in (model.graph, *model.functions.values()):
        for node in onnx_ir.traversal.RecursiveGraphIterator(graph):
            tensors += [attribute.value for attribute in node.attributes.values()]
    folders = {Path(t.base_dir).absolute() for t in tensors if isinstance(t, onnx_ir.ExternalTensor)}
    if len(folders) > 1:
        raise OnnxdbgError(
            "The model's external weights lie in several folders. "
            "Save it with onnx_ir.save(model, path, external_data=...) and pass the path."
        )
    try:
        proto = onnx_ir.to_proto(model)
    except Exception as error:
        raise OnnxdbgError(f"onnx_ir cannot write this model as ONNX: {error.__cause__ or error}") from None
    return proto, ModelLocation(folders.pop()) if folders else None


def _make_dense(proto: onnx.ModelProto) -> int:
    """Make sparse initializers and constants dense, in place, and count them."""
    constants = sparse_constants(proto)
    count = len(constants)
    for graph in all_graphs(proto):
        count += len(graph.sparse_initializer)
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for attribute in constants:
        attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    return count


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    try:
        values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        size = math.prod(shape) * values.itemsize
        if size >= limits.MAX_GENERATED_BYTES:
            raise OnnxdbgError(
                f"The sparse tensor {name!r} would take {size_text(size)} when dense, and the limit "
                f"is {size_text(limits.MAX_GENERATED_BYTES)}. Store it dense, as external data."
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
