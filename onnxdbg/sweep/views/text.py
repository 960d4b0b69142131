"""A sweep for terminals and logs."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from onnxdbg.base.phrases import count, some
from onnxdbg.present.text import printable
from onnxdbg.sweep.cases import Case, Column
from onnxdbg.sweep.views import grid

if TYPE_CHECKING:
    from onnxdbg.sweep.result import Sweep

MOST_REASONS = 5
MOST_DETAILED_CASES = 40


def summary(sweep: Sweep) -> str:
    blocks = [[grid.headline(sweep, target) for target in sweep.targets]]
    if sweep.faults is None:
        blocks += [block for target in sweep.targets for block in _by_operator(sweep, target)]
    else:
        blocks += _faults(sweep)
    blocks += [
        _table(sweep),
        *([heading, *(f"  {line}" for line in lines)] for heading, lines in grid.releases(sweep)),
    ]
    blocks += [_not_compared(sweep), [f"Note: {note}" for note in sweep.notes]]
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


def _by_operator(sweep: Sweep, target: Column) -> list[list[str]]:
    blocks = []
    for outcome, heading in grid.HEADINGS.items():
        cases = [case for case in sweep.cases if case.target == target and case.outcome == outcome]
        groups: dict[str, list[Case]] = {}
        for case in cases:
            groups.setdefault(case.op_type, []).append(case)
        lines = [f"{heading} on {target.label}"] if groups else []
        for op_type, group in groups.items():
            lines.append(f"  {op_type} ({len(group)}): {some([case.name for case in group], 3)}")
            if outcome != "refused" or len(groups) <= MOST_DETAILED_CASES:
                finding = group[0].findings[0]
                lines.append(f"    {finding.kind}: {grid.first_line(finding.message)}")
        blocks.append(lines)
    return blocks


def _faults(sweep: Sweep) -> list[list[str]]:
    blocks = []
    for outcome, heading in grid.HEADINGS.items():
        faults = grid.shared_faults(sweep, outcome)
        blocks.append([heading] if faults else [])
        for shared in faults:
            fault = shared[0]
            facts = [
                fault.example.description,
                grid.first_line(fault.finding.message),
                grid.fault_evidence(sweep, shared),
            ]
            blocks.append([f"  {grid.fault_title(fault)}", *(f"    {fact}" for fact in facts)])
    return blocks


def _table(sweep: Sweep) -> list[str]:
    rows = grid.rows(sweep)
    if len(rows) < 2:
        return []
    lines = [["Operator", *(target.label for target in sweep.targets)]]
    clean = []
    for op_type, cells in rows.items():
        if len(rows) > MOST_DETAILED_CASES and all(
            case.status in ("match", "skipped") for c in cells for case in c
        ):
            clean.append(op_type)
        else:
            lines.append([op_type, *map(grid.tally, cells)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return (
        [*table, f"In {count(len(clean), 'more operator')}, every case matches or is skipped."]
        if clean
        else table
    )


def _not_compared(sweep: Sweep) -> list[str]:
    lines = []
    for status in ("inconclusive", "skipped"):
        cases = [case for case in sweep.cases if case.status == status]
        reasons = Counter(grid.first_line(case.reason) for case in cases)
        for reason, number in reasons.most_common(MOST_REASONS):
            example = next(case.name for case in cases if grid.first_line(case.reason) == reason)
            lines.append(f"{number:,} {status}, such as {example}: {reason}")
        if len(reasons) > MOST_REASONS:
            rest = sum(number for _, number in reasons.most_common()[MOST_REASONS:])
            lines.append(f"{rest:,} more {status} for other reasons.")
    return lines
