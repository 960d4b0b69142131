"""What a target's `find_cause` works with: experiments on a finding's minimal case."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import onnx

    from onnxdbg.base.records import Finding
    from onnxdbg.base.store import Stored
    from onnxdbg.worker.outcome import Outcome


@dataclass
class Observation:
    """How one experiment ended. One that is neither `right` nor `faulty` went wrong in some other way."""

    outcome: Outcome
    right: bool  # it gave the expected outputs
    faulty: bool  # it went wrong as the finding does


class Experiments(Protocol):
    """Runs variants of one finding's minimal case."""

    finding: Finding
    model: onnx.ModelProto
    expected: dict[str, Stored]

    def run(self, function: Callable[..., Any], *, until: str | None = None, **arguments: Any) -> Observation:
        """Call `function(target, job, **arguments)` in the worker, in place of `target.run(job)`.

        It is a function at the top of a module, and its arguments are JSON data. It may write to `job.observed`.
        """

    def on_reference(self, model: onnx.ModelProto) -> Outcome:
        """Run a changed copy of the case on the reference."""

    def agree(self, first: Outcome, second: Outcome) -> bool:
        """Whether two runs gave the same outputs, rounding aside."""
