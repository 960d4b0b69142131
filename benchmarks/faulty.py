"""Faulty models: the whole search, and the time until the first finding is on screen.

python -m benchmarks.faulty [MODEL:TARGET ...] [--models FOLDER]
`--models` holds what the export scripts wrote, and detector.onnx with detector.npz. It needs a POSIX terminal.
"""

import argparse
import contextlib
import os
import pty
import subprocess
import tempfile
import termios
import time
from collections.abc import Iterator
from pathlib import Path

from jupyter_client.manager import run_kernel

from benchmarks import models
from benchmarks.measure import ROOT, python
from benchmarks.searches import diff_command, search

RUNS = ["detector:tvm", "piper:tvm", "kokoro:tvm", "distilgpt2:tvm", "t5:tvm", "smollm2:qnn"]
TVM_ALONE = """
import sys; sys.modules["torch"] = None
import numpy, onnx
from tvm.relax.frontend.onnx import from_onnx
from_onnx(onnx.load(sys.argv[1]), shape_dict={k: list(v.shape) for k, v in numpy.load(sys.argv[2]).items()})
"""


def first_in_terminal(command: list[str]) -> float:
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    began, shown = time.perf_counter(), b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=ROOT) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # the search has ended
            while b"onnxdbg: found" not in shown:
                shown += os.read(ours, 4096)
        seconds = time.perf_counter() - began
        process.terminate()
    os.close(ours)
    return seconds


def first_in_notebook(model: Path, inputs: Path) -> float:
    with run_kernel(cwd=ROOT) as kernel:
        began = time.perf_counter()
        kernel.execute(f"import onnxdbg; onnxdbg.diff({str(model)!r}, {str(inputs)!r}, 'tvm')")
        while "✕" not in str(kernel.get_iopub_msg(timeout=600)["content"].get("data")):
            pass
        return time.perf_counter() - began


def figures(run: str, folder: Path, scratch: Path) -> Iterator[str]:
    name, target = run.split(":")
    model, feeds = models.by_name(name, folder.resolve())
    command, inputs = diff_command(model, feeds, scratch, "--target", target), scratch / "in.npz"
    yield f"{run}: {search(command)}"
    if target == "tvm":
        began = time.perf_counter()
        if subprocess.run(
            python("-c", TVM_ALONE, model, inputs), capture_output=True, check=False
        ).returncode:
            yield f"  TVM alone fails in {time.perf_counter() - began:.1f} s"
            yield f"  The first finding shows after {first_in_terminal(command):.1f} s in a terminal"
            yield f"  It shows after {first_in_notebook(model, inputs):.1f} s in a notebook"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="MODEL:TARGET", default=RUNS)
    parser.add_argument("--models", type=Path, default=Path("models"), metavar="FOLDER")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for run in options.runs:
            for line in figures(run, options.models, Path(scratch)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
