"""Running a written script, so that its bug report says only what was seen."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from onnxdbg.worker.environments import variables_for

START_SECONDS = 120  # for importing the converter, which the script's own time limit leaves out


@dataclass(frozen=True)
class Trial:
    status: int | None  # None if the script did not start or did not end
    printed: str = ""  # without the converter's chatter

    @property
    def kinds(self) -> list[str]:
        return re.findall(r"^FAULT \((\w+)\)", self.printed, re.MULTILINE)


def try_script(python: str, script: Path, timeout: float) -> Trial:
    # A file and not a pipe, which a converter's stray child could hold open.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                [python, str(script)],
                cwd=script.parent,
                env=variables_for(python),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                start_new_session=sys.platform != "win32",
            )
        except OSError:
            return Trial(None)
        try:
            status = process.wait(min(timeout, 1e6) + START_SECONDS)
        except subprocess.TimeoutExpired:
            return Trial(None)
        finally:
            _end(process)
        output.seek(0)
        text = output.read().decode("utf-8", "replace").replace("\r\n", "\n")
    ours = re.search(r"^(Output ['\"]|FAULT \(|NOT RUN:|OK:).*", text, re.MULTILINE | re.DOTALL)
    return Trial(status, ours[0].strip() if ours else "")


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()
    if sys.platform != "win32":  # a compiler that hangs outlives the script that gave up on it
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
