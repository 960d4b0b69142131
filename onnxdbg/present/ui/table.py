"""A table as a widget, in which a cell opens its reports in the explorer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.present.table import TINTS, Cell, Choice, Grid, preformatted
from onnxdbg.present.ui import explore
from onnxdbg.present.ui.stored import display_with_stored_form

_STYLE = """<style>
.onnxdbg-cell.jupyter-button { text-align: left; margin: 1px 0; box-shadow: none; }
</style>"""


class TableExplorer(widgets.VBox):
    """`heading` is HTML, and `stored` the table's own, for a notebook that is read without its kernel."""

    def __init__(
        self, heading: str, grid: Grid, stored: str, text: str, opened: Sequence[Choice] = ()
    ) -> None:
        self._stored, self._text = stored, text
        self._picker = widgets.Dropdown(description="Report", layout={"width": "auto", "display": "none"})
        self._about = widgets.HTML()
        self._explorer = widgets.VBox()
        cells = [widgets.HTML(f"<b>{escape(cell.text)}</b>", layout={"margin": "0 10px"}) for cell in grid[0]]
        cells += [self._cell(cell) for row in grid[1:] for cell in row]
        layout = {
            "grid_template_columns": f"repeat({len(grid[0]) - 1}, max-content) minmax(10em, max-content)",
            "max_height": "32em",
            "overflow": "auto",
        }
        table = widgets.GridBox(cells, layout=layout)
        super().__init__([widgets.HTML(_STYLE + heading), table, self._picker, self._about, self._explorer])
        self._picker.observe(self._show, "value")
        if opened:
            self._open(opened)

    def __repr__(self) -> str:
        return self._text

    def _ipython_display_(self) -> None:
        display_with_stored_form(self, self._stored)

    def _cell(self, cell: Cell) -> widgets.Widget:
        if not cell.choices:
            return widgets.HTML(escape(cell.text), layout={"margin": "0 10px"})
        style = {"button_color": TINTS[cell.outcome] if cell.outcome else "transparent"}
        button = widgets.Button(
            description=cell.text, tooltip=cell.text, style=style, layout={"width": "auto"}
        )
        button.add_class("onnxdbg-cell")
        button.on_click(partial(self._open, cell.choices))
        return button

    def _open(self, choices: Sequence[Choice], *_: Any) -> None:
        self._picker.options = [(choice.label, choice) for choice in choices]
        self._picker.value = choices[0]
        self._picker.layout.display = None

    def _show(self, change: Any) -> None:
        choice, previous = change.new, self._explorer.children
        if choice is None:
            return
        about = choice.about
        try:
            self._explorer.children = [explore(choice.report())]
        except OnnxdbgError as error:
            self._explorer.children, about = [], str(error)
        self._about.value = preformatted(about) if about else ""
        for explorer in previous:
            explorer.close()  # which frees the files of a report that was unpacked for it
