"""Real faults of real converters. Each written model is then run without onnxdbg, on other values."""

import json
import pickle
import subprocess

import numpy as np
import onnx
import pytest
from repair.forms import run
from support import CASES, case, python_with

import onnxdbg
from onnxdbg.targets.resolve import by_name

# The rule that each case should take. `python -m benchmarks.repair` runs all cases.
RULES = {
    "tvm-topk-then-div": "cast-result",
    "tvm-onehot-float64": "cast-result",
    "tvm-size-slice-reshape": "fold",
    "tvm-layernorm-stat-outputs": "expand",
    "tvm-isinf-sign-flag": "expand",
    "relay-split-uneven": "explicit-sizes",
    "relay-gather-negative": "non-negative-indices",
    "openvino-loop-cond-rank-victims": "scalar-condition non-negative-count",
    "openvino-resize-antialias": "expand",
    "openvino-softmax-fusion-keepdims": "break-fusion",
    "ort-div-mul-integer": "break-fusion",
    "ort-relu-clip-double": "break-fusion",
    "qnn-resize-nearest-rounding": "expand",
}
SCRIPT = """
import pickle, sys, onnx
assert "onnxdbg" not in sys.modules
with open(sys.argv[2], "rb") as file:
    feeds = {name: __import__("numpy").array(*value) for name, value in pickle.load(file).items()}
outputs = run(onnx.load(sys.argv[1]), feeds)
with open(sys.argv[2], "wb") as file:
    pickle.dump([(value.tolist(), value.dtype.name) for value in outputs], file)
"""


def target_of(name):
    facts = json.loads((CASES / name / "case.json").read_text())
    return by_name(facts["target"], python=python_with(facts["fails_on"][-1]))


@pytest.mark.parametrize("name", RULES)
def test_a_real_fault_is_repaired(name, tmp_path):
    (path, inputs), target = case(name), target_of(name)
    repair = onnxdbg.repair(path, inputs, target, progress=False)
    assert (repair.status, repair.report.status, repair.remaining, repair.options) == (
        "repaired",
        "match",
        [],
        {},
    )
    assert [(edit.rule, edit.assumes) for edit in repair.edits] == [
        (one, None) for one in RULES[name].split()
    ]

    original, repaired = (
        onnx.parser.parse_model(path.read_text()),
        onnx.load(repair.save(tmp_path / "new.onnx")),
    )
    onnx.checker.check_model(repaired)
    assert (repaired.graph.input, repaired.graph.output) == (original.graph.input, original.graph.output)
    untouched = [node for node in original.graph.node if node.name not in repair.edits[0].nodes]
    assert all(node in repaired.graph.node for node in untouched)

    random, feeds = np.random.default_rng(7), dict(np.load(inputs))
    for key, value in feeds.items():
        drawn = random.normal(size=value.shape) if value.dtype.kind == "f" else np.flip(value)
        feeds[key] = np.array(drawn, value.dtype)
    (tmp_path / "values").write_bytes(pickle.dumps({k: (v.tolist(), v.dtype.name) for k, v in feeds.items()}))
    (tmp_path / "run.py").write_text(target.code(repaired) + SCRIPT)
    subprocess.run([target.python, "run.py", "new.onnx", "values"], cwd=tmp_path, check=True)
    limit = 1e-4 if repair.report.target.precision == "float32" else 5e-2
    for right, (got, dtype) in zip(
        run(original, feeds), pickle.loads((tmp_path / "values").read_bytes()), strict=True
    ):
        assert (np.shape(got), dtype) == (right.shape, right.dtype.name)
        np.testing.assert_allclose(got, right, limit, limit)


def test_what_no_form_cures_is_not_called_repaired():
    name = "openvino-cumsum-int64"
    repair = onnxdbg.repair(*case(name), target_of(name), progress=False)
    assert (repair.status, repair.ok, repair.edits) == ("failed", False, [])
    assert [finding.nodes for finding in repair.remaining] == [["n2"]]
    assert "Tried: Computes CumSum by combining shifted copies" in str(repair)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("ort-div-mul-integer", "optimization.disable_specified_optimizers"),
        ("qnn-resize-nearest-rounding", "op_affinity"),
    ],
)
def test_an_option_of_the_target_is_the_last_resort(name, option, monkeypatch, tmp_path):
    monkeypatch.setattr("onnxdbg.repairing.search.ORDERED", [])
    monkeypatch.setattr("onnxdbg.repairing.rules.whole_model.MOST_OPSETS", 0)
    target = target_of(name)
    monkeypatch.setenv("ONNXDBG_CACHE", str(tmp_path))
    repair = onnxdbg.repair(*case(name), target, progress=False)
    assert (repair.status, repair.edits, list(repair.options)) == ("repaired", [], [option])
    assert option not in target.options
    assert not onnxdbg.diff(*case(name), type(target)(**repair.options), progress=False).findings


@pytest.mark.parametrize(
    ("name", "not_for"), [("qnn-topk-tie-order", ["NaN and infinities"]), ("ort-relu-clip-double", [])]
)
def test_the_headline_names_values_on_which_no_edit_can_be_right(name, not_for):
    repair = onnxdbg.repair(*case(name), target_of(name), progress=False)
    assert (repair.status, repair.not_for) == ("repaired", not_for)
    assert ("not for NaN and infinities" in str(repair).splitlines()[0]) == bool(not_for)
