"""What a report must keep of its `diff` so that it can be repaired."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxdbg.base.records import Result
    from onnxdbg.base.store import Stored
    from onnxdbg.base.workspace import Workspace
    from onnxdbg.graph.model import Model
    from onnxdbg.worker.target import Target

# A user's inspector is left out, since only it could tell whether its finding is cured.
KINDS = ("unsupported", "error", "crash", "timeout", "dtype", "shape", "nonfinite", "values", "accuracy")


@dataclass(frozen=True)
class Request:
    """The model and the samples as they were loaded, so that the user's own may change or go meanwhile."""

    model: Model
    samples: Sequence[dict[str, Stored]]
    workspace: Workspace  # holds their files
    target: Target  # the reference itself, for a rewrite without a target
    reference: Target
    keywords: dict[str, Any]  # those of `diff` that its check takes again
    progress: bool

    def may_help(self, report: Result) -> bool:
        faults = any(one.kind in KINDS for one in report.findings) or any(
            step._fallback for step in report.steps
        )
        return faults and not self.target.whole_model_only
