"""A temporary folder that lasts as long as anything refers to it, as does each file of values in it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxdbg.base import temporary
from onnxdbg.base.errors import write_refusal
from onnxdbg.base.store import Stored, write_values

_clear_up_once = functools.cache(temporary.remove_abandoned)


class Workspace:
    """Holds the models and tensors of one comparison."""

    def __init__(self) -> None:
        self.path = Path(tempfile.gettempdir(), temporary.unique_name()).absolute()
        self.remove = weakref.finalize(self, temporary.remove, self.path)
        self.task = self.path.name  # a repair's workspace takes that of its comparison
        self._numbers = itertools.count()
        _clear_up_once(self.path.parent)
        temporary.register(self.path)
        try:
            self.path.mkdir(mode=0o700)
        except OSError as error:
            raise write_refusal(error, f"temporary files to {self.path.parent}") from None

    def new_file(self, suffix: str) -> Path:
        return self.path / f"{next(self._numbers)}{suffix}"

    def store(self, values: Mapping[str, Any]) -> dict[str, Stored]:
        """Raises ResourceError rather than pass the disk limit."""
        file = self.new_file(".bin")
        return self.adopt(file, write_values(file, values))

    def adopt(self, file: Path, values: Mapping[str, Stored]) -> dict[str, Stored]:
        """The values that were written to `file`, which is now removed with the last of them."""
        holder = _FileHolder(file)
        return {name: _held(value, holder) for name, value in values.items()}

    def keep(self, value: Stored) -> Kept:
        return Kept(value, self)


class _FileHolder:
    def __init__(self, file: Path) -> None:
        weakref.finalize(self, _unlink, file, os.getpid())


def _held(value: Stored, holder: _FileHolder) -> Stored:
    items = value.items and tuple(_held(item, holder) for item in value.items)
    return Stored(
        value.path, value.dtype, value.shape, value.offset, value.nbytes, items, value.untyped, holder
    )


def _unlink(file: Path, owner: int) -> None:
    if owner == os.getpid():  # a forked child leaves its parent's reports alone
        with contextlib.suppress(OSError):
            file.unlink()


@dataclass(frozen=True)
class Kept:
    """A stored value that keeps its folder alive, so that a tensor may outlive its report."""

    value: Stored
    workspace: Workspace

    def read(self) -> Any:
        return self.value.read()

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemory, (self.read(),)  # the folder goes with this process


@dataclass(frozen=True, eq=False)
class InMemory:
    """What a stored value becomes in a pickle."""

    value: Any

    def read(self) -> Any:
        return self.value
