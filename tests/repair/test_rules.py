"""Every form that a rule offers equals the original nodes: on ONNX's own node tests, and at the edges.

The judge here is not the repair's own proof. A result must be that of onnxruntime, in the type given or in float64.
"""

import contextlib
import math
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from onnx.reference import ReferenceEvaluator
from repair import examples
from repair.forms import facts_of, forms, lacks_kernel, run, runner

from onnxdbg.graph.model import Model
from onnxdbg.graph.opset import fit_versions
from onnxdbg.repairing.patch import patched
from onnxdbg.repairing.rules import ORDERED, Place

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
EDGES = [0, 1e-30, 1e-8, 1e-4, 0.12, 0.5, 1, 1.5, 2.5, 20, 89, 300, 1e20, 3e38, math.inf, math.nan]
DRAWS_FOR_A_RULE, LEAST_DRAWS = 50, 6
SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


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


def results():
    models = node_tests()
    return [(name, *result) for name, model, feeds in models for result in forms(model, feeds)]


def test_each_form_equals_its_node():
    found = results()
    assert len(found) > 4000
    assert [
        (name, patch.description, verdict) for name, _, patch, verdict in found if verdict not in (True, None)
    ] == []


def evaluated(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


@cache
def prepared(example):
    """The model, a function that runs it, and its facts."""
    model, feeds = examples.build(example)
    try:
        return model, runner(model), facts_of(model, feeds)
    except Exception as error:
        assert lacks_kernel(error), error
        return model, lambda feeds: evaluated(model, feeds), facts_of(model, feeds, run=evaluated)


def offered(rule):
    """Each example, with each form that the rule has for it."""
    for example in examples.EXAMPLES:
        facts = prepared(example)[2]
        nodes = facts.graph.nodes
        if rule.name != "function-body" or nodes[-1].op_type not in examples.NAIVE_BODIES:
            blamed = nodes[:1] if example in examples.BLAMED_FIRST else nodes
            for patch in rule.patches(Place(facts, nodes, blamed, "values")):
                yield example, patch


def elements(example, name, dtype):
    if dtype.kind == "b":
        return st.booleans()
    if name[0] == "i":
        return st.integers(0 if "hidden_size" in example or "Reverse" in example else -2, 2)
    if dtype.kind in "iu":
        bounds = np.iinfo(dtype)
        values = st.sampled_from([bounds.min, bounds.max]) | st.integers(max(bounds.min, -4), 40)
        values |= st.integers(bounds.min, bounds.max)
        # Dividing by 0, or the lowest integer by -1, ends the process.
        return values.filter(lambda one: one not in (0, -1)) if name == "z" else values
    with np.errstate(all="ignore"):
        edges = np.array([one * sign for one in EDGES for sign in (1, -1)], dtype).tolist()
    values = st.sampled_from(edges) | st.floats(width=8 * dtype.itemsize, allow_subnormal=False)
    if example in examples.WITHOUT_NAN:
        return values.filter(lambda one: one == one)
    return st.integers(0, 8).map(lambda one: one / 4) if "Suppression" in example else values


@st.composite
def rows(draw, shape, name, far):
    """Values of one magnitude, perhaps on an offset, perhaps with a few that are not finite."""
    if name != "x":
        places = st.sampled_from([0, 0.3, -0.7, 1, -1, 1.2, -2.6] + [1e9, -1e12] * far)
        return draw(arrays(np.float32, shape, elements=places.map(np.float32)))
    scale, offset = draw(st.sampled_from([(1, 0), (1e-10, 0), (100, 0), (1e22, 0), (1, 1024), (0, 1000.1)]))
    special = draw(st.sampled_from([0, 0, 0, math.inf, -math.inf, math.nan]))
    steps = draw(arrays(np.int8, shape, elements=st.integers(-8, 8)))
    return np.where(steps == 1, special or offset, offset + scale * (steps / 4)).astype(np.float32)


@st.composite
def inputs(draw, example, patch):
    model, _, facts = prepared(example)
    # onnxruntime aborts on an empty recurrent batch, and leaves an integer sum of no products unwritten.
    least = int(any(word in example for word in ("hidden_size", "Integer", "QLinear")))
    fixed = {one.input: one.kind for one in sorted(patch.assumptions)}
    sizes = {
        name: size
        if "shape" in fixed.values()
        else draw(st.sampled_from([size, 1, size + 1, size + 2, least]))
        for name, size in examples.SAMPLE_SIZES.items()
        if name in example.split(" | ")[0]
    }
    feeds = {}
    for value in model.graph.input:
        name, shape, dtype = value.name, examples.shape_of(value, sizes), examples.dtype_of(value)
        if fixed.get(name) == "value":
            feeds[name] = np.array(facts.array(name))
        elif example in examples.SUMS and dtype.kind == "f":
            feeds[name] = draw(rows(shape, name, "GridSample" in example and "reflection" not in example))
        else:
            feeds[name] = draw(
                arrays(dtype, shape, elements=elements(example, name, dtype), fill=st.nothing())
            )
    return feeds


def in_float64(model, feeds):
    """The outputs by onnxruntime or else by onnx.reference, or None."""
    wide = onnx.ModelProto.FromString(model.SerializeToString())
    feeds = feeds | {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in wide.graph.initializer}
    feeds = {name: one.astype(np.float64) if one.dtype.kind == "f" else one for name, one in feeds.items()}
    del wide.graph.initializer[:], wide.graph.input[:]
    for name, array in feeds.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        wide.graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
    for node in (node for node in wide.graph.node if node.op_type == "GroupNormalization"):
        node.attribute.append(onnx.helper.make_attribute("stash_type", onnx.TensorProto.DOUBLE))
    for way in (run, evaluated):
        with contextlib.suppress(Exception):
            return way(wide, feeds)
    return None


def right(example, feeds, expected, actual):
    """For each element."""
    if expected.dtype.kind != "f":
        if "Cast<to=6>" in example:  # undefined beyond the integers
            return (actual == expected) | ~(np.abs(feeds["x"]) < 2**31)
        return actual == expected
    relative, least = (1e-2, 1e-4) if expected.dtype == np.float16 else (1e-4, 1e-37)
    if example in examples.SUMS:
        least += 2e-5 * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        if not np.isfinite(feeds["x"]).all() and not examples.EXACT_WHEN_NOT_FINITE.search(example):
            least = np.where(np.isfinite(expected) | np.isfinite(actual), least, np.nan)
            return np.isnan(least) | np.isclose(actual, expected, relative, np.nan_to_num(least))
    elif examples.ACCURATE_NEXT_TO_ONE.search(example):
        least += 1e-6
    elif example not in examples.ELEMENTWISE:
        relative = least = 0
    return np.isclose(actual, expected, relative, least, equal_nan=True)


def check(example, patch, form, feeds):
    """Whether the inputs were valid."""
    model, original, _ = prepared(example)
    try:
        wanted = original(feeds)
    except Exception:
        return False
    try:
        results = form(feeds)
    except Exception:
        assert any(not value.size for value in (*feeds.values(), *wanted)), "it may refuse only what is empty"
        return False
    if "SAME" in example and not any(value.size for value in (*wanted, *results)):
        return False  # onnxruntime pools an image without rows only in an empty batch, and rounds its size up
    for slot, (expected, actual) in enumerate(zip(wanted, results, strict=True)):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        good = right(example, feeds, expected, actual)
        if patch.ranges:
            good |= np.isnan(actual) & ~(np.abs(feeds["x"]) <= float(min(patch.ranges).split("±")[1]))
        if "Resize" in example:  # onnxruntime also spreads a NaN through the taps that have no weight
            numbers = {"x": np.nan_to_num(feeds["x"], nan=7, posinf=7, neginf=7)}
            good |= np.isnan(expected) & np.isclose(actual, original(numbers)[0], 1e-4, 1e-4)
        if "SkipLayer" in example and np.abs(feeds["x"]).max(initial=0) > 1e18:
            return False  # the original overflows, and nothing computes it in float64
        if not good.all() and (exact := in_float64(model, feeds)):
            rounded = exact[slot].astype(expected.dtype)
            good |= right(example, feeds, rounded, actual) & np.isfinite(exact[slot])
            good |= ~np.isfinite(expected) & np.isfinite(exact[slot])  # the original overflows on the way
        assert good.all(), f"{example}: {patch.description}\n{feeds}\nexpected {expected}\ngot {actual}"
    return True


def holds_at_the_edges(example, patch, draws):
    """False if onnxruntime lacks a kernel of the form, which a repair would then not take."""
    try:
        form = runner(patched(prepared(example)[2].graph.model, [patch])[0].proto)
    except Exception as error:
        assert lacks_kernel(error), f"{example}: {error}"
        return False
    valid = []

    @settings(SEEDED, max_examples=draws)
    @given(inputs(example, patch))
    def holds(feeds):
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            valid.append(check(example, patch, form, feeds))

    holds()
    return any(valid)


@pytest.mark.parametrize("row", range(len(ORDERED)), ids=lambda row: f"{row}-{ORDERED[row].name}")
def test_each_rule_holds_at_the_edges(row):
    found = list(offered(ORDERED[row]))
    draws = max(LEAST_DRAWS, DRAWS_FOR_A_RULE // max(len(found), 1))
    held = [holds_at_the_edges(example, patch, draws) for example, patch in found]
    assert any(held), "add a graph for this rule to examples.py"
