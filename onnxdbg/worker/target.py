"""The base of every target. A target is a description in the parent, and is rebuilt in a worker to run."""

from __future__ import annotations

import copy
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.worker.execution import Conversion, Converted, Job, load
from onnxdbg.worker.user_code import call_target

if TYPE_CHECKING:
    import onnx

    from onnxdbg.base.records import Cause, Finding
    from onnxdbg.base.store import Stored
    from onnxdbg.worker.environments import Environment
    from onnxdbg.worker.outcome import Outcome


@dataclass(frozen=True)
class Symptom:
    """What a repair knows of a fault that no edit has cured."""

    kind: str  # a finding's, or "fallback"
    cause: Cause | None
    precision: str  # what the target computes in
    ops: Sequence[str]  # the operators at fault
    on_cpu: Sequence[str]  # those that an earlier setting has moved to the CPU

    @property
    def is_a_nodes_fault(self) -> bool:
        return self.kind not in ("accuracy", "fallback")


@dataclass(frozen=True)
class Setting:
    """Keywords of a target's class, and the target that has them."""

    options: dict[str, Any]
    target: Target
    left_to_cpu: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        target: Target,
        options: dict[str, Any],
        table: str | None = None,
        left_to_cpu: Sequence[str] = (),
    ) -> Setting:
        """`options` are attributes of the target, or entries of its attribute `table`."""
        changed = copy.copy(target)
        vars(changed).update({table: {**getattr(target, table), **options}} if table else options)
        return cls(options, changed, left_to_cpu)


@dataclass
class Observation:
    """How one experiment ended. One that is neither `right` nor `faulty` went wrong in some other way."""

    outcome: Outcome
    right: bool  # it gave the expected outputs
    faulty: bool  # it went wrong as the finding does


class Experiments(Protocol):
    """What `Target.find_cause` works with: it runs variants of one finding's minimal case."""

    finding: Finding
    model: onnx.ModelProto
    expected: dict[str, Stored]

    def run(self, function: Callable[..., Any], *, until: str | None = None, **arguments: Any) -> Observation:
        """Call `function(target, job, **arguments)` in the worker, in place of `target.run(job)`.

        It is a function at the top of a module, and its arguments are JSON data. It may write to `job.observed`.
        """

    def on_reference(self, model: onnx.ModelProto) -> Outcome:
        """Run a changed copy of the case on the reference."""

    def agree(self, first: Outcome, second: Outcome) -> bool:
        """Whether two runs gave the same outputs, rounding aside."""


class Target:
    """A converter. A subclass needs only `convert`, or else `run`.

    These and `load` execute in a worker process, on a copy that has the instance's attributes. So keep options
    in `__init__`, and open sessions and connections in `load`.

    Attributes:
        precision: What float32 tensors are really computed in: "float32", "tf32", "float16" or "bfloat16".
        narrows: The dtypes that come back as another, such as `{"int64": "int32"}`. They are compared by value.
        whole_model_only: Whether it runs the user's own model and no other, so that no part can be tried.
        one_at_a_time: Whether runs must not overlap, as on a board. After a failure, a model that has worked is
            then run again, and if that fails too the device counts as lost.
        shareable: The names of attributes and globals whose values a reproducer may hold, whatever they are.
        dynamic: Whether what `convert` returns takes inputs of other shapes than those of `job.feeds`. With
            None it does so only on the axes in `job.symbolic`.
        external_weights: Whether the job has large weights under `job.weights`, instead of in `job.model`.
    """

    name: str  # by default the class's, in lower case
    python: str = sys.executable
    install: ClassVar[str] = ""  # the command that installs the converter
    aliases: ClassVar[Sequence[str]] = ()  # other names for `target=`
    folders: ClassVar[Sequence[str]] = ()  # of packages, such as "tvm/relax", that show it to be installed
    distributions: ClassVar[Sequence[str]] = ()  # the names under which the converter is published
    environment: ClassVar[Environment | None] = None  # what `onnxdbg targets --install` makes for it
    reasons_in_log: ClassVar[str] = ""  # a pattern whose group finds them, if its exceptions give none
    compiles_slowly: ClassVar[bool] = False  # so a search makes few conversions, and two at a time
    crash_handler_can_hang: ClassVar[bool] = False  # so the worker removes it, and a crash is seen at once

    precision: str = "float32"
    narrows: Mapping[str, str] = MappingProxyType({})
    whole_model_only: bool = False
    one_at_a_time: bool = False
    shareable: Sequence[str] = ()
    dynamic: bool | None = False
    external_weights: ClassVar[bool] = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not hasattr(cls, "name"):
            cls.name = cls.__name__.lower()

    def __init__(self, python: str | os.PathLike[str] | None = None) -> None:
        if python is None and self.environment:
            python = self.environment.unless_installed(self.folders)
        self.python = sys.executable if python is None else os.path.expanduser(os.fspath(python))  # noqa: PTH111 (keeps ./)

    def load(self) -> dict[str, Any]:
        """In the worker, before the first run: import the converter and describe it.

        May return `version`, `versions` (package -> release, for bug reports), `notes` (for the report),
        `precision`, `max_opset` and `max_ir_version`. An ImportError means that it is not installed; an
        OnnxdbgError refuses the options.
        """
        return {}

    def convert(self, job: Job) -> Converted:
        """In the worker: convert `job.model`, and return a function from feeds to the outputs, in order or by name.

        An exception is a finding, except that OnnxdbgError and ConnectionError stop the search and blame no node.
        """
        raise OnnxdbgError(
            f"The target {self.name!r} does nothing. Give its class a method convert(self, job) or run(self, job)."
        )

    def run(self, job: Job) -> Any:
        """In the worker: convert `job.model` and run it on `job.feeds`."""
        feeds, converted = dict(job.feeds), self.convert(job)
        job.enter("run")
        return converted(feeds)

    @property
    def converts_once(self) -> bool:
        """Whether one conversion serves many runs. A class with a `run` of its own is always called through that."""
        return type(self).run is Target.run

    def symbolic_axes(self, model: onnx.ModelProto | None) -> dict[str, list[int]]:
        """By input, the axes to keep symbolic under `dynamic=None`: those on which the samples differ."""
        if self.dynamic is not None or model is None:
            return {}
        from onnxdbg.graph.model import varying_inputs

        return varying_inputs(model)

    def code(self, model: onnx.ModelProto | None = None) -> str:
        """Python for a reproducer, which defines `run(model, feeds)` as this target does it.

        Given the model, it may leave out what that one does not need. The default calls the target itself, so
        the script then needs onnxdbg.
        """
        return call_target(self, model)

    def page(self, model: onnx.ModelProto) -> str | None:
        """HTML for a reproducer's folder, which shows the case in a browser."""
        return None

    def find_cause(self, experiments: Experiments) -> Cause | None:
        """In the parent: the part of the converter that experiments on a finding's minimal case show to be at fault."""
        return None

    def options_to_try(self, symptom: Symptom) -> Iterable[Setting]:
        """In the parent: the options that might cure a fault, the narrowest first. A repair tries each."""
        return ()

    @classmethod
    def is_installed(cls, found: Mapping[str, str | None]) -> bool:
        """`found` has the place of each built-in target's `folders` in some interpreter, or None."""
        return all(found[folder] for folder in ("onnx", *cls.folders))

    @classmethod
    def release(cls, releases: Mapping[str, str]) -> str | None:
        """Its version, given that of each Python package in some interpreter."""
        return next((releases[each] for each in cls.distributions if each in releases), None)

    @classmethod
    def damage(cls, python: str, found: Mapping[str, str | None]) -> str | None:
        """What is wrong with the converter's installation in that interpreter, and how to mend it."""
        return None

    def __call__(self, model: onnx.ModelProto, feeds: Mapping[str, Any]) -> list[Any]:
        """Run one model in this process, as under a debugger."""
        target = copy.copy(self)  # loading leaves things in it that cannot go to a worker
        with tempfile.TemporaryDirectory() as scratch:
            job = Job(copy.deepcopy(model), None, {}, Path(scratch))
            outputs = Conversion(target, load(target), job).run(copy.deepcopy(dict(feeds)))
        return [outputs[output.name] for output in model.graph.output]

    def __repr__(self) -> str:
        shown = {
            k: v for k, v in vars(self).items() if v and k[0] != "_" and (k, v) != ("python", sys.executable)
        }
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"
