"""A temporary folder that lasts as long as anything refers to it."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxdbg.base.store import Stored, write_values


class Workspace:
    """Holds the models and tensors of one comparison."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="onnxdbg-"))
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())
        self._numbers = itertools.count()

    def new_file(self, suffix: str) -> Path:
        return self.path / f"{next(self._numbers)}{suffix}"

    def store(self, values: Mapping[str, Any]) -> dict[str, Stored]:
        return write_values(self.new_file(".bin"), values)

    def keep(self, value: Stored) -> Kept:
        return Kept(value, self)


def _remove(path: Path, owner: int) -> None:
    if owner == os.getpid():  # a forked child leaves its parent's reports alone
        shutil.rmtree(path, ignore_errors=True)


@dataclass(frozen=True)
class Kept:
    """A stored value that keeps its folder alive, so that a tensor may outlive its report."""

    value: Stored
    workspace: Workspace

    def read(self) -> Any:
        return self.value.read()
