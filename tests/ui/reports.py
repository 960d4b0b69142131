"""Real comparisons for the views to show. Each is made once."""

import functools

import numpy as np
import onnx
import onnxruntime
import support
from repair.converters import IgnoringSizes, Lacking

import onnxdbg

HOSTILE = "<img src=x onerror=alert(1)>"
SCRIPT = "</script><script>alert(2)</script>$x$"
WEIGHT = np.random.default_rng(0).normal(size=(40, 40)).astype(np.float32) / 6


def careless(model, feeds):
    """A converter with two faults: Softmax takes axis 1, and Floor rounds up."""
    model = onnx.ModelProto.FromString(model.SerializeToString())

    def spoil(nodes):
        for node in nodes:
            node.op_type = {"Floor": "Ceil"}.get(node.op_type, node.op_type)
            if node.op_type == "Softmax":
                del node.attribute[:]
                node.attribute.append(onnx.helper.make_attribute("axis", 1))
            for attribute in node.attribute:
                spoil(attribute.g.node)

    for body in (model.graph, *model.functions):
        spoil(body.node)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def _diff(model, inputs=None, **options):
    return onnxdbg.diff(model, inputs, progress=False, **options)


def attention():
    model = support.parse("""g (float[3,20,40] x) => (float[3,20,40] y, float[3,20,40] z) {
        [project] h = MatMul(x, w)
        [half] c = Constant<value = float {0.5}>()
        [scale] s = Mul(h, c)
        [softmax] p = Softmax<axis = 2>(s)
        [squash] y = Tanh(p)
        [flip] n = Neg(x)
        [floor] z = Floor(n)
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    return model


@functools.cache
def two_faults():
    return _diff(attention(), target=careless)


@functools.cache
def hostile():
    model = attention()
    softmax, squash = model.graph.node[3:5]
    softmax.name, softmax.doc_string = HOSTILE, HOSTILE
    softmax.output[0] = squash.input[0] = SCRIPT
    return _diff(model, target=careless)


@functools.cache
def nested():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
    g (float[2,3] x, bool flag) => (float[2,3] y) {
        [first] a = local.Twice(x)
        [second] b = local.Twice(a)
        [choose] y = If(flag) <
            then_branch = yes () => (float[2,3] t) { [flip] n = Neg(b)  [floor] t = Floor(n) },
            else_branch = no () => (float[2,3] e) { [size] e = Abs(b) }>
    }
    <domain: "local", opset_import: ["" : 18]>
    Twice (p) => (q) { [sum] q = Add(p, p) }""")
    inputs = {"x": np.linspace(0.1, 0.9, 6, dtype=np.float32).reshape(2, 3), "flag": np.array(True)}
    return _diff(model, inputs, target=careless)


@functools.cache
def oddities():
    """Unnamed nodes, numbers as tensor names, and every kind of value."""
    model = support.parse("""g (float[2,3] x, string[2] words, float[0,3] nothing)
        => (float[2,3] y, string[2] same, float[0,3] still, float[2,3] item, bfloat16[2,3] short)
        <int64 three = {3}, bool yes = {1}, int64 zero = {0}> {
        same = Identity(words)
        still = Relu(nothing)
        both = SequenceConstruct(x, x)
        item = SequenceAt(both, zero)
        short = Cast<to = 16>(x)
        total = ReduceSum<keepdims = 0>(x)
        logs = Log(x)
        y = Loop(three, yes, x) <body = turn (int64 i, bool go, float[2,3] v) => (bool on, float[2,3] w) {
            on = Identity(go)
            w = Mul(v, total)
        }>
    }""")
    model.graph.initializer[2].name = model.graph.node[3].input[1] = "0"
    inputs = [np.float32([[-1, 0, 1], [2, 3, 4]]), np.array([HOSTILE, "é"]), np.zeros((0, 3), np.float32)]
    return _diff(model, inputs, target="ort")


@functools.cache
def chain(length):
    nodes = "\n".join(f"[n{k}] t{k + 1} = Neg(t{k})" for k in range(length))
    return _diff(support.parse(f"g (float[4] t0) => (float[4] t{length}) {{ {nodes} }}"), target="ort")


@functools.cache
def quantized(folder):
    from onnxruntime.quantization import quantize_dynamic

    model = support.parse("""g (float[8,40] x) => (float[8,40] y) {
        [first] h = MatMul(x, w)
        [bend] r = Relu(h)
        [second] y = MatMul(r, v)
    }""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(*w) for w in ((WEIGHT, "w"), (WEIGHT.T, "v")))
    onnx.save(model, folder / "float.onnx")
    quantize_dynamic(folder / "float.onnx", folder / "int8.onnx")
    return _diff(model, converted=folder / "int8.onnx")


@functools.cache
def overflowing():
    """One node is off by rounding, and the other gives infinity."""

    def converter(model, feeds):
        model = onnx.ModelProto.FromString(model.SerializeToString())
        for node in model.graph.node:
            node.op_type = {"Sign": "Reciprocal"}.get(node.op_type, node.op_type)
        return [value * np.float32(1 + 2e-7) for value in careless(model, feeds)]

    model = support.parse(
        "g (float[2] x) => (float[2] y, float[2] z) { [exp] y = Exp(x)  [sign] z = Sign(x) }"
    )
    return _diff(model, np.float32([0, 1]), target=converter)


@functools.cache
def repaired():
    """An edit that assumes a size, one that assumes nothing, and the guard of that size."""
    model = support.parse("""g (float[N] x) => (float[N] y) {
        [count] n = Size(x)
        [widen] f = Cast<to = 1>(n)
        [flip] m = Neg(x)
        [divide] mean = Div(m, f)
        [soften] y = Softsign(mean)
    }""")
    target = IgnoringSizes(Lacking("Size", "Shape", "Softsign"))
    return onnxdbg.repair(model, np.float32([1, 2, 3, 4]), target, progress=False)


@functools.cache
def traced():
    """Scores that outgrow float16, and then float32."""
    model = support.parse("""attention (float[3,20,40] x) => (float[3,20,40] y)
        <float gain = {30}, int64[1] last = {2}> {
        [project] h = MatMul(x, w)
        [scale] s = Mul(h, gain)
        [square] q = Mul(s, s)
        [boost] b = Mul(q, gain)
        [exp] e = Exp(s)
        [total] t = ReduceSum(e, last)
        [share] y = Div(e, t)
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    x = np.random.default_rng(0).normal(size=(3, 20, 40)).astype(np.float32)
    return onnxdbg.trace(model, x, progress=False)


@functools.cache
def long_names():
    model = attention()
    softmax, squash = model.graph.node[3:5]
    softmax.name, softmax.output[0] = "/block" * 50, "_tensor" * 43
    squash.input[0] = softmax.output[0]
    return _diff(model, target=careless)


@functools.cache
def looped():
    model = support.parse("""g (float[2,3] x) => (float[2,3] y) <int64 three = {3}, bool yes = {1}> {
        [before] a = Neg(x)
        [loop] b = Loop(three, yes, a) <body = turn (int64 i, bool go, float[2,3] v) => (bool on, float[2,3] w) {
            [keep] on = Identity(go)
            [double] d = Add(v, v)
            [floor] w = Floor(d)
        }>
        [after] y = Abs(b)
    }""")
    return _diff(model, np.full((2, 3), -0.3, np.float32), target=careless)
