"""What a target is asked to do inside a worker, and what it may tell beside the outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx


STAGES = ("import", "compile", "run")


class FarEnough(BaseException):
    """Ends a job that was only asked whether it gets through an earlier stage."""


@dataclass
class Job:
    """Run `model` on `feeds`. The lower fields are the target's to fill in; they survive an exception."""

    model: onnx.ModelProto  # the target's to change
    weights: Path | None  # the folder of the large weights, for a target with `external_weights`
    feeds: dict[str, Any]
    scratch: Path  # an existing folder that is removed with the report
    explain: bool  # whether `lowered` is wanted
    announce: Callable[[dict[str, Any]], None]
    until: str | None = None  # the last stage that is wanted

    precision: str | None = None  # the narrowest float type really used for float32 tensors
    placement: dict[str, str] = field(default_factory=dict)  # node name -> provider, device or "folded"
    fallback: set[str] = field(default_factory=set)  # nodes that the target left to another provider
    lowered: dict[str, str] = field(default_factory=dict)  # node name -> what the converter made of it
    notes: list[str] = field(default_factory=list)
    observed: dict[str, Any] = field(default_factory=dict)  # JSON data, from an experiment of `find_cause`

    def enter(self, stage: str, node: str | None = None) -> None:
        """Say what comes next ("import", "compile" or "run"), so that even a crash or a hang has a place."""
        if self.until and STAGES.index(stage) > STAGES.index(self.until):
            raise FarEnough
        self.announce({"stage": stage, "node": node})

    def model_with_weights(self) -> onnx.ModelProto:
        """`model`, once all of its weights are inside it."""
        from onnxdbg.graph.model import read_weights

        read_weights(self.model, self.weights)
        return self.model

    @property
    def output_names(self) -> list[str]:
        """The names of the outputs, in the order that `run` returns them."""
        return [output.name for output in self.model.graph.output]
