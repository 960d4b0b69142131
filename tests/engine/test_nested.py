"""Nodes inside If, Loop, Scan and local functions."""

import numpy as np
import onnx
import pytest
from planting import Planted, blamed, on_onnxruntime
from support import parse

import onnxdbg

X = np.float32([0.5, -1, 2])
BRANCHES = parse("""g (bool c, float[3] x) => (float[3] y) {
    [pre] a=Sin(x)
    [if] b=If(c) <then_branch = t () => (float[3] p) {[exp] e=Exp(a) [neg] p=Neg(e)},
                  else_branch = f () => (float[3] q) {[cos] q=Cos(a)}>
    [post] y=Tanh(b)}""")
LOOP = parse("""g (float[3] x) => (float[3] y) <int64 n={5}, float one={1}> {
    [loop] y=Loop(n,"",x) <body = b (int64 i, bool c, float[3] s) => (bool d, float[3] t) {
        [go] d=Identity(c) [less] u=Sub(s,one) [abs] w=Abs(u) [half] t=Min(u,w)}>}""")
SCAN = parse("""g (float s, float[3] x) => (float e, float[3] y) {
    [scan] e,y=Scan(s,x) <num_scan_inputs=1, body = b (float a, float r) => (float t, float o) {
        [add] t=Add(a,r) [sin] o=Sin(t)}>}""")
FUNCTIONS = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
    g (float[3] x) => (float[3] y) {[first] a=local.Outer<slope=0.5>(x) [last] y=Neg(a)}
    <domain: "local", opset_import: ["" : 18, "local" : 1]>
    Outer <slope> (p) => (q) {[leaky] r=LeakyRelu<alpha: float = @slope>(p) [call] q=local.Inner(r)}
    <domain: "local", opset_import: ["" : 18]>
    Inner (u) => (v) {[sin] v=Sin(u)}""")


def test_a_branch_that_was_not_taken_is_unchecked_and_costs_no_coverage():
    report = onnxdbg.diff(BRANCHES, [True, X], "ort")
    assert {step.node: step.verdict for step in report.steps} == {
        "pre": "match",
        "if": "match",
        "if/then_branch/exp": "match",
        "if/then_branch/neg": "match",
        "if/else_branch/cos": "unchecked",
        "post": "match",
    }
    assert (report.status, report.coverage) == ("match", 1)
    np.testing.assert_allclose(
        report.step("if/then_branch/exp").outputs[0].actual, np.exp(np.sin(X)), rtol=1e-6
    )


@pytest.mark.parametrize("kind", ["values", "error", "unsupported"])
@pytest.mark.parametrize(
    ("model", "inputs", "path"),
    [
        (BRANCHES, [True, X], "if/then_branch/exp"),
        (LOOP, X, "loop/body/less"),
        (SCAN, [np.float32(1), X], "scan/body/sin"),
        (FUNCTIONS, X, "first/call/sin"),
    ],
)
def test_the_inner_node_is_blamed_and_not_its_container(model, inputs, path, kind):
    report = onnxdbg.diff(model, inputs, Planted({path.split("/")[-1]: kind}))
    assert blamed(report) == [(kind, [path])]
    assert report.step(path.split("/")[0]).verdict == "inherited"


def test_a_refusal_in_the_other_branch_is_still_pinned():
    report = onnxdbg.diff(BRANCHES, [True, X], Planted({"cos": "error"}))
    assert blamed(report) == [("error", ["if/else_branch/cos"])]


def test_samples_cover_both_branches_and_the_finding_names_its_sample():
    report = onnxdbg.diff(BRANCHES, [{"c": True, "x": X}, {"c": False, "x": X}], Planted({"cos": "values"}))
    assert blamed(report) == [("values", ["if/else_branch/cos"])]
    assert report.first.sample == 1
    assert report.step("if/then_branch/exp").verdict == "match"


def test_a_fault_in_a_later_pass_names_its_iteration():
    def min_is_max(model, feeds):
        graphs = [model.graph, *(a.g for node in model.graph.node for a in node.attribute if a.HasField("g"))]
        for node in (node for graph in graphs for node in graph.node if node.op_type == "Min"):
            node.op_type = "Max"
        return on_onnxruntime(model, feeds)

    report = onnxdbg.diff(LOOP, np.float32([2.5, 7, 9]), min_is_max)
    assert blamed(report) == [("values", ["loop/body/half"])]
    assert report.first.iteration == 2


def test_a_container_that_is_itself_at_fault_is_blamed():
    assert blamed(onnxdbg.diff(LOOP, X, Planted({"loop": "values"}))) == [("values", ["loop"])]
    assert blamed(onnxdbg.diff(LOOP, X, Planted({"loop": "unsupported"}))) == [("unsupported", ["loop"])]
