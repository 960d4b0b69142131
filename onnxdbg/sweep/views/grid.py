"""The facts and phrases that all views of a sweep share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from onnxdbg.base.phrases import count, some
from onnxdbg.sweep.cases import OUTCOMES, Case, Column, Fault

if TYPE_CHECKING:
    from onnxdbg.sweep.result import Sweep

HEADINGS = {"wrong": "Silently wrong", "crashed": "Crashed or hung", "refused": "Refused"}
# Translucent, so that they suit light and dark pages.
TINTS = {
    "wrong": "rgba(220,50,47,.28)",
    "crashed": "rgba(160,70,200,.25)",
    "refused": "rgba(230,160,0,.22)",
    "inconclusive": "rgba(60,130,220,.18)",
    "match": "rgba(40,160,90,.16)",
    "skipped": "rgba(128,128,128,.12)",
}


def rows(sweep: Sweep) -> dict[str, list[list[Case]]]:
    """For each operator, its cases on each target. The worst operators and cases come first."""
    table: dict[str, list[list[Case]]] = {}
    examples = {fault.example for fault in sweep.faults or ()}
    for case in sorted(sweep.cases, key=lambda case: (OUTCOMES.index(case.outcome), case not in examples)):
        table.setdefault(case.op_type, [[] for _ in sweep.targets])[sweep.targets.index(case.target)].append(
            case
        )
    return dict(sorted(table.items(), key=lambda row: (min(map(severity, row[1])), row[0])))


def severity(cases: Iterable[Case]) -> int:
    return min((OUTCOMES.index(case.outcome) for case in cases), default=len(OUTCOMES) - 1)


def tally(cases: Iterable[Case]) -> str:
    """Such as `2 wrong, 7 refused, 12 match`."""
    counts = Counter(case.outcome for case in cases)
    return ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in OUTCOMES if counts[outcome]) or "no case"


def headline(sweep: Sweep, target: Column) -> str:
    cases = [case for case in sweep.cases if case.target == target]
    if sweep.faults is None:
        return f"{target.label}: {count(len(cases), 'node test')} ({tally(cases)})"
    faults = sum(fault.example.target == target for fault in sweep.faults)
    found = count(faults, "distinct fault") if faults else "no fault"
    return f"{target.label}: {found} in {count(len(cases), 'variation')} ({tally(cases)})"


def fault_title(fault: Fault) -> str:
    """Such as `Mod: values, with constant A, negative A`."""
    output = f" of {fault.finding.tensor}" if fault.finding.tensor and fault.outcome == "wrong" else ""
    trigger = f", with {', '.join(fault.trigger)}" if fault.trigger else ""
    return f"{fault.example.op_type}: {fault.finding.kind}{output}{trigger}"


def shared_faults(sweep: Sweep, outcome: str) -> list[list[Fault]]:
    """The faults with this outcome. One that several targets show in the same example is one entry."""
    groups: dict[object, list[Fault]] = {}
    for fault in sweep.faults or ():
        if fault.outcome == outcome:
            groups.setdefault((fault.example.name, fault_title(fault)), []).append(fault)
    return list(groups.values())


def fault_evidence(sweep: Sweep, faults: Sequence[Fault]) -> str:
    """Such as `Mod_example_1 on tvm 0.26.0 (match on tvm 0.27.0), from 5 variations`."""
    examples = [fault.example for fault in faults]
    twins = [case for case in sweep.cases if case.name == examples[0].name and case not in examples]
    text = f"{examples[0].name} on {' and '.join(dict.fromkeys(case.target.label for case in examples))}"
    if twins:
        text += f" ({', '.join(f'{case.outcome} on {case.target.label}' for case in twins)})"
    text += f", from {count(len({name for fault in faults for name in fault.cases}), 'variation')}"
    return text if any(fault.minimal for fault in faults) else f"{text}; not fully reduced"


def releases(sweep: Sweep) -> list[tuple[str, Sequence[str]]]:
    """A heading and its lines for each pair of neighbouring targets that are one converter."""
    found: list[tuple[str, Sequence[str]]] = []
    for (at, old), (_, new) in pairwise(enumerate(sweep.targets)):
        if old.name == new.name:
            changes = sweep.changes(at, at + 1)
            lines = [f"{len(names):,} {how}: {some(names, 6)}" for how, names in changes.items() if names]
            found.append((f"From {old.label} to {new.label}", lines or ["nothing changed"]))
    return found


def first_line(text: str, most: int = 220) -> str:
    """A converter's long message tends to end with its cause, so the middle goes."""
    line = text.partition("\n")[0]
    return line if len(line) <= most else f"{line[: most // 3]} ... {line[-2 * most // 3 :]}"
