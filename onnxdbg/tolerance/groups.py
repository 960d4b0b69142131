"""Whether a group of nodes, run together, is further from the reference than rounding can carry it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.inspectors._compare import Mismatch, mismatch
from onnxdbg.records import Tensor
from onnxdbg.runner.store import Stored
from onnxdbg.tolerance.nodes import NodeCheck, check_alone, check_exposed
from onnxdbg.tolerance.rules import Scope, explain


@dataclass(frozen=True)
class Criteria:
    """How strictly the outputs of a group are judged."""

    ignored: Collection[str] = ()  # tensors whose differences are accounted for already
    whole_limit: bool = False  # each node may use all of its limit, rather than one rounding step
    any_draw: bool = False  # one draw of noise that reaches as far is enough, rather than most draws


USUAL = Criteria()


def unexplained(
    runner: SubgraphRunner, run: SubgraphRun, criteria: Criteria = USUAL, only: Iterable[str] | None = None
) -> Mismatch | None:
    """The gravest difference in the run's outputs that rounding does not explain."""
    graph, tensors = runner.graph, runner.compared_outputs(run)
    names = (n for n in (tensors if only is None else only) if n in tensors and n not in criteria.ignored)
    differing = [tensors[name] for name in names if name in graph.producer and mismatch(tensors[name])]
    found = mismatch(*differing)
    if found is None or found.kind in ("dtype", "shape"):
        return found
    if len(run.nodes) == 1 and run.values.keys() >= set(graph.writes[run.nodes[0]]):
        return check_alone(runner, run.nodes[0], run.values).mismatch
    return mismatch(
        *(t for t in differing if not explain(Scope.GROUP, GroupMismatch(runner, run, t, criteria)))
    )


class GroupMismatch:
    """One output that differs when several nodes run together, with what a rule may ask about it."""

    def __init__(
        self, runner: SubgraphRunner, run: SubgraphRun, tensor: Tensor, criteria: Criteria = USUAL
    ) -> None:
        self.runner, self.trace, self.graph = runner, runner.trace, runner.graph
        self.run, self.tensor, self.criteria = run, tensor, criteria

    def is_beyond(self, criteria: Criteria) -> bool:
        return unexplained(self.runner, self.run, criteria, [self.tensor.name]) is not None

    def is_sound(self, other: SubgraphRun) -> bool:
        return not other.failure and not unexplained(self.runner, other, self.criteria)

    def check_last(self, inputs: Mapping[str, Stored]) -> NodeCheck:
        """The group's last node, taken to have read these inputs."""
        last = self.run.nodes[-1]
        return check_exposed(self.runner, [last], {**inputs, **self.run.values}, "isolated")[last]
