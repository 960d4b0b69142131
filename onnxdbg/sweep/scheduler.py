"""Runs cases on an executor: threads over the warm workers of this machine, or the caller's cluster."""

from __future__ import annotations

import math
import re
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import cloudpickle
import onnx

from onnxdbg.api.diff import diff
from onnxdbg.api.report import Report
from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.records import Finding, TargetInfo
from onnxdbg.base.workspace import Workspace
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model
from onnxdbg.present.summary import unchecked
from onnxdbg.present.table import LabelledTarget, labelled, outcome_of
from onnxdbg.sweep.cases import CaseRequest, SweepCase, refusal_words
from onnxdbg.sweep.variations.validation import agree
from onnxdbg.targets.resolve import default_reference, resolve
from onnxdbg.worker import process as worker
from onnxdbg.worker.runner import Runner
from onnxdbg.worker.target import Target

CLUSTER_WIDTH = 256  # cases in flight; an executor does not tell how many it runs at once
GRACE_SECONDS = 5
NODE_TEST_TOLERANCE = 1e-3
# Yields a model and the position of a target, and is sent the case that came of them.
Task = Generator[tuple[CaseRequest, int], SweepCase, None]


class Scheduler:
    def __init__(self, target: Any, reference: Any, timeout: float, executor: Executor | None) -> None:
        if executor is not None and not isinstance(executor, Executor):
            raise OnnxdbgError(
                f"executor must be a concurrent.futures executor, not {type(executor).__name__}. "
                "For Dask, pass client.get_executor()."
            )
        self.targets = [resolve(each) for each in (target if isinstance(target, (list, tuple)) else [target])]
        if not self.targets:
            raise OnnxdbgError('The list of targets is empty. Give at least one, such as "tvm".')
        self.timeout = seconds("timeout", timeout)
        self.columns: list[LabelledTarget] = []
        self._pickled = [PickledTarget.of(each) for each in self.targets]
        self._reference = PickledTarget.of(default_reference() if reference is None else resolve(reference))
        self.is_local = executor is None
        # More threads than the pool can keep warm would spend their time loading converters.
        self._threads = min(worker.cores(), max(2, worker.MOST_IDLE // len(self.targets)))
        self._executor = executor or ThreadPoolExecutor(self._threads, "onnxdbg-sweep")
        self._width = 2 * self._threads if self.is_local else CLUSTER_WIDTH
        self._pending: set[Future[Any]] = set()

    def __enter__(self) -> Scheduler:
        # Every thread will want a worker of the first target, so let them all load now.
        extra = self._pickled[:1] * (self._threads - 1 if self.is_local else 0)
        to_load = (*extra, *self._pickled, self._reference)
        self._loading = [self._submit(identify, target) for target in to_load]
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        running = [future for future in self._pending if not future.cancel()]
        if not self.is_local:
            return
        self._executor.shutdown(wait=False)
        if kind is KeyboardInterrupt:
            # A thread replaces a worker that dies, so go on until every thread has given up.
            give_up = time.monotonic() + GRACE_SECONDS
            worker.kill_all()
            while wait(running, 0.02).not_done and time.monotonic() < give_up:
                worker.kill_all()
            worker.kill_all()

    def load(self) -> list[LabelledTarget]:
        """Wait until the targets have loaded, or raise why one does not."""
        while not all(future.done() for future in self._loading):
            wait(self._loading, worker.POLL_SECONDS)
        self._pending.difference_update(self._loading)
        infos = [future.result() for future in self._loading]
        self.columns = labelled(self.targets, infos[-1 - len(self.targets) : -1])
        return self.columns

    def drive(self, tasks: Iterable[Task], deadline: Callable[[], float] = lambda: math.inf) -> None:
        """Run tasks side by side until they end. At the deadline, cases that have not begun are dropped."""
        waiting = iter(tasks)
        active: dict[Future[SweepCase], tuple[Task, CaseRequest, int]] = {}

        def advance(task: Task, case: SweepCase | None) -> None:
            try:
                request, column = task.send(case)  # type: ignore[arg-type]
            except StopIteration:
                return
            if (left := deadline() - time.monotonic()) > 0:
                active[self._start(request, column, left)] = task, request, column

        while True:
            finished = [future for future in active if future.done()]
            has_room = not finished and len(active) < self._width and time.monotonic() < deadline()
            if has_room and (task := next(waiting, None)) is not None:
                advance(task, None)
                continue
            if not active:
                return
            late = time.monotonic() - deadline()
            if late > 0:
                finished += [future for future in active if not future.done() and future.cancel()]
            if late > GRACE_SECONDS + self.timeout:
                return
            for future in finished or _next_done(active):
                self._pending.discard(future)
                task, request, column = active.pop(future)
                if future.cancelled():
                    continue
                case = self._case(future, request, column)
                if late <= 0 or case.status != "inconclusive":  # else it merely ran out of time
                    advance(task, case)

    def _start(self, request: CaseRequest, column: int, time_left: float) -> Future[SweepCase]:
        limits = {"timeout": self.timeout}
        if math.isfinite(time_left):
            limits["budget"] = time_left + GRACE_SECONDS
        return self._submit(
            run_case, request, self._pickled[column], self.columns[column], self._reference, limits
        )

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        try:
            future = self._executor.submit(function, *arguments)
        except RuntimeError as error:
            raise OnnxdbgError(
                f"The executor takes no more work ({error}). Pass one that is running."
            ) from None
        self._pending.add(future)
        return future

    def _case(self, future: Future[SweepCase], request: CaseRequest, column: int) -> SweepCase:
        target = self.columns[column]
        if (error := future.exception()) is None:
            return replace(future.result(), target=target)
        reason = f"The comparison itself failed with {type(error).__name__}: {error}"
        return SweepCase(
            request.name, request.op_type, target, "inconclusive", [], reason, request.description
        )


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise OnnxdbgError(f"{name} must be a positive number of seconds, not {value!r}.")
    return float(value)


def _next_done(futures: Collection[Future[SweepCase]]) -> list[Future[SweepCase]]:
    return list(wait(futures, worker.POLL_SECONDS, FIRST_COMPLETED).done)


# The work that an executor is given. Only values go in and come out, so no folder need be shared.


@dataclass(frozen=True)
class PickledTarget:
    """A target on its way to wherever a case runs."""

    pickled: bytes
    home: str  # the sender's interpreter, which another machine replaces with its own

    @classmethod
    def of(cls, target: Target) -> PickledTarget:
        try:
            return cls(cloudpickle.dumps(target), sys.executable)
        except Exception as error:
            raise OnnxdbgError(
                f"The target {target.name!r} cannot be sent to a worker process: {error}. "
                "Create sessions, files and locks inside the function, not around it."
            ) from None

    def open(self) -> Target:
        target: Target = cloudpickle.loads(self.pickled)
        if target.python == self.home:
            target.python = sys.executable
        return target


def identify(target: PickledTarget) -> TargetInfo:
    """Load the target once, so that a missing converter is one refusal and not a thousand skipped cases."""
    runner = Runner(target.open(), Workspace())
    try:
        return runner.info
    finally:
        runner.close()


def run_case(
    request: CaseRequest,
    target: PickledTarget,
    column: LabelledTarget,
    reference: PickledTarget,
    limits: dict[str, Any],
) -> SweepCase:
    case = SweepCase(request.name, request.op_type, column, "inconclusive", description=request.description)
    try:
        report = diff(
            request.model,
            request.inputs,
            target.open(),
            reference=reference.open(),
            progress=False,
            max_error=None,  # a sweep judges nodes, and some of its inputs make every output NaN on purpose
            **limits,
        )
    except ResourceError as error:
        return replace(case, reason=str(error))
    except OnnxdbgError as error:
        return replace(case, status="skipped", reason=str(error))
    if request.outputs is not None and not _reference_passes(request, report):
        return replace(
            case, status="skipped", reason=f"{report.reference.name} does not pass this test itself."
        )
    report = replace(report, all_nan=[])
    return replace(
        case,
        status=report.status,
        findings=[replace(finding, make_case=None, write_case=None) for finding in report.findings],
        reason="; ".join(unchecked(report) or report.notes) if report.status == "inconclusive" else "",
        summary=str(report).partition("\n\n  report.explore()")[0],
        saved=_pack(report),
        symptoms=[_symptom(finding) for finding in report.findings],
    )


def _reference_passes(request: CaseRequest, report: Report) -> bool:
    if agree([tensor.expected for tensor in report.outputs], request.outputs, NODE_TEST_TOLERANCE):
        return True
    # A test's random numbers are numpy's, which no runtime draws.
    return bool(Graph(Model(onnx.ModelProto.FromString(request.model)), request.inputs).random)


def _pack(report: Report) -> bytes:
    with tempfile.TemporaryDirectory(prefix="onnxdbg-") as folder:
        return report.save(Path(folder, "case.onnxdbg"), tensors="all").read_bytes()


def _symptom(finding: Finding) -> str:
    """Equal for findings that look like one fault."""
    if outcome_of(finding) == "refused":
        return refusal_words(finding.message)
    if outcome_of(finding) == "crashed":
        return finding.kind
    kind = "values" if finding.kind == "nonfinite" else finding.kind
    return kind if kind != "dtype" else f"{kind} {re.sub(r'_[0-9]+$', '', finding.tensor or '')}"
