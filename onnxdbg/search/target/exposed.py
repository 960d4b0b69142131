"""The exposed run: every output of some nodes, as the target computes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxdbg.base.store import Stored
from onnxdbg.engine.batches import MOST_FAILURES, parts, run_together
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.worker.outcome import Failure


@dataclass
class ExposedRun:
    """What the target gave with every output exposed."""

    nodes: list[int] = field(default_factory=list)
    values: dict[str, Stored] = field(default_factory=dict)
    fallback: set[str] = field(default_factory=set)
    unseen: list[int] = field(default_factory=list)  # the target fails when these are exposed
    failures: list[Failure] = field(default_factory=list)


def run_exposed(runner: SubgraphRunner, nodes: Sequence[int]) -> ExposedRun:
    """In one run if possible, and in parts where memory or the target's refusal to expose demands it."""
    seen = ExposedRun()

    def expose(some: Sequence[int]) -> SubgraphRun:
        run = _run(runner, some, seen)
        seen.failures += filter(None, [run.failure])
        return run

    for part in parts([at for at in nodes if runner.graph.writes[at]], runner.trace.written_bytes):
        for some, run in run_together(part, expose, lambda: len(seen.failures) > MOST_FAILURES):
            (seen.unseen if run.failure else seen.nodes).extend(some)
            seen.values.update(run.values)
            seen.fallback |= set() if run.failure else run.outcome.fallback
    return seen


def _run(runner: SubgraphRunner, nodes: Sequence[int], seen: ExposedRun) -> SubgraphRun:
    """A later part goes on from the target's own values, so that its errors still accumulate."""
    carried = {
        name: seen.values[name] for at in nodes for name in runner.graph.reads[at] if name in seen.values
    }
    fitting = {
        name: value
        for name, value in carried.items()
        if (value.dtype, value.shape)
        == (runner.trace.expected[name].dtype, runner.trace.expected[name].shape)
    }
    return runner.run_on(fitting, nodes, runner.graph.all_writes(nodes)) if fitting else runner.expose(nodes)
