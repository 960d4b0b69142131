"""IREE: its ONNX importer, its compiler and its runtime."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from onnxdbg.targets import options as option_checks
from onnxdbg.targets.prepare import (
    fix_shapes,
    fix_shapes_with_note,
    forget_symbols,
    in_order_of,
    numeric_inputs,
    script_around,
    try_options,
)
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    import onnx

_FOR_THIS_CPU = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
)
_KEEP_FLOAT64 = "--iree-input-demote-f64-to-f32=false"  # or the module takes other inputs than the model


class IREE(Target):
    """IREE. Shapes are fixed from the inputs.

    `arguments` go to `iree-compile`; unless they name a device, it compiles for this CPU. `driver` runs the result.
    An older model is first raised to `opset`, as IREE advises; None leaves it as it is.
    """

    name = "iree"
    install = "pip install iree-base-compiler iree-base-runtime onnx"
    folders = ("iree/compiler", "iree/runtime")
    distributions = ("iree-base-compiler",)
    narrows = MappingProxyType({f"uint{bits}": f"int{bits}" for bits in (8, 16, 32, 64)})  # it keeps no sign

    def __init__(
        self,
        arguments: Sequence[str] = (),
        *,
        driver: str = "local-sync",
        opset: int | None = 17,
        python: option_checks.Interpreter = None,
    ) -> None:
        super().__init__(python)
        self.arguments = option_checks.arguments("arguments", arguments, '["--iree-opt-level=O3"]')
        self.driver = option_checks.text("driver", driver, "vulkan")
        self.opset = option_checks.choice("opset", opset, (None, *range(7, 41)))

    def load(self) -> dict[str, Any]:
        import iree.compiler.extras.onnx_importer
        import iree.compiler.version
        import iree.runtime

        if self.arguments or self.driver != "local-sync":
            try_options(self, f"the arguments {self.arguments} and the driver {self.driver!r}")
        version = iree.compiler.version.VERSION.partition("rc")[0]
        return {"version": version, "versions": {"iree-base-compiler": version, "iree-base-runtime": version}}

    def convert(self, job: Job) -> Converted:
        from iree.compiler import CompilerToolError

        feeds = numeric_inputs(job, "IREE")
        fix_shapes_with_note(job, "IREE")
        forget_symbols(job.model)
        if raise_opset(job.model, self.opset):
            job.notes.append(
                f"The model was raised to opset {self.opset} for IREE; opset=None leaves it as it is."
            )
        try:
            return in_order_of(feeds, convert(job.model, self._flags(), self.driver, None, job.enter))
        except CompilerToolError as error:
            raise _diagnosis(str(error)) from None

    def code(self, model: onnx.ModelProto | None = None) -> str:
        imports, options = (
            "import iree.compiler\nimport iree.runtime",
            f"{self._flags()!r}, {self.driver!r}, {self.opset}",
        )
        return script_around(
            convert,
            model,
            imports,
            options,
            first=[fix_shapes],
            helpers=[forget_symbols, raise_opset],
            narrows=self.narrows,
        )

    def _flags(self) -> list[str]:
        given = {argument.partition("=")[0] for argument in self.arguments}
        names_a_device = given & {"--iree-hal-target-device", "--iree-hal-target-backends"}
        defaults = [_KEEP_FLOAT64, *(() if names_a_device else _FOR_THIS_CPU)]
        return [flag for flag in defaults if flag.partition("=")[0] not in given] + self.arguments


def raise_opset(model: Any, opset: int | None) -> bool:
    """As `iree-import-onnx --opset-version` does. Whether the model was changed."""
    from onnx import version_converter

    own = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), None)
    if not opset or not own or own >= opset or model.functions:  # the converter drops functions
        return False
    try:
        model.CopyFrom(version_converter.convert_version(model, opset))
    except (RuntimeError, version_converter.ConvertError):  # IREE may well take it as it is
        return False
    return True


def convert(
    model: Any,
    flags: list[str],
    driver: str,
    opset: int | None,
    enter: Callable[[str], None],
) -> Converted:
    import io

    import iree.compiler
    import iree.runtime
    import numpy as np
    import onnx
    from iree.compiler.extras import onnx_importer

    enter("import")
    forget_symbols(model)
    raise_opset(model, opset)
    model.graph.name = "main"
    info = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(model, data_prop=True))
    module = info.create_module(context=iree.compiler.ir.Context()).operation
    onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
    module.write_bytecode(bytecode := io.BytesIO())
    enter("compile")
    binary = iree.compiler.compile_str(bytecode.getvalue(), input_type="onnx", extra_args=flags)
    enter("run")
    main = iree.runtime.load_vm_flatbuffer(binary, driver=driver)["main"]

    def run(feeds: dict) -> list:
        results = main(*feeds.values())
        return [np.array(y.to_host()) for y in (results if isinstance(results, tuple) else [results])]

    return run


def _diagnosis(message: str) -> Exception:
    """The first error, without the dump of the module and the command line."""
    if refused := re.search(r"failed to legalize operation 'torch.operator'.*?\"(onnx\.\w+)\"", message):
        return NotImplementedError(
            f"iree-compile does not support this {refused[1]}: it failed to legalize it"
        )
    if first := re.search(r"error: (.*)", message):
        return RuntimeError(f"iree-compile: {first[1]}")
    status, _, said = message.partition("Error code: ")[2].partition("Diagnostics:")
    said = re.split(r"Please report issues|Stack dump|Invoked with:", said)[0].strip()
    if status.strip() == "-9":
        return MemoryError()
    kind = ChildProcessError if status.startswith("-") else RuntimeError
    return kind(f"iree-compile ended with status {status.strip()}. {said}")
