"""Faulty models, beside an earlier release: the whole search, and the time until the first finding is on screen.

python -m benchmarks.faulty [MODEL:TARGET ...] [--models FOLDER] [--release COMMIT]
`--models` holds what the export scripts wrote, and detector.onnx with detector.npz. It needs a POSIX terminal.
"""

import argparse
import contextlib
import json
import os
import pty
import shutil
import subprocess
import tempfile
import termios
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jupyter_client.manager import run_kernel

from benchmarks import models
from benchmarks.measure import ROOT, python

RUNS = ["detector:tvm", "piper:tvm", "kokoro:tvm", "distilgpt2:tvm", "t5:tvm", "smollm2:qnn"]
TVM_ALONE = """
import sys; sys.modules["torch"] = None
import numpy, onnx
from tvm.relax.frontend.onnx import from_onnx
from_onnx(onnx.load(sys.argv[1]), shape_dict={k: list(v.shape) for k, v in numpy.load(sys.argv[2]).items()})
"""


def timed(command: list[str], cwd: Path = ROOT) -> tuple[float, subprocess.CompletedProcess[str]]:
    began = time.perf_counter()
    done = subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", check=False)
    return time.perf_counter() - began, done


def search(command: list[str], source: Path) -> tuple[float, set[tuple[str, ...]], float]:
    """Seconds, findings and coverage, with the package in the folder `source`."""
    seconds, done = timed([*command, "--json"], source)
    report = json.loads(done.stdout)
    return seconds, {(found["kind"], *found["nodes"]) for found in report["findings"]}, report["coverage"]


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


def measure(run: str, folder: Path, scratch: Path, release: Path | None) -> Iterator[str]:
    name, target = run.split(":")
    model, feeds = models.by_name(name, folder.resolve())
    np.savez(inputs := scratch / "inputs.npz", **feeds)
    command = python("-m", "onnxdbg", "diff", model, "--inputs", inputs, "--target", target)
    seconds, findings, coverage = search(command, ROOT)
    yield f"{run}: {seconds:.1f} s, {len(findings)} findings, coverage {coverage:.3f}"
    if release:
        before, earlier, coverage = search(command, release)
        yield f"  the release: {before:.1f} s, coverage {coverage:.3f}; now {before / seconds:.1f}x as fast"
        yield f"  only then: {sorted(earlier - findings)}\n  only now: {sorted(findings - earlier)}"
    if target == "tvm":
        alone, done = timed(python("-c", TVM_ALONE, model, inputs))
        if done.returncode:
            yield (
                f"  TVM alone fails in {alone:.1f} s; the first finding shows after {first_in_terminal(command):.1f} s "
                f"in a terminal, and {first_in_notebook(model, inputs):.1f} s in a notebook"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="MODEL:TARGET", default=RUNS)
    parser.add_argument("--models", type=Path, default=Path("models"), metavar="FOLDER")
    parser.add_argument("--release", metavar="COMMIT", help="also time this commit, and compare the findings")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, release = Path(folder), None
        if options.release:
            subprocess.run(
                ["git", "archive", "-o", scratch / "old.zip", options.release], cwd=ROOT, check=True
            )
            shutil.unpack_archive(scratch / "old.zip", release := scratch / "release")
        for run in options.runs:
            for line in measure(run, options.models, scratch, release):
                print(line, flush=True)


if __name__ == "__main__":
    main()
