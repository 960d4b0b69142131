"""onnxruntime's providers: on OpenVINO's, WebGPU and QNN for real, and for the GPUs on stand-ins."""

import ast
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest
import support
from support import parse

import onnxdbg
from onnxdbg.targets import ORT
from onnxdbg.targets.ort import installed as _ort_probes
from onnxdbg.targets.ort import providers as _ort_providers
from onnxdbg.targets.resolve import listing
from onnxdbg.worker import environments

CPU, OPENVINO, TENSORRT = "CPUExecutionProvider", "OpenVINOExecutionProvider", "TensorrtExecutionProvider"
OPENVINO_BUILD = "onnxruntime-openvino==1.24.1"
RANDOM = np.random.default_rng(0)
SHAPE_ARITHMETIC = parse(
    """g (float[b,s,8] x) => (float[s,b,8] y) <int64[1] first = {0}, int64[1] second = {1}, int64[1] rest = {-1}> {
        [tanh] t = Tanh(x)  [shape] size = Shape(t)  [b] b = Gather(size, first)  [s] s = Gather(size, second)
        [concat] to = Concat<axis=0>(s, b, rest)  [reshape] r = Reshape(t, to)  [soft] y = Softmax(r)
    }""",
    opset=17,
)
X = RANDOM.standard_normal((2, 3, 8), "f")


@pytest.fixture
def webgpu(tmp_path):
    """The WebGPU plugin on Chromium's software GPU, through an interpreter that has the variables for that."""
    support.python_with("onnxruntime-ep-webgpu==0.4.0")
    import onnxruntime_ep_webgpu as plugin

    browser = Path(shutil.which("chromium") or "absent").resolve()
    drivers = [
        folder / "vk_swiftshader_icd.json"
        for folder in (browser.parent, browser.parent.parent / "lib/chromium")
    ]
    driver = next(filter(Path.exists, drivers), None) or support.missing("needs Chromium's software GPU")
    variables = {
        "VK_ICD_FILENAMES": driver,
        "LD_LIBRARY_PATH": driver.parent,
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": 1,
    }
    command = shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), sys.executable])
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {command} "$@"\n', encoding="utf-8")
    python.chmod(0o755)
    return lambda **options: ORT(
        plugin.get_ep_name(), options, library=plugin.get_library_path(), python=python
    )


def test_shape_arithmetic_on_the_cpu_is_no_fallback_but_work_on_data_is(webgpu):
    report = onnxdbg.diff(SHAPE_ARITHMETIC, [X], webgpu(prefferedLayout="NCHW"))
    assert (report.status, report.step("concat").placement) == ("match", CPU)
    assert report.step("soft").placement == "WebGpuExecutionProvider"
    assert any("'prefferedLayout' was not found" in note for note in report.notes)
    report = onnxdbg.diff(SHAPE_ARITHMETIC, [X], webgpu(forceCpuNodeNames="tanh"))
    assert (report.status, report.step("tanh").verdict) == ("inconclusive", "unchecked")


def test_openvinos_provider_takes_flags_and_leaves_the_users_cache_alone(tmp_path):
    options = {"device_type": "AUTO:CPU", "disable_dynamic_shapes": False, "cache_dir": str(tmp_path)}
    options["load_config"] = {"CPU": {"CACHE_DIR": str(tmp_path), "INFERENCE_PRECISION_HINT": "f32"}}
    target = ORT(OPENVINO, options, python=support.python_with(OPENVINO_BUILD))
    report = onnxdbg.diff(SHAPE_ARITHMETIC, [X], target)
    assert (report.status, report.step("soft").placement) == ("match", OPENVINO)
    assert not list(tmp_path.iterdir())
    assert '"ENABLE_STARTUP_FALLBACK": "NO"' in target.options["load_config"]


def test_qnns_quantization_of_inputs_and_outputs_is_no_fallback(make):
    model = parse(
        """g (float[2,3,8] x) => (float[2,3,8] y) <float s = {0.03}, uint8 z = {128}> {
            [q] q = QuantizeLinear(x, s, z)  [dq] d = DequantizeLinear(q, s, z)  [abs] a = Abs(d)
            [q2] r = QuantizeLinear(a, s, z)  [dq2] y = DequantizeLinear(r, s, z)
        }"""
    )
    report = onnxdbg.diff(model, [X], make("QNN"))
    assert (report.status, report.step("q").placement, report.step("dq2").placement) == ("match", CPU, CPU)


def test_tensorrt_gets_words_for_flags_and_no_engine_cache():
    given = {"trt_fp16_enable": True, "trt_engine_cache_enable": True, "trt_engine_cache_path": "tables"}
    target = ORT(TENSORRT, given | {"session.disable_quant_qdq": True})
    assert target.options == {
        "trt_fp16_enable": "True",
        "trt_engine_cache_path": "tables",
        "session.disable_quant_qdq": "1",
    }
    assert "ort.preload_dlls()" in target.code()
    assert _ort_providers.permitted_precision(TENSORRT, target.options) == "float16"


def to_tf32(array):
    return (np.ascontiguousarray(array).view("u4") & 0xFFFFE000).view("f")


def to_half(array):
    with np.errstate(over="ignore"):
        return array.astype("f2").astype("f")


@pytest.mark.parametrize(
    ("rounded", "precision"), [(np.array, "float32"), (to_tf32, "tf32"), (to_half, "float16")]
)
def test_the_probe_tells_tf32_from_float16(rounded, precision):
    def open_session(model):
        weight = rounded(onnx.numpy_helper.to_array(model.graph.initializer[0]))
        return SimpleNamespace(
            run=lambda _, feeds: [rounded(feeds["x"]) @ weight], get_providers=lambda: ["GPU"]
        )

    with np.errstate(invalid="ignore"):
        assert _ort_probes.try_provider("GPU", open_session) == precision


def on_tf32(**errors):
    """A converter that cuts the operands of products to TF32, and scales some operators' results."""

    def convert(model, feeds):
        from onnx.reference import ReferenceEvaluator
        from onnx.reference.op_run import OpRun

        def cut(array):
            return (np.ascontiguousarray(array).view("u4") & 0xFFFFE000).view("f")

        class MatMul(OpRun):
            def _run(self, a, b):
                return (cut(a) @ cut(b) * np.float32(1 + errors.get("MatMul", 0)),)

        class Tanh(OpRun):
            def _run(self, x):
                return (np.tanh(x) * np.float32(1 + errors.get("Tanh", 0)),)

        return ReferenceEvaluator(model, new_ops=[MatMul, Tanh]).run(None, feeds)

    convert.precision = "tf32"
    return convert


@pytest.mark.parametrize(
    ("errors", "culprits"), [({}, []), ({"Tanh": 1e-4}, [["tanh"]]), ({"MatMul": 0.02}, [["mm"]])]
)
def test_tf32_widens_only_the_limits_of_products(errors, culprits):
    model = parse(
        "g (float[8,64] x, float[64,8] w) => (float[8,8] y) { [mm] m = MatMul(x, w) [tanh] y = Tanh(m) }"
    )
    report = onnxdbg.diff(
        model,
        [RANDOM.standard_normal((8, 64), "f"), RANDOM.standard_normal((64, 8), "f") / 8],
        on_tf32(**errors),
    )
    assert [finding.nodes for finding in report.findings] == culprits, report
    assert (report.ok, report.target.precision) == (not culprits, "tf32")


def test_the_switch_that_is_named_for_matmulnbits_cures_the_finding():
    model = parse(
        "g (float[4,64] x) => (float[4,32] y) { w = DequantizeLinear<axis=0, block_size=32>(q, s) y = MatMul(x, w) }",
        21,
    )
    weights = {"q": RANDOM.integers(-8, 8, (64, 32)).astype(ml_dtypes.int4), "s": np.full((2, 32), 0.1, "f")}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in weights.items()
    )
    key, value = re.search(r"option (\S+)=(\d)", str(onnxdbg.diff(model, None, "ort").first.cause)).groups()
    assert onnxdbg.diff(model, None, ORT(options={key: value})).status == "match"


def test_a_session_key_that_is_not_found_is_a_note():
    report = onnxdbg.diff(SHAPE_ARITHMETIC, [X], ORT(options={"session.disable_everything": 1}))
    assert (report.status, "Check its spelling" in report.notes[0]) == ("match", True)


def test_auto_is_no_match_for_a_device_that_did_not_run(make):
    target = make("OpenVINO", "AUTO:GPU,CPU")
    assert target.properties["ENABLE_STARTUP_FALLBACK"] is False
    try:
        report = onnxdbg.diff(SHAPE_ARITHMETIC, [X], target)
    except onnxdbg.OnnxdbgError as refusal:  # without an OpenCL library
        assert "gpu_plugin" in str(refusal)
    else:
        assert report.ok == report.step("soft").placement.startswith("GPU")


def test_two_builds_are_reported_and_the_repair_works(tmp_path):
    support.python_with(OPENVINO_BUILD)
    environments._uv(["venv", "--python", sys.executable, str(tmp_path / "env")], "")
    python = str(tmp_path / "env" / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))

    def pip(action, *arguments):  # uv's, which is many times faster
        environments._uv(
            ["pip", action, "--python", python, *(each for each in arguments if each != "-y")], ""
        )

    pip("install", OPENVINO_BUILD, "onnx")
    pip("install", "onnxruntime==1.24.4")
    with pytest.raises(
        onnxdbg.OnnxdbgError, match="onnxruntime and onnxruntime-openvino are both installed"
    ) as refusal:
        onnxdbg.diff(SHAPE_ARITHMETIC, [X], ORT(OPENVINO, python=python))
    assert "both installed" in next(row["warning"] for row in listing(python) if row["name"] == "ort")
    for command in re.findall(r"-m pip (.*?)`", str(refusal.value)):
        pip(*command.split())
    assert onnxdbg.diff(SHAPE_ARITHMETIC, [X], ORT(OPENVINO, python=python)).status == "match"


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({}, "float16"),
        ({"MLComputeUnits": "CPUAndGPU"}, "float16"),
        ({"MLComputeUnits": "CPUOnly"}, "float32"),
        ({"ModelFormat": "MLProgram"}, "float32"),
    ],
)
def test_core_ml_may_use_float16_for_a_neural_network_off_the_cpu(options, precision):
    assert _ort_providers.permitted_precision("CoreMLExecutionProvider", options) == precision


def test_tensorrt_has_cuda_behind_it_on_the_same_device(monkeypatch):
    import onnxruntime

    target = ORT(TENSORRT, device_id=1)
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda model, settings, providers, **_: providers)
    providers = [(TENSORRT, {"device_id": "1"}), ("CUDAExecutionProvider", {"device_id": "1"}), CPU]
    assert target.open_session(SHAPE_ARITHMETIC) == providers
    assert ast.literal_eval(re.search(r"providers = (.*)", target.code())[1]) == providers
