"""Runs a target in the process that holds its converter: the job that it gets, and what it makes of that."""

from __future__ import annotations

import contextlib
import errno
import math
import platform
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.store import numpy_dtype

if TYPE_CHECKING:
    import onnx

Converted = Callable[[dict[str, Any]], Any]  # from feeds to the outputs, in order or by name

STAGES = ("import", "compile", "codegen", "run")
STATEMENTS = ("precision", "narrows", "whole_model_only", "one_at_a_time")
TOLD = (
    "precision",
    "placement",
    "lowered",
    "notes",
    "help",
    "fixed_shapes",
    "observed",
)  # by a job, to its outcome
TIMING_SECONDS, MOST_TIMED_RUNS = 0.6, 200
SLOW_TIMING_SECONDS, LEAST_TIMED_RUNS = 2.0, 3
STEADY = 0.85  # of the earlier runs' time; later runs that take less are still getting faster
PRECISIONS = ("float32", "tf32", "float16", "bfloat16")
_UNREACHABLE = (
    errno.ENODEV,
    errno.ENXIO,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
)


class FarEnough(BaseException):
    """Ends a job that was only asked whether it gets through an earlier stage."""


@dataclass
class Job:
    """Convert `model`, which is first run on `feeds`. The lower fields are the target's to fill in."""

    model: onnx.ModelProto  # the target's to change
    weights: Path | None  # the folder of the large weights, for a target with `external_weights`
    feeds: dict[str, Any]
    scratch: Path  # an existing folder that is removed with the report
    explain: bool = False  # whether `lowered` is wanted
    announce: Callable[[dict[str, Any]], None] = lambda place: None
    until: str | None = None  # the last stage that is wanted
    symbolic: dict[str, list[int]] = field(default_factory=dict)  # see `Target.symbolic_axes`
    timed: bool = False  # whether its runs are timed, so that an adapter must not trade speed for memory
    task: str = ""  # the same for all jobs of one comparison and its repair, for a target that keeps a cache
    run_began: float = math.inf  # by `time.perf_counter`

    precision: str | None = None  # the narrowest float type really used for float32 tensors
    placement: dict[str, str] = field(default_factory=dict)  # node name -> provider, device or "folded"
    fallback: set[str] = field(default_factory=set)  # nodes that the target left to another provider
    lowered: dict[str, str] = field(default_factory=dict)  # node name -> what the converter made of it
    notes: list[str] = field(default_factory=list)
    help: list[str] = field(
        default_factory=list
    )  # what the adapter did because the model would not run without
    fixed_shapes: dict[str, list[int]] = field(default_factory=dict)  # of inputs that the model leaves open
    observed: dict[str, Any] = field(default_factory=dict)  # JSON data, from an experiment of `find_cause`

    def enter(self, stage: str, node: str | None = None) -> None:
        """Say which of STAGES comes next, so that even a crash or a hang has a place.

        "codegen" is the slow end of compiling. The search for a failure that came before it then stops there.
        """
        if self.until and STAGES.index(stage) > STAGES.index(self.until):
            raise FarEnough
        self.announce({"stage": stage, "node": node})
        if stage == "run":
            self.run_began = min(self.run_began, time.perf_counter())

    def model_with_weights(self) -> onnx.ModelProto:
        """`model`, once all of its weights are inside it."""
        from onnxdbg.graph.model import read_weights

        read_weights(self.model, self.weights)
        return self.model

    @property
    def output_names(self) -> list[str]:
        """The names of the outputs, in the order that `run` returns them."""
        return [output.name for output in self.model.graph.output]


def load(target: Any) -> dict[str, Any]:
    """The target's facts, which are what its `load` returns and each of STATEMENTS."""
    with _reaching(target.name):
        told = target.load() or {}
    if not isinstance(told, Mapping):
        raise OnnxdbgError(
            f"load() of the target {target.name!r} returned {told!r:.80}. "
            'Return nothing, or a dict such as {"version": "1.0"}.'
        )
    import numpy
    import onnx

    facts = {**{name: getattr(target, name) for name in STATEMENTS}, **told}
    facts["version"] = str(told.get("version", ""))
    facts["narrows"] = checked_narrows(target.name, facts["narrows"])
    _check_precision(target.name, facts["precision"])
    versions = told.get("versions") or ({target.name: facts["version"]} if facts["version"] else {})
    common = {"onnx": onnx.__version__, "numpy": numpy.__version__, "python": platform.python_version()}
    facts["versions"] = {name: str(release) for name, release in {**versions, **common}.items()}
    return facts


class Conversion:
    """One job on a loaded target. The first run converts the model, and more may follow if it `converts_once`.

    `experiment` is a function of the job that is called in place of the target.
    """

    def __init__(
        self, target: Any, facts: Mapping[str, Any], job: Job, experiment: Callable[[Job], Any] | None = None
    ) -> None:
        self.job = job
        self._target, self._narrows, self._names = target, facts["narrows"], job.output_names
        self._whole = experiment or (None if target.converts_once else target.run)
        self._dtypes: list[str | None] = []
        self._converted: Converted | None = None
        job.symbolic = target.symbolic_axes(job.model)
        job.notes += facts.get("notes", ())

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        """The outputs, with the dtypes that the target narrows restored."""
        job, name = self.job, self._target.name
        with _reaching(name):
            result = self._call(feeds)
        if result is None:
            raise OnnxdbgError(f"The target {name!r} returned None. It must return the model's outputs.")
        _check_precision(name, job.precision or "float32")
        outputs = in_order(result, self._names)
        if len(outputs) != len(self._names):
            raise ValueError(
                f"the target returned {len(outputs)} outputs for a model with {len(self._names)}"
            )
        widened = widen(outputs, self._dtypes, self._narrows)
        for before, after in zip(outputs, widened, strict=True):
            if before is not after and (note := _narrowing_note(name, before, after)) not in job.notes:
                job.notes.append(note)
        return dict(zip(self._names, widened, strict=True))

    def time_warm_runs(self, new_feeds: Callable[[], dict[str, Any]]) -> float:
        """The median seconds of the later half of some more runs: many of a quick model, and one of a slow one.

        They go on for longer while they still get faster, as under a browser's compiler.
        """
        job, announce, times = self.job, self.job.announce, list[float]()
        job.announce, began = lambda place: None, time.perf_counter()
        try:
            while len(times) < MOST_TIMED_RUNS:
                feeds, start = new_feeds(), time.perf_counter()
                with _reaching(self._target.name):
                    _outputs, end = self._call(feeds), time.perf_counter()  # freeing them is not timed
                times.append(end - (job.run_began if job.run_began <= end else start))
                earlier, later = times[: len(times) // 2], times[len(times) // 2 :]
                is_steady = len(times) >= LEAST_TIMED_RUNS and median(later) > STEADY * median(earlier)
                allowed = TIMING_SECONDS if is_steady else SLOW_TIMING_SECONDS
                if (end - began) + (end - start) > allowed:
                    break
        finally:
            job.announce = announce
        return median(later)

    def _call(self, feeds: dict[str, Any]) -> Any:
        job = self.job
        job.feeds, job.run_began = dict(feeds), math.inf
        if self._converted is None:
            self._dtypes = output_dtypes(job.model) if self._narrows else []
            if not self._target.external_weights:
                job.model_with_weights()
            if self._whole:
                return self._whole(job)
            self._converted = self._target.convert(job)
            if not callable(self._converted):
                raise OnnxdbgError(
                    f"convert() of the target {self._target.name!r} returned {self._converted!r:.80}. "
                    "Return a function that takes the feeds and gives the outputs."
                )
        job.enter("run")
        return self._converted(feeds)


def lost_device(name: str, cause: str) -> OnnxdbgError:
    return OnnxdbgError(
        f"The target {name!r} cannot reach its device, which is no fault of any node: {cause.rstrip('.')}. "
        "Reconnect or restart the device, then run again."
    )


def _narrowing_note(name: str, narrow: Any, wide: Any) -> str:
    return f"{name} returns every {wide.dtype} tensor as {narrow.dtype}. That is no node's fault: values were compared."


# The next three are copied into reproducers, so they import what they use.


def in_order(result: Any, names: list[str]) -> list[Any]:
    """The outputs, from a mapping by name, a list or one bare array."""
    if hasattr(result, "keys"):
        return [result[name] for name in names]
    return [result] if hasattr(result, "shape") or not hasattr(result, "__iter__") else list(result)


def output_dtypes(model: onnx.ModelProto) -> list[str | None]:
    import onnx

    if not all(output.type.WhichOneof("value") for output in model.graph.output):
        model = onnx.shape_inference.infer_shapes(model)
    codes = [output.type.tensor_type.elem_type for output in model.graph.output]
    return [onnx.helper.tensor_dtype_to_np_dtype(code).name if code else None for code in codes]


def widen(outputs: list[Any], dtypes: list[Any], narrows: Mapping[str, str]) -> list[Any]:
    """Give back its declared dtype to each output that the converter is known to narrow."""
    outputs = list(outputs)
    for at, (value, dtype) in enumerate(zip(outputs, dtypes, strict=False)):
        if dtype in narrows and str(getattr(value, "dtype", "")) == narrows[dtype]:
            wide = value.astype(dtype)
            # Any number but 0 is true. A node that reads a 2 as other than true shows that in its own output.
            fits = "float" in dtype or dtype == "bool" or (wide.astype(value.dtype) == value).all()
            outputs[at] = wide if fits else value
    return outputs


@contextlib.contextmanager
def _reaching(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # A pipe also breaks when a converter's own compiler crashes, which is a finding.
        lost = isinstance(error, ConnectionError) and not isinstance(error, BrokenPipeError)
        if lost or error.errno in _UNREACHABLE:
            raise lost_device(name, f"{type(error).__name__}: {error}") from None
        raise


def _check_precision(name: str, precision: Any) -> None:
    if precision not in PRECISIONS:
        raise OnnxdbgError(
            f"The precision of the target {name!r} is one of {', '.join(PRECISIONS)}, not {precision!r}."
        )


def checked_narrows(name: str, narrows: Any) -> dict[str, str]:
    try:
        return {numpy_dtype(wide).name: numpy_dtype(narrow).name for wide, narrow in narrows.items()}
    except (AttributeError, TypeError):
        raise OnnxdbgError(
            f'narrows of the target {name!r} maps dtypes to dtypes, such as {{"int64": "int32"}}; '
            f"{narrows!r:.80} does not."
        ) from None
