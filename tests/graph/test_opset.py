import onnx
import pytest
from support import parse

from onnxdbg import OnnxdbgError
from onnxdbg.graph.model import Model
from onnxdbg.graph.opset import fit_versions

RELU = "g (float[2] x) => (float[2] y) { [n] y = Relu(x) }"


def test_a_model_that_fits_is_untouched():
    model, notes = Model(parse(RELU)), []
    assert fit_versions(model, 18, 10, notes) is model
    assert fit_versions(model, None, None, notes) is model
    assert not notes


def test_functions_are_lowered_too():
    proto = onnx.parser.parse_model("""<ir_version: 11, opset_import: ["" : 23, "local" : 1]>
        g (float[2] x) => (float[2] y) { [call] y = local.f(x) }
        <domain: "local", opset_import: ["" : 23]> f (a) => (b) { [inner] b = Identity(a) }""")
    notes = []
    lowered = fit_versions(Model(proto), 19, 9, notes).proto
    onnx.checker.check_model(lowered, full_check=True)
    assert (lowered.ir_version, lowered.opset_import[0].version) == (9, 19)
    assert lowered.functions[0].opset_import[0].version == 19
    assert "opset 23 to 19" in notes[0]
    assert proto.opset_import[0].version == 23


def test_an_operator_whose_signature_changed_is_converted():
    proto = parse("g (float[2,3] x) => (float[2,1] y) <int64[1] axes = {1}> { [n] y = ReduceMax(x, axes) }")
    lowered = fit_versions(Model(proto), 17, None, []).proto
    onnx.checker.check_model(lowered, full_check=True)
    assert [(node.name, list(node.input)) for node in lowered.graph.node] == [("n", ["x"])]


@pytest.mark.parametrize(
    ("body", "opset", "cause"),
    [("Gelu", 20, r"'n' \(Gelu\) cannot be lowered"), ("Relu", 999, "does not know")],
)
def test_what_cannot_be_lowered_is_refused(body, opset, cause):
    with pytest.raises(OnnxdbgError, match=f"{cause}.*reference="):
        fit_versions(Model(parse(RELU.replace("Relu", body), opset)), 18, None, [])
