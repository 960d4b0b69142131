"""200 diffs in one process, some crashing and some interrupted: nothing may pile up."""

import _thread
import contextlib
import gc
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import psutil

import onnxdbg
from benchmarks.measure import Row

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from planting import Planted, X, chain

DIFFS, CYCLE = 200, 20
FAULTS = {3: "crash", 7: "values", 9: "timeout", 13: "error", 15: "dtype"}


def soak(folder: Path) -> Iterator[Row]:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    readings = []
    with mock.patch.object(tempfile, "tempdir", str(folder)):
        for number in range(DIFFS):
            _one_diff(FAULTS.get(number % CYCLE))
            if number % CYCLE == CYCLE - 1:
                readings.append(_usage(folder))
    early, late = readings[1], readings[-1]
    figures = "; ".join(f"{name} {early[name]} to {late[name]}" for name in early)
    flat = all(late[name] <= early[name] * (1.1 if name == "MB" else 1) for name in early)
    yield Row(f"Soak, from diff {2 * CYCLE} to {DIFFS}", figures, "flat", flat)


def _one_diff(fault: str | None) -> None:
    target = Planted({"n5": fault} if fault else {})
    if fault == "timeout":
        threading.Timer(1.5, _thread.interrupt_main).start()
        with contextlib.suppress(KeyboardInterrupt):
            onnxdbg.diff(chain(10), X, target, progress=False)
            raise AssertionError("the diff was not interrupted")
    else:
        report = onnxdbg.diff(chain(10), X, target, progress=False)
        assert [finding.kind for finding in report.findings] == ([fault] if fault else [])


def _usage(folder: Path) -> dict[str, int]:
    gc.collect()
    own = psutil.Process()
    everyone = [own, *own.children(recursive=True)]
    return {
        "MB": round(sum(process.memory_info().rss for process in everyone) / 1e6),
        "handles": own.num_handles() if sys.platform == "win32" else own.num_fds(),
        "threads": threading.active_count(),
        "processes": len(everyone),
        "files": len(list(folder.rglob("*"))),
    }
