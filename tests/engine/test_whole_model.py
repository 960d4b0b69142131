"""What the user's own run shows is never lost: failures, types, small values, and faults on later samples."""

import time

import numpy as np
import onnx
import pytest
from interpreting import Interpreter, Retyped
from planting import Planted, X, blamed, chain, on_onnxruntime
from support import parse

import onnxdbg

pytestmark = pytest.mark.quick


def named(text, opset=18, **weights):
    model = parse(text, opset)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f4")


def test_a_shape_that_follows_from_a_fused_flip_is_no_fault():
    text = "g (float[4] x) => (int64[1,?] y) { a = Sqrt(x) g = Greater(a, three) y = NonZero(g) }"
    model, x = named(text, three=np.float32(3)), np.float32([9, 16, 1, 25])
    rounded = ("a", lambda value, run: np.nextafter(value, np.float32(9)) if run.hidden("a") else value)
    assert not onnxdbg.diff(model, x, Interpreter([rounded]), max_error=None).findings
    shorter = ("y", lambda value, run: value[:, 1:] if run.hidden("g") else value)
    report = onnxdbg.diff(model, x, Interpreter([shorter]), max_error=None)
    assert blamed(report) == [("shape", ["g", "y"])]


def test_a_fusion_that_changes_only_a_dtype_is_found():
    model = named("g (float[4,8] x) => (int64[4,1] at) { s = Sigmoid(x) at = ArgMax<axis=1>(s) }")
    target = Interpreter(
        [("at", lambda value, run: Retyped(value.astype("i4")) if run.hidden("s") else value)]
    )
    assert blamed(onnxdbg.diff(model, normal(4, 8), target)) == [("dtype", ["s", "at"])]


HEADS = """g (float[16,400] x) => (float[24,400] y) { b = MatMul(wb, x) boxes = Abs(b)
    s = MatMul(ws, x) scores = Sigmoid(s) y = Concat<axis=0>(boxes, scores) }"""
ONE_HEAD = "g (float[16,400] x) => (float[24,400] y) { t = Tanh(x) s = MatMul(w, t) y = Neg(s) }"


def small_values(text):
    wb, ws = normal(4, 16) * 200, normal(20, 16) / 16
    return named(text, **({"wb": wb, "ws": ws} if text is HEADS else {"w": np.concatenate([wb, ws])}))


def in_half(*changes):
    rounding = [(name, lambda value, run: value.astype("f2")) for name in ("t", "b", "s", "scores")]
    return Interpreter([*changes, *rounding], "float16")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("text", [HEADS, ONE_HEAD], ids=["concat", "one-product"])
def test_a_fault_in_small_values_beside_large_ones_leads_to_its_node(text, fused):
    def fault(value, run):
        wrong = np.concatenate([value[:-20], -value[-20:]])
        return wrong if run.hidden("s") or not fused else value

    report = onnxdbg.diff(small_values(text), normal(16, 400), in_half(("s", fault)))
    [finding] = report.findings
    assert finding.kind == "values" and finding.nodes[0] == "s" and len(finding.nodes) == 1 + fused


@pytest.mark.parametrize("text", [HEADS, ONE_HEAD], ids=["concat", "one-product"])
def test_rounding_of_small_values_is_no_fault(text):
    assert onnxdbg.diff(small_values(text), normal(16, 400), in_half()).ok


def test_a_sigmoid_that_is_accurate_only_next_to_one_is_not_blamed_for_its_tail():
    model = named("g (float[2,400] x) => (float[2,400] y) { y = Sigmoid(x) }")
    x = normal(2, 400) / 4 - np.float32([[0], [10]])
    assert onnxdbg.diff(model, x, Interpreter([("y", lambda value, run: value + 1e-7)])).ok


def test_a_target_that_avoids_the_references_float16_overflow_is_judged_without_it():
    model = named("""g (float16[2,8] x) => (float16[2,8] y)
        { s = Mul(x, x) m = ReduceMean(s) r = Sqrt(m) y = Div(x, r) }""")
    x = (normal(2, 8) * 400).astype("f2")
    report = onnxdbg.diff(model, [{"x": x}, {"x": x * 2}], "ort")
    assert report.ok and report.final_error < 1e-3 and "stays in float32" in str(report)
    wrong = changes_last_output_when_fused({"Mul", "ReduceMean", "Sqrt", "Div"}, np.negative)
    assert not onnxdbg.diff(model, x, wrong).ok


def takes_no_scalar(model, feeds):
    if scalars := [name for name, value in feeds.items() if not value.ndim]:
        raise ValueError(f"an input must have a dimension, and {scalars[0]} has none")
    return Planted({"wrong": "values"})(model, feeds)


def test_an_input_that_the_target_refuses_is_one_finding_and_the_nodes_are_still_checked():
    model = named(
        """g (float[4] x, float k, int64 n) => (float[4] y) { a = Mul(x, k) f = Cast<to=1>(n)
        m = ReduceMax<keepdims=0>(a) wrong = Add(m, f) d = Div(wrong, k) y = Sub(x, d) }"""
    )
    report = onnxdbg.diff(model, {"x": normal(4), "k": np.float32(2), "n": np.int64(3)}, takes_no_scalar)
    assert blamed(report) == [("error", []), ("values", ["wrong"])] and report.coverage == 1
    assert report.first.tensor == "k" and '"n" (int64[])' in report.first.message


def test_a_scalar_input_that_only_a_cut_makes_is_no_finding():
    text = "g (float[4] x) => (float[4] y) { wrong = ReduceMax<keepdims=0>(x) n = Neg(wrong) y = Sub(x, n) }"
    report = onnxdbg.diff(named(text), normal(4), takes_no_scalar)
    assert blamed(report) == [("values", ["wrong"])] and report.coverage == 1


def gathers_on_the_first_axis(model, feeds):
    for node in model.graph.node:
        if node.op_type == "Gather":
            del node.attribute[:]
    return Planted()(model, feeds)


def test_the_victims_of_a_wrong_shape_are_not_blamed_when_the_culprit_fails_in_another_way():
    text = "g (float[3,40] x) => (float[3,4] y) { a = Gather<axis=1>(x, at) b = Neg(a) c = Relu(b) y = Gemm(c, w) }"
    report = onnxdbg.diff(
        named(text, at=[0, 39, 1], w=normal(3, 4)), normal(3, 40), gathers_on_the_first_axis
    )
    assert blamed(report) == [("error", ["a"])]


def test_a_fusion_with_a_random_node_is_found():
    def doubles_fused_noise(model, feeds):
        outputs = {output.name for output in model.graph.output}
        if {"r", "y"} <= {node.name for node in model.graph.node} and "r" not in outputs:
            next(node for node in model.graph.node if node.name == "y").op_type = "Sub"
        return on_onnxruntime(model, feeds)

    model = named("g (float[3,4] x) => (float[3,4] y) { r = RandomUniformLike(x) y = Add(x, r) }")
    assert blamed(onnxdbg.diff(model, X, doubles_fused_noise)) == [("values", ["r", "y"])]


def changes_last_output_when_fused(ops, change):
    def target(model, feeds):
        outputs = on_onnxruntime(model, feeds)
        exposed = {output.name for output in model.graph.output}
        if ops <= {node.op_type for node in model.graph.node} and "r" not in exposed:
            outputs[-1] = change(outputs[-1])
        return outputs

    return target


@pytest.mark.parametrize(
    "draw",
    ["Bernoulli(s)", "Dropout(s, half, yes)", "Multinomial<sample_size=4>(s)"],
    ids=lambda text: text[:7],
)
def test_a_fusion_is_found_where_an_input_holds_the_probabilities(draw):
    text = f"g (float[3,4] x) => (float[3,4] y) {{ s = Sigmoid(x) r = {draw} y = Pow(x, r) }}"
    model, x = named(text, half=np.float32(0.5), yes=True), abs(normal(3, 4))
    assert onnxdbg.diff(model, x, on_onnxruntime).ok
    target = changes_last_output_when_fused({model.graph.node[1].op_type, "Pow"}, np.negative)
    assert blamed(onnxdbg.diff(model, x, target)) == [("values", ["r", "y"])]


@pytest.mark.parametrize(
    ("change", "kind"), [(np.float64, "dtype"), (np.ravel, "shape"), (np.negative, "accuracy")]
)
def test_the_users_own_run_is_compared_although_its_random_values_differ(change, kind):
    model = named("""g (float[3,4] x) => (float[3,4] y, float[3,4] z)
        { r = RandomNormalLike(x) q = RandomUniformLike(x) y = Add(r, q) z = Neg(x) }""")
    target = changes_last_output_when_fused({"RandomNormalLike", "RandomUniformLike", "Neg"}, change)
    assert blamed(onnxdbg.diff(model, X, target)) == [(kind, [])]


@pytest.mark.parametrize(("largest", "nodes"), [(255, [["q"]]), (255 * 0.37, [])])
def test_only_an_exact_tie_must_go_to_the_even_code(largest, nodes):
    model = named("g (float[4] x) => (uint8[4] q) { q, s, z = DynamicQuantizeLinear(x) }")
    x = (np.array([255, 0.5, 2.5, 7]) * largest / 255).astype("f4")
    target = Interpreter(
        [("q", lambda value, run: np.uint8([255, 1, 3, 7]) if value.shape == (4,) else value)]
    )
    assert [finding.nodes for finding in onnxdbg.diff(model, x, target).findings] == nodes


@pytest.mark.parametrize(("bound", "nodes"), [(2**30, []), (2**31 - 1, []), (-1, [["e"]])])
def test_a_slice_bound_may_be_any_very_large_number(bound, nodes):
    model = named(
        "g (float[8] x) => (float[?] y) { e = Identity(end) y = Slice(x, one, e) }", one=[1], end=[2**63 - 1]
    )
    report = onnxdbg.diff(model, normal(8), Interpreter([("e", lambda value, run: [bound])]))
    assert [finding.nodes for finding in report.findings] == nodes


def test_a_failure_is_still_reported_when_the_budget_ends_after_another_finding():
    def target(model, feeds):
        names = {node.name for node in model.graph.node}
        if "n0" in names:
            raise NotImplementedError("Sin is not supported")
        if names == {"~control"} or len(names) == 1:
            return on_onnxruntime(model, feeds)
        if len(names) < 7:
            time.sleep(600)
        raise RuntimeError("the allocator is broken")

    onnxdbg.diff(chain(1), X, target)  # so that the budget is not spent on starting workers
    report = onnxdbg.diff(chain(8), X, target, budget=6)
    assert sorted(blamed(report)) == [("error", []), ("unsupported", ["n0"])]


def fails_on_large_values(value, run):
    if value.max() > 100:
        raise RuntimeError("out of range")
    return value + 1


def test_a_later_sample_has_its_own_outputs_failures_and_inputs():
    model = named("g (float[4] x) => (float[4] y) { a = Neg(x) b = Abs(a) y = Sqrt(b) }")
    samples = [{"x": np.float32([1, 2, 3, 4]) * scale} for scale in (1, 2, 50)]
    large_only = ("y", lambda value, run: value * (1 + (value.max() > 2.7)))
    report = onnxdbg.diff(model, samples, Interpreter([("b", fails_on_large_values), large_only]))
    assert {(one.kind, *one.nodes, one.sample) for one in report.findings} == {
        ("values", "b", 0),
        ("values", "y", 1),
        ("error", "b", 2),
    }
    assert report.sample_outputs[1][0].actual is not None
    [read] = report.step("y").operands
    assert np.array_equal(read.expected, samples[1]["x"])


def test_only_repeats_of_one_fault_share_a_key():
    text = """g (float[4] x, double[4] z) => (float[4] a, float[4] b, float[4] c, double[4] d)
        { a = Abs(x) b = Abs(x) c = Abs(x) d = Abs(z) }"""
    changes = [(name, lambda value, run: -value) for name in "abd"] + [
        ("c", lambda value, run: value * 1.001)
    ]
    report = onnxdbg.diff(named(text), {"x": normal(4), "z": normal(4).astype("f8")}, Interpreter(changes))
    a, b, c, d = (finding.repeat_key for finding in report.findings)
    assert a == b and len({a, c, d}) == 3
