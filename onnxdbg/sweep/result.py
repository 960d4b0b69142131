"""What `conformance` and `probe` return, as data, as text and as HTML."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from itertools import pairwise
from typing import Any

from onnxdbg.base.errors import NotFoundError, OnnxdbgError
from onnxdbg.base.phrases import count, printable, some
from onnxdbg.present.data import FORMAT, plain
from onnxdbg.present.table import (
    OUTCOMES,
    Cell,
    Choice,
    Grid,
    LabelledTarget,
    details,
    first_line,
    html_table,
    preformatted,
    text_lines,
)
from onnxdbg.sweep.cases import DistinctFault, SweepCase, SweepRecord, changes_between

MOST_REASONS = 5
MOST_DETAILED_CASES = 40

# A probe has hundreds of alike cases; `explore()` lists them all.
MOST_VARIATIONS_OF_AN_OUTCOME = 4
HEADINGS = {"wrong": "Silently wrong", "crashed": "Crashed or hung", "refused": "Refused"}


class Sweep(SweepRecord):
    """Print it, leave it last in a notebook cell for a table of operators by targets, or call `explore()`."""

    @property
    def status(self) -> str:
        """As for a report. Skipped cases do not count, but a sweep that compared nothing is no match."""
        statuses = {case.status for case in self.cases} - {"skipped"}
        if "diverged" in statuses:
            return "diverged"
        return "match" if statuses == {"match"} and not self.unprobed else "inconclusive"

    @property
    def ok(self) -> bool:
        return self.status == "match"

    def case(self, name: str, target: int | str | None = None) -> SweepCase:
        """`target` is a position in `targets` or a label, and is needed only where there are several."""
        if target is None and len(self.targets) > 1:
            raise OnnxdbgError(f"Say which target: {self._choices()}.")
        column = self._column(target or 0)
        own = {case.name: case for case in self.cases_on(column)}
        if name not in own:
            close = difflib.get_close_matches(str(name), own, n=3)
            hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise NotFoundError(f"The sweep has no case named {name!r} on {column.label}.{hint}")
        return own[name]

    def changes(self, before: int | str = 0, after: int | str = -1) -> dict[str, list[str]]:
        """Names of the cases that `after` has "fixed" or "broken", or fails in another way ("changed")."""
        return changes_between(self.cases_on(self._column(before)), self.cases_on(self._column(after)))

    def to_dict(self) -> dict[str, Any]:
        """Everything but the reports, as strict JSON data."""
        data = {
            "format": FORMAT,
            "status": self.status,
            "notes": list(self.notes),
            "cases": [{**plain(case), "outcome": case.outcome} for case in self.cases],
        }
        if self.faults is not None:
            data["faults"] = [
                {**plain(fault), "example": fault.example.name, "target": plain(fault.example.target)}
                for fault in self.faults
            ]
        return data

    def explore(self) -> Any:
        """A widget with the table, in which a cell opens its cases in the report explorer."""
        from onnxdbg.present.ui.table import TableExplorer

        grid = _grid(self)
        cells = [cell for row in grid[1:2] for cell in row[1:]]
        worst = min(cells, key=lambda cell: OUTCOMES.index(cell.outcome or "skipped"), default=Cell(""))
        return TableExplorer(_headlines(self), grid, _html(self), _summary(self), worst.choices)

    def __repr__(self) -> str:
        return _summary(self)

    def _repr_html_(self) -> str:
        return _html(self)

    def _column(self, target: int | str) -> LabelledTarget:
        if isinstance(target, int) and -len(self.targets) <= target < len(self.targets):
            return self.targets[target]
        named = [column for column in self.targets if target in (column.label, column.name)]
        if len(named) != 1:
            raise NotFoundError(f"{target!r} does not name one target of the sweep. Give {self._choices()}.")
        return named[0]

    def _choices(self) -> str:
        return " or ".join(f"{at} for {column.label}" for at, column in enumerate(self.targets))


def _summary(sweep: SweepRecord) -> str:
    """For terminals and logs."""
    blocks = [[_headline(sweep, target) for target in sweep.targets]]
    if sweep.faults is None:
        blocks += [block for target in sweep.targets for block in _by_operator(sweep, target)]
    else:
        blocks += _fault_blocks(sweep)
    blocks += [
        _table_lines(sweep),
        *([heading, *(f"  {line}" for line in lines)] for heading, lines in _releases(sweep)),
    ]
    blocks += [_not_compared(sweep), [f"Note: {note}" for note in sweep.notes]]
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


def _by_operator(sweep: SweepRecord, target: LabelledTarget) -> list[list[str]]:
    blocks = []
    for outcome, heading in HEADINGS.items():
        cases = [case for case in sweep.cases_on(target) if case.outcome == outcome]
        groups: dict[str, list[SweepCase]] = {}
        for case in cases:
            groups.setdefault(case.op_type, []).append(case)
        lines = [f"{heading} on {target.label}"] if groups else []
        for op_type, group in groups.items():
            lines.append(f"  {op_type} ({len(group)}): {some([case.name for case in group], 3)}")
            if outcome != "refused" or len(groups) <= MOST_DETAILED_CASES:
                finding = group[0].findings[0]
                lines.append(f"    {finding.kind}: {first_line(finding.message)}")
        blocks.append(lines)
    return blocks


def _fault_blocks(sweep: SweepRecord) -> list[list[str]]:
    blocks = []
    for outcome, heading in HEADINGS.items():
        faults = _shared_faults(sweep, outcome)
        blocks.append([heading] if faults else [])
        for shared in faults:
            fault = shared[0]
            facts = [
                fault.example.description,
                first_line(fault.finding.message),
                _fault_evidence(sweep, shared),
            ]
            blocks.append([f"  {fault_title(fault)}", *(f"    {fact}" for fact in facts)])
    return blocks


def _table_lines(sweep: SweepRecord) -> list[str]:
    head, *body = _grid(sweep)
    if len(body) < 2:
        return []
    if len(body) <= MOST_DETAILED_CASES:
        return text_lines([head, *body])
    shown = [row for row in body if any(cell.outcome not in ("match", "skipped") for cell in row[1:])]
    rest = f"In {count(len(body) - len(shown), 'more operator')}, every case matches or is skipped."
    return text_lines([head, *shown]) + [rest] * (len(shown) < len(body))


def _not_compared(sweep: SweepRecord) -> list[str]:
    lines = []
    for status in ("inconclusive", "skipped"):
        cases = [case for case in sweep.cases if case.status == status]
        reasons = Counter(first_line(case.reason) for case in cases)
        for reason, number in reasons.most_common(MOST_REASONS):
            example = next(case.name for case in cases if first_line(case.reason) == reason)
            lines.append(f"{number:,} {status}, such as {example}: {reason}")
        if len(reasons) > MOST_REASONS:
            rest = sum(number for _, number in reasons.most_common()[MOST_REASONS:])
            lines.append(f"{rest:,} more {status} for other reasons.")
    return lines


def _grid(sweep: SweepRecord) -> Grid:
    """Operators by targets."""
    head = [Cell("Operator"), *(Cell(target.label) for target in sweep.targets)]
    return [head, *([Cell(op), *(_cell(sweep, cases) for cases in row)] for op, row in _rows(sweep).items())]


def _html(sweep: SweepRecord) -> str:
    return (
        f"<div>{_headlines(sweep)}{html_table(_grid(sweep))}{_faults_html(sweep)}{_releases_html(sweep)}"
        f"{''.join(f'<p>Note: {escape(note)}</p>' for note in sweep.notes)}"
        '<p style="opacity:.7">Click a cell for its cases, or call <code>explore()</code>.</p></div>'
    )


def _headlines(sweep: SweepRecord) -> str:
    return f"<p>{'<br>'.join(escape(_headline(sweep, target)) for target in sweep.targets)}</p>"


def _cell(sweep: SweepRecord, cases: Sequence[SweepCase]) -> Cell:
    entries = []
    for outcome in OUTCOMES:
        alike = [case for case in cases if case.outcome == outcome]
        shown = alike if sweep.faults is None else alike[:MOST_VARIATIONS_OF_AN_OUTCOME]
        entries += [details(f"{escape(case.name)}: {outcome}", _report(case)) for case in shown]
        if len(alike) > len(shown):
            entries.append(f"<div>and {len(alike) - len(shown):,} more {outcome}</div>")
    content = f'<div style="margin-left:1em">{"".join(entries)}</div>'
    return Cell(_tally(cases), OUTCOMES[_severity(cases)], content, list(map(_choice, cases)))


def _choice(case: SweepCase) -> Choice:
    return Choice(
        f"{case.name} on {case.target.label}: {case.outcome}", case.description, lambda: case.report
    )


def _faults_html(sweep: SweepRecord) -> str:
    parts = []
    for outcome, heading in HEADINGS.items():
        faults = _shared_faults(sweep, outcome)
        parts.append(f"<p><b>{heading}</b></p>" if faults else "")
        for shared in faults:
            fault = shared[0]
            evidence = escape(_fault_evidence(sweep, shared))
            title = f'{escape(fault_title(fault))} <small style="opacity:.7">{evidence}</small>'
            parts.append(details(title, _report(fault.example)))
    return "".join(parts)


def _releases_html(sweep: SweepRecord) -> str:
    return "".join(
        f"<p><b>{escape(heading)}</b><br>{'<br>'.join(map(escape, lines))}</p>"
        for heading, lines in _releases(sweep)
    )


def _report(case: SweepCase) -> str:
    return preformatted("\n\n".join(filter(None, (case.description, case.summary or case.reason))))


def _rows(sweep: SweepRecord) -> dict[str, list[list[SweepCase]]]:
    """For each operator, its cases on each target. The worst operators and cases come first."""
    table: dict[str, list[list[SweepCase]]] = {}
    examples = {fault.example for fault in sweep.faults or ()}
    for case in sorted(sweep.cases, key=lambda case: (OUTCOMES.index(case.outcome), case not in examples)):
        table.setdefault(case.op_type, [[] for _ in sweep.targets])[sweep.targets.index(case.target)].append(
            case
        )
    return dict(sorted(table.items(), key=lambda row: (min(map(_severity, row[1])), row[0])))


def _severity(cases: Iterable[SweepCase]) -> int:
    return min((OUTCOMES.index(case.outcome) for case in cases), default=len(OUTCOMES) - 1)


def _tally(cases: Iterable[SweepCase]) -> str:
    """Such as `2 wrong, 7 refused, 12 match`."""
    counts = Counter(case.outcome for case in cases)
    return ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in OUTCOMES if counts[outcome]) or "no case"


def _headline(sweep: SweepRecord, target: LabelledTarget) -> str:
    cases = sweep.cases_on(target)
    if sweep.faults is None:
        return f"{target.label}: {count(len(cases), 'node test')} ({_tally(cases)})"
    faults = sum(fault.example.target == target for fault in sweep.faults)
    found = count(faults, "distinct fault") if faults else "no fault"
    return f"{target.label}: {found} in {count(len(cases), 'variation')} ({_tally(cases)})"


def fault_title(fault: DistinctFault) -> str:
    """Such as `Mod: values, with constant A, negative A`."""
    output = f" of {fault.finding.tensor}" if fault.finding.tensor and fault.outcome == "wrong" else ""
    trigger = f", with {', '.join(fault.trigger)}" if fault.trigger else ""
    return f"{fault.example.op_type}: {fault.finding.kind}{output}{trigger}"


def _shared_faults(sweep: SweepRecord, outcome: str) -> list[list[DistinctFault]]:
    """The faults with this outcome. One that several targets show in the same example is one entry."""
    groups: dict[object, list[DistinctFault]] = {}
    for fault in sweep.faults or ():
        if fault.outcome == outcome:
            groups.setdefault((fault.example.name, fault_title(fault)), []).append(fault)
    return list(groups.values())


def _fault_evidence(sweep: SweepRecord, faults: Sequence[DistinctFault]) -> str:
    """Such as `Mod_example_1 on tvm 0.26.0 (match on tvm 0.27.0), from 5 variations`."""
    examples = [fault.example for fault in faults]
    elsewhere = [case for case in sweep.cases if case.name == examples[0].name and case not in examples]
    text = f"{examples[0].name} on {' and '.join(dict.fromkeys(case.target.label for case in examples))}"
    if elsewhere:
        text += f" ({', '.join(f'{case.outcome} on {case.target.label}' for case in elsewhere)})"
    text += f", from {count(len({name for fault in faults for name in fault.cases}), 'variation')}"
    return text if any(fault.minimal for fault in faults) else f"{text}; not fully reduced"


def _releases(sweep: SweepRecord) -> list[tuple[str, Sequence[str]]]:
    """A heading and its lines for each pair of neighbouring targets that are one converter."""
    found: list[tuple[str, Sequence[str]]] = []
    for old, new in pairwise(sweep.targets):
        if old.name == new.name:
            changes = changes_between(sweep.cases_on(old), sweep.cases_on(new))
            lines = [f"{len(names):,} {how}: {some(names, 6)}" for how, names in changes.items() if names]
            found.append((f"From {old.label} to {new.label}", lines or ["nothing changed"]))
    return found
