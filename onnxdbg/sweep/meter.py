"""The progress line of a sweep, which unlike a search knows how far it has come."""

from __future__ import annotations

import time

from onnxdbg.render.progress import REFRESH_SECONDS, Progress, open_bar


class Meter(Progress):
    def advance(self, share: float, text: str) -> None:
        if self._enabled and time.monotonic() >= self._due:
            self._due = time.monotonic() + REFRESH_SECONDS
            if self._bar is None:
                self._bar = open_bar()
            self._bar.n = min(share, 1)
            self._bar.set_description_str(f"onnxdbg: {text}")
