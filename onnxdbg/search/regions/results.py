"""A finished search as a decision for each node, and findings."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any, Generic, TypeVar

from onnxdbg.base.records import Finding, Tensor
from onnxdbg.base.status import SEVERITY
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.results import GraphResult, NodeResult
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.regions import RegionFault, RegionSearch
from onnxdbg.search.regions.cut import Region

S = TypeVar("S", bound=RegionSearch[Any, Any])


class RegionResults(Generic[S]):
    """A front end words the findings, and says what the final outputs were."""

    unpaired = Reason.NO_COUNTERPART()  # for a node that lies in no region
    unplaced = Reason.CANNOT_COMPARE_APART("the rest of the model")  # in a faulty one, if no node is named

    def __init__(self, search: S) -> None:
        self.search, self.graph, self.trace = search, search.graph, search.trace
        self.faults = search.faults()
        self.blamed = {at: fault for fault in self.faults for at in fault.nodes}
        self.regions_of: dict[int, list[Region]] = defaultdict(list)
        for region in search.regions:
            for at in region.nodes:
                self.regions_of[at].append(region)
        self._main = {region: self.graph.main_nodes(region.nodes) for region in search.regions}
        self._disturbed: set[str] = set()  # tensors that may differ by more than ordinary rounding

    def finding(self, fault: RegionFault) -> Finding:
        raise NotImplementedError

    def final_output(self, name: str) -> Tensor:
        return self.tensor(name, next(iter(self.regions_of.get(self.graph.producer.get(name, -1), ())), None))

    def outputs_explained(self) -> bool:
        """Whether the final outputs were compared, and the regions account for how they differ."""
        raise NotImplementedError

    def uncompared(self, name: str) -> Tensor:
        return self.trace.uncompared(name)

    def graph_result(self) -> GraphResult:
        nodes = list(map(self._node, range(len(self.graph))))
        findings = list(map(self.finding, self.faults))
        outputs = list(map(self.final_output, self.graph.outputs))
        inputs = list(map(self.trace.uncompared, self.trace.feeds))
        return GraphResult(nodes, findings, outputs, self.outputs_explained(), inputs)

    def region_of(self, at: int) -> Region | None:
        """The one that showed the node's fault, or else the smallest of those in which it did best."""
        if at in self.blamed and at in self.blamed[at].regions[0].nodes:
            return self.blamed[at].regions[0]
        return min(
            self.regions_of.get(at, ()),
            key=lambda region: (SEVERITY.index(self.search.check(region).verdict), len(region.nodes)),
            default=None,
        )

    def decide(self, at: int, region: Region, source: str | None) -> Decision:
        """`source` is an input of the node that a fault or an allowance has reached."""
        graph, check = self.graph, self.search.check(region)
        decision, differs = check.decision, any(map(self.differs, region.outputs))
        if fault := self.blamed.get(at):
            others = graph.labels([other for other in fault.nodes if other != at], 4)
            return (
                Reason.IN_FAULTY_REGION(others, fault.facts[0]) if others else Reason.AT_FAULT(fault.facts[0])
            )
        if check.wrong:
            return Reason.BESIDE_CULPRIT() if self.blamed else self.unplaced
        if not check.passed:
            return decision
        if source and differs and (decision.verdict == "match" or (check.lossy and self.faults)):
            return Reason.INPUT_DIFFERS(source)
        if graph.ops[at] == "Constant":
            return Reason.THROUGH_READERS()
        if (members := self._main[region]) != [at]:
            why = "" if decision.verdict == "match" else f"; {decision}"
            return Reason.IN_REGION(graph.labels(members), why, verdict=decision.verdict)
        return Reason.ROUNDING_CARRIED() if differs and decision.verdict == "match" else decision

    def differs(self, name: str) -> bool | None:
        tensor = self.search.accumulated(name)
        return None if tensor is None else mismatch(tensor) is not None

    def tensor(self, name: str, region: Region | None, blamed: bool = False) -> Tensor:
        """A culprit shows the run that showed its fault, and any other node the run of the whole model."""
        accumulated = self.search.accumulated(name)
        own: Tensor | None = self.search.check(region).own.get(name) if region else None
        if own and (blamed or accumulated is None):
            return replace(own, error=(accumulated or own).error, own_error=own.error)
        return (
            replace(accumulated, own_error=own.error if own else None)
            if accumulated
            else self.uncompared(name)
        )

    def _node(self, at: int) -> NodeResult:
        graph, region = self.graph, self.region_of(at)
        source = next((name for name in graph.reads[at] if name in self._disturbed), None)
        if region:
            node = NodeResult(graph.nodes[at], self.decide(at, region, source))
        else:
            used = at not in graph.unused
            node = NodeResult(graph.nodes[at], self.unpaired if used else Reason.UNUSED(), ran=used)
        node.outputs = [self.tensor(name, region, at in self.blamed) for name in graph.writes[at]]
        if at in self.blamed:
            self._disturbed.update(graph.writes[at])
        elif source:
            self._disturbed.update(name for name in graph.writes[at] if self.differs(name) is not False)
        elif region and node.verdict != "match" and not self.search.check(region).lossy:
            self._disturbed.update(filter(self.differs, graph.writes[at]))
        return node
