"""Published models on real converters: status, time and coverage, with each fault confirmed by its script.

python -m benchmarks.published [MODEL:TARGET ...] [--exported FOLDER]
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnxdbg
from benchmarks import models
from onnxdbg.present.summary import repeats, title
from onnxdbg.targets import OpenVINO

TARGETS = {
    "openvino-f32": OpenVINO(INFERENCE_PRECISION_HINT="f32"),
    "openvino-bf16": OpenVINO(INFERENCE_PRECISION_HINT="bf16"),
}
DOWNLOADED = """minilm:ort minilm:tvm minilm:openvino-f32 minilm:openvino-bf16 minilm1:qnn piper:ort piper:tvm
    piper:openvino-f32 piper:openvino-bf16 kokoro:ort kokoro:tvm""".split()
EXPORTED = ["resnet18:ort", "resnet18:tvm", "distilgpt2:ort", "distilgpt2:tvm"]
EXPORTED += [
    f"{name}{copy}:{target}"
    for name in ("dinov2", "t5", "whisper", "wav2vec2")
    for copy in ("", "-float16")
    for target in ("ort", "openvino-f32")
]


def is_confirmed(finding: onnxdbg.Finding, python: str = sys.executable) -> bool:
    """The script imports only the converter, onnx and numpy, and exits with 1 when it sees the fault."""
    if finding.make_case is None:
        return False
    with tempfile.TemporaryDirectory() as folder:
        script = finding.reproduce(folder, allow_large=True) / "reproduce.py"
        if re.search(r"(import|from) onnxdbg", script.read_text("utf-8")):
            return False
        done = subprocess.run([python, "-E", script], capture_output=True, check=False)
        return done.returncode == 1 and b"FAULT" in done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="MODEL:TARGET")
    parser.add_argument("--exported", type=Path, metavar="FOLDER", help="what export_models.py wrote")
    options = parser.parse_args()
    for run in options.runs or DOWNLOADED + (EXPORTED if options.exported else []):
        model, target = run.split(":")
        path, feeds = models.by_name(model, options.exported)
        began = time.perf_counter()
        report = onnxdbg.diff(path, feeds, TARGETS.get(target, target), progress=False)
        print(f"\n{run}: {time.perf_counter() - began:.0f} s, coverage {report.coverage:.3f}\n{report}")
        for first, *_ in repeats(report):
            print(f"  {'confirmed' if is_confirmed(first) else 'NOT CONFIRMED'}: {title(first)}", flush=True)


if __name__ == "__main__":
    main()
