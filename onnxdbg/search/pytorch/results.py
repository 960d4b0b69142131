"""A finished search of an export as node results and findings."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import cached_property

import torch

from onnxdbg.base.phrases import some
from onnxdbg.base.records import Finding, SourceLine, Tensor
from onnxdbg.engine.results import GraphResult, make_finding
from onnxdbg.graph.source import sources
from onnxdbg.measure.compare import compare, expected_only, mismatch
from onnxdbg.search.pytorch.recording import AtenCall
from onnxdbg.search.pytorch.search import ExportSearch
from onnxdbg.search.pytorch.stages import Diagnosis, diagnose
from onnxdbg.search.regions import RegionFault
from onnxdbg.search.regions.cut import Region
from onnxdbg.search.regions.results import RegionResults

MOST_DIAGNOSED = 8  # each costs an export
MOST_RIGHT_WHEN_FRESH = 2  # the wrong checkpoint makes a fault of every layer


class ExportResults(RegionResults[ExportSearch]):
    """A finding tells which operations of the module it stands for, and what a fresh export of them showed."""

    def __init__(self, search: ExportSearch, diagnoses: dict[str, Diagnosis]) -> None:
        """`diagnoses` is shared between samples, so that each fault is exported again only once."""
        super().__init__(search)
        self.session, self.diagnoses = search.session, diagnoses

    def graph_result(self) -> GraphResult:
        result = super().graph_result()
        for tensor in result.outputs:
            if tensor.name not in self.graph.producer and (found := mismatch(tensor)):
                facts = [found.message, "The export is at fault: no node computes this output."]
                result.findings.append(make_finding([], found.kind, tensor.name, facts))
        return result

    def uncompared(self, name: str) -> Tensor:
        workspace, value = self.session.workspace, self.trace.expected.get(name)
        if name in self.search.pairs:
            return expected_only(name, self.search.pairs[name], workspace)
        if value is None:
            return Tensor(name)
        kept = workspace.keep(value)
        return Tensor(
            name, actual_dtype=value.dtype, actual_shape=value.shape, run="exposed", actual_source=kept
        )

    def final_output(self, name: str) -> Tensor:
        session, expected = self.session, self.search.outputs[name].stored
        if expected is None:
            return Tensor(name)
        if name in self.graph.producer:
            return (not self.search.failure and self.search.accumulated(name)) or self.uncompared(name)
        actual = self.trace.feeds.get(name) or session.workspace.store({name: self.trace.array(name)})[name]
        limit = session.precision([expected.dtype]).limit(session.tolerance)
        return compare(name, expected, actual, limit, "exposed", session.workspace)

    def outputs_explained(self) -> bool:
        outputs = map(self.final_output, self.graph.outputs)
        return all(t.expected_dtype and t.actual_dtype for t in outputs) and all(f.nodes for f in self.faults)

    def finding(self, fault: RegionFault) -> Finding:
        search, graph, check = self.search, self.graph, fault.check
        if not fault.regions:
            return make_finding([], check.kind, None, fault.facts)
        region = fault.regions[0]
        facts, case = list(fault.facts), search.case(region, {"torch": str(torch.__version__)})
        if not fault.nodes:
            return make_finding([], check.kind, check.tensor, facts, case=case)
        calls, operators = search.calls(region), [graph.ops[at] for at in fault.nodes]
        key = f"export {check.kind} {operators} {sorted({str(call.frame) for call in calls})}"
        diagnosis = self._diagnosis(region, key)
        if check.kind == "unsupported":
            facts.append(
                "The export cannot be checked here, since it needs what onnxruntime lacks on the CPU."
            )
        else:
            how = f": PyTorch computes this with {_listed(calls)}" if calls else ""
            facts.append(f"The export is at fault{how}.")
        if origin := search.origins.get(region):
            facts.append(f'"{origin}" is off by very little, and the nodes after it magnify that.')
        if lost := self._without_nodes(calls, fault.nodes):
            facts.append(f"The export has no node of its own for {_listed(lost)}.")
        if diagnosis.fresh_is_right:
            facts.append(
                "A fresh export of just these operations is right. Check that the file was exported from this module "
                "with these weights, that it was not changed since, and that its shapes were meant to vary."
            )
        finding = make_finding(graph.named(fault.nodes), check.kind, check.tensor, facts, key, case)
        source = self._source(origin or str(check.tensor), calls, diagnosis.call)
        return replace(finding, source=source, cause=diagnosis.cause)

    def _diagnosis(self, region: Region, key: str) -> Diagnosis:
        diagnoses = self.diagnoses
        right = sum(each.fresh_is_right for each in diagnoses.values())
        affordable = len(diagnoses) < MOST_DIAGNOSED and time.monotonic() < self.session.deadline
        if key not in diagnoses and affordable and right < MOST_RIGHT_WHEN_FRESH:
            self.session.tell("exporting the faulty operations again")
            diagnoses[key] = diagnose(self.search, region, legacy=self.search.pairing.translated is None)
        return diagnoses.get(key, Diagnosis())

    @cached_property
    def _source_lines(self) -> dict[str, SourceLine]:
        return sources(self.graph.model.proto)

    def _source(self, name: str, calls: list[AtenCall], guilty: AtenCall | None) -> SourceLine | None:
        """The run knows the innermost line, and has one for a legacy export too. Else it is the metadata's."""
        told = self._source_lines.get(self.graph.names[self.graph.producer[name]])
        call = guilty and next((c for c in calls if (c.op, c.stack) == (guilty.op, guilty.stack)), None)
        if call is None and told and told.line:
            call = self.search.values[name].call
            call = call if call and call.is_under(told.file, told.line) else None
        elif call is None and len({each.frame for each in calls}) == 1:
            call = calls[-1]
        if call is None or call.frame is None:
            return told
        # A module that is shared has several names, and the metadata has the one that was used.
        same = (
            told and told.module is not None and self.search.recording.names.get(told.module) == call.module
        )
        return SourceLine(told.module if told and same else call.module, *call.frame)

    def _without_nodes(self, calls: list[AtenCall], blamed: list[int]) -> list[AtenCall]:
        """Told only where every node belongs to a known call, since the others may be what became of the rest."""
        pairing = self.search.pairing
        if pairing.translated is None or not pairing.matched_nodes.issuperset(blamed):
            return []
        return [call for call in calls if call not in pairing.translated and not call.op.is_view]


def _listed(calls: list[AtenCall]) -> str:
    def label(call: AtenCall) -> str:
        return f"{call.name} ({call.frame.file}:{call.frame.line})" if call.frame else call.name

    return some(list(dict.fromkeys(map(label, calls))))
