"""Sonos's tract, on the CPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from onnxdbg.targets import options
from onnxdbg.targets.prepare import (
    fix_shapes,
    fix_shapes_with_note,
    fixing,
    forget_symbols,
    in_order_of,
    make_static,
    numeric_inputs,
    script_around,
    with_help,
)
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    import onnx


class Tract(Target):
    """tract, with its optimiser on. Unless `dynamic` says otherwise, the sizes that all samples share are fixed."""

    name = "tract"
    install = "pip install tract onnx"
    folders = ("tract",)
    distributions = ("tract",)

    def __init__(self, python: options.Interpreter = None, *, dynamic: bool | None = None) -> None:
        super().__init__(python)
        self.dynamic = options.dynamic(dynamic)

    def load(self) -> dict[str, Any]:
        os.environ["RUST_BACKTRACE"] = "0"  # or every message ends in a stack
        import tract

        return {"version": tract.version()}

    def convert(self, job: Job) -> Converted:
        feeds = numeric_inputs(job, "tract")
        if not self.dynamic:
            fix_shapes_with_note(job, "tract")
        if job.fixed_shapes:
            forget_symbols(job.model)
        refused = lift_scalars(job.model, feeds)
        converted = convert(job.model, job.help, job.scratch, job.enter)
        if refused:
            job.enter("run")
            raise NotImplementedError(
                f"this release of tract does not support a scalar as an input ({refused[0]!r})"
            )
        return in_order_of(feeds, converted)

    def code(self, model: onnx.ModelProto | None = None) -> str:
        first: list[Any] = [*fixing(make_static, self, model), lift_scalars]
        helpers: list[Any] = [fix_shapes, forget_symbols, with_help, takes_scalars]
        return script_around(convert, model, "import tract", "[], None", first=first, helpers=helpers)


def takes_scalars() -> bool:
    """Some releases, such as 0.23.3, turn a scalar into a vector, and then refuse it."""
    import numpy as np
    import tract

    return bool(tract.Tensor.from_numpy(np.zeros((), np.float32)).to_numpy().ndim == 0)


def lift_scalars(model: Any, feeds: dict[str, Any]) -> list[str]:
    """If tract takes no scalar, give it a vector for each that only a cut made an input. Return the user's own."""
    from onnx import TensorProto, helper

    scalars = [value for value in model.graph.input if value.name in feeds and not feeds[value.name].ndim]
    if not scalars or takes_scalars():
        return []
    for value in scalars:
        if value.doc_string == "intermediate":
            shape = helper.make_tensor(f"{value.name}/shape", TensorProto.INT64, [0], [])
            model.graph.initializer.append(shape)
            model.graph.node.insert(
                0, helper.make_node("Reshape", [f"{value.name}/vector", shape.name], [value.name])
            )
            value.name += "/vector"
            value.type.tensor_type.shape.dim.add(dim_value=1)
    return [value.name for value in scalars if value.doc_string != "intermediate"]


def convert(model: Any, given: list[str], scratch: Any, enter: Callable[[str], None]) -> Converted:
    import tempfile
    from pathlib import Path

    import tract

    def load() -> object:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(model.SerializeToString())
            return tract.onnx().load(path).into_model()

    enter("import")
    # tract cannot square a symbol with the size that it works out.
    network = with_help(load, [lambda: forget_symbols(model)], given)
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
