"""What `repair` returns."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from onnxdbg.base.records import Finding
from onnxdbg.present.data import FORMAT, plain

if TYPE_CHECKING:
    import onnx

    from onnxdbg.graph.model import Model

Status = Literal["repaired", "partial", "failed", "unneeded"]


@dataclass(frozen=True)
class Edit:
    """One change of the model. `nodes` are those of the user's model that it changes or removes."""

    nodes: list[str]
    rule: str
    description: str
    assumes: str | None = None  # such as "x is [1,3,48,160]"


@dataclass(frozen=True)
class Attempt:
    """A form or an option that did not help, and what came of it."""

    rule: str
    description: str
    outcome: str


@dataclass
class Effort:
    """What was tried for a fault that is left."""

    attempts: list[Attempt] = field(default_factory=list)
    finished: bool = False  # whether every form was tried


@dataclass(eq=False, repr=False)
class Repair:
    """A repaired model, what was done to it, and the check. Print it, or leave it last in a notebook cell."""

    status: Status
    edits: list[Edit]
    options: dict[str, Any]  # keywords of the target that the cure needs
    report: Any  # a Report: the repaired model on the target, against the original on the reference
    notes: list[str]
    _model: Model
    efforts: dict[tuple[str, ...], Effort] = field(default_factory=dict)  # by the nodes at fault
    _reads: list[str] = field(default_factory=list)
    _keeps: Any = None  # the workspaces that hold the weights
    not_for: list[str] = field(default_factory=list)  # values that the target's basic operators get wrong

    @property
    def ok(self) -> bool:
        return self.status in ("repaired", "unneeded")

    @property
    def remaining(self) -> list[Finding]:
        return list(self.report.findings)

    @property
    def assumes(self) -> list[str]:
        """All that the model needs of its inputs, with what an earlier repair of it assumed."""
        from onnxdbg.inputs.assumptions import stated

        return stated(self._model.proto)

    @cached_property
    def model(self) -> onnx.ModelProto:
        """With the original's outputs, its inputs but for frozen ones, and its weights in memory."""
        return self._model.with_weights()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the model. Large weights go into a second file beside it, whose name ends in `.data`."""
        from onnxdbg.graph.model import Model
        from onnxdbg.repairing.saving import save_model

        # Once `model` has been handed out, the user may have changed it.
        return save_model(Model(self.model) if "model" in vars(self) else self._model, path, self._reads)

    def check_destination(self, path: str | os.PathLike[str]) -> None:
        """Raise the error with which `save` would refuse this path."""
        from onnxdbg.repairing.saving import check_model_destination

        check_model_destination(path, self._reads)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON data, without the model and the report."""
        members = {
            name: plain(getattr(self, name))
            for name in ("status", "edits", "assumes", "not_for", "options", "remaining", "notes")
        }
        tried = [
            {"nodes": list(nodes), **plain(one)}
            for nodes, effort in self.efforts.items()
            for one in effort.attempts
        ]
        return {"format": FORMAT, **members, "tried": tried}

    def __repr__(self) -> str:
        from onnxdbg.repairing.display import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from onnxdbg.repairing.display import as_html

        return as_html(self)
