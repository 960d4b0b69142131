"""What a target's `find_cause` works with: experiments on a finding's minimal case, and two searches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    import onnx

    from onnxdbg.base.records import Finding
    from onnxdbg.base.store import Stored
    from onnxdbg.worker.outcome import Outcome

T = TypeVar("T")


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


def least_subset(items: Sequence[T], enough: Callable[[list[T]], bool]) -> list[T]:
    """A subset that is `enough`, and from which nothing can be left out. All of `items` are known to be enough."""
    needed: list[T] = []
    rest = list(items)
    while rest and not (needed and enough(needed)):
        count = first_true(len(rest), lambda count: enough(needed + rest[:count]))  # noqa: B023 (called at once)
        needed.append(rest[count - 1])
        rest = rest[: count - 1]
    return needed[::-1]


def first_true(most: int, holds: Callable[[int], bool]) -> int:
    """A count at which `holds` turns true, given that it is false at 0 and true at `most`."""
    low, high = 0, most
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
