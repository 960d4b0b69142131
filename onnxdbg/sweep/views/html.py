"""A sweep as a table of operators by targets. Its cells open without a kernel or a script."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from onnxdbg.sweep.cases import OUTCOMES, Case
from onnxdbg.sweep.views import grid

if TYPE_CHECKING:
    from onnxdbg.sweep.result import Sweep

# A probe has hundreds of alike cases; `explore()` lists them all.
MOST_VARIATIONS_OF_AN_OUTCOME = 4
CELL = "text-align:left;vertical-align:top;padding:4px 10px"
PRE = "white-space:pre-wrap;overflow-wrap:anywhere;margin:4px 0 8px 1em;font-size:90%;background:none"


def table(sweep: Sweep) -> str:
    head = "".join(f'<th style="{CELL}">{escape(target.label)}</th>' for target in sweep.targets)
    body = "".join(
        f'<tr><th style="{CELL}">{escape(op_type)}</th>{"".join(_cell(sweep, cases) for cases in cells)}</tr>'
        for op_type, cells in grid.rows(sweep).items()
    )
    return (
        f'<div>{headlines(sweep)}<table><thead><tr><th style="{CELL}">Operator</th>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table>{_faults(sweep)}{_releases(sweep)}"
        f"{''.join(f'<p>Note: {escape(note)}</p>' for note in sweep.notes)}"
        '<p style="opacity:.7">Click a cell for its cases, or call <code>explore()</code>.</p></div>'
    )


def headlines(sweep: Sweep) -> str:
    return f"<p>{'<br>'.join(escape(grid.headline(sweep, target)) for target in sweep.targets)}</p>"


def _cell(sweep: Sweep, cases: Sequence[Case]) -> str:
    entries = []
    for outcome in OUTCOMES:
        alike = [case for case in cases if case.outcome == outcome]
        shown = alike if sweep.faults is None else alike[:MOST_VARIATIONS_OF_AN_OUTCOME]
        entries += [_opens(f"{escape(case.name)}: {outcome}", _report(case)) for case in shown]
        if len(alike) > len(shown):
            entries.append(f"<div>and {len(alike) - len(shown):,} more {outcome}</div>")
    content = _opens(grid.tally(cases), f'<div style="margin-left:1em">{"".join(entries)}</div>')
    return f'<td style="{CELL};background:{grid.TINTS[OUTCOMES[grid.severity(cases)]]}">{content}</td>'


def _faults(sweep: Sweep) -> str:
    parts = []
    for outcome, heading in grid.HEADINGS.items():
        faults = grid.shared_faults(sweep, outcome)
        parts.append(f"<p><b>{heading}</b></p>" if faults else "")
        for shared in faults:
            fault = shared[0]
            evidence = escape(grid.fault_evidence(sweep, shared))
            title = f'{escape(grid.fault_title(fault))} <small style="opacity:.7">{evidence}</small>'
            parts.append(_opens(title, _report(fault.example)))
    return "".join(parts)


def _releases(sweep: Sweep) -> str:
    return "".join(
        f"<p><b>{escape(heading)}</b><br>{'<br>'.join(map(escape, lines))}</p>"
        for heading, lines in grid.releases(sweep)
    )


def _report(case: Case) -> str:
    text = "\n\n".join(filter(None, (case.description, case.summary or case.reason)))
    return f'<pre style="{PRE}">{escape(text)}</pre>'


def _opens(title: str, content: str) -> str:
    return f'<details><summary style="cursor:pointer;display:list-item">{title}</summary>{content}</details>'
