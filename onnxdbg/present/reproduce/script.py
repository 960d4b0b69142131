"""reproduce.py: made from the template beside this file, then run, so that the bug report says only what was seen."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import onnx
import psutil

from onnxdbg.base.records import Case
from onnxdbg.measure.distance import HALF_MAX, SMALLEST_MASK, mask_threshold, saturation_limit
from onnxdbg.measure.precision import is_float
from onnxdbg.present.reproduce.folder import DataSet
from onnxdbg.worker.environments import variables_for

LONGEST_WAIT_SECONDS = 1e6
NO_MASKS = (-math.inf, math.inf)
_FUTURE = re.compile(r"^from __future__ import .*\n", re.MULTILINE)
_STACK_START = (
    r"(?:Traceback \(most recent call last\)|Fatal Python error|Windows fatal exception|Timeout \()"
)
START_SECONDS = 120  # for importing the converter, which the script's own time limit leaves out


def script(case: Case, data: DataSet, title: str) -> str:
    arrays = [array for value in (*data.inputs.values(), *data.outputs.values()) for array in _arrays(value)]
    narrow = {
        onnx.helper.np_dtype_to_tensor_dtype(a.dtype): a.dtype.name for a in arrays if a.dtype.isbuiltin == 2
    }
    expected = [array for value in data.outputs.values() for array in _arrays(value)]
    needs = {
        "floats": any(is_float(array.dtype.name) for array in expected),
        "exact": not all(is_float(array.dtype.name) for array in expected),
        "containers": bool(data.containers),
        "masks": case.limit.masks and any(_mask_bounds(a) != NO_MASKS for a in expected),
        "narrow": bool(narrow),
        "strings": any(array.dtype == object for array in arrays),
        "complex": any(array.dtype.kind == "c" for array in arrays),
    }
    template = (files(__package__) / "script.py.in").read_text(encoding="utf-8")
    future = "".join(_FUTURE.findall(case.code))
    return Template(_select(template, needs)).substitute(
        title=re.sub(r"[^A-Za-z0-9 .,:()+_-]", "?", title),
        future=f"\n{future}" if future else "",
        releases=ascii(", ".join(f"{name} {version}" for name, version in case.versions.items())),
        code=_FUTURE.sub("", case.code).strip(),
        model="converted.onnx" if case.converted else "model.onnx",
        inputs=len(data.inputs),
        outputs=len(data.outputs),
        l2=_literal(case.limit.l2),
        peak=_literal(case.limit.peak),
        timeout=_literal(min(case.timeout, LONGEST_WAIT_SECONDS)),
        containers=data.containers,
        narrow=narrow,
        masks=_literal([_mask_bounds(value) for value in data.outputs.values()]),
        mask_parameter=", masks" if needs["masks"] else "",
        mask_table=", MASKS" if needs["masks"] else "",
        smallest_mask=SMALLEST_MASK,
        half_max=HALF_MAX,
    )


def _select(template: str, needs: Mapping[str, bool]) -> str:
    """Resolve the lines `#if NEED`, `#else` and `#end`."""
    kept, open_blocks = [], []
    for line in template.splitlines():
        if line.startswith("#if "):
            open_blocks.append(needs[line.removeprefix("#if ")])
        elif line == "#else":
            open_blocks[-1] = not open_blocks[-1]
        elif line == "#end":
            open_blocks.pop()
        elif all(open_blocks):
            kept.append(f"{line}\n")
    return "".join(kept)


def _arrays(value: Any) -> list[np.ndarray]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _mask_bounds(value: Any) -> Any:
    """Where the inspectors draw the line between mask values and ordinary ones, if `value` has any."""
    if isinstance(value, list):
        return [_mask_bounds(item) for item in value]
    if value is not None and value.dtype.kind == "c":
        value = np.stack([value.real, value.imag])
    if value is None or "float" not in value.dtype.name or value.dtype.itemsize == 1:
        return NO_MASKS
    with np.errstate(all="ignore"):
        threshold, limit = mask_threshold(value.ravel()), saturation_limit(value.dtype)
        extreme = np.abs(value.astype(np.float64)) >= limit
    return (threshold, limit) if threshold > -math.inf or extreme.any() else NO_MASKS


def _literal(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_literal, value))}]"
    return repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'


@dataclass(frozen=True)
class Trial:
    status: int | None  # None if the script did not start or did not end
    printed: str = ""  # without the converter's chatter
    traceback: str = ""  # of an exception, a crash or a hang

    @property
    def lacks(self) -> str:
        """What the script says that it needs in order to run, if anything."""
        return self.printed.partition("\n")[0] if self.printed.startswith("NOT RUN:") else ""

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
    stack = re.search(rf"^{_STACK_START}.*?(?=^FAULT \(|^Extension modules:)", text, re.MULTILINE | re.DOTALL)
    return Trial(status, ours[0].strip() if ours else "", stack[0].strip() if stack else "")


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
