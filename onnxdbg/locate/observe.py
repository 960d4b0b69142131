"""The exposed run: every output of some nodes, as the target computes it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.trace import parts
from onnxdbg.runner.outcome import Failure
from onnxdbg.runner.store import Stored

MOST_FAILURES = 64


@dataclass
class Observation:
    nodes: list[int] = field(default_factory=list)
    values: dict[str, Stored] = field(default_factory=dict)
    fallback: set[str] = field(default_factory=set)
    unseen: list[int] = field(default_factory=list)  # the target fails when these are exposed
    failures: list[Failure] = field(default_factory=list)


def observe(bench: Bench, nodes: Sequence[int]) -> Observation:
    """In one run if possible, and in parts where memory or the target's refusal to expose demands it."""
    seen = Observation()
    for part in parts([at for at in nodes if bench.graph.writes[at]], bench.written_bytes):
        _observe_part(bench, part, seen)
    return seen


def _observe_part(bench: Bench, nodes: Sequence[int], seen: Observation) -> None:
    trial = _run(bench, nodes, seen)
    if not trial.failure:
        seen.nodes += nodes
        seen.values.update(trial.values)
        seen.fallback |= trial.outcome.fallback
        return
    seen.failures.append(trial.failure)
    if len(nodes) == 1 or len(seen.failures) > MOST_FAILURES:
        seen.unseen += nodes
        return
    for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]):
        _observe_part(bench, half, seen)


def _run(bench: Bench, nodes: Sequence[int], seen: Observation) -> Trial:
    """A later part goes on from the target's own values, so that its errors still accumulate."""
    carried = {
        name: seen.values[name] for at in nodes for name in bench.graph.reads[at] if name in seen.values
    }
    fitting = {
        name: value
        for name, value in carried.items()
        if (value.dtype, value.shape) == (bench.expected[name].dtype, bench.expected[name].shape)
    }
    if not fitting:
        return bench.expose(nodes)
    outputs = bench.graph.all_writes(nodes)
    return bench.submit(nodes, outputs, bench.cutter.cut(nodes, outputs, ChainMap(fitting, bench.expected)))
