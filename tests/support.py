"""Graphs, converters and downloads that several test files need."""

import functools
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import onnx
import pytest

import onnxdbg
from onnxdbg.targets import NCNN, LiteRT
from onnxdbg.targets.resolve import by_name
from onnxdbg.targets.web import browser
from onnxdbg.worker.environments import cache_folder

CASES = Path(__file__).parent / "cases"
RELAY = ("numpy<2", "onnx==1.16.2", "tqdm", "tflite", "setuptools", "packaging", "pytest")
OLD_RUNTIMES = ("opencv-python-headless==5.0.0.93", "tract==0.23.3", "mnn==3.0.0")  # in one environment
OTHER_RELEASES = {
    **dict.fromkeys(OLD_RUNTIMES, ((*OLD_RUNTIMES, "onnx"), None)),
    "apache-tvm==0.25.0.post1": (("apache-tvm-ffi==0.1.12", "onnx"), None),
    "apache-tvm==0.26.0": (("onnx",), None),
    "openvino==2026.1.0": (("onnx",), None),
    "onnxruntime==1.24.4": (("onnx",), None),
    "onnxruntime-openvino==1.24.1": ((), None),
    "hhb-tvm==3.2.3": (RELAY, "3.10"),
    "onnx2tf==2.6.9": ((), "3.12", *LiteRT.environment.without),
    "pnnx==20261020": (("ncnn==1.0.20261020",), None, *NCNN.environment.without),
}
TVM, OLD_TVM = "apache-tvm==0.27.0.post1", "apache-tvm==0.25.0.post1"
OPENVINO, QNN, HHB = "openvino==2026.5.1", "onnxruntime-qnn==2.7.0", "hhb-tvm==3.2.3"
LITERT, PNNX, WEB = "onnx2tf==2.6.9", "pnnx==20261020", "onnxruntime-web@1.31.1"


def missing(reason):
    """Skip a test whose browser, download or converter is absent; CI must have them all."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@functools.cache
def _interpreter(release):
    name = release.partition("==")[0]
    if any(f"{name}=={found.version}" == release for found in importlib.metadata.distributions(name=name)):
        return sys.executable
    if release not in OTHER_RELEASES:
        return onnxdbg.OnnxdbgError("it is not installed")
    others, python_version, *without = OTHER_RELEASES[release]
    try:
        requirements = others if release in others else (release, *others)
        return str(onnxdbg.env(*requirements, python_version=python_version, without=without))
    except onnxdbg.OnnxdbgError as error:
        return error


def python_with(release):
    """An interpreter that has this release, such as "apache-tvm==0.26.0"."""
    found = _interpreter(release)
    if isinstance(found, Exception):
        missing(f"needs {release}: {found}")
    return found


@functools.cache
def _web_folder():
    """The one that ONNXRUNTIME_WEB names, or else one that npm installs beside the cached environments."""
    if named := os.environ.get("ONNXRUNTIME_WEB"):
        return Path(named)
    home = cache_folder() / WEB
    home.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(home / "install.lock"):
        if not (home / "package-lock.json").exists() and (npm := shutil.which("npm")):
            subprocess.run([npm, "install", "--silent", "--ignore-scripts", "--prefix", home, WEB], cwd=home)
    return home / "node_modules" / "onnxruntime-web"


def web_package():
    """The folder of onnxruntime-web."""
    manifest = _web_folder() / "package.json"
    if not manifest.exists() or json.loads(manifest.read_bytes())["version"] != WEB.partition("@")[2]:
        missing(f"needs npm on PATH to install {WEB}, or that package's folder in ONNXRUNTIME_WEB")
    if not browser.find_chromium():
        missing("needs chromium on PATH")
    return manifest.parent


def target_of_case(facts, release, **options):
    """`facts` is a case.json. The release of onnxruntime-web is a folder, and every other an interpreter."""
    if facts["target"] == "web":
        return by_name("web", provider=facts["provider"], package=web_package(), **options)
    return by_name(facts["target"], python=python_with(release), **options)


def download(repository, filename):
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, filename))
    except Exception as error:
        missing(f"needs {repository}/{filename}: {error}")


def minilm(filename="onnx/model.onnx"):
    return download("Xenova/all-MiniLM-L6-v2", filename)


def minilm_inputs(*sentences):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(minilm("tokenizer.json"))).compile()
    encoded = tokenizer.encode_batch(list(sentences or ("Which node is at fault?", "One converted graph.")))
    longest = max(sum(e.attention_mask) for e in encoded)
    columns = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.array([getattr(e, key) for e in encoded], np.int64)[:, :longest]
        for name, key in columns.items()
    }


def parse(text, opset=18):
    """A model from the body of ONNX's text format."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]>\n{text}')


def case(name):
    """The model and inputs of a folder in tests/cases."""
    return CASES / name / "model.onnxtxt", CASES / name / "inputs.npz"
