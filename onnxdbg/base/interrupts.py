"""Ctrl-C, and the signals that end a process: holding them back, or treating them alike."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

ENDINGS = [getattr(signal, name) for name in ("SIGHUP", "SIGTERM") if hasattr(signal, name)]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver an interrupt or an ending only after the block. A second one comes at once, in case the block hangs.

    Put it around a first import of onnx or numpy: their compiled modules cannot be loaded twice, so an
    import that stops half way leaves a notebook's kernel unable to import them at all.
    """
    handlers = {
        n: handler for n, handler in handlers_of(signal.SIGINT, *ENDINGS).items() if callable(handler)
    }
    held = []

    def hold(number: int, _: object) -> None:
        held.append(number)
        signal.signal(number, handlers[number])

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in held:
            signal.raise_signal(number)


@contextlib.contextmanager
def endings_as_interrupts() -> Iterator[None]:
    """A cancelled CI job or a closed terminal then cleans up as Ctrl-C does. What `nohup` ignores stays ignored."""
    numbers = [number for number, handler in handlers_of(*ENDINGS).items() if handler is signal.SIG_DFL]
    seen = []

    def interrupt(number: int, _: object) -> None:
        seen.append(number)
        # A terminal and its shell each send SIGHUP, and the second must not stop the cleaning.
        if number == signal.SIGTERM or len(seen) == 1:
            raise KeyboardInterrupt

    try:
        for number in numbers:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in () if seen else numbers:
            signal.signal(number, signal.SIG_DFL)


def handlers_of(*numbers: int) -> dict[int, Any]:
    """Those that this thread may change: none, unless it is the main one."""
    is_main = threading.current_thread() is threading.main_thread()
    return {number: signal.getsignal(number) for number in numbers if is_main}
