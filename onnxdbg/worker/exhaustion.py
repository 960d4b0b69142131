"""Telling a machine that ran out of memory or disk from a converter's fault. The worker imports this too."""

from __future__ import annotations

import errno
import re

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
