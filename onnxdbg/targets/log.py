"""Reads what a converter prints, since several give the reason for a failure only there."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def captured_log() -> Iterator[list[str]]:
    """Afterwards the list holds one text: all that was printed, by compiled code too."""
    log: list[str] = []
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    with tempfile.TemporaryFile() as file:
        for stream in saved:
            os.dup2(file.fileno(), stream)
        try:
            yield log
        finally:
            for stream, copy in saved.items():
                os.dup2(copy, stream)
                os.close(copy)
            file.seek(0)
            log.append(file.read().decode("utf-8", "replace").replace("\0", ""))  # UTF-16 on Windows


@contextlib.contextmanager
def quoting_the_log(pattern: str) -> Iterator[None]:
    """Add to an exception's message what the group of `pattern` finds in the lines that were printed."""
    log: list[str] = []
    try:
        with captured_log() as log:
            yield
    except Exception as error:
        lines = dict.fromkeys(
            " ".join(line.split()) for line in re.findall(pattern, "".join(log), re.MULTILINE)
        )
        if any(lines) and not isinstance(error, (ImportError, OSError, MemoryError)):
            raise RuntimeError(f"{str(error).strip()}: {'; '.join(filter(None, lines))}") from error
        raise
    finally:
        sys.stderr.write("".join(log))
