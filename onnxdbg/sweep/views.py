"""A sweep as text and as HTML, from the same facts and phrases."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from itertools import pairwise

from onnxdbg.base.phrases import count, printable, some
from onnxdbg.sweep.cases import OUTCOMES, Column, DistinctFault, SweepCase, SweepRecord, changes_between

MOST_REASONS = 5
MOST_DETAILED_CASES = 40

# A probe has hundreds of alike cases; `explore()` lists them all.
MOST_VARIATIONS_OF_AN_OUTCOME = 4
CELL = "text-align:left;vertical-align:top;padding:4px 10px"
PRE = "white-space:pre-wrap;overflow-wrap:anywhere;margin:4px 0 8px 1em;font-size:90%;background:none"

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


def summary(sweep: SweepRecord) -> str:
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


def _by_operator(sweep: SweepRecord, target: Column) -> list[list[str]]:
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
                lines.append(f"    {finding.kind}: {_first_line(finding.message)}")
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
                _first_line(fault.finding.message),
                _fault_evidence(sweep, shared),
            ]
            blocks.append([f"  {fault_title(fault)}", *(f"    {fact}" for fact in facts)])
    return blocks


def _table_lines(sweep: SweepRecord) -> list[str]:
    by_operator = rows(sweep)
    if len(by_operator) < 2:
        return []
    lines = [["Operator", *(target.label for target in sweep.targets)]]
    clean = []
    for op_type, cells in by_operator.items():
        if len(by_operator) > MOST_DETAILED_CASES and all(
            case.status in ("match", "skipped") for c in cells for case in c
        ):
            clean.append(op_type)
        else:
            lines.append([op_type, *map(tally, cells)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return (
        [*table, f"In {count(len(clean), 'more operator')}, every case matches or is skipped."]
        if clean
        else table
    )


def _not_compared(sweep: SweepRecord) -> list[str]:
    lines = []
    for status in ("inconclusive", "skipped"):
        cases = [case for case in sweep.cases if case.status == status]
        reasons = Counter(_first_line(case.reason) for case in cases)
        for reason, number in reasons.most_common(MOST_REASONS):
            example = next(case.name for case in cases if _first_line(case.reason) == reason)
            lines.append(f"{number:,} {status}, such as {example}: {reason}")
        if len(reasons) > MOST_REASONS:
            rest = sum(number for _, number in reasons.most_common()[MOST_REASONS:])
            lines.append(f"{rest:,} more {status} for other reasons.")
    return lines


def table(sweep: SweepRecord) -> str:
    """Operators by targets, as HTML. Its cells open without a kernel or a script."""
    head = "".join(f'<th style="{CELL}">{escape(target.label)}</th>' for target in sweep.targets)
    body = "".join(
        f'<tr><th style="{CELL}">{escape(op_type)}</th>{"".join(_cell(sweep, cases) for cases in cells)}</tr>'
        for op_type, cells in rows(sweep).items()
    )
    return (
        f'<div>{headlines(sweep)}<table><thead><tr><th style="{CELL}">Operator</th>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table>{_faults_html(sweep)}{_releases_html(sweep)}"
        f"{''.join(f'<p>Note: {escape(note)}</p>' for note in sweep.notes)}"
        '<p style="opacity:.7">Click a cell for its cases, or call <code>explore()</code>.</p></div>'
    )


def headlines(sweep: SweepRecord) -> str:
    return f"<p>{'<br>'.join(escape(_headline(sweep, target)) for target in sweep.targets)}</p>"


def _cell(sweep: SweepRecord, cases: Sequence[SweepCase]) -> str:
    entries = []
    for outcome in OUTCOMES:
        alike = [case for case in cases if case.outcome == outcome]
        shown = alike if sweep.faults is None else alike[:MOST_VARIATIONS_OF_AN_OUTCOME]
        entries += [_details(f"{escape(case.name)}: {outcome}", _report(case)) for case in shown]
        if len(alike) > len(shown):
            entries.append(f"<div>and {len(alike) - len(shown):,} more {outcome}</div>")
    content = _details(tally(cases), f'<div style="margin-left:1em">{"".join(entries)}</div>')
    return f'<td style="{CELL};background:{TINTS[OUTCOMES[severity(cases)]]}">{content}</td>'


def _faults_html(sweep: SweepRecord) -> str:
    parts = []
    for outcome, heading in HEADINGS.items():
        faults = _shared_faults(sweep, outcome)
        parts.append(f"<p><b>{heading}</b></p>" if faults else "")
        for shared in faults:
            fault = shared[0]
            evidence = escape(_fault_evidence(sweep, shared))
            title = f'{escape(fault_title(fault))} <small style="opacity:.7">{evidence}</small>'
            parts.append(_details(title, _report(fault.example)))
    return "".join(parts)


def _releases_html(sweep: SweepRecord) -> str:
    return "".join(
        f"<p><b>{escape(heading)}</b><br>{'<br>'.join(map(escape, lines))}</p>"
        for heading, lines in _releases(sweep)
    )


def _report(case: SweepCase) -> str:
    text = "\n\n".join(filter(None, (case.description, case.summary or case.reason)))
    return f'<pre style="{PRE}">{escape(text)}</pre>'


def _details(title: str, content: str) -> str:
    return f'<details><summary style="cursor:pointer;display:list-item">{title}</summary>{content}</details>'


def rows(sweep: SweepRecord) -> dict[str, list[list[SweepCase]]]:
    """For each operator, its cases on each target. The worst operators and cases come first."""
    table: dict[str, list[list[SweepCase]]] = {}
    examples = {fault.example for fault in sweep.faults or ()}
    for case in sorted(sweep.cases, key=lambda case: (OUTCOMES.index(case.outcome), case not in examples)):
        table.setdefault(case.op_type, [[] for _ in sweep.targets])[sweep.targets.index(case.target)].append(
            case
        )
    return dict(sorted(table.items(), key=lambda row: (min(map(severity, row[1])), row[0])))


def severity(cases: Iterable[SweepCase]) -> int:
    return min((OUTCOMES.index(case.outcome) for case in cases), default=len(OUTCOMES) - 1)


def tally(cases: Iterable[SweepCase]) -> str:
    """Such as `2 wrong, 7 refused, 12 match`."""
    counts = Counter(case.outcome for case in cases)
    return ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in OUTCOMES if counts[outcome]) or "no case"


def _headline(sweep: SweepRecord, target: Column) -> str:
    cases = sweep.cases_on(target)
    if sweep.faults is None:
        return f"{target.label}: {count(len(cases), 'node test')} ({tally(cases)})"
    faults = sum(fault.example.target == target for fault in sweep.faults)
    found = count(faults, "distinct fault") if faults else "no fault"
    return f"{target.label}: {found} in {count(len(cases), 'variation')} ({tally(cases)})"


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


def _first_line(text: str, most: int = 220) -> str:
    """A converter's long message tends to end with its cause, so the middle goes."""
    line = text.partition("\n")[0]
    return line if len(line) <= most else f"{line[: most // 3]} ... {line[-2 * most // 3 :]}"
