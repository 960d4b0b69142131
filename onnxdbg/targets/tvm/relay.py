"""TVM's older Relay importer, which vendor toolchains still ship."""

from __future__ import annotations

import platform
from importlib import metadata
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.targets import options
from onnxdbg.targets.log import one_line, stage
from onnxdbg.targets.prepare import (
    importer_shapes_code,
    input_binding,
    shapes_for_importer,
    tensor_inputs,
)
from onnxdbg.targets.tvm.importer import RelayPrinter, watched_import
from onnxdbg.worker import code as codegen
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    import onnx

_SYSTEMS = {"Darwin": "apple-darwin", "Windows": "pc-windows-msvc"}
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


def _host() -> str:
    """A vendor's LLVM defaults to the vendor's chip, so the host has to be named."""
    machine = platform.machine().lower()
    system = _SYSTEMS.get(platform.system(), "unknown-linux-gnu")
    return f"llvm -mtriple={_MACHINES.get(machine, machine)}-{system}"


class Relay(Target):
    """The Relay importer of TVM 0.19 and earlier, compiled for `target` (this machine by default).

    `executor` is "vm", or "graph" for static shapes only. Unless `dynamic` says otherwise, the sizes that all
    samples share are fixed. `python` is an interpreter that has such a TVM.
    """

    name = "relay"
    folders = ("tvm/relay",)
    distributions = ("hhb-tvm", "apache-tvm", "tlcpack", "tvm")
    compiles_slowly = True
    install = (
        'onnxdbg.env("hhb-tvm==3.2.3", "numpy<2", "onnx==1.16.2", "tqdm", "tflite", "setuptools", '
        '"packaging", "pytest", python_version="3.10")'
    )

    def __init__(
        self,
        *,
        target: str | None = None,
        opt_level: int = 3,
        executor: str = "vm",
        dynamic: bool | None = None,
        python: options.Interpreter = None,
    ) -> None:
        super().__init__(python)
        self.target = _host() if target is None else options.text("target", target, "llvm")
        self.opt_level = options.choice("opt_level", opt_level, range(5))
        self.executor = options.choice("executor", executor, ("vm", "graph"))
        self.dynamic = options.dynamic(dynamic)
        if self.executor == "graph":
            if self.dynamic:
                raise OnnxdbgError('Relay\'s graph executor takes no dynamic shapes. Give executor="vm".')
            self.dynamic = False

    def load(self) -> dict[str, Any]:
        try:
            import tvm
            import tvm.relay.frontend.onnx
        except ImportError as error:
            raise OnnxdbgError(
                f"The target 'relay' is not installed in {self.python} ({error}). Relay needs TVM 0.19 or "
                "earlier: give your toolchain's interpreter as python= (--python), or make one with "
                f"{self.install}"
            ) from None
        self._check_target()
        packages = [each for each in metadata.distributions() if "tvm" in (each.name or "").lower()]
        return {"version": tvm.__version__, "versions": {each.name: each.version for each in packages}}

    def _check_target(self) -> None:
        import tvm

        try:
            target = tvm.target.Target(self.target)
        except Exception as error:
            raise OnnxdbgError(
                f"Relay does not take the target {self.target!r}: {one_line(error)}."
            ) from None
        triple = str(target.attrs.get("mtriple", "") or tvm.target.codegen.llvm_get_system_triple())
        elsewhere = target.kind.name == "llvm" and f"={triple.partition('-')[0]}-" not in _host()
        if elsewhere or not tvm.device(target.kind.name).exist:
            raise OnnxdbgError(f"This machine cannot run code for {self.target!r}. Try target={_host()!r}.")

    def convert(self, job: Job) -> Converted:
        import tvm
        from tvm import relay

        model = job.model_with_weights()
        job.enter("import")
        feeds = tensor_inputs(job, "the Relay importer")
        shapes = None if self.dynamic else shapes_for_importer(job, feeds)
        with watched_import(job, getattr(relay.frontend.onnx, "GraphProto", None), RelayPrinter):
            module, weights = relay.frontend.from_onnx(model, shapes)
        device = tvm.device(tvm.target.Target(self.target).kind.name)
        with stage(job, "compile"), tvm.transform.PassContext(opt_level=self.opt_level):
            main = relay.create_executor(self.executor, module, device, self.target, weights).evaluate()

        def run(feeds: dict[str, Any]) -> list[Any]:
            with stage(job, "run"):
                return call_main(main, module, feeds, len(model.graph.output))

        return run

    def code(self, model: onnx.ModelProto | None = None) -> str:
        binding, binders = input_binding(model)
        fixing, shapes, fixers = importer_shapes_code(self, model)
        body = [
            binding,
            fixing,
            f"module, weights = relay.frontend.from_onnx(model{shapes and f', {shapes}'})",
            f"target = tvm.target.Target({self.target!r})",
            "device = tvm.device(target.kind.name)",
            f"with tvm.transform.PassContext(opt_level={self.opt_level}):",
            f"    executor = relay.create_executor({self.executor!r}, module, device, target, weights)",
            "    main = executor.evaluate()",
            "return call_main(main, module, feeds, len(model.graph.output))",
        ]
        return codegen.script("import tvm\nfrom tvm import relay", [*binders, *fixers, call_main], body)


def call_main(main: Any, module: Any, feeds: dict[str, Any], count: int) -> list[Any]:
    def to_numpy(value):  # type: ignore[no-untyped-def]
        return value.numpy() if hasattr(value, "numpy") else [to_numpy(item) for item in value]

    result = to_numpy(main(*(feeds[each.name_hint] for each in module["main"].params)))
    return [result] if count == 1 else list(result)
