"""python -m benchmarks.repair JOB ... prints the figures of repair, and fails if a goal is missed.

Jobs: cases, minilm, node-tests:TARGET, and MODEL:TARGET for distilgpt2, smollm2, piper, kokoro or an .onnx file
with an .npz beside it. `--models FOLDER` holds what export_models.py and export_smollm2.py wrote.
"""

import argparse
import contextlib
import json
import re
import statistics
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil

import onnxdbg
from benchmarks import models
from benchmarks.measure import ROOT
from benchmarks.rerun import rerun
from onnxdbg.targets.resolve import by_name

sys.path.insert(0, str(ROOT / "tests"))
import support

MOST_RATIO = 3


@dataclass
class Timed:
    """A repair, with the CPU seconds of its `diff` and its own, workers included."""

    report: onnxdbg.Report
    repair: onnxdbg.Repair
    diff_seconds: float
    seconds: float

    def row(self, name: str) -> str:
        rules = ", ".join(dict.fromkeys([*(edit.rule for edit in self.repair.edits), *self.repair.options]))
        left = f"{len(self.report.findings)} to {len(self.repair.remaining)}"
        cost = f"{self.seconds:.1f} s / {self.diff_seconds:.1f} s = {self.seconds / self.diff_seconds:.1f}"
        limits = "".join(f", {one}" for one in self.repair.assumes[:2])
        return f"| {name} | {self.repair.status}{limits} | {left} | {rules} | {cost} |"


def cpu_seconds() -> float:
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def timed(model: Any, inputs: Any, target: Any, fix: Sequence[str] = (), **options: Any) -> Timed:
    """Both on warm workers: the time to start them would flatter the ratio."""
    onnxdbg.diff(
        support.parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), None, target or "ort", progress=False
    )
    start = cpu_seconds()
    report = onnxdbg.diff(model, inputs, target, progress=False, **options)
    middle = cpu_seconds()
    return Timed(report, report.repair(fix=fix), middle - start, cpu_seconds() - middle)


def cases(folder: Path, pattern: str) -> bool:
    results, outcomes = [], Counter[str]()
    known = {
        path.parent: json.loads(path.read_text()) for path in sorted(folder.glob(f"{pattern}/case.json"))
    }
    faulty = [path for path, facts in known.items() if facts["fails_on"]]
    for path in sorted(faulty, key=lambda path: known[path]["fails_on"][-1]):
        facts = known[path]
        target = support.target_of_case(facts, facts["fails_on"][-1])
        model = onnx.parser.parse_model((path / "model.onnxtxt").read_text())
        feeds = dict(np.load(path / "inputs.npz"))
        result = timed(model, feeds, target)
        if advice := re.search(r"fix=(\[.*?\])", str(result.repair)):
            print(f"{path.name} needs {advice[0]}")
            result = timed(model, feeds, target, json.loads(advice[1]))
        results += [result] * (result.repair.status != "unneeded")  # one fault needs a CPU without VNNI
        print(result.row(path.name), flush=True)
        if result.repair.status == "repaired":
            outcomes += rerun(result.repair, model.SerializeToString(), feeds, target)
    repaired = sum(result.repair.ok for result in results)
    ratios = [result.seconds / result.diff_seconds for result in results]
    total = sum(result.seconds for result in results) / sum(result.diff_seconds for result in results)
    print(f"\n{repaired} of {len(results)} repaired; runs on other inputs: {dict(outcomes)}.")
    print(
        f"Repair over diff: {total:.2f} in all, median {statistics.median(ratios):.2f}, at most {max(ratios):.2f}.\n"
    )
    return repaired >= 0.75 * len(results) and not outcomes["wrong"] and total <= MOST_RATIO


def whole_model(name: str, target: str, folder: Path, budget: float) -> bool:
    if name.endswith(".onnx"):
        folder, name = Path(name).parent, Path(name).stem
    path, feeds = models.by_name(name, folder)
    result = timed(path, feeds, by_name(target), budget=budget)
    print(result.row(f"{name} on {target}"), result.repair, sep="\n\n", flush=True)
    outcomes = rerun(result.repair, path, feeds, by_name(target)) if result.repair.ok else Counter()
    print(f"Runs on other inputs: {dict(outcomes)}")
    return not outcomes["wrong"] and result.seconds <= MOST_RATIO * result.diff_seconds


def minilm() -> bool:
    path, feeds = models.minilm()
    rewrite, real = support.minilm("onnx/model_quantized.onnx"), feeds["attention_mask"] == 1

    def on_real_tokens(expected: models.Feeds, actual: models.Feeds) -> float:
        right, got = expected["last_hidden_state"][real], actual["last_hidden_state"][real]
        return float(np.linalg.norm(got - right) / np.linalg.norm(right))

    def products(model: onnx.ModelProto) -> int:
        return Counter(node.op_type for node in model.graph.node)["MatMulInteger"]

    met = True
    for label, metric in (("all tokens", None), ("real tokens", on_real_tokens)):
        before = onnxdbg.diff(
            path, feeds, converted=rewrite, metric=metric, max_error=np.inf, progress=False
        ).final_error
        result = timed(path, feeds, None, converted=rewrite, metric=metric, max_error=0.6 * before)
        kept, total = products(result.repair.model), products(onnx.load(rewrite))
        print(result.row(f"int8 MiniLM, {label}"))
        print(
            f"Error {before:.3f} to {result.repair.report.final_error:.3f}; {kept} of {total} products stay in int8."
        )
        met &= result.repair.ok and 2 * kept >= total and result.seconds <= MOST_RATIO * result.diff_seconds
    return met


def node_tests(target: str, every: int) -> bool:
    """Faults that no rule was written for: those that the target has on ONNX's own node tests."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        chosen = [case for case in collect_testcases() if "_expanded" not in case.name][::every]
    statuses: Counter[str] = Counter()
    for case in chosen:
        with contextlib.suppress(onnxdbg.OnnxdbgError):  # the reference cannot run it
            repair = onnxdbg.repair(case.model, list(case.data_sets[0][0]), target, progress=False)
            statuses[repair.status] += 1
            if repair.status != "unneeded":
                print(case.name, repair.status, *(edit.rule for edit in repair.edits), flush=True)
    print(f"Every {every}. node test on {target}: {dict(statuses)}")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=["cases", "minilm"])
    parser.add_argument("--cases", type=Path, default=support.CASES, metavar="FOLDER")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="of the cases, such as 'tvm-*'")
    parser.add_argument("--models", type=Path, default=Path("models"), metavar="FOLDER")
    parser.add_argument("--budget", type=float, default=1200, metavar="SECONDS", help="for each whole model")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth node test")
    options, met = parser.parse_args(), True
    print(
        "| Model | Status | Findings | Rules | CPU time of the repair / of the diff |\n|---|---|---|---|---|"
    )
    for job in options.jobs:
        name, _, target = job.rpartition(":")
        if job in ("cases", "minilm"):
            met &= cases(options.cases, options.only) if job == "cases" else minilm()
        elif name == "node-tests":
            met &= node_tests(target, options.every)
        else:
            met &= whole_model(name, target, options.models, options.budget)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
