"""A finished comparison as a decision for each node of the original, and findings."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

from onnxdbg.base.records import Case, Finding, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.base.thresholds import FAR_APART, OTHER_ERROR_FACTOR
from onnxdbg.engine.final_outputs import describe_distance
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.results import GraphResult, make_finding
from onnxdbg.engine.subgraphs import SubgraphRun
from onnxdbg.graph import ops
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.regions import RegionFault
from onnxdbg.search.regions.cut import Region
from onnxdbg.search.regions.results import RegionResults
from onnxdbg.search.rewrite.case import region_case
from onnxdbg.search.rewrite.judge import RewriteCheck
from onnxdbg.search.rewrite.search import RewriteSearch
from onnxdbg.targets import ORT
from onnxdbg.tolerance.groups import Criteria, unexplained
from onnxdbg.worker.runner import OutOfTimeError


class RewriteResults(RegionResults[RewriteSearch]):
    """Steps and findings name the original's nodes, and their `replaced_by` those of the rewrite."""

    unplaced = Reason.REWRITE_FAILS()

    def __init__(self, search: RewriteSearch) -> None:
        super().__init__(search)
        self.runner, self.alignment = search.runner, search.alignment

    def graph_result(self) -> GraphResult:
        result = replace(super().graph_result(), case_of=self._case_of, help=list(self.search.untouched.help))
        for at, node in enumerate(result.nodes):
            if region := self.region_of(at):
                node.replaced_by, node.fallback = (
                    self._replaced_by(at, region),
                    node.reason is Reason.FELL_BACK,
                )
        return result

    def final_output(self, name: str) -> Tensor:
        return self.final(name, self._final_value(name))

    def final(self, name: str, value: Stored | None, run: str = "untouched") -> Tensor:
        """A value of the rewrite against the reference's, shown in the type that the rewrite gave it."""
        if value is None or name not in self.alignment.pairs:
            return self.runner.trace.uncompared(name)
        return self._as_given(self.search.against_reference(name, value, run), value)

    def _as_given(self, tensor: Tensor, value: Stored) -> Tensor:
        if self.alignment.pairs[tensor.name].quant:  # codes say nothing to a reader
            return tensor
        return replace(
            tensor, actual_dtype=value.dtype, actual_source=self.runner.session.workspace.keep(value)
        )

    def _final_value(self, name: str) -> Stored | None:
        other, runner = self.alignment.pairs.get(name), self.runner
        if other is None or other.name not in self.search.untouched.values:
            return None
        pinned = runner.seen.get(other.name) if runner.theirs.random else None
        return pinned or self.search.untouched.values[other.name]

    def decide(self, at: int, region: Region, source: str | None) -> Decision:
        decision = super().decide(at, region, source)
        beside = decision.reason is Reason.BESIDE_CULPRIT
        if at not in self.blamed and (beside or self.search.check(region).passed) and self._fell_back(region):
            return Reason.FELL_BACK()
        # What a faulty region's finding does not name is still there as it was.
        if beside and source and any(map(self.differs, region.outputs)):
            return Reason.INPUT_DIFFERS(source)
        return decision

    def _fell_back(self, region: Region) -> bool:
        theirs, fallback = self.runner.theirs, self.search.untouched.fallback
        working = (theirs.names[at] for at in region.others if theirs.ops[at] not in ops.CONVERSIONS)
        return self.runner.worker is not self.runner.session.reference and not fallback.isdisjoint(working)

    def _replaced_by(self, at: int, region: Region) -> list[str]:
        ours, theirs = self.graph, self.runner.theirs
        namesake = theirs.position.get(ours.names[at])
        if (
            ours.main_nodes(region.nodes) != [at]
            and namesake in region.others
            and theirs.ops[namesake] == ours.ops[at]
        ):
            return [ours.names[at]]
        return self.alignment.replacements(region)

    def tensor(self, name: str, region: Region | None, blamed: bool = False) -> Tensor:
        tensor = super().tensor(name, region, blamed)
        if region and tensor.run == "isolated":
            return self._as_given(tensor, self.search.check(region).raw[name])
        seen = tensor.run and self.runner.seen[self.alignment.pairs[name].name]
        return self._as_given(tensor, seen) if seen else tensor

    def finding(self, fault: RegionFault) -> Finding:
        check, culprits, shown = fault.check, self.graph.named(fault.nodes), fault.regions[:1]
        key = f"{check.kind} {[op for _, op in culprits]} {fault.facts[2:]}" if fault.facts[2:] else ""
        case = (
            region_case(self.runner, self.alignment, shown[0], cast(RewriteCheck, check)) if shown else None
        )
        finding = make_finding(culprits, check.kind, check.tensor, fault.facts, key, case)
        replaced_by = [name for region in shown for name in self.alignment.replacements(region)]
        return replace(finding, replaced_by=replaced_by)

    def _case_of(self, node: str) -> Callable[[], Case] | None:
        for region in self.regions_of.get(self.graph.position.get(node, -1), ()):
            return region_case(self.runner, self.alignment, region, self.search.check(region))
        return None

    def outputs_explained(self) -> bool:
        comparison, runner, session = self.search, self.runner, self.runner.session
        if missing := [
            n for n in self.graph.outputs if runner.rewrite.name_of(n) not in runner.theirs.outputs
        ]:
            session.note(
                f'The rewrite has no output "{missing[0]}", so that was not compared. If it was renamed, '
                f'say so: names={{"{missing[0]}": "new name"}}, or --names in a shell.'
            )
            return False
        values = {
            name: self._final_value(name) for name in self.graph.outputs if name in self.alignment.pairs
        }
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
            and found.tensor.name in self.graph.producer
        ):
            if found.kind == "shape":
                session.note(
                    f'The rounding of the rewrite changes the shape of "{found.tensor.name}". {found.message}'
                )
            return found.kind in ("values", "shape")
        if found and found.tensor.name in self.graph.producer:
            nodes = tuple(
                at for at in self.graph.producers_of(self.graph.outputs) if at not in self.graph.random
            )
            found = unexplained(
                SubgraphRun.of(runner.trace, nodes, decoded),
                Criteria(any_draw=True),
            )
        if found:
            session.note(f'"{found.tensor.name}" differs, and no region explains it. {found.message}')
        return found is None


def outputs_note(comparison: RewriteSearch, result: GraphResult) -> str:
    """How far they differ, and why."""
    if not mismatch(*result.outputs):
        return ""
    checks = [comparison.check(region) for region in comparison.regions]
    allowed = [
        (check, region)
        for check, region in zip(checks, comparison.regions, strict=True)
        if check.verdict == "tolerated"
    ]
    cause = "Each region is right on the inputs that it gets."
    if any(check.lossy for check in checks):
        cause = "The rewrite gives up precision, and no region loses more than its types and scales explain."
    elif allowed:
        check, region = max(allowed, key=lambda pair: pair[0].error)
        where = comparison.runner.ours.label(region.nodes[-1])
        cause = f"The largest own error is tolerated, at {where}: {check.decision}."
    return f"{describe_distance(result.outputs)} {cause}"


def note_error_on_this_cpu(comparison: RewriteSearch) -> None:
    """The reference computes what the rewrite says. onnxruntime, as people run it, may saturate or skip roundings."""
    runner, session, pairs = comparison.runner, comparison.session, comparison.alignment.pairs
    lossy = any(comparison.check(region).lossy for region in comparison.regions)
    if not lossy or runner.theirs.random or not isinstance(session.reference.target, ORT):
        return

    def error(values: Mapping[str, Stored]) -> float:
        names = [name for name in runner.ours.outputs if name in pairs and pairs[name].name in values]
        errors = (comparison.against_reference(name, values[pairs[name].name], "").error for name in names)
        return max((math.inf if error is None else error for error in errors), default=math.nan)

    plain = session.runner(ORT(python=session.reference.target.python), session.timeout)
    plain.deadline = session.deadline
    with contextlib.suppress(OutOfTimeError):
        here, shown = (
            error(plain.run(runner.theirs.model, runner.feeds(pairs)).values),
            error(comparison.untouched.values),
        )
        if max(here, shown) > max(FAR_APART[0], OTHER_ERROR_FACTOR * min(here, shown)) and not math.isnan(
            here
        ):
            session.note(
                f"onnxruntime on this CPU gives the rewrite an error of {here:.2g}, not the {shown:.2g} shown here. "
                'That is the error of the rewrite computed exactly as written. The target "ort" shows where they part.'
            )
