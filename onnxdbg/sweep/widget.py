"""The table as a widget, in which a cell opens its cases in the report explorer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.present.ui.stored import display_with_stored_form
from onnxdbg.sweep import views
from onnxdbg.sweep.cases import OUTCOMES, SweepCase, SweepRecord


class SweepExplorer(widgets.VBox):
    def __init__(self, sweep: SweepRecord) -> None:
        self._sweep = sweep
        self._picker = widgets.Dropdown(description="Case", layout={"width": "auto"})
        self._about = widgets.HTML()
        self._explorer = widgets.VBox()
        rows = views.rows(sweep)
        cells = [
            widgets.HTML(f"<b>{escape(text)}</b>") for text in ("Operator", *(t.label for t in sweep.targets))
        ]
        for op_type, row in rows.items():
            cells += [widgets.HTML(escape(op_type)), *map(self._button, row)]
        columns = f"max-content repeat({len(sweep.targets)}, minmax(14em, max-content))"
        layout = {
            "grid_template_columns": columns,
            "grid_gap": "0 8px",
            "max_height": "20em",
            "overflow": "auto",
        }
        table = widgets.GridBox(cells, layout=layout)
        super().__init__(
            [widgets.HTML(views.headlines(sweep)), table, self._picker, self._about, self._explorer]
        )
        self._picker.observe(self._show, "value")
        if rows:
            self._open(min(next(iter(rows.values())), key=views.severity))

    def _ipython_display_(self) -> None:
        display_with_stored_form(self, views.table(self._sweep))

    def _button(self, cases: Sequence[SweepCase]) -> widgets.Button:
        style = {"button_color": views.TINTS[OUTCOMES[views.severity(cases)]]}
        button = widgets.Button(
            description=views.tally(cases), disabled=not cases, style=style, layout={"width": "auto"}
        )
        button.on_click(partial(self._open, cases))
        return button

    def _open(self, cases: Sequence[SweepCase], *_: Any) -> None:
        self._picker.options = [
            (f"{case.name} on {case.target.label}: {case.outcome}", case) for case in cases
        ]
        self._picker.value = cases[0]

    def _show(self, change: Any) -> None:
        case, previous = change.new, self._explorer.children
        if case is None:
            return
        about = case.description
        try:
            self._explorer.children = [case.report.explore()]
        except OnnxdbgError as error:
            self._explorer.children, about = [], str(error)
        self._about.value = f'<pre style="{views.PRE}">{escape(about)}</pre>' if about else ""
        for explorer in previous:
            explorer.close()  # which frees its report's files
