"""Sonos's tract, on the CPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from onnxdbg.targets.prepare import (
    fix_shapes,
    fix_shapes_with_note,
    forget_symbols,
    in_order_of,
    numeric_inputs,
    script_around,
)
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    import onnx


class Tract(Target):
    """tract, with its optimiser on. Shapes are fixed from the inputs."""

    name = "tract"
    install = "pip install tract onnx"
    folders = ("tract",)
    distributions = ("tract",)

    def load(self) -> dict[str, Any]:
        os.environ["RUST_BACKTRACE"] = "0"  # or every message ends in a stack
        import tract

        return {"version": tract.version()}

    def convert(self, job: Job) -> Converted:
        feeds = numeric_inputs(job, "tract")
        fix_shapes_with_note(job, "tract")
        return in_order_of(feeds, convert(job.model, job.enter))

    def code(self, model: onnx.ModelProto | None = None) -> str:
        return script_around(convert, model, "import tract", "", first=[fix_shapes], helpers=[forget_symbols])


def convert(model: Any, enter: Callable[[str], None]) -> Converted:
    import tempfile
    from pathlib import Path

    import tract

    forget_symbols(model)  # tract cannot square a symbol with the size that it works out
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model.SerializeToString())
        enter("import")
        network = tract.onnx().load(path).into_model()
    enter("compile")
    runnable = network.into_runnable()

    def run(feeds: dict) -> list:
        outputs = []
        for tensor in runnable.run(list(feeds.values())):
            try:
                tensor.datum_type()
            except tract.TractError:  # a shape has a type of tract's own, which Python cannot read
                tensor = tensor.convert_to(tract.DatumType.I64)
            outputs.append(tensor.to_numpy())
        return outputs

    return run
