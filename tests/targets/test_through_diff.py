import json

import numpy as np
import onnx.reference
import support
from support import parse

import onnxdbg
from onnxdbg import cli

X = np.random.default_rng(0).standard_normal((8, 4)).astype(np.float32)


def test_a_fallback_is_unchecked_and_a_folded_node_is_not(make):
    model = parse(
        """g (float[n,4] x) => (float[n,4] y)
        { [shape] s = Shape(x) [tanh] t = Tanh(x) [erf] e = Erf(t) [back] y = Reshape(e, s) }"""
    )
    report = onnxdbg.diff(model, X, make("QNN"), progress=False)
    assert report.status == "inconclusive"
    assert [step.node for step in report.steps if step.verdict == "unchecked"] == ["erf"]
    assert report.step("tanh").placement == "QNNExecutionProvider"
    assert report.step("erf").placement == "CPUExecutionProvider"
    assert any("fixed from the inputs" in note for note in report.notes)


def test_a_fault_of_a_pipeline_is_found_at_its_node(make, relu_to_abs):
    model = parse("g (float[8,4] x) => (float[8,4] y) { [a] a = Neg(x) [b] b = Relu(a) [c] y = Exp(b) }")
    report = onnxdbg.diff(model, X, make("TVM", pipeline=relu_to_abs), progress=False)
    assert [(finding.kind, list(finding.nodes)) for finding in report.findings] == [("values", ["b"])]
    assert report.step("b").lowered == "b: float32[8,4] = R.nn.relu(a)"


def test_a_function_is_named_in_the_report():
    def narrow(model, feeds):
        outputs = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
        return [y.astype(np.int32) if y.dtype == np.int64 else y for y in outputs]

    model = parse("g (float[8,4] x) => (int64[1,4] y) { [relu] r = Relu(x) [best] y = ArgMax(r) }")
    report = onnxdbg.diff(model, X, narrow, progress=False)
    assert str(report).startswith("Diverged on narrow: ")
    assert (report.first.kind, list(report.first.nodes)) == ("dtype", ["best"])


def test_options_come_from_the_command_line(capsys):
    support.python_with(support.OPENVINO)
    model, inputs = support.case("qnn-indices-correct")
    command = ["diff", str(model), "--inputs", str(inputs), "--json", "--target", "openvino", "--option"]
    assert cli.main([*command, "INFERENCE_PRECISION_HINT=f32", "--option", "dynamic=false"]) == 0
    assert json.loads(capsys.readouterr().out)["target"]["precision"] == "float32"
    assert cli.main([*command, "NUM_STREAMS=many"]) == 2
    assert "NUM_STREAMS" in capsys.readouterr().err
