"""Takes out of a report's texts the constants that the offline page promises not to hold."""

from __future__ import annotations

import re
from dataclasses import fields, replace
from math import prod

from onnxdbg.base.records import Result
from onnxdbg.present.ui.netron_files import LARGEST_CONSTANT, LONGEST_TEXT

LEFT_OUT = "(values left out)"
_TENSOR = re.compile(r"\w+\[([\d,]*)\](?= \[)")
_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|inf|nan)"
_MANY_NUMBERS = re.compile(rf"(?<![\w.]){_NUMBER}(?:[\s,\[\]{{}}]+{_NUMBER}){{{LARGEST_CONSTANT},}}", re.I)


def without_constants(result: Result) -> Result:
    """A copy that shares the tensors. A converter prints constants in its code and in its errors too."""
    steps = [
        replace(
            step,
            attributes={name: _attribute(text) for name, text in step.attributes.items()},
            reason=_prose(step.reason),
            lowered=step.lowered and _prose(step.lowered),
        )
        for step in result.steps
    ]
    findings = [replace(finding, message=_prose(finding.message)) for finding in result.findings]
    data = Result(**{field.name: getattr(result, field.name) for field in fields(Result)})
    return replace(data, steps=steps, findings=findings, notes=list(map(_prose, result.notes)))


def _attribute(text: str) -> str:
    if tensor := _TENSOR.match(text):
        small = prod(map(int, filter(None, tensor[1].split(",")))) <= LARGEST_CONSTANT
        return text if small else f"{tensor[0]} {LEFT_OUT}"
    # A text that was cut short no longer tells how much it had.
    large = len(text) >= LONGEST_TEXT or (text.startswith("[") and text.count(",") >= LARGEST_CONSTANT)
    return LEFT_OUT if large else text


def _prose(text: str) -> str:
    return _MANY_NUMBERS.sub(LEFT_OUT, text)
