"""What a sweep found, as plain data that can cross between machines."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxdbg.api.report import Report, load
from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import Finding, saved_as
from onnxdbg.present.table import LabelledTarget, outcome_of, worst_outcome

_CHANGES = {
    ("diverged", "match"): "fixed",
    ("match", "diverged"): "broken",
    ("diverged", "diverged"): "changed",
}
# Dtypes, shapes, numbers and quoted names differ between the repeats of one refusal.
_PARTICULARS = re.compile(r"""\[[^\]]*\]|\([^)]*\)|\{[^}]*\}|"[^"]*"|'[^']*'|\S*\d\S*|\bbool\b""")


@dataclass(eq=False)
class SweepCase:
    """One model on one target."""

    name: str
    op_type: str
    target: LabelledTarget
    status: str  # its report's, or "skipped"
    findings: list[Finding] = field(default_factory=list, repr=False)
    reason: str = field(default="", repr=False)  # why it is skipped or inconclusive
    description: str = field(default="", repr=False)  # the node and its operands, for a variation
    summary: str = field(default="", repr=False, metadata=saved_as(None))
    saved: bytes | None = field(default=None, repr=False, metadata=saved_as(None))
    # One for each finding.
    symptoms: list[str] = field(default_factory=list, repr=False, metadata=saved_as(None))

    @property
    def outcome(self) -> str:
        return worst_outcome(self.status, self.findings)

    @property
    def report(self) -> Report:
        """The whole report, unpacked anew each time so that a sweep holds no files."""
        if self.saved is None:
            raise OnnxdbgError(f"{self.name} has no report on {self.target.label}: {self.reason}")
        with tempfile.TemporaryDirectory(prefix="onnxdbg-") as folder:
            path = Path(folder, "case.onnxdbg")
            path.write_bytes(self.saved)
            return load(path)


@dataclass(eq=False)
class DistinctFault:
    """One distinct fault that `probe` found on one target."""

    example: SweepCase  # the smallest case that shows it
    finding: Finding
    trigger: list[str]  # what the example still has that a plain node has not
    cases: list[str]  # the names of the variations that showed it
    minimal: bool  # False if the budget ended before the example was fully reduced

    @property
    def outcome(self) -> str:
        return outcome_of(self.finding)


@dataclass(eq=False, repr=False)
class SweepRecord:
    """All that the views and the gate read of a `Sweep`."""

    targets: list[LabelledTarget]
    cases: list[SweepCase]
    faults: list[DistinctFault] | None  # None for `conformance`, which reduces nothing
    notes: list[str]
    unprobed: list[str] = field(default_factory=list)  # operators that were asked for and have no case

    def cases_on(self, target: LabelledTarget) -> list[SweepCase]:
        return [case for case in self.cases if case.target == target]


def changes_between(before: Iterable[SweepCase], after: Iterable[SweepCase]) -> dict[str, list[str]]:
    """Names of the cases that `after` has "fixed" or "broken", or fails in another way ("changed")."""
    later = {case.name: case for case in after}
    found: dict[str, list[str]] = {change: [] for change in _CHANGES.values()}
    for old in before:
        new = later.get(old.name, old)
        if old.outcome != new.outcome and (change := _CHANGES.get((old.status, new.status))):
            found[change].append(old.name)
    return found


def refusal_words(message: str) -> str:
    """Equal for the messages of one refusal."""
    words = re.findall(r"[A-Za-z_]+", _PARTICULARS.sub(" ", message.partition("\n")[0]))
    return " ".join(dict.fromkeys(words))


@dataclass(frozen=True, eq=False)
class CaseRequest:
    """A model to be compared."""

    name: str
    op_type: str
    model: bytes
    inputs: dict[str, Any]
    description: str = ""
    outputs: list[Any] | None = None  # what the reference must give, where that is known
