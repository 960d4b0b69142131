"""What a gate made of a report or a sweep, as an exit status, as text and as JUnit XML for a CI service."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from onnxdbg.base.phrases import printable
from onnxdbg.base.status import Status
from onnxdbg.base.writing import JUNIT, PathLike, writing, written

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


def write_junit(decision: Decision, path: PathLike, reads: Iterable[PathLike] = ()) -> Path:
    """It has a failure exactly when the gate fails. What was accepted is skipped."""
    root = Element("testsuites", {"name": "onnxdbg", **_counts(decision.checks)})
    del root.attrib["skipped"]  # the schema has it only on a testsuite
    for name in dict.fromkeys(check.suite for check in decision.checks):
        checks = [check for check in decision.checks if check.suite == name]
        suite = SubElement(root, "testsuite", {"name": printable(name), **_counts(checks)})
        for check in checks:
            case = SubElement(
                suite, "testcase", classname=printable(f"{name}.{check.group}"), name=printable(check.name)
            )
            # XML cannot hold control characters, not even escaped.
            lines = [printable(line) for line in check.message.split("\n")]
            if check.fails:
                SubElement(case, "failure", type=check.result, message=lines[0]).text = "\n".join(lines)
            elif check.result != "match":
                SubElement(case, "skipped", message=f"{check.result.capitalize()}: {lines[0]}")
        SubElement(suite, "system-out").text = str(decision)
    indent(root)
    with writing(path, JUNIT, reads) as file:
        size = file.write(tostring(root, "utf-8", xml_declaration=True) + b"\n")
    return written(path, "the JUnit file", "names, errors and messages, and no tensor.", size)


def _counts(checks: Sequence[Check]) -> dict[str, str]:
    skipped = sum(check.result in ("accepted", "skipped") for check in checks)
    failures = sum(check.fails for check in checks)
    return {"tests": str(len(checks)), "failures": str(failures), "errors": "0", "skipped": str(skipped)}
