import numpy as np
import pytest
import support
from support import parse

from onnxdbg.targets import ORT

QNN, CPU = "QNNExecutionProvider", "CPUExecutionProvider"
X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(1, 2, 4, 4)


def test_renamed_fused_removed_and_folded_nodes_are_placed(make, run):
    model = parse(
        """g (float[n,2,4,4] x) => (float[1,32] y, float[1,2,4,4] z)
        <float[2,2,1,1] w = {1, 2, 3, 4}, float[2] b = {1, 2}, int64[2] flat = {1, 32}> {
            [two] two = Constant<value=float[2]{2, 2}>()
            [scale] scale = Mul(b, two)
            [conv] c = Conv(x, w)
            [norm] n = BatchNormalization(c, scale, b, b, b)
            [same] i = Identity(n)
            [erf] e = Erf(i)
            [twin] e2 = Erf(i)
            [sum] s = Add(e, e2)
            [Transpose] t = Transpose<perm=[0,1,3,2]>(s)
            [flatten] y = Reshape(t, flat)
            [shape] shape = Shape(x)
            [back] z = Reshape(y, shape)
        }"""
    )
    outcome = run(make("QNN"), model, {"x": X})
    assert outcome.placement == {
        **dict.fromkeys(["two", "scale", "same", "shape"], "folded"),
        **dict.fromkeys(["conv", "norm", "sum", "Transpose", "flatten", "back"], QNN),
        **dict.fromkeys(["erf", "twin"], CPU),
    }
    assert outcome.fallback == {"erf", "twin"}
    assert outcome.notes == ["Dynamic shapes were fixed from the inputs for QNN: x [1, 2, 4, 4]."]
    assert "QNN Conv2d" in outcome.lowered["norm"]
    assert "left to the CPU" in outcome.lowered["erf"]
    assert outcome.info.precision == "float16"


@pytest.mark.parametrize(("kind", "dtype", "provider"), [("float", "f", QNN), ("double", "d", CPU)])
def test_fused_nodes_are_placed_with_what_replaced_them(make, run, kind, dtype, provider):
    model = parse(
        f"""g ({kind}[2,2] x, float[2] v) => ({kind}[2,2] y, float[2] e, float[2] r)
        <{kind}[2,2] w = {{1, 2, 3, 4}}> {{
            [turn] t = Transpose<perm=[1,0]>(x)  [gemm] y = Gemm(t, w)  [erf] e = Erf(v)  [relu] r = Relu(v)
        }}"""
    )
    outcome = run(make("QNN"), model, {"x": np.ones((2, 2), dtype), "v": np.ones(2, "f")})
    assert outcome.lowered["turn"].startswith("y = Gemm(x, w)")
    assert outcome.placement == {"turn": provider, "gemm": provider, "erf": CPU, "relu": QNN}
    assert outcome.notes == []


def test_a_function_is_on_the_cpu_if_any_of_its_body_is(make, run):
    model = parse(
        """g (float[1,2,4,4] x) => (float[1,2,4,4] z) { [good] y = local.Good(x) [mixed] z = local.Mixed(y) }
        <domain: "local", opset_import: ["" : 18]> Good (a) => (c) { b = Relu(a) c = Tanh(b) }
        <domain: "local", opset_import: ["" : 18]> Mixed (a) => (c) { b = Erf(a) c = Tanh(b) }"""
    )
    model.opset_import.add(domain="local", version=1)
    assert run(make("QNN"), model, {"x": X}).placement == {"good": QNN, "mixed": CPU}


def test_qnn_names_its_own_fusion(make, run):
    model = parse(
        """g (float[1,2,4,4] x) => (float[1,2,4,4] y)
        <float r = {1.4142135}, float one = {1}, float h = {0.5}>
        { [a] a = Div(x, r) [b] b = Erf(a) [c] c = Add(b, one) [d] d = Mul(x, c) [e] y = Mul(d, h) }"""
    )
    outcome = run(make("QNN", soc_model=60), model, {"x": X})
    assert set(outcome.placement.values()) == {QNN}
    assert outcome.lowered["b"].endswith("QNN Gelu  # GeluFusion of a, b, c, d, e")


def test_any_plugin_provider_gets_placement_and_its_measured_precision(run, run_code):
    support.python_with(support.QNN)
    import onnxruntime_qnn as plugin

    target = ORT(
        QNN, {"backend_path": plugin.get_qnn_htp_path()}, library=plugin.get_library_path(), soc_model=57
    )
    model = parse("g (float[1,2,4,4] x) => (float[1,2,4,4] y) { [tanh] t = Tanh(x) [erf] y = Erf(t) }")
    outcome = run(target, model, {"x": X})
    assert (outcome.placement, outcome.info.precision) == ({"tanh": QNN, "erf": CPU}, "float16")
    assert run_code(target, model, {"x": X}) == [(outcome.arrays["y"].tolist(), "float32")]


def test_a_built_in_provider_that_takes_nothing_leaves_everything_to_the_cpu(run):
    import onnxruntime

    if "AzureExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("this build has only the CPU provider")
    model = parse("g (float[1,2,4,4] x) => (float[1,2,4,4] y) { [tanh] y = Tanh(x) }")
    assert run(ORT("AzureExecutionProvider"), model, {"x": X}).fallback == {"tanh"}
