"""IREE: its ONNX importer, its compiler and its runtime."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from onnxdbg.targets import options as option_checks
from onnxdbg.targets.prepare import (
    fix_shapes,
    fix_shapes_with_note,
    fixing,
    forget_symbols,
    in_order_of,
    make_static,
    numeric_inputs,
    script_around,
    try_options,
    with_help,
)
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.target import Setting, Symptom, Target

if TYPE_CHECKING:
    import onnx

_FOR_THIS_CPU = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
)
_KEEPS_FLOAT64 = re.compile(r"--?iree-input-demote-f64-to-f32=(?:false|0)", re.IGNORECASE)


class IREE(Target):
    """IREE. Unless `dynamic` says otherwise, the sizes that all samples share are fixed.

    `arguments` go to `iree-compile`; unless they name a device, it compiles for this CPU. `driver` runs the result.
    With `opset="auto"`, an older model is raised to opset 17 only if IREE refuses it as it is. A number raises it
    to that in any case, and None never does.
    """

    name = "iree"
    install = "pip install iree-base-compiler iree-base-runtime onnx"
    folders = ("iree/compiler", "iree/runtime")
    distributions = ("iree-base-compiler",)

    def __init__(
        self,
        arguments: Sequence[str] = (),
        *,
        driver: str = "local-sync",
        opset: int | str | None = "auto",
        dynamic: bool | None = None,
        python: option_checks.Interpreter = None,
    ) -> None:
        super().__init__(python)
        self.arguments = option_checks.arguments("arguments", arguments, '["--iree-opt-level=O3"]')
        self.driver = option_checks.text("driver", driver, "vulkan")
        self.opset = option_checks.choice("opset", opset, (None, "auto", *range(7, 41)))
        self.dynamic = option_checks.dynamic(dynamic)
        self.narrows = {f"uint{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}  # it keeps no sign
        if not any(map(_KEEPS_FLOAT64.fullmatch, self.arguments)):
            self.narrows["float64"] = "float32"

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
        if not self.dynamic:
            fix_shapes_with_note(job, "IREE")
        if job.fixed_shapes:
            forget_symbols(job.model)
        try:
            return in_order_of(feeds, convert(job.model, *self._options(), job.help, job.enter))
        except CompilerToolError as error:
            raise _diagnosis(str(error)) from None

    def options_to_try(self, symptom: Symptom) -> Iterator[Setting]:
        if "float64" in self.narrows and symptom.kind in ("values", "nonfinite", "accuracy"):
            arguments = [*self.arguments, "--iree-input-demote-f64-to-f32=false"]
            yield Setting(
                {"arguments": arguments},
                IREE(
                    arguments, driver=self.driver, opset=self.opset, dynamic=self.dynamic, python=self.python
                ),
            )

    def code(self, model: onnx.ModelProto | None = None) -> str:
        return script_around(
            convert,
            model,
            "import iree.compiler\nimport iree.runtime",
            ", ".join(map(repr, [*self._options(), []])),
            first=fixing(make_static, self, model),
            helpers=[fix_shapes, forget_symbols, with_help, raise_opset, narrow_cut_edges],
            narrows=self.narrows,
        )

    def _options(self) -> tuple[list[str], str, Any, bool]:
        given = {argument.partition("=")[0] for argument in self.arguments}
        names_a_device = given & {"--iree-hal-target-device", "--iree-hal-target-backends"}
        defaults = [
            flag for flag in _FOR_THIS_CPU if not names_a_device and flag.partition("=")[0] not in given
        ]
        return defaults + self.arguments, self.driver, self.opset, "float64" in self.narrows


def raise_opset(model: Any, opset: int) -> str:
    """As `iree-import-onnx --opset-version` does, but only where every node keeps its meaning. Say so, if it did."""
    from onnx import helper, numpy_helper, version_converter

    def nodes_of(graph):  # type: ignore[no-untyped-def]
        bodies = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
        return [*graph.node, *(node for body in bodies for node in nodes_of(body))]

    own = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), None)
    if not own or own >= opset or model.functions:  # the converter drops functions
        return ""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in nodes_of(model.graph) if n.op_type == "Constant"}
    rounding = []  # of each Resize to come. ONNX's converter would leave them with opset 11's new defaults.
    for node in nodes_of(model.graph):
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Hardmax" and own < 13 <= opset and attributes.get("axis") != -1:
            return ""  # it flattened its input then
        if node.op_type in ("Upsample", "Resize") and own < 11 <= opset:
            scales: Any = [1]
            if node.op_type == "Resize" and attributes.get("mode", b"nearest") == b"nearest":
                scales = (
                    numpy_helper.to_array(constants[node.input[1]]) if node.input[1] in constants else [0, 2]
                )
            if min(scales) < 1 < max(scales):
                return ""  # it rounded up on an axis that shrinks and down on one that grows
            rounding.append("ceil" if min(scales) < 1 else "floor")
    try:
        raised = version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError):
        return ""
    for node, mode in zip(
        (n for n in nodes_of(raised.graph) if n.op_type == "Resize"), rounding, strict=False
    ):
        meant = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": mode}
        kept = [each for each in node.attribute if each.name not in meant]
        del node.attribute[:]
        node.attribute.extend([*kept, *(helper.make_attribute(*each) for each in meant.items())])
    model.CopyFrom(raised)
    return f"opset raised from {own} to {opset}"


def narrow_cut_edges(model: Any) -> bool:
    """By default IREE computes float64 in float32, but then cannot take or return it. So cast where a cut has one.

    False, with nothing changed, if the user's own model has such an input or output.
    """
    from onnx import TensorProto, helper

    graph = model.graph
    constant = {tensor.name for tensor in graph.initializer}
    inputs, outputs = (
        [value for value in values if value.type.tensor_type.elem_type == TensorProto.DOUBLE]
        for values in ([value for value in graph.input if value.name not in constant], graph.output)
    )
    if any(value.doc_string != "intermediate" for value in (*inputs, *outputs)):
        return False
    for value in inputs:
        graph.node.insert(
            0, helper.make_node("Cast", [f"{value.name}/float32"], [value.name], to=TensorProto.DOUBLE)
        )
    for value in outputs:
        graph.node.append(
            helper.make_node("Cast", [value.name], [f"{value.name}/float32"], to=TensorProto.FLOAT)
        )
    for value in (*inputs, *outputs):
        value.name, value.type.tensor_type.elem_type = f"{value.name}/float32", TensorProto.FLOAT
    return True


def convert(
    model: Any,
    flags: list[str],
    driver: str,
    opset: Any,
    demotes: bool,
    given: list[str],
    enter: Callable[[str], None],
) -> Converted:
    import io

    import iree.compiler
    import iree.runtime
    import numpy as np
    import onnx
    from iree.compiler.extras import onnx_importer

    def build() -> bytes:
        enter("import")
        model.graph.name = "main"
        info = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(model, data_prop=True))
        module = info.create_module(context=iree.compiler.ir.Context()).operation
        onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
        module.write_bytecode(bytecode := io.BytesIO())
        enter("compile")
        return iree.compiler.compile_str(bytecode.getvalue(), input_type="onnx", extra_args=flags)

    if demotes and not narrow_cut_edges(model):
        flags, demotes = [*flags, "--iree-input-demote-f64-to-f32=false"], False
        given.append(f"{flags[-1]} added for float64 inputs or outputs")
    if isinstance(opset, int):
        raise_opset(model, opset)
    remedies = [lambda: raise_opset(model, 17) if opset == "auto" else "", lambda: forget_symbols(model)]
    binary = with_help(build, remedies, given)
    enter("run")
    main = iree.runtime.load_vm_flatbuffer(binary, driver=driver)["main"]

    def run(feeds: dict) -> list:
        results = main(
            *(x.astype(np.float32) if demotes and x.dtype == np.float64 else x for x in feeds.values())
        )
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
