"""Rewrites that keep the precision: pairing, and the node that a finding names."""

import numpy as np
import onnx
import pytest
from support import parse

import onnxdbg

X = {"x": np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32)}


def model(body, outputs="float[2,4,4] y"):
    return parse(f"g (float[2,4,4] x) => ({outputs}) <float two = {{2}}, float half = {{0.5}}> {{ {body} }}")


def diff(original, converted, inputs=X, **options):
    original, converted = (model(m) if isinstance(m, str) else m for m in (original, converted))
    return onnxdbg.diff(original, inputs, converted=converted, progress=False, **options)


def found(report):
    return [(*finding.nodes, finding.kind) for finding in report.findings]


def renamed(proto):
    graph = proto.graph
    inner = {name for node in graph.node for name in node.output} - {output.name for output in graph.output}
    for number, node in enumerate(graph.node):
        node.name = f"n{number}"
        for names in (node.input, node.output):
            names[:] = [f"t{sorted(inner).index(name)}" if name in inner else name for name in names]
    return proto


def test_each_planted_fault_is_one_finding(block):
    converted = block.set(block.set(block.copy(), "softmax", axis=1), "norm", epsilon=1e-3)
    report = block.diff(block.edit(converted, "root", lambda root: root * 1.0001))
    assert found(report) == [("scale", "values"), ("softmax", "values"), ("norm", "values")]
    assert "axis is 1 in the rewrite, and was 2" in report.findings[1].message
    assert [report.step(node).verdict for node in ("query", "mix")] == ["match", "inherited"]
    assert not report.sites


def test_renamed_tensors_are_paired_by_proof(block):
    assert block.diff(renamed(block.copy())).status == "match"
    converted = block.set(block.edit(block.copy(), "wu", lambda w: w * 1.01), "softmax", axis=1)
    report = block.diff(renamed(converted))
    assert found(report) == [("softmax", "values"), ("up", "values")]
    assert report.first.replaced_by == ["n6"]


def test_renamed_tensors_in_half_precision(block):
    converted = block.half()
    del converted.graph.value_info[:]
    assert len(block.diff(renamed(converted)).sites) > 10


def test_an_output_is_never_paired_by_position():
    converted = model("a = Relu(x) z = Neg(a)", "float[2,4,4] z")
    report = diff("[relu] a = Relu(x) [neg] y = Neg(a)", converted)
    assert (report.status, report.step("neg").verdict) == ("inconclusive", "unchecked")
    assert diff("a = Relu(x) y = Neg(a)", converted, names={"y": "z"}).status == "match"


def test_a_renamed_input_needs_the_map():
    converted = parse("g (float[2,4,4] image) => (float[2,4,4] y) { y = Relu(image) }")
    with pytest.raises(onnxdbg.OnnxdbgError, match="names="):
        diff("y = Relu(x)", converted)
    assert diff("y = Relu(x)", converted, names={"x": "image"}).status == "match"
    with pytest.raises(onnxdbg.OnnxdbgError, match="no tensor of the original"):
        diff("y = Relu(x)", converted, names={"image": "x"})


@pytest.mark.parametrize(
    "converted",
    [
        "t = Sin(x) a = Mul(t, two) b = Relu(a) c = Softmax <axis=2> (b)  y = Identity(c)",
        "a = Sin(x) b = Relu(a) u = Mul(b, two) y = Softmax <axis=2> (u)",
        """t = Transpose <perm=[1,2,0]> (x) s = Sin(t) a = Mul(s, two) b = Relu(a) c = Softmax <axis=1> (b)
        y = Transpose <perm=[2,0,1]> (c)""",
    ],
    ids=["inserted", "another intermediate", "another layout"],
)
def test_a_name_may_hold_something_else(converted):
    original = "s = Sin(x) a = Mul(s, two) b = Relu(a) c = Softmax <axis=2> (b) d = Cos(c) y = Identity(c)"
    assert diff(original, converted).status == "match"


def test_a_fault_before_a_name_that_holds_something_else():
    original = "[sin] s = Sin(x) a = Mul(s, two) b = Relu(a) y = Exp(b)"
    assert found(diff(original, "s = Cos(x) a = Identity(s) b = Relu(a) u = Mul(b, two) y = Exp(u)")) == [
        ("sin", "values")
    ]


@pytest.mark.parametrize(
    ("converted", "expected"),
    [
        ("a = Sin(x) y = Sub(a, x)", ("relu", "values")),
        ("a = Sin(x) b = Relu(a) n = Neg(b) y = Sub(n, x)", ("sub", "values")),
        ("a = Sin(x) b = Relu(a) y = Sub(x, b)", ("sub", "values")),
        ("t = Sin(x) a = Transpose(t) b = Relu(a) y = Sub(b, x)", ("sin", "shape")),
        ("a = Sin(x) b = NoSuchOp(a) y = Sub(b, x)", ("relu", "error")),
        ("a = Sin(x) b = Relu(gone) y = Sub(b, x)", ("relu", "error")),
        ("t = Sin(x) a = Cast <to=7> (t) b = Cast <to=1> (a) y = Sub(b, x)", ("sin", "dtype")),
    ],
    ids=["removed", "inserted", "swapped", "shape", "unknown operator", "broken link", "dtype"],
)
def test_the_finding_names_the_original_node(converted, expected):
    assert found(diff("[sin] a = Sin(x) [relu] b = Relu(a) [sub] y = Sub(b, x)", converted))[0] == expected


def test_a_wrongly_declared_type_is_a_finding_at_its_node():
    converted = model("a = Sin(x) b = Relu(a) y = Neg(b)")
    converted.graph.value_info.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.INT32, None))
    assert found(diff("a = Sin(x) [relu] b = Relu(a) y = Neg(b)", converted)) == [("relu", "error")]


def test_a_fused_region_has_its_own_error():
    original = "a = Sin(x) [up] b = Mul(a, two) [down] c = Mul(b, half) y = Exp(c)"
    report = diff(original, "a = Sin(x) [fused] c = Identity(a) y = Exp(c)")
    assert report.status == "match" and report.step("up").replaced_by == ["fused"]
    assert found(diff(original, "a = Sin(x) c = Abs(a) y = Exp(c)")) == [("up", "down", "values")]


def test_a_fault_that_only_one_sample_shows():
    report = diff("[abs] y = Abs(x)", "y = Relu(x)", [{"x": abs(X["x"])}, X, X])
    assert [(finding.nodes, finding.sample) for finding in report.findings] == [(["abs"], 1)]


def test_random_nodes_are_pinned():
    original = "[noise] r = RandomNormalLike(x) [add] a = Add(r, x) y = Sin(a)"
    assert diff(original, original).status == "match"
    assert found(diff(original, original.replace("Add", "Sub"))) == [("add", "values")]
    assert found(diff(original, original.replace("Like", "Like <scale=2.0>"))) == [("noise", "values")]


LOOP = """[count] n = Constant <value = int64 {3}> ()
    [loop] y = Loop (n, , x) <body = b (int64 i, bool go, float[2,4,4] s) => (bool on, float[2,4,4] out) {
        on = Identity(go)
        [scale] t = Mul(s, two)
        [soft] out = Softmax <axis=2> (t)
    }>"""


def test_a_fault_inside_a_loop():
    assert diff(LOOP, LOOP).step("loop/body/soft").verdict == "match"
    report = diff(LOOP, LOOP.replace("axis=2", "axis=1"))
    assert found(report) == [("loop/body/soft", "values")]
    assert report.step("loop").verdict == "inherited"


def test_a_loop_in_half_precision(block):
    block.model = model(LOOP)
    converted = block.half(keep_io_types=True)
    assert block.diff(converted, X).status == "match"
    converted = block.set(converted, "count", value=onnx.numpy_helper.from_array(np.array(2)))
    assert found(block.diff(converted, X)) == [("loop", "values")]


def test_a_rewrite_that_hangs():
    endless = LOOP.replace("{3}", "{1000000000000}")
    assert found(diff(LOOP, endless, timeout=0.5))[0] == ("loop", "timeout")
    assert diff(LOOP, endless, budget=0).status == "inconclusive"


def test_names_that_were_numbered_afresh():
    original = "t1 = Identity(x) t2 = Sin(t1) t3 = Mul(t2, two) t4 = Exp(t3) t5 = Neg(t4) y = Cos(t5)"
    assert (
        diff(original, "t1 = Sin(x) t2 = Mul(t1, two) t3 = Exp(t2) t4 = Neg(t3) y = Cos(t4)").status
        == "match"
    )


def test_an_output_that_was_folded_to_a_constant():
    original = model("[shape] y = Shape(x)", "int64[3] y")
    for last, expected in ((4, []), (5, [("shape", "values")])):
        folded = parse(
            f"g (float[2,4,4] x) => (int64[3] y) <int64[3] y = {{2, 4, {last}}}> {{ z = Relu(x) }}"
        )
        assert found(diff(original, folded)) == expected


def test_a_fault_inside_a_function():
    text = """<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[2,4,4] x) => (float[2,4,4] y) { [call] y = local.f(x) }
        <domain: "local", opset_import: ["" : 18]> f (p) => (q)
        { r = Sin(p) [soft] q = Softmax <axis=1> (r) }"""
    original, wrong = map(onnx.parser.parse_model, (text, text.replace("axis=1", "axis=2")))
    assert diff(original, "r = Sin(x) y = Softmax <axis=1> (r)").status == "match"
    assert found(diff(original, wrong)) == [("call/soft", "values")]


def test_a_later_sample_that_runs_out_of_time_keeps_the_findings(monkeypatch):
    from onnxdbg.search import rewrite
    from onnxdbg.worker.runner import OutOfTimeError

    real, calls = rewrite.run_reference, iter([True, False])

    def only_once(*arguments):
        if next(calls):
            return real(*arguments)
        raise OutOfTimeError

    monkeypatch.setattr(rewrite, "run_reference", only_once)
    report = diff("[abs] y = Abs(x)", "y = Relu(x)", [X, X])
    assert found(report) == [("abs", "values")] and report.out_of_time


def test_a_rewrite_that_fails_only_at_a_node_of_no_use_is_no_match():
    assert diff("y = Sin(x)", "y = Sin(x) z = NoSuchOp(x)").status == "diverged"


@pytest.mark.parametrize(
    ("assumes", "other", "message"),
    [
        ("x is [2,4]", {"x": np.ones((3, 4), "f")}, r"x is \[2,4\], but here x is \[3,4\]"),
        ("k has the value 2.0", {"k": np.float32(3)}, "k has the value 2.0, but here k has the value 3.0"),
    ],
)
def test_inputs_that_a_repaired_copy_does_not_take_are_refused(assumes, other, message):
    original = parse("g (float[N,4] x, float k) => (float[N,4] y) { y = Mul(x, k) }")
    repaired = parse("g (float[N,4] x) => (float[N,4] y) { y = Add(x, x) }")
    repaired.metadata_props.add(key="onnxdbg.assumes", value=assumes)
    kept = {"x": X["x"][:, 0], "k": np.float32(2)}
    assert diff(original, repaired, kept).ok
    with pytest.raises(onnxdbg.OnnxdbgError, match=message):
        diff(original, repaired, [kept, kept | other])
