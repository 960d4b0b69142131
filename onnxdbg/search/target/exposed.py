"""The exposed run, and the nodes that cannot be part of it: exposing them fails, or moves them to the CPU."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

from onnxdbg.base.store import Stored
from onnxdbg.engine.batches import MOST_FAILURES, halves, parts, run_together
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.shrink import grow
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph.repeats import find_repeats
from onnxdbg.search.target.fusions import settle_group
from onnxdbg.search.target.state import SearchState
from onnxdbg.tolerance.groups import unexplained
from onnxdbg.tolerance.nodes import NodeCheck, check_exposed
from onnxdbg.worker.outcome import Failure

MOST_NEIGHBOURS = 63
MOST_MISSES = 8


@dataclass
class ExposedRun:
    """What the target gave with every output exposed."""

    runner: SubgraphRunner
    nodes: list[int] = field(default_factory=list)
    values: dict[str, Stored] = field(default_factory=dict)
    fallback: set[str] = field(default_factory=set)
    unseen: list[int] = field(default_factory=list)  # the target fails when these are exposed
    failures: list[Failure] = field(default_factory=list)
    _checks: dict[int, NodeCheck] = field(default_factory=dict)

    def checks(self) -> dict[int, NodeCheck]:
        """Of the nodes that have run so far."""
        fresh = [at for at in self.nodes if at not in self._checks]
        run = SubgraphRun.of(self.runner.trace, fresh, self.values, self.runner.rerun)
        self._checks |= check_exposed(run)
        return self._checks

    def carried_to(self, nodes: Sequence[int]) -> dict[str, Stored]:
        """A later part goes on from the target's own values, so that its errors still accumulate."""
        expected, reads = self.runner.trace.expected, self.runner.graph.reads
        carried = {name: self.values[name] for at in nodes for name in reads[at] if name in self.values}
        return {
            name: value
            for name, value in carried.items()
            if (value.dtype, value.shape) == (expected[name].dtype, expected[name].shape)
        }


def run_exposed(runner: SubgraphRunner, nodes: Sequence[int]) -> ExposedRun:
    """In one run if possible, and in parts where memory or the target's refusal to expose demands it."""
    seen = ExposedRun(runner)

    def expose(some: Sequence[int]) -> SubgraphRun:
        # Once a crash is confirmed, another only says where to split, unless it would leave a node unseen.
        believes, given = len(some) > 1 and runner.exposing_crashes, seen.carried_to(some)
        with runner.session.target.believing_crashes() if believes else nullcontext():
            run = runner.run_on(given, some, runner.graph.all_writes(some)) if given else runner.expose(some)
        if run.failure and run.failure.kind == "crash":
            runner.exposing_crashes = True
            if believes:
                runner.forget_crashes()
        seen.failures += filter(None, [run.failure])
        return run

    def split(some: Sequence[int]) -> Sequence[Sequence[int]]:
        """Where an earlier round had to, or else in half."""
        stretches = [list(group) for _, group in groupby(some, partial(bisect, sorted(runner.seams)))]
        if len(stretches) > 1:
            return stretches
        first, second = halves(some)
        runner.seams.add(second[0])
        return first, second

    for part in parts([at for at in nodes if runner.graph.writes[at]], runner.trace.written_bytes):
        if seen.nodes and runner.expose_ahead(part, seen.carried_to(part)):
            seen.checks()  # of the earlier parts, while the second worker runs this one
        for some, run in run_together(part, expose, lambda: len(seen.failures) > MOST_FAILURES, split):
            (seen.unseen if run.failure else seen.nodes).extend(some)
            seen.values.update(run.values)
            seen.fallback |= set() if run.failure else run.outcome.fallback
    return seen


class HiddenNodes:
    """Compares each such node inside the smallest region that runs as it does in the user's model."""

    def __init__(self, runner: SubgraphRunner, state: SearchState) -> None:
        self.runner = runner
        self.graph = runner.graph
        self.state = state
        self.found: dict[tuple[str, ...], list[list[int]]] = {}  # by their operators
        self.checks: dict[int, NodeCheck] = {}
        self._misses = 0

    def check(self, unexposable: Sequence[int]) -> bool:
        """Whether some node was substituted."""
        substituted = len(self.state.substituted)
        # A node that was merely tolerated or cleared may still be needed to keep its neighbour in place.
        blamed = {at for blame in self.state.blames for at in blame.nodes}
        live = [
            at for at in range(len(self.graph)) if at not in blamed and at not in self.runner.trace.random
        ]
        for at in unexposable:
            if at in self.checks or at in self.state.substituted or at in self.state.unchecked:
                continue
            self.runner.session.tell(f"finding the region around {self.graph.label(at)}")
            region = self._find(at, live)
            if region is None:
                self.state.unchecked[at] = Reason.CANNOT_EXPOSE()
                continue
            self._compare(region, [other for other in unexposable if other in region])
            for repeat in find_repeats(self.graph, region, live):
                again = sorted(repeat.values())
                if (
                    repeat[at] in unexposable
                    and repeat[at] not in self.checks
                    and self._holds(repeat[at], again)
                ):
                    self._compare(again, [other for other in unexposable if other in again])
        return len(self.state.substituted) > substituted

    def point_at_costliest(self, whole: SubgraphRun) -> None:
        """Note the kind of region that causes most of the final error, if one does."""
        error = whole.largest_error()
        for ops, regions in self.found.items():
            inner = [name for region in regions for name in self.graph.all_writes(region)]
            unfused = self.runner.run(whole.nodes, inner) if error else None
            if unfused and not unfused.failure and (rest := unfused.largest_error(whole.values)) < error / 2:
                first, last = (self.graph.names[regions[0][end]] for end in (0, -1))
                repeated = f", and in {len(regions) - 1} more places" if len(regions) > 1 else ""
                self.runner.session.note(
                    f"The largest source of the final error is the fused {'+'.join(ops)} from {first} to "
                    f"{last}{repeated}: kept from fusing, the error falls from {error:.2g} to {rest:.2g}."
                )

    def _find(self, at: int, live: Sequence[int]) -> list[int] | None:
        if self._misses >= MOST_MISSES:
            return None
        region = grow(self.graph, at, live, lambda nodes: self._holds(at, nodes), MOST_NEIGHBOURS)
        self._misses += region is None
        return region

    def _holds(self, at: int, nodes: Sequence[int]) -> bool:
        run = self.runner.run(nodes)
        if run.failure or self.graph.names[at] in run.outcome.fallback:
            return False
        return not set(run.values).isdisjoint(
            self.graph.all_writes([at, *self.graph.downstream([at], nodes)])
        )

    def _compare(self, region: list[int], unexposable: Sequence[int]) -> None:
        run = self.runner.run(region)
        if unexplained(run):
            settle_group(self.runner, self.state, run)
        if len(region) > 1:
            self.found.setdefault(tuple(self.graph.ops[at] for at in region), []).append(region)
        decision = Reason.IN_FUSED_REGION(self.graph.labels(region, 9), run.largest_error())
        for at in set(unexposable) - self.state.substituted:
            self.checks[at] = NodeCheck(decision)
