"""Putting a case's files in a user's folder without losing any of the user's own.

The last line of report.md lists a digest of each file that was written. Only a file that still has its digest
is ever replaced or removed.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from onnxdbg.errors import OnnxdbgError
from onnxdbg.reproduce.data_set import FOLDER

REPORT = "report.md"
_MARK = b"\n<!-- written by onnxdbg:"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def sign(report: str, staging: Path, names: Iterable[str]) -> bytes:
    text = report.encode("utf-8", "replace")
    digests = {REPORT: _digest(text), **{name: _digest((staging / name).read_bytes()) for name in names}}
    return (
        text + _MARK + "".join(f" {name}={digest}" for name, digest in digests.items()).encode() + b" -->\n"
    )


def earlier_case(folder: Path) -> list[Path]:
    """The files of the case that is already there. Refuses if anything else is in the way."""
    names = [REPORT, "model.onnx", "converted.onnx", "reproduce.py"]
    names += [f"{FOLDER}/{path.name}" for path in sorted((folder / FOLDER).glob("*put_*.pb"))]
    present = [name for name in names if os.path.lexists(folder / name)]
    report = (folder / REPORT).read_bytes() if (folder / REPORT).is_file() else b""
    text, _, signature = report.rpartition(_MARK)
    listed = re.fullmatch(rb"((?: [\w./]+=\w+)+) -->\n", signature)
    digests = dict(entry.split("=") for entry in listed[1].decode().split()) if listed else {}
    for name in present:
        path = folder / name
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
