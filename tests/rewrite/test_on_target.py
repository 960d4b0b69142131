"""The original on the reference, and the rewrite on a target."""

import pytest
from onnxruntime.quantization import QuantType
from support import OPENVINO, QNN, python_with

from onnxdbg import targets


def converter(wrong):
    def run(model, feeds):
        import onnxruntime

        for node in model.graph.node:
            if node.op_type == "MatMulInteger" and wrong == "refuses" and "wu_quantized" in node.input:
                raise NotImplementedError("this weight is not supported")
            if node.op_type == "Tanh" and wrong == "miscomputes":
                node.op_type = "Sigmoid"
        settings = onnxruntime.SessionOptions()
        settings.add_session_config_entry("session.x64quantprecision", "1")  # exact without VNNI too
        return onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, feeds)

    return run


@pytest.mark.parametrize(
    ("wrong", "node", "kind"), [("refuses", "up", "unsupported"), ("miscomputes", "tanh", "values")]
)
def test_a_fault_of_the_target_is_named_in_the_original(block, wrong, node, kind):
    report = block.diff(block.set(block.dynamic(), "softmax", axis=1), target=converter(wrong))
    assert [(f.nodes, f.kind) for f in report.findings] == [(["softmax"], "values"), ([node], kind)]
    assert "The fault is the target's" in report.findings[1].message


def test_a_planted_fault_on_openvino(block):
    target = targets.OpenVINO(INFERENCE_PRECISION_HINT="f32", python=python_with(OPENVINO))
    report = block.diff(block.edit(block.copy(), "root", lambda root: root * 1.01), target=target)
    assert [finding.nodes for finding in report.findings] == [["scale"]]
    assert report.target.name == "openvino" and report.coverage == 1


def test_a_static_network_on_qnn(cnn):
    target = targets.QNN(python=python_with(QNN))
    model = cnn.static(activation_type=QuantType.QUInt8)
    report = cnn.diff(model, target=target)
    assert report.status == "match", report
    assert report.step("conv2").placement == "QNNExecutionProvider" and report.sites
    report = cnn.diff(cnn.edit(model, "w2_scale", lambda scale: scale * 1.5), target=target)
    assert [finding.nodes for finding in report.findings] == [["conv2"]]


def test_what_fell_back_is_unchecked(block):
    block.node(block.model, "tanh").op_type = "Softsign"
    report = block.diff(block.copy(), target=targets.QNN(python=python_with(QNN)))
    assert (report.status, report.step("tanh").verdict) == ("inconclusive", "unchecked")


def test_a_wrong_kernel_inside_a_quantized_group(cnn):
    def steeper(model, feeds):
        import onnxruntime

        for node in model.graph.node:
            if node.op_type == "LeakyRelu":
                node.attribute[0].f = 0.2
        return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)

    model = cnn.static(activation_type=QuantType.QUInt8)
    assert cnn.diff(model, target="ort").status == "match"
    report = cnn.diff(model, target=steeper)
    assert [finding.nodes for finding in report.findings] == [["leaky"]]
    assert report.coverage == 1
