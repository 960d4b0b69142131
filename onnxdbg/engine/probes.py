"""One-node models with nothing of the user's, which show what a target does to any model."""

from __future__ import annotations

import numpy as np
import onnx

from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.graph.cut import Subgraph
from onnxdbg.graph.model import Model
from onnxdbg.graph.types import value_info
from onnxdbg.worker.outcome import Failure, same_fault
from onnxdbg.worker.runner import Runner


def plain_values(trace: ReferenceTrace, dtype: str = "float32", shape: tuple[int, ...] = (2, 3)) -> Stored:
    values = np.random.default_rng(0).uniform(0, 7, shape).astype(numpy_dtype(dtype))
    return trace.session.workspace.store({"~x": values})["~x"]


def pass_through(trace: ReferenceTrace, op: str, value: Stored, *, sized: bool = True) -> Subgraph[Stored]:
    """A model whose output "~y" is its input."""
    source = trace.graph.model.proto
    result = value_info("~y", value, None if sized else [None] * len(value.shape))
    node = onnx.helper.make_node(op, ["~x"] * (2 if op == "Max" else 1), ["~y"], name="~control")
    body = onnx.helper.make_graph([node], "control", [value_info("~x", value)], [result])
    proto = onnx.ModelProto(ir_version=source.ir_version, opset_import=source.opset_import, graph=body)
    return Subgraph(Model(proto), {"~x": value})


def recover(trace: ReferenceTrace, worker: Runner, failure: Failure) -> None:
    """Replace a worker that this error leaves broken for every later model, as some of CUDA's do."""
    if failure.kind != "error" or failure.stage in ("import", "compile"):
        return
    known = trace.session.lasting_errors
    lasts = next((lasts for earlier, lasts in known if same_fault(earlier, failure)), None)
    if lasts is None:
        probe = pass_through(trace, "Identity", plain_values(trace))
        lasts = False
        if worker.run(probe.model, probe.feeds).failure:
            worker.restart()
            lasts = not worker.run(probe.model, probe.feeds).failure
        known.append((failure, lasts))
    elif lasts:
        worker.restart()
