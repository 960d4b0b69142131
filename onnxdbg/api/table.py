"""The table that `compare` returns: its data, and the ways to look at it."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.api.report import Report
from onnxdbg.base.errors import NotFoundError, OnnxdbgError
from onnxdbg.base.phrases import count, printable, some
from onnxdbg.base.records import Finding, Result
from onnxdbg.base.status import ACCURACY
from onnxdbg.base.writing import file_path
from onnxdbg.present import summary
from onnxdbg.present.data import FORMAT, plain
from onnxdbg.present.progress import in_kernel
from onnxdbg.present.table import (
    Cell,
    Choice,
    Grid,
    LabelledTarget,
    first_line,
    html_table,
    preformatted,
    text_lines,
    worst_outcome,
)

if TYPE_CHECKING:
    from onnxdbg.repairing.result import Repair

MOST_FAULTS = 3  # in a row
LONGEST_REMARK = 90
NOTHING = "-"


@dataclass(frozen=True, eq=False, repr=False)
class Row:
    """One target. What was not measured is None."""

    target: LabelledTarget
    report: Report | None  # None where the target could not be run
    convert_seconds: float | None
    run_seconds: float | None  # the median of warm runs of the untouched model, on the first sample
    repair: Repair | None
    repaired_run_seconds: float | None
    reason: str  # why it has no report, or no repair although one was asked for

    @property
    def status(self) -> str:
        return self.report.status if self.report else "inconclusive"

    @property
    def ok(self) -> bool:
        return self.status == "match"

    @property
    def findings(self) -> list[Finding]:
        return self.report.findings if self.report else []

    @property
    def final_error(self) -> float | None:
        return self.report.final_error if self.report else None

    def to_dict(self) -> dict[str, Any]:
        names = "target status findings final_error convert_seconds run_seconds repaired_run_seconds reason"
        return {name: plain(getattr(self, name)) for name in names.split()} | {
            "report": self.report and self.report.to_dict(),
            "repair": self.repair and self.repair.to_dict(),
        }

    def __repr__(self) -> str:
        facts = [self.status, "" if (remarks := _remarks(self)) == "none" else remarks]
        facts += [f"runs in {_duration(self.run_seconds)}"] if self.run_seconds else []
        facts += [f"repair: {_repair_text(self)}"] if self.repair and not self.ok else []
        return printable(f"{self.target}: {'; '.join(filter(None, facts))}")


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """The outcome of `compare`. Print it, or leave it last in a notebook cell and click a row."""

    rows: list[Row]  # in the order of the targets
    model_name: str = ""
    reads: Sequence[str] = field(default_factory=list)  # the user's files, which nothing may overwrite

    @property
    def status(self) -> str:
        """That of the worst row."""
        statuses = {row.status for row in self.rows}
        return next((status for status in ("diverged", "inconclusive") if status in statuses), "match")

    @property
    def ok(self) -> bool:
        return self.status == "match"

    def row(self, target: str) -> Row:
        """The row with this label, or the only one of the target with this name."""
        found = [row for row in self.rows if target == row.target.label]
        found = found or [row for row in self.rows if target == row.target.name]
        if len(found) != 1:
            labels = " or ".join(repr(row.target.label) for row in found or self.rows)
            raise NotFoundError(f"{target!r} does not name one row of the table. Give {labels}.")
        return found[0]

    def to_dict(self) -> dict[str, Any]:
        """Everything but the arrays, as strict JSON data."""
        return {"format": FORMAT, "status": self.status, "rows": [row.to_dict() for row in self.rows]}

    def explore(self) -> Any:
        """A widget with the table, opened on the first row that has a fault."""
        return self._widget(next((_choices(row) for row in self.rows if row.findings), ()))

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write one offline page, on which a click on a row opens its report."""
        from onnxdbg.present.redaction import Redactor
        from onnxdbg.present.ui.page import write_table_page

        reports = [row.report for row in self.rows]
        nobody = self.rows[0].target
        about = next(filter(None, reports), Result(nobody, nobody, 0, [], [], [], reads=list(self.reads)))
        redact = Redactor(about).text
        shared = replace(self, rows=[replace(row, reason=redact(row.reason)) for row in self.rows])
        return write_table_page(self.headline(), shared.plain_html(redact), reports, file_path(path), about)

    def text(self, *, shell: bool = False) -> str:
        """With `shell`, the hint names the command's options rather than Python's methods."""
        blocks = [[self.headline()], text_lines(self.grid()), self._reasons(), self._hints(shell)]
        return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)

    def plain_html(self, edit: Callable[[str], str] = str) -> str:
        """Without the reports."""
        cells = [[Cell(edit(cell.text), cell.outcome) for cell in row] for row in self.grid()]
        return html_table(cells) + "".join(map(preformatted, self._reasons()))

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        hint = '<p style="opacity:.7">Click a status for that row\'s report.</p>'
        return f"<div>{self._heading()}{html_table(self.grid())}{hint}</div>"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self._widget(())) if in_kernel() else print(self)

    def _widget(self, opened: Sequence[Choice]) -> Any:
        from onnxdbg.present.ui.table import TableExplorer

        heading = self._heading(' <span style="opacity:.7">Click a row to step through its graph.</span>')
        return TableExplorer(heading, self.grid(), self._repr_html_(), self.text(), opened)

    def _heading(self, more: str = "") -> str:
        return f'<p class="tex2jax_ignore mathjax_ignore"><b>{escape(self.headline())}.</b>{more}</p>'

    def headline(self) -> str:
        """Such as `model.onnx matches on 2 of 3 targets; checked at one size only (batch=1)`."""
        matches = sum(row.ok for row in self.rows)
        text = f"{self.model_name or 'The model'} matches on {matches} of {count(len(self.rows), 'target')}"
        return "; ".join(filter(None, [text, self._common_limit()]))

    def _common_limit(self) -> str:
        limits = {row.report.size_limit for row in self.rows if row.report and row.ok}
        return limits.pop() if len(limits) == 1 else ""

    def grid(self) -> Grid:
        repairs = any(row.repair or (row.report and row.reason) for row in self.rows)
        head = [
            "Target",
            "Status",
            "Final error",
            "Convert",
            "Run",
            *["Repair", "Repaired run"] * repairs,
            "Faults and limits",
        ]
        grid = [list(map(Cell, head))]
        for row in self.rows:
            texts = [
                NOTHING if row.final_error is None else f"{row.final_error:.2g}",
                _duration(row.convert_seconds),
                _duration(row.run_seconds),
                *[_repair_text(row), _duration(row.repaired_run_seconds)] * repairs,
                _remarks(row, self._common_limit()),
            ]
            choices, outcome = (
                _choices(row),
                worst_outcome(row.status, row.findings) if row.report else "skipped",
            )
            account = "\n\n".join(
                str(part) for part in (row.report, row.reason, not row.ok and row.repair) if part
            )
            status = Cell(row.status, outcome, preformatted(account), choices)
            grid.append(
                [Cell(row.target.label, choices=choices), status, *(Cell(t, choices=choices) for t in texts)]
            )
        return grid

    def _reasons(self) -> list[str]:
        return [f"{row.target}: {' '.join(row.reason.splitlines())}" for row in self.rows if row.reason]

    def _hints(self, shell: bool) -> list[str]:
        failing = [(at, row) for at, row in enumerate(self.rows) if row.report and not row.ok]
        if not failing:
            return []
        at, row = failing[0]
        if shell:
            lines = ["Add --html PATH for a page with the report of each row."]
        else:
            lines = [
                f"table.rows[{at}].report says more of {row.target.name}; table.explore() steps through the graphs."
            ]
        if any(row.report and row.report.repairable and not row.repair for _, row in failing):
            lines.append(
                f"With {'--repair' if shell else 'repair=True'}, each row also says whether a repair works."
            )
        return lines


def _choices(row: Row) -> list[Choice]:
    def report() -> Report:
        if row.report is None:
            raise OnnxdbgError(row.reason)
        return row.report

    choices = [Choice(f"{row.target}: {row.status}", row.reason, report)]
    if (repair := row.repair) and (repair.edits or repair.options):
        choices.append(
            Choice(f"{row.target}, after the repair: {repair.status}", str(repair), lambda: repair.report)
        )
    return choices


def _remarks(row: Row, said_elsewhere: str = "") -> str:
    """The faults in a few words, or else what limits a match or stands in the way of one."""
    report = row.report
    if report is None:
        missing = re.match(r"The target \S+ is not installed", row.reason)
        return "not installed" if missing else first_line(row.reason.partition(". ")[0], LONGEST_REMARK)
    if report.findings:
        faults = Counter(map(_fault_text, report.findings))
        return some([text + f" ({n} places)" * (n > 1) for text, n in faults.items()], MOST_FAULTS)
    if report.ok:
        limits = [f"only with help: {'; '.join(report.help)}"] if report.help else []
        limits += [limit for limit in summary.limits_of_match(report) if limit != said_elsewhere]
        return "; ".join(limits) or "none"
    why = [
        f"{count(len(steps), 'node')} unchecked: {reason}"
        for reason, steps in summary.unchecked(report).items()
    ]
    return first_line(why[0] if why else summary.headline(report).partition(": ")[2], LONGEST_REMARK)


def _fault_text(finding: Finding) -> str:
    """Such as `Conv: values`."""
    if finding.kind == ACCURACY:
        return "the final outputs are too far off"
    operators = list(dict.fromkeys(finding.op_types))
    return f"{'+'.join(operators[:4]) + '+...' * (len(operators) > 4) or 'whole model'}: {finding.kind}"


def _repair_text(row: Row) -> str:
    repair = row.repair
    if repair is None:
        return "not possible" if row.report and not row.ok else NOTHING
    if repair.status != "repaired":
        return repair.status
    done = [
        count(len(items), noun)
        for items, noun in ((repair.edits, "edit"), (repair.options, "option"))
        if items
    ]
    assumes = f", assuming {some(repair.assumes, 1)}" if repair.assumes else ""
    return f"repaired ({' and '.join(done)}{assumes})"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    value, unit = (seconds, "s") if seconds >= 0.9995 else (1000 * seconds, "ms")
    return (
        f"{value:.0f} {unit}"
        if value >= 100
        else f"{value:.3g} {unit}"
        if value >= 1
        else f"{value:.2g} {unit}"
    )
