"""Putting a case's files in a user's folder without losing any of the user's own.

The last line of report.md lists a digest of each file that was written. Only a file that still has its digest
is ever replaced or removed.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from onnxdbg.base.errors import OnnxdbgError, write_refusal
from onnxdbg.base.writing import check_writable, is_read

FOLDER = "test_data_set_0"
REPORT = "report.md"
NAMES = (REPORT, "model.onnx", "converted.onnx", "reproduce.py")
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
    for path in earlier_case(folder, reads):
        path.unlink()
    with contextlib.suppress(OSError):
        (folder / FOLDER).rmdir()
        folder.rmdir()


def earlier_case(folder: Path, reads: Sequence[str] = ()) -> list[Path]:
    """The files of the case that is already there. Refuses if anything else is in the way."""
    if folder.exists() and not folder.is_dir():
        raise OnnxdbgError(f"{folder} is a file. Name a folder for the case.")
    names = [*NAMES, *(f"{FOLDER}/{path.name}" for path in sorted((folder / FOLDER).glob("*put_*.pb")))]
    present = [name for name in names if os.path.lexists(folder / name)]
    report = (folder / REPORT).read_bytes() if (folder / REPORT).is_file() else b""
    text, _, signature = report.rpartition(_MARK)
    listed = re.fullmatch(rb"((?: [\w./]+=\w+)+) -->\n", signature)
    digests = dict(entry.split("=") for entry in listed[1].decode().split()) if listed else {}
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


def move_in(staging: Path, folder: Path, names: Iterable[str]) -> None:
    stale = earlier_case(folder)
    (folder / FOLDER).mkdir(exist_ok=True)
    for path in stale:
        path.unlink()
    for name in (REPORT, *names):
        (staging / name).replace(folder / name)
