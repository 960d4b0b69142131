import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import support

import onnxdbg

LOWEST = float(np.finfo(np.float32).min)
X = np.float32([[-1, 0, 1], [2, 3, 4]])
KEEP = np.float32([[1, 1, 0], [1, 0, 0]])


def trace(text, inputs, *arguments, **options):
    return onnxdbg.trace(support.parse(text), inputs, *arguments, progress=False, **options)


def verdicts(report):
    return {step.node: step.verdict for step in report.steps}


def blamed(report):
    return [(*finding.nodes, finding.kind) for finding in report.findings]


def dense(weight):
    model = support.parse(
        "g (float[2,3] x) => (float[2,900] y) { [mix] h = MatMul(x, w)  [bend] y = Tanh(h) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


@pytest.mark.parametrize("external", [False, True])
def test_every_tensor_is_kept_with_its_range_weights_included(tmp_path, external):
    weight = np.random.default_rng(0).normal(size=(3, 900)).astype(np.float32)
    onnx.save(dense(weight), tmp_path / "net.onnx", save_as_external_data=external)
    report = onnxdbg.trace(tmp_path / "net.onnx", X, progress=False)
    assert (report.ok, report.findings) == (True, [])
    assert "match" not in str(report).lower()
    for kept in (report, onnxdbg.load(report.save(tmp_path / "saved", tensors="all"))):
        for name, value in {"x": X, "w": weight, "h": X @ weight, "y": np.tanh(X @ weight)}.items():
            tensor = kept.tensor(name)
            assert (tensor.actual_dtype, tensor.actual_shape, tensor.error) == ("float32", value.shape, None)
            np.testing.assert_allclose(tensor.actual, value, atol=1e-5)
            measured = tensor.statistics
            ends = [value.min(), value.max(), value.mean()]
            assert [measured.min, measured.max, measured.mean] == pytest.approx(ends, abs=1e-5)


def test_the_maker_is_one_finding_and_its_victims_are_inherited():
    report = trace(
        """g (float[2,3] x) => (float[2,3] y, float[2,3] z, bool[2,3] bad) <int64 zero = {0}> {
            [root] r = Sqrt(x)  [pack] s = SequenceConstruct(r)  [unpack] t = SequenceAt(s, zero)
            [exp] y = Exp(t)  [aside] z = Neg(x)  [test] bad = IsNaN(y) }""",
        X,
    )
    assert (report.status, blamed(report), report.first.tensor) == ("diverged", [("root", "nonfinite")], "r")
    assert 'At [0, 0]: "x" is -1.0, which gives nan' in report.first.message
    assert [name for name, verdict in verdicts(report).items() if verdict == "inherited"] == [
        "pack",
        "unpack",
        "exp",
    ]


MASKS = {
    "constant": "m = Where(kept, zero, minus_inf)",
    "lowest, twice": "a = Where(kept, zero, lowest)  m = Add(a, a)",
    "cast to float16": "a = Where(kept, zero, billion)  b = Cast<to = 10>(a)  m = Cast<to = 1>(b)",
    "logarithm": "m = Log(keep)",
    "in a branch": """yes = Constant<value = bool {1}>()  m = If(yes) <
        then_branch = t () => (float[2,3] a) { a = Where(kept, zero, minus_inf) },
        else_branch = e () => (float[2,3] b) { b = Neg(keep) }>""",
}


def attention(mask, tail="[softmax] y = Softmax(s)"):
    return f"""g (float[2,3] x, float[2,3] keep) => (float[2,3] y)
        <float zero = {{0}}, float minus_inf = {{-inf}}, float lowest = {{{LOWEST}}}, float billion = {{-1e9}}> {{
        kept = Cast<to = 9>(keep)  {mask}  [add] s = Add(x, m)  {tail} }}"""


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_is_no_fault_but_a_row_that_it_fills_is(mask):
    report = trace(attention(mask), [X, KEEP])
    assert report.tensor("m").statistics.infinite == 3
    assert (report.status, "inherited" in verdicts(report).values()) == ("match", False)
    assert blamed(trace(attention(mask), [X, KEEP * [[1], [0]]])) == [("softmax", "nonfinite")]


def test_an_overflow_beside_a_mask_is_still_found():
    tail = "[grow] e = Exp(s)  y = Softmax(e)"
    assert blamed(trace(attention(MASKS["constant"], tail), [X * 50, KEEP])) == [("grow", "nonfinite")]


@pytest.mark.parametrize(
    ("nodes", "values"),
    [
        ("[it] y = Log(x)", [1, 0, 1]),
        ("[it] a = Log(x)  y = Softmax(a)", [0.5, 0, 2]),
        ("[it] a = Cast<to = 10>(x)  y = Cast<to = 1>(a)", [-1e5, 1, 2]),
        ("[it] a = Exp(x)  y = Reciprocal(a)", [100, 0, 1]),
    ],
)
def test_an_infinity_that_only_looks_like_a_mask_is_a_finding(nodes, values):
    assert blamed(trace(f"g (float[3] x) => (float[3] y) {{ {nodes} }}", np.float32(values))) == [
        ("it", "nonfinite")
    ]


def test_nan_in_an_input_blames_no_node_and_is_no_match():
    report = trace("g (float[2] x) => (float[2] y) { [flip] y = Neg(x) }", np.float32([np.nan, 1]))
    assert (report.status, report.findings, verdicts(report)) == ("inconclusive", [], {"flip": "inherited"})
    assert 'The input "x" already holds 1 NaN value' in str(report)


def test_nan_in_a_weight_is_found_where_data_meets_it():
    weight = np.ones((3, 900), np.float32)
    weight[1, 7] = np.nan
    report = onnxdbg.trace(dense(weight), X, progress=False)
    assert blamed(report) == [("mix", "nonfinite")]
    assert '"w" holds 1 NaN' in report.first.message
    unused = """g (float[2,3] x) => (float[2,3] y) <float low = {-5}> {
        nan = Constant<value = float {nan}>()  odd = Less(x, low)  y = Where(odd, nan, x) }"""
    assert trace(unused, X).ok


def test_a_run_that_fails_has_everything_before_the_node():
    text = """g (float[2,3] x, int64[1] at) => (float[1,3] y) {
        [flip] a = Neg(x)  [size] b = Abs(a)  [pick] c = Gather(b, at)  [bend] y = Relu(c) }"""
    report = trace(text, [X, np.int64([5])])
    assert blamed(report) == [("pick", "error")]
    assert list(verdicts(report).values()) == ["match", "match", "diverged", "unchecked"]
    assert np.array_equal(report.tensor("b").actual, np.abs(X))
    assert report.tensor("y").actual is None


LOOP = """g (float[2] x, int64 n) => (float[2] y) <bool yes = {1}, float[3] table = {1, 2, 3}> {
    [loop] z = Loop(n, yes, x) <body = turn (int64 i, bool go, float[2] v) => (bool on, float[2] w) {
        [keep] on = Identity(go)  %s }>
    [flip] y = Neg(z) }"""


def test_a_loop_is_followed_to_the_iteration_that_goes_wrong():
    report = trace(LOOP % "[square] w = Mul(v, v)", [np.float32([1, 1e6]), np.array(6)])
    assert (blamed(report), report.first.iteration) == ([("loop/body/square", "nonfinite")], 2)
    assert (verdicts(report)["loop"], verdicts(report)["flip"]) == ("inherited", "inherited")
    assert report.tensor("v").actual == pytest.approx([1, 1e24], rel=1e-6)
    report = trace(
        LOOP % "[pick] k = Gather(table, i)  [add] w = Add(v, k)", [np.float32([1, 2]), np.array(6)]
    )
    assert (blamed(report), report.first.iteration) == ([("loop/body/pick", "error")], 3)


def test_a_function_is_entered_and_each_sample_is_run():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
    g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { [first] a = local.F(x, w)  [second] y = local.F(a, w) }
    <domain: "local", opset_import: ["" : 18]>  F (p, k) => (q) { [root] r = Sqrt(p)  [scale] q = Mul(r, k) }""")
    report = onnxdbg.trace(model, [{"x": np.float32([1, 2])}, {"x": np.float32([-1, 2])}], progress=False)
    assert (blamed(report), report.first.sample) == ([("first/root", "nonfinite")], 1)
    assert verdicts(report)["second/scale"] == "inherited"


@pytest.mark.parametrize(("name", "release"), [("tvm", support.TVM), ("openvino", support.OPENVINO)])
def test_a_target_is_traced(name, release):
    target = getattr(onnxdbg.targets, {"tvm": "TVM", "openvino": "OpenVINO"}[name])
    text = """g (float[2,3] x) => (float[2,3] y) {
        [flip] a = Neg(x)  [root] r = Sqrt(a)  s = Shape(r)  y = Reshape(r, s) }"""
    report = trace(text, X, target(python=support.python_with(release)))
    assert (report.target.name, blamed(report)) == (name, [("root", "nonfinite")])
    assert np.array_equal(report.tensor("a").actual, -X)
    assert report.tensor("a").expected is None


def test_what_shows_in_only_one_of_a_targets_two_runs_blames_no_node():
    def fused(model, feeds):
        spoilt = len(model.graph.output) == 1
        values = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
        return [value * np.float32("nan" if spoilt else 1) for value in values]

    def shy(model, feeds):
        assert [output.name for output in model.graph.output] == ["y"]
        return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)

    text = "g (float[2,3] x) => (float[2,3] y) { a = Neg(x)  y = Abs(a) }"
    assert blamed(trace(text, X, fused)) == [("nonfinite",)]
    report = trace(text, X, shy)
    assert (report.status, report.findings) == ("inconclusive", [])


def test_float16s_limit_is_noted_for_values_but_not_for_masks():
    text = "g (float[2,3] x) => (float[2,3] y) { y = Exp(x) }"
    assert '"y" reaches 1.63e+05, so it would overflow in float16' in str(trace(text, X * 3))
    assert trace(attention("m = Where(kept, zero, lowest)"), [X, KEEP]).notes == []


def test_the_command(tmp_path):
    onnx.save(
        support.parse("g (float[2,3] x) => (float[2,3] y) { [root] y = Sqrt(x) }"), tmp_path / "net.onnx"
    )

    def run(values, *options):
        np.save(tmp_path / "x.npy", values)
        command = [sys.executable, "-m", "onnxdbg", "trace", "net.onnx", "--inputs", "x.npy", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    done = run(X, "--json", "--html", "page.html")
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["nodes"]) == (1, ["root"])
    assert "<title>net.onnx" in (tmp_path / "page.html").read_text(encoding="utf-8")
    done = run(X * X)
    assert (done.returncode, done.stderr) == (0, "")
    assert "float32[2,3]  0 to 4" in done.stdout
    assert "report." not in done.stdout


def test_a_nan_beside_an_unrelated_infinity_is_a_finding_of_its_own():
    text = "g (float[4] x) => (float[4] y) { [r] r = Reciprocal(x) [q] q = Sqrt(r) [y] y = Neg(q) }"
    for x, nodes in (([0, -4, 1, 4], ["r", "q"]), ([-0.0, 4, 1, 4], ["r"])):
        report = trace(text, np.float32(x))
        assert [finding.nodes[0] for finding in report.findings] == nodes
