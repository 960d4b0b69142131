"""A finding is true of the user's model, and one cause is told once."""

import sys

import numpy as np
import onnx
import pytest
from interpreting import Interpreter
from planting import Planted, X, blamed, chain, on_onnxruntime
from support import OPENVINO, parse, python_with

import onnxdbg
from onnxdbg import targets

RNG = np.random.default_rng(3)


def test_a_target_that_runs_only_the_whole_model_blames_no_node():
    def compiled(wrong):
        return lambda model, feeds: [np.cos(np.abs(-np.sin(feeds["x"]))) + wrong]

    report = onnxdbg.diff(chain(4), X, compiled(np.float32(1)))
    assert blamed(report) == [("values", [])]
    assert "only the whole model" in report.first.message
    report = onnxdbg.diff(chain(4), X, compiled(np.float32(0)))
    assert (report.status, report.coverage) == ("inconclusive", 0)


@pytest.mark.parametrize("trouble", ["error", "values"])
def test_value_info_is_one_finding_and_hides_no_other(trouble):
    def target(model, feeds):
        if model.graph.value_info and trouble == "error":
            raise ValueError("cannot unify the declared sizes")
        shift = np.float32(bool(model.graph.value_info))
        return [y + shift for y in Planted({"n4": "values"})(model, feeds)]

    model = onnx.shape_inference.infer_shapes(chain(6))
    report = onnxdbg.diff(model, X, target)
    assert blamed(report) == [(trouble, []), ("values", ["n4"])]
    assert "del model.graph.value_info[:]" in report.first.message
    del model.graph.value_info[:]
    assert blamed(onnxdbg.diff(model, X, target)) == [("values", ["n4"])]


def test_an_error_that_breaks_the_worker_is_told_once():
    def target(model, feeds):
        sys.broken = getattr(sys, "broken", False) or any(node.op_type == "Abs" for node in model.graph.node)
        if sys.broken:
            raise RuntimeError("an illegal memory access was encountered")
        return on_onnxruntime(model, feeds)

    assert blamed(onnxdbg.diff(chain(4), X, target)) == [("error", ["n2"])]
    assert onnxdbg.diff(chain(2), X, target).ok


def test_victims_that_the_message_lists_are_not_blamed():
    def target(model, feeds):
        ops = [node.op_type for node in model.graph.node]
        if "Neg" in ops:
            also = (
                " -- Cos has an operand whose element type was never deduced"
                if "Cos" in ops
                else ". Giving up"
            )
            raise RuntimeError(f"conversion stopped: Neg needs rank one{also}")
        return on_onnxruntime(model, feeds)

    report = onnxdbg.diff(chain(4), X, target)
    assert blamed(report) == [("error", ["n1"])]
    assert "together with" not in report.first.message


def test_an_empty_constant_is_not_blamed_for_being_exposed():
    model = parse("""g (float[1,1,2,2] x) => (float[1,1,4,4] y) <float[4] scales={1,1,2,2}> {
        roi=Constant<value=float[0] {}>() y=Resize<mode="nearest">(x,roi,scales)}""")
    target = targets.OpenVINO(INFERENCE_PRECISION_HINT="f32", python=python_with(OPENVINO))
    assert onnxdbg.diff(model, np.float32([[[[1, 2], [3, 4]]]]), target).ok


def test_two_modes_of_one_operator_are_two_faults():
    model = parse("""g (float[1,1,2,2] x) => (float[1,1,4,4] a, float[1,1,4,4] b, float[1,1,4,4] c)
        <float[4] s={1,1,2,2}> {
        [a] a=Resize<nearest_mode="ceil">(x,"",s) [b] b=Resize<nearest_mode="ceil", mode="nearest">(x,"",s)
        [c] c=Resize<mode="linear", coordinate_transformation_mode="align_corners">(x,"",s)}""")
    report = onnxdbg.diff(model, np.float32([[[[1, 2], [3, 4]]]]), Planted(dict.fromkeys("abc", "values")))
    assert "2 faults at 3 places" in str(report)


def test_the_headline_doubts_a_reference_that_the_evidence_is_against():
    model = parse("g (float[3,4] x) => (float[3,4] y) {[n] y=Sin(x)}")
    assert "1 fault" not in str(onnxdbg.diff(model, X, "ort", reference=Planted({"n": "values"})))
    assert "1 fault" in str(onnxdbg.diff(model, X, Planted({"n": "values"})))


@pytest.mark.parametrize("op", ["Less(q,half)", "ArgMax<axis=1>(q)"])
def test_the_float16_reference_is_consistent_with_itself(op):
    output = "bool[?,?]" if op.startswith("Less") else "int64[?,?]"
    model = parse(
        f"g (float16[2048,32] x, float16[32,32] w, float16 half) => ({output} y) {{p=MatMul(x,w) q=Add(p,x) y={op}}}"
    )
    x, w = (RNG.standard_normal(shape).astype("f2") for shape in ((2048, 32), (32, 32)))
    report = onnxdbg.diff(model, [x, w, np.float16(0.5)], "ort")
    assert report.ok, report
    np.testing.assert_array_equal(report.tensor("q").expected, report.tensor("p").expected + x)


def test_a_float16_cast_that_clamps_is_a_fault():
    model = parse("g (float[2] x) => (float16[2] y) {[cast] y=Cast<to=10>(x)}")
    target = Interpreter([("y", lambda value, run: value.clip(-65504, 65504))])
    assert blamed(onnxdbg.diff(model, np.float32([1e6, 2]), target)) == [("nonfinite", ["cast"])]


@pytest.mark.parametrize(("after", "culprits"), [(None, ["n3"]), ("Abs", ["n2", "n3"])])
def test_a_producer_is_blamed_only_if_no_other_would_do(after, culprits):
    def target(model, feeds):
        producers = {node.output[0]: node.op_type for node in model.graph.node}
        cosines = [node for node in model.graph.node if node.op_type == "Cos" and node.input[0] in producers]
        wrong = [node.name for node in cosines if after in (None, producers[node.input[0]])]
        return Planted(dict.fromkeys(wrong, "values"))(model, feeds)

    assert blamed(onnxdbg.diff(chain(6), X, target)) == [("values", culprits)]


@pytest.mark.parametrize("faults", [{}, {"b": ("fusion", "a")}, {"c": ("fusion", "b")}])
def test_a_failure_that_our_cut_makes_is_avoided_and_hides_no_fusion(faults):
    model = parse("""g (float[3,4] x, float[2] big) => (int32[2] i, float[3,4] y) {
        [cast] i = Cast<to=6>(big)  [a] s = Sin(x)  [b] t = Neg(s)  [c] y = Cos(t) }""")

    def target(model, feeds):
        names, outputs = (
            {node.name for node in model.graph.node},
            {value.name for value in model.graph.output},
        )
        if names == {"a", "b", "c"} and outputs == {"y"}:
            raise RuntimeError("a fault that only a cut has")
        results = Planted(faults)(model, feeds)
        return [
            np.where(y < 0, 7, y) if y.dtype == np.int32 else y for y in results
        ]  # out of range, so allowed

    report = onnxdbg.diff(model, X | {"big": np.float32([1, -1e20])}, target, max_error=None)
    assert [finding.nodes for finding in report.findings] == [[a, b] for b, (_, a) in faults.items()]
    assert report.ok == (not faults), report


def grossly_after_both_and_slightly_after_one(model, feeds):
    names = {node.name for node in model.graph.node}
    fault = "values" if {"far", "near"} <= names else "slight" if "near" in names else None
    return Planted({"last": fault})(model, feeds)


def test_a_slight_fault_of_the_cut_does_not_replace_the_gross_one_of_the_model():
    model = parse("g (float[3,4] x) => (float[3,4] y) {[far] a=Sin(x) [near] b=Cos(a) [last] y=Tanh(b)}")
    report = onnxdbg.diff(model, None, grossly_after_both_and_slightly_after_one)
    assert [finding.nodes for finding in report.findings] == [["far", "near", "last"]], report


@pytest.mark.parametrize("also", [{}, {"after": "values"}])
def test_a_scatter_that_corrupts_its_worker_gets_no_other_node_blamed(also):
    def corrupting(model, feeds):
        if any(node.op_type == "ScatterND" for node in model.graph.node):
            sys.is_corrupt = True
        damage = {"before": "values", "after": "values"} if getattr(sys, "is_corrupt", False) else {}
        return Planted({"scatter": "values", **also, **damage})(model, feeds)

    model = parse("""g (float[3,4] x) => (float[3,4] y) <int64[1,1] i = {-1}, float[1,4] u = {1, 2, 3, 4}> {
        [before] r = Neg(x)  [scatter] s = ScatterND(r, i, u)  [after] y = Tanh(s) }""")
    report = onnxdbg.diff(model, X, corrupting)
    assert blamed(report) == [("values", [name]) for name in ("scatter", *also)], report
