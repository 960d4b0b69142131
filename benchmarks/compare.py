"""python -m benchmarks.compare --models FOLDER prints the tables of all twelve converters, and fails on a miss.

Each row must match, or have findings whose scripts show them without onnxdbg. A table may take no longer than its
diffs one after another, and each run time must be within 25% of a plain script's. FOLDER has resnet18.onnx from
export_models.py. It writes no file, and the times need an idle machine.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import onnxdbg
from benchmarks import models
from benchmarks.measure import ROOT
from benchmarks.published import is_confirmed
from onnxdbg.api.table import Row, Table
from onnxdbg.present.summary import repeats, title
from onnxdbg.targets import Target
from onnxdbg.targets.resolve import by_name
from onnxdbg.worker import process

sys.path.insert(0, str(ROOT / "tests"))
import support

TARGETS = "ort openvino tvm relay iree qnn opencv mnn tract web litert ncnn".split()
RELEASES = {"relay": support.HHB, "litert": support.LITERT, "ncnn": support.PNNX}
MOST_DEVIATION = 0.25


def make_target(name: str) -> Target:
    if name == "web":
        return by_name(name, package=support.web_package())
    return by_name(name, python=support.python_with(RELEASES[name]) if name in RELEASES else None)


def unconfirmed(row: Row, target: Target) -> list[str]:
    if not row.findings:
        return (
            []
            if row.ok
            else [f"{row.target} is neither a match nor has a finding: {row.reason or row.report}"]
        )
    findings = [first for first, *_ in repeats(row.report)]
    return [
        f"{row.target}: no script shows {title(one)}"
        for one in findings
        if not is_confirmed(one, target.python)
    ]


def plain_seconds(target: Target, path: Path, feeds: models.Feeds) -> float:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "inputs.npz"), **feeds)
        script = [ROOT / "benchmarks" / "plain_run.py", target.name, path.absolute(), "inputs.npz"]
        command = [target.python, *script, getattr(target, "package", "")]
        done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        print(f"The plain script fails on {target.name}:\n{done.stderr[-2000:]}", file=sys.stderr)
        return math.nan
    return float(done.stdout.split()[-1])


def markdown(table: Table, plain: dict[Row, float] | None) -> str:
    head, *body = ([cell.text for cell in row] for row in table.grid())
    lines = [head, ["---"] * len(head), *body]
    if plain is None:
        lines = [[*line[:3], line[-1]] for line in lines]
    else:
        ratios = [f"{row.run_seconds / plain[row]:.2f}" if row in plain else "-" for row in table.rows]
        for line, ratio in zip(lines, ["Run / plain script", "---", *ratios], strict=True):
            line.insert(-1, ratio)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def measure(name: str, options: argparse.Namespace) -> list[str]:
    """Print one model's table, and return the misses."""
    path, feeds = models.by_name(name, options.models)
    feeds = {key: value[:1] for key, value in feeds.items()}
    targets = [make_target(each) for each in options.target or TARGETS]
    began = time.perf_counter()
    table = onnxdbg.compare(path, feeds, targets)
    seconds = time.perf_counter() - began
    process.kill_idle()
    pairs = list(zip(table.rows, targets, strict=True))
    misses = [miss for row, target in pairs for miss in unconfirmed(row, target)]
    print(f"\n{name}: {table.headline()}.\n")
    if options.no_times:
        print(markdown(table, None), flush=True)
        return misses

    plain = {row: plain_seconds(target, path, feeds) for row, target in pairs if row.run_seconds}
    misses += [
        f"{row.target}: a run took {row.run_seconds:.3g} s, and {alone:.3g} s in the plain script"
        for row, alone in plain.items()
        if not abs(row.run_seconds / alone - 1) <= MOST_DEVIATION
    ]
    began = time.perf_counter()
    statuses = [onnxdbg.diff(path, feeds, target, progress=False).status for target in targets]
    in_turn = time.perf_counter() - began
    process.kill_idle()
    misses += [
        f"{row.target}: diff says {s}" for row, s in zip(table.rows, statuses, strict=True) if row.status != s
    ]
    misses += ["the table took longer than its diffs"] if seconds > in_turn else []
    print(markdown(table, plain))
    print(f"\nThe table took {seconds:.0f} s, and its diffs one after another {in_turn:.0f} s.", flush=True)
    return misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", default=["resnet18", "minilm1"])
    parser.add_argument("--models", type=Path, default=Path("models"), metavar="FOLDER")
    parser.add_argument("--target", action="append", choices=TARGETS, help="only this one; repeat it")
    parser.add_argument("--no-times", action="store_true", help="check only the statuses and the findings")
    options = parser.parse_args()
    misses = [f"MISS on {name}: {miss}" for name in options.names for miss in measure(name, options)]
    print("", *misses or ["Every goal is met."], sep="\n")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
