"""The gate for one report: what is new since the accepted one fails."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import count, some
from onnxdbg.base.records import Finding, Result, Tensor
from onnxdbg.base.status import ACCURACY, FAILURES
from onnxdbg.gate.baseline import Baseline
from onnxdbg.gate.decision import Check, Decision
from onnxdbg.gate.decision import Result as CheckResult
from onnxdbg.gate.pairing import BOTH, Pairing
from onnxdbg.measure.outputs import output_error
from onnxdbg.present.data import plain
from onnxdbg.present.summary import title

GROWTH = 2  # an accepted final error may grow by this factor, since rounding differs between machines
NOTHING: Baseline = {"status": "match", "findings": [], "steps": [], "outputs": []}
MOST_REMARKS = 10


def check_share(min_coverage: Any) -> float:
    if (
        isinstance(min_coverage, bool)
        or not isinstance(min_coverage, Real)
        or not 0 <= float(min_coverage) <= 1
    ):
        raise OnnxdbgError(f"min_coverage is a share of the nodes, from 0 to 1, not {min_coverage!r}.")
    return float(min_coverage)


def decide(report: Result, baseline: Baseline | None = None, min_coverage: float = 1.0) -> Decision:
    return _Gate(report, baseline or NOTHING).decide(min_coverage)


class _Gate:
    """One report beside the accepted one, which is empty if there is none."""

    def __init__(self, report: Result, baseline: Baseline) -> None:
        self.report, self.baseline = report, baseline
        self.pairing = Pairing(baseline["steps"], plain(report.steps) if baseline["steps"] else [])
        self.decision = Decision()

    def decide(self, min_coverage: float) -> Decision:
        earlier = self.baseline.get("target", {}).get("name")
        if earlier not in (None, self.report.target.name):
            self.decision.remarks.append(
                f"The accepted report is for {earlier}, not {self.report.target.name}."
            )
        self._check_findings()
        self._check_coverage(min_coverage)
        self._check_outputs()
        return self.decision

    def _add(self, name: str, result: CheckResult, message: str = "") -> None:
        target = f"{self.report.target.name} {self.report.target.version}".strip()
        self.decision.checks.append(Check(target, self.report.model_name or "model", name, result, message))

    def _check_findings(self) -> None:
        findings, earlier = self.report.findings, self.baseline["findings"]
        matches = _one_to_one(
            (evidence, at, old)
            for at, finding in enumerate(findings)
            for old, other in enumerate(earlier)
            if (evidence := self._evidence(finding, other)) is not None
        )
        for at, finding in enumerate(findings):
            self._add(title(finding), "accepted" if at in matches else "diverged", finding.message)
        if not findings:
            self._add("findings", "match")
        new = [title(finding) for at, finding in enumerate(findings) if at not in matches]
        if matches:
            self.decision.remarks.append(f"Accepted: {count(len(matches), 'finding')}.")
        if self.baseline is not NOTHING:
            self.decision.remarks += _listed("New", new)
        elif new:
            self.decision.remarks.append(f"It has {count(len(new), 'finding')}.")
        left = [other for old, other in enumerate(earlier) if old not in matches.values()]
        self._mention_gone(left)

    def _evidence(self, finding: Finding, other: Mapping[str, Any]) -> int | None:
        """How sure it is that the two are one finding, the lowest being the surest, or None if they are not."""
        if finding.kind != other["kind"] or sorted(finding.op_types) != sorted(other["op_types"]):
            return None
        if finding.kind == ACCURACY and not finding.nodes:
            return BOTH if (self.report.final_error or 0) <= GROWTH * self._accepted_error() else None
        if not finding.nodes:
            return BOTH if finding.tensor == other["tensor"] else None
        pairs = [
            (e, n, old)
            for n in finding.nodes
            for old, e in self.pairing.candidates(n).items()
            if old in other["nodes"]
        ]
        return max(pairs)[0] if len(_one_to_one(pairs)) == len(finding.nodes) else None

    def _accepted_error(self) -> float:
        error = self.baseline.get("final_error")
        return float(error) if isinstance(error, (int, float)) or error == "inf" else 0.0

    def _mention_gone(self, left: Sequence[Mapping[str, Any]]) -> None:
        """A finding has gone only if what it names was looked at again."""
        unchecked = {
            o for s in self.report.steps if s.verdict == "unchecked" for o in self.pairing.candidates(s.node)
        }
        gone = []
        for other in left:
            if other["kind"] == ACCURACY and not other["nodes"]:
                if any(finding.kind == ACCURACY for finding in self.report.findings):
                    self.decision.remarks.append(
                        f"The final error is over {GROWTH} times the accepted {self._accepted_error():.3g}."
                    )
                    continue
                is_seen = self.report.final_error is not None and not math.isnan(self.report.final_error)
            else:
                is_seen = unchecked.isdisjoint(other["nodes"])
            label = title(Finding(other["nodes"], other["op_types"], other["kind"], other["tensor"], ""))
            if is_seen:
                gone.append(label)
            else:
                self.decision.remarks.append(f"Accepted, but not checked this time: {label}")
        self.decision.gone += _listed("Accepted, and now gone", gone)
        if gone:
            self.decision.gone.append("Renew the accepted report, or the gate lets what has gone come back.")

    def _check_coverage(self, min_coverage: float) -> None:
        counted = [step for step in self.report.steps if step.ran and step.op_type != "Constant"]
        unchecked = [step for step in counted if step.verdict == "unchecked"]
        earlier = {step["node"] for step in self.baseline["steps"] if step["verdict"] == "unchecked"}
        accepted = _one_to_one(
            (evidence, step.node, old)
            for step in unchecked
            for old, evidence in self.pairing.candidates(step.node).items()
            if old in earlier
        )
        new = [step for step in unchecked if step.node not in accepted]
        coverage = (len(counted) - len(new)) / len(counted) if accepted else self.report.coverage
        facts = [f"Accepted: {count(len(accepted), 'unchecked node')}."] if accepted else []
        if coverage < 1:
            counting = ", counting those" if accepted else ""
            facts.append(f"Coverage is {coverage:.4g}{counting}, and min_coverage is {min_coverage:g}.")
        for reason in dict.fromkeys(step.reason for step in new):
            facts.append(f"Unchecked, {reason}: {some([step.node for step in new if step.reason == reason])}")
        self.decision.remarks += facts if self.baseline is not NOTHING else facts[:1]
        self._add("coverage", "inconclusive" if coverage < min_coverage else "match", "\n".join(facts))

    def _check_outputs(self) -> None:
        report, problem = self.report, ""
        if report.final_error is not None and math.isnan(report.final_error):
            problem = "max_error could not be checked, since the whole model's outputs were not compared."
        elif report.unexplained and not self._outputs_are_as_accepted():
            problem = "The final outputs are not known to match, which no min_coverage excuses."
        elif report.status == "inconclusive" and report.coverage == 1 and not report.unexplained:
            problem = "The run is inconclusive. Its notes say why."
        self.decision.remarks += [problem] if problem else []
        self._add("final outputs", "inconclusive" if problem else "match", problem)

    def _outputs_are_as_accepted(self) -> bool:
        """For outputs that no step accounts for. A run that compared none needs a finding that stopped it."""
        earlier = {tensor["name"]: tensor for tensor in self.baseline["outputs"]}
        was_stopped = any(finding.kind in FAILURES for finding in self.report.findings)

        def is_no_worse(tensor: Tensor) -> bool:
            error, old = (e := output_error(tensor)) and e.error, earlier.get(tensor.name)
            if old is None or old["actual_dtype"] != tensor.actual_dtype:
                return False
            if error is None:
                return was_stopped
            # From 1 on an output is simply wrong, and by how much is chance.
            return min(error, 1) <= GROWTH * float(math.inf if old["error"] is None else old["error"])

        return self.baseline["status"] != "match" and all(map(is_no_worse, self.report.outputs))


def _one_to_one(candidates: Any) -> dict[Any, Any]:
    """From (evidence, new, old) to new -> old, the best evidence first: one acceptance excuses one thing."""
    matches: dict[Any, Any] = {}
    taken = set()
    for _, new, old in sorted(candidates):
        if new not in matches and old not in taken:
            matches[new] = old
            taken.add(old)
    return matches


def _listed(label: str, items: Sequence[str]) -> list[str]:
    more = [f"{label}: {len(items) - MOST_REMARKS:,} more."] if len(items) > MOST_REMARKS else []
    return [f"{label}: {item}" for item in items[:MOST_REMARKS]] + more
