"""The one way in which onnxdbg writes a user's file: whole or not at all, and never over someone else's.

    with writing(path, PAGE, reads) as file:
        file.write(data)

A command calls `check_destination` before its long work too.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from onnxdbg.base.errors import OnnxdbgError, write_refusal
from onnxdbg.base.phrases import printable, size_text
from onnxdbg.base.temporary import partial_path, remove_abandoned

PathLike = str | os.PathLike[str]
INPUT_SUFFIXES = (".pb", ".npy", ".raw", ".bin")  # of the files that are read from a folder
LONGEST_PATH = 4096


@dataclass(frozen=True)
class FileKind:
    """A kind of file that onnxdbg writes. Only a file of the same kind may be replaced."""

    noun: str
    example: str  # a name to suggest
    recognises: Callable[[BinaryIO], bool]  # is given an existing file, open at its start
    objection: Callable[[Path], str | None] = lambda path: None  # to replacing a file that it recognises


if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # before Python 3.12, Path itself cannot be subclassed


class Written(_Path):
    """The path that a writer returns. In a notebook it shows what was written there, as the command does."""

    description = ""

    def __repr__(self) -> str:
        return self.description or repr(Path(self))


def written(path: PathLike, noun: str, holds: str, size: int) -> Written:
    """`holds` names the weights and the inputs in the file."""
    result = Written(expand(path))
    result.description = printable(f"Wrote {noun} to {result} ({size_text(size)}). It holds {holds}")
    return result


def _is_page(file: BinaryIO) -> bool:
    return file.read(15) == b"<!DOCTYPE html>" and b"Written by onnxdbg" in file.read()


def _is_saved_report(file: BinaryIO) -> bool:
    start = file.read(38)  # a zip archive's first header and the member's name, which survive a truncation
    return start.startswith(b"PK") and start.endswith(b"data.bin")


PAGE = FileKind("page", "report.html", _is_page)
SAVED_REPORT = FileKind("report", "report.onnxdbg", _is_saved_report)
JUNIT = FileKind("JUnit file", "onnxdbg.xml", lambda file: b'<testsuites name="onnxdbg"' in file.read(200))


def expand(path: PathLike) -> Path:
    """With `~` expanded, which a shell does not do in `--html=~/report.html`."""
    return Path(os.path.expanduser(os.fsdecode(path)))  # noqa: PTH111 (pathlib raises on an unknown user)


def file_path(path: PathLike) -> Path:
    """Refuse "new/folder/", of which Path would make a file named "folder"."""
    if (text := os.fsdecode(path)).endswith(("/", os.sep)):
        raise OnnxdbgError(f"{text} is a folder. Add the name of the file to write.")
    return expand(path)


def paths_in(*arguments: Any) -> list[str]:
    """The existing files and folders that arguments such as `model` and `inputs` name, as real paths."""
    found = []
    for argument in arguments:
        if isinstance(argument, (str, os.PathLike)):
            if len(os.fspath(argument)) < LONGEST_PATH and os.path.exists(path := expand(argument)):  # noqa: PTH110
                found.append(os.path.realpath(path))
        elif isinstance(argument, dict):
            found += paths_in(*argument.values())
        elif isinstance(argument, (list, tuple)) and argument and not isinstance(argument[0], (int, float)):
            found += paths_in(*argument)
    return found


def is_read(path: Path, reads: Iterable[PathLike]) -> bool:
    """Whether the file is one of `reads` under any name, or an input in a folder that is."""
    real = Path(os.path.realpath(path))
    folders = real.parents[: 2 if real.parent.name.startswith("test_data_set_") else 1]
    for read in map(expand, reads):
        with contextlib.suppress(OSError):
            if real.samefile(read) or (real.suffix in INPUT_SUFFIXES and read.resolve() in folders):
                return True
    return False


def check_destination(path: PathLike, kind: FileKind, reads: Iterable[PathLike] = ()) -> Path:
    """Refuse a place where writing would fail or lose something. `reads` are the files that the run reads."""
    path = expand(path)
    advice = f'Write the {kind.noun} under another name, such as "{kind.example}".'
    try:
        if path.is_dir():
            raise OnnxdbgError(f"{path} is a folder. {advice}")
        if _is_stream(path):
            return path
        if path.exists():
            if is_read(path, reads):
                raise OnnxdbgError(
                    f"{path} is a file that this run reads, so it is not overwritten. {advice}"
                )
            with path.open("r+b") as file:  # which also fails on a file that is protected from writing
                if path.stat().st_size and not kind.recognises(file):
                    raise OnnxdbgError(
                        f"{path} is a file of another kind, not a {kind.noun} from onnxdbg, so it is not "
                        f"overwritten. {advice}"
                    )
            if path.stat().st_size and (objection := kind.objection(path)):
                raise OnnxdbgError(
                    f"{path} {objection}, so it is not overwritten. Move it, or choose another name."
                )
        check_writable(Path(os.path.realpath(path)).parent)
    except OSError as error:
        raise write_refusal(error, f"the {kind.noun} to {path}") from None
    return path


def check_writable(folder: Path) -> None:
    """Raise OSError unless a file can be made in the folder, or in its nearest parent that exists."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    with partial_path(nearest) as trial:
        trial.touch(exist_ok=False)


def check_distinct(destinations: Mapping[str, PathLike | None]) -> None:
    """Refuse two options, such as --html and --save, that name one place."""
    seen: dict[str, str] = {}
    for option, path in destinations.items():
        if path and not _is_stream(expand(path)):
            # Without case, which macOS and Windows ignore.
            other = seen.setdefault(os.path.realpath(expand(path)).casefold(), option)
            if other != option:
                raise OnnxdbgError(f"{other} and {option} both name {path}. Give each a name of its own.")


@contextlib.contextmanager
def writing(path: PathLike, kind: FileKind, reads: Iterable[PathLike] = ()) -> Iterator[BinaryIO]:
    """An open file that takes the place of `path` once the block has ended without an exception."""
    path, reads = expand(path), list(reads)
    real = Path(os.path.realpath(path))
    before = _version(real)
    check_destination(path, kind, reads)
    try:
        if _is_stream(path):
            with path.open("wb") as file:
                yield file
            return
        real.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(real.parent)
        with partial_path(real.parent) as partial:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if _version(real) != before:  # a large file takes long, and its owner may not have waited
                check_destination(path, kind, reads)
            if real.exists():
                shutil.copymode(real, partial)
            partial.replace(real)
    except OSError as error:
        raise write_refusal(error, f"the {kind.noun} to {path}") from None


def _version(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_stream(path: Path) -> bool:
    """Such as /dev/null or a pipe, which holds nothing to lose and cannot be replaced."""
    try:
        return path.is_char_device() or path.is_fifo()
    except OSError:
        return False
