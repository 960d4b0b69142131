"""The worker's side of vetting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx

from onnxdbg.targets import Evaluator
from onnxdbg.worker.execution import Job


class CheckedEvaluator(Evaluator):
    """`onnx.reference`, for a model that passes the checker and strict shape inference."""

    def run(self, job: Job) -> Sequence[Any]:
        onnx.checker.check_model(job.model, full_check=True)
        return super().run(job)
