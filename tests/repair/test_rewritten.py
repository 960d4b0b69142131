"""Putting the original's nodes back into a rewrite, and the advice that does the same through the real tools."""

import copy

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import InferenceSession
from onnxruntime.quantization import QuantFormat, quant_pre_process, quantize_dynamic, quantize_static
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from repair.converters import Lacking
from support import parse

import onnxdbg

RANDOM = np.random.default_rng(0)
MLP = """mlp (float[N,24] x) => (float[N,24] y) {
    [first] a = Gemm <transB=1> (x, w0, b0)
    [tanh0] b = Tanh(a)
    [second] c = MatMul(b, w1)
    [bias] d = Add(c, b1)
    [tanh1] e = Tanh(d)
    [third] f = MatMul(e, w2)
    [tanh2] g = Tanh(f)
    [fourth] y = Gemm(g, w3, b3)
}"""
RMS_NORM = """norm (float[2,16] x) => (float[2,16] y) <float two = {2}, float eps = {1e-5}, float gain = {1.5}> {
    [shift] h = Add(x, gain)
    [square] p = Pow(h, two)
    [mean] m = ReduceMean <axes=[-1]> (p)
    [eps] e = Add(m, eps)
    [root] r = Sqrt(e)
    [divide] n = Div(h, r)
    [scale] y = Mul(n, gain)
}"""


def draw():
    return {"x": RANDOM.normal(size=(16, 24)).astype(np.float32)}


def mlp(spiked="w0"):
    """One large weight leaves a coarse scale to the others, and the Tanh after it hides the weight itself."""
    model, random = parse(MLP, opset=17), np.random.default_rng(1)
    for name in ("w0", "w1", "w2", "w3", "b0", "b1", "b3"):
        values = random.normal(size=(24, 24) if name[0] == "w" else 24).astype(np.float32) / 5
        values.flat[0] += 20 * (name == spiked)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def error(model, other, feeds):
    right, got = (InferenceSession(one.SerializeToString()).run(None, feeds)[0] for one in (model, other))
    return np.linalg.norm(got - right) / np.linalg.norm(right)


def quantized(model, folder, form, **options):
    source, result = folder / "float.onnx", folder / "int8.onnx"
    onnx.save(model, source)
    if form.startswith("prepared"):
        quant_pre_process(source, source, skip_symbolic_shape=True)
    if form.endswith("dynamic"):
        quantize_dynamic(source, result, reduce_range=True, **options)
    else:
        random = np.random.default_rng(2)
        samples = iter([{"x": random.normal(size=(64, 24)).astype(np.float32)} for _ in range(4)])
        reader = type("Reader", (), {"get_next": lambda self: next(samples, None)})()
        layout = QuantFormat.QDQ if form.endswith("qdq") else QuantFormat.QOperator
        quantize_static(
            source,
            result,
            reader,
            layout,
            op_types_to_quantize=["MatMul", "Gemm"],
            reduce_range=True,
            **options,
        )
    return onnx.load(result)


@pytest.mark.parametrize("form", ["dynamic", "qdq", "operator"])
def test_as_few_sites_are_restored_as_meet_the_goal(tmp_path, form):
    model, feeds = mlp(), draw()
    rewrite = quantized(model, tmp_path, form)
    goal = 0.6 * error(model, rewrite, feeds)
    repair = onnxdbg.repair(model, feeds, converted=rewrite, max_error=goal, progress=False)
    assert repair.status == "repaired" and repair.report.final_error <= goal
    assert len(repair.edits) == 1 and "first" in repair.edits[0].nodes
    mixed = onnx.load(repair.save(tmp_path / "mixed.onnx"))
    onnx.checker.check_model(mixed, full_check=True)
    assert error(model, mixed, feeds) <= goal * 1.05
    assert sum(t.data_type != t.FLOAT and len(t.dims) == 2 for t in mixed.graph.initializer) == 3


def test_a_goal_that_is_met_needs_no_repair_and_a_metric_sets_the_goal(tmp_path):
    model, feeds = mlp(), draw()
    rewrite = quantized(model, tmp_path, "dynamic")
    met = onnxdbg.repair(model, feeds, converted=rewrite, max_error=10, progress=False)
    assert met.status == "unneeded" and met.model.graph.node == rewrite.graph.node

    def worst(expected, actual):
        return np.abs(expected["y"] - actual["y"]).max()

    repair = onnxdbg.repair(model, feeds, converted=rewrite, max_error=1e-4, metric=worst, progress=False)
    assert repair.status == "repaired" and len(repair.edits) == 4


@pytest.mark.parametrize(
    ("form", "spiked"),
    [("dynamic", "w0"), ("prepared dynamic", "w1"), ("prepared qdq", "w1"), ("prepared operator", "w1")],
)
def test_the_exclusions_reach_a_node_that_the_quantizer_renames(tmp_path, form, spiked):
    model, feeds = mlp(spiked), draw()
    rewrite = quantized(model, tmp_path, form)
    report = onnxdbg.diff(model, feeds, converted=rewrite, progress=False)
    better = quantized(model, tmp_path, form, nodes_to_exclude=report.exclusions(1))
    assert error(model, better, feeds) < 0.6 * error(model, rewrite, feeds)
    if form.endswith("dynamic"):
        assert error(model, better, feeds) == pytest.approx(report.sites[0].remaining, rel=0.02)
    assert onnxdbg.load(report.save(tmp_path / "saved")).exclusions(1) == report.exclusions(1)


def outlier(seed):
    x = np.random.default_rng(seed).normal(size=(2, 16)).astype(np.float32)
    x[0, 3] = 3000
    return {"x": x}


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_an_overflow_restores_the_stretch_until_the_values_fit(keep_io_types):
    model = parse(RMS_NORM, opset=17)
    half = convert_float_to_float16(copy.deepcopy(model), keep_io_types=keep_io_types)
    repair = onnxdbg.repair(model, outlier(0), converted=half, progress=False)
    assert repair.status == "repaired"
    assert [edit.nodes for edit in repair.edits] == [["square", "mean", "eps", "root"]]
    assert repair.model.graph.input == half.graph.input and repair.model.graph.output == half.graph.output
    feeds = {"x": outlier(1)["x"].astype(np.float32 if keep_io_types else np.float16)}
    (right,) = ReferenceEvaluator(model).run(None, outlier(1))
    OnnxModel(half).topological_sort()
    with np.errstate(over="ignore"):
        before, after = (ReferenceEvaluator(one).run(None, feeds)[0] for one in (half, repair.model))
    assert np.allclose(after, right, rtol=5e-3, atol=2e-3) and not np.allclose(
        before, right, rtol=0.5, atol=0.5
    )


def test_the_exclusions_hold_the_stretch_that_overflows():
    model = parse(RMS_NORM, opset=17)

    def half(**options):
        wrapped = OnnxModel(copy.deepcopy(model))
        wrapped.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, **options)
        wrapped.topological_sort()
        return wrapped.model

    report = onnxdbg.diff(model, outlier(0), converted=half(), progress=False)
    assert report.first.kind == "nonfinite" and report.exclusions(1) == ["square", "mean", "eps", "root"]
    (got,) = ReferenceEvaluator(half(node_block_list=report.exclusions(1))).run(None, outlier(1))
    assert np.allclose(got, ReferenceEvaluator(model).run(None, outlier(1))[0], rtol=5e-3, atol=2e-3)


def test_a_rewriters_fault_is_undone_and_the_rest_of_its_work_stays():
    model = parse("""g (float[N,2,3] x) => (float[N,6] y) <int64[1] first = {0}, int64[1] rest = {-1}> {
        [same] i = Identity(x)
        [tanh] a = Tanh(i)
        s = Shape(a)
        n = Gather(s, first)
        to = Concat <axis=0> (n, rest)
        [reshape] r = Reshape(a, to)
        [softmax] y = Softmax(r)
    }""")
    frozen = parse("""g (float[1,2,3] x) => (float[1,6] y) <int64[2] fixed = {1, -1}> {
        [tanh] a = Tanh(x)
        [reshape] r = Reshape(a, fixed)
        [softmax] y = Softmax(r)
    }""")
    repair = onnxdbg.repair(model, {"x": RANDOM.normal(size=(3, 2, 3)).astype(np.float32)}, converted=frozen)
    assert repair.status == "repaired" and "Identity" not in [
        node.op_type for node in repair.model.graph.node
    ]
    assert error(model, repair.model, {"x": RANDOM.normal(size=(5, 2, 3)).astype(np.float32)}) == 0


def test_a_rewrite_is_repaired_for_its_target_too(tmp_path):
    model, feeds = mlp(), draw()
    rewrite = quantized(model, tmp_path, "dynamic")
    goal = 0.6 * error(model, rewrite, feeds)
    repair = onnxdbg.repair(
        model, feeds, Lacking("Gemm", "Tanh"), converted=rewrite, max_error=goal, progress=False
    )
    assert repair.status == "repaired" and {edit.rule for edit in repair.edits} == {"restore", "expand"}
    (got,) = Lacking("Gemm", "Tanh")(repair.model, feeds)
    (right,) = InferenceSession(model.SerializeToString()).run(None, feeds)
    assert np.linalg.norm(got - right) <= 1.05 * goal * np.linalg.norm(right)


def with_weights(text, **arrays):
    model = parse(text, opset=17)
    model.graph.initializer.extend(numpy_helper.from_array(v.astype("f"), n) for n, v in arrays.items())
    return model


def test_small_sites_are_restored_before_a_large_one_that_costs_as_much(tmp_path):
    random = np.random.default_rng(3)
    model = with_weights(
        """g (float[N,24] x) => (float[N,24] y) {
            [one] a = MatMul(x, w1)  [two] b = MatMul(a, w2)  t = Tile(b, times)  [large] y = MatMul(t, w3)
        }""".replace("y) {", "y) <int64[2] times = {1, 64}> {"),
        w1=random.normal(size=(24, 24)),
        w2=random.normal(size=(24, 24)),
        w3=random.standard_t(6, size=(24 * 64, 24)),
    )
    feeds, rewrite = draw(), quantized(model, tmp_path, "dynamic")
    report = onnxdbg.diff(model, feeds, converted=rewrite, max_error=None, progress=False)
    assert report.sites[0].nodes == ["large"]
    goal = (report.sites[0].cost + report.final_error) / 2
    repair = onnxdbg.repair(model, feeds, converted=rewrite, max_error=goal, progress=False)
    assert repair.status == "repaired" and error(model, repair.model, feeds) <= goal * 1.02
    assert repair.model.ByteSize() < 1.2 * rewrite.ByteSize() < 0.5 * model.ByteSize()
    assert any("size goes from" in note for note in repair.notes)


def test_a_weight_that_the_rewrite_still_has_is_not_stored_twice(tmp_path):
    model = with_weights(
        "g (float[N,24] x) => (float[N,24] y, float[24,24] z) { [mm] y = MatMul(x, w)  z = Cos(w) }",
        w=RANDOM.normal(size=(24, 24)),
    )
    repair = onnxdbg.repair(
        model, draw(), converted=quantized(model, tmp_path, "dynamic"), max_error=1e-5, progress=False
    )
    assert repair.status == "repaired" and len(repair.model.graph.initializer) == 1


@pytest.mark.parametrize("layout", [QuantFormat.QOperator, QuantFormat.QDQ], ids=str)
def test_nodes_that_only_move_codes_do_not_keep_a_goal_out_of_reach(tmp_path, layout):
    random = np.random.default_rng(4)
    model = with_weights(
        """g (float[2,3,8,8] x) => (float[2,4,2,2] y) {
            [first] a = Conv(x, w1)  [relu] r = Relu(a)  [pool] p = MaxPool <kernel_shape=[2,2], strides=[2,2]> (r)
            [turn] t = Transpose <perm=[0,1,3,2]> (p)  [second] y = Conv(t, w2)
        }""",
        w1=random.normal(size=(4, 3, 3, 3)),
        w2=random.normal(size=(4, 4, 2, 2)),
    )
    feeds = {"x": random.normal(size=(2, 3, 8, 8)).astype("f")}
    samples = iter([feeds])
    reader = type("Reader", (), {"get_next": lambda self: next(samples, None)})()
    onnx.save(model, tmp_path / "float.onnx")
    quantize_static(tmp_path / "float.onnx", tmp_path / "int8.onnx", reader, layout)
    repair = onnxdbg.repair(model, feeds, converted=tmp_path / "int8.onnx", max_error=1e-5, progress=False)
    assert repair.status == "repaired" and error(model, repair.model, feeds) <= 1e-5


def test_the_default_limit_restores_sites_only_after_its_own_finding(tmp_path):
    model, feeds = mlp(), draw()
    rewrite = quantized(model, tmp_path, "dynamic")
    assert error(model, rewrite, feeds) > 0.05
    next(node for node in rewrite.graph.node if node.name == "tanh2").op_type = "Sigmoid"
    repair = onnxdbg.repair(model, feeds, converted=rewrite, progress=False)
    assert repair.status == "repaired" and [edit.nodes[0] for edit in repair.edits] == ["tanh2", "first"]
