"""The gate for one report: whatever is new since the accepted one, or worse than it, fails."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import count, some
from onnxdbg.base.records import Finding, Result, Tensor
from onnxdbg.base.status import ACCURACY, FAILURES
from onnxdbg.base.thresholds import FLOAT32_L2, LARGE_ERROR_FACTOR, MAX_ERROR
from onnxdbg.gate.baseline import Baseline, read_baseline, summarize
from onnxdbg.gate.decision import Check, Decision
from onnxdbg.gate.decision import Result as CheckResult
from onnxdbg.gate.pairing import BOTH, Places
from onnxdbg.present.data import to_dict
from onnxdbg.present.redaction import Redactor
from onnxdbg.present.summary import title

GROWTH = 2  # an accepted error may grow by this factor, since rounding differs between machines
GARBAGE = 10  # beyond this relative error the values are arbitrary, and so is the error
NOTHING: Baseline = {
    "status": "match",
    "findings": [],
    "unchecked": {},
    "outputs": {},
    "all_nan": [],
    "calls": 0,
    "fingerprints": {},
}
MOST_REMARKS = 10
Record = Mapping[str, Any]  # of a finding, as `summarize` gives it


def check_share(min_coverage: Any) -> float:
    if (
        isinstance(min_coverage, bool)
        or not isinstance(min_coverage, Real)
        or not 0 <= float(min_coverage) <= 1
    ):
        raise OnnxdbgError(f"min_coverage is a share of the nodes, from 0 to 1, not {min_coverage!r}.")
    return float(min_coverage)


def decide(report: Result, accept: Any = None, min_coverage: float = 1.0) -> Decision:
    """`accept` is whatever `read_baseline` takes or gives."""
    return _Gate(report, read_baseline(accept, "diff") or NOTHING).decide(min_coverage)


class _Gate:
    """One report beside the accepted one, which is empty if there is none."""

    def __init__(self, report: Result, baseline: Baseline) -> None:
        self.report, self.baseline, self.decision = report, baseline, Decision()
        self.now = NOTHING
        self.earlier: dict[str, dict[str, int]] = defaultdict(
            dict
        )  # the accepted nodes that each node may be
        if baseline is not NOTHING:
            data = to_dict(report)
            places = Places(data["steps"])
            self.now = summarize(data, places)
            for old, fingerprint in baseline["fingerprints"].items():
                for node, evidence in places.candidates(fingerprint).items():
                    self.earlier[node][old] = evidence

    def decide(self, min_coverage: float) -> Decision:
        self._check_target()
        self._check_help()
        self._check_findings()
        self._check_coverage(min_coverage)
        self._check_outputs()
        return self.decision

    def _add(self, name: str, result: CheckResult, message: str = "") -> None:
        target = f"{self.report.target.name} {self.report.target.version}".strip()
        self.decision.checks.append(Check(target, self.report.model_name or "model", name, result, message))

    def _check_target(self) -> None:
        earlier, now = self.baseline.get("target"), self.report.target
        if earlier and earlier["name"] != now.name:
            remark = f"The accepted report is for {earlier['name']}, not {now.name}."
            # A function of the user's has no version, and may just have been renamed.
            if earlier["version"] or now.version:
                remark += " Name the same target, or keep an accepted file for each."
                self._add("target", "inconclusive", remark)
            self.decision.remarks.append(remark)

    def _check_help(self) -> None:
        """The user's own conversion has none of it, so it would now fail."""
        earlier = self.baseline.get("help")
        if earlier is not None and (new := [each for each in self.report.help if each not in earlier]):
            remark = f"New: the model runs only with help: {'; '.join(new)}."
            self._add("help", "diverged", remark)
            self.decision.remarks.append(remark)

    def _check_findings(self) -> None:
        findings, earlier = self.report.findings, self.baseline["findings"]
        matches = _one_to_one(
            (evidence, at, old)
            for at, finding in enumerate(findings)
            for old, other in enumerate(earlier)
            if (evidence := self._evidence(finding, other)) is not None
        )
        new, worse, redactor = [], [], Redactor(self.report)  # a CI service may publish the JUnit file
        for at, finding in enumerate(findings):
            is_known = at in matches or self._was_as_far_off(finding)
            change = (
                self._change(finding, self.now["findings"][at], earlier[matches[at]]) if at in matches else ""
            )
            if change:
                worse.append(f"{title(finding)}. {change}")
            elif not is_known:
                new.append(title(finding))
            message = "\n".join(filter(None, [change, redactor.text(finding.message)]))
            self._add(title(finding), "accepted" if is_known and not change else "diverged", message)
        if not findings:
            self._add("findings", "match")
        if accepted := len(findings) - len(new) - len(worse):
            self.decision.remarks.append(f"Accepted: {count(accepted, 'finding')}.")
        if self.baseline is not NOTHING:
            self.decision.remarks += _listed("New", new) + _listed("Worse", worse)
        elif new:
            self.decision.remarks.append(f"It has {count(len(new), 'finding')}.")
        self._mention_gone([other for old, other in enumerate(earlier) if old not in matches.values()])

    def _evidence(self, finding: Finding, other: Record) -> int | None:
        """How sure it is that the two are one finding, the lowest being the surest, or None if they are not."""
        if finding.kind != other["kind"] or sorted(finding.op_types) != sorted(other["op_types"]):
            return None
        if not finding.nodes:
            return BOTH if finding.kind == ACCURACY or finding.tensor == other["tensor"] else None
        pairs = [
            (e, n, old) for n in finding.nodes for old, e in self.earlier[n].items() if old in other["nodes"]
        ]
        return max(pairs)[0] if len(_one_to_one(pairs)) == len(finding.nodes) else None

    def _change(self, finding: Finding, now: Record, then: Record) -> str:
        """How a finding has become worse than it was accepted."""
        if finding.kind == ACCURACY:
            error, accepted = _number(self.report.final_error), _number(self.baseline["final_error"])
            return f"The final error is {error:.3g}, and {accepted:.3g} was accepted." * _has_grown(
                error, accepted
            )
        if now["type"] != then["type"]:
            return f"It gives {now['type']}, and {then['type']} was accepted."
        error, accepted = _number(now["error"]), _number(then["error"])
        if finding.kind == "nonfinite":
            return f"It is in {error:,.0f} elements, and {accepted:,.0f} were accepted." * (
                error > GROWTH * accepted
            )
        has_grown = _has_grown(error, accepted, FLOAT32_L2)
        return f"Its error is {error:.3g}, and {accepted:.3g} was accepted." * has_grown

    def _was_as_far_off(self, finding: Finding) -> bool:
        """The default limit gives way to other findings, so an error can have been accepted without its own."""
        if finding.kind != ACCURACY or self.report.max_error_given or self.baseline is NOTHING:
            return False
        errors = [
            self.baseline["final_error"],
            *self.baseline["outputs"].get(finding.tensor, {}).get("errors", ()),
        ]
        return any(_number(self.report.final_error) <= GROWTH * _number(error) for error in errors)

    def _mention_gone(self, left: Sequence[Record]) -> None:
        """A finding has gone only if what it names was looked at again."""
        report, gone = self.report, []
        unchecked = {
            old for step in report.steps if step.verdict == "unchecked" for old in self.earlier[step.node]
        }
        for other in left:
            label = title(Finding(other["nodes"], other["op_types"], other["kind"], other["tensor"], ""))
            if other["kind"] == ACCURACY:
                is_seen = _number(report.final_error) <= report.max_error < math.inf
            else:
                is_seen = unchecked.isdisjoint(other["nodes"])
            if is_seen:
                gone.append(label)
            else:
                self.decision.remarks.append(f"Accepted, but not checked this time: {label}")
        self.decision.gone += _listed("Accepted, and now gone", gone)
        if gone:
            self.decision.gone.append(
                "Write the accepted file again, or the gate lets what has gone come back."
            )

    def _check_coverage(self, min_coverage: float) -> None:
        counted = [step for step in self.report.steps if step.ran and step.op_type != "Constant"]
        unchecked = [step for step in counted if step.verdict == "unchecked"]
        accepted = _one_to_one(
            (evidence, step.node, old)
            for step in unchecked
            for old, evidence in self.earlier[step.node].items()
            if old in self.baseline["unchecked"]
        )
        new = [step for step in unchecked if step.node not in accepted]
        coverage = (len(counted) - len(new)) / len(counted) if accepted else self.report.coverage
        facts = [f"Accepted: {count(len(accepted), 'unchecked node')}."] if accepted else []
        if none_checked := bool(counted) and len(unchecked) == len(counted):
            facts, new = (
                ["No node was checked, which neither an accepted file nor min_coverage excuses."],
                unchecked,
            )
        elif coverage < 1:
            counting = ", counting those" if accepted else ""
            facts.append(f"Coverage is {coverage:.4g}{counting}, and min_coverage is {min_coverage:g}.")
        for reason in dict.fromkeys(step.reason for step in new):
            facts.append(f"Unchecked, {reason}: {some([step.node for step in new if step.reason == reason])}")
        self.decision.remarks += facts if self.baseline is not NOTHING else facts[:1]
        fails = none_checked or coverage < min_coverage
        self._add("coverage", "inconclusive" if fails else "match", "\n".join(facts))

    def _check_outputs(self) -> None:
        worse = [] if self.baseline is NOTHING else list(self._worse_outputs())
        problems = _listed("Worse", worse) or list(filter(None, [self._doubt()]))
        self.decision.remarks += problems
        result: CheckResult = "diverged" if worse else "inconclusive" if problems else "match"
        self._add("final outputs", result, "\n".join(problems))

    def _doubt(self) -> str:
        report = self.report
        if report.final_error is not None and math.isnan(report.final_error):
            return "max_error could not be checked, since the whole model's outputs were not compared."
        if len(report.calls) < (calls := self.baseline["calls"]):
            return (
                f"The accepted run made {count(calls, 'call')} in a loop, and this one {len(report.calls)}. "
                "Give the same feedback= and calls= (--feedback, --calls), or accept again."
            )
        new_nan = [name for name in report.all_nan if name not in self.baseline["all_nan"]]
        if report.all_nan and (new_nan or len(report.all_nan) == len(report.outputs)):
            return (
                f'"{(new_nan or report.all_nan)[0]}" is all NaN on the reference too, which proves nothing.'
            )
        if report.unexplained:
            # A run that compared no outputs needs a finding that stopped it.
            was_stopped = any(finding.kind in FAILURES for finding in report.findings)
            is_complete = all(tensor.actual_dtype for tensor in report.outputs)
            if self.baseline["status"] == "match" or report.out_of_time or not (was_stopped or is_complete):
                return "The final outputs are not known to match, which no min_coverage excuses."
        elif report.status == "inconclusive" and report.coverage == 1 and not report.all_nan:
            return "The run is inconclusive. Its notes say why."
        return ""

    def _worse_outputs(self) -> Iterator[str]:
        """A fault at an accepted node can hide from the search, but not from the user's own outputs."""
        report, earlier = self.report, self.baseline["outputs"]
        # An exporter renumbers outputs too.
        spare = [record for name, record in earlier.items() if name not in self.now["outputs"]]
        for tensor in report.outputs:
            then = earlier.get(tensor.name) or (spare.pop(0) if spare else None)
            if change := next(self._output_changes(tensor, then), None):
                yield f'The output "{tensor.name}" {change}.'
        error, accepted = _number(report.final_error), _number(self.baseline["final_error"])
        is_by_metric = not report.output_errors and not any(f.kind == ACCURACY for f in report.findings)
        if is_by_metric and _has_grown(error, accepted, report.max_error):
            yield f"The final error is {error:.3g}, and {accepted:.3g} was accepted."

    def _output_changes(self, tensor: Tensor, then: Record | None) -> Iterator[str]:
        report = self.report
        if then and then["dtype"] and tensor.actual_dtype not in (None, tensor.expected_dtype, then["dtype"]):
            yield f"is {tensor.actual_dtype}, and {then['dtype']} was accepted"
        is_measured = tensor.name in report.output_errors
        if is_measured and (self.baseline["by_part"] or not then):
            errors = report.output_errors[tensor.name]
        elif tensor.actual_dtype is None:
            errors = [math.nan]
        elif is_measured or report.unexplained:  # else it is random, or the user's metric judges it
            errors = [math.inf if tensor.error is None else tensor.error]
        else:
            return
        accepted = [_number(error) for error in then["errors"]] if then else []
        if len(accepted) != len(errors):  # these are other samples
            accepted = [max(accepted, key=lambda error: (math.isnan(error), error), default=0.0)] * len(
                errors
            )
        rounding = min(MAX_ERROR, LARGE_ERROR_FACTOR * (tensor.limit.l2 if tensor.limit else FLOAT32_L2))
        for sample, (error, old) in enumerate(zip(errors, accepted, strict=True)):
            where = f" {'at call' if report.calls else 'on sample'} {sample}" if len(errors) > 1 else ""
            if math.isnan(error) and then and not math.isnan(old) and report.findings:
                yield f"was given{where} in the accepted run, and now it is not"
            elif _has_grown(error, old, rounding if then else report.max_error):
                known = f"{old:.3g} was accepted" if then else "is not in the accepted report"
                yield f"has an error of {error:.3g}{where}, and {known}"


def _number(value: Any) -> float:
    """NaN for what was not measured."""
    return math.nan if value is None else float(value)


def _has_grown(error: float, accepted: float, harmless: float = 0.0) -> bool:
    """Never where either is NaN."""
    return accepted < GARBAGE and error > max(GROWTH * accepted, harmless)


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
