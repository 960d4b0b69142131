"""Wall time and peak memory of a whole process with its children."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
GB = 1e9
RELEASE = "93bef0f"  # the last, which some jobs have as their baseline


@dataclass
class Measured:
    seconds: float
    peak_bytes: int
    output: str


@dataclass
class Row:
    job: str
    figures: str
    goal: str
    met: bool


def python(*arguments: object) -> list[str]:
    return [sys.executable, *map(str, arguments)]


def measure(command: list[str], *, status: int = 0, memory: bool = False, cwd: Path = ROOT) -> Measured:
    """Memory is the sum of resident sets, so pages that processes share count once for each."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        began, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, stdout=output, stderr=errors, cwd=cwd)
        root = psutil.Process(process.pid)
        while memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [root, *root.children(recursive=True)]))
            time.sleep(0.02)
        returncode = process.wait()
        seconds = time.perf_counter() - began
        output.seek(0)
        errors.seek(0)
        text = output.read().decode("utf-8", "replace")
        if returncode != status:
            raise RuntimeError(
                f"{command} exited with {returncode}:\n{text[-2000:]}{errors.read()[-2000:]!r}"
            )
    return Measured(seconds, peak, text)


def median_seconds(command: list[str], runs: int = 3, *, status: int = 0, cwd: Path = ROOT) -> float:
    return statistics.median(measure(command, status=status, cwd=cwd).seconds for _ in range(runs))
