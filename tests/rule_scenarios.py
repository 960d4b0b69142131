"""For each tolerance rule, a graph and a converter that differs from the reference in the way that the rule allows."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

PLAIN = {
    "float32": ("f4", "float32"),
    "float16": ("f2", "float32"),
}  # the graph's type, and the target's precision
NEEDS_REDUCED = {"float32": ("f4", "float16"), "float16": ("f2", "float32")}
FLOAT32_GRAPH = {"float32": ("f4", "float32"), "float16": ("f4", "float16")}


@dataclass
class Scenario:
    """`core` computes "t" from "a". The model is x -> a -> core -> t -> after -> y; nodes are named by outputs."""

    core: str
    a: object  # or by mode, as `constants` and `changes` are if they are functions of it
    changes: dict  # tensor -> (value, run) -> value
    constants: dict = field(default_factory=dict)  # floats take the graph's type
    at: str = "t"  # the tolerated node's output
    opset: int = 21
    modes: dict = field(default_factory=lambda: PLAIN)
    fires_in: tuple = ("float32", "float16")
    reference_changes: dict = field(default_factory=dict)

    def build(self, mode, body):
        """The model, its input, and the path that names a node in it."""
        dtype = np.dtype(self.modes[mode][0])
        x = np.asarray(self.a[mode] if isinstance(self.a, dict) else self.a).astype(dtype)
        arrays = {name: np.asarray(value) for name, value in self.constants.items()} | {"zero": np.array(0.0)}
        arrays = {name: a.astype(dtype) if a.dtype == np.float64 else a for name, a in arrays.items()}
        nodes = [_constant(name, value) for name, value in arrays.items()] + _nodes(
            f"a = Add(x, zero) {self.core}"
        )
        result = self._type_of_t(nodes, x)
        if result.elem_type in (onnx.TensorProto.BOOL, onnx.TensorProto.STRING):
            nodes += _nodes("after = Identity(t) y = Identity(after)")
        else:
            nodes += [_constant("nothing", np.zeros((), helper.tensor_dtype_to_np_dtype(result.elem_type)))]
            nodes += _nodes("after = Add(t, nothing) y = Identity(after)")
        rank = len(result.shape.dim)
        inner = helper.make_graph(nodes, "inner", [], [_value("y", result.elem_type, rank)])
        functions, path, name = [], "", "y" if body is None else "out"
        if body == "If":
            nodes = [
                _constant("yes", np.array(True)),
                helper.make_node("If", ["yes"], ["out"], "if", then_branch=inner, else_branch=inner),
            ]
            path = "if/then_branch/"
        elif body == "Loop":
            inner.input.extend(
                [_value("i", onnx.TensorProto.INT64, 0), _value("go", onnx.TensorProto.BOOL, 0)]
            )
            inner.node.extend(_nodes("on = Identity(go)"))
            inner.output.insert(0, _value("on", onnx.TensorProto.BOOL, 0))
            nodes = [_constant("trips", np.array(2)), _constant("yes", np.array(True))]
            nodes.append(helper.make_node("Loop", ["trips", "yes"], ["out"], "loop", body=inner))
            path, rank = "loop/body/", rank + 1
        elif body == "function":
            functions = [
                helper.make_function("local", "F", ["x"], ["y"], nodes, [helper.make_opsetid("", self.opset)])
            ]
            nodes, path = [helper.make_node("F", ["x"], ["out"], "call", domain="local")], "call/"
        return self._model(nodes, x, [_value(name, result.elem_type, rank)], functions), x, path

    def _model(self, nodes, x, outputs, functions=()):
        given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(f.domain, 1) for f in functions)]
        graph = helper.make_graph(nodes, "g", [given], outputs)
        return helper.make_model(graph, ir_version=10, opset_imports=opsets, functions=functions)

    def _type_of_t(self, nodes, x):
        inferred = onnx.shape_inference.infer_shapes(self._model(nodes, x, []), data_prop=True)
        return next(value.type.tensor_type for value in inferred.graph.value_info if value.name == "t")


def _nodes(text):
    nodes = list(onnx.parser.parse_graph(f"g () => () {{ {text} }}").node)
    for node in nodes:
        node.name = "t" if "t" in node.output else node.output[0]
    return nodes


def _constant(name, value):
    return helper.make_node("Constant", [], [name], name, value=numpy_helper.from_array(value))


def _value(name, element, rank):
    return helper.make_tensor_value_info(name, element, [None] * rank)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def half(value):
    return value.dtype == np.float16


def one_up(value):
    return np.nextafter(value, value.dtype.type(np.inf))


def when_hidden(name, change):
    return lambda value, run: change(value, run) if run.hidden(name) else value


def by_offset(value, run):
    """Off by a tenth where the input has a large offset, as a variance taken in one pass can be."""
    return value * (1.1 if abs(run.values["a"].astype("f8").mean()) > 10 else 1)


def longer_sum(value, run):
    return value * (1.008 if half(value) else 1.0001)


def first_update_wins(value, run):
    value = value.copy()
    value[1] = run.values["a"][0]
    return value


def second_largest_on_a_near_tie(value, run):
    rows = run.values["a"].astype("f8")
    order = np.argsort(-rows, axis=1, kind="stable")[:, :2]
    best, second = np.take_along_axis(rows, order, 1).T
    return np.where(best - second < 1e-3 * abs(best), order[:, 1], order[:, 0])[:, None]


def quantized_once(value, run):
    if not (run.hidden("d") and run.hidden("q") and run.hidden("r")):
        return value
    return np.clip(np.rint(run.values["a"].astype("f8") / 0.03), -100, 155) * 0.03


def unequal_rounding(value, run):
    a, step = run.values["a"], 2e-4 if run.precision == "float16" else 2e-7
    return np.fmod((a * (1 - step)).astype(a.dtype), run.values["m"])


NAN_ROW = [np.nan, -1, 2, 3, -4, 5]
OFFSET = {"float32": normal(4, 64) + 600, "float16": normal(4, 64) + 20}
LONG = {"float32": abs(normal(2, 20_000)), "float16": abs(normal(1, 700_000)) / 20}
NEAR_HUNDRED = {"float32": 100.3 + normal(64) / 100, "float16": 100.3 + normal(64)}
NORM = "t = LayerNormalization(a, s)"
BOXES = np.float32([[[0, 2 * at, 1, 2 * at + 1] for at in range(6)]])

SCENARIOS = {
    "random_values": Scenario("r = RandomNormalLike<mean=1.0>(a) t = Add(r, a)", normal(16, 32), {}, at="r"),
    "unsorted_top_k": Scenario(
        "t, k2 = TopK<sorted=0>(a, k)",
        normal(4, 8),
        dict.fromkeys(("t", "k2"), lambda v, run: v[:, ::-1]),
        {"k": [3]},
    ),
    "unsorted_boxes": Scenario(
        "f = Cast<to=1>(a) t = NonMaxSuppression(boxes, f, most, overlap, least)",
        normal(1, 1, 6),
        {"t": lambda value, run: value[::-1]},
        {"boxes": BOXES, "most": [3], "overlap": np.float32([0.5]), "least": np.float32([-9])},
    ),
    "scatter_to_one_place": Scenario(
        "t = ScatterElements(data, places, a)",
        normal(4),
        {"t": first_update_wins},
        {"data": normal(6), "places": [1, 1, 3, 4]},
    ),
    "max_pool_ties": Scenario(
        "v, t = MaxPool<kernel_shape=[2], strides=[2]>(a)",
        [[[1, 1, 2, 3, 5, 4, 7, 7, 1, 9]]],
        {"t": lambda value, run: value + (run.values["a"][..., ::2] == run.values["a"][..., 1::2])},
    ),
    "nan_through_comparison": Scenario("t = Relu(a)", NAN_ROW, {"t": lambda value, run: np.fmax(value, 0)}),
    "cast_out_of_range": Scenario(
        "t = Cast<to=3>(a)",
        [300, -1, 5, 17, -30, 8],
        {"t": lambda value, run: run.values["a"].clip(-128, 127)},
    ),
    "after_cast_out_of_range": Scenario(
        "c = Cast<to=7>(a) t = Add(c, eight)",
        [-np.inf, 3, -20, 7],
        {"t": lambda value, run: value.clip(-(2**31), None)},
        {"eight": 8},
    ),
    "integer_overflow": Scenario(
        "c = Cast<to=3>(a) t = Add(c, c)",
        [70, 3, -9, 20],
        {"t": lambda value, run: (2 * run.values["c"].astype(int)).clip(-128, 127)},
    ),
    "unused_dropout_mask": Scenario(
        "t, mask = Dropout(a)", normal(8), {"mask": lambda value, run: ~value}, opset=11
    ),
    "clamped_slice_bound": Scenario(
        "e = Identity(end) t = Slice(a, start, e)",
        normal(8),
        {"e": lambda value, run: value.clip(None, 2**31 - 1)},
        {"start": [1], "end": [2**63 - 1]},
        at="e",
    ),
    "wide_shift": Scenario(
        'p = Abs(a) c = Cast<to=2>(p) t = BitShift<direction="RIGHT">(c, by)',
        [100, 90, 80, 70],
        {"t": lambda value, run: np.where(run.values["by"] >= 8, ~value, value)},
        {"by": np.uint8([9, 1, 2, 0])},
    ),
    "float_as_text": Scenario(
        "t = Cast<to=8>(a)",
        [1, 0.25, -3, 1000],
        {"t": lambda value, run: [f"{v:f}" for v in run.values["a"]]},
    ),
    "near_tie": Scenario(
        "t = ArgMax<axis=1>(a)",
        [[1.9, 1.901, 0], [3, 1, 2], [-1, 5, 2], [0, 1, 2]],
        {"t": second_largest_on_a_near_tie},
        modes=NEEDS_REDUCED,
    ),
    "requantized": Scenario(
        "t = QuantizeLinear(a, s, z)",
        [5.124, *np.arange(-8, 8) + 0.05],
        {"t": lambda value, run: np.floor(run.values["a"].astype("f8") * 4 + 0.51)},
        {"s": 0.25, "z": np.int8(0)},
        modes=NEEDS_REDUCED,
    ),
    "saturated": Scenario(
        "t = Exp(a)", [100, 1, -1, 2], {"t": lambda value, run: value.clip(None, 65504)}, modes=NEEDS_REDUCED
    ),
    "flip_on_rounded_inputs": Scenario(
        "d = Abs(a) t = Ceil(d)", [3, 1.5, 7.2, 20], {"d": lambda value, run: one_up(value)}
    ),
    "too_small_to_hold": Scenario(
        "t = Sigmoid(a)",
        {"float32": -15 - abs(normal(8)), "float16": -7.5 - abs(normal(8))},
        {"t": lambda value, run: value + (2e-4 if half(value) else 1e-7)},
    ),
    "within_error_bound": Scenario("t = ReduceSum(a, axes)", LONG, {"t": longer_sum}, {"axes": [1]}),
    "large_offset": Scenario(NORM, OFFSET, {"t": by_offset}, {"s": np.ones(64)}),
    "constant_rows": Scenario(
        NORM,
        [np.full(64, 3.3), *normal(3, 64)],
        {
            "t": lambda value, run: (
                value + (np.ptp(run.values["a"], axis=1, keepdims=True) == 0) * (0.2 if half(value) else 5e-4)
            )
        },
        {"s": np.ones(64)},
    ),
    "flip": Scenario(
        "t = Mod<fmod=1>(a, m)",
        [0.6, 0.35, 1.27, 0.73],
        {"t": unequal_rounding},
        {"m": 0.3},
        modes=FLOAT32_GRAPH,
    ),
    "ill_conditioned": Scenario(
        "t = Sub(a, c)",
        NEAR_HUNDRED,
        {"t": lambda value, run: one_up(run.values["a"]) - run.values["c"]},
        {"c": 100.3},
    ),
    "inexact_reference": Scenario(
        "t = Exp(a)",
        normal(16),
        {},
        fires_in=("float32",),
        reference_changes={"t": lambda value, run: value * 1.0003},
    ),
    "group_error_bound": Scenario(
        "t = ReduceSum(a, axes)", LONG, {"t": when_hidden("t", longer_sum)}, {"axes": [1]}
    ),
    "group_noise": Scenario(
        "d = Sqrt(a) t = Sub(d, c)",
        NEAR_HUNDRED,
        {"d": when_hidden("d", lambda value, run: one_up(value))},
        {"c": 10.015},
    ),
    "merged_quantization": Scenario(
        "q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z) "
        "r = QuantizeLinear(d, u, w) t = DequantizeLinear(r, u, w)",
        normal(64) / 2,
        {"t": quantized_once},
        {"s": 0.02, "u": 0.03, "z": np.uint8(128), "w": np.uint8(100)},
        fires_in=("float32",),
    ),
    "fused_cast_out_of_range": Scenario(
        "c = Cast<to=7>(a) t = Add(c, eight)",
        [-np.inf, 3, -20, 7],
        {"c": when_hidden("c", lambda value, run: value.clip(-65504, None))},
        {"eight": 8},
    ),
    "reference_overflows": Scenario(
        "e = Exp(a) t = Log(e)", [100, 2, -1, 3], {"t": when_hidden("e", lambda value, run: run.values["a"])}
    ),
    "magnified_rounding": Scenario(
        "p = Abs(a) d = Sqrt(p) t = Ceil(d)",
        [9, 2, 30, 70],
        {"d": when_hidden("d", lambda value, run: one_up(value))},
    ),
    "fused_offset": Scenario(
        "m = ReduceMean(a, axes) t = Sub(a, m)",
        {"float32": OFFSET["float32"], "float16": normal(4, 64) + 12},
        {"t": when_hidden("m", by_offset)},
        {"axes": [1]},
    ),
}
