"""Bad models and inputs through the command: status 2, the cause, and no traceback."""

import subprocess
import sys

import numpy as np
import pytest
from support import parse

MODEL = parse("g (float[N,3] x) => (float[N,3] y) { y = Relu(x) }").SerializeToString()


@pytest.mark.parametrize(
    ("model", "inputs", "cause"),
    [
        (MODEL[:30], {}, "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", {}, "git lfs pull"),
        (MODEL, {"x": np.zeros(3)}, "'x': expected float32[N,3], got float64[3]"),
        (MODEL, {"x": np.array([None])}, "pickled"),
    ],
    ids=["truncated", "pointer", "rank", "pickle"],
)
def test_the_command_refuses(tmp_path, model, inputs, cause):
    (tmp_path / "m.onnx").write_bytes(model)
    np.savez(tmp_path / "in.npz", **inputs)
    command = [sys.executable, "-m", "onnxdbg", "diff", "m.onnx", "--inputs", "in.npz", "--target", "ort"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
