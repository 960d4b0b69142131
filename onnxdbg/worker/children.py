"""Makes what a converter starts, such as its compiler, end with the worker, however that ends."""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
import sys

_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE = 0x2000
_held: list[subprocess.Popen[bytes]] = []


def end_with_this_process() -> None:
    """For a worker only, which has a process group of its own."""
    if sys.platform == "win32":
        _join_a_job()
        return
    # The pipe closes even if this process is killed. The shell then ends the whole group, itself included.
    with contextlib.suppress(OSError):
        guard = subprocess.Popen(["/bin/sh", "-c", "read line; kill -s KILL 0"], stdin=subprocess.PIPE)
        assert guard.stdin
        os.register_at_fork(after_in_child=guard.stdin.close)
        _held.append(guard)


def _join_a_job() -> None:
    """Windows ends every process of such a job once its one handle, which is ours, is closed."""
    kernel = ctypes.WinDLL("kernel32")  # type: ignore[attr-defined]
    kernel.CreateJobObjectW.restype = ctypes.c_void_p
    job, this_process = ctypes.c_void_p(kernel.CreateJobObjectW(None, None)), ctypes.c_void_p(-1)
    limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, as 64-bit Windows has it
    limits[4] = _KILL_ON_JOB_CLOSE
    if kernel.SetInformationJobObject(job, _EXTENDED_LIMIT_INFORMATION, limits, ctypes.sizeof(limits)):
        kernel.AssignProcessToJobObject(job, this_process)
