"""`diff`, which checks its arguments and makes a Comparison of them, and `trace`."""

from __future__ import annotations

import copy
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from onnxdbg.api.report import Live, Report
from onnxdbg.base.errors import OnnxdbgError, checked_amount, is_full
from onnxdbg.base.interrupts import uninterrupted
from onnxdbg.base.records import Step, Tensor
from onnxdbg.base.thresholds import MAX_ERROR
from onnxdbg.base.writing import paths_in
from onnxdbg.engine.session import Session
from onnxdbg.measure.outputs import read_metric
from onnxdbg.present.progress import Progress
from onnxdbg.repairing.request import Request
from onnxdbg.search.comparison import CALLS, Compared, Comparison, run_comparison
from onnxdbg.targets.resolve import default_reference, resolve, split_off_dump
from onnxdbg.worker.runner import exhausted

TIMEOUT_SECONDS = 300.0
BUDGET_SECONDS = 1200.0


class _Default(float):
    """A number that the user did not write."""


class _DefaultCount(int):
    """The same, of a whole number."""


DEFAULT_MAX_ERROR = _Default(MAX_ERROR)
DEFAULT_CALLS = _DefaultCount(CALLS)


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
    metric: Callable[..., float] | str | None = None,
    max_error: float | None = DEFAULT_MAX_ERROR,
    shapes: Mapping[str, Any] | None = None,
    feedback: bool | Mapping[str, str] | Callable[..., Any] | None = None,
    calls: int = DEFAULT_CALLS,
) -> Report:
    """Run a model on a target and on a reference, and find the nodes at which the target goes wrong.

    Args:
        model: A path (.onnx or .onnxtxt), bytes, a ModelProto, an onnx_ir.Model or a torch.onnx.ONNXProgram.
            It is never changed.
        inputs: A mapping of names to arrays or paths, arrays in graph order, a file (.npz, .npy, .pb, .raw, .json,
            input_list.txt) or a folder. A list of mappings or files, or an iterator, is several samples.
            None generates inputs.
        target: A name, one of `onnxdbg.targets`, an onnx.backend or a function `(ModelProto, dict) -> arrays`.
            None means "tvm" if it is installed, else "ort". A reproducer needs a target.
        converted: A rewritten copy of the model, to compare with it. Without a target it runs on the reference.
        reference: The target that is taken to be right. None means onnxruntime with its optimiser off.
            Given the torch.nn.Module that was exported, the export is judged too, and no target means none.
        tolerance: The limit on a node's own relative L2 error. None sets it from the target's precision.
        inspectors: Functions `(Step, Tensor) -> str | None`, each message of which is a finding.
        timeout: Seconds for one run on the target, after which it is a finding. None means no limit.
        budget: Seconds for the whole search, after which the rest is unchecked. None means no limit.
        progress: Whether long work shows what it is doing, and each fault as it is confirmed.
        names: With `converted`, the name there of each tensor that the rewrite renamed.
        metric: "top1", "cosine", or a function `(expected, actual) -> float` of two dicts of final outputs. By it
            `max_error` is measured and the sites of a lossy rewrite are ranked.
        max_error: A limit on the final outputs' error, or None for no limit. Beyond it there is a finding of kind
            "accuracy". The default adds that only where there is no other finding.
        shapes: For generated inputs and .raw files: `{"ids": (2, 16)}` by input, or `{"batch": 2}` by dimension.
            A list of sizes, as in `{"seq": [1, 7, 128]}`, generates a sample for each.
        feedback: Calls the model repeatedly on its own outputs: True to work out how, `{output: input}`, or a
            function `(inputs, outputs) -> next inputs or None`. Several samples are then one for each call.
        calls: With `feedback`, how many times. Several samples are all used unless this is given.

    Raises:
        OnnxdbgError: For a bad model, bad inputs or a missing converter. A fault of the target is a finding.
    """
    comparison = checked_comparison(SimpleNamespace(**locals()))
    with progress if isinstance(progress, Progress) else Progress(progress) as bar:
        compared = run_comparison(comparison, bar.show, bar.found)
    return report_of(comparison, compared, bool(progress))


def checked_comparison(given: SimpleNamespace) -> Comparison:
    """`given` has every argument of `diff`."""
    checks: list[Any] = [given.inspectors] if callable(given.inspectors) else list(given.inspectors)
    if not all(map(callable, checks)):
        raise OnnxdbgError("Each of inspectors must be a function (Step, Tensor) -> str or None.")
    if given.converted is None and given.names is not None:
        raise OnnxdbgError("names= describes a rewritten model, so it needs converted= too.")
    feedback = None if given.feedback is False else given.feedback
    if isinstance(given.calls, bool) or not isinstance(given.calls, Integral) or given.calls < 1:
        raise OnnxdbgError(f"calls must be a whole number of at least 1, not {given.calls!r}.")
    if feedback is None and given.calls != CALLS:
        raise OnnxdbgError(
            "calls= (--calls) counts the calls of a loop, so it needs feedback= (--feedback) too."
        )
    limit = math.inf if given.max_error is None else checked_amount("max_error", given.max_error)
    in_pytorch = is_module(given.reference)
    if given.target is None and given.converted is None and not in_pytorch:
        refuse_reproducer(given.model, given.inputs)
    trusted = default_reference() if given.reference is None or in_pytorch else resolve(given.reference)
    no_target = given.target is None and (given.converted is not None or in_pytorch)
    tested = trusted if no_target else copy.copy(resolve(given.target))
    dump, tested, trusted = (
        split_off_dump(tested, trusted) if given.converted is None else (None, tested, trusted)
    )
    if feedback is not None and (dump or in_pytorch):
        other = "a dump" if dump else "a PyTorch module"
        raise OnnxdbgError(
            f"feedback= runs two ONNX models in a loop, so it cannot be used with {other}. "
            "Check one call without it, and the loop on a target or with converted=."
        )
    return Comparison(
        given.model,
        given.inputs,
        tested,
        trusted,
        dump,
        module=given.reference if in_pytorch else None,
        converted=given.converted,
        tolerance=None if given.tolerance is None else checked_amount("tolerance", given.tolerance),
        inspectors=checks,
        timeout=math.inf
        if given.timeout is None
        else checked_amount("timeout", given.timeout, positive=True),
        budget=math.inf if given.budget is None else checked_amount("budget", given.budget),
        names=given.names,
        metric=read_metric(given.metric),
        max_error=None if limit == math.inf else limit,
        max_error_given=not isinstance(given.max_error, _Default),
        shapes=given.shapes,
        feedback=feedback,
        calls=None if isinstance(given.calls, _DefaultCount) else int(given.calls),
        model_name=_file_name(given.model),
        reads=paths_in(given.model, given.inputs, given.converted, dump and dump.path),
    )


def report_of(comparison: Comparison, compared: Compared, progress: bool) -> Report:
    request = None
    if compared.loaded and not comparison.dump:  # no edit cures a fault of a dump or of an export
        request = Request(replace(comparison, model=compared.loaded.model, inputs=None), compared.loaded)
    return Report.of(compared.result, Live(compared, request, progress))


def trace(
    model: Any,
    inputs: Any = None,
    target: Any = None,
    *,
    shapes: Mapping[str, Any] | None = None,
    timeout: float | None = TIMEOUT_SECONDS,
    progress: bool = True,
) -> Report:
    """Run one model and keep every tensor, with nothing to compare.

    A finding is a node that fails, or that first makes NaN or infinity. A tensor's value is its `actual`, and
    its range is in `statistics`. `target=None` means the reference; the other arguments are those of `diff`.

    Raises:
        OnnxdbgError: For a bad model, bad inputs or a missing converter.
    """
    seconds = math.inf if timeout is None else checked_amount("timeout", timeout, positive=True)
    runs_on = default_reference() if target is None else copy.copy(resolve(target))
    with Progress(progress) as bar, Session(None, seconds, math.inf, bar.show) as session:
        try:
            session.target = session.reference = session.runner(runs_on, seconds)
            with uninterrupted():
                from onnxdbg.engine.conclude import conclude
                from onnxdbg.search.trace import trace_model

            loaded, samples = session.load(model, inputs, shapes)
            found = trace_model(session, loaded, samples, on_reference=target is None)
        except OSError as error:
            if is_full(error):
                raise exhausted("disk", session.workspace.path) from None
            raise
    return Report.of(conclude(found, model_name=_file_name(model), reads=paths_in(model, inputs)))


def is_module(reference: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(reference, (torch.nn.Module, torch.export.ExportedProgram))


def refuse_reproducer(model: Any, inputs: Any) -> None:
    """On the default target a reproducer of another converter's fault would pass, as if that were fixed."""
    parts = ("model.onnx", "test_data_set_0", "reproduce.py")
    for path in map(Path, paths_in(model, inputs)):
        folder = path.parent if path.name in parts else path
        if all((folder / name).exists() for name in parts):
            raise OnnxdbgError(
                f"{folder} is a reproducer, so name the converter to check it on: target= in Python, --target in "
                f"a shell. Or run it exactly as it was found: python {folder / 'reproduce.py'}"
            )


def _file_name(model: Any) -> str:
    return Path(model).name if isinstance(model, (str, os.PathLike)) else ""
