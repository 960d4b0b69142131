"""Alibaba's MNN, on the CPU.

Only its compiled converter, `_tools`, is called. `MNN.tools.mnnconvert`, which wraps that for the command line,
installs a package and reports usage.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from onnxdbg.targets import options
from onnxdbg.targets.prepare import (
    fix_shapes,
    fix_shapes_with_note,
    in_order_of,
    keep_intermediates,
    numeric_inputs,
    script_around,
    try_options,
)
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    import onnx

_CHATTER = (
    r"The device supports|CPU Group|Start to|Don't has bizCode|inputTensors|outputTensors|Converted Success"
    r"|Fuse\w* .*as |.*ONNX Model (?:ir|opset) version"
)


class MNN(Target):
    """MNN's converter and runtime. `arguments` go to the converter, as in `["--optimizeLevel", "0"]`.

    Shapes stay as the model has them unless `dynamic` is False.
    """

    name = "mnn"
    install = "pip install MNN onnx"
    folders = ("MNN",)
    distributions = ("mnn",)
    reasons_in_log = rf"^(?!{_CHATTER})(?:\[[\d:]+\] \S+ )?(.+)"
    narrows = dict.fromkeys(
        ("int64", "bool", "int16", "uint16", "uint32", "uint64"), "int32"
    ) | dict.fromkeys(("float64", "float16"), "float32")

    def __init__(
        self,
        arguments: Sequence[str] = (),
        *,
        dynamic: bool | None = None,
        python: options.Interpreter = None,
    ) -> None:
        super().__init__(python)
        self.dynamic = options.dynamic(dynamic)
        self.arguments = options.arguments("arguments", arguments, '["--optimizeLevel", "0"]')
        if "--fp16" in self.arguments:
            self.precision = "float16"

    def load(self) -> dict[str, Any]:
        import MNN

        if self.arguments:
            try_options(self, self.arguments)
        return {"version": MNN.version(), "winograd": True}

    def convert(self, job: Job) -> Converted:
        if self.dynamic is False:
            fix_shapes_with_note(job, "MNN")
        keep_intermediates(job.model, job.feeds)
        return in_order_of(
            numeric_inputs(job, "MNN"), convert(job.model, self.arguments, job.scratch, job.enter)
        )

    def code(self, model: onnx.ModelProto | None = None) -> str:
        first: list[Any] = [fix_shapes] if self.dynamic is False else []
        return script_around(
            convert,
            model,
            "import MNN",
            f"{self.arguments!r}, None",
            first=[*first, keep_intermediates],
            helpers=[to_mnn, from_mnn],
            narrows=self.narrows,
        )


def convert(model: Any, arguments: list[str], scratch: Any, enter: Callable[[str], None]) -> Converted:
    import tempfile
    from pathlib import Path

    import _tools
    from MNN import nn

    constant = {tensor.name for tensor in model.graph.initializer}
    inputs = [value.name for value in model.graph.input if value.name not in constant]
    names = [output.name for output in model.graph.output]
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        source, converted = Path(folder, "model.onnx"), Path(folder, "model.mnn")
        source.write_bytes(model.SerializeToString())
        enter("import")
        _tools.mnnconvert(
            ["", "-f", "ONNX", "--modelFile", str(source), "--MNNModel", str(converted), *arguments]
        )
        if not converted.exists():  # it returns True either way
            raise RuntimeError("MNN cannot convert the model")
        enter("compile")
        try:
            module = nn.load_module_from_file(str(converted), inputs, names)
        except SystemError as error:  # whose text says only that the binding mishandled an exception
            raise RuntimeError("MNN cannot load what it converted") from error

    def run(feeds: dict) -> list:
        results = module.forward([to_mnn(value) for value in feeds.values()])
        if len(results) != len(names):
            raise RuntimeError("MNN cannot run the model")
        return [from_mnn(result) for result in results]

    return run


def to_mnn(array: Any) -> Any:
    import numpy as np
    from MNN import expr

    dtype = "float32" if array.dtype.kind == "f" else "uint8" if array.dtype == np.uint8 else "int32"
    kind = {"float32": expr.float, "uint8": expr.uint8, "int32": expr.int}[dtype]
    if not array.size:
        return expr.placeholder(list(array.shape), expr.NCHW, expr.int8 if array.dtype == np.int8 else kind)
    if array.dtype in (
        np.int64,
        np.uint64,
    ):  # as its converter does with a constant, such as Slice's "to the end"
        array = np.asarray(np.clip(array, -(2**31) if array.dtype == np.int64 else 0, 2**31 - 1))
    value = expr.const(array.astype(dtype, order="C"), list(array.shape), expr.NCHW, kind)
    return expr.cast(value, expr.int8) if array.dtype == np.int8 else value  # Python cannot write int8


def from_mnn(value: Any) -> Any:
    import numpy as np
    from MNN import expr

    if value.shape is None:
        raise RuntimeError("MNN cannot compute an output")
    value = expr.convert(value, expr.NCHW) if value.data_format == expr.NC4HW4 else value
    dtype = {"float": "float32", "int": "int32"}.get(kind := repr(value.dtype).partition(".")[2], kind)
    if 0 in value.shape:
        return np.empty(value.shape, dtype)
    readable = expr.cast(value, expr.int) if dtype == "int8" else value
    return np.array(readable.read(), dtype)
