import functools
import importlib
import os
import sys
import time

import numpy as np
import onnx.backend.base
import onnx.reference
import pytest
from support import parse

from onnxdbg import OnnxdbgError, targets
from onnxdbg.targets.resolve import resolve

X = np.array([1, -2], np.float32)
TWO = "g (float[2] x) => (float[2] a, float[2] b) { [neg] a = Neg(x) [abs] b = Abs(x) }"
RIGHT = [([-1, 2], "float32"), ([1, 2], "float32")]
ONE = 1


def evaluate(model, feeds):
    return onnx.reference.ReferenceEvaluator(model).run(None, feeds)


def scaled(model, feeds, factor=ONE):
    return [factor * value for value in evaluate(model, feeds)]


class Framework:
    """As a torch tensor that is on a GPU and needs a gradient."""

    def __init__(self, array, steps=("detach", "cpu")):
        self.array, self.steps, self.shape, self.dtype = array, steps, array.shape, array.dtype

    def detach(self):
        return Framework(self.array, self.steps[1:])

    cpu = detach

    def numpy(self):
        assert not self.steps
        return self.array


class Prepared(onnx.backend.base.BackendRep):
    def __init__(self, model):
        self.model = model

    def run(self, inputs, **options):
        return evaluate(self.model, dict(zip([v.name for v in self.model.graph.input], inputs, strict=True)))


class Backend(onnx.backend.base.Backend):
    @classmethod
    def prepare(cls, model, device="CPU", **options):
        return Prepared(model)


class OneShot(onnx.backend.base.Backend):
    @classmethod
    def run_model(cls, model, inputs, device="CPU", **options):
        return Prepared(model).run(inputs)


def vandal(model, feeds):
    outputs = evaluate(model, feeds)
    feeds.pop("x")[:] = 0
    model.Clear()
    return dict(zip("ba", outputs[::-1], strict=True))


@pytest.mark.parametrize(
    "converter",
    [
        lambda model, feeds: tuple(evaluate(model, feeds)),
        lambda model, feeds: map(Framework, evaluate(model, feeds)),
        functools.partial(scaled, factor=1),
        vandal,
        Backend,
        Backend(),
        OneShot,
        "onnxruntime.backend",
        targets.Evaluator,
    ],
)
def test_forms_of_converter(converter, run):
    arrays = run(converter, parse(TWO), {"x": X}).arrays
    assert [(value.tolist(), value.dtype.name) for value in arrays.values()] == RIGHT


def test_a_backend_module_has_its_packages_version(run):
    import onnxruntime.backend

    info = run(onnxruntime.backend, parse(TWO), {"x": X}).info
    assert (info.name, info.version) == ("onnxruntime.backend", onnxruntime.__version__)


@pytest.mark.parametrize(
    ("converter", "untyped"),
    [
        (lambda model, feeds: -feeds["x"], False),
        (lambda model, feeds: Framework(-feeds["x"]), False),
        (lambda model, feeds: [(-feeds["x"]).tolist()], True),
    ],
)
def test_a_single_output_may_come_bare_or_as_plain_numbers(converter, untyped, run):
    outcome = run(converter, parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), {"x": X})
    assert (outcome.arrays["y"].tolist(), outcome.values["y"].untyped) == ([-1, 2], untyped)


@pytest.mark.parametrize(
    ("converter", "message"),
    [
        (lambda model: [], "two arguments"),
        (lambda model, feeds: None, "returned None"),
        (np, "has no prepare"),
        (Framework, "has no prepare"),
        (3, "not 3"),
        ("absent.module:convert", "cannot be imported"),
    ],
)
def test_what_is_no_converter_is_refused(converter, message, run):
    with pytest.raises(OnnxdbgError, match=message):
        run(converter, parse(TWO), {"x": X})


def test_a_crash_is_an_outcome(run):
    assert run(lambda model, feeds: os.abort(), parse(TWO), {"x": X}).failure.kind == "crash"


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    (tmp_path / "own_kernels.py").write_text("SIGN = +1\n", encoding="utf-8")
    source = "import own_kernels\ndef convert(model, feeds):\n"
    source += "    return own_kernels.SIGN * feeds['x'], abs(feeds['x'])\n"
    (tmp_path / "own_converter.py").write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_converter")
    del sys.modules["own_converter"], sys.modules["own_kernels"]


def test_an_edit_to_the_converters_source_is_picked_up(own_module, run, run_code, tmp_path):
    assert run(own_module.convert, parse(TWO), {"x": X}).arrays["a"].tolist() == [1, -2]
    time.sleep(0.05)  # file times are coarse
    (tmp_path / "own_kernels.py").write_text("SIGN = -1\n", encoding="utf-8")
    assert run(own_module.convert, parse(TWO), {"x": X}).arrays["a"].tolist() == [-1, 2]
    assert "from own_converter import convert" in resolve(own_module.convert).code()
    assert run_code(own_module.convert, parse(TWO), {"x": X}, short=False) == RIGHT


def test_code_shows_source_where_it_can_and_says_when_it_cannot(run_code):
    def helper(model, feeds, factor=ONE):
        return [factor * y for y in onnx.reference.ReferenceEvaluator(model).run(None, feeds)]

    def run(model, feeds):
        return helper(model, feeds)

    for converter in (run, functools.partial(run), lambda model, feeds: run(model, feeds)):
        assert "def helper(model" in resolve(converter).code()
        assert ("could not be shown" in resolve(converter).code()) == ("lambda" in repr(converter))
        assert run_code(converter, parse(TWO), {"x": X}) == RIGHT
    assert run_code(lambda model, feeds: [[-1, 2], [1, 2]], parse(TWO), {"x": X}) == RIGHT
    assert run_code("onnxruntime.backend", parse(TWO), {"x": X}) == RIGHT
