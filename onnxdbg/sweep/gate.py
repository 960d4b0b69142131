"""The gate for a sweep. A node test is known by its name, and what `probe` finds by the fault that it shows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnxdbg.base.phrases import count, some
from onnxdbg.gate.baseline import Baseline
from onnxdbg.gate.decision import Check, Decision, Result
from onnxdbg.present.table import LabelledTarget
from onnxdbg.sweep.cases import DistinctFault, SweepCase, SweepRecord, refusal_words
from onnxdbg.sweep.result import fault_title

Records = Sequence[Mapping[str, Any]]
FAILING = ("wrong", "crashed", "refused", "inconclusive")


def decide(sweep: SweepRecord, baseline: Baseline | None = None) -> Decision:
    decision = Decision()
    for target in sweep.targets:
        cases = sweep.cases_on(target)
        label = _earlier_label(sweep, target, baseline["cases"]) if baseline else None
        earlier, faults = (
            [record for record in (baseline or {}).get(key, ()) if record["target"]["label"] == label]
            for key in ("cases", "faults")
        )
        if sweep.faults is None:
            checks, gone = _node_tests(cases, earlier)
        else:
            found = [fault for fault in sweep.faults if fault.example.target == target]
            checks, gone = _variations(cases, found, earlier, faults)
        checks += _completeness(sweep, target, earlier)
        decision.checks += checks
        if baseline and label is None:
            decision.remarks.append(f"The accepted sweep has no target like {target.label}.")
        if accepted := sum(check.result == "accepted" for check in checks):
            decision.remarks.append(f"Accepted on {target.label}: {count(accepted, 'failure')}.")
        if new := [check.name for check in checks if check.fails]:
            decision.remarks.append(f"New on {target.label}: {some(new, 10)}")
        if gone:
            wording = "now gone" if sweep.faults is None else "not seen this time"
            decision.gone.append(f"Accepted, and {wording} on {target.label}: {some(gone, 10)}")
    return decision


def _earlier_label(sweep: SweepRecord, target: LabelledTarget, cases: Records) -> str | None:
    """The same release if it is there, else the same converter: a gate is for what a new release changes."""
    names = {case["target"]["label"]: case["target"]["name"] for case in cases}
    alike = [label for label, name in names.items() if name == target.name]
    if target.label in names:
        return target.label
    return alike[-1] if alike else next(iter(names)) if len(names) == len(sweep.targets) == 1 else None


def _node_tests(cases: Sequence[SweepCase], earlier: Records) -> tuple[list[Check], list[str]]:
    outcomes = {case["name"]: case["outcome"] for case in earlier}
    checks = [_check(case, outcomes.get(case.name) == case.outcome) for case in cases]
    return checks, [
        case.name for case in cases if case.status == "match" and outcomes.get(case.name) in FAILING
    ]


def _variations(
    cases: Sequence[SweepCase], faults: Sequence[DistinctFault], earlier: Records, earlier_faults: Records
) -> tuple[list[Check], list[str]]:
    """Names are no guide here: another seed or budget numbers the variations differently."""
    checks = []
    for fault in faults:
        is_known = any(_is_same_fault(fault, other) for other in earlier_faults)
        example, facts = fault.example, f"{fault.finding.message}\n{fault.example.description}"
        result: Result = "accepted" if is_known else "diverged"
        checks.append(Check(example.target.label, example.op_type, fault_title(fault), result, facts))
    reasons = {(case["op_type"], case["reason"]) for case in earlier if case["outcome"] == "inconclusive"}
    checks += [
        _check(case, (case.op_type, case.reason) in reasons) for case in cases if case.status != "diverged"
    ]
    probed = {case.op_type for case in cases}
    gone = [
        f"{'+'.join(other['finding']['op_types'])} ({', '.join([other['finding']['kind'], *other['trigger']])})"
        for other in earlier_faults
        if probed.intersection(other["finding"]["op_types"])
        and not any(_is_same_fault(f, other) for f in faults)
    ]
    return checks, gone


def _is_same_fault(fault: DistinctFault, other: Mapping[str, Any]) -> bool:
    finding, old = fault.finding, other["finding"]
    if (finding.kind, finding.op_types) != (old["kind"], old["op_types"]):
        return False
    if fault.outcome == "refused":
        return refusal_words(finding.message) == refusal_words(old["message"])
    # A trigger accounts for every case that has all of it. One that was not fully reduced has more than it needs.
    now, before = _with_wider_traits(fault.trigger), _with_wider_traits(other["trigger"])
    return before <= now or (not other["minimal"] and now <= before)


def _with_wider_traits(trigger: Sequence[str]) -> set[str]:
    """`integer A (unsigned)` is also `integer A`."""
    return {*trigger, *(trait.partition(" (")[0] for trait in trigger)}


def _check(case: SweepCase, as_before: bool) -> Check:
    result: Any = "accepted" if as_before and case.outcome in FAILING else case.status
    facts = "\n".join(f"{finding.kind}: {finding.message}" for finding in case.findings) or case.reason
    return Check(case.target.label, case.op_type, case.name, result, facts)


def _completeness(sweep: SweepRecord, target: LabelledTarget, earlier: Records) -> Iterator[Check]:
    had = {case["op_type"] for case in earlier}
    for op_type in sweep.unprobed:
        result: Result = "accepted" if had and op_type not in had else "inconclusive"
        yield Check(target.label, op_type, f"{op_type} is probed", result, "\n".join(sweep.notes))
    if target == sweep.targets[0] and all(case.status == "skipped" for case in sweep.cases):
        yield Check(target.label, "sweep", "something is compared", "inconclusive", "No case was compared.")
