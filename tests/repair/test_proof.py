"""The proof turns down a form that is wrong only at an edge, on the reference or on the target, and no right one."""

import copy

import numpy as np
import onnx
import pytest
from planting import on_onnxruntime
from repair import examples
from repair.forms import facts_of, run

import onnxdbg
from onnxdbg.graph.model import Model
from onnxdbg.repairing.patch import patched
from onnxdbg.repairing.problems import cut_case
from onnxdbg.repairing.proof import Prover
from onnxdbg.repairing.rules import ORDERED, Place, table
from onnxdbg.repairing.runs import Runs


class Plain(onnxdbg.targets.Target):
    def run(self, job):
        return on_onnxruntime(job.model, job.feeds)


class InFloat16(Plain):
    """Rounds every float input, constant and result, as an accelerator does."""

    precision = "float16"

    def run(self, job):
        values = job.feeds | {
            one.name: onnx.numpy_helper.to_array(one) for one in job.model.graph.initializer
        }
        for node in job.model.graph.node:
            with np.errstate(over="ignore"):
                feeds = {name: values[name] for name in node.input if name}
                feeds = {n: v.astype("f2").astype("f4") if v.dtype == "f4" else v for n, v in feeds.items()}
            inputs = [
                onnx.helper.make_tensor_value_info(n, onnx.helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
                for n, v in feeds.items()
            ]
            single = copy.deepcopy(job.model)
            outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
            single.graph.CopyFrom(onnx.helper.make_graph([node], "one", inputs, outputs))
            values.update(zip(node.output, on_onnxruntime(single, feeds), strict=True))
        return [values[name] for name in job.output_names]


class WithoutNaN(Plain):
    def run(self, job):
        return on_onnxruntime(job.model, {name: np.nan_to_num(value) for name, value in job.feeds.items()})


class In32Bits(Plain):
    def run(self, job):
        return on_onnxruntime(job.model, {name: v.astype("i4").astype("i8") for name, v in job.feeds.items()})


class WithNaiveSoftplus(Plain):
    def run(self, job):
        graph = job.model.graph
        for node in [node for node in graph.node if node.op_type == "Softplus"]:
            x = node.input[0]
            graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1), f"~1{x}"))
            graph.node.append(onnx.helper.make_node("Exp", node.input, [f"~power{x}"]))
            graph.node.append(onnx.helper.make_node("Add", [f"~power{x}", f"~1{x}"], [f"~sum{x}"]))
            node.op_type, node.input[0] = "Log", f"~sum{x}"
        return on_onnxruntime(job.model, job.feeds)


def objections(example, rules, target=None, fix=None):
    """For each form: the objection at the edges, on the target if one is given. All pass on ordinary values."""
    model, feeds = examples.build(example)
    request = onnxdbg.diff(
        *examples.build("float[N] x | y = Neg(x)"), target or "ort", progress=False
    ).live.request
    facts = facts_of(model, feeds, fix=fix)
    nodes = facts.graph.nodes
    patches = [patch for rule in rules for patch in rule.patches(Place(facts, nodes, nodes, "values"))]
    assert patches
    with Runs(request, lambda *_: None) as runs:
        prover, case = Prover(runs, facts), cut_case(runs, facts.graph, facts.traces[0], facts.graph.names)
        for patch in patches:
            np.testing.assert_allclose(
                run(patched(Model(model), [patch])[0].proto, feeds)[0], run(model, feeds)[0], 1e-2, 1e-3
            )
        check = prover.objection_on_target if target else prover.objection_at_edges
        return [check(patch, case, facts) for patch in patches]


def written(form):
    return [table.node("expand", None, "Computes {op} by a form of the test's.", form)]


def named(name):
    return [rule for rule in ORDERED if rule.name == name]


def by_moments(b, x, scale):
    mean = b.ReduceMean(x, axes=[-1])
    size = b.Max(b.ReduceMax(b.Abs(x), axes=[-1]), 1)  # so that only the offset is wrong
    x, mean = b.Div(x, size), b.Div(mean, size)
    variance = b.Abs(b.Sub(b.ReduceMean(b.Mul(x, x), axes=[-1]), b.Mul(mean, mean)))
    return b.Mul(b.Div(b.Sub(x, mean), b.Sqrt(b.Add(variance, b.Div(b.Div(1e-5, size), size)))), scale)


def by_equal(b, x):
    places = b.Where(b.Equal(x, b.ReduceMin(b.Add(x, b.Sub(b.ReduceSum(x), b.ReduceSum(x))))), b.steps(5), 5)
    return b.ReduceMin(places)


VECTOR = "float[N] x | y = "
WRONG_AT_AN_EDGE = {
    "overflow": (VECTOR + "Softplus(x)", lambda b, x: b.Log(b.Add(b.Exp(x), 1))),
    "cancellation": (VECTOR + "Sinh(x)", lambda b, x: b.Mul(b.Sub(b.Exp(x), b.Exp(b.Neg(x))), 0.5)),
    "lost NaN": (VECTOR + "Relu(x)", lambda b, x: b.Where(b.Greater(x, 0), x, 0)),
    "infinity": (VECTOR + "Relu(x)", lambda b, x: b.Mul(x, b.cast(b.Greater(x, 0), np.float32))),
    "negative zero": (VECTOR + "Abs(x)", lambda b, x: b.Neg(b.Sub(b.Min(x, 0), b.Max(x, 0)))),
    "a range that is not stated": (VECTOR + "Cos(x)", lambda b, x: b.Sin(b.Add(x, np.float32(np.pi / 2)))),
    "integers": ("int32[N] x | y = Neg(x)", lambda b, x: b.cast(b.Neg(b.cast(x, np.float32)), np.int32)),
    "offset rows": ("float[N,4] x, float[4] w | y = LayerNormalization(x, w)", by_moments),
    "large rows": ("float[N,L] x | y = LogSoftmax(x)", lambda b, x: b.Log(b.Softmax(x))),
    "tiny beside huge": ("float[N,L] x | y = Transpose(x)", lambda b, x: b.Sub(b.Add(b.Transpose(x), 1), 1)),
    "an index for NaN": ("float[5] x | y = ArgMin(x)", by_equal),
    "another size": ("float[N] x | y = ReduceMean(x)", lambda b, x: b.ReduceSum(b.Div(x, 2))),
    "a length of 1": (
        "float[N,L] x | y = Pad(x, crop)",
        lambda b, x, _: b.Pad(b.slice(x, 1, 2, 99), pads=[0, 0, 1, 3]),
    ),
}


@pytest.mark.parametrize("name", WRONG_AT_AN_EDGE)
def test_a_form_that_is_wrong_at_an_edge_is_turned_down(name):
    example, form = WRONG_AT_AN_EDGE[name]
    (objection,) = objections(example, written(form))
    assert "differs from the original on the reference" in objection


@pytest.mark.parametrize(
    "op", ["Softplus", "ReduceLogSumExp", "MeanVarianceNormalization", "LayerNormalization"]
)
def test_a_naive_function_body_is_turned_down_and_the_stable_form_is_not(op):
    example = next(one for one in examples.EXAMPLES if f"y = {op}" in one)
    assert all(objections(example, named("function-body")))
    assert not any(objections(example, named("expand")))


@pytest.mark.parametrize(
    "part",
    [
        "Sigmoid(",
        "Elu<",
        "y = Sin(",
        "Cast<to=6>",
        "ArgMax<axis=1>",
        "y = MaxPool<kernel_shape=[3",
        "DFT(",
        '"border"',
    ],
)
def test_what_the_reference_gets_wrong_or_leaves_open_is_no_objection(part):
    assert not any(objections(next(one for one in examples.EXAMPLES if part in one), named("expand")))


def test_a_form_with_a_range_states_it_and_gives_nan_beyond():
    model, feeds = examples.build(VECTOR + "Sin(x)")
    facts = facts_of(model, feeds)
    place = Place(facts, facts.graph.nodes, facts.graph.nodes, "values")
    (patch,) = [patch for rule in ORDERED for patch in rule.patches(place) if patch.ranges]
    assert patch.ranges == {f'the input of Sin "{facts.graph.names[0]}" is within ±256'}
    x = np.float32([1e-9, -200, 257, 1e20])
    (y,) = run(patched(facts.graph.model, [patch])[0].proto, {"x": x})
    np.testing.assert_allclose(y, [1e-9, np.sin(-200), np.nan, np.nan], 1e-4)


@pytest.mark.parametrize(
    ("example", "form"),
    [
        (VECTOR + "IsInf(x)", lambda b, x: b.Greater(b.Abs(x), np.finfo("f4").max)),
        ("float[N,L] x | y = ReduceL2(x, last)", lambda b, x, _: b.Sqrt(b.ReduceSum(b.Mul(x, x), axes=[-1]))),
    ],
)
def test_a_form_must_hold_in_the_precision_of_the_target(example, form):
    assert objections(example, written(form), Plain()) == [None]
    assert "wrong on the target" in objections(example, written(form), InFloat16())[0]
    assert not any(objections(example, named("expand"), InFloat16()))


def test_what_a_target_cannot_hold_at_all_is_not_held_against_a_form():
    assert objections(VECTOR + "Softplus(x)", named("expand"), WithoutNaN()) == [None]
    assert not any(objections("int64[N] x | y = Neg(x)", named("expand"), In32Bits()))
    assert "wrong on the target" in objections(VECTOR + "IsNaN(x)", named("expand"), WithoutNaN())[0]


def test_a_weak_operator_counts_against_a_form_only_if_the_edit_brings_it():
    target = WithNaiveSoftplus()
    assert not any(
        objections("float[N] x | a = Neg(x) y = Softplus(a)", named("break-fusion"), target, fix=())
    )
    brought = written(lambda b, x: b.Sub(b.Softplus(b.Neg(x)), b.Softplus(x)))
    assert objections(VECTOR + "Neg(x)", brought, Plain()) == [None]
    assert "wrong on the target" in objections(VECTOR + "Neg(x)", brought, target)[0]
