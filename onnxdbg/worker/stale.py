"""Tells whether the code that a warm worker has loaded is still what a new worker would load."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import sys
import time
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path


class LoadedCode:
    """The modules and shared libraries of this process, and the folders in which modules are looked for."""

    def __init__(self) -> None:
        self._started = time.time()
        self._own_path = list(sys.path)
        self._path: list[str] | None = None  # the last runner's, with its working folder at the end
        self._files: dict[str, tuple[int, ...] | None] = {}

    def take_stock(self) -> None:
        """Remember each file that is new. One that is already gone was a converter's temporary file."""
        for file in {*_module_files(), *_libraries()} - self._files.keys():
            if identity := _identity(file):
                self._files[file] = None if self._is_recent(file) else identity

    def switch_to(self, path: list[str], cwd: str) -> bool:
        """Look for modules in `path` first. False if something that is loaded would now be other code."""
        before, self._path = self._path, [*dict.fromkeys([*path, *self._own_path]), cwd]
        importlib.invalidate_caches()
        if before is not None and (self._has_changed() or _resolves_otherwise(before, self._path)):
            return False
        # What a converter added as it was imported stays, since it is not imported again.
        sys.path[:] = dict.fromkeys(
            [*self._path[:-1], *(each for each in sys.path if each not in (before or ()))]
        )
        return True

    def _has_changed(self) -> bool:
        changed = {
            file for file, identity in self._files.items() if not identity or identity != _identity(file)
        }
        for file, bytecode in _module_files().items():
            if file in changed and bytecode:
                # Python trusts its bytecode after an edit of equal length within the same second.
                with contextlib.suppress(OSError):
                    Path(bytecode).unlink()
        return bool(changed)

    def _is_recent(self, file: str) -> bool:
        """Then it may have been written after it was loaded. A copy can keep an old mtime, but not an old ctime."""
        status = Path(file).stat()
        return self._started < max(status.st_mtime, status.st_ctime) <= time.time()


def _identity(file: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(file)  # noqa: PTH116 (thousands of calls)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _resolves_otherwise(before: list[str], now: list[str]) -> bool:
    def home(name: str, path: list[str]) -> str | None:
        return next((folder for folder in path if PathFinder.find_spec(name, [folder])), None)

    names = [
        name for name in list(sys.modules) if name.isidentifier() and name not in ("__main__", "onnxdbg")
    ]
    return before != now and any(home(name, before) != home(name, now) for name in names)


def _module_files() -> dict[str, str | None]:
    """Each module's file, and that of its bytecode."""
    files = {}
    for module in list(sys.modules.values()):
        with contextlib.suppress(TypeError, KeyError):
            files[os.fspath(vars(module)["__file__"])] = vars(module).get("__cached__")
    return files


def _libraries() -> Iterator[str]:
    if sys.platform == "darwin":
        system = ctypes.CDLL(None)
        name_of = system["_dyld_get_image_name"]
        name_of.restype = ctypes.c_char_p
        yield from (os.fsdecode(name_of(at) or b"") for at in range(system["_dyld_image_count"]()))
    # Windows lets nobody write to a library that is loaded.
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            fields = os.fsdecode(line).split(maxsplit=5)
            if len(fields) == 6 and "x" in fields[1]:
                yield fields[5].removesuffix(" (deleted)")
