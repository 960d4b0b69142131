"""What it costs to find every fault of a published model, and to repair them."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import onnxdbg
from benchmarks import decoders, models
from benchmarks.measure import RELEASE, ROOT, Row, measure, median_seconds, python

sys.path.insert(0, str(ROOT / "tests"))
import support


@dataclass
class Searched:
    seconds: float
    findings: set[tuple[str, ...]]
    coverage: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s for {len(self.findings)} findings, coverage {self.coverage:.3g}"


def diff_command(model: Path, feeds: models.Feeds, folder: Path, *options: object) -> list[str]:
    np.savez(folder / "in.npz", **feeds)
    return python("-m", "onnxdbg", "diff", model.absolute(), "--inputs", folder / "in.npz", *options)


def search(command: list[str], source: Path = ROOT, status: int = 1) -> Searched:
    """With the package in the folder `source`."""
    done = measure([*command, "--json"], status=status, cwd=source)
    report = json.loads(done.output)
    findings = {(found["kind"], *found["nodes"]) for found in report["findings"]}
    return Searched(done.seconds, findings, report["coverage"])


def unpack_release(folder: Path) -> Path:
    subprocess.run(["git", "archive", "-o", folder / "release.zip", RELEASE], cwd=ROOT, check=True)
    shutil.unpack_archive(folder / "release.zip", source := folder / "release")
    subprocess.run(python("-m", "compileall", "-q", source / "onnxdbg"), check=True)
    return source


def against_release(job: str, command: list[str], folder: Path, factor: float, status: int = 1) -> Row:
    now, before = search(command, status=status), search(command, unpack_release(folder))
    ratio = before.seconds / now.seconds
    for label, only in ("now", now.findings - before.findings), ("then", before.findings - now.findings):
        if only:
            print(f"{job}, found only {label}: {sorted(only)}", file=sys.stderr)
    figures = f"{now}; release {RELEASE} {before}; {ratio:.2f}x as fast"
    return Row(job, figures, f"{factor}x as fast", ratio >= factor and now.coverage >= before.coverage)


def within(job: str, ours: Searched, baseline: str, seconds: float, factor: float) -> Row:
    figures = f"{ours}; {baseline} {seconds:.1f} s; {ours.seconds / seconds:.1f}x"
    return Row(job, figures, f"at most {factor}x", ours.seconds <= factor * seconds)


def whisper_on_mnn(folder: Path) -> Iterator[Row]:
    path, feeds = decoders.whisper(models.EXPORTED.absolute())
    ours = search(diff_command(path, feeds, folder, "--target", "mnn"))
    alone = python(ROOT / "benchmarks" / "plain_run.py", "mnn", path, "in.npz")
    refusal = median_seconds(alone, status=1, cwd=folder)
    yield within("Whisper's decoder on MNN", ours, "MNN's own refusal", refusal, 8)


def magika_on_tvm(folder: Path) -> Iterator[Row]:
    path, feeds = models.magika()
    command = diff_command(path, feeds, folder, "--target", "tvm")
    _, ours, _ = sorted((search(command) for _ in range(3)), key=lambda one: one.seconds)
    onnx.save(onnxdbg.repair(path, feeds, "tvm", progress=False).model, copy := folder / "copy.onnx")
    plain = median_seconds(python("-m", "benchmarks.plain_check", copy, folder / "in.npz", "tvm"))
    yield within("magika on TVM", ours, "plain check of its repair", plain, 2.5)


def silero_on_mnn(folder: Path) -> Iterator[Row]:
    options = "--target", "mnn", "--python", support.python_with("mnn==3.0.0")
    command = diff_command(*models.silero(), folder, *options)
    yield against_release(
        "Silero on MNN 3.0.0", command, folder, 3, status=0
    )  # the release raised false alarms


def piper_on_tvm(folder: Path) -> Iterator[Row]:
    command = diff_command(*models.piper(), folder, "--target", "tvm")
    yield against_release("Piper on TVM", command, folder, 1.5)


def kokoro_on_tvm(folder: Path) -> Iterator[Row]:
    command = diff_command(*models.kokoro(), folder, "--target", "tvm")
    yield against_release("Kokoro on TVM", command, folder, 1.5)


def kokoro_repair(folder: Path) -> Iterator[Row]:
    began = time.perf_counter()
    report = onnxdbg.diff(*models.kokoro(), "tvm", progress=False)
    searched = time.perf_counter() - began
    repair = report.repair()
    repaired = time.perf_counter() - began - searched
    figures = f"{repaired:.0f} s, from {len(report.findings)} findings to {len(repair.remaining)}; "
    figures += f"its diff {searched:.0f} s; {repaired / searched:.1f}x"
    yield Row("Repairing Kokoro for TVM", figures, "at most 2x", repaired <= 2 * searched)
