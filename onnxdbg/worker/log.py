"""What a worker prints. Only the end is kept, and in memory, so that a chatty converter cannot fill a disk."""

from __future__ import annotations

import threading
from typing import IO

MOST_BYTES = 20_000
CHUNK_BYTES = 1 << 16
PATIENCE_SECONDS = 2  # for the last words of a worker, whose pipe a stray child may hold open
# A worker prints this before each reply. Replies come through another pipe, and could overtake the log.
MARK = b"\0onnxdbg-replied\0"


class Log:
    """Drains a pipe in a thread of its own, until every writer has closed it."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._tail = b""
        self._marks = 0
        self._ended = False
        self._changed = threading.Condition()
        threading.Thread(target=self._drain, args=(pipe,), daemon=True).start()

    def take(self, replies: int | None) -> str:
        """What came since the last call, once all before that many replies is in, or with None all there is."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._ended or (replies is not None and self._marks >= replies), PATIENCE_SECONDS
            )
            tail, self._tail = self._tail, b""
        return tail.decode("utf-8", "replace")

    def _drain(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := pipe.read1(CHUNK_BYTES):  # type: ignore[attr-defined]
                with self._changed:
                    parts = (self._tail + chunk).split(MARK)
                    self._tail = b"".join(parts)[-MOST_BYTES:]
                    self._marks += len(parts) - 1
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()
