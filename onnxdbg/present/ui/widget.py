"""The widget. The browser holds the steps; arrays stay here, and it asks for one slice at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import anywidget
import traitlets

from onnxdbg.base.errors import NotFoundError, OnnxdbgError
from onnxdbg.base.records import Result
from onnxdbg.present.html import steps_html
from onnxdbg.present.summary import headline
from onnxdbg.present.ui import assets, netron_files
from onnxdbg.present.ui.actions import Actions
from onnxdbg.present.ui.contents import Contents, opening_step
from onnxdbg.present.ui.slices import Slicer
from onnxdbg.present.ui.stored import display_with_stored_form


class Explorer(anywidget.AnyWidget):
    """Steps through a report. `selected` is the name of the current node, to read, set or observe."""

    _esm = assets.script("widget.js")
    _css = assets.read("style.css")

    selected = traitlets.Unicode().tag(sync=True)
    _mode = traitlets.Unicode().tag(sync=True)
    _report = traitlets.Bytes().tag(sync=True)
    _viewer = traitlets.Bytes().tag(sync=True)

    def __init__(self, result: Result, mode: Literal["debugger", "graph"]) -> None:
        self._result = result
        self._contents = Contents(result)
        self._names = {step.node for step in result.steps}
        self._slicer: Slicer | None = None
        self._actions = Actions(result)
        report = self._contents.packed(folders=self._actions.folders())
        super().__init__(
            selected=opening_step(result), _mode=mode, _report=report, _viewer=netron_files.viewer()
        )
        self.on_msg(Explorer.answer)

    @traitlets.validate("selected")
    def _known_node(self, proposal: dict[str, Any]) -> str:
        if self._names and proposal["value"] not in self._names:
            raise NotFoundError(
                f"The report has no node named {proposal['value']!r}; report.steps lists them."
            )
        return proposal["value"]

    def set_state(self, sync_data: Any) -> None:
        # The user's observers of `selected` run in here.
        with self._errors_shown():
            super().set_state(sync_data)

    def answer(self, request: dict[str, Any], buffers: Any) -> None:
        with self._errors_shown(request["id"]):
            handlers: dict[str, Any] = {
                "slice": self._slice,
                "reproduce": self._actions.reproduce,
                "repair": self._actions.repair,
                "save repair": self._actions.save_repair,
            }
            self.send({"id": request["id"], "answer": handlers[request["kind"]](**request["arguments"])})

    def _slice(self, tensor: int, item: int | None = None, **view: Any) -> dict[str, Any]:
        chosen = self._contents.tensors[tensor]
        if self._slicer is None or self._slicer.tensor is not chosen or item not in (None, self._slicer.item):
            self._slicer = None  # let go of one pair of arrays before reading the next
            self._slicer = Slicer(chosen, item, traced=self._result.traced)
        return self._slicer.view(**view)

    @contextmanager
    def _errors_shown(self, request: str | None = None) -> Iterator[None]:
        """Jupyter sends a callback's error to a log that nobody has open, so put it under the widget."""
        try:
            yield
        except KeyboardInterrupt:
            self.send({"id": request, "error": "The kernel was interrupted."})
        except OnnxdbgError as error:
            self.send({"id": request, "error": str(error)})
        except Exception as error:
            self.send({"id": request, "error": f"{type(error).__name__}: {error}"})

    def __repr__(self) -> str:
        return f"<{self._mode} at {self.selected!r}. {headline(self._result)}>"

    def _ipython_display_(self) -> None:
        display_with_stored_form(self, steps_html(self._result, self.selected))

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        bundle = super()._repr_mimebundle_(**kwargs)
        if bundle is None:
            return None
        data, metadata = bundle
        return {**data, "text/html": steps_html(self._result, self.selected)}, metadata
