"""A progress line for terminals and notebooks, which appears only once the work turns out to be long."""

from __future__ import annotations

import sys
import threading
import time
import warnings
from typing import Any

QUIET_SECONDS = 1.5
REFRESH_SECONDS = 0.3


class Progress:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._began = time.monotonic()
        self._due = self._began + QUIET_SECONDS
        self._thread = threading.current_thread()
        self._bar: Any = None

    def show(self, activity: str, conversions: int) -> None:
        now = time.monotonic()
        if not self._enabled or now < self._due or threading.current_thread() is not self._thread:
            return
        self._due = now + REFRESH_SECONDS
        if self._bar is None:
            self._bar = open_bar()
        # A search does not know its length, so the bar nears its end without reaching it.
        self._bar.n = conversions / (conversions + 2)
        text = f"{activity!r:.70}".strip("'\"")
        self._bar.set_description_str(
            f"onnxdbg: {text} ({conversions} conversions, {now - self._began:.0f} s)"
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.n = 1  # a notebook keeps an unfinished bar on show
            self._bar.close()


def open_bar() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm

    hidden = "ipykernel" not in sys.modules and not (sys.stderr and sys.stderr.isatty())
    return tqdm(total=1, leave=False, disable=hidden, bar_format="{bar} {desc}", dynamic_ncols=True)
