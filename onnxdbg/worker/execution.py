"""Loads and runs a target, and applies what it states about itself."""

from __future__ import annotations

import contextlib
import copy
import errno
import platform
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.store import numpy_dtype
from onnxdbg.worker.job import Job
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    import onnx

STATEMENTS = ("precision", "narrows", "whole_model_only", "one_at_a_time")
PRECISIONS = ("float32", "tf32", "float16", "bfloat16")
_UNREACHABLE = (
    errno.ENODEV,
    errno.ENXIO,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
)
_device = threading.Lock()  # one for all targets, since two of them may well share a board


def load(target: Target) -> dict[str, Any]:
    """In the worker: the target's facts, which are what its `load` returns and each of STATEMENTS."""
    if type(target).run is Target.run:
        raise OnnxdbgError(
            f"The target {target.name!r} does nothing. Give its class a method run(self, job)."
        )
    with _reaching(target):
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
    vars(target)["_facts"] = facts
    return facts


def execute(target: Target, job: Job) -> list[Any]:
    """In the worker, after `load`: the outputs in order, with the dtypes that the target narrows restored."""
    facts, names = vars(target)["_facts"], job.output_names
    job.notes += facts.get("notes", ())
    wanted = output_dtypes(job.model) if facts["narrows"] else []
    if not target.external_weights:
        job.model_with_weights()
    with _reaching(target):
        result = target.run(job)
    if result is None:
        raise OnnxdbgError(f"The target {target.name!r} returned None. It must return the model's outputs.")
    _check_precision(target.name, job.precision or "float32")
    outputs = in_order(result, names)
    if len(outputs) != len(names):
        raise ValueError(f"the target returned {len(outputs)} outputs for a model with {len(names)}")
    if not facts["narrows"]:
        return outputs
    widened = widen(outputs, wanted, facts["narrows"])
    for before, after in zip(outputs, widened, strict=True):
        if before is not after and (note := _habit(target.name, before, after)) not in job.notes:
            job.notes.append(note)
    return widened


def run_here(target: Target, model: onnx.ModelProto, feeds: Mapping[str, Any]) -> list[Any]:
    target = copy.copy(target)  # loading leaves things in it that cannot go to a worker
    load(target)
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(
            copy.deepcopy(model), None, copy.deepcopy(dict(feeds)), Path(scratch), False, lambda _: None
        )
        return execute(target, job)


@contextlib.contextmanager
def turn(facts: Mapping[str, Any], tick: Callable[[], None]) -> Iterator[None]:
    """In the parent: wait for other runs, if this target's must not overlap."""
    with contextlib.ExitStack() as stack:
        if facts.get("one_at_a_time"):
            while not _device.acquire(timeout=0.1):
                tick()
            stack.callback(_device.release)
        yield


def lost_device(name: str, cause: str) -> OnnxdbgError:
    return OnnxdbgError(
        f"The target {name!r} cannot reach its device, which is no fault of any node: {cause.rstrip('.')}. "
        "Reconnect or restart the device, then run again."
    )


def _habit(name: str, narrow: Any, wide: Any) -> str:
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
            # A 2 that stands for a bool stays as it is: that is a fault, not the habit.
            outputs[at] = wide if "float" in dtype or (wide.astype(value.dtype) == value).all() else value
    return outputs


@contextlib.contextmanager
def _reaching(target: Target) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # A pipe also breaks when a converter's own compiler crashes, which is a finding.
        lost = isinstance(error, ConnectionError) and not isinstance(error, BrokenPipeError)
        if lost or error.errno in _UNREACHABLE:
            raise lost_device(target.name, f"{type(error).__name__}: {error}") from None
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
