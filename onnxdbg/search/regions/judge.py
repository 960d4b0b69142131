"""How one region did, and whether the rules on rounding explain the difference between its two sides."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TypeVar

from onnxdbg.base.records import Tensor, Verdict
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.subgraphs import Rerun, SubgraphRun
from onnxdbg.measure.compare import Mismatch, worst_element
from onnxdbg.search.regions.cut import Region, Values
from onnxdbg.tolerance.groups import USUAL, Criteria, unexplained
from onnxdbg.tolerance.nodes import check_alone
from onnxdbg.worker.outcome import Failure

C = TypeVar("C", bound="RegionCheck")


@dataclass
class RegionCheck:
    """How one region did, when both sides had the same inputs. It is at fault once `fail` has been called."""

    decision: Decision = field(default_factory=Reason.WITHIN_LIMIT)
    own: dict[str, Tensor] = field(default_factory=dict)  # its outputs, with the error that it adds itself
    actual: Values = field(default_factory=dict)  # those outputs on the side that is judged
    lossy: bool = False  # whether that side gives up precision on purpose
    kind: str = ""
    tensor: str | None = None
    facts: list[str] = field(default_factory=list)
    failure: Failure | None = None

    @property
    def verdict(self) -> Verdict:
        return self.decision.verdict

    @property
    def wrong(self) -> bool:
        return self.verdict == "diverged"

    @property
    def passed(self) -> bool:
        return self.verdict in ("match", "tolerated")

    @property
    def error(self) -> float:
        return max((math.inf if t.error is None else t.error for t in self.own.values()), default=math.inf)

    def decide(self: C, decision: Decision) -> C:
        self.decision = decision
        return self

    def fail(self: C, kind: str, tensor: str | None, *facts: str | None) -> C:
        self.kind, self.tensor, self.facts = kind, tensor, list(filter(None, facts))
        return self.decide(Reason.AT_FAULT(self.facts[0]))

    def differs(self: C, found: Mismatch, *facts: str | None) -> C:
        element = worst_element(found.tensor) if found.kind in ("values", "nonfinite") else None
        return self.fail(found.kind, found.tensor.name, found.message, element, *facts)


def explain(
    trace: ReferenceTrace,
    region: Region,
    other: Values,
    rerun: Rerun | None = None,
    criteria: Criteria = USUAL,
    *,
    by_last_node: bool = True,
) -> Decision | Mismatch:
    """`trace` has the region's nodes as the reference ran them, and `other` the other side's outputs.

    `rerun` runs the other side on new inputs. Without it, a difference that needs a retest stays unchecked.
    The rules for the last node alone are asked first, unless `by_last_node` is false.
    """
    last = region.nodes[-1]
    nodes = trace.graph.without_constants(region.nodes) or [last]
    if by_last_node or len(nodes) == 1:
        values = {name: other.get(name) or trace.expected[name] for name in trace.graph.writes[last]}
        alone = check_alone(SubgraphRun.of(trace, [last], values, rerun), last)
        # Where the whole region can be retested, its last node alone cannot, and that must excuse nothing.
        if len(nodes) == 1 or not (alone.mismatch or (rerun and alone.decision.verdict == "unchecked")):
            return alone.mismatch or alone.decision
    return unexplained(SubgraphRun.of(trace, nodes, other, rerun), criteria) or Reason.WITHIN_LIMIT()
