"""What particular execution providers need, from onnxruntime's source."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.worker.execution import lost_device

SESSION_PREFIXES = ("session.", "optimization.", "ep.", "mlas.")
CUDA, TENSORRT, OPENVINO = "CUDAExecutionProvider", "TensorrtExecutionProvider", "OpenVINOExecutionProvider"
COREML = "CoreMLExecutionProvider"
NVIDIA = (CUDA, TENSORRT, "NvTensorRTRTXExecutionProvider")
_WANT_WORDS = (
    TENSORRT,
    OPENVINO,
    "DmlExecutionProvider",
    "MIGraphXExecutionProvider",
)  # the rest take 1 and 0
# For a model given as bytes, a cache's key may ignore outputs, shapes and weights. All of these are off by default.
# trt_engine_cache_path stays, since TensorRT reads the calibration table from there.
_CACHES = """trt_engine_cache_enable trt_timing_cache_enable trt_dump_ep_context_model nv_runtime_cache_path
    ModelCacheDirectory cache_dir migraphx_model_cache_dir migraphx_save_compiled_model
    migraphx_load_compiled_model ep.context_enable""".split()
_CACHE_VARIABLES = """ORT_TENSORRT_ENGINE_CACHE_ENABLE ORT_TENSORRT_TIMING_CACHE_ENABLE
    ORT_MIGRAPHX_MODEL_CACHE_PATH""".split()
_LOST = (
    "DXGI_ERROR_DEVICE_REMOVED",
    "887A0005",
    "VK_ERROR_DEVICE_LOST",
    "[Device] is lost",
    "no CUDA-capable device",
    "CUDA-capable device(s) is/are busy or unavailable",
)
_OFF = ("0", "false", "")


def _spell(provider: str, key: str, value: Any) -> str:
    """An option's value as the text that its reader takes."""
    if isinstance(value, bool):
        return str(value if provider in _WANT_WORDS and not key.startswith(SESSION_PREFIXES) else int(value))
    return json.dumps(value) if isinstance(value, Mapping) else str(value)


def adapt(provider: str, given: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """The options to use, and the names of those that were left out since they would have had engines cached."""
    options = {key: _spell(provider, key, value) for key, value in given.items()}
    dropped = [key for key in _CACHES if options.get(key, "").lower() not in _OFF]
    options = {key: value for key, value in options.items() if key not in dropped}
    if provider == OPENVINO:
        config = _openvino_config(options.get("load_config", "{}"))
        if [table.pop("CACHE_DIR") for table in config.values() if "CACHE_DIR" in table]:
            dropped.append("CACHE_DIR")
        if options.get("device_type", "").startswith("AUTO"):  # or the CPU answers our one inference
            config.setdefault("AUTO", {}).setdefault("ENABLE_STARTUP_FALLBACK", "NO")
        options |= {"load_config": json.dumps(config)} if config else {}
    return options, dropped


def _openvino_config(text: str) -> dict[str, dict[str, Any]]:
    with contextlib.suppress(ValueError):
        config = json.loads(text)
        if isinstance(config, dict) and all(isinstance(table, dict) for table in config.values()):
            return config
    raise OnnxdbgError(
        f'The option load_config maps devices to their properties, as in {{"CPU": {{"NUM_STREAMS": "1"}}}}, '
        f"not {text!r}."
    )


def cache_note(dropped: list[str]) -> list[str]:
    text = (
        "so that parts of the model get no engine that was built for another, and your cache stays as it is"
    )
    return [f"Left out {', '.join(dropped)}, {text}."] if dropped else []


def prepare(provider: str) -> None:
    """In the worker, before the first session."""
    import onnxruntime

    for name in _CACHE_VARIABLES:
        os.environ.pop(name, None)
    if provider in NVIDIA:
        onnxruntime.preload_dlls()  # or the CUDA libraries that pip installed are not found


def behind(provider: str, options: Mapping[str, str]) -> list[tuple[str, dict[str, str]]]:
    """The providers that take what this one leaves, before the CPU does. onnxruntime advises CUDA behind TensorRT."""
    device = {key: value for key, value in options.items() if key == "device_id"}
    return [(CUDA, device)] if provider == TENSORRT else []


def permitted_precision(provider: str, options: Mapping[str, str]) -> str:
    """TensorRT picks each kernel, and Core ML each device, so a probe does not show all that they may use."""
    if provider == COREML:
        # A neural network, the default, has no types, and is float16 off the CPU. An ML program keeps the model's.
        is_exact = options.get("ModelFormat") == "MLProgram" or options.get("MLComputeUnits") == "CPUOnly"
        return "float32" if is_exact else "float16"
    if provider != TENSORRT:
        return "float32"
    for key, precision in (("trt_bf16_enable", "bfloat16"), ("trt_fp16_enable", "float16")):
        if options.get(key, "").lower() not in _OFF:
            return precision
    return "float32" if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" else "tf32"


def tf32_note(provider: str) -> str:
    switch = (
        "the option use_tf32=0" if provider == CUDA else "the environment variable NVIDIA_TF32_OVERRIDE=0"
    )
    return (
        "Products and convolutions ran in TF32, which keeps 10 bits of each operand, so only they have a wider "
        f"limit. To find smaller faults in them, turn it off with {switch}."
    )


def refuse_if_lost(name: str, error: Exception) -> None:
    for line in str(error).splitlines():
        if any(sign in line for sign in _LOST):
            raise lost_device(name, line.strip()[-300:]) from None
