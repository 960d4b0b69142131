"""The default limit on the final outputs: what is far off is not green, and what is right stays green."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from planting import Planted, X, chain, on_onnxruntime
from support import parse

import onnxdbg
from onnxdbg import targets
from onnxdbg.base.records import Tensor


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f4")


def with_weights(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    return model


def changing(op, change):
    """A target that runs onnx.reference, and changes the results of one operator, or of "*"."""

    def target(model, feeds):
        import onnx.reference

        evaluator = onnx.reference.ReferenceEvaluator(model)
        for node in evaluator.rt_nodes_:
            if op in (node.onnx_node.op_type, "*"):
                node.run = lambda *given, run=node.run: change(*run(*given))
        return evaluator.run(None, feeds)

    return target


def rounding_to(name):
    dtype = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}[name]
    target = changing("*", lambda *ys: [y.astype(dtype).astype("f4") if y.dtype == "f4" else y for y in ys])
    target.precision = name
    return target


def detector(last="y = Concat<axis=1>(boxes, scores)", bias=-2):
    text = f"""g (float[1,16,100] x) => (float[1,?,?] y) {{ b = Conv(x, wb) unit = Sigmoid(b) boxes = Mul(unit, pixels)
        s = Conv(x, ws, bias) scores = Sigmoid(s) {last} }}"""
    weights = {"wb": normal(4, 16, 1) / 4, "ws": normal(80, 16, 1, seed=1) / 4, "pixels": np.float32(640)}
    return with_weights(text, bias=np.full(80, bias, "f4"), **weights), {"x": normal(1, 16, 100, seed=2)}


def kinds(report):
    return [finding.kind for finding in report.findings]


def test_a_dump_whose_scores_are_zero_is_not_a_match(tmp_path):
    model, x = detector()
    y = on_onnxruntime(model, x)[0].astype("f2").astype("f4")
    np.savez(tmp_path / "right.npz", y=y)
    y[:, 4:] = 0
    np.savez(tmp_path / "wrong.npz", y=y)
    assert onnxdbg.diff(model, x, targets.Recorded(tmp_path / "right.npz", precision="float16")).ok
    report = onnxdbg.diff(model, x, targets.Recorded(tmp_path / "wrong.npz", precision="float16"))
    assert report.status == "diverged" and report.final_error == pytest.approx(1)


def test_one_scale_for_boxes_and_scores_is_far_off():
    coded = "all = Concat<axis=1>(boxes, scores) q = QuantizeLinear(all, step) y = DequantizeLinear(q, step)"
    (model, x), copy = detector(), detector(coded)[0]
    copy.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(2.51), "step"))
    report = onnxdbg.diff(model, x, converted=copy)
    assert report.status == "diverged" and report.outputs[0].error < 0.01 < 0.9 < report.final_error
    assert kinds(report) != ["accuracy"] or '"y"[:, 4:84]' in report.first.message


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("bias", [-2, -14])
def test_a_detector_in_16_bits_matches(precision, bias):
    assert onnxdbg.diff(*detector(bias=bias), rounding_to(precision)).ok


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_part_that_is_small_by_cancellation_matches(precision):
    text = """g (float[8,32] x) => (float[16,32] y) { e = Exp(x) a = Mul(e, many) b = Mul(e, more)
        d = Sub(b, a) y = Concat<axis=0>(a, d) }"""
    model = with_weights(text, many=np.float32(100), more=np.float32(100.1))
    assert onnxdbg.diff(model, normal(8, 32), rounding_to(precision)).ok


def test_a_whole_output_that_rounding_ruins_is_a_finding_whose_cause_was_measured():
    text = (
        "g (float[8,32] x) => (float[8,32] y) { e = Exp(x) a = Mul(e, many) b = Mul(e, more) y = Sub(b, a) }"
    )
    job = (
        with_weights(text, many=np.float32(100), more=np.float32(100.1)),
        normal(8, 32),
        rounding_to("float16"),
    )
    report = onnxdbg.diff(*job)
    assert kinds(report) == ["accuracy"] and "rounds as in float16, its own output moves" in str(report)
    assert onnxdbg.diff(*job[:2], "ort").ok  # the advice: a higher precision
    for lifted in (None, math.inf):
        assert onnxdbg.diff(*job, max_error=lifted).ok


def test_an_output_that_is_nothing_but_rounding_matches():
    text = "g (float[8,32] x) => (float[8,32] y) { e = Exp(x) l = Log(e) y = Sub(l, x) }"
    assert onnxdbg.diff(parse(text), normal(8, 32), rounding_to("float16")).ok


def test_probabilities_next_to_nothing_match():
    text = "g (float[16,16] x) => (float[256] y) { low = Sub(x, c) p = Sigmoid(low) y = Reshape(p, flat) }"
    model = with_weights(text, c=np.float32(19), flat=[256])
    report = onnxdbg.diff(model, normal(16, 16), changing("Sigmoid", lambda p: [np.maximum(p, 6e-8)]))
    assert report.ok and report.outputs[0].error > 0.3 and not report.outputs_warning
    assert "its values are next to nothing on both sides" in str(report)


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_a_quantized_copy_that_is_far_off_is_a_finding_however_tiny_its_outputs(scale):
    text = "g (float[64,32] x) => (float[64,32] y) {{ t = Tanh(x) {} r = Sub({}, x) y = Mul(r, scale) }}"
    coded = text.format("q = QuantizeLinear(t, step, zero) d = DequantizeLinear(q, step, zero)", "d")
    copy = with_weights(coded, step=np.float32(0.004), zero=np.int8(0), scale=np.float32(scale))
    model = with_weights(text.format("", "t"), scale=np.float32(scale))
    assert kinds(onnxdbg.diff(model, normal(64, 32) / 9, converted=copy)) == ["accuracy"]


def test_the_default_gives_way_to_other_findings_and_a_given_limit_does_not():
    job = chain(2), X, Planted({"n0": "values"})
    assert kinds(onnxdbg.diff(*job)) == ["values"]
    assert kinds(onnxdbg.diff(*job, max_error=0.05)) == ["values", "accuracy"]


def test_a_metric_needs_no_other_keyword():
    assert onnxdbg.diff(chain(2), X, "ort", metric=lambda expected, actual: math.inf).ok
    job = chain(1, ("Neg",)), X, Planted({"n0": "slight"})
    report = onnxdbg.diff(*job, tolerance=0.01, metric=lambda e, a: (e["t0"] != a["t0"]).mean())
    assert kinds(report) == ["accuracy"]


def test_outputs_that_are_all_nan_prove_nothing():
    model, x = parse("g (float[4] x) => (float[4] y) { r = Sqrt(x) y = Sin(r) }"), abs(normal(4))
    report = onnxdbg.diff(model, -x, "ort")
    assert report.status == "inconclusive" and "all NaN" in str(report).splitlines()[0]
    assert onnxdbg.diff(model, [{"x": -x}, {"x": x}], "ort").ok
    assert onnxdbg.diff(model, x * np.float32([1, -1, 1, 1]), "ort").ok


def test_a_report_without_outputs_cannot_be_a_match():
    report = onnxdbg.diff(chain(2), X, "ort")
    assert report.ok and replace(report, outputs=[Tensor("t1", "float32")]).status == "inconclusive"


@pytest.mark.parametrize(("axis", "shape"), [(0, "3,8"), (1, "8,3")])
def test_the_order_of_an_unsorted_top_k_is_no_error(axis, shape):
    text = f"g (float[8,8] x) => (float[{shape}] v, int64[{shape}] i) {{ v, i = TopK<sorted=0, axis={axis}>(x, k) }}"
    flipping = changing("TopK", lambda *ys: [np.flip(y, axis) for y in ys])
    report = onnxdbg.diff(with_weights(text, k=[3]), normal(8, 8), flipping)
    assert report.ok and report.final_error == 0 < report.outputs[0].error


def test_an_output_that_depends_on_that_order_is_far_off():
    text = "g (float[8,8] x) => (float[8,5] y) { v, i = TopK<sorted=0>(x, k) y = MatMul(v, w) }"
    flipping = changing("TopK", lambda *ys: [np.flip(y, 1) for y in ys])
    assert kinds(onnxdbg.diff(with_weights(text, k=[3], w=normal(3, 5)), normal(8, 8), flipping)) == [
        "accuracy"
    ]


def test_a_few_flips_of_a_large_mask_are_close_and_a_flip_of_the_only_label_is_not():
    text = "g (float[N] x) => (bool[N] y) { t = Mul(x, third) y = Greater(t, edge) }"
    model = with_weights(text, third=np.float32(1 / 3), edge=np.float32(1))
    x = np.r_[np.float32(3.0001), normal(200) + 3]
    assert onnxdbg.diff(model, x, rounding_to("float16")).ok
    assert kinds(onnxdbg.diff(model, x[:1], rounding_to("float16"))) == ["accuracy"]


def test_random_outputs_are_not_limited_unless_the_draw_was_shared(tmp_path):
    model = parse("g (float[300] x) => (float[300] y) { r = RandomNormalLike(x) y = Add(r, x) }")
    np.savez(tmp_path / "dump.npz", r=normal(300, seed=1), y=normal(300, seed=1) + normal(300))
    assert onnxdbg.diff(model, normal(300), "ort").ok
    assert not onnxdbg.diff(model, normal(300), targets.Recorded(tmp_path / "dump.npz")).findings


@pytest.mark.parametrize("last", ["y = Softmax(s)", "l = LogSoftmax(s) y = Exp(l)"])
def test_unlikely_classes_are_not_a_part_of_their_own(last):
    text = "g (float[32,40] x) => (float[32,40] y) {{ {} s = Add({}, prior) {} }}"
    coded = "q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)"
    prior = np.float32([9] + [3] * 39)
    model = with_weights(text.format("", "x", last), prior=prior)
    copy = with_weights(text.format(coded, "d", last), prior=prior, step=np.float32(0.25), zero=np.int8(0))
    assert onnxdbg.diff(model, normal(32, 40), converted=copy).final_error < 0.05


def test_the_headline_and_the_files_say_where_an_adapter_helped(tmp_path):
    report = replace(onnxdbg.diff(chain(1), X, "ort"), help=["opset raised from 11 to 17"])
    loaded = onnxdbg.load(report.save(tmp_path / "r"))
    assert str(loaded).splitlines()[0].endswith("only with help: opset raised from 11 to 17")
    assert loaded.to_dict()["help"] == report.help
