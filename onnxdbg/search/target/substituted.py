"""Faults of fusion at and beside a node that was substituted without blame.

Once the reference's values stand in for a node, its inputs and outputs are exposed in every later run. That
undoes any fusion there, so each such node gets a last run among its neighbours.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxdbg.base.thresholds import COMPARABLE_FACTOR
from onnxdbg.engine.shrink import Shows, grow
from onnxdbg.engine.subgraphs import SubgraphRunner
from onnxdbg.measure.compare import Mismatch, mismatch
from onnxdbg.measure.distance import measure
from onnxdbg.search.target.fusions import blame_group
from onnxdbg.search.target.state import SearchState
from onnxdbg.tolerance.groups import Criteria, FusedMismatch, unexplained
from onnxdbg.tolerance.retest import passes_retest
from onnxdbg.tolerance.rules import Scope, explain

NEIGHBOURS = 15


def check_fusions_around_substitutes(runner: SubgraphRunner, state: SearchState) -> None:
    graph = runner.graph
    blamed = {at for blame in state.blames for at in blame.nodes}
    for at in sorted(
        state.substituted.intersection(state.checks) - blamed - runner.trace.random - state.victims.keys()
    ):
        runner.session.tell(f"checking the fusions around {graph.label(at)}")
        after = graph.downstream([at], state.live)
        others = set(state.live).difference(after)
        for among, hides_node in ((others, False), (after, True)):
            fusion = _Fusion(runner, at, graph.nearest(at, among)[:NEIGHBOURS], hides_node)
            if (group := fusion.faulty_group()) and (found := fusion.difference(group)):
                blame_group(runner, state, runner.run(group), found)
                break


@dataclass
class _Fusion:
    """One node with the nodes `near` it: those before it, or with `hides_node` those after it."""

    runner: SubgraphRunner
    at: int
    near: list[int]
    hides_node: bool

    def faulty_group(self) -> list[int] | None:
        group = self._smallest(lambda nodes: bool(self.difference(nodes)))
        if group is None or not self._is_allowed(group):
            return group
        # The smallest group shows only what is allowed. A larger one may be wrong in another way.
        allowed = self.runner.run(group)

        def shows_more(nodes: Sequence[int]) -> bool:
            found = self.difference(nodes)
            known = allowed.tensors.get(found.tensor.name) if found else None
            if not found or not known or known.error is None:
                return False
            between = measure(known.actual, found.tensor.actual)
            more = between is None or between.nonfinite or between.l2 > COMPARABLE_FACTOR * known.error
            return bool(more) and not self._is_allowed(nodes)

        return self._smallest(shows_more)

    def difference(self, nodes: Sequence[int]) -> Mismatch | None:
        """An output, of the node or after it, that is neither the reference's nor what exposing gives."""
        runner, graph = self.runner, self.runner.graph
        if len(nodes) == 1 or (run := runner.run(nodes)).failure:
            return None
        for name in graph.all_writes([self.at, *graph.downstream([self.at], nodes)]):
            if found := unexplained(run, Criteria(any_draw=True), [name]):
                exposed, limit = runner.expose(run.nodes).values.get(name), runner.trace.limit(nodes)
                if exposed and mismatch(
                    runner.trace.compare(name, run.values[name], limit, expected=exposed)
                ):
                    return found
        return None

    def _smallest(self, shows: Shows) -> list[int] | None:
        return grow(self.runner.graph, self.at, self.near, shows) if shows([self.at, *self.near]) else None

    def _is_allowed(self, nodes: Sequence[int]) -> bool:
        found = self.difference(nodes)
        assert found
        group = FusedMismatch(self.runner, self.runner.run(nodes), found.tensor)
        # What is allowed of a hidden node cannot be told from the rest, except on inputs that need no allowance.
        return bool(
            explain(Scope.FUSED, group)
            or (
                self.hides_node
                and passes_retest(self.runner.trace, self.runner.rerun, group.nodes, found.tensor.name)
            )
        )
