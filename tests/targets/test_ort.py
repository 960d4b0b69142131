import ml_dtypes
import numpy as np
import onnx
import pytest
from support import parse

from onnxdbg.targets import ORT
from onnxdbg.targets.resolve import default_reference

X = np.array([[0.25, 0.75]], np.float32)


@pytest.mark.parametrize("beside_bfloat16", [False, True])
def test_every_kind_of_value_passes_through_untyped_outputs(run, beside_bfloat16):
    model = parse(
        """g (seq(float[1,2]) seq, seq(int64[1]) none, optional(float[2]) absent, optional(float[1,2]) there,
              string[2] text, float[0,3] empty, bool flag, float[1,2] x) => () {
            seq2 = Identity(seq)  none2 = Identity(none)  absent2 = Identity(absent)  there2 = Identity(there)
            text2 = Identity(text)  empty2 = Neg(empty)  flag2 = Not(flag)
            maps = ai.onnx.ml.ZipMap<classlabels_strings=["b", "a"]>(x)
            half = Cast<to=16>(x)  nothing = Cast<to=16>(empty)
        }"""
    )
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    for node in model.graph.node[: None if beside_bfloat16 else -2]:
        model.graph.output.add(name=node.output[0])
    feeds = {"seq": [X, 2 * X], "none": [], "absent": None, "there": X, "x": X, "flag": np.array(True)}
    feeds |= {"text": np.array(["é", ""], object), "empty": np.zeros((0, 3), "f")}
    outcome = run(default_reference(), model, feeds)
    assert outcome.failure is None
    arrays = outcome.arrays
    assert [item.tolist() for item in arrays["seq2"]] == [X.tolist(), (2 * X).tolist()]
    assert (arrays["none2"], arrays["absent2"], arrays["there2"].tolist()) == ([], None, X.tolist())
    assert (arrays["text2"].tolist(), arrays["empty2"].shape, arrays["flag2"].tolist()) == (
        ["é", ""],
        (0, 3),
        False,
    )
    assert [item.tolist() for item in arrays["maps"]] == [[0.75, 0.25]]
    if beside_bfloat16:
        assert (arrays["half"].dtype, arrays["half"].tolist()) == (ml_dtypes.bfloat16, X.tolist())
        assert arrays["nothing"].shape == (0, 3)


def test_the_limits_are_the_last_versions_that_load(run):
    def attempt(opset, ir_version):
        model = parse("g (float[1,2] x) => (float[1,2] y) { y = Relu(x) }", opset)
        model.ir_version = ir_version
        return run(ORT(), model, {"x": X})

    facts = attempt(13, 8).facts
    assert attempt(facts["max_opset"], facts["max_ir_version"]).failure is None
    assert attempt(facts["max_opset"] + 1, 8).failure
    assert attempt(13, facts["max_ir_version"] + 1).failure


def test_lowered_shows_a_fusion_unless_it_is_turned_off(run):
    model = parse(
        """g (float[1,2] x) => (float[1,2] y) <float[2,2] w = {1, 2, 3, 4}, float[2] b = {1, 2}>
        { [fold] c = Neg(b) [mm] m = MatMul(x, w) [add] a = Add(m, c) [relu] y = Relu(a) }"""
    )
    lowered = run(ORT(), model, {"x": X}).lowered
    assert lowered["mm"] == "y = com.microsoft.FusedGemm(x, w, c)\n# shared with add, relu"
    assert "folded" in lowered["fold"]
    assert run(ORT(optimize="basic"), model, {"x": X}).lowered["relu"] == "y = Relu(a)"
    without = ORT(options={"optimization.disable_specified_optimizers": "GemmActivationFusion"})
    assert run(without, model, {"x": X}).lowered["relu"] == "y = Relu(a)"


@pytest.mark.parametrize(
    ("node", "stage"),
    [("y = Reshape(a, s)", "run"), ("y = Add(a, s)", "compile"), ("y = MatMul(a, a)", "compile")],
)
def test_a_failure_names_its_node(run, node, stage):
    model = parse(f"g (float[1,2] x, int64[1] s) => () {{ [fine] a = Relu(x) [bad] {node} }}")
    model.graph.output.append(onnx.ValueInfoProto(name="y"))
    failure = run(default_reference(), model, {"x": X, "s": np.array([5])}).failure
    assert (failure.node, failure.stage) == ("bad", stage)
