"""Every odd but valid model, through `diff` on the real onnxruntime."""

import numpy as np
import onnx
import onnx_ir
import pytest
from onnx import helper, numpy_helper
from support import parse

import onnxdbg

ODD = {
    "duplicate names": "(float[2] x) => (float[2] y) { [n] a = Abs(x)  [n] b = Neg(a)  y = Exp(b) }",
    "unsorted": "(float[2] x) => (float[2] y) { y = Exp(a)  a = Abs(x) }",
    "omitted input": '(float[4] x) => (float[4] y) <float top = {0.5}> { y = Clip(x, "", top) }',
    "omitted output": """(float[2,3] x, float[3] s) => (float[2,3] y, float[2,1] d)
        { y, "", d = LayerNormalization(x, s) }""",
    "initializer as input": "(float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Add(x, w) }",
    "input as output": "(float[2] x) => (float[2] x, float[2] y) { y = Neg(x) }",
    "initializer as output": "(float x) => (float w, float y) <float w = {1}> { y = Add(x, w) }",
    "one output twice": "(float[2] x) => (float[2] y, float[2] y) { y = Neg(x) }",
    "unused input and node": "(float[2] x, float[2] u) => (float[2] y) { dead = Abs(x)  y = Neg(x) }",
    "no inputs": "() => (float[2] y) { c = Constant<value_floats = [1.0, 2.0]>()  y = Neg(c) }",
    "empty": "(float[0,3] x, float[2,3] z) => (float[2,3] y) { a = Relu(x)  y = Concat<axis = 0>(a, z) }",
    "zero rank": "(float x) => (float y) { a = Exp(x)  y = Add(a, x) }",
    "unknown rank": "(float[] x) => (float[] y) { a = Exp(x)  y = Add(a, x) }",
    "strings": "(string[N] x) => (string[N] y, bool[N] e) { y = StringConcat(x, x)  e = Equal(x, y) }",
    "sequences": """(seq(float[2]) s, float[2] x) => (seq(float[2]) t, float[N] y)
        { a = Neg(x)  t = SequenceInsert(s, a)  y = ConcatFromSequence<axis = 0>(t) }""",
    "empty sequence": "(float[2] x) => (seq(float[2]) t) { s = SequenceEmpty()  t = SequenceInsert(s, x) }",
    "optional": """(optional(float[2]) o) => (bool has, float[2] y)
        { has = OptionalHasElement(o)  g = OptionalGetElement(o)  y = Neg(g) }""",
    **{
        kind: f"""({kind}[5] x) => (float[5] y, {kind}[5] z)
            {{ y = Cast<to = 1>(x)  n = Cast<to = {number}>(y)
               f = Cast<to = 1>(n)  z = Cast<to = {number}>(f) }}"""
        for kind, number in (
            ("bfloat16", 16),
            ("float8e4m3fn", 17),
            ("float8e5m2", 19),
            ("uint4", 21),
            ("int4", 22),
        )
    },
    "contrib": "(float[3] x) => (float[3] y) { a = com.microsoft.Gelu(x)  y = com.microsoft.QuickGelu(a) }",
    "ml": "(float[2,3] x) => (float[2,3] y) { y = ai.onnx.ml.Binarizer<threshold = 0.1>(x) }",
}
WEIGHT = np.linspace(-1, 1, 2048, dtype=np.float32).reshape(2, 1024)


def diff(model, inputs=None):
    report = onnxdbg.diff(model, inputs, "ort", progress=False)
    assert (report.status, report.coverage) == ("match", 1), report
    return report


def odd(name):
    model = parse(f"g {ODD[name]}", opset=21)
    domains = {node.domain for node in model.graph.node} - {""}
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in domains)
    return model


@pytest.mark.parametrize("name", ODD)
def test_odd_models_match_and_can_be_saved(name, tmp_path):
    model = odd(name)
    report = diff(model)
    assert model == odd(name)
    assert len({step.node for step in report.steps}) == len(model.graph.node)
    assert all(tensor.expected is not None for step in report.steps for tensor in step.outputs)
    loaded = onnxdbg.load(report.save(tmp_path / "report", tensors="all"))
    assert loaded.to_dict() == report.to_dict()
    assert repr([tensor.actual for tensor in loaded.outputs]) == repr(
        [tensor.actual for tensor in report.outputs]
    )


def test_an_initializer_can_be_overridden():
    assert diff(odd("initializer as input"), {"x": [1, 1], "w": [5, 6]}).outputs[0].actual.tolist() == [6, 7]


def test_an_empty_optional():
    model = parse("g (optional(float[2]) o) => (bool has) { has = OptionalHasElement(o) }")
    assert not diff(model, {"o": None}).outputs[0].actual


@pytest.mark.parametrize(
    "form", ["path", "bytes", "proto", "ir", "external", "external ir", "cache", "constant"]
)
def test_every_form_gives_the_same_values(form, tmp_path):
    model, path = parse("g (float[1,2] x) => (float[1,1024] y) { y = MatMul(x, w) }"), tmp_path / "m.onnx"
    if form == "constant":
        model.graph.node.append(
            helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(WEIGHT))
        )
    else:
        model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    onnx.save(model, path, save_as_external_data=form.startswith(("external", "cache")), location="m.data")
    if form == "cache":
        snapshot, blobs = tmp_path / "models--a--b/snapshots/0", tmp_path / "models--a--b/blobs"
        snapshot.mkdir(parents=True)
        blobs.mkdir()
        for number, name in enumerate(("m.onnx", "m.data")):
            (snapshot / name).symlink_to((tmp_path / name).rename(blobs / str(number)))
        path = snapshot / "m.onnx"
    source = {"bytes": model.SerializeToString(), "proto": model}.get(form, path)
    report = diff(onnx_ir.load(path) if form.endswith("ir") else source, np.array([[1, 2]], np.float32))
    np.testing.assert_allclose(report.outputs[0].actual[0], WEIGHT[0] + 2 * WEIGHT[1], atol=1e-6)


def test_a_sparse_initializer():
    model = parse("g (float[3] x) => (float[3] y) { y = Add(x, w) }")
    parts = (
        numpy_helper.from_array(np.array([7], np.float32), "w"),
        numpy_helper.from_array(np.array([1], np.int64)),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3]))
    assert diff(model, np.ones(3)).outputs[0].actual.tolist() == [1, 8, 1]


def test_a_match_says_what_loading_changed():
    nodes = "a = Neg(x)", "y = Relu(a)"
    in_order, unsorted = (
        parse(f"g (float[3] x) => (float[3] y) {{ {' '.join(n)} }}") for n in (nodes, nodes[::-1])
    )
    assert "checked only" not in str(diff(in_order))
    assert str(diff(unsorted)).splitlines()[0].endswith("checked only with its nodes sorted")
    assert "its opset lowered" in str(diff(helper.make_model(in_order.graph))).splitlines()[0]


def test_the_stamp_that_onnx_gives_by_default():
    report = diff(helper.make_model(odd("zero rank").graph))
    assert any("lowered from opset" in note for note in report.notes)
