"""Writing a repaired model, with large weights beside it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import onnx

from onnxdbg.base.writing import FileKind, check_destination, expand, writing
from onnxdbg.graph.load import model_files
from onnxdbg.graph.model import Model, all_tensors, external_entries

MARK = "onnxdbg.repair"
MOST_INLINE_BYTES = 128 << 20
SMALL_TENSOR_BYTES = 65536
ALIGNMENT = 64
HEADER = b"Weights of a model that onnxdbg repaired\n"

MODEL = FileKind("repaired model", "repaired.onnx", lambda file: MARK.encode() in file.read())
WEIGHTS = FileKind("weights file", "repaired.onnx", lambda file: file.read(len(HEADER)) == HEADER)


def check_model_destination(path: str | os.PathLike[str], reads: Iterable[str]) -> None:
    check_destination(path, MODEL, reads)


def save_model(model: Model, path: str | os.PathLike[str], reads: list[str]) -> Path:
    path = expand(path)
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    if all(entry.key != MARK for entry in proto.metadata_props):
        proto.metadata_props.add(key=MARK, value="Written by onnxdbg repair")
    form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"
    size = model.weight_bytes() + sum(len(tensor.raw_data) for tensor in all_tensors(proto))
    if form != "protobuf" or size <= MOST_INLINE_BYTES:
        data = onnx.serialization.registry.get(form).serialize_proto(
            Model(proto, model.weights).with_weights()
        )
        with writing(path, MODEL, reads) as file:
            file.write(data)
        return path
    beside = path.with_name(f"{path.name}.data")
    reads = [*reads, *(name for read in reads if read.endswith(".onnx") for name in model_files(read))]
    with writing(path, MODEL, reads) as file, writing(beside, WEIGHTS, reads) as weights:
        _move_weights(proto, model.weights, weights, beside.name)
        file.write(proto.SerializeToString())
    return path


def _move_weights(proto: onnx.ModelProto, folder: Path | None, file: BinaryIO, location: str) -> None:
    file.write(HEADER)
    for tensor in all_tensors(proto):
        data = tensor.raw_data
        if folder and tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = external_entries(tensor)
            with (folder / entries["location"]).open("rb") as source:
                source.seek(int(entries["offset"]))
                data = source.read(int(entries["length"]))
        elif len(data) <= SMALL_TENSOR_BYTES:
            continue
        file.write(bytes(-file.tell() % ALIGNMENT))
        tensor.raw_data = b""
        onnx.external_data_helper.set_external_data(tensor, location, file.tell(), len(data))
        tensor.ClearField("raw_data")
        file.write(data)
