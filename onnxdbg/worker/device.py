"""Tells a device that has stopped working from a model that fails on it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from onnxdbg.worker.execution import lost_device

if TYPE_CHECKING:
    from onnxdbg.base.store import Stored
    from onnxdbg.graph.model import Model
    from onnxdbg.worker.outcome import Outcome
    from onnxdbg.worker.runner import Runner


class DeviceWatch:
    """After a failure, runs the smallest model that has worked. If that fails too, the device is lost."""

    def __init__(self) -> None:
        self._control: tuple[Model, dict[str, Stored]] | None = None
        self._nodes = math.inf
        self._checking = False

    def see(self, runner: Runner, model: Model, feeds: Mapping[str, Stored], outcome: Outcome) -> None:
        if self._checking or not runner.facts.get("one_at_a_time"):
            return
        if outcome.values and len(model.proto.graph.node) < self._nodes:
            copies = runner.workspace.store({name: value.read() for name, value in feeds.items()})
            self._control, self._nodes = (model, copies), len(model.proto.graph.node)
        elif outcome.failure and self._control:
            self._checking = True
            try:
                self._check(runner, *self._control)
            finally:
                self._checking = False

    def _check(self, runner: Runner, model: Model, feeds: Mapping[str, Stored]) -> None:
        again = runner.run(model, feeds)
        if again.failure and again.failure.kind not in ("crash", "timeout"):  # those end the worker anyway
            runner.restart()  # perhaps only this connection is broken
            again = runner.run(model, feeds)
        again.discard()
        if again.failure:
            raise lost_device(
                runner.target.name, f"a model that ran before now fails: {again.failure.message}"
            )
