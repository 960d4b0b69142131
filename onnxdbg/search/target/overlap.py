"""Does the exposed run in a second worker while the first is busy with the user's own run."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Sequence

from onnxdbg.engine.batches import parts
from onnxdbg.engine.session import Session
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.worker.runner import Runner

SLOW_NODES = 32  # from here on, a conversion takes about as long as starting a worker
MOST_WEIGHT_BYTES = 512 << 20
GRACE_SECONDS = 0.5


def load_second_worker(runner: SubgraphRunner) -> None:
    """Call this before anything waits for the first worker, so that the two load side by side."""
    if not runner.session.target.is_warm and _is_worthwhile(runner, range(len(runner.graph))):
        runner.session.second_target()


def with_exposed_run(
    runner: SubgraphRunner, nodes: Sequence[int], run_whole: Callable[[], SubgraphRun], *, after_import: bool
) -> SubgraphRun:
    """The result of `run_whole`. If that works, the exposed run of `nodes`, or its first part, may be cached by then.

    With `after_import`, the second worker starts only once the first has got past the import.
    """
    if not _is_worthwhile(runner, nodes) or (after_import and len(nodes) < SLOW_NODES):
        return run_whole()
    session, second = runner.session, _SecondRun(runner, nodes)
    tick = session.target.tick

    def start_once_imported() -> None:
        tick()
        if session.target.stage == "compile":
            second.start()

    try:
        if after_import:
            session.target.tick = start_once_imported
        else:
            second.start()
        whole = run_whole()
        while second.keeps_pace and not whole.failure and not second.finishes_within(0.1):
            session.tell("comparing every node")
        if second.keeps_pace:  # it is about to fail too, and can then stay warm for the next diff
            second.finishes_within(GRACE_SECONDS)
    finally:
        session.target.tick = tick
        second.stop()
    return whole


class _SecondRun:
    """The exposed run, in a thread and a worker of its own."""

    def __init__(self, runner: SubgraphRunner, nodes: Sequence[int]) -> None:
        self.runner, self.nodes = runner, nodes
        self.keeps_pace = False  # whether it is worth waiting for
        self._worker: Runner | None = None
        self._thread = threading.Thread(target=self._expose, daemon=True)

    def start(self) -> None:
        session = self.runner.session
        if self._worker is None:
            self.keeps_pace = session.has_second_target
            self._worker = session.second_target()
            self._thread.start()

    def finishes_within(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def stop(self) -> None:
        if self._worker:
            if self._thread.is_alive():
                self.runner.session.drop_second_target()
            self._thread.join()

    def _expose(self) -> None:
        assert self._worker
        # Whatever goes wrong here happens again, and is dealt with, when the first worker does this run instead.
        with contextlib.suppress(Exception):
            self._worker.wait_until_loaded()
            self.keeps_pace = True
            first = next(parts(self.nodes, self.runner.trace.written_bytes))
            self.runner.expose(first, worker=self._worker)


def _is_worthwhile(runner: SubgraphRunner, nodes: Sequence[int]) -> bool:
    return (
        runner.session.target.target.compiles_slowly
        and (len(nodes) >= SLOW_NODES or (len(nodes) > 1 and _costs_no_wait(runner.session)))
        and (os.cpu_count() or 1) > 1
        and runner.graph.model.weight_bytes() <= MOST_WEIGHT_BYTES
    )


def _costs_no_wait(session: Session) -> bool:
    # A diff in another thread is one of several, as in a sweep, and they keep the cores busy already.
    return threading.current_thread() is threading.main_thread() and (
        not session.target.is_warm or session.has_second_target or session.target.has_idle_worker
    )
