"""OpenCV, MNN, IREE and tract. tests/engine/test_cases.py has a real fault of each."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import parse

import onnxdbg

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


def test_iree_raises_an_old_opset_unless_told_not_to(make, run, run_code):
    model = parse("g (float[1,4,4,4] x) => (float[1,1,4,4,4] y) { y = Unsqueeze<axes=[0]>(x) }", opset=11)
    assert "raised to opset 17" in run(make("IREE"), model, {"x": X}).notes[0]
    assert run_code(make("IREE"), model, {"x": X}) == [(X[None].tolist(), "float32")]
    assert run(make("IREE", opset=None), model, {"x": X}).failure.kind == "unsupported"


@pytest.mark.parametrize(
    ("kind", "options"), [("MNN", {"arguments": ["--help"]}), ("IREE", {"driver": "abacus"})]
)
def test_options_with_which_nothing_runs_are_refused(kind, options, make):
    with pytest.raises(onnxdbg.OnnxdbgError, match="cannot run a model of one Relu"):
        onnxdbg.diff(
            parse("g (float[1,4,4,4] x) => (float[1,4,4,4] y) { y = Neg(x) }"), [X], make(kind, **options)
        )
