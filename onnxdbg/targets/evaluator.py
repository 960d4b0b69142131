"""ONNX's own evaluator, written in numpy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from onnxdbg.targets import options
from onnxdbg.targets.prepare import without_maps
from onnxdbg.worker import code as codegen
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    import onnx


class Evaluator(Target):
    """`onnx.reference`: slow, and a second opinion rather than an oracle."""

    name = "evaluator"
    install = "pip install onnx"
    folders = ("onnx/reference",)
    distributions = ("onnx", "onnx-weekly")
    dynamic = True

    def __init__(self, *, python: options.Interpreter = None) -> None:
        super().__init__(python)

    def load(self) -> dict[str, Any]:
        import onnx.reference

        return {"version": onnx.__version__}

    def convert(self, job: Job) -> Converted:
        from onnx.reference import ReferenceEvaluator

        job.enter("import")
        evaluator = ReferenceEvaluator(job.model_with_weights())
        return lambda feeds: without_maps(list(evaluator.run(None, feeds)))

    def code(self, model: onnx.ModelProto | None = None) -> str:
        body = ["return ReferenceEvaluator(model).run(None, feeds)"]
        return codegen.script("from onnx.reference import ReferenceEvaluator", [], body)
