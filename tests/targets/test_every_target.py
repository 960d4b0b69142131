import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
import support
from support import parse

from onnxdbg import OnnxdbgError
from onnxdbg.targets.resolve import by_name, listing

KINDS = ["ORT", "Evaluator", "TVM", "Relay", "OpenVINO", "QNN", "OpenCV", "MNN", "IREE", "Tract"]
X = np.array([[1, -2], [3, 4]], np.float32)
AWKWARD = """g (float[2] unused, float[n,2] x, float[2] w, float s)
    => (float[n,2] y, float t, int64[2] size) <float[2] w = {1, 1}>
    { [add] a = Add(x, w) [relu] y = Relu(a) [neg] t = Neg(s) [size] size = Shape(x) }"""
AWKWARD_FEEDS = {"s": np.array(2, "f"), "w": np.array([8, 1], "f"), "x": X, "unused": np.zeros(2, "f")}


@pytest.mark.parametrize("kind", KINDS)
def test_unused_overridden_and_scalar_inputs_are_bound_by_name(kind, make, run, run_code):
    target, model = make(kind), parse(AWKWARD)
    outcome = run(target, model, AWKWARD_FEEDS)
    assert outcome.failure is None
    for actual, expected in zip(outcome.arrays.values(), ([[9, 0], [11, 5]], -2, [2, 2]), strict=True):
        assert actual.shape == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=1e-3)
    as_lists = [(value.tolist(), value.dtype.name) for value in outcome.arrays.values()]
    assert run_code(target, model, AWKWARD_FEEDS) == as_lists


@pytest.mark.parametrize("kind", KINDS)
def test_external_weights_are_read_and_their_folder_is_left_alone(kind, make, run, tmp_path):
    model = parse(
        "g (float[2,2] x) => (float[2,2] y) { [c] h = Constant<value=float{1}>() [m] y = MatMul(x, w) }"
    )
    (tmp_path / "w.bin").write_bytes(b"skip" * 4 + (2 * np.eye(2, dtype="f")).tobytes())
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[2, 2], data_location=1)
    for key, value in {"location": "w.bin", "offset": "16", "length": "16"}.items():
        weight.external_data.add(key=key, value=value)
    np.testing.assert_allclose(run(make(kind), model, {"x": X}, tmp_path).arrays["y"], 2 * X, rtol=1e-3)
    assert [path.name for path in tmp_path.iterdir()] == ["w.bin"]


NARROW = {
    "ORT": ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "int4", "uint4"],
    "OpenVINO": ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"],
    "TVM": ["bfloat16", "float8_e4m3fn"],
}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in NARROW for name in NARROW[kind]])
def test_types_that_numpy_lacks_go_in_and_come_out(kind, name, make, run, run_code):
    x = np.array([[1, 2, 6]], getattr(ml_dtypes, name))
    code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    text = onnx.TensorProto.DataType.Name(code).lower()
    model = parse(
        f"g ({text}[1,3] x, float[1,3] f) => (float[1,3] wide, {text}[1,3] narrow) "
        f"{{ wide = Cast<to=1>(x) narrow = Cast<to={code}>(f) }}",
        opset=21,
    )
    feeds = {"x": x, "f": x.astype("f")}
    arrays = run(make(kind), model, feeds).arrays
    assert arrays["wide"].tolist() == arrays["narrow"].astype("f").tolist() == [[1, 2, 6]]
    assert arrays["narrow"].dtype == x.dtype
    if name == "bfloat16":
        assert run_code(make(kind), model, feeds, short=False) == [
            ([[1, 2, 6]], "float32"),
            ([[1, 2, 6]], name),
        ]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tensorflow", {}, "no target 'tensorflow'. Choose from command, evaluator, iree"),
        ("tvm", {"dynamc": True}, "Did you mean 'dynamic'"),
        ("tvm", {"dynamic": "maybe"}, "True, False"),
        ("tvm", {"pipeline": 3}, "functions and names"),
        ("evaluator", {"fast": True}, "no option 'fast'"),
        ("ort", {"optimise": False}, "Did you mean 'optimize'"),
        ("ort", {"optimize": 7}, "basic"),
        ("ort", {"provider": 3}, "is text"),
        ("relay", {"opt_level": "high"}, "0, 1, 2"),
        ("qnn", {"backend_type": "dsp"}, "htp, gpu"),
        ("openvino", {"properties": "f32"}, "maps names to values"),
    ],
)
def test_a_bad_option_is_refused_at_once(name, options, message):
    with pytest.raises(OnnxdbgError, match=message):
        by_name(name, **options)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("TVM", {"pipeline": "FuseEverything"}, "FuseEverything"),
        ("TVM", {"target": "abacus"}, "abacus"),
        ("TVM", {"release": support.HHB}, "Use the target 'relay'"),
        ("Relay", {"target": "llvm"}, "cannot run code"),
        ("OpenVINO", {"device": "abacus"}, "devices here are CPU"),
        ("OpenVINO", {"INFERENCE_PRECISION_HINT": "f33"}, "Wrong value f33"),
        ("OpenVINO", {"PRECISION": "f32"}, "Unsupported property PRECISION"),
        ("QNN", {"soc_modle": 57}, "Did you mean 'soc_model'"),
        ("QNN", {"soc_model": 9999}, "INVALID_CONFIG"),
        ("QNN", {"htp_performance_mode": "ludicrous"}, "not valid"),
        ("QNN", {"backend_path": "absent.so"}, "absent.so"),
        ("ORT", {"provider": "CUDAExecutionProvider"}, "has no CUDAExecutionProvider, only"),
        ("ORT", {"provider": "Mine", "library": "absent.so"}, "does not load"),
    ],
)
def test_what_the_converter_does_not_take_is_refused(kind, options, message, make, run):
    with pytest.raises(OnnxdbgError, match=message):
        run(make(kind, **options), parse(AWKWARD), AWKWARD_FEEDS)


def test_relay_without_its_interpreter_gives_the_recipe(run):
    with pytest.raises(OnnxdbgError, match=r'onnxdbg\.env\("hhb-tvm==3\.2\.3".*python_version="3\.10"\)'):
        run("relay", parse(AWKWARD), AWKWARD_FEEDS)


def test_making_targets_and_listing_them_loads_no_converter():
    script = """
import sys
from onnxdbg.targets import resolve as _resolve
names = {row["name"] for row in _resolve.listing()} - {"command", "recorded"}
[_resolve.resolve(name).code() for name in names], _resolve.resolve(None)
print([name for name in ("onnx", "onnxruntime", "onnxruntime_qnn", "tvm", "openvino") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], encoding="utf-8").strip() == "[]"


def test_listing_tells_relay_from_relax():
    rows = {row["name"]: row for row in listing(support.python_with(support.HHB))}
    assert {name for name, row in rows.items() if row["installed"]} == {
        "relay",
        "evaluator",
        "command",
        "recorded",
    }
    assert rows["evaluator"]["version"] == "1.16.2"
    assert (rows["tvm"]["version"], rows["tvm"]["install"]) == (None, "pip install apache-tvm onnx")
    with pytest.raises(OnnxdbgError, match="Cannot ask the interpreter"):
        listing("no-such-python")
