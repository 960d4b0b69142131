"""The base of every target. A target is a description in the parent, and is rebuilt in a worker to run."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar

from onnxdbg.worker.job import Job

if TYPE_CHECKING:
    import onnx

    from onnxdbg.base.records import Cause
    from onnxdbg.worker.experiments import Experiments


class Target:
    """A converter. A subclass needs only `run`.

    `load` and `run` execute in a worker process, on a copy that has the instance's attributes. So keep options
    in `__init__`, and open sessions and connections in `load`.

    Attributes:
        precision: What float32 tensors are really computed in: "float32", "tf32", "float16" or "bfloat16".
        narrows: The dtypes that come back as another, such as `{"int64": "int32"}`. They are compared by value.
        whole_model_only: Whether it runs the user's own model and no other, so that no part can be tried.
        one_at_a_time: Whether runs must not overlap, as on a board. After a failure, a model that has worked is
            then run again, and if that fails too the device counts as lost.
        external_weights: Whether `run` finds large weights under `job.weights`, instead of in `job.model`.
    """

    name: str  # by default the class's, in lower case
    python: str = sys.executable
    install: ClassVar[str] = ""  # the command that installs the converter
    compiles_slowly: ClassVar[bool] = False  # and on one core, so that a second worker pays off
    crash_handler_can_hang: ClassVar[bool] = False  # so the worker removes it, and a crash is seen at once

    precision: str = "float32"
    narrows: Mapping[str, str] = MappingProxyType({})
    whole_model_only: bool = False
    one_at_a_time: bool = False
    external_weights: ClassVar[bool] = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not hasattr(cls, "name"):
            cls.name = cls.__name__.lower()

    def __init__(self, python: str | os.PathLike[str] | None = None) -> None:
        self.python = sys.executable if python is None else os.path.expanduser(os.fspath(python))  # noqa: PTH111 (keeps ./)

    def load(self) -> dict[str, Any]:
        """In the worker, before the first run: import the converter and describe it.

        May return `version`, `versions` (package -> release, for bug reports), `notes` (for the report),
        `precision`, `max_opset` and `max_ir_version`. An ImportError means that it is not installed; an
        OnnxdbgError refuses the options.
        """
        return {}

    def run(self, job: Job) -> Any:
        """In the worker: return the model's outputs, in order or by name.

        An exception is a finding, except that OnnxdbgError and ConnectionError stop the search and blame no node.
        """
        raise NotImplementedError

    def code(self, model: onnx.ModelProto | None = None) -> str:
        """Python for a reproducer, which defines `run(model, feeds)` as this target does it.

        Given the model, it may leave out what that one does not need. The default calls the target itself, so
        the script then needs onnxdbg.
        """
        from onnxdbg.worker.user_code import call_target

        return call_target(self)

    def find_cause(self, experiments: Experiments) -> Cause | None:
        """In the parent: the part of the converter that experiments on a finding's minimal case show to be at fault."""
        return None

    def __call__(self, model: onnx.ModelProto, feeds: Mapping[str, Any]) -> list[Any]:
        """Run one model in this process, as under a debugger."""
        from onnxdbg.worker.execution import run_here

        return run_here(self, model, feeds)

    def __repr__(self) -> str:
        shown = {
            k: v for k, v in vars(self).items() if v and k[0] != "_" and (k, v) != ("python", sys.executable)
        }
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"
