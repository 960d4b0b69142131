"""Reads back what a converter printed, since several give the reason for a failure only there."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterator

_STDERR = 2  # in a worker, a file that takes standard output too
MOST_BYTES = 20_000


@contextlib.contextmanager
def quoting_the_log(pattern: str) -> Iterator[None]:
    """Add to an exception's message each printed line that `pattern` finds, as far as its group holds it."""
    start = _size()
    try:
        yield
    except Exception as error:
        lines = dict.fromkeys(
            " ".join(line.split()) for line in re.findall(pattern, _since(start), re.MULTILINE)
        )
        if any(lines) and not isinstance(error, (ImportError, OSError, MemoryError)):
            raise RuntimeError(f"{str(error).strip()}: {'; '.join(filter(None, lines))}") from error
        raise


def _size() -> int:
    status = os.fstat(_STDERR)
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


def _since(start: int) -> str:
    count = min(_size() - start, MOST_BYTES)
    if count <= 0:
        return ""
    try:
        os.lseek(_STDERR, start, os.SEEK_SET)
        return os.read(_STDERR, count).decode("utf-8", "replace")
    except OSError:  # outside a worker, it may be open for writing only
        return ""
    finally:
        os.lseek(_STDERR, 0, os.SEEK_END)
