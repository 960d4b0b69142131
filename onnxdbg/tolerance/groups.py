"""Whether a group of nodes, run together, is further from the reference than rounding can carry it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from onnxdbg.base.records import Tensor
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.measure.compare import Mismatch, mismatch
from onnxdbg.tolerance.mismatch import is_misshapen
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
    run: SubgraphRun, criteria: Criteria = USUAL, only: Iterable[str] | None = None
) -> Mismatch | None:
    """The gravest difference in the run's outputs that rounding does not explain."""
    graph, tensors = run.trace.graph, run.tensors
    names = (n for n in (tensors if only is None else only) if n in tensors and n not in criteria.ignored)
    differing = [tensors[name] for name in names if name in graph.producer and mismatch(tensors[name])]
    found = mismatch(*differing)
    if found is None or found.kind in ("dtype", "shape"):
        return found
    if len(run.nodes) == 1 and run.values.keys() >= set(graph.writes[run.nodes[0]]):
        return check_alone(run, run.nodes[0]).mismatch
    return mismatch(*(t for t in differing if not explain(Scope.GROUP, GroupMismatch(run, t, criteria))))


class GroupMismatch:
    """One output that differs when several nodes run together, with what a rule may ask about it."""

    def __init__(self, run: SubgraphRun, tensor: Tensor, criteria: Criteria = USUAL) -> None:
        self.run, self.tensor, self.criteria = run, tensor, criteria
        self.trace, self.graph = run.trace, run.trace.graph

    @property
    def at(self) -> int:
        """The node that wrote the tensor."""
        return self.graph.producer[self.tensor.name]

    @cached_property
    def nodes(self) -> list[int]:
        """Those of the run that the tensor depends on."""
        return self.graph.ancestors(self.at, self.run.nodes)


class FusedMismatch(GroupMismatch):
    """The same, where a rule may also run parts of the group on the target."""

    def __init__(
        self, runner: SubgraphRunner, run: SubgraphRun, tensor: Tensor, criteria: Criteria = USUAL
    ) -> None:
        super().__init__(run, tensor, criteria)
        self.runner = runner

    def is_beyond(self, criteria: Criteria) -> bool:
        return unexplained(self.run, criteria, [self.tensor.name]) is not None

    def excuse(self) -> Decision | None:
        """A shape can follow from values, as NonZero's does. The reference must then give this very shape."""
        if not is_misshapen(self.tensor):
            return explain(Scope.FUSED, self)
        last = self.last_on_its_inputs()
        return Reason.FLIP(self.graph.ops[self.at]) if last and last.decision.verdict != "unchecked" else None

    def last_on_its_inputs(self) -> NodeCheck | None:
        """The node that wrote the tensor, taken to have read what the nodes before it give, if those are sound."""
        others = set(self.run.nodes).difference([self.at], self.graph.downstream([self.at], self.run.nodes))
        whole = self.with_all_outputs() if others else None
        if (
            whole is None
            or (upstream := self.runner.run(others)).failure
            or unexplained(upstream, self.criteria)
        ):
            return None
        values = upstream.values | {name: whole.run.values[name] for name in self.graph.writes[self.at]}
        return check_exposed(SubgraphRun.of(self.trace, [self.at], values, self.run.rerun), self.nodes)[
            self.at
        ]

    def with_all_outputs(self) -> FusedMismatch | None:
        """The same, from a run that also gives the other outputs of the node that wrote the tensor."""
        run, writes = self.run, self.graph.writes[self.at]
        if not run.values.keys() >= set(writes):
            run = self.runner.run(run.nodes, writes)
        return None if run.failure else FusedMismatch(self.runner, run, self.tensor, self.criteria)
