"""Hands cases to an executor: threads over the warm workers of this machine, or the caller's cluster."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from numbers import Real
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import TargetInfo
from onnxdbg.sweep import trial
from onnxdbg.sweep.cases import CaseRequest, Column, SweepCase
from onnxdbg.targets.resolve import default_reference, resolve
from onnxdbg.worker import process as worker
from onnxdbg.worker.target import Target

CLUSTER_WIDTH = 256  # cases in flight; an executor does not tell how many it runs at once
GRACE_SECONDS = 5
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
        self.columns: list[Column] = []
        self._pickled = [trial.PickledTarget.of(each) for each in self.targets]
        self._reference = trial.PickledTarget.of(
            default_reference() if reference is None else resolve(reference)
        )
        self.is_local = executor is None
        # More threads than the pool can keep warm would spend their time loading converters.
        self._threads = min(_cores(), max(2, worker.MOST_IDLE // len(self.targets)))
        self._executor = executor or ThreadPoolExecutor(self._threads, "onnxdbg-sweep")
        self._width = 2 * self._threads if self.is_local else CLUSTER_WIDTH
        self._pending: set[Future[Any]] = set()

    def __enter__(self) -> Scheduler:
        # Every thread will want a worker of the first target, so let them all load now.
        extra = self._pickled[:1] * (self._threads - 1 if self.is_local else 0)
        to_load = (*extra, *self._pickled, self._reference)
        self._loading = [self._submit(trial.identify, target) for target in to_load]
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

    def load(self) -> list[Column]:
        """Wait until the targets have loaded, or raise why one does not."""
        while not all(future.done() for future in self._loading):
            wait(self._loading, worker.POLL_SECONDS)
        self._pending.difference_update(self._loading)
        infos = [future.result() for future in self._loading]
        self.columns = _columns(self.targets, infos[-1 - len(self.targets) : -1])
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
            trial.compare, request, self._pickled[column], self.columns[column], self._reference, limits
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


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _columns(targets: Sequence[Target], infos: Sequence[TargetInfo]) -> list[Column]:
    labels = [f"{info.name} {info.version}".strip() for info in infos]
    labels = [
        label if info.precision == "float32" else f"{label} in {info.precision}"
        for label, info in zip(labels, infos, strict=True)
    ]
    repeats = Counter(labels)
    for at, (label, target) in enumerate(zip(list(labels), targets, strict=True)):
        if repeats[label] > 1:
            alike = [other for other, info in zip(targets, infos, strict=True) if info == infos[at]]
            own = {k: v for k, v in vars(target).items() if any(vars(other).get(k) != v for other in alike)}
            options = [f"{k}={v}" for k, v in own.items() if k != "python" and not callable(v)]
            labels[at] = f"{label} ({', '.join(options) or at + 1})"
    if len(set(labels)) < len(labels):
        labels = [f"{label} #{at + 1}" for at, label in enumerate(labels)]
    return [Column(i.name, i.version, i.precision, label) for i, label in zip(infos, labels, strict=True)]
