"""The notebook widgets and the offline page. The widget library loads only when a widget is asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnxdbg.base.records import Result

if TYPE_CHECKING:
    from onnxdbg.present.ui.widget import Explorer


def explore(result: Result) -> Explorer:
    from onnxdbg.present.ui.widget import Explorer

    return Explorer(result, "debugger")


def graph(result: Result) -> Explorer:
    from onnxdbg.present.ui.widget import Explorer

    return Explorer(result, "graph")
