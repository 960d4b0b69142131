"""Nodes that go wrong only on a culprit's stand-in, because the target cannot hold its values at all."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping

import numpy as np

from onnxdbg.inspectors._compare import mismatch
from onnxdbg.inspectors._measure import HALF_MAX
from onnxdbg.inspectors._precision import outside_range
from onnxdbg.locate.bench import Bench
from onnxdbg.locate.ledger import Blame, Ledger


def overflow_behind(bench: Bench, ledger: Ledger, at: int, also: Mapping[int, int]) -> int | None:
    """The culprit whose overflow reaches this node, directly or through its victims and `also`."""
    for name in bench.graph.reads[at]:
        producer = bench.graph.producer.get(name)
        if producer is None or not _too_large(bench, name).any():
            continue
        culprit = also.get(producer, ledger.victims.get(producer, producer))
        if any(_overflowed(blame) for blame in ledger.blames if culprit in blame.nodes):
            return culprit
    return None


def right_on_small_values(bench: Bench, nodes: Collection[int]) -> list[int]:
    """Those of `nodes` that are right once ones take the place of what is too large."""
    graph, ordered = bench.graph, sorted(nodes)
    reads = {name for at in ordered for name in graph.reads[at] if name in graph.producer}
    small = {}
    for name in reads:
        if (large := _too_large(bench, name)).any():
            values = bench.array(name)
            small[name] = np.where(large, values.dtype.type(1), values)
    given, outputs = bench.lab.workspace.store(small), graph.all_writes(ordered)
    piece = bench.cutter.cut(ordered, outputs, ChainMap(given, bench.expected), apart=True)
    trial = bench.submit(ordered, outputs, piece)
    replay = bench.on_reference(ordered, outputs, given, apart=True)

    def is_right(at: int) -> bool:
        limit, names = bench.limit([at]), graph.writes[at]
        return not mismatch(*(bench.compare(n, trial.values[n], limit, "", replay.values[n]) for n in names))

    right = [] if trial.failure or replay.failure else list(filter(is_right, ordered))
    replay.discard()
    return right


def _too_large(bench: Bench, name: str) -> np.ndarray:
    dtype = bench.expected[name].dtype
    if dtype == "int64":
        return outside_range(bench.array(name), np.dtype(np.int32))
    if dtype in ("float32", "float64") and bench.lab.target.info.precision == "float16":
        return np.asarray(np.abs(bench.array(name)) > HALF_MAX)
    return np.zeros((), bool)


def _overflowed(blame: Blame) -> bool:
    tensor = blame.tensor
    if tensor is None or blame.kind not in ("values", "nonfinite"):
        return False
    # No target says that it keeps int64 in 32 bits; its wrong values show it.
    return tensor.actual_dtype != "int64" or not outside_range(tensor.actual, np.dtype(np.int32)).any()
