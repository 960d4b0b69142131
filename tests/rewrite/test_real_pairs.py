"""What real optimisers and quantizers made of small models, each with its known verdict."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import parse

import onnxdbg
from onnxdbg.targets.ort.reference import _saturates

PAIRS = Path(__file__).parents[1] / "pairs"


def compare(name):
    folder = PAIRS / name
    return onnxdbg.diff(
        folder / "model.onnxtxt", folder / "inputs.npz", converted=folder / "converted.onnxtxt"
    )


@pytest.mark.parametrize("name", sorted(path.name for path in PAIRS.iterdir()))
def test_the_verdict_and_the_culprit(name):
    facts, report = json.loads((PAIRS / name / "case.json").read_text("utf-8")), compare(name)
    blamed = {node for finding in report.findings for node in finding.nodes}
    assert (report.status, bool(blamed)) == (facts["status"], bool(facts["culprit"])), report
    assert set(facts.get("must_name", ())) <= blamed <= set(facts["culprit"]), report


def test_a_model_that_does_not_load_gets_onnxruntime_s_own_message():
    assert "of output arg (f)" in compare("float16-cast-not-patched").first.message


def test_a_node_that_is_in_float32_already_is_not_told_to_be():
    assert "in float32 already" in compare("float16-blocked-nodes-overflow").first.message


def test_a_note_says_when_this_cpu_gives_another_error():
    notes = compare("quant-dynamic-saturation").notes
    assert any("on this CPU" in note for note in notes) == _saturates()


def test_an_overflow_between_two_casts_is_found():
    plain = parse("g (float[4] x) => (float[4] y) {[exp] t=Exp(x) y=Log(t)}")
    half = parse("g (float[4] x) => (float[4] y) {h=Cast<to=10>(x) u=Exp(h) t=Cast<to=1>(u) y=Log(t)}")
    report = onnxdbg.diff(plain, np.float32([1, 2, 15, 20]), converted=half)
    assert [(finding.kind, finding.nodes) for finding in report.findings] == [("nonfinite", ["exp"])]


def test_small_values_lost_by_a_node_that_only_moves_data():
    text = "g (float[2] b, float[9] s) => (float[11] y) {%s}"
    model, wrong = (
        parse(text % "[join] y=Concat<axis=0>(b,s)"),
        parse(text % "z=Sub(s,s) [join] y=Concat<axis=0>(b,z)"),
    )
    report = onnxdbg.diff(model, [np.float32([1e7, 2e7]), np.full(9, 0.5, "f4")], converted=wrong)
    assert [finding.nodes for finding in report.findings] == [["join"]]


@pytest.mark.parametrize(
    ("calibrated", "run", "status"), [(255, 1, "diverged"), (1, 255, "diverged"), (1, 1, "match")]
)
def test_a_model_calibrated_on_another_range(tmp_path, calibrated, run, status):
    from onnxruntime.quantization import quantize_static

    random = np.random.default_rng(0)
    model = parse("g (float[8,16] x) => (float[8,16] y) {[first] a=MatMul(x,w) [second] y=MatMul(a,v)}")
    for name in "wv":
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(random.normal(size=(16, 16)).astype("f4"), name)
        )
    onnx.save(model, tmp_path / "float.onnx")

    class Reader:
        def __init__(self):
            self.left = [{"x": random.uniform(0, calibrated, (8, 16)).astype("f4")} for _ in range(8)]

        def get_next(self):
            return self.left.pop() if self.left else None

    quantize_static(tmp_path / "float.onnx", tmp_path / "int8.onnx", Reader())
    report = onnxdbg.diff(
        model, random.uniform(0, run, (8, 16)).astype("f4"), converted=tmp_path / "int8.onnx"
    )
    assert report.status == status, report
    assert report.ok or (len(report.findings), report.first.nodes) == (1, ["first"])
