"""OpenCV, MNN, IREE and tract. tests/engine/test_cases.py has a real fault of each."""

import subprocess
import sys

import numpy as np
import onnx
import onnx.reference
import pytest
import support
from support import parse

import onnxdbg
from onnxdbg.targets import ORT, Tract
from onnxdbg.targets.iree import raise_opset
from onnxdbg.worker.target import Symptom

X = np.random.default_rng(0).standard_normal((1, 4, 4, 4), "f")


@pytest.mark.parametrize("kind", ["OpenCV", "MNN", "IREE", "Tract"])
def test_each_dtype_comes_back_as_declared(kind, make, run, run_code):
    model = parse(
        """g (int8[2] a, uint8[2] b, bool[2] c, double[2] d, float16[2] e, int64[2] f)
        => (int8[?] g, uint8[?] h, bool[?] i, double[?] j, float16[?] k, int64[?] l)
        { g = Identity(a) h = Identity(b) i = Not(c) j = Neg(d) k = Neg(e) l = Add(f, f) }""",
        opset=17,
    )
    values = ([-3, 4], [200, 4], [True, False], [1.5, 2], [1.5, 2], [7, -8])
    feeds = dict(zip("abcdef", map(np.array, values, ("i1", "u1", "?", "f8", "f2", "i8")), strict=True))
    results = ([-3, 4], [200, 4], [False, True], [-1.5, -2], [-1.5, -2], [14, -16])
    wanted = [(result, value.dtype.name) for result, value in zip(results, feeds.values(), strict=True)]
    assert [(y.tolist(), y.dtype.name) for y in run(make(kind), model, feeds).arrays.values()] == wanted
    assert run_code(make(kind), model, feeds) == wanted


@pytest.mark.parametrize("kind", ["OpenCV", "MNN", "IREE", "Tract"])
def test_an_unknown_operator_is_unsupported_and_named(kind, make, run):
    model = parse("g (float[1,4,4,4] x) => (float[1,4,4,4] y) { y = com.example.Abacus(x) }", opset=17)
    model.opset_import.add(domain="com.example", version=1)
    failure = run(make(kind), model, {"x": X}).failure
    assert (failure.kind, "Abacus" in failure.message) == ("unsupported", True), failure.message


@pytest.mark.parametrize("kind", ["OpenCV", "MNN"])
def test_a_tensor_that_a_fusion_would_swallow_is_still_compared(kind, make):
    model = parse(
        """g (float[1,4,4,4] x, float[1,4,4,4] z) => (float[1,4,4,4] y) <float[4,4] w = {%s}, float[4] b = {1,2,3,4}>
        { a = Add(x, z) r = Relu(a) m = MatMul(r, w) y = Add(m, b) }""".replace("%s", ",".join("12" * 8)),
        opset=17,
    )
    report = onnxdbg.diff(model, [X, X], make(kind))
    assert (report.status, report.notes) == ("match", [])
    assert all(step.outputs[0].actual is not None for step in report.steps)


def test_mnn_says_its_habit_once_and_never_loads_the_wrapper_that_reports_usage(make):
    model = parse(
        "g (float[1,4,4,4] x) => (int64[4] y) { s = Shape(x) t = Add(s, s) y = Mul(t, s) }", opset=17
    )
    report = onnxdbg.diff(model, [X], make("MNN"))
    assert (report.status, sum("int64 tensor as int32" in note for note in report.notes)) == ("match", 1)
    code = """import sys, onnxdbg
onnxdbg.targets.MNN(["--optimizeLevel", "1"]).load()
sys.exit(any(name.startswith("MNN.tools") for name in sys.modules))"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_a_fast_convolution_is_rounding_but_a_slightly_wrong_one_is_not(make):
    model = parse(
        "g (float[1,64,56,56] x) => (float[1,64,56,56] y) { [conv] y = Conv<pads=[1,1,1,1]>(x, w) }", 17
    )
    weight = np.random.default_rng(0).standard_normal((64, 64, 3, 3), "f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    target = make("MNN")
    assert onnxdbg.diff(model, None, target).status == "match"

    class Spoilt(type(target)):
        def run(self, job):
            return [y * np.float32(1.002) for y in super().run(job)]

    assert onnxdbg.diff(model, None, Spoilt()).status == "diverged"


def test_iree_raises_an_old_opset_only_if_it_must_and_says_so(make, run, run_code):
    model = parse("g (float[1,4,4,4] x) => (float[1,1,4,4,4] y) { y = Unsqueeze<axes=[0]>(x) }", opset=11)
    assert run(make("IREE"), model, {"x": X}).help == ["opset raised from 11 to 17"]
    assert run_code(make("IREE"), model, {"x": X}) == [(X[None].tolist(), "float32")]
    assert run(make("IREE", opset=None), model, {"x": X}).failure.kind == "unsupported"
    taken = run(
        make("IREE"), parse("g (float[n,4,4,4] x) => (float[n,4,4,4] y) { y = Neg(x) }", 11), {"x": X}
    )
    assert (taken.failure, taken.help, taken.fixed_shapes) == (None, [], {"x": [1, 4, 4, 4]})


@pytest.mark.parametrize(
    ("opset", "node", "scales", "is_raised"),
    [
        (10, "Resize(x, s)", "1,1,0.6,0.8", True),
        (10, "Resize(x, s)", "1,1,1.7,2.5", True),
        (10, 'Resize<mode="linear">(x, s)', "1,1,0.6,2", True),
        (9, 'Upsample<mode="linear">(x, s)', "1,1,2,2", True),
        (9, "Upsample(x, s)", "1,1,1.7,2.5", True),
        (10, "Resize(x, s)", "1,1,0.6,1.7", False),
        (11, "Hardmax(x)", "1,1,1,1", False),
        (11, "Softmax(x)", "1,1,1,1", True),
    ],
)
def test_a_raised_model_means_what_it_did(opset, node, scales, is_raised):
    model = parse(
        f"g (float[1,4,4,4] x) => (float[?,?,?,?] y) <float[4] s = {{{scales}}}> {{ y = {node} }}", opset
    )
    (before,) = ORT()(model, {"x": X})
    assert bool(raise_opset(model, 17)) == is_raised
    np.testing.assert_allclose(ORT()(model, {"x": X})[0], before, atol=1e-6)


def test_iree_overflows_in_float64_as_it_does_for_its_users_and_its_flag_cures_that(make):
    model = parse(
        "g (float[2] x) => (float[2] y) { d = Cast<to=11>(x) [square] s = Mul(d, d) q = Div(s, d) y = Cast<to=1>(q) }",
        17,
    )
    assert onnxdbg.diff(model, [np.array([3, 0.7], "f")], make("IREE")).ok
    large = [np.array([1e30, 2], "f")]
    assert "square" in onnxdbg.diff(model, large, make("IREE")).first.nodes
    (setting,) = make("IREE").options_to_try(Symptom("nonfinite", None, "float32", ["Mul"], []))
    assert onnxdbg.diff(model, large, make("IREE", **setting.options)).ok


def test_iree_says_that_it_needs_its_flag_to_return_float64(make, run):
    model = parse("g (double[1] x) => (double[1] y) { y = Mul(x, x) }", 17)
    outcome = run(make("IREE"), model, {"x": np.array([1e30])})
    assert outcome.arrays["y"] == pytest.approx(1e60) and "demote-f64-to-f32=false" in outcome.help[0]


def test_tract_loses_symbolic_sizes_only_if_it_refuses_them(make, run, run_code):
    text = "g (float[1,4,4,4] x) => (float[1,4,4,4] y) <float[%s,4,4,4] a> { a = Neg(x) y = Identity(a) }"
    assert run(make("Tract"), parse(text % 1, 17), {"x": X}).help == []
    assert "symbolic sizes removed" in run(make("Tract"), parse(text % "n", 17), {"x": X}).help[0]
    assert run_code(make("Tract"), parse(text % "n", 17), {"x": X}) == [((-X).tolist(), "float32")]


@pytest.fixture
def old_tract():
    try:
        return onnxdbg.env("tract==0.23.3")
    except onnxdbg.OnnxdbgError as error:
        support.missing(f"needs tract==0.23.3: {error}")


def test_a_tract_without_scalar_inputs_refuses_the_users_own_and_not_those_of_a_cut(old_tract, run, run_code):
    target, feeds = Tract(python=old_tract), {"s": np.array(2, "f"), "x": X}
    model = parse(
        "g (float s, float[1,4,4,4] x) => (float[1,4,4,4] y, float z) { y = Mul(x, s) z = Neg(s) }", 17
    )
    assert "does not support a scalar as an input ('s')" in run(target, model, feeds).failure.message
    model.graph.input[0].doc_string = "intermediate"
    assert [y.tolist() for y in run(target, model, feeds).arrays.values()] == [(2 * X).tolist(), -2]
    assert run_code(target, model, feeds)[1] == (-2, "float32")


def test_mnn_may_hold_true_as_any_number_unless_a_node_reads_that_number(make):
    start = "g (int32[3] n, float[3] x) => (float[3] y) { [flag] b = Cast<to=9>(n) [not] c = Not(b) "
    inputs = [np.array([0, 1, 5], "i"), X[0, 0, 0, :3]]
    assert onnxdbg.diff(parse(start + "m = Neg(x) y = Where(b, x, m) }", 17), inputs, make("MNN")).ok

    def keeps_the_number(model, feeds):
        for node in model.graph.node:
            for attribute in node.attribute if node.name == "flag" else ():
                attribute.i = onnx.TensorProto.INT32
        return onnx.reference.ReferenceEvaluator(model).run(None, feeds)

    keeps_the_number.narrows = {"bool": "int32"}
    assert not onnxdbg.diff(parse(start + "y = Cast<to=1>(b) }", 17), inputs, keeps_the_number).ok


def test_mnn_gets_a_large_input_clamped_as_its_constants_are(make, run):
    model = parse(
        "g (float[1,4,4,4] x, int64[1] end) => (float[?,?,?,?] y) <int64[1] one = {1}> { y = Slice(x, one, end, one) }",
        17,
    )
    outcome = run(make("MNN"), model, {"x": X, "end": np.array([2**63 - 1])})
    np.testing.assert_array_equal(outcome.arrays["y"], X[:, 1:])


@pytest.mark.parametrize(
    ("kind", "options"), [("MNN", {"arguments": ["--help"]}), ("IREE", {"driver": "abacus"})]
)
def test_options_with_which_nothing_runs_are_refused(kind, options, make):
    with pytest.raises(onnxdbg.OnnxdbgError, match="cannot run a model of one Relu"):
        onnxdbg.diff(
            parse("g (float[1,4,4,4] x) => (float[1,4,4,4] y) { y = Neg(x) }"), [X], make(kind, **options)
        )
