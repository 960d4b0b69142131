"""Real faults of real releases, each with its known culprit."""

import json

import numpy as np
import pytest
from support import CASES, HHB, OPENVINO, case, parse, python_with, target_of_case

import onnxdbg
from onnxdbg.targets.ort.reference import _saturates
from onnxdbg.targets.resolve import by_name

FACTS = {path.parent.name: json.loads(path.read_text("utf-8")) for path in CASES.glob("*/case.json")}
RUNS = sorted(
    (release, name) for name, facts in FACTS.items() for release in facts["fails_on"] + facts["passes_on"]
)


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_the_culprit_is_named_and_a_fixed_release_matches(release, name):
    facts = FACTS[name]
    if facts.get("only_without_vnni") and not _saturates():
        pytest.skip("onnxruntime saturates integer products only on x86 without VNNI")
    options = {"INFERENCE_PRECISION_HINT": "f32"} if facts["target"] == "openvino" else {}
    report = onnxdbg.diff(*case(name), target_of_case(facts, release, **options))
    if release in facts["passes_on"]:
        assert (report.status, report.coverage) == ("match", 1), report
        return
    kinds = {facts["kind"]} | ({"unsupported"} if facts["kind"] == "error" else set())
    kinds |= {"values"} if facts.get("flaky") else set()
    assert [finding.nodes for finding in report.findings] == [
        facts.get("together_with", []) + facts["culprit"]
    ], report
    assert report.first.kind in kinds
    assert report.coverage == 1


LOST_SHAPES = {
    # "lost" has the right values, but the converter no longer knows their shape, and a later node trips over that.
    "openvino": (
        OPENVINO,
        "g (float[B,1,4] x) => (float[?,4] y) {[lost] s=Squeeze(x) [victim] o=Softmax(s) y=Neg(o)}",
        {"x": np.ones((3, 1, 4), np.float32)},
    ),
    "relay": (
        HHB,
        """g (float[2,6] x, int64[2] s) => (float[?,?] y) {
            [lost] r=Reshape(x,s) [a] a=Neg(r) [b] b=Softmax(a) [victim] y=Sin(b)}""",
        {"x": np.ones((2, 6), np.float32), "s": [3, 4]},
    ),
}


@pytest.mark.parametrize("name", LOST_SHAPES)
def test_the_node_that_loses_a_static_shape_is_blamed_and_not_its_victims(name):
    release, text, inputs = LOST_SHAPES[name]
    report = onnxdbg.diff(parse(text), inputs, by_name(name, python=python_with(release)))
    assert [finding.nodes for finding in report.findings] == [["lost"]], report
    assert "inherited" in {step.verdict for step in report.steps}
    assert report.coverage == 1
