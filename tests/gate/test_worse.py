"""What was accepted excuses only itself, and a gate passes only on the converter that was meant."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from planting import Planted, X, chain, on_onnxruntime
from support import case, parse

import onnxdbg
from onnxdbg.base.records import TargetInfo
from onnxdbg.gate.reports import decide
from onnxdbg.testing import assert_matches, write_accepted

MODEL = "g (float[3,4] x) => (float[3,4] aux, float[3,4] y) { aux = Sin(x) e = Erf(x) y = Mul(e, x) }"
SMALL, LARGE = {"x": X["x"] / 10}, {"x": X["x"] * 10}


@dataclass
class Converter:
    """Scales the result of Sin and of Erf. `fused` acts where Erf's result is read by Mul and is not an output."""

    sin: float = 1.0
    erf: float = 1.001
    fused: float | str = 1.0
    large: float = 1.0  # on large inputs

    def __call__(self, model, feeds):
        graph = model.graph
        is_fused = {"Erf", "Mul"} <= {n.op_type for n in graph.node} and "e" not in [
            o.name for o in graph.output
        ]
        if is_fused and self.fused == "fails":
            raise RuntimeError("cannot fuse Erf and Mul")
        erf = self.erf * (self.fused if is_fused else 1)
        erf *= self.large if "x" in feeds and abs(feeds["x"]).max() > 5 else 1
        for at, node in reversed(list(enumerate(graph.node))):
            if (factor := {"Sin": self.sin, "Erf": erf}.get(node.op_type, 1)) != 1:
                name, node.output[0] = node.output[0], f"{node.output[0]}~"
                graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), f"{name}~k"))
                graph.node.insert(at + 1, onnx.helper.make_node("Mul", [f"{name}~", f"{name}~k"], [name]))
        return on_onnxruntime(model, feeds)


def diff(inputs=X, max_error=(), **faults):
    limit = {} if max_error == () else {"max_error": max_error}
    return onnxdbg.diff(parse(MODEL), inputs, Converter(**faults), **limit)


@pytest.mark.parametrize("max_error", [(), None, 0.05])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({}, None),
        ({"erf": 1.0015}, None),
        ({"erf": 1.01}, "Its error is 0.01, and 0.001 was accepted"),
        ({"fused": 1.01}, 'The output "y" has an error of 0.011'),
        ({"fused": "fails"}, "was given in the accepted run, and now it is not"),
    ],
)
def test_a_finding_is_accepted_at_about_its_size(tmp_path, max_error, change, said):
    """The error of "aux" is the largest, and must not cover that of "y"."""
    known = write_accepted(diff(X, max_error, sin=2), tmp_path / "known.json")
    decision = decide(diff(X, max_error, sin=2, **change), known)
    assert (decision.status == "match") == (said is None)
    assert said is None or said in str(decision) or "New: " in str(decision)


def test_an_error_that_a_finding_came_with_stays_accepted_once_the_default_limit_names_it():
    job = chain(10, ("Neg",)), X, Planted({f"n{at}": "values" for at in range(1)})
    known, now = onnxdbg.diff(*job), onnxdbg.diff(*job, max_error=0.05)
    alone = replace(now, findings=now.findings[1:])
    assert decide(replace(alone, max_error_given=False), known).status == "match"
    assert decide(alone, known).status == "diverged"


def test_a_file_from_an_earlier_release_keeps_working():
    known, ops = (
        Path(__file__).with_name("known-from-an-earlier-release.json"),
        ("Sin", "Neg", "Abs", "Cos", "Neg", "Tanh"),
    )
    assert_matches(chain(6, ops), X, Planted({"n1": "values"}), accept=known)
    with pytest.raises(AssertionError, match="New: n4"):
        assert_matches(chain(6, ops), X, Planted({"n1": "values", "n4": "values"}), accept=known)


def test_the_accepted_file_is_small_and_has_a_line_for_each_finding(tmp_path):
    report = onnxdbg.diff(chain(60), X, Planted({"n7": "values"}))
    text = write_accepted(report, tmp_path / "known.json").read_text("utf-8")
    assert len(text) < 1000 and sum('"nodes": ["n7"]' in line for line in text.splitlines()) == 1
    assert decide(report, text).status == "match"
    edited = json.loads(text)
    assert decide(report, {**edited, "findings": []}).status == "diverged"
    with pytest.raises(onnxdbg.OnnxdbgError, match='"fingerprints" is missing or is not as it was written'):
        decide(report, {**edited, "fingerprints": {"n7": "?"}})


def test_help_that_was_not_needed_before_fails_until_it_is_accepted(tmp_path):
    plain = onnxdbg.diff(chain(1), X, "ort")
    helped = replace(plain, help=["opset raised from 11 to 17"])
    decision = decide(helped, write_accepted(plain, tmp_path / "known.json"))
    assert decision.status == "diverged" and "opset raised" in str(decision)
    accepted = write_accepted(helped, tmp_path / "known.json")
    assert decide(helped, accepted).status == decide(plain, accepted).status == "match"


def test_a_gate_that_checked_no_node_fails():
    report = onnxdbg.diff(chain(2), X, "ort")
    report = replace(
        report, steps=[replace(step, verdict="unchecked") for step in report.steps], coverage=0.0
    )
    for accepted in (None, report):
        decision = decide(report, accepted, 0)
        assert decision.status == "inconclusive" and "No node was checked" in str(decision)


def test_outputs_that_are_all_nan_pass_only_beside_others_and_once_accepted():
    text = "g (float[3,4] x) => (float[3,4] y{}) {{ a = Exp(x) n = Neg(a) y = Sqrt(n) }}"
    alone, beside = (onnxdbg.diff(parse(text.format(more)), X, "ort") for more in ("", ", float[3,4] a"))
    assert decide(alone, alone).status == decide(beside, None).status == "inconclusive"
    assert decide(beside, beside).status == "match"


def test_what_was_accepted_of_one_converter_does_not_pass_another():
    report = onnxdbg.diff(chain(2), X, "ort")
    assert (
        decide(report, replace(report, target=TargetInfo("tvm", "0.25", "float32"))).status == "inconclusive"
    )
    assert decide(report, replace(report, target=replace(report.target, version="1.0"))).status == "match"


@pytest.mark.parametrize("gate", ["--junit r.xml", "--min-coverage 1", "--write-accepted known.json"])
def test_a_gate_needs_a_target(command, gate):
    for subject in (["diff", case("ort-div-mul-integer")[0]], ["conformance", "--op", "Neg"]):
        if subject[0] == "diff" or "coverage" not in gate:
            status, _, said = command(*subject, *gate.split())
            assert status == 2 and "needs --target" in said
    with pytest.raises(onnxdbg.OnnxdbgError, match="needs a target"):
        assert_matches(chain(1), X)
    assert assert_matches(chain(1), X, converted=chain(1)).ok


def test_a_reproducer_needs_a_target(command):
    model, inputs = case("ort-div-mul-integer")
    command("diff", model, "--inputs", inputs, "--target", "ort", "--reproduce", "bug")
    check = ("diff", "bug/model.onnx", "--inputs", "bug/test_data_set_0")
    for more in ([], ["--option", "optimize=false"]):
        status, _, said = command(*check, *more)
        assert status == 2 and "is a reproducer" in said
    with pytest.raises(onnxdbg.OnnxdbgError, match="is a reproducer"):
        onnxdbg.diff(onnx.load("bug/model.onnx"), "bug")
    assert command(*check, "--target", "ort")[0] == 1


@pytest.mark.parametrize("twice", ["--target ort --target tvm", "--target ort --max-error 1 --max-error=2"])
def test_an_option_given_twice_is_refused(command, capsys, twice):
    with pytest.raises(SystemExit) as ended:
        command("diff", "m.onnx", *twice.split())
    assert ended.value.code == 2 and "is given twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        "gone.onnx --target ort",
        "m.onnx --target ort --nonsense",
        "m.onnx --target ort --accept gone.json",
        "m.onnx",
    ],
)
def test_a_refusal_outdates_an_earlier_junit_file(command, arguments):
    onnx.save(chain(1), "m.onnx")
    assert command("diff", "m.onnx", "--target", "ort", "--junit", "r.xml")[0] == 0
    assert ElementTree.parse("r.xml").getroot().get("failures") == "0"
    try:
        status = command("diff", *arguments.split(), "--junit=r.xml")[0]
    except SystemExit as ended:
        status = ended.code
    assert (status, ElementTree.parse("r.xml").getroot().get("failures")) == (2, "1")


def test_the_command_writes_an_accepted_file_that_then_passes(command):
    model, inputs = case("ort-div-mul-integer")
    diff = ("diff", model, "--inputs", inputs, "--target", "ort")
    assert command(*diff)[0] == 1
    assert command(*diff, "--write-accepted", "known.json")[0] == 0
    assert command(*diff, "--accept", "known.json")[0] == 0
