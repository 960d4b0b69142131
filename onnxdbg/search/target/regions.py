"""Nodes that cannot be watched alone: exposing them makes the target fail, or moves them to the CPU."""

from __future__ import annotations

from collections.abc import Sequence

from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.shrink import grow
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph.repeats import find_repeats
from onnxdbg.search.target.fusions import settle_group
from onnxdbg.search.target.state import SearchState
from onnxdbg.tolerance.groups import unexplained
from onnxdbg.tolerance.nodes import NodeCheck

MOST_NEIGHBOURS = 63
MOST_MISSES = 8


class Regions:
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
                twin = sorted(repeat.values())
                if (
                    repeat[at] in unexposable
                    and repeat[at] not in self.checks
                    and self._holds(repeat[at], twin)
                ):
                    self._compare(twin, [other for other in unexposable if other in twin])
        return len(self.state.substituted) > substituted

    def point_at_costliest(self, whole: SubgraphRun) -> None:
        """Note the kind of region that causes most of the final error, if one does."""
        error = self.runner.largest_error(whole)
        for ops, regions in self.found.items():
            inner = [name for region in regions for name in self.graph.all_writes(region)]
            unfused = self.runner.run(whole.nodes, inner) if error else None
            if (
                unfused
                and not unfused.failure
                and (rest := self.runner.largest_error(unfused, whole.values)) < error / 2
            ):
                first, last = (self.graph.names[regions[0][end]] for end in (0, -1))
                repeated = f", and in {len(regions) - 1} more places" if len(regions) > 1 else ""
                self.runner.session.note(
                    f"The largest source of the final error is the fused {_pattern_name(ops)} from {first} to "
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
        if unexplained(self.runner, run):
            settle_group(self.runner, self.state, run)
        if len(region) > 1:
            self.found.setdefault(tuple(self.graph.ops[at] for at in region), []).append(region)
        decision = Reason.IN_FUSED_REGION(self.graph.labels(region, 9), self.runner.largest_error(run))
        for at in set(unexposable) - self.state.substituted:
            self.checks[at] = NodeCheck(decision)


def _pattern_name(ops: tuple[str, ...]) -> str:
    spelled = "+".join(ops)
    return f"GELU ({spelled})" if "Erf" in ops and "Mul" in ops else spelled
