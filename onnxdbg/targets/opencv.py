"""OpenCV's dnn module, on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.targets import options
from onnxdbg.targets.prepare import (
    fix_shapes,
    fix_shapes_with_note,
    in_order_of,
    keep_intermediates,
    numeric_inputs,
    script_around,
)
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    import onnx


class OpenCV(Target):
    """`cv2.dnn` of OpenCV 5, with its default engine. Shapes stay as the model has them unless `dynamic` is False."""

    name = "opencv"
    install = "pip install opencv-python-headless onnx"
    folders = ("cv2/dnn",)
    distributions = (
        "opencv-python",
        "opencv-python-headless",
        "opencv-contrib-python",
        "opencv-contrib-python-headless",
    )
    reasons_in_log = r"^\[(?:ERROR| WARN)[^\]]*\] global \S+ \S+ (.*(?:\n\t.*)*)"

    def __init__(self, python: options.Interpreter = None, *, dynamic: bool | None = None) -> None:
        super().__init__(python)
        self.dynamic = options.dynamic(dynamic)

    def load(self) -> dict[str, Any]:
        import cv2

        if int(cv2.__version__.partition(".")[0]) < 5:
            raise OnnxdbgError(
                f"{self.python} has OpenCV {cv2.__version__}, which returns no scalar, vector or int64 as it is. "
                'The target needs OpenCV 5: give python=onnxdbg.env("opencv-python-headless>=5").'
            )
        return {"version": cv2.__version__, "winograd": True}

    def convert(self, job: Job) -> Converted:
        if self.dynamic is False:
            fix_shapes_with_note(job, "OpenCV")
        keep_intermediates(job.model, job.feeds)
        return in_order_of(numeric_inputs(job, "OpenCV"), convert(job.model, job.enter))

    def code(self, model: onnx.ModelProto | None = None) -> str:
        first: list[Any] = [fix_shapes] if self.dynamic is False else []
        return script_around(convert, model, "import cv2", "", first=[*first, keep_intermediates])


def convert(model: Any, enter: Callable[[str], None]) -> Converted:
    import cv2
    import numpy as np

    enter("import")
    network = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))
    if network.empty():
        raise RuntimeError("OpenCV cannot load the model")
    names = [output.name for output in model.graph.output]

    def run(feeds: dict) -> list:
        for name, value in feeds.items():
            network.setInput(value, name)
        outputs = list(network.forward(names))
        if lost := [name for name, value in zip(names, outputs, strict=True) if value is None]:
            raise RuntimeError(f"OpenCV returns None for the output {lost[0]!r}")
        return outputs

    return run
