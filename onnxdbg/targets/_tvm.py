"""Apache TVM's Relax importer, compiled and run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxdbg.runner.job import Job
from onnxdbg.runner.store import Untyped
from onnxdbg.runner.target import Target


class TVM(Target):
    name = "tvm"
    install = "pip install apache-tvm onnx"

    def __init__(self, *, dynamic: bool = False, python: str | os.PathLike[str] | None = None) -> None:
        super().__init__(python)
        self.dynamic = dynamic

    def load(self) -> dict[str, Any]:
        import tvm
        import tvm.relax.frontend.onnx

        return {"version": tvm.__version__, "versions": {"apache-tvm": tvm.__version__}}

    def run(self, job: Job) -> Sequence[Any]:
        import tvm
        from tvm.relax.frontend.onnx import from_onnx

        model = job.model_with_weights()
        shapes = None if self.dynamic else {name: list(value.shape) for name, value in job.feeds.items()}
        job.enter("import")
        module = from_onnx(model, shape_dict=shapes)
        job.enter("compile")
        module = tvm.relax.transform.DecomposeOpsForInference()(module)
        machine = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
        job.enter("run")
        names = [value.name for value in model.graph.input if value.name in job.feeds]
        result = machine["main"](*(tvm.runtime.tensor(job.feeds[name]) for name in names))
        return [_to_numpy(value) for value in ([result] if len(model.graph.output) == 1 else result)]


def _to_numpy(value: Any) -> Any:
    if hasattr(value, "numpy"):
        return value.numpy()
    if isinstance(value, (bool, int, float)):
        return np.array(value).view(Untyped)
    if "Shape" in type(value).__name__:
        return np.array(list(value), np.int64).view(Untyped)
    return [_to_numpy(item) for item in value]
