"""A subclass of Target, in a cell or in a package of its own, and what it states about itself."""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest
import support
from support import parse

import onnxdbg
from onnxdbg import OnnxdbgError
from onnxdbg.targets import ORT, Target

MODEL = parse("g (float[4] x) => (float[4] y) { [exp] e = Exp(x) [neg] y = Neg(e) }")
X = np.arange(4, dtype="f")
PACKAGE = """
from onnx.reference import ReferenceEvaluator
from onnxdbg.targets import Target

class Abacus(Target):
    def __init__(self, instead="Cos"):
        self.instead = instead

    def load(self):
        return {"version": "3.1"}

    def run(self, job):
        for node in job.model.graph.node:
            node.op_type = self.instead if node.op_type == "Exp" else node.op_type
        return ReferenceEvaluator(job.model).run(None, job.feeds)
"""


def script_says(folder, **keywords):
    return subprocess.run(
        [sys.executable, folder / "reproduce.py"], capture_output=True, text=True, **keywords
    ).stdout


def test_a_class_from_a_cell_needs_only_run_and_gets_a_reproducer(tmp_path):
    class Cell(Target):
        def __init__(self):
            self.swaps = {("Exp",): "Cos"}  # which JSON cannot hold

        def run(self, job):
            for node in job.model.graph.node:
                node.op_type = self.swaps.get((node.op_type,), node.op_type)
            return dict(zip(job.output_names, ORT()(job.model, job.feeds), strict=True))

    report = onnxdbg.diff(MODEL, [X], Cell())
    assert (report.target.name, [finding.nodes for finding in report.findings]) == ("cell", [["exp"]])
    assert "FAULT (values)" in script_says(report.first.reproduce(tmp_path / "case"))


@pytest.fixture(scope="module")
def with_package(tmp_path_factory):
    """Environment variables under which a package with entry points is installed."""
    site = tmp_path_factory.mktemp("site")
    (site / "abacus_target.py").write_text(PACKAGE, encoding="utf-8")
    (info := site / "abacus_target-0.4.dist-info").mkdir()
    (info / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: abacus-target\nVersion: 0.4\n", encoding="utf-8"
    )
    points = "[onnxdbg.targets]\nbeads = abacus_target:Abacus\nbroken = absent:Target\nort = absent:Target\n"
    (info / "entry_points.txt").write_text(points, encoding="utf-8")
    return {**os.environ, "PYTHONPATH": str(site)}


def test_a_package_is_listed_and_works_on_the_command_line(with_package, tmp_path):
    def command(*arguments):
        line = [sys.executable, "-m", "onnxdbg", *arguments]
        return subprocess.run(line, cwd=tmp_path, env=with_package, capture_output=True, text=True)

    assert "beads      0.4" in command("targets").stdout
    onnx.save(MODEL, tmp_path / "m.onnx")
    done = command(
        "diff",
        "m.onnx",
        "--target",
        "beads",
        "--option",
        "instead=Sin",
        "--json",
        "--save",
        "r.onnxdbg",
        "--reproduce",
        "case",
    )
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["target"] == {"name": "beads", "version": "3.1", "precision": "float32"}
    assert onnxdbg.load(tmp_path / "r.onnxdbg").first.nodes == ["exp"]
    assert "FAULT (values)" in script_says(tmp_path / "case", env=with_package)
    assert "cannot be imported" in command("diff", "m.onnx", "--target", "broken").stderr


def test_a_package_runs_in_an_interpreter_that_lacks_it(tmp_path, monkeypatch):
    (tmp_path / "abacus_elsewhere.py").write_text(textwrap.dedent(PACKAGE), encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    target = __import__("abacus_elsewhere").Abacus()
    target.python = support.python_with("onnxruntime==1.24.4")
    assert onnxdbg.diff(MODEL, [X], target).first.nodes == ["exp"]


def test_a_function_states_its_precision():
    def halves(model, feeds):
        return [y.astype("f2").astype("f") for y in ORT()(model, feeds)]

    assert onnxdbg.diff(MODEL, [X], halves).status == "diverged"
    halves.precision = "float16"
    report = onnxdbg.diff(MODEL, [X], halves)
    assert (report.status, report.target.precision) == ("match", "float16")
    halves.precision = "half"
    with pytest.raises(OnnxdbgError, match="one of float32, tf32, float16, bfloat16, not 'half'"):
        onnxdbg.diff(MODEL, [X], halves)


def narrowing():
    def convert(model, feeds):
        return [y.astype("i4") if y.dtype == np.int64 else y for y in ORT()(model, feeds)]

    convert.narrows = {"int64": "int32"}
    return convert


def test_a_narrowed_dtype_is_said_once_but_a_value_that_it_loses_is_a_fault(tmp_path):
    model = parse("g (int64[2] x) => (int64[2] y, int64[2] z) { [neg] y = Neg(x) [mul] z = Mul(x, x) }")
    report = onnxdbg.diff(model, [np.array([3, 4])], narrowing())
    assert (report.status, sum("int64 tensor as int32" in note for note in report.notes)) == ("match", 1)
    report = onnxdbg.diff(model, [np.array([3, 100_000])], narrowing())
    assert [(finding.kind, finding.nodes) for finding in report.findings] == [("values", ["mul"])]
    assert "FAULT (values)" in script_says(report.first.reproduce(tmp_path / "case"))


def test_a_connection_that_breaks_on_one_node_blames_none():
    def remote(model, feeds):
        if len(model.graph.output) > 1:
            raise ConnectionResetError("the board went away")
        return ORT()(model, feeds)

    with pytest.raises(OnnxdbgError, match=r"cannot reach its device.*went away"):
        onnxdbg.diff(MODEL, [X], remote)


def test_a_class_without_run_is_refused():
    with pytest.raises(OnnxdbgError, match="Give its class a method convert"):
        onnxdbg.diff(MODEL, [X], type("Empty", (Target,), {}))


def test_the_classes_that_a_released_reproducer_has_pickled_are_found():
    code = r"""import pickle
found = [pickle.loads(b"connxdbg.%b\n." % name) for name in (b"runner.target\nTarget", b"targets._ort\nORT")]
from onnxdbg.targets import ORT, Target
assert found == [Target, ORT]"""
    subprocess.run([sys.executable, "-c", code], check=True)
