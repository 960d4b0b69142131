"""A case's folder: its layout, and putting its files there without losing any of the user's own.

The last line of report.md lists a digest of each file that was written. Only a file that still has its digest
is ever replaced or removed.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxdbg.base.errors import OnnxdbgError, write_refusal
from onnxdbg.base.interrupts import uninterrupted
from onnxdbg.base.records import Case
from onnxdbg.base.writing import check_writable, is_read

FOLDER = "test_data_set_0"
REPORT = "report.md"
SCRIPT = "reproduce.py"
PAGE = "index.html"  # few cases have one, so the user's own is in the way of those alone
NAMES = (REPORT, "model.onnx", "converted.onnx", SCRIPT)
_MARK = b"\n<!-- written by onnxdbg:"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def sign(report: str, staging: Path, names: Iterable[str]) -> bytes:
    text = report.encode("utf-8", "replace")
    digests = {REPORT: _digest(text), **{name: _digest((staging / name).read_bytes()) for name in names}}
    return (
        text + _MARK + "".join(f" {name}={digest}" for name, digest in digests.items()).encode() + b" -->\n"
    )


def check_folder(folder: Path, reads: Sequence[str] = (), also_written: Iterable[Path] = ()) -> None:
    """Refuse a folder that cannot take the cases of a report, before the search for them."""
    for path in also_written:
        if path.name in NAMES and path.parent.resolve() == folder.resolve():
            raise OnnxdbgError(f"{path} is one of the files of the case in {folder}. Choose another name.")
    try:
        for each in (folder, *further_folders(folder).values()):
            earlier_case(each, reads)
        check_writable(folder)
    except OSError as error:
        raise write_refusal(error, f"the case to {folder}") from None


def further_folders(folder: Path) -> dict[int, Path]:
    """Those of the second and later faults that are there, by number."""
    named = (re.fullmatch(r"fault-([2-9]|[1-9]\d+)", path.name) for path in folder.glob("fault-*"))
    return {int(match[1]): folder / match[0] for match in named if match}


def remove_case(folder: Path, reads: Sequence[str] = ()) -> None:
    """The user's own files stay, and with them the folder."""
    with uninterrupted():
        for path in reversed(_in_order(earlier_case(folder, reads))):
            path.unlink()
    with contextlib.suppress(OSError):
        (folder / FOLDER).rmdir()
        folder.rmdir()


def earlier_case(folder: Path, reads: Sequence[str] = (), *, with_page: bool = False) -> list[Path]:
    """The files of the case that is already there. Refuses if anything else is in the way."""
    if folder.exists() and not folder.is_dir():
        raise OnnxdbgError(f"{folder} is a file. Name a folder for the case.")
    names = [*NAMES, *(f"{FOLDER}/{path.name}" for path in sorted((folder / FOLDER).glob("*put_*.pb")))]
    report = (folder / REPORT).read_bytes() if (folder / REPORT).is_file() else b""
    text, _, signature = report.rpartition(_MARK)
    listed = re.fullmatch(rb"((?: [\w./]+=\w+)+) -->\n", signature)
    digests = dict(entry.split("=") for entry in listed[1].decode().split()) if listed else {}
    names += [PAGE] if with_page or PAGE in digests else []
    present = [name for name in names if os.path.lexists(folder / name)]
    for name in present:
        path = folder / name
        if is_read(path, reads):
            raise OnnxdbgError(
                f"{path} is a file that this run reads, so it is not overwritten. Choose another folder."
            )
        if not path.is_file() or digests.get(name) != _digest(text if name == REPORT else path.read_bytes()):
            raise OnnxdbgError(
                f"{path} is not from an earlier case, or has been edited since, so it is not overwritten. "
                "Choose another folder, or move the file."
            )
    return [folder / name for name in present]


def move_in(staging: Path, folder: Path, names: Sequence[str]) -> None:
    """Exchange the earlier case for the staged one. After any exception the earlier one is back."""
    earlier = reversed(_in_order(earlier_case(folder, with_page=PAGE in names)))
    moves = [(path, staging / f"earlier-{number}") for number, path in enumerate(earlier)]
    moves += [(staging / name, folder / name) for name in _in_order(map(Path, (REPORT, *names)))]
    begun = []
    with uninterrupted():
        try:
            (folder / FOLDER).mkdir(exist_ok=True)
            for source, destination in moves:
                begun.append((source, destination))
                source.replace(destination)
        except BaseException:
            for source, destination in reversed(begun):
                if not source.exists():
                    destination.replace(source)
            raise


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """Files come in this order and go in reverse, for a process that is killed between two of them.

    No file is then without the report that lists it as ours, and no script is without the rest of its case.
    """
    return sorted(paths, key=lambda path: (path.name != REPORT, path.name == SCRIPT))


class DataSet:
    """A case's values in ONNX's test layout."""

    def __init__(self, case: Case, graph: onnx.GraphProto) -> None:
        self.inputs = {name: source.read() for name, source in case.inputs.items()}
        self.outputs = {name: source.read() for name, source in case.expected.items()}
        self._optional = {v.name for v in (*graph.input, *graph.output) if v.type.HasField("optional_type")}

    @property
    def containers(self) -> dict[str, str]:
        """The kind of protobuf in each file that holds no plain tensor."""
        kinds = {file: self._kind(name, value) for file, name, value in self._entries()}
        return {file: kind.__name__ for file, kind in kinds.items() if kind is not onnx.TensorProto}

    def files(self) -> Iterator[tuple[str, bytes]]:
        for file, name, value in self._entries():
            yield f"{FOLDER}/{file}", _to_proto(self._kind(name, value), name, value).SerializeToString()

    def _entries(self) -> Iterator[tuple[str, str, Any]]:
        for role, values in (("input", self.inputs), ("output", self.outputs)):
            for index, (name, value) in enumerate(values.items()):
                yield f"{role}_{index}.pb", name, value

    def _kind(self, name: str, value: Any) -> type:
        if value is None or name in self._optional:
            return onnx.OptionalProto
        return onnx.SequenceProto if isinstance(value, list) else onnx.TensorProto


def _to_proto(kind: type, name: str, value: Any) -> Any:
    if kind is onnx.TensorProto:
        return numpy_helper.from_array(np.asarray(value), name)
    if kind is onnx.SequenceProto:
        return numpy_helper.from_list(value, name, onnx.SequenceProto.TENSOR)
    return numpy_helper.from_optional(value, name)
