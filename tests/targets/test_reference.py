"""The default reference multiplies integers exactly, also on CPUs where onnxruntime saturates."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from support import parse

import onnxdbg
from onnxdbg.targets.ort.reference import Reference, make_products_unsigned

RNG = np.random.default_rng(0)
CONSTANTS = {
    "w": RNG.integers(90, 128, (16, 4), np.int8),
    "k": RNG.integers(90, 128, (4, 16, 1, 1), np.int8),
    "uk": RNG.integers(200, 256, (4, 16, 1, 1), np.uint8),
    "s": np.float32(1 / 64),
    "big": np.float32(1),
    "u": np.uint8(3),
    "i": np.int8(-2),
}
BRANCH = "b () => (int32[4,4] r) {r=MatMulInteger(x,w)}"
PRODUCTS = {
    "no zero point": ("uint8", (4, 16), "y=MatMulInteger(x,w)"),
    "zero points": ("uint8", (4, 16), "y=MatMulInteger(x,w,u,i)"),
    "both signed": ("int8", (4, 16), "y=MatMulInteger(x,w,i,i)"),
    "computed weight": ("uint8", (4, 16), "v=Neg(w) y=MatMulInteger(x,v)"),
    "branch": ("uint8", (4, 16), f"c=Less(s,big) y=If<then_branch={BRANCH},else_branch={BRANCH}>(c)"),
    "signed image": ("int8", (1, 16, 2, 2), "y=ConvInteger(x,uk)"),
    "QLinearMatMul": ("uint8", (4, 16), "y=QLinearMatMul(x,s,u,w,s,i,big,u)"),
    "QLinearConv": ("uint8", (1, 16, 2, 2), "y=QLinearConv(x,s,u,k,s,i,big,u)"),
}


def product(dtype, shape, body):
    model = parse(f"g ({dtype}{list(shape)} x) => (y) {{{body}}}")
    model.graph.initializer.extend(numpy_helper.from_array(np.array(v), n) for n, v in CONSTANTS.items())
    top = np.iinfo(dtype).max
    return model, {"x": RNG.integers(top - 30, top, shape, dtype)}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_exact(name, run, run_code):
    model, feeds = product(*PRODUCTS[name])
    (exact,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_array_equal(run(Reference(), model, feeds).arrays["y"], exact)
    assert run_code(Reference(), model, feeds) == [(exact.tolist(), exact.dtype.name)]


def test_onnxruntime_s_own_fused_product_is_exact(run):
    model, feeds = product("uint8", (4, 16), "y=com.microsoft.MatMulIntegerToFloat(x,w,big,big)")
    model.opset_import.add(domain="com.microsoft", version=1)
    exact = feeds["x"].astype(int) @ CONSTANTS["w"]
    np.testing.assert_array_equal(run(Reference(), model, feeds).arrays["y"], exact)


def test_a_product_of_one_signedness_is_left_alone():
    model, feeds = product(*PRODUCTS["both signed"])
    before = model.SerializeToString()
    make_products_unsigned(model, feeds)
    assert model.SerializeToString() == before


def test_a_target_that_is_exact_is_not_blamed():
    model, feeds = product(*PRODUCTS["zero points"])
    assert onnxdbg.diff(model, feeds, "evaluator").status == "match"
