"""A published model on real converters. Larger ones are in benchmarks/published.py."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import OPENVINO, QNN, TVM, minilm, minilm_inputs, python_with

import onnxdbg
from onnxdbg import targets

RELEASES = {"tvm": TVM, "ort": "onnxruntime==1.32.0", "openvino": OPENVINO}


@pytest.mark.parametrize("name", RELEASES)
def test_matches_with_every_node_checked(name):
    python_with(RELEASES[name])
    report = onnxdbg.diff(minilm(), minilm_inputs(), name)
    assert (report.status, len(report.steps), report.coverage) == ("match", 637, 1)
    assert all(tensor.own_error is not None for step in report.steps for tensor in step.outputs)


def test_qnn_really_runs_it_and_the_fused_gelu_costs_the_most():
    report = onnxdbg.diff(
        minilm(), minilm_inputs("Which node is at fault?"), targets.QNN(python=python_with(QNN))
    )
    assert (report.status, report.coverage) == ("match", 1)
    assert {step.placement for step in report.steps} == {"QNNExecutionProvider", "folded"}
    assert all("fused region" in step.reason for step in report.steps if step.op_type == "Erf")
    assert any(
        "largest source of the final error is the fused" in note and "Erf" in note for note in report.notes
    )


def test_the_readme_shows_what_its_example_prints():
    root = Path(__file__).parents[2]
    python_with(TVM)
    printed = subprocess.check_output(
        [sys.executable, root / "examples" / "onehot_dtype.py"], encoding="utf-8"
    )
    assert "float64" in printed
    assert printed in (root / "README.md").read_text("utf-8")
