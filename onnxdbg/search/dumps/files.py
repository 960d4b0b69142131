"""The arrays that a dump holds, before anything is known of the model."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.inputs.tensor_files import RAW_SUFFIXES, read_numpy, read_proto

_PROTO_SUFFIXES = (".pb", ".tensorproto")  # the second is onnxruntime's, when it dumps its nodes
_SUFFIXES = (".npy", ".npz", *_PROTO_SUFFIXES, *RAW_SUFFIXES)
_FORMS = "Name an .npz file, or a folder of .npy, .pb or .raw files."


@dataclass(frozen=True, eq=False)
class Entry:
    """One array. It has either `read`, or is bytes with no header in the file `raw`."""

    label: str  # what the user sees: a path inside the folder, or a key
    name: str  # that, without the suffix
    read: Callable[[], Any] | None = None
    raw: Path | None = None
    is_verbatim: bool = False  # the name is from inside a file, so no file system has forced a change on it


def entries(path: Path) -> list[Entry]:
    if path.is_dir():
        files = [file for file in sorted(path.rglob("*")) if _holds_tensors(file, path)]
        found = [entry for file in files for entry in _entries_of(file, file.relative_to(path).as_posix())]
    else:
        found = _entries_of(path, path.name)
    if not found:
        raise OnnxdbgError(f"The dump {path} holds no tensor. {_FORMS}")
    return found


def _holds_tensors(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    return not hidden and file.suffix.lower() in _SUFFIXES and file.is_file()


def _entries_of(file: Path, label: str) -> list[Entry]:
    suffix = file.suffix.lower()
    # qnn-net-run, SNPE and ONNX keep each sample in a folder.
    name = re.sub(r"^(?:.*/)?(?:Result|test_data_set)_\d+/", "", label[: len(label) - len(suffix)])
    if suffix in RAW_SUFFIXES:
        return [Entry(label, name, raw=file)]
    if suffix == ".npy":
        return [Entry(label, name, functools.partial(_read, read_numpy, file))]
    if suffix in _PROTO_SUFFIXES:
        inside = _read(read_proto, file)[0]
        return [Entry(label, inside or name, lambda: _read(read_proto, file)[1], is_verbatim=bool(inside))]
    if suffix != ".npz":
        raise OnnxdbgError(f"The dump {file} is of no known kind. {_FORMS}")
    arrays = _read(read_numpy, file)
    if not isinstance(arrays, dict):
        return [Entry(label, name, lambda: arrays)]
    return [Entry(key, key, functools.partial(arrays.get, key), is_verbatim=True) for key in arrays]


def _read(reader: Callable[[Path], Any], file: Path) -> Any:
    try:
        return reader(file)
    except OnnxdbgError as error:
        raise OnnxdbgError(str(error).replace("inputs file", "dump")) from None
