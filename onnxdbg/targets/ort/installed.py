"""What the installed onnxruntime is and can do, found from its files and with tiny models."""

from __future__ import annotations

import csv
import functools
import importlib.util
import mmap
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxdbg.base.bisection import first_true
from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.targets.log import captured_log, one_line
from onnxdbg.targets.prepare import tiny_model

if TYPE_CHECKING:
    import onnx

CPU = "CPUExecutionProvider"
# A provider that cannot start, or cannot read an option, logs it and leaves the work to the CPU.
_COMPLAINT = re.compile(
    r"\[E:[^\]]*\] ([^\x1b\n]+)|\[W:[^\]]*\] ([^\x1b\n]*(?:Unrecognized|not valid|Invalid)[^\x1b\n]*)"
)
# Relative error of a product of two matrices. TF32 rounds as float16 does, but has the range of float32.
_BEYOND_FLOAT16 = np.float32(2**24)
_PRECISIONS = ((1e-5, "float32"), (1.2e-3, "float16"), (np.inf, "bfloat16"))


@functools.cache
def limits() -> dict[str, int]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1

    def loads(opset: int, ir_version: int) -> bool:
        model = tiny_model("(float[1] x) => (float[1] y) { y = Neg(x) }", opset, ir_version)
        try:
            onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU], enable_fallback=False)
        except Exception:
            return False
        return True

    return {
        "max_opset": 12 + first_true(52, lambda more: not loads(13 + more, 7)),
        "max_ir_version": 6 + first_true(58, lambda more: not loads(13, 7 + more)),
    }


def unheard_of(options: Iterable[str], libraries: Iterable[Path]) -> list[str]:
    """onnxruntime and its plugins ignore unknown options; the known ones are spelt in their files."""
    left = list(options)
    for path in libraries:
        if left and path.is_file() and path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
                left = [option for option in left if binary.find(b"%b\0" % option.encode()) < 0]
    return left


def try_provider(provider: str, open_session: Callable[[onnx.ModelProto], Any]) -> str:
    """Refuse a provider that does not start with its options; else say what precision it computes in."""
    from onnx import numpy_helper

    x, weight = np.random.default_rng(0).standard_normal((2, 64, 64)).astype(np.float32)
    model = tiny_model("(float[64,64] x) => (float[64,64] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    remedy = "Check its options, and that its drivers and libraries are installed."
    try:
        with captured_log() as log:
            session = open_session(model)
            (y,) = session.run(None, {"x": x})
            (large,) = session.run(None, {"x": x * _BEYOND_FLOAT16})
    except Exception as error:
        raise OnnxdbgError(f"{provider} does not start: {one_line(error)}. {remedy}") from None
    complaint = _COMPLAINT.search(log[0])
    if complaint or provider not in session.get_providers():
        cause = complaint[complaint.lastindex or 0].rstrip(".") if complaint else "onnxruntime dropped it"
        raise OnnxdbgError(f"{provider} does not start as asked: {cause}. {remedy}")
    exact = x.astype(np.float64) @ weight
    precision = _precision_of(y, exact)
    return "tf32" if precision == _precision_of(large / _BEYOND_FLOAT16, exact) == "float16" else precision


def _precision_of(product: np.ndarray, exact: np.ndarray) -> str:
    with np.errstate(all="ignore"):
        distance = np.linalg.norm(product - exact) / np.linalg.norm(exact)
    return next((name for limit, name in _PRECISIONS if distance < limit), "float32")


# onnxruntime's builds are separate packages that own the same files, so one overwrites another.
PLAIN = "onnxruntime"
BUILD_WITH = {
    "CUDAExecutionProvider": "onnxruntime-gpu[cuda,cudnn]",
    "TensorrtExecutionProvider": "onnxruntime-gpu[cuda,cudnn]",
    "OpenVINOExecutionProvider": "onnxruntime-openvino",
    "DmlExecutionProvider": "onnxruntime-directml",
}


def installed_builds() -> dict[str, str]:
    """Package -> release, for each package that has put its files where `import onnxruntime` finds them."""
    spec = importlib.util.find_spec(PLAIN)
    folders = spec.submodule_search_locations if spec else None
    return builds_in(Path(next(iter(folders))).parent) if folders else {}


def builds_in(packages: Path) -> dict[str, str]:
    builds = {}
    for record in sorted(packages.glob("onnxruntime*.dist-info/RECORD")):
        with record.open(encoding="utf-8", newline="") as file:
            if any(row[:1] == [f"{PLAIN}/__init__.py"] for row in csv.reader(file)):
                name, _, release = record.parent.stem.partition("-")
                builds[name.replace("_", "-")] = release
    return builds


def clash(python: str, builds: dict[str, str]) -> str | None:
    """What is wrong and how to mend it, if there is more than one build."""
    if len(builds) < 2:
        return None
    wanted = next(name for name in builds if name != PLAIN)
    pip = f"{subprocess.list2cmdline([python]) if sys.platform == 'win32' else shlex.quote(python)} -m pip"
    return (
        f"{' and '.join(builds)} are both installed in {python}. They own the same files, so the later one has "
        f"replaced the other. Remove both, then install one: `{pip} uninstall -y {' '.join(builds)}`, "
        f"then `{pip} install {wanted}=={builds[wanted]}`."
    )


def how_to_get(provider: str) -> str:
    if provider in BUILD_WITH:
        return (
            f'Give python= the interpreter that has it, or python=onnxdbg.env("{BUILD_WITH[provider]}"). '
            "Do not install that build beside onnxruntime: they own the same files."
        )
    return (
        "Give python= an interpreter whose build has it, give a plugin's file as library=, "
        "or for Qualcomm use the target 'qnn'."
    )
