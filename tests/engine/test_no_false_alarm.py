"""Differences that are not faults are tolerated, and their near neighbours that are faults are not."""

import numpy as np
import pytest
from planting import blamed, on_onnxruntime
from support import OPENVINO, QNN, parse, python_with

import onnxdbg
from onnxdbg import targets
from onnxdbg.targets import OpenVINO

RNG = np.random.default_rng(1)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def with_kernel(op_type, kernel):
    """onnx.reference with one operator computed in another way."""

    def target(model, feeds):
        from onnx.reference import ReferenceEvaluator
        from onnx.reference.op_run import OpRun

        def run(self, *inputs, **attributes):
            result = kernel(*inputs)
            return tuple(map(np.asarray, result if isinstance(result, tuple) else (result,)))

        replacement = type(op_type, (OpRun,), {"op_domain": "", "_run": run})
        return ReferenceEvaluator(model, new_ops=[replacement]).run(None, feeds)

    return target


def top_k_in_index_order(x, k):
    indices = np.sort(np.argsort(-x, axis=-1, kind="stable")[..., : k[0]], axis=-1)[..., ::-1]
    return np.take_along_axis(x, indices, -1), indices


def one_pass_layer_norm(x, scale):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + np.float32(1e-5)) * scale


def saturating_add(a, b):
    return np.minimum(a.astype(int) + b, 255).astype(np.uint8)


TOP_K = "g (float[3,9] x) => (int64[3,4] y) <int64[1] k={4}> {[n] v,i=TopK<sorted=%d>(x,k) [after] y=Neg(i)}"
UNARY = "g (float[4] x) => (float[4] y) {[n] t=%s(x) [after] y=Neg(t)}"
CAST = "g (float[3] x) => (int8[3] y) {[n] y=Cast<to=3>(x)}"
ADD = "g (uint8[2] x) => (uint8[2] y) {[n] y=Add(x,x)}"
NORM = "g (float[4,8] x) => (float[4,8] y) <float[8] s={1,1,1,1,1,1,1,1}> {[n] y=LayerNormalization(x,s)}"
SUM = "g (float[200000] x) => (float y) {[n] y=ReduceSum<keepdims=0>(x)}"
NAN = np.array([np.nan, -1, 2, 3], np.float32)

ALLOWED = {
    "any order": (TOP_K % 0, floats(3, 9), "TopK", top_k_in_index_order),
    "NaN": (UNARY % "Relu", NAN, "Relu", lambda x: np.fmax(x, 0)),
    "out of the integer's range": (
        CAST,
        np.float32([300, -1, 5]),
        "Cast",
        lambda x: x.clip(-128, 127).astype("i1"),
    ),
    "overflows": (ADD, np.uint8([200, 3]), "Add", saturating_add),
    "large offset": (NORM, floats(4, 8) + 300, "LayerNormalization", one_pass_layer_norm),
    "sum of": (SUM, np.full(200000, 0.1, np.float32), "ReduceSum", lambda x: np.cumsum(x)[-1]),
    "tiny": (UNARY % "Sigmoid", np.float32([-15, -16, -17, -18]), "Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
}
FAULTY = {
    "sorted TopK": (TOP_K % 1, floats(3, 9), "TopK", top_k_in_index_order),
    "wrong elements": (TOP_K % 0, floats(3, 9), "TopK", lambda x, k: top_k_in_index_order(-x, k)),
    "beside a NaN": (UNARY % "Relu", NAN, "Relu", lambda x: np.nan_to_num(np.abs(x))),
    "cast in range": (
        CAST,
        np.float32([300, -1.7, 5]),
        "Cast",
        lambda x: np.floor(x).clip(-128, 127).astype("i1"),
    ),
    "beside an overflow": (ADD, np.uint8([200, 3]), "Add", lambda a, b: saturating_add(a, b) | 1),
    "small offset": (
        NORM,
        floats(4, 8) + 1,
        "LayerNormalization",
        lambda x, s: one_pass_layer_norm(x, s) * 1.001,
    ),
    "halves": (UNARY % "Round", np.float32([0.5, 1.5, 2.5, 0.3]), "Round", lambda x: np.floor(x + 0.5)),
    "equal is not greater": (
        "g (float[2] x) => (bool[2] y) <float c={0.1}> {[n] y=Greater(x,c)}",
        np.float32([0.1, 0.7]),
        "Greater",
        np.greater_equal,
    ),
    "under a mask": (
        UNARY % "Identity",
        np.float32([-3.4e38, 1, 2, 3]),
        "Identity",
        lambda x: np.where(x > 0, 0, x).astype(np.float32),
    ),
}


@pytest.mark.parametrize("reason", ALLOWED)
def test_tolerated_with_its_reason(reason):
    text, x, op_type, kernel = ALLOWED[reason]
    report = onnxdbg.diff(parse(text), x, with_kernel(op_type, kernel), max_error=None)
    assert (report.status, report.step("n").verdict) == ("match", "tolerated")
    assert reason in report.step("n").reason


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_next_to_an_allowed_difference_is_found(name):
    text, x, op_type, kernel = FAULTY[name]
    kind = "nonfinite" if name == "beside a NaN" else "values"
    assert blamed(onnxdbg.diff(parse(text), x, with_kernel(op_type, kernel))) == [(kind, ["n"])]


def test_a_flip_that_changes_shapes_downstream_is_no_fault_of_a_node():
    model = parse("""g (float x, float[3] z) => (float[3] y) <float zero={0}, float one={1}> {
        [drift] a=Abs(x) [flip] c=Ceil(a) [range] r=Range(zero,c,one) [add] y=Add(r,z)}""")
    target = with_kernel("Abs", lambda x: np.nextafter(x, np.float32(9)))
    report = onnxdbg.diff(model, [np.float32(3), floats(3)], target)
    assert (blamed(report), report.step("flip").verdict) == ([("error", [])], "tolerated")
    assert "flip (Ceil)" in report.first.message


def test_a_flip_in_the_untouched_run_alone_is_no_fault():
    def rounds_up_when_hidden(model, feeds):
        fused = all(output.name != "a" for output in model.graph.output)
        return with_kernel("Sqrt", lambda x: np.sqrt(x) * np.float32(1 + 2e-7 * fused))(model, feeds)

    model = parse("g (float[2] x) => (float[2] y) {[drift] a=Sqrt(x) [flip] c=Ceil(a) [neg] y=Neg(c)}")
    report = onnxdbg.diff(model, np.float32([9, 2]), rounds_up_when_hidden, max_error=None)
    assert (report.status, report.step("flip").verdict) == ("match", "tolerated")


def test_random_operators_are_pinned_and_do_not_hide_a_fault():
    model = parse(
        "g (float[9] x) => (float[9] y) {[draw] r=RandomNormalLike(x) [add] a=Add(x,r) [n] y=Tanh(a)}"
    )
    report = onnxdbg.diff(model, floats(9), "evaluator")
    assert [step.verdict for step in report.steps] == ["tolerated", "match", "match"]
    assert report.ok
    assert blamed(onnxdbg.diff(model, floats(9), with_kernel("Tanh", np.sin))) == [("values", ["n"])]


def test_merged_quantization_pairs_are_no_fault():
    model = parse("""g (float[64] x) => (float[64] y) <float s={0.02}, float t={0.03}, uint8 z={128}, uint8 w={100}> {
        a=QuantizeLinear(x,s,z) b=DequantizeLinear(a,s,z)
        c=QuantizeLinear(b,t,w) d=DequantizeLinear(c,t,w) y=Neg(d)}""")
    report = onnxdbg.diff(model, floats(64), "ort")
    assert report.ok
    assert report.outputs[0].error > 1e-3
    assert any(step.verdict == "tolerated" and "merged" in step.reason for step in report.steps)


@pytest.mark.parametrize("trouble", ["values", "error"])
def test_what_only_exposing_causes_is_a_note(trouble):
    def shy(model, feeds):
        names = [output.name for output in model.graph.output]
        if "b" in names and trouble == "error":
            raise RuntimeError("cannot return b")
        return [
            value + (name == "b") for name, value in zip(names, on_onnxruntime(model, feeds), strict=True)
        ]

    model = parse("g (float[4] x) => (float[4] y) {a=Sin(x) b=Cos(a) c=Exp(b) y=Neg(c)}")
    report = onnxdbg.diff(model, floats(4), shy)
    assert (report.status, report.coverage) == ("match", 1)
    assert any("exposed" in note for note in report.notes)


@pytest.mark.parametrize(
    ("last", "even_when_read", "blamed"), [("Neg", False, []), ("Tanh", False, ["d"]), ("Neg", True, ["b"])]
)
def test_a_shape_that_is_wrong_only_at_the_end_of_a_cut_is_no_fault(last, even_when_read, blamed):
    def leaving_its_layout(model, feeds):
        import onnxruntime

        if len(model.graph.output) > 2:  # so that the exposed run is cut after b
            raise RuntimeError("too many outputs")
        read = () if even_when_read else {name for node in model.graph.node for name in node.input}
        odd = {node.output[0] for node in model.graph.node if node.op_type == "Tanh"}.difference(read)
        values = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
        return [y[..., None] if v.name in odd else y for v, y in zip(model.graph.output, values, strict=True)]

    nodes = f"[a] p = Abs(x) [b] q = Tanh(p) [c] r = Concat<axis=0>(q, x) [d] y = {last}(r)"
    report = onnxdbg.diff(
        parse(f"g (float[2,3] x) => (float[4,3] y) {{ {nodes} }}"), None, leaving_its_layout
    )
    assert [finding.nodes[0] for finding in report.findings] == blamed


def test_a_target_that_changes_between_runs_is_said_to():
    def noisy(x):
        return np.tanh(x) + np.random.default_rng().uniform(0.1, 1, x.shape).astype(x.dtype)

    report = onnxdbg.diff(parse(UNARY % "Tanh"), floats(4), with_kernel("Tanh", noisy))
    assert blamed(report) == [("values", ["n"])]
    assert "changes between runs" in report.first.message


def test_a_fusion_that_avoids_an_overflow_is_no_fault():
    model = parse("g (float[3] x) => (float[3] y) <float one={1}> {e=Exp(x) s=Add(e,one) y=Log(s)}")
    target = OpenVINO(INFERENCE_PRECISION_HINT="f32", python=python_with(OPENVINO))
    report = onnxdbg.diff(model, np.float32([-1, 2, 100]), target, max_error=None)
    assert report.ok, report
    assert np.isinf(report.outputs[0].expected[2])
    assert any("overflows" in step.reason for step in report.steps if step.verdict == "tolerated")


BUCKETS = """g (float[4] x) => (int64[4] y) <int64 eight={8}, int64 last={15}, float one={1}> {
    l=Log(x) [cast] c=Cast<to=7>(l) [add] a=Add(c,eight) m=Min(a,last) near=Less(x,one) y=Where(near,eight,m)}"""
DISTANCES = np.float32([0, 0.1, 30, 2])


def test_what_follows_an_undefined_cast_is_no_fault():
    target = OpenVINO(INFERENCE_PRECISION_HINT="f32", python=python_with(OPENVINO))
    model = parse(BUCKETS.replace("=> (", "=> (int64[4] a, "))
    report = onnxdbg.diff(model, DISTANCES, target, max_error=None)
    assert (report.status, report.step("cast").verdict) == ("match", "tolerated"), report


def test_a_fault_beside_what_follows_an_undefined_cast_is_found():
    saturating = with_kernel("Add", lambda a, b: (a + b).clip(-(2**31), None))
    assert onnxdbg.diff(parse(BUCKETS), DISTANCES, saturating).ok
    wrong = with_kernel("Add", lambda a, b: (a + b).clip(-(2**31), 10))
    assert blamed(onnxdbg.diff(parse(BUCKETS), DISTANCES, wrong)) == [("values", ["add"])]


def test_only_the_node_that_overflows_float16_is_blamed():
    model = parse("""g (float[2,8] x) => (float[2,1] y) <int64[1] axes={1}, float tiny={0.001}> {
        [square] s=Mul(x,x) [mean] m=ReduceMean(s,axes) [add] a=Add(m,tiny) y=Sqrt(a)}""")
    x = np.linspace(1, 2, 16, dtype=np.float32).reshape(2, 8)
    x[0, 3] = 2000
    report = onnxdbg.diff(model, x, targets.QNN(python=python_with(QNN)))
    assert blamed(report) == [("values", ["square"])]
    assert [report.step(name).verdict for name in ("mean", "add")] == ["inherited", "inherited"]


def test_only_the_node_that_overflows_32_bits_is_blamed():
    model = parse("""g (int64[3] x) => (int64[3] y) <int64 axis={0}, int64 two={2}> {
        [sum] s=CumSum(x,axis) [half] y=Div(s,two)}""")
    report = onnxdbg.diff(model, np.int64([2**30] * 3), OpenVINO(python=python_with(OPENVINO)))
    assert blamed(report) == [("values", ["sum"])]


def test_a_second_fault_after_an_overflow_is_found():
    def narrow_and_wrong(model, feeds):
        for node in model.graph.node:
            node.op_type = {"Neg": "Abs"}.get(node.op_type, node.op_type)
        return with_kernel("Add", lambda a, b: (a + b).astype(np.int32).astype(np.int64))(model, feeds)

    model = parse("g (int64[2] x) => (int64[2] y) {[add] s=Add(x,x) [neg] y=Neg(s)}")
    report = onnxdbg.diff(model, np.int64([2**30, 5]), narrow_and_wrong)
    assert blamed(report) == [("values", ["add"]), ("values", ["neg"])]


@pytest.mark.parametrize("seed", range(3))
def test_softmax_of_large_logits_in_float16_is_no_fault(seed):
    model = parse("g (float[400,8] x) => (float[400,8] y) {[n] y=Softmax(x)}")
    x = np.random.default_rng(seed).normal(280, 2, (400, 8)).astype(np.float16).astype(np.float32)
    report = onnxdbg.diff(model, x, targets.QNN(python=python_with(QNN)))
    assert (report.status, report.step("n").verdict) == ("match", "tolerated"), report
