"""Does the exposed run in a second worker while the first is busy with the user's own run."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Sequence

from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.trace import PART_BYTES
from onnxdbg.runner.runner import Runner

FEWEST_NODES = 32
MOST_WEIGHT_BYTES = 512 << 20


def with_exposed_run(bench: Bench, nodes: Sequence[int], run_whole: Callable[[], Trial]) -> Trial:
    """The result of `run_whole`. If that works, the exposed run of `nodes` may be on the bench by then."""
    if not _is_worthwhile(bench, nodes):
        return run_whole()
    lab = bench.lab
    second = lab.runner(lab.target.target, lab.timeout)
    second.deadline = lab.target.deadline
    begun = threading.Event()
    thread = threading.Thread(target=_expose, args=(bench, nodes, second, begun), daemon=True)
    thread.start()
    try:
        whole = run_whole()
        while begun.is_set() and thread.is_alive() and not whole.failure:
            lab.tell("comparing every node")
            thread.join(0.1)
    finally:
        second.abort() if thread.is_alive() else second.close()
        thread.join()
    return whole


def _is_worthwhile(bench: Bench, nodes: Sequence[int]) -> bool:
    return (
        bench.lab.target.target.compiles_slowly
        and len(nodes) >= FEWEST_NODES
        and (os.cpu_count() or 1) > 1
        and bench.graph.model.weight_bytes() <= MOST_WEIGHT_BYTES
        and sum(map(bench.written_bytes, nodes)) <= PART_BYTES
    )


def _expose(bench: Bench, nodes: Sequence[int], runner: Runner, begun: threading.Event) -> None:
    # Whatever goes wrong here happens again, and is dealt with, when the first worker does this run instead.
    with contextlib.suppress(Exception):
        runner.wait_until_loaded()
        begun.set()
        bench.expose(nodes, runner=runner)
