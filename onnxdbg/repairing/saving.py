"""Writing a repaired model, with large weights beside it.

Each save gives its weights a name of their own, so the one rename of the model's file changes graph and weights
together. The model carries a digest of itself, and that name one of the weights, by which an owner's edit is seen.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import onnx

from onnxdbg.base.temporary import partial_path
from onnxdbg.base.writing import FileKind, check_destination, file_path, writing, written
from onnxdbg.graph.model import Model, all_tensors, external_tensors, read_weights

MARK = "onnxdbg.repair"
MOST_INLINE_BYTES = 128 << 20
SMALL_TENSOR_BYTES = 65536
ALIGNMENT = 64
UNSIGNED = "Written by onnxdbg repair, sha256 " + "0" * 64
_SIGNATURE = re.compile(UNSIGNED.replace("0" * 64, "([0-9a-f]{64})").encode())
_WEIGHTS_ENDING = re.compile(r"\.(?P<digest>[0-9a-f]{12})-[0-9a-f]{8}\.data$")


def _objection(path: Path) -> str | None:
    data = path.read_bytes()
    signature = _SIGNATURE.search(data)
    if signature is None:
        return "is a repair without a digest, as earlier releases wrote, and may have been edited"
    unsigned = data.replace(signature[0], UNSIGNED.encode(), 1)
    if hashlib.sha256(unsigned).hexdigest().encode() != signature[1]:
        return "has been edited since it was saved"
    edited = [file for file in _weights_files(path.parent) if _names(data, file) and not _is_as_saved(file)]
    return f"has weights that were edited since it was saved, in {edited[0].name}" if edited else None


MODEL = FileKind("repaired model", "repaired.onnx", lambda file: MARK.encode() in file.read(), _objection)


def check_model_destination(path: str | os.PathLike[str], reads: Iterable[str]) -> None:
    check_destination(path, MODEL, reads)


def save_model(model: Model, path: str | os.PathLike[str], reads: list[str]) -> Path:
    path = file_path(path)
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    others = [entry for entry in model.proto.metadata_props if entry.key != MARK]
    del proto.metadata_props[:]
    proto.metadata_props.extend([*others, onnx.StringStringEntryProto(key=MARK, value=UNSIGNED)])
    form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"
    weight_bytes = model.weight_bytes() + sum(len(tensor.raw_data) for tensor in all_tensors(proto))
    holds = "all of the model's weights"
    try:
        with writing(path, MODEL, reads) as file:
            if form != "protobuf" or weight_bytes <= MOST_INLINE_BYTES:
                read_weights(proto, model.weights)
                size = file.write(_signed(onnx.serialization.registry.get(form).serialize_proto(proto)))
            else:
                beside, size = _write_with_weights_beside(proto, model.weights, file, path)
                holds += f", the large ones in {beside.name}, which must stay beside it,"
    finally:
        with contextlib.suppress(OSError):
            _remove_unused_weights(path)
    return written(path, "the repaired model", f"{holds} and none of your samples.", size)


def _signed(data: bytes) -> bytes:
    signature = UNSIGNED.replace("0" * 64, hashlib.sha256(data).hexdigest())
    return data.replace(UNSIGNED.encode(), signature.encode(), 1)


def _write_with_weights_beside(
    proto: onnx.ModelProto, folder: Path | None, file: BinaryIO, path: Path
) -> tuple[Path, int]:
    """Returns the weights' file, and the size of both."""
    with partial_path(path.parent) as partial:
        digest = hashlib.sha256()
        with partial.open("xb") as weights:
            for data in _taken_weights(proto, folder):
                weights.write(data)
                digest.update(data)
            weights.flush()
            os.fsync(weights.fileno())
        beside = path.with_name(f"{path.name}.{digest.hexdigest()[:12]}-{os.urandom(4).hex()}.data")
        for tensor in external_tensors(proto):
            tensor.external_data.add(key="location", value=beside.name)
        size = file.write(_signed(proto.SerializeToString())) + partial.stat().st_size
        file.flush()  # another save must find the weights named as soon as it finds them
        partial.replace(beside)
    return beside, size


def _taken_weights(proto: onnx.ModelProto, folder: Path | None) -> Iterator[bytes]:
    """The content of the weights' file. Each large tensor is left with its offset and length in it."""
    offset = 0
    for tensor in all_tensors(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            holder = onnx.ModelProto(graph=onnx.GraphProto(initializer=[tensor]))
            read_weights(holder, folder)
            data = holder.graph.initializer[0].raw_data
        elif len(data := tensor.raw_data) <= SMALL_TENSOR_BYTES:
            continue
        tensor.ClearField("raw_data")
        tensor.ClearField("external_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="offset", value=str(offset))
        tensor.external_data.add(key="length", value=str(len(data)))
        padding = bytes(-len(data) % ALIGNMENT)
        yield from (data, padding)
        offset += len(data) + len(padding)


def _remove_unused_weights(path: Path) -> None:
    """Those of earlier saves to this path that nothing beside it names: no copy of a model, and no save under way."""
    unused = [file for file in _weights_files(path.parent) if _WEIGHTS_ENDING.sub("", file.name) == path.name]
    # A save under way is a partial file and then a model, so they are read in this order.
    for is_partial in (True, False):
        for other in list(path.parent.iterdir()) if unused else ():
            is_model = other.name.startswith(path.stem) or ".onnx" in other.name.lower()
            wanted = other.suffix == ".part" if is_partial else is_model and other.suffix != ".data"
            with contextlib.suppress(FileNotFoundError):
                if (
                    unused
                    and wanted
                    and other.is_file()
                    and other.stat().st_size < onnx.checker.MAXIMUM_PROTOBUF
                ):
                    data = other.read_bytes()
                    unused = [file for file in unused if not _names(data, file)]
    for file in filter(_is_as_saved, unused):
        file.unlink(missing_ok=True)


def _weights_files(folder: Path) -> list[Path]:
    return [file for file in folder.glob("*.data") if _WEIGHTS_ENDING.search(file.name)]


def _names(model: bytes, weights: Path) -> bool:
    return os.fsencode(weights.name) in model


def _is_as_saved(weights: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), weights.open("rb") as file:
        return f".{hashlib.file_digest(file, 'sha256').hexdigest()[:12]}-" in weights.name
    return True  # another save has just removed them
