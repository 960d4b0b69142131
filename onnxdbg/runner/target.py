"""The base of every target. A target is a description in the parent, and is rebuilt in a worker to run."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from onnxdbg.runner.job import Job

if TYPE_CHECKING:
    import onnx


class Target:
    """Public attributes cross to the worker: as JSON where they can, else by cloudpickle."""

    name: str
    install: ClassVar[str] = ""  # the command that installs the converter
    compiles_slowly: ClassVar[bool] = False  # and on one core, so that a second worker pays off

    def __init__(self, python: str | os.PathLike[str] | None = None) -> None:
        self.python = sys.executable if python is None else os.fspath(python)

    def load(self) -> dict[str, Any]:
        """In the worker: import the converter and describe it.

        Returns `version` and `versions` (package -> release, for bug reports), and optionally `precision`,
        `max_opset` and `max_ir_version`. An ImportError means that it is not installed; an OnnxdbgError
        refuses the options.
        """
        raise NotImplementedError

    def run(self, job: Job) -> Sequence[Any]:
        """In the worker: return the model's outputs in order. Any exception but OnnxdbgError is a finding."""
        raise NotImplementedError

    def code(self, model: onnx.ModelProto | None = None) -> str:
        """Short Python, free of onnxdbg, that defines `run(model, feeds)` as this target does it.

        Given the model, it leaves out what that one does not need.
        """
        raise NotImplementedError

    def __repr__(self) -> str:
        shown = {k: v for k, v in vars(self).items() if v and (k, v) != ("python", sys.executable)}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"
