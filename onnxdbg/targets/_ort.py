"""onnxruntime."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from onnxdbg.runner.job import Job
from onnxdbg.runner.target import Target


class ORT(Target):
    name = "ort"
    install = "pip install onnxruntime"

    def __init__(self, *, optimize: bool = True, python: str | os.PathLike[str] | None = None) -> None:
        super().__init__(python)
        self.optimize = optimize

    def load(self) -> dict[str, Any]:
        import onnxruntime

        return {"version": onnxruntime.__version__, "versions": {"onnxruntime": onnxruntime.__version__}}

    def run(self, job: Job) -> Sequence[Any]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not self.optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if job.weights:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(job.weights)
            )
        job.enter("compile")
        session = onnxruntime.InferenceSession(
            job.model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        job.enter("run")
        return session.run(job.output_names, job.feeds)
