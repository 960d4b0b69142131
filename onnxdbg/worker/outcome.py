"""What came of one run on a target."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxdbg.base.store import Stored

MOST_MESSAGE_CHARACTERS = 700
_UNSUPPORTED = re.compile(
    r"NotImplemented|Unimplemented|NOT_IMPLEMENTED|not (?:\w+ )?(?:support|implemented)|unsupported"
    r"|(?:does not|doesn't) support|only supports?|no conversion rule|not find an implementation"
    r"|is not a registered function",
    re.IGNORECASE,
)
SHARED_WORDS = 0.8
WORD = re.compile(r"[A-Za-z]{3,}")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Failure:
    kind: str  # "unsupported", "error", "crash" or "timeout"
    cause: str  # the exception's type, or the signal
    message: str
    stage: str | None = None
    node: str | None = None  # what the converter was importing, which may be a victim

    @classmethod
    def from_exception(cls, name: str, message: str, stage: str | None, node: str | None) -> Failure:
        text = " ".join(_COLOURS.sub("", message).split())
        kind = "unsupported" if _UNSUPPORTED.search(f"{name} {text}") else "error"
        if name == "ChildProcessError":  # how a target says that a program of its own crashed
            kind = "crash"
        if len(text) > MOST_MESSAGE_CHARACTERS:
            half = MOST_MESSAGE_CHARACTERS // 2
            text = f"{text[:half]} ... {text[-half:]}"
        return cls(kind, name, f"{name}: {text}" if text else name, stage, node)

    @classmethod
    def from_exit(cls, returncode: int, stage: str | None, node: str | None) -> Failure:
        try:
            cause = signal.Signals(-returncode).name
        except ValueError:
            cause = f"exit status {returncode:#x}" if returncode > 255 else f"exit status {returncode}"
        return cls("crash", cause, f"the process died with {cause}", stage, node)


def same_fault(first: Failure, second: Failure | None) -> bool:
    """Loosely: messages name tensors, shapes and lists of operators, all of which change as a graph shrinks."""
    if second is None or first.kind != second.kind:
        return False
    if first.kind in ("crash", "timeout"):
        return True
    ours, theirs = set(WORD.findall(first.message)), set(WORD.findall(second.message))
    return first.cause == second.cause and len(ours & theirs) >= SHARED_WORDS * min(len(ours), len(theirs))


@dataclass
class Outcome:
    values: dict[str, Stored] = field(default_factory=dict)
    failure: Failure | None = None
    precision: str | None = None
    placement: dict[str, str] = field(default_factory=dict)
    fallback: set[str] = field(default_factory=set)
    lowered: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    observed: dict[str, Any] = field(default_factory=dict)
    file: Path | None = None

    def discard(self) -> None:
        """Free the disk; the values can no longer be read."""
        if self.file:
            self.file.unlink(missing_ok=True)
