"""The limit on temporary files. It is measured on the disk, so that it counts what workers write too."""

from __future__ import annotations

import contextlib
import gc
import os
import shutil
from pathlib import Path

from onnxdbg.base import temporary
from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.phrases import size_text

MAX_DISK_BYTES = 256 * 2**30
DISK_VARIABLE = "ONNXDBG_MAX_DISK_GB"
DISK_RESERVE_BYTES = 64 * 2**20
NEGLIGIBLE_SHARE = 1e-6  # of the limit: such a write is not worth a look at every file


def check_disk(needed_bytes: int, folder: Path) -> None:
    """Refuse, before writing to a workspace, what would pass the limit or fill the disk."""
    limit = _limit()
    used = used_bytes(folder) if needed_bytes > limit * NEGLIGIBLE_SHARE else 0
    free = shutil.disk_usage(folder).free - DISK_RESERVE_BYTES
    if used and used + needed_bytes > min(limit, used + free) / 2:
        gc.collect()  # a file goes with its last value, which a cycle may still hold
        used, free = used_bytes(folder), shutil.disk_usage(folder).free - DISK_RESERVE_BYTES
    needs = f"This comparison needs {size_text(needed_bytes)} of disk for its tensors"
    if used + needed_bytes > limit:
        beside = f", beside {size_text(used)} that it and the reports still in use have taken" if used else ""
        raise ResourceError(
            f"{needs}{beside}, and the limit is {size_text(limit)}. Use smaller inputs, or raise {DISK_VARIABLE}."
        )
    if needed_bytes > free:
        raise ResourceError(
            f"{needs}, and the disk that holds {folder.parent} has {size_text(max(free, 0))} free to spare. "
            "Free some space, use smaller inputs, or set TMPDIR (TEMP on Windows) to a larger disk."
        )


def used_bytes(workspace: Path) -> int:
    """Of this workspace and all others of the process that made it."""
    if not temporary.NAME.fullmatch(workspace.name):
        return 0
    return sum(map(folder_bytes, workspace.parent.glob(f"{workspace.name.rpartition('-')[0]}-*")))


def folder_bytes(folder: str | Path) -> int:
    total = 0
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # it has just been removed
                is_folder = entry.is_dir(follow_symlinks=False)
                total += folder_bytes(entry.path) if is_folder else entry.stat(follow_symlinks=False).st_size
    return total


def _limit() -> float:
    setting = os.environ.get(DISK_VARIABLE)
    with contextlib.suppress(ValueError):
        if (limit := float(setting) * 2**30 if setting else MAX_DISK_BYTES) >= 0:
            return limit
    raise OnnxdbgError(f"{DISK_VARIABLE} must be a number of gigabytes, not {setting!r}.")
