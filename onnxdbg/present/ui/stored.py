"""Displays a widget so that its cell still says something once the kernel is gone.

A notebook stores only a widget's id, and JupyterLab prefers that id to any HTML stored with it: the reopened
cell would read "Error displaying widget: model not found". So the HTML is an output of its own, and a style
sheet shows whichever of the two is of use.
"""

from __future__ import annotations

from typing import Any

from IPython.display import display

_ROW = ".jp-OutputArea-child"


def live_class(model_id: str) -> str:
    return f"onnxdbg-live-{model_id}"


def display_with_stored_form(widget: Any, html: str) -> None:
    """For a widget's `_ipython_display_`. `html` is hidden for as long as the page has a view of the widget."""
    live, stored = live_class(widget.model_id), f"onnxdbg-stored-{widget.model_id}"
    widget.add_class(live)
    view = {"model_id": widget.model_id, "version_major": 2, "version_minor": 0}
    # The empty HTML is for readers that have no widgets, which would otherwise complain.
    display({"application/vnd.jupyter.widget-view+json": view, "text/html": "<span></span>"}, raw=True)
    hidden = [
        f"body:has(.{live}) .{stored}",
        f"{_ROW}:has(.{live}) + {_ROW}:has(.{stored})",
        # A widget that is not found leaves bare text. One that fails to load leaves elements, which stay.
        f"{_ROW}:has(+ {_ROW} .{stored}):not(:has(.jp-OutputArea-output *))",
    ]
    style = f"<style>{', '.join(hidden)} {{ display: none; }}</style>"
    display({"text/plain": repr(widget), "text/html": f'{style}<div class="{stored}">{html}</div>'}, raw=True)
