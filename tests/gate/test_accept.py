"""An accepted finding no longer fails, whatever else is edited; anything new does."""

import dataclasses
import json
from xml.etree import ElementTree

import onnx
import pytest
from onnx import helper
from planting import Planted, X, chain, model_of

import onnxdbg
from onnxdbg.gate.reports import decide
from onnxdbg.testing import assert_matches


def exported(*ops):
    """A chain whose nodes and tensors are numbered, as an exporter's are."""
    return chain(len(ops), ops)


def unnamed(model):
    for node in model.graph.node:
        node.name = ""
    return model


def fallen_back(report, *nodes):
    steps = [
        dataclasses.replace(step, verdict="unchecked", reason="fell back") if step.node in nodes else step
        for step in report.steps
    ]
    return dataclasses.replace(report, steps=steps, coverage=1 - len(nodes) / len(steps))


OPS = ("Sin", "Neg", "Abs", "Cos", "Neg", "Tanh")


@pytest.fixture(scope="module")
def earlier():
    return onnxdbg.diff(exported(*OPS), X, Planted({"n1": "values"}))


def test_every_form_of_the_earlier_report_is_accepted(earlier, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(earlier.to_dict()), "utf-16")  # as PowerShell's > writes it
    saved = earlier.save(tmp_path / "a.onnxdbg", "none")
    for accept in (
        earlier,
        earlier.to_dict(),
        json.dumps(earlier.to_dict()),
        tmp_path / "a.json",
        str(saved),
    ):
        assert (
            assert_matches(exported(*OPS), X, Planted({"n1": "values"}), accept=accept).status == "diverged"
        )


@pytest.mark.parametrize(
    ("ops", "faults", "new"),
    [
        (("Erf", "Sin", *OPS), {"n3": "values"}, []),
        (("Sin", "Erf", *OPS[1:]), {"n2": "values"}, []),
        (("Sin", "Neg", "Erf", *OPS[2:]), {"n1": "values"}, []),
        (OPS[1:], {"n0": "values"}, []),
        (OPS, {"n1": "values", "n4": "values"}, ["n4"]),
        (OPS, {"n4": "values"}, ["n4"]),
        (OPS, {"n1": "nonfinite"}, ["n1"]),
        (("Erf", "Neg", "Erf", *OPS), {"n1": "values", "n4": "values"}, ["n1"]),
        (("Erf", "Neg", "Erf", *OPS), {"n1": "values"}, ["n1"]),
    ],
)
def test_a_finding_is_known_again_after_the_nodes_are_renumbered(earlier, ops, faults, new):
    decision = decide(onnxdbg.diff(exported(*ops), X, Planted(faults)), earlier.to_dict())
    assert [remark.split()[1] for remark in decision.remarks if remark.startswith("New")] == new


def test_an_unnamed_node_is_not_known_by_its_position():
    def model(*outputs):
        return unnamed(model_of([helper.make_node("Neg", ["x"], [name]) for name in outputs], outputs))

    accepted = onnxdbg.diff(model("a", "b"), X, Planted({"Neg#0": "values"})).to_dict()
    for culprit, status in (("Neg#1", "match"), ("Neg#0", "diverged")):
        report = onnxdbg.diff(model("c", "a", "b"), X, Planted({culprit: "values"}))
        assert decide(report, accepted).status == status


def test_a_finding_that_has_gone_is_mentioned(earlier):
    with pytest.warns(UserWarning, match=r"now gone: n1 \(Neg\)"):
        report = assert_matches(exported(*OPS), X, Planted(), accept=earlier)
    assert "now gone: n1" in str(report)
    hidden = decide(fallen_back(report, "n1"), earlier.to_dict())
    assert (hidden.status, hidden.gone) == ("inconclusive", [])


def test_only_the_nodes_that_were_unchecked_are_excused():
    report = onnxdbg.diff(exported(*OPS), X, Planted())
    accepted = fallen_back(report, "n1").to_dict()
    assert decide(fallen_back(report, "n1"), accepted).status == "match"
    assert decide(fallen_back(report, "n4"), accepted).status == "inconclusive"
    assert decide(fallen_back(report, "n1", "n4"), accepted, 0.8).status == "match"
    assert decide(fallen_back(report, "n1", "n4"), accepted, 0.9).status == "inconclusive"
    wrong = [dataclasses.replace(report.outputs[0], error=0.5)]
    worse = dataclasses.replace(fallen_back(report, "n1"), outputs=wrong, unexplained=True)
    assert decide(dataclasses.replace(worse, output_errors={}), accepted).status == "diverged"


def test_a_run_that_compared_nothing_never_passes():
    nothing = onnxdbg.diff(exported(*OPS), X, Planted(), budget=0)
    assert decide(nothing, nothing.to_dict(), 0).status == "inconclusive"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "Cannot read"),
        (b"", "is empty"),
        (b"Diverged on tvm", "neither a saved report nor JSON"),
        (b'{"format": 1, "status": "match", "cases": []}', "not a whole result of `onnxdbg diff`"),
        (b'{"format": 9}', "newer"),
        (b"PK\x03\x04", "damaged"),
    ],
)
def test_a_bad_accepted_report_is_refused_before_the_search(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a").write_bytes(content)
    with pytest.raises(onnxdbg.OnnxdbgError, match=cause):
        assert_matches("no-such-model.onnx", accept=tmp_path / "a")


def outcomes(path):
    root = ElementTree.parse(path).getroot()
    assert int(root.get("failures")) == len(root.findall(".//failure"))
    assert set(root.attrib) == {"name", "tests", "failures", "errors"}  # as in the schema
    return {case.get("name"): [child.tag for child in case] for case in root.iter("testcase")}


def test_the_command_gates_a_build(command, tmp_path):
    onnx.save(onnx.parser.parse_model(FAULTY), tmp_path / "m.onnx")
    diff = ("diff", "m.onnx", "--target", "ort", "--shape", "x=3x5")
    status, printed, _ = command(*diff, "--json", "--junit", "r.xml", "--save", "r.onnxdbg")
    (tmp_path / "known.json").write_text(printed, "utf-8")
    assert status == 1 and "x int64[3,5]" in printed
    assert list(outcomes("r.xml").values()) == [["failure"], [], []]

    status, printed, _ = command(*diff, "--accept", "known.json", "--junit", "r.xml")
    assert status == 0 and printed.endswith("The gate passes.\n  Accepted: 1 finding.\n")
    assert list(outcomes("r.xml").values()) == [["skipped"], [], []]

    status, printed, said = command(*diff, "--accept", "r.onnxdbg", "--max-error", "0.01", "--json")
    assert (status, json.loads(printed)["findings"][-1]["kind"]) == (1, "accuracy")
    assert "New: The whole model" in said

    status, printed, _ = command(*diff, "--accept", "r.onnxdbg", "--option", "optimize=false")
    assert status == 0 and "now gone" in printed
    assert command(*diff, "--budget", "0", "--min-coverage", "0", "--junit", "r.xml")[0] == 3
    assert outcomes("r.xml")["final outputs"] == ["failure"]
    assert command(*diff, "--min-coverage", "80")[0] == 2


FAULTY = """<ir_version: 10, opset_import: ["" : 18]>
g (int64[N,M] x) => (int64[N,M] y) <int64 one = {1}, int64 three = {3}> {
    d = Add(x, three)  r = Div(one, d)  y = Mul(r, d)
}"""


def test_show_prints_what_diff_printed_and_writes_its_files(command, earlier, tmp_path):
    earlier.save("r.onnxdbg")
    status, printed, _ = command("show", "r.onnxdbg")
    assert status == 1 and printed.startswith(str(earlier).rpartition("\n\n")[0])  # all but the closing hints
    status, printed, _ = command("show", "r.onnxdbg", "--json", "--html", "r.html", "--reproduce", "bug")
    assert (status, json.loads(printed)) == (1, earlier.to_dict())
    assert (tmp_path / "r.html").is_file() and (tmp_path / "bug/model.onnx").is_file()


def test_junit_holds_any_name(command, earlier):
    finding = dataclasses.replace(earlier.first, nodes=["<a>\x1b\x00&"], message="]]>\x07")
    dataclasses.replace(earlier, findings=[finding]).save("r.onnxdbg")
    command("show", "r.onnxdbg", "--junit", "r.xml")
    assert next(iter(outcomes("r.xml"))).startswith(r"<a>\x1b\x00&")


def test_conformance_accepts_each_case_as_it_failed(command, tmp_path):
    source = """
import onnxruntime

def run(model, feeds, wrong=("Neg",)):
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    return [value + 1 if model.graph.node[-1].op_type in wrong else value for value in outputs]

def moved(model, feeds):
    return run(model, feeds, ("Sign",))
"""
    (tmp_path / "gated_converter.py").write_text(source, "utf-8")
    sweep = ("conformance", "--op", "Neg", "--op", "Sign", "--junit", "r.xml", "--target")
    status, printed, _ = command(*sweep, "gated_converter:run", "--json")
    (tmp_path / "known.json").write_text(printed, "utf-8")
    assert (status, outcomes("r.xml")["test_neg"]) == (1, ["failure"])
    assert command(*sweep, "gated_converter:run", "--accept", "known.json")[0] == 0
    assert command(*sweep, "gated_converter:run", "--write-accepted", "known.json")[0] == 0
    assert command(*sweep, "gated_converter:run", "--accept", "known.json")[0] == 0
    status, printed, _ = command(*sweep, "gated_converter:moved", "--accept", "known.json")
    assert status == 1 and "New on moved: test_sign" in printed and "now gone on moved: test_neg" in printed
