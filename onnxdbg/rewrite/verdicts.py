"""A finished comparison as steps and findings of the original."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from onnxdbg.graph.describe import blank_step
from onnxdbg.inspectors._compare import expected_only, mismatch
from onnxdbg.locate.bench import Trial
from onnxdbg.locate.evidence import labels
from onnxdbg.locate.symptom import symptom
from onnxdbg.locate.verdicts import FELL_BACK, Verdicts
from onnxdbg.records import Case, Finding, Step, Tensor, Verdict
from onnxdbg.rewrite.case import case_maker
from onnxdbg.rewrite.faults import Fault, faults
from onnxdbg.rewrite.pairs import CONVERSIONS, ancestors
from onnxdbg.rewrite.regions import Region
from onnxdbg.rewrite.search import Comparison
from onnxdbg.runner.outcome import Outcome
from onnxdbg.runner.store import Stored

NO_COUNTERPART = "nothing that it leads to has a counterpart in the rewrite"
_ORDER = ("match", "tolerated", "inherited", "fault", "unchecked")


class Account:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.stand = comparison.stand
        self.layout = comparison.layout
        self.ours = self.stand.ours
        self.faults = faults(comparison)
        self.blamed = {at: fault for fault in self.faults for at in fault.nodes}
        self.regions_of: dict[int, list[Region]] = defaultdict(list)
        for region in comparison.regions:
            for at in region.nodes:
                self.regions_of[at].append(region)
        self._after_fault: set[str] = set()

    def verdicts(self) -> Verdicts:
        ours, workspace = self.ours, self.stand.lab.workspace
        live = set(ancestors(ours, ours.outputs))
        steps = [self._step(at, at in live) for at in range(len(ours))]
        inputs = [expected_only(name, value, workspace) for name, value in self.stand.bench.feeds.items()]
        outputs = [self.final(name, self._final_value(name)) for name in ours.outputs]
        findings = [self._finding(fault) for fault in self.faults]
        return Verdicts(steps, findings, outputs, self._explained(), inputs, self._case_of)

    def final(self, name: str, value: Stored | None, run: str = "untouched") -> Tensor:
        """A value of the rewrite against the reference's, shown in the type that the rewrite gave it."""
        if value is None or name not in self.layout.pairs:
            return expected_only(name, self.stand.bench.expected[name], self.stand.lab.workspace)
        return self._as_given(self.comparison.against_reference(name, value, run), value)

    def _as_given(self, tensor: Tensor, value: Stored) -> Tensor:
        if self.layout.pairs[tensor.name].grid:  # codes say nothing to a reader
            return tensor
        return replace(tensor, actual_dtype=value.dtype, _actual=self.stand.lab.workspace.keep(value))

    def _final_value(self, name: str) -> Stored | None:
        other, stand = self.layout.pairs.get(name), self.stand
        if other is None or other.name not in self.comparison.untouched.values:
            return None
        pinned = stand.seen.get(other.name) if stand.theirs.random else None
        return pinned or self.comparison.untouched.values[other.name]

    def _step(self, at: int, live: bool) -> Step:
        ours, step = self.ours, blank_step(self.ours.nodes[at])
        regions = self.regions_of.get(at, [])
        region = min(
            regions,
            key=lambda r: (_ORDER.index(self.comparison.judgement(r).verdict), len(r.nodes)),
            default=None,
        )
        region = (
            self.blamed[at].regions[0]
            if at in self.blamed and at in self.blamed[at].regions[0].nodes
            else region
        )
        step.outputs = [self._tensor(name, region, at in self.blamed) for name in ours.writes[at]]
        source = next((name for name in ours.reads[at] if name in self._after_fault), None)
        if region is None:
            step.reason, step._ran = NO_COUNTERPART if live else "no output depends on it", live
        else:
            step.verdict, step.reason = self._verdict(at, region, source)
            step.replaced_by, step._fallback = self._replaced_by(at, region), step.reason == FELL_BACK
        if at in self.blamed or source:
            self._after_fault.update(
                n for n in ours.writes[at] if at in self.blamed or self._differs(n) is not False
            )
        return step

    def _verdict(self, at: int, region: Region, source: str | None) -> tuple[Verdict, str]:
        judgement, ours = self.comparison.judgement(region), self.ours
        if at in self.blamed:
            return "diverged", self.blamed[at].facts[0]
        if judgement.verdict == "unchecked" or judgement.verdict == "inherited":
            return judgement.verdict, judgement.reason
        if judgement.verdict == "fault" and not any(fault.nodes for fault in self.faults):
            return "unchecked", "the rewrite fails as a whole"
        if self._fell_back(region):
            return "unchecked", FELL_BACK
        if source and any(self._differs(name) for name in region.outputs):
            return "inherited", f'right in itself, but its input "{source}" differs'
        if judgement.verdict == "fault":
            return "unchecked", "it could be compared only together with a node that is at fault"
        if ours.ops[at] == "Constant":
            return "match", "compared through the nodes that read it"
        actors, reason = self.layout.actors(region), judgement.reason
        if actors != [at]:
            reason = "; ".join(
                filter(None, [f"compared inside the region {labels(self.stand.bench, actors)}", reason])
            )
        elif not reason and any(self._differs(name) for name in region.outputs):
            reason = "its own error is within the limit; the rest is rounding carried from earlier nodes"
        return judgement.verdict, reason

    def _fell_back(self, region: Region) -> bool:
        theirs, fallback = self.stand.theirs, self.comparison.untouched.fallback
        working = (theirs.names[at] for at in region.others if theirs.ops[at] not in CONVERSIONS)
        return self.stand.runner is not self.stand.lab.reference and not fallback.isdisjoint(working)

    def _differs(self, name: str) -> bool | None:
        tensor = self.comparison.accumulated(name)
        return None if tensor is None else mismatch(tensor) is not None

    def _replaced_by(self, at: int, region: Region) -> list[str]:
        ours, theirs = self.ours, self.stand.theirs
        namesake = theirs.position.get(ours.names[at])
        if (
            self.layout.actors(region) != [at]
            and namesake in region.others
            and theirs.ops[namesake] == ours.ops[at]
        ):
            return [ours.names[at]]
        return self.layout.replacements(region)

    def _tensor(self, name: str, region: Region | None, blamed: bool) -> Tensor:
        """A culprit shows the run that convicted it; any other node the rewrite's own run."""
        stand, accumulated = self.stand, self.comparison.accumulated(name)
        judgement = self.comparison.judgement(region) if region else None
        own = judgement.own.get(name) if judgement else None
        if judgement and own and (blamed or accumulated is None):
            error = own.error if accumulated is None else accumulated.error
            return replace(self._as_given(own, judgement.raw[name]), error=error, own_error=own.error)
        if accumulated is None:
            return expected_only(name, stand.bench.expected[name], stand.lab.workspace)
        shown = self._as_given(accumulated, stand.seen[self.layout.pairs[name].name])
        return replace(shown, own_error=own.error if own else None)

    def _finding(self, fault: Fault) -> Finding:
        ours, judgement = self.ours, fault.judgement
        ops = [ours.ops[at] for at in fault.nodes]
        replaced = [name for region in fault.regions[:1] for name in self.layout.replacements(region)]
        return Finding(
            nodes=[ours.names[at] for at in fault.nodes],
            op_types=ops,
            kind=judgement.kind,
            tensor=judgement.tensor,
            message="\n".join(fault.facts),
            replaced_by=replaced,
            _repeat_key=f"{judgement.kind} {ops} {fault.facts[2:]}" if fault.facts[2:] else "",
            _case=case_maker(self.stand, self.layout, fault.regions[0], judgement) if fault.regions else None,
        )

    def _case_of(self, node: str) -> Callable[[], Case] | None:
        for region in self.regions_of.get(self.ours.position.get(node, -1), ()):
            return case_maker(self.stand, self.layout, region, self.comparison.judgement(region))
        return None

    def _explained(self) -> bool:
        """Whether the regions, each of which has its verdict, account for the rewrite's own outputs."""
        comparison, stand, lab = self.comparison, self.stand, self.stand.lab
        if missing := [n for n in self.ours.outputs if stand.rewrite.name_of(n) not in stand.theirs.outputs]:
            lab.note(
                f'The rewrite has no output "{missing[0]}", so that was not compared. If it was renamed, '
                f'say so: names={{"{missing[0]}": "new name"}}.'
            )
            return False
        values = {name: self._final_value(name) for name in self.ours.outputs if name in self.layout.pairs}
        decoded = {n: stand.decoded(n, self.layout.pairs[n], v) for n, v in values.items() if v is not None}
        if self.faults or len(decoded) < len(values):
            return bool(self.faults)
        judgements = [comparison.judgement(region) for region in comparison.regions]
        found = mismatch(
            *(comparison.against_reference(n, v, "") for n, v in values.items() if v is not None)
        )
        if (
            found
            and any(j.verdict == "tolerated" or j.lossy for j in judgements)
            and found.tensor.name in self.ours.producer
        ):
            if found.kind == "shape":
                lab.note(
                    f'The rounding of the rewrite changes the shape of "{found.tensor.name}". {found.message}'
                )
            return found.kind in ("values", "shape")
        if found and found.tensor.name in self.ours.producer:
            nodes = tuple(at for at in ancestors(self.ours, self.ours.outputs) if at not in self.ours.random)
            found = symptom(stand.bench, Trial(nodes, tuple(decoded), Outcome(decoded)), sure=True)
        if found:
            lab.note(f'"{found.tensor.name}" differs, and no region explains it. {found.message}')
        return found is None
