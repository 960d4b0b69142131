"""A user's own converter, as a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnxdbg.runner.job import Job
from onnxdbg.runner.target import Target


class Function(Target):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.name = getattr(function, "__name__", type(function).__name__)
        self.function = function

    def load(self) -> dict[str, Any]:
        return {"version": ""}

    def run(self, job: Job) -> Sequence[Any]:
        return self.function(job.model_with_weights(), job.feeds)
