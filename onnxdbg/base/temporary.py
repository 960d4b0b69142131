"""Temporary files and folders, which go however their process ends.

SIGHUP and SIGTERM end a process without its `finally` blocks, so a handler removes them first. It is set only
where the program has none of its own, and only while there is something to remove. For the endings that cannot be
caught, such as SIGKILL or a closed console on Windows, each name tells its process, and a later one clears up.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import platform
import re
import shutil
import signal
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnxdbg.base.interrupts import ENDINGS, handlers_of

NAME = re.compile(r"\.?onnxdbg-(?P<machine>[0-9a-f]{8})-(?P<pid>\d{1,10})-[0-9a-f]{8}(?P<partial>\.part)?")
PARTIAL_SECONDS = 24 * 3600  # no write takes so long

_paths: set[Path] = set()


def unique_name() -> str:
    return f"onnxdbg-{_machine()}-{os.getpid()}-{os.urandom(4).hex()}"


def register(path: Path) -> None:
    """Have the path removed if a signal ends the process. Call it before the path is made."""
    _paths.add(path)
    _swap_handlers(signal.SIG_DFL, _end)


def remove(path: Path) -> None:
    if path in _paths:  # a forked child leaves its parent's files alone
        _delete(path)
        _paths.discard(path)
    if not _paths:
        _swap_handlers(_end, signal.SIG_DFL)


@contextlib.contextmanager
def partial_path(folder: Path) -> Iterator[Path]:
    """A hidden name in a user's folder, for work that is then renamed. What is left under it is removed."""
    path = folder.absolute() / f".{unique_name()}.part"
    try:
        register(path)
        yield path
    finally:
        remove(path)


def remove_abandoned(folder: Path) -> None:
    """Remove what processes that were killed have left in the folder."""
    import psutil

    with contextlib.suppress(OSError):
        for path in list(folder.glob("*onnxdbg-*")):
            if name := NAME.fullmatch(path.name):
                is_dead = name["machine"] == _machine() and not psutil.pid_exists(int(name["pid"]))
                if is_dead or (name["partial"] and time.time() - path.stat().st_mtime > PARTIAL_SECONDS):
                    _delete(path)


def _machine() -> str:
    """Equal for processes that can see each other. Containers may share a folder and a host name, and cannot."""
    namespace = Path("/proc/self/ns/pid")
    identity = ascii((platform.node(), namespace.exists() and namespace.stat().st_ino))
    return f"{zlib.crc32(identity.encode()):08x}"


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
    for _ in range(2):  # a worker may add a file meanwhile
        shutil.rmtree(path, ignore_errors=True)


@atexit.register
def _delete_all() -> None:
    for path in list(_paths):
        _delete(path)


def _swap_handlers(old: Any, new: Any) -> None:
    for number, handler in handlers_of(*ENDINGS).items():
        if handler is old:
            signal.signal(number, new)


def _end(number: int, _: object) -> None:
    if signal.getsignal(number) is not _end:  # the program's own handler has called the one that it replaced
        return
    _delete_all()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process is spared by the default action


def _forget_the_parents_paths() -> None:
    _paths.clear()
    _swap_handlers(_end, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_paths)
