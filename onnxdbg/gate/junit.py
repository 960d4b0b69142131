"""A gate's decision as JUnit XML, which CI services show as test results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from onnxdbg.base.writing import JUNIT, PathLike, writing
from onnxdbg.gate.decision import Check, Decision
from onnxdbg.present.text import printable


def write_junit(decision: Decision, path: PathLike, reads: Iterable[PathLike] = ()) -> None:
    """It has a failure exactly when the gate fails. What was accepted is skipped."""
    root = Element("testsuites", {"name": "onnxdbg", **_counts(decision.checks)})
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
        file.write(tostring(root, "utf-8", xml_declaration=True) + b"\n")


def _counts(checks: Sequence[Check]) -> dict[str, str]:
    skipped = sum(check.result in ("accepted", "skipped") for check in checks)
    failures = sum(check.fails for check in checks)
    return {"tests": str(len(checks)), "failures": str(failures), "errors": "0", "skipped": str(skipped)}
