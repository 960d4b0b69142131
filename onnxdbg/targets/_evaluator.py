"""ONNX's own evaluator, written in numpy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxdbg.runner.job import Job
from onnxdbg.runner.target import Target


class Evaluator(Target):
    """`onnx.reference`: slow, and a second opinion rather than an oracle."""

    name = "evaluator"
    install = "pip install onnx"

    def load(self) -> dict[str, Any]:
        import onnx.reference

        return {"version": onnx.__version__}

    def run(self, job: Job) -> Sequence[Any]:
        from onnx.reference import ReferenceEvaluator

        job.enter("import")
        evaluator = ReferenceEvaluator(job.model_with_weights())
        job.enter("run")
        return list(evaluator.run(None, job.feeds))
