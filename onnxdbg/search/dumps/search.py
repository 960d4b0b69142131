"""Judges a dump with no conversion. A region's own error is its fault, whatever went wrong earlier."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from onnxdbg.base.records import Finding
from onnxdbg.base.thresholds import WIDEST_USEFUL_BOUND
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.results import make_finding
from onnxdbg.measure.compare import Mismatch, mismatch
from onnxdbg.search.regions import RegionFault
from onnxdbg.search.regions.cut import Region, Values, cut_region
from onnxdbg.search.regions.judge import RegionCheck, explain
from onnxdbg.search.regions.recorded import RecordedSearch
from onnxdbg.search.regions.results import RegionResults
from onnxdbg.targets import Recorded
from onnxdbg.tolerance.groups import Criteria

_NOT_THE_MODEL = (
    "onnxruntime computes this from the model, and the recording is taken to be right. "
    "So the model differs from what was recorded, whatever the target does."
)


class DumpSearch(RecordedSearch):
    """The pairs are the dumped tensors."""

    def __init__(self, trace: ReferenceTrace, dumped: Values, *, trusted: bool) -> None:
        # A right shape says nothing of the values, so what makes those is no part of the region that reads it.
        shapes_fit = all(value.shape == trace.shape(name) for name, value in dumped.items())
        self._ends = ("Shape", "Size") if shapes_fit else ()
        super().__init__(trace, dumped, trusted=trusted)

    def cut(self, outputs: Sequence[str], paired: Collection[str]) -> Region:
        return cut_region(self.graph, outputs, paired, self._ends)

    def false_pairs(self) -> set[str]:
        """A dump's names are the user's word for what it holds."""
        return set()

    def judge(self, region: Region, check: RegionCheck) -> RegionCheck:
        graph, trace, dumped = self.graph, self.replays[region], self.recorded(region)
        if unrepeatable := [at for at in region.nodes[:-1] if self._may_vary(at)]:
            return RegionCheck(Reason.NOT_REPEATABLE(graph.label(unrepeatable[0])))
        if any(self.pairs[name].dtype != self.trace.dtype(name) for name in region.inputs):
            return RegionCheck(Reason.CANNOT_REPLAY())
        found, worst = explain(trace, region, dumped), mismatch(*check.own.values())
        if isinstance(found, Mismatch) and len(graph.without_constants(region.nodes)) > 1:
            # A node that uses all of its limit in 16 bits would make any fault pass for rounding.
            lenient = Criteria(whole_limit=not trace.precision(region.nodes).reduced, any_draw=True)
            found = explain(trace, region, dumped, criteria=lenient, by_last_node=False)
            found = (
                found
                if isinstance(found, Mismatch)
                else Reason.ROUNDING_ADDS_UP(graph.labels(region.nodes, 4))
            )
        as_group = self.settle(check, found).decision.reason in (Reason.WITHIN_LIMIT, Reason.ROUNDING_ADDS_UP)
        if as_group and worst and (worst.tensor.error or 0) > WIDEST_USEFUL_BOUND:
            check.decide(Reason.REGION_TOO_LARGE(f'"{worst.tensor.name}"', worst.tensor.error))
        return check

    def fault(self, region: Region, cleared: set[int]) -> RegionFault:
        """A device can also go wrong in the arithmetic on shapes and weights."""
        graph, fault = self.graph, super().fault(region, cleared)
        fault.nodes = nodes = graph.without_constants(region.nodes) or fault.nodes
        fault.facts += [_NOT_THE_MODEL] * self.trusted
        if len(nodes) > 1:
            likely = [at for at in nodes if at not in cleared]
            fault.facts.append(
                f"The fault is in at least one of these {len(nodes)} nodes, whose own outputs were not dumped."
            )
            if likely and len(likely) < len(nodes):
                fault.facts.append(
                    f"Most likely it is in {graph.labels(likely, 9)}: the rest also feed tensors that are right."
                )
            if inner := graph.all_writes([at for at in likely or nodes if at != nodes[-1]]):
                fault.facts.append(
                    f'To narrow it down, dump more of their outputs, starting with "{inner[len(inner) // 2]}".'
                )
        return fault

    def _may_vary(self, at: int) -> bool:
        is_unsorted = self.graph.ops[at] == "TopK" and not self.graph.attribute(at, "sorted", 1)
        return is_unsorted or at in self.trace.random


class DumpResults(RegionResults[DumpSearch]):
    """A finding's case is for the device to run, or for onnxruntime if the dump is right."""

    unpaired = Reason.NOT_DUMPED()

    def __init__(self, search: DumpSearch, dump: Recorded) -> None:
        super().__init__(search)
        self.dump = dump

    def finding(self, fault: RegionFault) -> Finding:
        graph, check, code = self.graph, fault.check, self.dump.code()
        key = f"{check.kind} {[(graph.ops[at], list(map(str, graph.nodes[at].attribute))) for at in fault.nodes]}"
        make = self.search.case(fault.regions[0])
        case = make if self.search.trusted else lambda: replace(make(), code=code, versions={}, python=None)
        return make_finding(graph.named(fault.nodes), check.kind, check.tensor, fault.facts, key, case)

    def outputs_explained(self) -> bool:
        compared = {name for check in self.search.checks.values() for name in check.own}
        return all(name in compared for name in self.graph.outputs if name in self.graph.producer)
