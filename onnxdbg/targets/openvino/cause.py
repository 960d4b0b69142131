"""Whether OpenVINO's frontend is at fault, or else the first pass after which the model is wrong.

OpenVINO cannot skip a pass. But it can write the model to a file after each, and run such a snapshot on its
reference kernels, which no pass touches. Those kernels lack some operators, and then there is often no answer.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxdbg.base.records import Cause
from onnxdbg.worker.execution import Job
from onnxdbg.worker.outcome import Outcome
from onnxdbg.worker.target import Experiments

FRONTEND = "ONNX frontend"
MOST_TRACED_BYTES = 2**20  # each of some 300 snapshots holds all the weights
_TRACING = "OV_ENABLE_SERIALIZE_TRACING"
_SNAPSHOT = re.compile(r"(?P<model>.+?)_(?P<number>\d{3,})_(?P<name>.+)")
_CHECK = re.compile(r"(src/frontends/onnx/\S+?):(\d+)")


def find_cause(experiments: Experiments) -> Cause | None:
    plain = experiments.run(run_plainly)
    if not plain.faulty:
        return None
    if failure := plain.outcome.failure:
        if failure.stage != "import":
            return None
        places = set(_CHECK.findall(failure.message))
        # With more nodes in the case, the message may well give the line at which a victim fails.
        alone = (
            len(places) == 1 and sum(node.op_type != "Constant" for node in experiments.model.graph.node) == 1
        )
        file, line = next((file, int(line)) for file, line in places) if alone else (None, None)
        return Cause("import", [FRONTEND], file, line, "Reading the model fails, before it is compiled.")
    read = experiments.run(evaluate)
    if read.faulty and experiments.agree(read.outcome, plain.outcome):
        evidence = "The model as it was read gives the same wrong result on OpenVINO's reference kernels."
        return Cause("import", [FRONTEND], evidence=evidence)
    wraps = _wraps_at_32_bits(experiments, plain.outcome)
    if not (read.right or wraps) or experiments.model.ByteSize() > MOST_TRACED_BYTES:
        return None
    traced = experiments.run(trace_passes).outcome.observed
    try:
        snapshots = traced.get("snapshots", [])
        return (_first_wrong(experiments, snapshots) if read.right else None) or (
            _first_narrow(experiments, snapshots) if wraps else None
        )
    finally:
        if "folder" in traced:
            shutil.rmtree(traced["folder"], ignore_errors=True)


def _first_wrong(experiments: Experiments, snapshots: list[list[str]]) -> Cause | None:
    was_right = False
    for name, path in snapshots:
        seen = experiments.run(evaluate, snapshot=path)
        if seen.faulty:
            evidence = (
                "On OpenVINO's reference kernels the model is right before this pass, and wrong after it."
            )
            return Cause("compile", [name], evidence=evidence) if was_right else None
        was_right = seen.right
    return None


def _wraps_at_32_bits(experiments: Experiments, outcome: Outcome) -> bool:
    name = experiments.finding.tensor or ""
    if name not in experiments.expected or experiments.expected[name].dtype != "int64":
        return False
    return np.array_equal(experiments.expected[name].read().astype(np.int32), outcome.values[name].read())


def _first_narrow(experiments: Experiments, snapshots: list[list[str]]) -> Cause | None:
    index = [output.name for output in experiments.model.graph.output].index(experiments.finding.tensor or "")
    seen = experiments.run(find_narrowing, until="import", snapshots=snapshots, index=index)
    if name := seen.outcome.observed.get("pass"):
        evidence = (
            "This pass turns the node's int64 into int32, and the result is the right one wrapped to 32 bits."
        )
        return Cause("compile", [name], evidence=evidence)
    return None


# The rest runs in the worker.


def run_plainly(target: Any, job: Job) -> Any:
    return target.run(job)


def evaluate(target: Any, job: Job, snapshot: str | None = None) -> Sequence[Any]:
    outputs: Sequence[Any] = target.evaluate(job, snapshot)
    return outputs


def trace_passes(target: Any, job: Job) -> Any:
    """Observe the name and the snapshot of the first pass, and of each that changed the model."""
    folder, before = Path(tempfile.mkdtemp(dir=job.scratch)), Path.cwd()
    job.observed["folder"] = str(folder)
    os.chdir(folder)
    os.environ[_TRACING] = "1"
    try:
        outputs = target.run(job)
    finally:
        del os.environ[_TRACING]
        os.chdir(before)
    models: dict[str, list[tuple[int, str, Path]]] = {}
    for path in folder.glob("*.xml"):
        if match := _SNAPSHOT.fullmatch(path.stem):
            name = match["name"].rpartition("::")[2]
            models.setdefault(match["model"], []).append((int(match["number"]), name, path))
    job.observed["snapshots"], last = [], None
    # The other models are bodies, and parts that the plugin split off.
    longest = max(models.values(), key=len, default=[])
    for _, name, path in sorted(longest):
        content = path.read_bytes(), path.with_suffix(".bin").read_bytes()
        if content != last:
            job.observed["snapshots"].append([name, str(path)])
        last = content
    return outputs


def find_narrowing(target: Any, job: Job, snapshots: list[list[str]], index: int) -> None:
    for name, path in snapshots:
        value = target.core.read_model(path).get_results()[index].input_value(0)
        while value.get_node().get_type_name() == "Convert":
            value = value.get_node().input_value(0)
        if value.get_element_type().get_type_name() == "i32":
            job.observed["pass"] = name if path != snapshots[0][1] else None
            break
    job.enter("compile")
