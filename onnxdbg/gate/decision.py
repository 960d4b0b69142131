"""What a gate made of a report or a sweep, in a form that the exit status, the text and JUnit all follow from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from onnxdbg.base.status import Status
from onnxdbg.present.text import printable

Result = Literal["match", "accepted", "skipped", "diverged", "inconclusive"]


@dataclass(frozen=True)
class Check:
    """One thing that can fail a build: a finding, the coverage, or a case of a sweep."""

    suite: str  # the target
    group: str
    name: str
    result: Result
    message: str = ""  # a first line that stands alone, then details

    @property
    def fails(self) -> bool:
        return self.result in ("diverged", "inconclusive")


@dataclass
class Decision:
    """The checks, and what there is to say about them beside the report."""

    checks: list[Check] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)  # what was accepted and no longer shows

    @property
    def status(self) -> Status:
        results = {check.result for check in self.checks}
        return (
            "diverged" if "diverged" in results else "inconclusive" if "inconclusive" in results else "match"
        )

    def __str__(self) -> str:
        headline = "The gate passes." if self.status == "match" else "The gate fails."
        return "\n".join([headline, *(f"  {printable(line)}" for line in (*self.remarks, *self.gone))])
