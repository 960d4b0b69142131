"""Keeping large weights on disk: finding a model's own files, or writing one."""

from __future__ import annotations

import math
import os
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import TensorProto, numpy_helper

from onnxdbg.base.disk import check_disk
from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.graph.model import (
    LFS_POINTER,
    LFS_REMEDY,
    ModelLocation,
    external_entries,
    external_tensors,
    sparse_tensors,
)

INLINE_BYTES = 4096
INLINE_INDEX_BYTES = 65536  # shape inference reads int64 vectors, such as the sizes of a wide Split
ALIGNMENT = 64
CHUNK_BYTES = 1 << 22
TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")


def locate_weights(proto: onnx.ModelProto, origin: ModelLocation | None) -> Path | None:
    """Check each external tensor, read in the small ones, and return the folder of the others."""
    files: dict[str, tuple[Path, int]] = {}

    def place(tensor: TensorProto) -> tuple[Path, int, int]:
        entries = external_entries(tensor)
        location = entries.get("location", "")
        if origin is None:
            raise OnnxdbgError(
                f"The model keeps the weights of {tensor.name!r} in the file {location!r}, which cannot "
                "be found from a model in memory. Pass the model's path, or load it with its external data."
            )
        if location not in files:
            files[location] = _find_file(location, origin)
        file, size = files[location]
        return file, *_span(tensor, entries, size)

    for sparse in sparse_tensors(proto):
        for tensor in (sparse.values, sparse.indices):
            if tensor.data_location == TensorProto.EXTERNAL:
                _read_in(tensor, *place(tensor))
    large = []
    for tensor in external_tensors(proto):
        file, offset, length = place(tensor)
        if _stays_inline(tensor, length):
            _read_in(tensor, file, offset, length)
        else:
            large.append((tensor, file, offset, length))
    if not large:
        return None
    folder = Path(os.path.commonpath({file.parent for _, file, _, _ in large}))
    for tensor, file, offset, length in large:
        _point(tensor, file.relative_to(folder).as_posix(), offset, length)
        # The user's files are read again whenever they are needed, and may be exported anew meanwhile.
        tensor.external_data.add(key="checksum", value=str(_crc(file, offset, length)))
    return folder


def move_weights_out(proto: onnx.ModelProto, scratch: Path) -> Path | None:
    """Write the main graph's large tensors to a new file in `scratch`."""
    large = [tensor for tensor in _movable(proto.graph) if not _stays_inline(tensor, tensor_bytes(tensor))]
    if not large:
        return None
    check_disk(sum(map(tensor_bytes, large)), scratch)
    path = scratch / f"weights-{uuid.uuid4().hex[:12]}.bin"
    try:
        with path.open("xb") as file:
            for tensor in large:
                data = _raw_bytes(tensor)
                file.write(bytes(-file.tell() % ALIGNMENT))
                _point(tensor, path.name, file.tell(), len(data))
                file.write(data)
    except OSError as error:
        path.unlink(missing_ok=True)
        raise ResourceError(
            f"Cannot write the model's weights to {scratch}: {error.strerror}. "
            "Free some disk space, or set TMPDIR to a larger disk."
        ) from None
    return scratch


def _movable(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        if node.op_type == "Constant":
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _stays_inline(tensor: TensorProto, length: int) -> bool:
    is_index = tensor.data_type == TensorProto.INT64 and len(tensor.dims) == 1
    return length <= (INLINE_INDEX_BYTES if is_index else INLINE_BYTES)


def tensor_bytes(tensor: TensorProto) -> int:
    if tensor.data_type == TensorProto.STRING:
        return 0  # strings have no raw form
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    except KeyError:
        raise OnnxdbgError(
            f"The tensor {tensor.name!r} has the type number {tensor.data_type}, which onnx "
            f"{onnx.__version__} does not know. Upgrade onnx, or export the model again."
        ) from None
    packed = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4": 4, "float6": 6}
    bits = packed.get(dtype.name.partition("_")[0], 8 * dtype.itemsize)
    return (math.prod(tensor.dims) * bits + 7) // 8


def _raw_bytes(tensor: TensorProto) -> bytes:
    try:
        data = tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    except ValueError:
        data = b""
    if len(data) != tensor_bytes(tensor):
        raise OnnxdbgError(
            f"The data of the tensor {tensor.name!r} does not fit its shape {list(tensor.dims)}. "
            "Export the model again, with its weights."
        )
    return data


def _point(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    for field in ("raw_data", "external_data", *TYPED_FIELDS):
        tensor.ClearField(field)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _read_in(tensor: TensorProto, path: Path, offset: int, length: int) -> None:
    with path.open("rb") as file:
        file.seek(offset)
        tensor.raw_data = file.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _crc(path: Path, offset: int, length: int) -> int:
    crc = 0
    with path.open("rb") as file:
        file.seek(offset)
        for start in range(0, length, CHUNK_BYTES):
            crc = zlib.crc32(file.read(min(CHUNK_BYTES, length - start)), crc)
    return crc


def _span(tensor: TensorProto, entries: dict[str, str], file_size: int) -> tuple[int, int]:
    length, offset = tensor_bytes(tensor), entries.get("offset") or "0"
    # Some writers give a length of 0 for "as long as it takes".
    if not offset.isdecimal() or length < 0 or entries.get("length", "") not in ("", "0", str(length)):
        raise OnnxdbgError(
            f"The tensor {tensor.name!r} takes {length} bytes, but its external data is described as "
            f"{entries}. Export the model again."
        )
    if int(offset) + length > file_size:
        raise OnnxdbgError(
            f"The weights file {entries['location']!r} is truncated, or belongs to another model: it has "
            f"{file_size:,} bytes, and {tensor.name!r} ends at {int(offset) + length:,}. "
            "Download or export it again."
        )
    return int(offset), length


def _find_file(location: str, origin: ModelLocation) -> tuple[Path, int]:
    """The real file and its size. A model must not get any file that it names into a report."""
    try:
        homes = [origin.folder.resolve()]
        if origin.file:
            homes.append(origin.file.resolve().parent)  # differs where the model is a link
        named = [home / location.replace("\\", "/") for home in homes]
        file = next((path for path in named if path.exists()), named[0]).resolve()
        if not any(file.is_relative_to(home) for home in (*homes, *_blob_folders(homes[0]))):
            raise OnnxdbgError(
                f"The model's weights {location!r} point outside its folder, to {file}, and are not read. "
                "Copy the real file beside the model, and give it a plain relative location."
            )
        if not file.is_file():
            raise OnnxdbgError(
                f"The model's weights file {location!r} is missing from {origin.folder}. "
                "Download or copy it there: the .onnx file holds only the graph."
            )
        with file.open("rb") as stream:
            if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                raise OnnxdbgError(f"The weights file {location!r} is a Git LFS pointer. {LFS_REMEDY}")
        return file, file.stat().st_size
    except (OSError, RuntimeError, ValueError) as error:  # the last two: a loop of links, a NUL in the name
        raise OnnxdbgError(f"Cannot read the model's weights file {location!r}: {error}.") from None


def _blob_folders(folder: Path) -> list[Path]:
    """Where a Hugging Face cache keeps the files of a snapshot: for one repository, or shared by all."""
    for parent in folder.parents:
        if parent.name == "snapshots" and "--" in parent.parent.name:
            return [parent.parent / "blobs", parent.parent.parent / "blobs"]
    return []
