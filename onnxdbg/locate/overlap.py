"""Does the exposed run in a second worker while the first is busy with the user's own run."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Sequence

from onnxdbg.engine.batches import PART_BYTES
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.runner.runner import Runner

SLOW_NODES = 32  # from here on, a conversion takes about as long as starting a worker
MOST_WEIGHT_BYTES = 512 << 20
GRACE_SECONDS = 0.5


def with_exposed_run(
    runner: SubgraphRunner, nodes: Sequence[int], run_whole: Callable[[], SubgraphRun]
) -> SubgraphRun:
    """The result of `run_whole`. If that works, the exposed run of `nodes` may be cached by then."""
    if not _is_worthwhile(runner, nodes):
        return run_whole()
    session = runner.session
    second = session.runner(session.target.target, session.timeout)
    second.deadline = session.target.deadline
    keeps_pace = threading.Event()
    if not session.target.is_warm:  # the two load side by side
        keeps_pace.set()
    thread = threading.Thread(target=_expose, args=(runner, nodes, second, keeps_pace), daemon=True)
    thread.start()
    try:
        whole = run_whole()
        while keeps_pace.is_set() and thread.is_alive() and not whole.failure:
            session.tell("comparing every node")
            thread.join(0.1)
        if keeps_pace.is_set():  # it is about to fail too, and can then stay warm for the next diff
            thread.join(GRACE_SECONDS)
    finally:
        second.abort() if thread.is_alive() else second.close()
        thread.join()
    return whole


def _is_worthwhile(runner: SubgraphRunner, nodes: Sequence[int]) -> bool:
    return (
        runner.session.target.target.compiles_slowly
        and (len(nodes) >= SLOW_NODES or (len(nodes) > 1 and _costs_no_wait(runner.session.target)))
        and (os.cpu_count() or 1) > 1
        and runner.graph.model.weight_bytes() <= MOST_WEIGHT_BYTES
        and sum(map(runner.trace.written_bytes, nodes)) <= PART_BYTES
    )


def _costs_no_wait(first: Runner) -> bool:
    # A diff in another thread is one of several, as in a sweep, and they keep the cores busy already.
    return threading.current_thread() is threading.main_thread() and (
        not first.is_warm or first.has_idle_twin
    )


def _expose(runner: SubgraphRunner, nodes: Sequence[int], worker: Runner, loaded: threading.Event) -> None:
    # Whatever goes wrong here happens again, and is dealt with, when the first worker does this run instead.
    with contextlib.suppress(Exception):
        worker.wait_until_loaded()
        loaded.set()
        runner.expose(nodes, worker=worker)
