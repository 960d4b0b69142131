"""Ordinary loss is tolerated, and a fault that hides in it is found."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType
from support import parse

import onnxdbg

STATIC = {
    "qdq": {},
    "per-channel": {"per_channel": True, "activation_type": QuantType.QUInt8},
    "operators": {
        "quant_format": QuantFormat.QOperator,
        "activation_type": QuantType.QUInt8,
        "reduce_range": True,
    },
    "16-bit": {"activation_type": QuantType.QUInt16, "extra_options": {"UseQDQContribOps": True}},
    "4-bit": {"weight_type": QuantType.QInt4, "per_channel": True},
    "float weights": {"extra_options": {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}},
}


def run_case(folder):
    command = [sys.executable, folder / "reproduce.py"]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False).stdout


def culprits(report):
    return [finding.nodes for finding in report.findings]


@pytest.mark.parametrize("options", STATIC.values(), ids=STATIC)
@pytest.mark.parametrize("network", ["cnn", "block"])
def test_static_quantization_is_tolerated(network, options, request):
    subject = request.getfixturevalue(network)
    report = subject.diff(subject.static(**options), [subject.draw(), subject.draw()])
    assert report.status == "match", report
    assert len(report.sites) >= 6


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("network", ["cnn", "block"])
def test_dynamic_quantization_is_tolerated(network, per_channel, request):
    subject = request.getfixturevalue(network)
    report = subject.diff(subject.dynamic(per_channel=per_channel, weight_type=QuantType.QUInt8))
    assert report.status == "match", report
    assert {step.verdict for step in report.steps} == {"match", "tolerated"}


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_half_precision_is_no_dtype_fault(block, keep_io_types):
    report = block.diff(block.half(keep_io_types=keep_io_types))
    assert report.status == "match", report
    assert (report.step("up").verdict, report.tensor("u").actual_dtype) == ("tolerated", "float16")


def zero_column(values):
    values[:, 5] = 0
    return values


@pytest.mark.parametrize(
    ("form", "constant", "change", "node", "hint"),
    [
        ("qdq", "w2_scale", lambda scale: scale * 1.03, "conv2", "1.03 times as large"),
        ("qdq", "w2_zero_point", lambda zero: zero + 1, "conv2", "zero point"),
        ("qdq", "w3_quantized", zero_column, "conv3", "w3"),
        ("qdq", "b2_quantized", lambda codes: -codes, "conv2", "b2"),
        ("qdq", "c2_scale", lambda scale: scale / 5, "conv2", "clips"),
        ("qdq", "c2_scale", lambda scale: scale * 20, "conv2", "uses only"),
        ("qdq", "c2_zero_point", lambda zero: -128, "conv2", "clips"),
        ("qdq", "x_scale", lambda scale: scale / 10, "conv1", "clips"),
        ("per-channel", "w2_scale", lambda scale: scale[::-1], "conv2", "axis"),
        ("operators", "w2_scale", lambda scale: scale * 1.1, "conv2", "1.1 times as large"),
    ],
)
def test_a_wrong_constant_in_a_static_model(cnn, form, constant, change, node, hint):
    report = cnn.diff(cnn.edit(cnn.static(**STATIC[form]), constant, change))
    (finding,) = report.findings
    assert node in finding.nodes and set(finding.nodes) <= {node, node.replace("conv", "relu")}
    assert hint in finding.message


def test_scales_along_the_wrong_axis(cnn):
    report = cnn.diff(cnn.set(cnn.static(per_channel=True), "w2_DequantizeLinear", axis=1))
    assert culprits(report) == [["conv2"]]


def test_a_pair_whose_halves_disagree(cnn):
    model = cnn.static()
    decoder = cnn.node(model, "r1_DequantizeLinear")
    scale = next(numpy_helper.to_array(t) for t in model.graph.initializer if t.name == decoder.input[1])
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(scale * np.float32(1.05)), "other"))
    decoder.input[1] = "other"
    assert culprits(cnn.diff(model)) == [["conv1", "relu1"]]


def test_inputs_unlike_the_calibration_data_blame_no_scale(cnn):
    model = cnn.static()
    loud, quiet = (cnn.diff(model, cnn.draw(factor)) for factor in (4, 0.3))
    assert (loud.status, quiet.status) == ("match", "match"), (loud, quiet)
    assert max(site.clipped for site in loud.sites) > 0.1
    assert any("calibrated" in note for note in loud.notes)


@pytest.mark.parametrize("rewrite", ["dynamic", "static", "half"])
def test_a_changed_attribute_is_not_lost_in_the_rounding(block, rewrite):
    assert culprits(block.diff(block.set(getattr(block, rewrite)(), "softmax", axis=1))) == [["softmax"]]


def test_faults_in_a_dynamic_model(block):
    model = block.edit(block.dynamic(), "wk_scale", lambda scale: scale * 1.02)
    assert culprits(block.diff(block.edit(model, "wd_quantized", zero_column))) == [["key"], ["down"]]


def test_a_small_change_in_half_precision(block):
    model = block.set(block.edit(block.half(), "root", lambda root: root * 1.003), "norm", epsilon=1e-3)
    assert culprits(block.diff(model)) == [["scale"], ["norm"]]


def test_weights_that_were_folded_before_quantizing(cnn):
    converted = cnn.static()
    cnn.edit(cnn.edit(cnn.model, "w2", lambda w: w / 3), "b2", lambda b: b / 3)
    cnn.node(cnn.model, "conv2").output[0] = "third"
    cnn.model.graph.node.insert(3, parse("g () => () { [triple] c2 = Mul(third, three) }").graph.node[0])
    cnn.model.graph.initializer.append(numpy_helper.from_array(np.array(3, np.float32), "three"))
    assert cnn.diff(converted).status == "match"
    report = cnn.diff(cnn.edit(converted, "w2_scale", lambda scale: scale * 1.2))
    assert culprits(report) == [["conv2", "triple"]]


def test_four_bit_blocks(block):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(block.copy(), block_size=16, is_symmetric=False)
    quantizer.process()
    model = quantizer.model.model
    assert block.diff(model).status == "match"
    scales = next(node for node in model.graph.node if node.output[0] == "u").input[2]
    assert culprits(block.diff(block.edit(model, scales, lambda scale: scale * 1.25))) == [["up"]]


def test_an_overflow_is_one_finding(block, tmp_path):
    block.model = parse(
        """g (float[2,8] x) => (float[2,8] y) {
            [square] s = Mul(x, x)
            [twice] t = Add(s, s)
            [root] y = Sqrt(t)
        }"""
    )
    report = block.diff(
        block.half(keep_io_types=True), {"x": np.linspace(1, 300, 16, dtype="f").reshape(2, 8)}
    )
    assert [(f.nodes, f.kind) for f in report.findings] == [(["square"], "nonfinite")]
    assert "float16 ends at 65504" in report.first.message
    assert report.step("root").verdict == "inherited"
    assert "FAULT (nonfinite)" in run_case(report.first.reproduce(tmp_path / "bug"))


def test_a_negative_overflow_is_no_mask(block):
    block.model = parse("g (float[8] x) => (float[8] y) { n = Neg(x) [square] s = Mul(n, x) y = Div(s, x) }")
    report = block.diff(block.half(), {"x": np.linspace(300, 900, 8, dtype="f")})
    assert [(f.nodes, f.kind) for f in report.findings] == [(["square"], "nonfinite")]


def test_a_wrong_scale_inside_a_branch(block):
    branches = parse(
        """g (float[2,12,32] x, bool flag) => (float[2,12,32] y) {
            a = Relu(x)
            [if] y = If(flag) <
                then_branch = t () => (float[2,12,32] o) { [query] m = MatMul(a, wq) o = Tanh(m) },
                else_branch = e () => (float[2,12,32] n) { n = Neg(a) }>
        }"""
    )
    branches.graph.initializer.extend(t for t in block.model.graph.initializer if t.name == "wq")
    block.model, block.inputs["flag"] = branches, np.array(True)
    model = block.dynamic(extra_options={"EnableSubgraph": True})
    assert block.diff(model).status == "match"
    report = block.diff(block.edit(model, "wq_scale", lambda scale: scale * 2))
    assert culprits(report) == [["if/then_branch/query"]]


@pytest.mark.parametrize("largest", [1e4, 65504])
def test_a_mask_only_has_to_stay_far_out(block, largest):
    block.model = parse(
        """g (float[2,4] x, float[2,4] mask) => (float[2,4] y) <float low = {-1e9}> {
            m = Mul(mask, low)
            a = Add(x, m)
            y = Softmax(a)
        }"""
    )
    inputs = {"x": np.linspace(-1, 1, 8, dtype="f").reshape(2, 4), "mask": np.eye(2, 4, dtype="f")}
    assert block.diff(block.half(max_finite_val=largest), inputs).status == "match"


def test_a_flip_after_rounding_is_tolerated(block):
    block.model = parse("g (float[3] x) => (float[3] y) { a = Relu(x) [floor] y = Floor(a) }")
    report = block.diff(block.half(), {"x": np.array([0.5, 1.9999, 7.25], "f")})
    assert (report.status, report.step("floor").verdict) == ("match", "tolerated")


def test_a_tolerance_replaces_what_the_scales_explain(block):
    assert block.diff(block.dynamic(), tolerance=1e-4).status == "diverged"
    assert block.diff(block.dynamic(), tolerance=0.1).status == "match"


@pytest.mark.parametrize("form", ["qdq", "operators"])
def test_the_case_of_a_quantized_region_shows_the_fault(cnn, form, tmp_path):
    report = cnn.diff(cnn.edit(cnn.static(**STATIC[form]), "w2_scale", lambda scale: scale * 2))
    folder = report.first.reproduce(tmp_path / "bug")
    assert "FAULT (values)" in run_case(folder)
    assert onnxdbg.diff(
        folder / "model.onnx", folder / "test_data_set_0", converted=folder / "converted.onnx"
    ).findings
