"""Every form that a rule offers equals the original node. ONNX's own node tests supply most of the nodes."""

import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from repair.forms import forms, run
from support import parse

from onnxdbg.graph.model import Model
from onnxdbg.graph.opset import fit_versions
from onnxdbg.repairing.rules import ORDERED

RANDOM = np.random.default_rng(0)
CONSTANT_OPERANDS = ("Resize", "Upsample", "Pow", "CumSum", "CumProd", "Dropout")
# onnxruntime draws random numbers or overwrites an input, or Pad crops more than there is. In a repair, the proof
# on the reference turns such a form down.
LEFT_OUT = (
    "bernoulli",
    "random",
    "training",
    "_expanded",
    "negative_pad",
    "attention_4d_with_past_and_present_qk",
)
NODES = [  # what the node tests lack
    ("float[2,3] x, float[3] s", "float y, float m, float d", "y, m, d = LayerNormalization(x, s, s)"),
    ("float[2,0] e, float[2,3] x", "float y", "y = Concat <axis=-1> (e, x)"),
    ("float[4,3] x, int32[2] i", "float y", "y = Gather(x, i)"),
    ("float[2,3,2] x, int64[1] axis", "float y", "a = Abs(axis) y = CumSum(x, a)"),
    ("float[2,3] x, double[1] like", "double y", "y = CastLike(x, like)"),
    ("float[2,3] x, float[1] low", "float y", "y = Clip(x, low)"),
    ("float[2,3] x, float[3] b", "float y", "y = com.microsoft.BiasGelu(x, b)"),
    ("float[2,3] x, float[3] b", "float y", "y = com.microsoft.FastGelu(x, b)"),
    ("float[2,3] x", "float y", "y = com.microsoft.QuickGelu(x)"),
    ("float[1,2,4] x, float[4] g", "float y", "y = com.microsoft.SkipLayerNormalization(x, x, g, g, g)"),
    (
        "float[1,2,4] x, float[4] g",
        "float y",
        "y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, g, g)",
    ),
    ("float[3,2] x, float[3,4] w", "float y", "y = com.microsoft.FusedMatMul <transA=1, alpha=0.5> (x, w)"),
    ("float[1,1,3] x, float[3] s", "float y", 'y = Resize <mode="linear"> (x, "", twice)'),
    ("float[2,2,3,1] x", "float y", "y = MeanVarianceNormalization <axes=[0,2,3]> (x)"),
    ("bool[8] p", "bool y", "y = Not(p)"),
    ("bool[8] p, bool[8] q", "bool y", "y = And(p, q)"),
    ("bool[8] p, bool[8] q", "bool y", "y = Or(p, q)"),
    ("float[8] x", "int32 y", "y = Cast <to=6> (x)"),
    ("int32[8] i", "bool y", "y = Cast <to=9> (i)"),
    ("bool[8] p", "float y", "y = Cast <to=1> (p)"),
    ("int64[2,3] i, float[2] v", "float y", "y = OneHot <axis=1> (i, three, v)"),
    ("float[1,2,3,3] x", "float y", "y = GlobalLpPool <p=3> (x)"),
    (
        "float[2,4,7] x, float[6,2,3] w, float[6] b",
        "float y",
        "y = Conv <group=2, strides=[2], pads=[1,2]> (x, w, b)",
    ),
    (
        "float[2,4,3,2] x, float[4,3,2,3] w, float[6] b",
        "float y",
        "y = ConvTranspose <group=2, strides=[2,3], dilations=[2,1], pads=[1,0,0,2]> (x, w, b)",
    ),
    ("float[2,5] x", "float y", 'y = Pad <mode="reflect"> (x, crop)'),
    ("float[3,3] x, float[2,3] z", "float y", 'y = Einsum <equation="ii,ji->j"> (x, z)'),
    ("float16[4] x", "float16 y", "a = Mul(x, x) y = Sqrt(a)"),
    (
        "float[6,2] x",
        "float y",
        "s = SplitToSequence(x, three) t = SequenceErase(s) y = ConcatFromSequence <axis=1> (t)",
    ),
]


def written_by_hand():
    for inputs, outputs, body in NODES:
        model = parse(
            f"g ({inputs}) => ({outputs}) <float[3] twice = {{1,1,2}}, int64 three = {{3}}, int64[4] crop = {{0,-1,1,2}}> {{ {body} }}"
        )
        model.opset_import.add(domain="com.microsoft", version=1)
        del model.graph.output[1:]
        model.graph.output[0].type.tensor_type.ClearField("shape")
        feeds = {}
        for value in model.graph.input:
            tensor = value.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            drawn = RANDOM.uniform(-3, 3, [dim.dim_value for dim in tensor.shape.dim])
            feeds[value.name] = drawn > 0 if dtype.kind == "b" else drawn.astype(dtype)
        yield body, model, feeds


def node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    for case in cases:
        model, inputs = onnx.ModelProto.FromString(case.model.SerializeToString()), case.data_sets[0][0]
        if any(word in case.name for word in LEFT_OUT) or not all(
            hasattr(value, "dtype") for value in inputs
        ):
            continue
        graph = model.graph
        feeds = {value.name: np.asarray(array) for value, array in zip(graph.input, inputs, strict=True)}
        op = graph.node[0].op_type
        for value in graph.input[:2] if op == "Loop" else graph.input[1:] if op in CONSTANT_OPERANDS else ():
            graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(value.name), value.name))
            graph.input.remove(value)
        try:
            model = fit_versions(Model(model), 26, 11, []).proto
            run(model, feeds)
        except Exception:
            continue
        if model.opset_import[0].version >= 7:
            yield case.name, model, feeds


@cache
def results():
    models = [*written_by_hand(), *node_tests()]
    return [(name, *result) for name, model, feeds in models for result in forms(model, feeds)]


def test_each_form_equals_its_node():
    assert len(results()) > 4000
    assert [
        (name, patch.description, verdict)
        for name, _, patch, verdict in results()
        if verdict not in (True, None)
    ] == []


@pytest.mark.parametrize("level", sorted({rule.level for rule in ORDERED}), ids=lambda level: level.name)
def test_hardly_a_rule_is_left_untried(level):
    """The others need a function, a deprecated operator or a kernel that onnxruntime lacks."""
    proved = {id(rule) for _, rule, _, verdict in results() if verdict is True}
    rules = [rule for rule in ORDERED if rule.level == level and rule.name != "inline-function"]
    assert sum(id(rule) not in proved for rule in rules) <= (level.name in ("OPERANDS", "EXPAND", "TYPE"))
