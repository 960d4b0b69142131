"""Apache TVM's Relax importer, compiled and run."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.store import Untyped
from onnxdbg.targets import options
from onnxdbg.targets.log import one_line
from onnxdbg.targets.prepare import (
    importer_shapes_code,
    input_binding,
    shapes_for_importer,
    tensor_inputs,
)
from onnxdbg.targets.tvm.cause import find_cause
from onnxdbg.targets.tvm.importer import RelaxPrinter, watched_import
from onnxdbg.worker import code as codegen
from onnxdbg.worker import user_code
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.target import Setting, Symptom, Target

if TYPE_CHECKING:
    import onnx

    from onnxdbg.base.records import Cause
    from onnxdbg.worker.target import Experiments

Pass = str | Callable[[Any], Any]


class TVM(Target):
    """TVM's Relax importer.

    Unless `dynamic` says otherwise, the sizes that all samples share are fixed. `pipeline` runs between import
    and compile: a function from IRModule to IRModule, the name of a Relax pass or pipeline, or a list of these.
    `target` is TVM's.
    """

    name = "tvm"
    install = "pip install apache-tvm onnx"
    folders = ("tvm/relax",)
    distributions = ("apache-tvm", "tlcpack", "tlcpack-nightly", "tvm")
    aliases = ("relax",)
    compiles_slowly = True
    crash_handler_can_hang = True  # it calls malloc, whose lock is held when a corrupt heap crashes

    def __init__(
        self,
        *,
        dynamic: bool | None = None,
        pipeline: Pass | Sequence[Pass] | None = None,
        target: str | Mapping[str, Any] = "llvm",
        python: options.Interpreter = None,
    ) -> None:
        super().__init__(python)
        self.dynamic = options.dynamic(dynamic)
        self.pipeline = _passes(pipeline)
        self.target = dict(target) if isinstance(target, Mapping) else options.text("target", target, "llvm")

    def load(self) -> dict[str, Any]:
        with contextlib.nullcontext() if any(map(callable, self.pipeline)) else _without_torch():
            import tvm

        if not hasattr(tvm, "compile") or not hasattr(tvm.runtime, "tensor"):
            raise OnnxdbgError(
                f"TVM {tvm.__version__} in {self.python} is too old for the target 'tvm'. "
                f"Use the target 'relay' for 0.19 and earlier, or get a current release: {self.install}"
            )
        import tvm.relax.frontend.onnx

        try:
            self._device = tvm.device(tvm.target.Target(self.target).get_target_device_type())
        except Exception as error:
            raise OnnxdbgError(f"TVM does not take the target {self.target!r}: {one_line(error)}.") from None
        if not self._device.exist:
            raise OnnxdbgError(f"TVM finds no device for the target {self.target!r}. Try target='llvm'.")
        for each in self.pipeline:
            _build(each)
        return {"version": tvm.__version__, "versions": {"apache-tvm": tvm.__version__, **_ffi_version()}}

    def convert(self, job: Job) -> Converted:
        module = self.prepare_module(job, self.import_model(job))
        for each in self.pipeline:
            module = self.apply_pass(each, module)
        return self.compile_module(job, module)

    def find_cause(self, experiments: Experiments) -> Cause | None:
        return find_cause(self, experiments)

    def options_to_try(self, symptom: Symptom) -> Iterator[Setting]:
        if self.dynamic and symptom.is_a_nodes_fault:
            yield Setting.of(self, {"dynamic": False})

    @classmethod
    def is_installed(cls, found: Mapping[str, str | None]) -> bool:
        return super().is_installed(found) and not found["tvm/relay"]  # those have only an early Relax

    # The steps of `convert`, which the experiments of `find_cause` also take.

    def import_model(self, job: Job) -> Any:
        from tvm.relax.frontend import onnx as frontend

        self._kernels(job).models += 1
        model = job.model_with_weights()
        job.enter("import")
        feeds = tensor_inputs(job, "the Relax importer")
        shapes = None if self.dynamic else shapes_for_importer(job, feeds)
        importer = getattr(getattr(frontend, "onnx_frontend", None), "ONNXGraphImporter", None)
        with watched_import(job, importer, RelaxPrinter), _without_checker():
            return frontend.from_onnx(model, shape_dict=shapes)

    def prepare_module(self, job: Job, module: Any) -> Any:
        import tvm

        job.enter("compile")
        return tvm.relax.transform.DecomposeOpsForInference()(module)

    def apply_pass(self, step: Pass, module: Any) -> Any:
        import tvm

        with tvm.target.Target(self.target):
            module = _build(step)(module)
        if not isinstance(module, tvm.IRModule):
            raise OnnxdbgError(f"A pipeline returns the new IRModule; this one returned {module!r:.80}.")
        return module

    def compile_module(self, job: Job, module: Any) -> Converted:
        import tvm

        target, codegen_begins = tvm.target.Target(self.target), partial(job.enter, "codegen")
        kernels, on_cpu = self._kernels(job), target.kind.name == "llvm"
        with kernels.in_use(codegen_begins) if on_cpu else contextlib.nullcontext():
            built = tvm.compile(module, target)
            codegen_begins()
            # Where no kernel is new, TVM would have a C compiler link an empty library with all the weights.
            needs_no_link = on_cpu and kernels.models > 1 and not self.pipeline
            machine = tvm.relax.VirtualMachine(built.mod if needs_no_link else built, self._device)
        constant = {tensor.name for tensor in job.model.graph.initializer}
        names = [value.name for value in job.model.graph.input if value.name not in constant]

        def run(feeds: dict[str, Any]) -> list[Any]:
            result = machine["main"](*(tvm.runtime.tensor(feeds[name], self._device) for name in names))
            return [_to_numpy(value) for value in ([result] if len(job.model.graph.output) == 1 else result)]

        return run

    def _kernels(self, job: Job) -> KernelCache:
        return _kernels_for(job.task, repr(self.target)) if job.task and not job.timed else KernelCache()

    def code(self, model: onnx.ModelProto | None = None) -> str:
        binding, binders = input_binding(model)
        fixing, shapes, fixers = importer_shapes_code(self, model)
        helpers: list[Any] = [_TO_NUMPY, *binders, *fixers]
        body = [
            binding,
            fixing,
            f"module = from_onnx(model{shapes and f', shape_dict={shapes}'})",
            "module = relax.transform.DecomposeOpsForInference()(module)",
        ]
        target = json.dumps(self.target)
        if self.pipeline:
            body.append(f"with tvm.target.Target({self.target!r}):")
        for number, each in enumerate(self.pipeline):
            if not isinstance(each, str):
                source, call = user_code.define(each, f"pipeline_{number}", _RESERVED, model)
                helpers.append(source)
            else:
                call = f"relax.transform.{each}()" if _is_pass(each) else f"relax.get_pipeline({each!r})"
            body.append(f"    module = {call}(module)")
        device = "tvm.cpu()"
        if self.target != "llvm":
            target = f"tvm.target.Target({self.target!r})"
            device = f"tvm.device({target}.get_target_device_type())"
        body += [
            f"device = {device}",
            f"machine = relax.VirtualMachine(tvm.compile(module, {target}), device)",
            'result = machine["main"](*(tvm.runtime.tensor(x, device) for x in feeds.values()))',
            "outputs = model.graph.output",
            "return list(map(to_numpy, [result] if len(outputs) == 1 else result, outputs))",
        ]
        return codegen.script(_IMPORTS, helpers, body)


_RESERVED = ("to_numpy", "from_onnx", "module", "device", "machine", "result")
_IMPORTS = """
import numpy as np
import tvm
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
"""
_TO_NUMPY = """
def to_numpy(value, output):
    if hasattr(value, "numpy"):
        return value.numpy()
    if np.isscalar(value) or "Shape" in type(value).__name__:  # these have no dtype of their own
        dtype = tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type or TensorProto.INT64)
        return np.array(value if np.isscalar(value) else list(value), dtype)
    return [to_numpy(item, output) for item in value]
"""


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """TVM imports torch if it can, which triples its start-up and is of no use for an ONNX model."""
    hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if hidden:
            del sys.modules["torch"]


@contextlib.contextmanager
def _without_checker() -> Iterator[None]:
    """The importer only prints what ONNX's checker says, yet copying the weights for it takes most of an import."""
    import onnx

    check, onnx.checker.check_model = onnx.checker.check_model, lambda *_, **__: None
    try:
        yield
    finally:
        onnx.checker.check_model = check


def _to_numpy(value: Any) -> Any:
    if hasattr(value, "numpy"):
        return value.numpy()
    if isinstance(value, (bool, int, float)):
        return np.array(value).view(Untyped)
    if "Shape" in type(value).__name__:
        return np.array(list(value), np.int64).view(Untyped)
    return [_to_numpy(item) for item in value]


def _passes(pipeline: Any) -> list[Pass]:
    if isinstance(pipeline, str):
        pipeline = [name.strip() for name in pipeline.split(",")]
    passes = list(pipeline) if isinstance(pipeline, (list, tuple)) else [] if pipeline is None else [pipeline]
    for each in passes:
        if not (each.isidentifier() if isinstance(each, str) else callable(each)):
            raise OnnxdbgError(f"A pipeline is made of functions and names such as 'FuseOps', not {each!r}.")
        if hasattr(each, "info") and hasattr(each, "same_as"):  # it pickles, but without its C++ function
            raise OnnxdbgError(
                "A TVM pass object cannot move to a worker process. Give its name, or make it inside a "
                "function: pipeline=lambda module: tvm.transform.Sequential([...])(module)."
            )
    return passes


def _is_pass(name: str) -> bool:
    return name[0].isupper()


def _build(each: Pass) -> Callable[[Any], Any]:
    from tvm import relax

    if not isinstance(each, str):
        return each
    try:
        built: Callable[[Any], Any] = (
            getattr(relax.transform, each)() if _is_pass(each) else relax.get_pipeline(each)
        )
    except Exception as error:
        raise OnnxdbgError(
            f"TVM cannot make the pass or pipeline {each!r}: {one_line(error)}. Name a pass of "
            "tvm.relax.transform that needs no arguments, or a pipeline such as 'zero', or give a function."
        ) from None
    return built


def _ffi_version() -> dict[str, str]:
    """Not every release of it works with every TVM, so a bug report needs it."""
    from importlib.metadata import distributions

    return {found.name: found.version for found in distributions(name="apache-tvm-ffi")}


@lru_cache(maxsize=1)
def _kernels_for(task: str, target: str) -> KernelCache:
    return KernelCache()


class KernelCache:
    """The kernels built so far, each under its complete TIR. Most of TVM's time goes to LLVM, and cuts share kernels.

    It starts empty in every `diff`, so the first model is built exactly as the user would build it, and lasts through
    a repair. The importer and all graph passes always run; only a kernel with the very same TIR is not built again.
    """

    def __init__(self) -> None:
        self._built: dict[
            int, list[tuple[Any, Any, str]]
        ] = {}  # by hash: the TIR, its library, its name there
        self.models = 0  # that the task has imported

    @contextlib.contextmanager
    def in_use(self, before_building: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Compile and make the virtual machine inside this."""
        import tvm
        import tvm_ffi

        owner = getattr(tvm, "tirx", None) or tvm.tir
        build, lent = owner.build, []

        def build_new(module: Any, *args: Any, **keywords: Any) -> Any:
            before_building()
            functions = dict(module.functions.items())
            if not all(function.attrs.get("global_symbol") for function in functions.values()):
                return build(module, *args, **keywords)  # kernels that call each other stay together
            new = {}
            for variable, function in functions.items():
                name, tir = str(function.attrs["global_symbol"]), function.without_attr("global_symbol")
                if (kernel := self._find(tir)) is None or tvm_ffi.get_global_func(name, allow_missing=True):
                    new[variable] = name, tir
                else:  # the machine looks among the global functions for what its library lacks
                    tvm_ffi.register_global_func(name, kernel)
                    lent.append(name)
            if len(new) < len(functions):
                module = tvm.IRModule({variable: functions[variable] for variable in new}, attrs=module.attrs)
            library = build(module, *args, **keywords) if new else None
            for name, tir in new.values():
                self._built.setdefault(tvm_ffi.structural_hash(tir), []).append((tir, library, name))
            return library

        owner.build = build_new
        try:
            yield
        finally:
            owner.build = build
            for name in lent:
                tvm_ffi.remove_global_func(name)

    def _find(self, tir: Any) -> Any:
        import tvm_ffi

        alike = self._built.get(tvm_ffi.structural_hash(tir), ())
        return next(
            (library[name] for other, library, name in alike if tvm_ffi.structural_equal(tir, other)), None
        )
