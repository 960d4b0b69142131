"""Small networks, the real rewriters, and ways to plant a fault."""

import copy

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import parse

import onnxdbg

CNN = """cnn (float[N,3,12,12] x) => (float[N,10] y) {
    [conv1] c1 = Conv <pads=[1,1,1,1]> (x, w1, b1)
    [relu1] r1 = Relu(c1)
    [conv2] c2 = Conv <pads=[1,1,1,1]> (r1, w2, b2)
    [add] s = Add(c2, r1)
    [leaky] r2 = LeakyRelu <alpha=0.1> (s)
    [pool] p = MaxPool <kernel_shape=[2,2], strides=[2,2]> (r2)
    [conv3] c3 = Conv(p, w3, b3)
    [relu3] r3 = Relu(c3)
    [mean] g = GlobalAveragePool(r3)
    [flatten] f = Flatten(g)
    [gemm] y = Gemm <transB=1> (f, w4, b4)
}"""
CNN_WEIGHTS = {"w1": (16, 3, 3, 3), "w2": (16, 16, 3, 3), "w3": (24, 16, 3, 3), "w4": (10, 24)}
CNN_WEIGHTS |= {"b1": (16,), "b2": (16,), "b3": (24,), "b4": (10,)}

BLOCK = """block (float[N,12,32] x) => (float[N,12,32] y) <float root = {5.6}> {
    [query] q = MatMul(x, wq)
    [key] k = MatMul(x, wk)
    [value] v = MatMul(x, wv)
    [turn] kt = Transpose <perm=[0,2,1]> (k)
    [score] s = MatMul(q, kt)
    [scale] d = Div(s, root)
    [softmax] p = Softmax <axis=2> (d)
    [mix] m = MatMul(p, v)
    [skip] a = Add(m, x)
    [norm] n = LayerNormalization <epsilon=1e-5> (a, gain, shift)
    [up] u = MatMul(n, wu)
    [bias] b = Add(u, bu)
    [tanh] t = Tanh(b)
    [down] y = MatMul(t, wd)
}"""
BLOCK_WEIGHTS = dict.fromkeys(("wq", "wk", "wv"), (32, 32)) | {"wu": (32, 64), "wd": (64, 32)}
BLOCK_WEIGHTS |= {"gain": (32,), "shift": (32,), "bu": (64,)}


class Subject:
    def __init__(self, text, shapes, input_shape, folder, seed=0):
        self.random, self.input_shape, self.folder = np.random.default_rng(seed), input_shape, folder
        self.model = parse(text, opset=17)
        for name, shape in shapes.items():
            fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
            channels = self.random.uniform(0.4, 1.6, shape[:1] + (1,) * (len(shape) - 1))
            values = (
                self.random.normal(size=shape) * channels / np.sqrt(fan_in) * (0.3 if len(shape) == 1 else 1)
            )
            self.model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
        self.inputs = self.draw()

    def draw(self, factor=1.0):
        return {"x": (factor * self.random.normal(size=self.input_shape)).astype(np.float32)}

    def diff(self, converted, inputs=None, target=None, **options):
        options.setdefault("max_error", None)  # the regions alone decide
        return onnxdbg.diff(
            self.model, inputs or self.inputs, target, converted=converted, progress=False, **options
        )

    def copy(self):
        return copy.deepcopy(self.model)

    def half(self, **options):
        from onnxruntime.transformers.float16 import convert_float_to_float16

        return convert_float_to_float16(self.copy(), **options)

    def dynamic(self, **options):
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(self.copy(), self.folder / "dynamic.onnx", **options)
        return onnx.load(self.folder / "dynamic.onnx")

    def static(self, **options):
        from onnxruntime.quantization import quantize_static

        samples = iter([self.draw() for _ in range(8)])
        reader = type("Reader", (), {"get_next": lambda self: next(samples, None)})()
        onnx.save(self.model, self.folder / "float.onnx")
        quantize_static(self.folder / "float.onnx", self.folder / "static.onnx", reader, **options)
        return onnx.load(self.folder / "static.onnx")

    @staticmethod
    def node(model, name):
        return next(node for node in model.graph.node if node.name == name)

    @staticmethod
    def edit(model, name, change):
        tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
        values = numpy_helper.to_array(tensor).copy()
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(values)).astype(values.dtype), name))
        return model

    @classmethod
    def set(cls, model, name, **attributes):
        node = cls.node(model, name)
        kept = [attribute for attribute in node.attribute if attribute.name not in attributes]
        del node.attribute[:]
        node.attribute.extend([*kept, *(onnx.helper.make_attribute(*item) for item in attributes.items())])
        return model


@pytest.fixture
def cnn(tmp_path):
    return Subject(CNN, CNN_WEIGHTS, (2, 3, 12, 12), tmp_path)


@pytest.fixture
def block(tmp_path):
    return Subject(BLOCK, BLOCK_WEIGHTS, (2, 12, 32), tmp_path)
