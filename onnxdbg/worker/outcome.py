"""What came of one run on a target, and how a machine that ran out of memory or disk is told from a fault."""

from __future__ import annotations

import errno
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

    @property
    def is_before_running(self) -> bool:
        return self.stage in ("import", "compile", "codegen")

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


def with_reasons(message: str, pattern: str, printed: str) -> str:
    """An exception's message, and what the group of `pattern` finds in the lines printed before its traceback."""
    before = printed.replace("\0", "").partition("Traceback (most recent call last)")[0]  # UTF-16 on Windows
    lines = dict.fromkeys(" ".join(line.split()) for line in re.findall(pattern, before, re.MULTILINE))
    return ": ".join(filter(None, [message.strip(), "; ".join(filter(None, lines))]))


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
    help: list[str] = field(default_factory=list)  # short phrases, such as "opset raised from 11 to 17"
    fixed_shapes: dict[str, list[int]] = field(default_factory=dict)  # of inputs that the model leaves open
    observed: dict[str, Any] = field(default_factory=dict)
    convert_seconds: float | None = None  # 0 if an earlier conversion was run again; None without values
    run_seconds: float | None = None  # with the conversion, for a target that does not enter the stage "run"
    file: Path | None = None

    def discard(self) -> None:
        """Free the disk; the values can no longer be read."""
        if self.file:
            self.file.unlink(missing_ok=True)


# How native libraries word a failed allocation, which reaches Python as a RuntimeError or worse.
_NO_MEMORY = re.compile(
    r"bad[_ ]alloc|(?:failed to|can'?t|cannot|could not|couldn't|unable to) allocate|out of (?:\w+ )?memory"
    r"|not enough memory|memory allocation (?:of \d+ bytes )?failed|ALLOC_FAILED|OutOfMemory",
    re.IGNORECASE,
)
# No machine has a terabyte or more, so a wrong shape asked for it, and that is the converter's fault.
_ABSURD_SIZE = re.compile(r"\b[TPE]i?B\b|\b\d{13,}\b|\b\d{4,}(?:\.\d+)? Gi?B\b|-\d+ bytes")


def exhausted_resource(error: BaseException) -> str | None:
    """Which one Python says has run out, "memory" or "disk", also behind an exception raised from that one."""
    for link in _causes(error):
        code = link.errno if isinstance(link, OSError) else None
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return "disk"
        if (isinstance(link, MemoryError) or code == errno.ENOMEM) and not _ABSURD_SIZE.search(str(link)):
            return "memory"
    return None


def is_failed_allocation(message: str) -> bool:
    return bool(_NO_MEMORY.search(message)) and not _ABSURD_SIZE.search(message)


def last_words(printed: str) -> str:
    """What a process said before it aborted, which is where C++ and Rust tell of a failed allocation."""
    return " ".join(printed.partition("Fatal Python error")[0].strip().splitlines()[-2:])


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while chain[-1].__cause__ is not None and chain[-1].__cause__ not in chain:
        chain.append(chain[-1].__cause__)
    return chain
