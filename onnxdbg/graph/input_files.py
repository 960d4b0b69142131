"""Reading inputs from numpy's files and from ONNX's test layout. Nothing is ever unpickled."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxdbg.errors import OnnxdbgError
from onnxdbg.graph.read import LFS_POINTER, LFS_REMEDY, read_bytes
from onnxdbg.graph.signature import Input

FORMS = "Pass an .npz or .npy file, or a test_data_set_N folder."


def read_samples(path: Path, declared: Sequence[Input]) -> list[Any]:
    """Each sample is a dict by name, a list in graph order or one array."""
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises on a name that is too long)
        folders = _numbered(path.glob("test_data_set_*"), r"test_data_set_(\d+)") or [path]
        return [_read_data_set(folder, declared) for folder in folders]
    if path.suffix.lower() == ".pb":
        return [_read_protos([path], declared)]
    return [_read_numpy(path, declared)]


def _numbered(paths: Iterable[Path], pattern: str) -> list[Path]:
    found = {int(match[1]): path for path in paths if (match := re.fullmatch(pattern, path.name))}
    return [found[number] for number in sorted(found)]


def _read_numpy(path: Path, declared: Sequence[Input]) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except FileNotFoundError:
        raise OnnxdbgError(f"The inputs file {path} does not exist. {FORMS}") from None
    except (OSError, ValueError) as error:
        raise OnnxdbgError(f"Cannot read the inputs file {path}: {error}.") from None
    if start == LFS_POINTER:
        raise OnnxdbgError(f"{path} is a Git LFS pointer, not the inputs. {LFS_REMEDY}")
    if not start.startswith((b"PK", b"\x93NUMPY")):
        what = (
            "empty" if not start else "a pickle, which is never loaded" if start[0] == 0x80 else "not numpy's"
        )
        raise OnnxdbgError(f"The inputs file {path} is {what}. {FORMS}")
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            arrays = {name: loaded[name] for name in loaded.files}
    except Exception as error:  # numpy, zipfile, zlib and tokenize each raise their own
        if "allow_pickle" in str(error):
            raise OnnxdbgError(
                f"{path} holds pickled objects, which are never loaded. Save plain arrays with "
                "numpy.savez(path, **inputs), and strings with dtype=str."
            ) from None
        detail = "" if isinstance(error, zipfile.BadZipFile) else f" ({error})"
        raise OnnxdbgError(
            f"The inputs file {path} is truncated or damaged{detail}. Save it again."
        ) from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise OnnxdbgError(
            f"{path} is a zip archive that numpy did not write, perhaps by torch.save. {FORMS}"
        )
    unnamed = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
    if arrays and unnamed and not any(value.name in arrays for value in declared):
        return list(arrays.values())
    return arrays


def _read_data_set(folder: Path, declared: Sequence[Input]) -> dict[str, Any]:
    files = _numbered(folder.glob("input_*.pb"), r"input_(\d+)\.pb")
    if not files and not all(value.has_default for value in declared):
        raise OnnxdbgError(f"The folder {folder} has no input_0.pb. {FORMS}")
    return _read_protos(files, declared)


def _read_protos(files: Sequence[Path], declared: Sequence[Input]) -> dict[str, Any]:
    """By the names in the files where these are the model's, else by position."""
    by_name = {value.name: value for value in declared}
    fed = [value for value in declared if not value.has_default]
    slots = fed if len(files) <= len(fed) else declared
    if len(files) > len(slots):
        raise OnnxdbgError(
            f"{files[0].parent} has {len(files)} inputs, but the model takes {len(fed)}. Check the folder."
        )
    protos = [_parse(file, slot) for file, slot in zip(files, slots, strict=False)]
    names = [proto.name for proto in protos]
    if len(set(names)) < len(names) or not all(name in by_name for name in names):
        names = [slot.name for slot in slots]
    return {name: _to_value(proto, file) for name, proto, file in zip(names, protos, files, strict=False)}


def _parse(file: Path, slot: Input) -> Any:
    kind = onnx.OptionalProto if slot.optional else onnx.SequenceProto if slot.sequence else onnx.TensorProto
    data = read_bytes(file, "input")
    if data.startswith(LFS_POINTER):
        raise OnnxdbgError(f"{file} is a Git LFS pointer, not the input. {LFS_REMEDY}")
    try:
        return kind.FromString(data)
    except DecodeError:
        raise OnnxdbgError(f"{file} is truncated, or is not a {kind.__name__}. Save it again.") from None


def _to_value(proto: Any, file: Path) -> Any:
    if isinstance(proto, onnx.OptionalProto):
        held = [field for field in ("tensor_value", "sequence_value") if proto.HasField(field)]
        return _to_value(getattr(proto, held[0]), file) if held else None
    if isinstance(proto, onnx.SequenceProto):
        return [_to_value(tensor, file) for tensor in proto.tensor_values]
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        raise OnnxdbgError(
            f"{file} keeps its data in another file, which is not read. Save it with its data."
        )
    try:
        return numpy_helper.to_array(proto)
    except (KeyError, TypeError, ValueError) as error:
        raise OnnxdbgError(f"{file} does not hold a whole tensor ({error}). Save it again.") from None
