"""A finished comparison as a decision for each node of the original, and findings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from onnxdbg.base.records import Case, Finding, Tensor
from onnxdbg.base.status import SEVERITY
from onnxdbg.base.store import Stored
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.results import GraphResult, NodeResult, make_finding
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph import ops
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.rewrite.alignment import Region
from onnxdbg.search.rewrite.case import case_maker
from onnxdbg.search.rewrite.faults import Fault, faults
from onnxdbg.search.rewrite.search import RewriteSearch
from onnxdbg.tolerance.groups import Criteria, unexplained


class RewriteResults:
    """Turns the check of each region into results and findings for the original's nodes."""

    def __init__(self, comparison: RewriteSearch) -> None:
        self.comparison = comparison
        self.runner = comparison.runner
        self.alignment = comparison.alignment
        self.ours = self.runner.ours
        self.faults = faults(comparison)
        self.blamed = {at: fault for fault in self.faults for at in fault.nodes}
        self.regions_of: dict[int, list[Region]] = defaultdict(list)
        for region in comparison.regions:
            for at in region.nodes:
                self.regions_of[at].append(region)
        self._after_fault: set[str] = set()

    def graph_result(self) -> GraphResult:
        ours, trace = self.ours, self.runner.trace
        live = set(ours.producers_of(ours.outputs))
        nodes = [self._node(at, at in live) for at in range(len(ours))]
        inputs = list(map(trace.uncompared, trace.feeds))
        outputs = [self.final(name, self._final_value(name)) for name in ours.outputs]
        findings = [self._finding(fault) for fault in self.faults]
        return GraphResult(nodes, findings, outputs, self._explained(), inputs, self._case_of)

    def final(self, name: str, value: Stored | None, run: str = "untouched") -> Tensor:
        """A value of the rewrite against the reference's, shown in the type that the rewrite gave it."""
        if value is None or name not in self.alignment.pairs:
            return self.runner.trace.uncompared(name)
        return self._as_given(self.comparison.against_reference(name, value, run), value)

    def _as_given(self, tensor: Tensor, value: Stored) -> Tensor:
        if self.alignment.pairs[tensor.name].quant:  # codes say nothing to a reader
            return tensor
        return replace(
            tensor, actual_dtype=value.dtype, actual_source=self.runner.session.workspace.keep(value)
        )

    def _final_value(self, name: str) -> Stored | None:
        other, runner = self.alignment.pairs.get(name), self.runner
        if other is None or other.name not in self.comparison.untouched.values:
            return None
        pinned = runner.seen.get(other.name) if runner.theirs.random else None
        return pinned or self.comparison.untouched.values[other.name]

    def _node(self, at: int, live: bool) -> NodeResult:
        ours = self.ours
        regions = self.regions_of.get(at, [])
        region = min(
            regions,
            key=lambda r: (SEVERITY.index(self.comparison.check(r).verdict), len(r.nodes)),
            default=None,
        )
        region = (
            self.blamed[at].regions[0]
            if at in self.blamed and at in self.blamed[at].regions[0].nodes
            else region
        )
        source = next((name for name in ours.reads[at] if name in self._after_fault), None)
        if region is None:
            node = NodeResult(ours.nodes[at], Reason.NO_COUNTERPART() if live else Reason.UNUSED(), ran=live)
        else:
            node = NodeResult(ours.nodes[at], self._decide(at, region, source))
            node.replaced_by, node.fallback = self._replaced_by(at, region), node.reason is Reason.FELL_BACK
        node.outputs = [self._tensor(name, region, at in self.blamed) for name in ours.writes[at]]
        if at in self.blamed or source:
            self._after_fault.update(
                n for n in ours.writes[at] if at in self.blamed or self._differs(n) is not False
            )
        return node

    def _decide(self, at: int, region: Region, source: str | None) -> Decision:
        decision, differs = self.comparison.check(region).decision, any(map(self._differs, region.outputs))
        if at in self.blamed:
            return Reason.AT_FAULT(self.blamed[at].facts[0])
        if decision.verdict in ("unchecked", "inherited"):
            return decision
        if decision.verdict == "diverged" and not any(fault.nodes for fault in self.faults):
            return Reason.REWRITE_FAILS()
        if self._fell_back(region):
            return Reason.FELL_BACK()
        if source and differs:
            return Reason.INPUT_DIFFERS(source)
        if decision.verdict == "diverged":
            return Reason.BESIDE_CULPRIT()
        if self.ours.ops[at] == "Constant":
            return Reason.THROUGH_READERS()
        if (members := self.alignment.data_nodes(region)) != [at]:
            why = "" if decision.verdict == "match" else f"; {decision}"
            return Reason.IN_REGION(self.ours.labels(members), why, verdict=decision.verdict)
        return Reason.ROUNDING_CARRIED() if differs and decision.verdict == "match" else decision

    def _fell_back(self, region: Region) -> bool:
        theirs, fallback = self.runner.theirs, self.comparison.untouched.fallback
        working = (theirs.names[at] for at in region.others if theirs.ops[at] not in ops.CONVERSIONS)
        return self.runner.worker is not self.runner.session.reference and not fallback.isdisjoint(working)

    def _differs(self, name: str) -> bool | None:
        tensor = self.comparison.accumulated(name)
        return None if tensor is None else mismatch(tensor) is not None

    def _replaced_by(self, at: int, region: Region) -> list[str]:
        ours, theirs = self.ours, self.runner.theirs
        namesake = theirs.position.get(ours.names[at])
        if (
            self.alignment.data_nodes(region) != [at]
            and namesake in region.others
            and theirs.ops[namesake] == ours.ops[at]
        ):
            return [ours.names[at]]
        return self.alignment.replacements(region)

    def _tensor(self, name: str, region: Region | None, blamed: bool) -> Tensor:
        """A culprit shows the run that showed its fault; any other node the rewrite's own run."""
        runner, accumulated = self.runner, self.comparison.accumulated(name)
        check = self.comparison.check(region) if region else None
        own = check.own.get(name) if check else None
        if check and own and (blamed or accumulated is None):
            error = own.error if accumulated is None else accumulated.error
            return replace(self._as_given(own, check.raw[name]), error=error, own_error=own.error)
        if accumulated is None:
            return runner.trace.uncompared(name)
        shown = self._as_given(accumulated, runner.seen[self.alignment.pairs[name].name])
        return replace(shown, own_error=own.error if own else None)

    def _finding(self, fault: Fault) -> Finding:
        check, culprits, shown = fault.check, self.ours.named(fault.nodes), fault.regions[:1]
        key = f"{check.kind} {[op for _, op in culprits]} {fault.facts[2:]}" if fault.facts[2:] else ""
        case = case_maker(self.runner, self.alignment, shown[0], check) if shown else None
        finding = make_finding(culprits, check.kind, check.tensor, fault.facts, key, case)
        replaced_by = [name for region in shown for name in self.alignment.replacements(region)]
        return replace(finding, replaced_by=replaced_by)

    def _case_of(self, node: str) -> Callable[[], Case] | None:
        for region in self.regions_of.get(self.ours.position.get(node, -1), ()):
            return case_maker(self.runner, self.alignment, region, self.comparison.check(region))
        return None

    def _explained(self) -> bool:
        """Whether the regions, each of which has its verdict, account for the rewrite's own outputs."""
        comparison, runner, session = self.comparison, self.runner, self.runner.session
        if missing := [
            n for n in self.ours.outputs if runner.rewrite.name_of(n) not in runner.theirs.outputs
        ]:
            session.note(
                f'The rewrite has no output "{missing[0]}", so that was not compared. If it was renamed, '
                f'say so: names={{"{missing[0]}": "new name"}}, or --names in a shell.'
            )
            return False
        values = {name: self._final_value(name) for name in self.ours.outputs if name in self.alignment.pairs}
        decoded = {
            n: runner.decoded(n, self.alignment.pairs[n], v) for n, v in values.items() if v is not None
        }
        if self.faults or len(decoded) < len(values):
            return bool(self.faults)
        checks = [comparison.check(region) for region in comparison.regions]
        found = mismatch(
            *(comparison.against_reference(n, v, "") for n, v in values.items() if v is not None)
        )
        if (
            found
            and any(j.verdict == "tolerated" or j.lossy for j in checks)
            and found.tensor.name in self.ours.producer
        ):
            if found.kind == "shape":
                session.note(
                    f'The rounding of the rewrite changes the shape of "{found.tensor.name}". {found.message}'
                )
            return found.kind in ("values", "shape")
        if found and found.tensor.name in self.ours.producer:
            nodes = tuple(
                at for at in self.ours.producers_of(self.ours.outputs) if at not in self.ours.random
            )
            found = unexplained(
                SubgraphRun.of(runner.trace, nodes, decoded, SubgraphRunner(runner.trace).rerun),
                Criteria(any_draw=True),
            )
        if found:
            session.note(f'"{found.tensor.name}" differs, and no region explains it. {found.message}')
        return found is None
