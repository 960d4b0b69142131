"""A vendor's runner, for tests: stand_in.py MODEL [INPUTS OUTPUTS [HABIT]]. It computes Exp as Cos."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

path, inputs, outputs, habit = [*sys.argv[1:], None, None, None][:4]
model = onnx.load(path)
ops = {node.op_type for node in model.graph.node}
if habit == "slow":
    Path("busy").mkdir()  # fails if another run has not ended
    time.sleep(0.3)
    Path("busy").rmdir()
if habit == "breaks":
    if Path("used").exists():
        sys.exit("E0x17")
    Path("used").touch()
if habit == "refuses" and "Tanh" in ops:
    sys.exit("E/compiler: Tanh is not supported")
if habit == "crashes" and "Tanh" in ops:
    os.abort()
if habit == "hangs" and "Tanh" in ops:
    with Path("pids").open("a") as pids:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        print(os.getpid(), child.pid, file=pids)
    child.wait()
for node in model.graph.node:
    node.op_type = "Cos" if node.op_type == "Exp" else node.op_type
session = onnxruntime.InferenceSession(model.SerializeToString())
if inputs:
    results = session.run(None, dict(np.load(inputs)))
    np.savez(
        outputs, **{output.name: value for output, value in zip(model.graph.output, results, strict=True)}
    )
else:
    feeds = {value.name: np.load(f"input_{at}.npy") for at, value in enumerate(model.graph.input)}
    for at, value in enumerate(session.run(None, feeds)):
        np.save(f"output_{at}.npy", value)
