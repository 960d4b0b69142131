"""Faults of fusion at and beside a node that was substituted without blame.

Once the reference's values replace a node, its inputs and outputs are exposed in every later run. That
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
from onnxdbg.search.target.randomness import pinned_among
from onnxdbg.search.target.state import SearchState
from onnxdbg.tolerance.groups import Criteria, FusedMismatch, unexplained
from onnxdbg.tolerance.retest import passes_retest

NEIGHBOURS = 15


def check_fusions_around_substitutes(runner: SubgraphRunner, state: SearchState) -> None:
    graph = runner.graph
    blamed = {at for blame in state.blames for at in blame.nodes}
    blamed |= state.substituted - state.checks.keys()  # on an earlier sample or iteration
    sound = set(range(len(graph))) - blamed - runner.trace.random - state.unchecked.keys()
    for at in sorted(state.substituted.intersection(state.checks, sound) - state.victims.keys()):
        runner.session.tell(f"checking the fusions around {graph.label(at)}")
        after = graph.downstream([at], state.live)
        sound.difference_update(node for blame in state.blames for node in blame.nodes)
        for among, most in (
            (set(state.live).difference(after), NEIGHBOURS),
            (after, NEIGHBOURS),
            (sound, 2 * NEIGHBOURS),
        ):
            if at not in sound or _Fusion(runner, at, graph.nearest(at, among)[:most]).blame(state):
                break


def check_fusions_around_random_nodes(runner: SubgraphRunner, state: SearchState) -> None:
    """With its distribution narrowed to one value, a random node can run among its neighbours too."""
    graph = runner.graph
    for at in sorted(at for at in runner.trace.random if not graph.is_container(at)):
        near = graph.nearest(at, state.live)[:NEIGHBOURS]
        if pinned := pinned_among(runner.trace, at, near):
            _Fusion(pinned, at, near).blame(state)


@dataclass
class _Fusion:
    """One node with the nodes `near` it."""

    runner: SubgraphRunner
    at: int
    near: list[int]

    def blame(self, state: SearchState) -> bool:
        """Whether there is a faulty group."""
        group = self.faulty_group() or []
        if found := group and self.difference(group):
            blame_group(self.runner, state, self.runner.run(group), found)
        return bool(found)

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
                return bool(found) and not known and not self._is_allowed(nodes)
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
        if group.excuse():
            return True
        if found.kind == "dtype" or group.at == self.at:
            return False
        # What is allowed of a hidden node cannot be told from the rest, except on inputs that need no allowance.
        return self._follows_from_node(group) or bool(
            passes_retest(self.runner.trace, self.runner.rerun, group.nodes, found.tensor.name)
        )

    def _follows_from_node(self, group: FusedMismatch) -> bool:
        """Whether the reference gives the same, from what the node gives when fused only with those before it."""
        trace, name = self.runner.trace, group.tensor.name
        after = trace.graph.downstream([self.at], group.run.nodes)
        before = self.runner.run(set(group.run.nodes).difference(after))
        replayed = trace.replay(after, [name], before.values).values.get(name)
        limit = trace.limit(group.nodes)
        return bool(
            replayed and not mismatch(trace.compare(name, group.run.values[name], limit, expected=replayed))
        )
