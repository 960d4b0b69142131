"""Nodes that go wrong only on a culprit's stand-in, because the target cannot hold its values at all."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from onnxdbg.engine.subgraphs import SubgraphRunner
from onnxdbg.measure.compare import mismatch
from onnxdbg.measure.distance import HALF_MAX
from onnxdbg.measure.precision import outside_range
from onnxdbg.search.target.state import Blame, SearchState


def overflow_behind(
    runner: SubgraphRunner, state: SearchState, at: int, also: Mapping[int, int]
) -> int | None:
    """The culprit whose overflow reaches this node, directly or through its victims and `also`."""
    for name in runner.graph.reads[at]:
        producer = runner.graph.producer.get(name)
        if producer is None or not _too_large(runner, name).any():
            continue
        culprit = also.get(producer, state.victims.get(producer, producer))
        if any(_overflowed(blame) for blame in state.blames if culprit in blame.nodes):
            return culprit
    return None


def right_on_small_values(runner: SubgraphRunner, nodes: Collection[int]) -> list[int]:
    """Those of `nodes` that are right once ones take the place of what is too large."""
    graph, ordered = runner.graph, sorted(nodes)
    reads = {name for at in ordered for name in graph.reads[at] if name in graph.producer}
    small = {}
    for name in reads:
        if (large := _too_large(runner, name)).any():
            values = runner.trace.array(name)
            small[name] = np.where(large, values.dtype.type(1), values)
    given, outputs = runner.session.workspace.store(small), graph.all_writes(ordered)
    run = runner.run_on(given, ordered, outputs, apart=True)
    replay = runner.trace.replay(ordered, outputs, given, apart=True)

    def is_right(at: int) -> bool:
        limit, names = runner.trace.limit([at]), graph.writes[at]
        return not mismatch(
            *(runner.trace.compare(n, run.values[n], limit, "", replay.values[n]) for n in names)
        )

    right = [] if run.failure or replay.failure else list(filter(is_right, ordered))
    replay.discard()
    return right


def _too_large(runner: SubgraphRunner, name: str) -> np.ndarray:
    dtype = runner.trace.expected[name].dtype
    if dtype == "int64":
        return outside_range(runner.trace.array(name), np.dtype(np.int32))
    if dtype in ("float32", "float64") and runner.session.target.info.precision == "float16":
        return np.asarray(np.abs(runner.trace.array(name)) > HALF_MAX)
    return np.zeros((), bool)


def _overflowed(blame: Blame) -> bool:
    tensor = blame.tensor
    if tensor is None or blame.kind not in ("values", "nonfinite"):
        return False
    # No target says that it keeps int64 in 32 bits; its wrong values show it.
    return tensor.actual_dtype != "int64" or not outside_range(tensor.actual, np.dtype(np.int32)).any()
