"""Nothing that is allowed in one place hides a fault in another, and a target's habits are not blamed on nodes."""

import numpy as np
import onnx
import pytest
from planting import Planted, X, blamed, chain, on_onnxruntime
from support import parse

import onnxdbg

RNG = np.random.default_rng(2)
MATRIX = RNG.standard_normal((8, 64)).astype(np.float32)


def editing(edit, run=on_onnxruntime):
    """A converter that calls `edit(node, the tensors that are outputs)` on each node first."""

    def target(model, feeds):
        for node in model.graph.node:
            edit(node, {output.name for output in model.graph.output})
        return run(model, feeds)

    return target


def on_evaluator(model, feeds):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model).run(None, feeds)


def test_a_fusion_with_a_tolerated_member_is_found():
    model = parse(
        "g (float[3,4] x) => (float[3,4] y) <float k={12}> {a=Sub(x,k) [s] s=Sigmoid(a) [b] y=Add(s,x)}"
    )

    def target(model, feeds):
        if "s" not in feeds and all(output.name != "s" for output in model.graph.output):
            for node in model.graph.node:
                node.op_type = "Sub" if node.name == "b" else node.op_type
        return on_evaluator(model, feeds)

    assert blamed(onnxdbg.diff(model, X, target)) == [("values", ["s", "b"])]


def test_a_large_offset_excuses_neither_another_branch_nor_a_wrong_normalization():
    model = parse("""g (float[3,4] x) => (float[3,4] y, float[3,4] w) <float k={1500}, float[4] g={1,1,1,1}> {
        z=Add(x,k) [norm] w=LayerNormalization(z,g) [a] a=Abs(x) [b] b=Sin(a) y=Neg(b)}""")
    assert blamed(onnxdbg.diff(model, X, Planted({"b": ("fusion", "a")}))) == [("values", ["a", "b"])]
    assert blamed(onnxdbg.diff(model, X, Planted({"norm": "values"}))) == [("values", ["norm"])]


def test_an_outlier_does_not_hide_a_fault_that_reaches_the_output():
    def wrong_slope(node, outputs):
        for attribute in node.attribute:
            attribute.f = 0.3

    model = parse("g (float[8,64] x) => (float[8,64] y) {[leaky] t=LeakyRelu<alpha=0.1>(x) y=Tanh(t)}")
    x = MATRIX.copy()
    x[0, 0] = 1e7
    assert "leaky" in onnxdbg.diff(model, x, editing(wrong_slope)).first.nodes


def test_a_random_operator_in_a_function_does_not_hide_its_neighbour():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[3,4] x) => (float[3,4] y) {[call] y=local.F(x)}
        <domain: "local", opset_import: ["" : 18]> F (p) => (q) {r=RandomNormalLike(p) [t] t=Tanh(p) q=Add(t,r)}""")
    assert blamed(onnxdbg.diff(model, X, Planted({"t": "values"}))) == [("values", ["call/t"])]


def test_dropout_is_random_only_in_training():
    model = parse("g (float[3,4] x, bool on) => (float[3,4] y) <float r={0.5}> {[d] y=Dropout(x,r,on)}")
    assert blamed(onnxdbg.diff(model, [X["x"], False], Planted({"d": "values"}))) == [("values", ["d"])]
    assert onnxdbg.diff(model, [X["x"], True], "ort").step("d").verdict == "tolerated"


def test_a_wrong_output_that_no_node_computes_is_a_finding():
    def target(model, feeds):
        return [
            y + (o.name == "x") for o, y in zip(model.graph.output, on_onnxruntime(model, feeds), strict=True)
        ]

    report = onnxdbg.diff(parse("g (float[3,4] x) => (float[3,4] y, float[3,4] x) {y=Abs(x)}"), X, target)
    assert (blamed(report), report.first.tensor) == ([("values", [])], "x")


def test_a_target_that_spoils_all_it_returns_gives_one_finding():
    report = onnxdbg.diff(chain(5), X, lambda m, feeds: [y.astype(float) for y in on_onnxruntime(m, feeds)])
    assert blamed(report) == [("dtype", ["n4"])]


def test_a_target_that_mixes_up_several_outputs_is_right_with_one():
    assert not onnxdbg.diff(chain(5), X, lambda model, feeds: on_onnxruntime(model, feeds)[::-1]).findings


def test_a_converter_that_needs_the_sizes_of_its_outputs():
    def target(model, feeds):
        if not all(d.dim_value for output in model.graph.output for d in output.type.tensor_type.shape.dim):
            raise ValueError("static outputs only")
        return Planted({"n3": "error"})(model, feeds)

    assert blamed(onnxdbg.diff(chain(6), X, target)) == [("error", ["n3"])]


def test_a_failure_that_only_our_cuts_meet_is_no_finding():
    report = onnxdbg.diff(chain(6), X, lambda model, feeds: Planted({"n3": "values"})(model, feeds)[:1])
    assert blamed(report) == [("values", ["n3"])]


def test_a_second_consumer_is_not_part_of_a_fusion():
    model = parse("g (float[3,4] x) => (float[3,4] y) {[a] a=Abs(x) [b] b=Sin(a) c=Cos(a) y=Add(b,c)}")
    assert blamed(onnxdbg.diff(model, X, Planted({"b": ("fusion", "a")}))) == [("values", ["a", "b"])]


def test_a_fault_of_every_second_run_is_pinned(tmp_path):
    def target(model, feeds):
        tally = tmp_path / "tally"
        even = not tally.exists() or tally.stat().st_size % 2 == 0
        return Planted({"n3": "values"} if even else {}, tally)(model, feeds)

    report = onnxdbg.diff(chain(6), X, target)
    assert blamed(report) == [("values", ["n3"])]
    assert "changes between runs" in report.first.message


def test_a_word_that_the_older_opset_lacks_is_not_lowered():
    text = 'g (float[2] x, int64[2] i) => (float[2] y) {y=ScatterElements<reduction="%s">(x,i,x)}'
    assert onnxdbg.diff(parse(text % "add", 29), [[1, 2], [0, 0]], "evaluator").ok
    with pytest.raises(onnxdbg.OnnxdbgError, match="ScatterElements"):
        onnxdbg.diff(parse(text % "mean", 29), [[1, 2], [0, 0]], "evaluator")


def test_a_converter_that_takes_its_inputs_by_position():
    def target(model, feeds):
        by_position = dict(zip((value.name for value in model.graph.input), feeds.values(), strict=True))
        return Planted({"sub": "values"})(model, by_position)

    model = parse("g (float[3,4] x, float[3,4] z) => (float[3,4] y) {a=Div(z,x) [sub] y=Sub(z,a)}")
    assert blamed(onnxdbg.diff(model, {"z": X["x"] + 1, "x": X["x"]}, target)) == [("values", ["sub"])]


def test_a_half_precision_branch_does_not_widen_the_limit_of_another():
    def target(model, feeds):
        fused = "a" not in feeds and all(output.name != "a" for output in model.graph.output)
        return Planted({"b": "slight"} if fused else {})(model, feeds)

    model = parse("""g (float[3,4] x) => (float[3,4] y, float16[3,4] h) {
        [a] a=Abs(x) [b] y=Sin(a) h=Cast<to=10>(x)}""")
    assert blamed(onnxdbg.diff(model, X, target)) == [("values", ["a", "b"])]


def test_a_fusion_that_spoils_text_is_found():
    model = parse("g (float[3,4] x) => (string[3,4] y) {[a] a=Abs(x) [b] b=Sin(a) y=Cast<to=8>(b)}")
    assert blamed(onnxdbg.diff(model, X, Planted({"b": ("fusion", "a")}))) == [("values", ["a", "b"])]


def test_a_model_without_nodes():
    def refuses(model, feeds):
        raise RuntimeError("an empty graph")

    model = parse("g (float[3,4] x) => (float[3,4] x) {}")
    assert onnxdbg.diff(model, X, "ort").ok
    assert blamed(onnxdbg.diff(model, X, refuses)) == [("error", [])]
