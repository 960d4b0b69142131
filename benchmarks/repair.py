"""python -m benchmarks.repair JOB ... prints the tables of docs/repair.md, and fails if a goal is missed.

Jobs: cases, minilm, node-tests:TARGET, and MODEL:TARGET for distilgpt2, smollm2, piper, kokoro or an .onnx file
with an .npz beside it. `--models FOLDER` holds what export_models.py and export_smollm2.py wrote.
"""

import argparse
import contextlib
import json
import pickle
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import psutil

import onnxdbg
from benchmarks import models
from benchmarks.measure import ROOT
from onnxdbg.targets.resolve import by_name

sys.path.insert(0, str(ROOT / "tests"))
import support

MOST_RATIO = 3
# Runs a written model as the target's reproducers do, in a process that never imports onnxdbg.
SCRIPT = """
import pickle, sys, numpy, onnx
with open("values", "rb") as file:
    given = pickle.load(file)
feeds = {name: numpy.frombuffer(data, dtype).reshape(shape).copy() for name, (data, dtype, shape) in given.items()}
outputs = [numpy.asarray(value) for value in run(onnx.load("repaired.onnx"), feeds)]
assert "onnxdbg" not in sys.modules
with open("values", "wb") as file:
    pickle.dump([(value.tobytes(), value.dtype.name, value.shape) for value in outputs], file)
"""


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
        return f"| {name} | {self.repair.status} | {left} | {rules} | {cost} |"


def cpu_seconds() -> float:
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def timed(model: Any, inputs: Any, target: Any, **options: Any) -> Timed:
    """Both on warm workers: the time to start them would flatter the ratio."""
    onnxdbg.diff(
        support.parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), None, target or "ort", progress=False
    )
    start = cpu_seconds()
    report = onnxdbg.diff(model, inputs, target, progress=False, **options)
    middle = cpu_seconds()
    return Timed(report, report.repair(), middle - start, cpu_seconds() - middle)


def other_values(feeds: models.Feeds, assumed: str) -> models.Feeds:
    """New floats around the same infinities, and the integers in reverse, unless an edit fixed them."""
    random, drawn = np.random.default_rng(7), {}
    for name, value in feeds.items():
        if value.dtype.kind == "f":
            value = np.where(np.isfinite(value), random.normal(size=value.shape), value).astype(value.dtype)
        elif f"{name} has the value" not in assumed:
            value = np.flip(value)
        drawn[name] = np.array(value, order="C")
    return drawn


def confirmed(repair: onnxdbg.Repair, original: Any, feeds: models.Feeds, target: Any) -> bool:
    """Whether the written model gives onnxruntime's results for the original, on other values."""
    feeds = other_values(feeds, " ".join(edit.assumes or "" for edit in repair.edits))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(original, options).run(None, feeds)
    with tempfile.TemporaryDirectory() as folder:
        values = Path(folder, "values")
        values.write_bytes(pickle.dumps({k: (v.tobytes(), v.dtype.name, v.shape) for k, v in feeds.items()}))
        path = repair.save(Path(folder, "repaired.onnx"))
        target = by_name(target.name, python=target.python, **repair.options)
        code = target.code(onnx.load(path, load_external_data=False)) + SCRIPT
        if subprocess.run([target.python, "-c", code], cwd=folder, capture_output=True).returncode:
            return False
        actual = [
            np.frombuffer(data, dtype).reshape(shape)
            for data, dtype, shape in pickle.loads(values.read_bytes())
        ]
    limit = 1e-4 if repair.report.target.precision == "float32" else 5e-2
    return all(
        (right.dtype, right.shape) == (got.dtype, got.shape)
        and np.allclose(got, right, 0, limit * np.abs(right).max(initial=0) * (right.dtype.kind == "f"))
        for right, got in zip(expected, actual, strict=True)
    )


def cases(folder: Path) -> bool:
    results, false = [], []
    for path in sorted(folder.glob("*/case.json")):
        facts = json.loads(path.read_text())
        if not facts["fails_on"] or facts["target"] not in ("tvm", "relay", "openvino", "ort", "qnn"):
            continue
        target = by_name(facts["target"], python=support.python_with(facts["fails_on"][-1]))
        model = onnx.parser.parse_model(path.with_name("model.onnxtxt").read_text())
        feeds = dict(np.load(path.with_name("inputs.npz")))
        result = timed(model, feeds, target)
        results += [result] * (result.repair.status != "unneeded")  # one fault needs a CPU without VNNI
        print(result.row(path.parent.name), flush=True)
        if result.repair.status == "repaired" and not confirmed(
            result.repair, model.SerializeToString(), feeds, target
        ):
            false.append(path.parent.name)
    repaired = sum(result.repair.ok for result in results)
    ratios = [result.seconds / result.diff_seconds for result in results]
    total = sum(result.seconds for result in results) / sum(result.diff_seconds for result in results)
    print(f"\n{repaired} of {len(results)} repaired; not confirmed: {false or 'none'}.")
    print(
        f"Repair over diff: {total:.2f} in all, median {statistics.median(ratios):.2f}, at most {max(ratios):.2f}.\n"
    )
    return repaired >= 0.75 * len(results) and not false and total <= MOST_RATIO


def whole_model(name: str, target: str, folder: Path, budget: float) -> bool:
    if name.endswith(".onnx"):
        folder, name = Path(name).parent, Path(name).stem
    path, feeds = models.by_name(name, folder)
    result = timed(path, feeds, by_name(target), budget=budget)
    print(result.row(f"{name} on {target}"), result.repair, sep="\n\n", flush=True)
    is_true = (
        not result.repair.ok
        or name in ("piper", "kokoro")
        or confirmed(result.repair, path, feeds, by_name(target))
    )
    return is_true and result.seconds <= MOST_RATIO * result.diff_seconds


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
            met &= cases(options.cases) if job == "cases" else minilm()
        elif name == "node-tests":
            met &= node_tests(target, options.every)
        else:
            met &= whole_model(name, target, options.models, options.budget)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
