"""What finding the cause adds to a faulty `diff` of MiniLM:  python -m benchmarks.cause [CASE ...]

A case of tests/cases is added to MiniLM as a branch of its own. Workers are new for each, as in a first `diff`.
"""

import sys
import time

import numpy as np
import onnx

import onnxdbg
from benchmarks.measure import ROOT
from benchmarks.models import minilm
from onnxdbg.search import causes
from onnxdbg.worker import process as worker

CASES = (
    "ort-div-mul-integer",
    "ort-layernorm-fusion-exponent",
    "tvm-isinf-sign-flag",
    "openvino-softmax-fusion-keepdims",
)
MOST_ADDED = 0.2


def minilm_with(case: str) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    path, feeds = minilm()
    folder = ROOT / "tests" / "cases" / case
    model = onnx.load(path)
    branch = onnx.compose.add_prefix(onnx.parser.parse_model((folder / "model.onnxtxt").read_text()), "case/")
    opset = next(entry.version for entry in branch.opset_import if not entry.domain)
    model = onnx.version_converter.convert_version(model, opset)
    for part in ("node", "input", "output", "initializer"):
        getattr(model.graph, part).extend(getattr(branch.graph, part))
    return model, feeds | {f"case/{name}": value for name, value in np.load(folder / "inputs.npz").items()}


def added_share(case: str) -> float:
    model, feeds = minilm_with(case)
    with_causes, spent = causes.with_causes, []

    def timed(*arguments: object) -> object:
        began = time.perf_counter()
        findings = with_causes(*arguments)
        spent.append(time.perf_counter() - began)
        return findings

    causes.with_causes, began = timed, time.perf_counter()
    report = onnxdbg.diff(model, feeds, case.partition("-")[0], progress=False)
    search = time.perf_counter() - began - sum(spent)
    causes.with_causes = with_causes
    worker.kill_idle()
    names = [finding.cause.names for finding in report.findings if finding.cause]
    print(f"{case}: {names}, {sum(spent):.2f} s after {search:.1f} s ({sum(spent) / search:.0%})", flush=True)
    return sum(spent) / search if names else float("inf")


if __name__ == "__main__":
    sys.exit(max([added_share(case) for case in sys.argv[1:] or CASES]) > MOST_ADDED)
