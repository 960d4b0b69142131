"""Real faults of real releases, each with its known culprit."""

import json

import pytest
from support import CASES, case, python_with

import onnxdbg
from onnxdbg.targets._resolve import by_name

FACTS = {path.parent.name: json.loads(path.read_text("utf-8")) for path in CASES.glob("*/case.json")}
RUNS = sorted(
    (release, name) for name, facts in FACTS.items() for release in facts["fails_on"] + facts["passes_on"]
)


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_the_culprit_is_named_and_a_fixed_release_matches(release, name):
    facts = FACTS[name]
    options = {"INFERENCE_PRECISION_HINT": "f32"} if facts["target"] == "openvino" else {}
    report = onnxdbg.diff(*case(name), by_name(facts["target"], python=python_with(release), **options))
    if release in facts["passes_on"]:
        assert (report.status, report.coverage) == ("match", 1), report
        return
    kinds = {facts["kind"]} | ({"unsupported"} if facts["kind"] == "error" else set())
    kinds |= {"values"} if facts.get("flaky") else set()
    assert [finding.nodes for finding in report.findings] == [facts["culprit"]], report
    assert report.first.kind in kinds
    assert report.coverage == 1
