"""The widget. The browser holds the steps; arrays stay here, and it asks for one slice at a time."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import anywidget
import traitlets

from onnxdbg.base.errors import NotFoundError, OnnxdbgError
from onnxdbg.base.records import Result
from onnxdbg.present.html import steps_html
from onnxdbg.present.summary import headline
from onnxdbg.present.ui import assets
from onnxdbg.present.ui.actions import Actions
from onnxdbg.present.ui.contents import Contents, loop_data, opening_step
from onnxdbg.present.ui.repairs import repair_html, repair_of
from onnxdbg.present.ui.slices import Slicer
from onnxdbg.present.ui.stored import display_with_stored_form, live_class

MOST_REMEMBERED = 16  # replies


class Explorer(anywidget.AnyWidget):
    """Steps through a report. `selected` is the name of the current node, to read, set or observe."""

    _esm = assets.script("widget.js")
    _css = assets.read("style.css")

    selected = traitlets.Unicode().tag(sync=True)
    _id = traitlets.Unicode().tag(sync=True)
    _mode = traitlets.Unicode().tag(sync=True)
    _report = traitlets.Bytes().tag(sync=True)
    _viewer = traitlets.Bytes().tag(sync=True)

    def __init__(self, result: Result, mode: Literal["debugger", "graph"]) -> None:
        self._whole: Any = result
        self._take(result)
        self._replies: dict[str, dict[str, Any]] = {}
        model_id = uuid.uuid4().hex  # which anywidget does not tell the browser's side
        super().__init__(
            model_id=model_id,
            selected=opening_step(result, self._contents.repair),
            _id=model_id,
            _dom_classes=[live_class(model_id)],  # now, since a page that stalls misses a later change
            _mode=mode,
            _report=self._contents.packed(folders=self._actions.folders()),
            _viewer=assets.viewer(),
        )
        self.on_msg(Explorer.answer)

    def _take(self, result: Result) -> None:
        self._result = result
        self._contents = Contents(result, repair_of(result))
        self._names = {step.node for step in result.steps}
        self._slicer: Slicer | None = None
        self._actions = Actions(result)

    def _open_call(self, call: int | None) -> None:
        """None goes back to the report of the whole loop."""
        self._take(self._whole if call is None else self._whole.at_call(call, progress=False))
        with self.hold_sync():
            self._report = self._contents.packed(self._actions.folders(), loop_data(self._whole, call))
            if self._result.findings or self.selected not in self._names:
                self.selected = opening_step(self._result, self._contents.repair)

    @traitlets.validate("selected")
    def _known_node(self, proposal: dict[str, Any]) -> str:
        if self._names and proposal["value"] not in self._names:
            raise NotFoundError(
                f"The report has no node named {proposal['value']!r}; report.steps lists them."
            )
        return proposal["value"]

    def set_state(self, sync_data: Any) -> None:
        # The user's observers of `selected` run in here.
        if "error" in (reply := _reply(partial(super().set_state, sync_data))):
            self.send({"id": None, **reply})

    def answer(self, request: dict[str, Any], buffers: Any) -> None:
        """The browser repeats a request that stays unanswered, so the last replies are kept."""
        handlers: dict[str, Any] = {
            "slice": self._slice,
            "call": self._open_call,
            "reproduce": self._actions.reproduce,
            "repair": self._actions.repair,
            "save repair": self._actions.save_repair,
        }
        key = request["id"]
        if key not in self._replies:
            self._replies = dict(list(self._replies.items())[-MOST_REMEMBERED:])
            self._replies[key] = _reply(lambda: handlers[request["kind"]](**request["arguments"]))
        self.send({"id": key, **self._replies[key]})

    def _slice(self, tensor: int, item: int | None = None, **view: Any) -> dict[str, Any]:
        chosen = self._contents.tensors[tensor]
        if self._slicer is None or self._slicer.tensor is not chosen or item not in (None, self._slicer.item):
            self._slicer = None  # let go of one pair of arrays before reading the next
            self._slicer = Slicer(chosen, item, traced=self._result.traced)
        return self._slicer.view(**view)

    def __repr__(self) -> str:
        repair = self._contents.repair
        return f"<{self._mode} at {self.selected!r}. {repair.headline if repair else headline(self._result)}>"

    def _stored_html(self) -> str:
        repair = self._contents.repair
        return (repair_html(repair) if repair else "") + steps_html(self._result, self.selected)

    def _ipython_display_(self) -> None:
        display_with_stored_form(self, self._stored_html())

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        bundle = super()._repr_mimebundle_(**kwargs)
        if bundle is None:
            return None
        data, metadata = bundle
        return {**data, "text/html": self._stored_html()}, metadata


def _reply(work: Callable[[], Any]) -> dict[str, Any]:
    """Jupyter sends a callback's error to a log that nobody has open, so the widget is given it to show."""
    try:
        return {"answer": work()}
    except KeyboardInterrupt:
        return {"error": "The kernel was interrupted."}
    except OnnxdbgError as error:
        return {"error": str(error)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
