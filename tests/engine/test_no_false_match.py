"""Faults that are small in a norm, or lie behind something random or inside a body. See also tests/tolerance."""

import numpy as np
import onnx
import pytest
from interpreting import Interpreter
from planting import blamed, on_onnxruntime
from support import parse

import onnxdbg

RNG = np.random.default_rng(4)


def floats(*shape, dtype="f4"):
    return RNG.standard_normal(shape).astype(dtype)


def changing(name, change, precision="float32"):
    return Interpreter([(name, lambda value, run: change(value))], precision)


@pytest.mark.parametrize(
    ("element", "dtype", "precision"), [("float16", "f2", "float32"), ("float", "f4", "float16")]
)
def test_a_node_that_only_moves_data_is_compared_element_by_element(element, dtype, precision, tmp_path):
    model = parse(
        f"g ({element}[4] b, {element}[80] s) => ({element}[84] y) {{[join] y=Concat<axis=0>(b,s)}}"
    )
    inputs = [np.full(4, 600.1, dtype), np.full(80, 0.03, dtype)]
    assert onnxdbg.diff(model, inputs, changing("y", lambda y: y.astype("f2"), precision)).ok
    report = onnxdbg.diff(model, inputs, changing("y", lambda y: y * (y > 1), precision))
    assert blamed(report) == [("values", ["join"])]


@pytest.mark.parametrize(("last", "status"), [("Softmax", "match"), ("Identity", "diverged")])
def test_very_negative_values_are_a_mask_only_before_a_softmax(last, status):
    model = parse(f"g (float[4] x) => (float[4] y) {{[neg] t=Neg(x) y={last}(t)}}")
    target = changing("t", lambda t: np.where(t < -1e5, -np.inf, t))
    assert onnxdbg.diff(model, np.float32([1e9, 1e9, 2, 3]), target).status == status


def test_every_code_one_up_is_no_rounding():
    model = parse("g (float16[256] x, float16 s) => (uint8[256] y) {[q] y=QuantizeLinear(x,s)}", 21)
    report = onnxdbg.diff(
        model, [abs(floats(256, dtype="f2")), np.float16(0.25)], changing("y", lambda y: y + 1)
    )
    assert blamed(report) == [("values", ["q"])]


def test_a_large_offset_does_not_excuse_a_mean_that_is_not_subtracted():
    model = parse("g (float[4,64] x, float[64] s) => (float[4,64] y) {[norm] y=LayerNormalization(x,s)}")
    rms = Interpreter(
        [("y", lambda y, run: run.values["x"] / np.sqrt((run.values["x"] ** 2).mean(1, keepdims=True)))]
    )
    assert blamed(onnxdbg.diff(model, [floats(4, 64) + 3000, np.ones(64, "f4")], rms)) == [
        ("values", ["norm"])
    ]


def test_an_allowance_that_cannot_be_retested_leaves_the_node_unchecked():
    def target(model, feeds):
        if feeds["x"].max() > 0:
            raise ValueError("out of the calibrated range")
        return [y * 2 for y in on_onnxruntime(model, feeds)]

    report = onnxdbg.diff(
        parse("g (float[4] x) => (float[4] y) {[n] y=Sigmoid(x)}"), np.full(4, -16, "f4"), target
    )
    assert (report.status, report.step("n").verdict) == ("inconclusive", "unchecked")


def test_a_fault_in_a_function_that_does_not_reach_its_outputs():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[3,4] x) => (int64[3,1] y) {[call] y=local.F(x)}
        <domain: "local", opset_import: ["" : 18]> F (p) => (q) {[exp] t=Exp(p) q=ArgMax<axis=1>(t)}""")
    assert blamed(onnxdbg.diff(model, floats(3, 4), changing("t", lambda t: 2 * t))) == [
        ("values", ["call/exp"])
    ]


def editing_bodies(edit):
    def target(model, feeds):
        for node in model.graph.node:
            edit(node)
            for inner in (inner for attribute in node.attribute for inner in attribute.g.node):
                edit(inner)
        return on_onnxruntime(model, feeds)

    return target


@pytest.mark.parametrize("condition", [True, False])
def test_a_random_node_in_one_branch_does_not_excuse_the_if(condition):
    model = parse("""g (float[8] x, bool c) => (float[8] y) {[if] y=If(c) <
        then_branch = a () => (float[8] v) {v=Relu(x)},
        else_branch = b () => (float[8] u) {r=RandomNormalLike(x) u=Add(x,r)}>}""")

    def swap(node):
        if node.op_type == "If":
            node.attribute[0].name, node.attribute[1].name = node.attribute[1].name, node.attribute[0].name

    assert onnxdbg.diff(model, [floats(8), condition], "ort").ok
    assert blamed(onnxdbg.diff(model, [floats(8), condition], editing_bodies(swap))) == [("values", ["if"])]


@pytest.mark.parametrize(("draw", "status"), [("RandomUniformLike", "match"), ("Bernoulli", "inconclusive")])
def test_noise_in_a_loop_hides_no_fault_of_a_later_iteration(draw, status):
    model = parse(f"""g (float[8] x, float[7,8] table) => (float[8] y) <int64 n={{5}}, bool go={{1}}> {{
        [loop] y=Loop(n,go,x) <body = b (int64 i, bool c, float[8] s) => (bool d, float[8] t) {{d=Identity(c)
            [index] j=Abs(i) e=Gather(table,j) p=Sigmoid(s) r={draw}(p) a=Add(s,e) t=Add(a,r)}}>}}""")

    def negate(node):
        node.op_type = "Neg" if node.op_type == "Abs" else node.op_type

    inputs = [floats(8), floats(7, 8)]
    assert onnxdbg.diff(model, inputs, "ort").status == status
    assert blamed(onnxdbg.diff(model, inputs, editing_bodies(negate))) == [("values", ["loop/body/index"])]


def first_lines(report):
    return " ".join(str(report).splitlines()[:5])


def test_a_match_with_outputs_far_apart_says_so_first_with_the_measured_cause():
    model = parse("g (float[3] x) => (float[3] y) {[cast] c=Cast<to=3>(x) y=Cast<to=1>(c)}")
    target = Interpreter([("c", lambda c, run: run.values["x"].clip(-128, 127))])
    assert blamed(onnxdbg.diff(model, np.float32([300, 1, 2]), target)) == [("accuracy", [])]
    report = onnxdbg.diff(model, np.float32([300, 1, 2]), target, max_error=None)
    assert report.ok
    assert all(part in first_lines(report) for part in ('"y" differs by', "cast (Cast)", "the error is 0"))


def test_a_match_that_holds_nan_says_so_first():
    model = parse("g (float[3] x) => (float[3] y) {a=Neg(x) [root] b=Sqrt(a) y=Sin(b)}")
    assert "NaN or infinity on the reference too, starting at root (Sqrt)" in first_lines(
        onnxdbg.diff(model, np.float32([1, -2, 3]), "ort")
    )
    assert not onnxdbg.diff(model, np.float32([-1, -2, -3]), "ort").notes
