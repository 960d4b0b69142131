"""What `diff` returns, and its arguments."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from planting import Planted, X, blamed, chain, on_onnxruntime
from support import parse

import onnxdbg


@pytest.fixture(scope="module")
def report():
    return onnxdbg.diff(chain(4), X, Planted({"n1": "values"}))


def test_the_culprit_has_its_own_error_and_the_rest_inherit(report):
    assert [step.verdict for step in report.steps] == ["match", "diverged", "inherited", "inherited"]
    culprit, victim = report.tensor("t1"), report.tensor("t3")
    np.testing.assert_allclose(culprit.actual, -np.sin(X["x"]) + 0.25, atol=1e-6)
    assert culprit.own_error == pytest.approx(0.25 * 12**0.5 / np.linalg.norm(np.sin(X["x"])), rel=1e-4)
    assert (culprit.run, victim.run, report.outputs[0].run) == ("isolated", "exposed", "untouched")
    assert victim.own_error == 0 < victim.error == report.outputs[0].error
    assert "onnx.reference sides with the reference" in report.first.message


def test_an_unknown_name_suggests_the_nearest(report):
    with pytest.raises(onnxdbg.OnnxdbgError, match="Did you mean 'n1'"):
        report.step("n1x")


def test_the_dictionary_is_strict_json():
    data = onnxdbg.diff(chain(2), X, Planted({"n0": "nonfinite"})).to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert (data["format"], data["status"], data["findings"][0]["kind"]) == (1, "diverged", "nonfinite")
    assert data["steps"][0]["outputs"][0]["own_error"] == "inf"
    assert set(data["target"]) == {"name", "version", "precision"}


def test_names_cannot_steer_the_terminal():
    model = chain(1)
    model.graph.node[0].name = name = "a\x1b[2Jb\nc"
    assert r"a\x1b[2Jb\nc (Sin)" in str(onnxdbg.diff(model, X, Planted({name: "values"})))


def test_tolerance_is_the_limit_on_a_nodes_own_error():
    target = Planted({"n1": "slight"})
    assert blamed(onnxdbg.diff(chain(3), X, target)) == [("values", ["n1"])]
    assert onnxdbg.diff(chain(3), X, target, tolerance=2e-3).ok
    assert not onnxdbg.diff(chain(3), X, target, tolerance=5e-4).ok


def test_any_target_can_be_the_reference():
    report = onnxdbg.diff(chain(3), X, "ort", reference=Planted({"n1": "values"}))
    assert blamed(report) == [("values", ["n1"])]
    assert "sides with the target" in report.first.message


def test_a_users_inspector_gives_a_finding_of_its_own_kind():
    def negative(step, tensor):
        return "goes below zero" if (tensor.actual < 0).any() else None

    report = onnxdbg.diff(chain(2, ("Abs", "Neg")), X, "ort", inspectors=[negative, onnxdbg.inspectors.dtype])
    assert blamed(report) == [("negative", ["n1"])]
    assert (report.status, report.step("n1").reason) == ("diverged", "goes below zero")
    with pytest.raises(onnxdbg.OnnxdbgError, match="raised ZeroDivisionError"):
        onnxdbg.diff(chain(1), X, "ort", inspectors=[lambda step, tensor: 1 / 0])


def test_built_in_inspectors_work_on_a_reports_tensors(report):
    step = report.step("n1")
    assert "over the limit" in onnxdbg.inspectors.values(step, step.outputs[0])
    assert onnxdbg.inspectors.shape(step, step.outputs[0]) is None


def test_a_spent_budget_is_never_a_match():
    report = onnxdbg.diff(chain(3), X, "ort", budget=0)
    assert (report.status, report.coverage) == ("inconclusive", 0)
    assert {step.reason for step in report.steps} == {"the time budget ran out"}


def test_a_target_that_runs_nothing_gives_one_finding_and_blames_no_node():
    def broken(model, feeds):
        raise RuntimeError("no licence")

    report = onnxdbg.diff(chain(9), X, broken)
    assert blamed(report) == [("error", [])]
    assert report.coverage == 0


def test_a_target_that_ignores_the_model_is_not_a_match():
    whole = chain(4)
    report = onnxdbg.diff(whole, X, lambda model, feeds: on_onnxruntime(whole, feeds))
    assert not report.ok


def test_a_node_that_the_reference_cannot_run_is_named():
    model = parse("g (float[3] x, int64[1] i) => (float[1] y) {a=Sin(x) [pick] b=Gather(a,i) y=Neg(b)}")
    with pytest.raises(onnxdbg.OnnxdbgError, match=r"(?s)node pick \(Gather\).*reference="):
        onnxdbg.diff(model, [np.zeros(3), [7]], "ort")


@pytest.mark.parametrize("bad", [{"tolerance": -1}, {"timeout": 0}, {"budget": "soon"}, {"inspectors": [3]}])
def test_bad_arguments_are_refused(bad):
    with pytest.raises(onnxdbg.OnnxdbgError, match=next(iter(bad))):
        onnxdbg.diff(chain(1), X, "ort", **bad)


def test_large_intermediates_run_in_parts_with_the_same_verdicts(monkeypatch, report):
    monkeypatch.setattr("onnxdbg.engine.batches.PART_BYTES", 60)
    in_parts = onnxdbg.diff(chain(4), X, Planted({"n1": "values"}))
    assert in_parts.to_dict()["steps"] == report.to_dict()["steps"]


def test_files_last_as_long_as_a_tensor_needs_them():
    tensor = onnxdbg.diff(chain(2), X, Planted({"n1": "values"})).tensor("t0")
    folder = Path(tensor.expected_source.value.path).parent
    gc.collect()
    np.testing.assert_allclose(tensor.expected, np.sin(X["x"]), atol=1e-6)
    del tensor
    gc.collect()
    assert not folder.exists()


def test_the_public_names_and_a_light_import():
    assert all(hasattr(onnxdbg, name) for name in onnxdbg.__all__)
    assert set(onnxdbg.__all__) == {
        *("diff", "load", "env", "conformance", "probe", "targets", "inspectors", "testing"),
        *("Report", "Finding", "Step", "Tensor", "OnnxdbgError"),
        *("repair", "Repair", "trace", "compare"),
    }
    code = "import sys, onnxdbg; onnxdbg.diff, onnxdbg.targets.TVM; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"onnx", "onnxruntime", "tvm", "openvino", "ipywidgets", "anywidget"}
