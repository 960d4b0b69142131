"""The input_list.txt of Qualcomm's tools: a line for each sample, with `name:=path` or a path for each input."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.writing import expand
from onnxdbg.inputs.signature import Input, input_called
from onnxdbg.inputs.tensor_files import read_file

_ENTRY = re.compile(r"""(?:(?P<name>\S+?)\s*:=\s*)?(?:"(?P<quoted>[^"]*)"|(?P<bare>\S+))""")


def read_input_list(path: Path, declared: Sequence[Input]) -> list[Any]:
    try:
        text = read_file(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise OnnxdbgError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    samples = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith(("#", "%")):  # these two name the outputs to write
            try:
                samples.append(_read_line(line, path.parent, declared))
            except OnnxdbgError as error:
                raise OnnxdbgError(f"Line {number} of {path}: {error}") from None
    if not samples:
        raise OnnxdbgError(f"{path} lists no file. Write a line such as `x:=x.raw` for each sample.")
    return samples


def _read_line(line: str, folder: Path, declared: Sequence[Input]) -> Any:
    entries = [(match["name"], match["quoted"] or match["bare"] or "") for match in _ENTRY.finditer(line)]
    names = [name for name, _ in entries if name]
    files = [find_listed(written, folder) for _, written in entries]
    if not names:
        return files
    if len(names) < len(entries):
        raise OnnxdbgError("some files have a name and some have none. Write each as `name:=path`.")
    names = [input_called(name, declared) or name for name in names]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise OnnxdbgError(f"{repeated!r} is given twice. Put each sample on a line of its own.")
    return dict(zip(names, files, strict=True))


def find_listed(written: str, folder: Path) -> Path:
    """A file that another names: beside that one or, as Qualcomm's tools have it, from the current folder."""
    named = expand(written.replace("\\", "/"))
    found = [path for path in (folder / named, named) if os.path.isfile(path)]  # noqa: PTH113 (pathlib may raise)
    if not found:
        raise OnnxdbgError(
            f"there is no file {written[:300]!r} in {folder.absolute()} or in the current folder. "
            "Correct the path, and put it in double quotes if it has a space."
        )
    if not found[0].samefile(found[-1]):
        raise OnnxdbgError(
            f"{written!r} could be {found[0].absolute()} or {found[-1].absolute()}. "
            f"Run onnxdbg in {folder.absolute()}, or write the whole path."
        )
    return found[0]
