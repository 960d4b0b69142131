"""`diff`: checks its arguments, starts the workers and hands over to the right kind of comparison."""

from __future__ import annotations

import copy
import errno
import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from numbers import Real
from pathlib import Path
from typing import Any

from onnxdbg.engine.session import Session
from onnxdbg.errors import OnnxdbgError
from onnxdbg.gate.accuracy import limit_error
from onnxdbg.interrupts import uninterrupted
from onnxdbg.records import Step, Tensor
from onnxdbg.render.progress import Progress
from onnxdbg.report import Report
from onnxdbg.runner.runner import exhausted
from onnxdbg.targets._resolve import default_reference, resolve
from onnxdbg.writing import paths_in

TIMEOUT_SECONDS = 300.0
BUDGET_SECONDS = 1200.0


def diff(
    model: Any,
    inputs: Any = None,
    target: Any = None,
    *,
    converted: Any = None,
    reference: Any = None,
    tolerance: float | None = None,
    inspectors: Iterable[Callable[[Step, Tensor], str | None]] = (),
    timeout: float | None = TIMEOUT_SECONDS,
    budget: float | None = BUDGET_SECONDS,
    progress: bool = True,
    names: Mapping[str, str] | None = None,
    metric: Callable[..., float] | None = None,
    max_error: float | None = None,
    shapes: Mapping[str, Any] | None = None,
) -> Report:
    """Run a model on a target and on a reference, and find the nodes at which the target goes wrong.

    Args:
        model: A path (.onnx or .onnxtxt), bytes, a ModelProto or an onnx_ir.Model. It is never changed.
        inputs: A mapping of names to arrays or paths, arrays in graph order, a file (.npz, .npy, .pb, .raw, .json,
            input_list.txt) or a folder. A list of mappings or files is several samples. None generates inputs.
        target: A name, one of `onnxdbg.targets`, an onnx.backend or a function `(ModelProto, dict) -> arrays`.
            None means "tvm" if it is installed, else "ort".
        converted: A rewritten copy of the model, to compare with it. Without a target it runs on the reference.
        reference: The target that is taken to be right. None means onnxruntime with its optimiser off.
        tolerance: The limit on a node's own relative L2 error. None sets it from the target's precision.
        inspectors: Functions `(Step, Tensor) -> str | None`, each message of which is a finding.
        timeout: Seconds for one run on the target, after which it is a finding. None means no limit.
        budget: Seconds for the whole search, after which the rest is unchecked. None means no limit.
        progress: Whether long work shows a progress bar.
        names: With `converted`, the name there of each tensor that the rewrite renamed.
        metric: A function `(expected, actual) -> float` of two dicts of final outputs, by which `max_error`
            is measured and the sites of a lossy rewrite are ranked.
        max_error: A limit on the final outputs' error. Beyond it there is a finding of kind "accuracy".
        shapes: For generated inputs and .raw files: `{"ids": (2, 16)}` by input, or `{"batch": 2}` by dimension.

    Raises:
        OnnxdbgError: For a bad model, bad inputs or a missing converter. A fault of the target is a finding.
    """
    checks = [inspectors] if callable(inspectors) else list(inspectors)
    if not all(map(callable, checks)):
        raise OnnxdbgError("Each of inspectors must be a function (Step, Tensor) -> str or None.")
    if converted is None and names is not None:
        raise OnnxdbgError("names= describes a rewritten model, so it needs converted= too.")
    if metric is not None and not callable(metric):
        raise OnnxdbgError("metric must be a function (expected, actual) -> float of two dicts of outputs.")
    if metric is not None and converted is None and max_error is None:
        raise OnnxdbgError("metric= measures the final outputs, so it needs converted= or max_error= too.")
    max_error = None if max_error is None else _amount("max_error", max_error)
    limits = (
        None if tolerance is None else _amount("tolerance", tolerance),
        math.inf if timeout is None else _amount("timeout", timeout, positive=True),
        math.inf if budget is None else _amount("budget", budget),
    )
    trusted = default_reference() if reference is None else resolve(reference)
    tested = trusted if converted is not None and target is None else copy.copy(resolve(target))
    with closing(Progress(progress)) as bar, Session(*limits, bar.show) as session:
        try:
            session.start(tested, trusted)
            # Only now, since onnx takes a while to import and the workers can load meanwhile.
            with uninterrupted():
                from onnxdbg.engine.loading import load
                from onnxdbg.locate import compare_with_target

            loaded, samples = load(session, model, inputs, shapes)
            if converted is None:
                result = compare_with_target(session, loaded, samples, checks)
            else:
                from onnxdbg.rewrite import compare_with_rewrite

                result = compare_with_rewrite(session, loaded, samples, checks, converted, names, metric)
            is_path = isinstance(model, (str, os.PathLike))
            result._model_name = Path(model).name if is_path else loaded.proto.graph.name
            result._reads = paths_in(model, inputs, converted)
            return Report._of(limit_error(result, max_error, metric))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise exhausted("disk", session.workspace.path) from None
            raise


def _amount(name: str, value: Any, *, positive: bool = False) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not float(value) >= 0
        or (positive and not value)
    ):
        raise OnnxdbgError(
            f"{name} must be a number {'above' if positive else 'of at least'} 0, not {value!r}."
        )
    return float(value)
