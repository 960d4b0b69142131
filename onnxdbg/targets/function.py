"""A user's own converter: a function, or an implementation of `onnx.backend`."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.store import Untyped
from onnxdbg.targets import options
from onnxdbg.targets.prepare import (
    bake_overrides,
    has_only_numbers,
    without_maps,
)
from onnxdbg.worker import code as codegen
from onnxdbg.worker import user_code
from onnxdbg.worker.execution import PRECISIONS, STATEMENTS, Converted, Job, in_order
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    import onnx

_AS_OUTPUT = """
def as_output(value, elem_type):
    import numpy as np
    from onnx.helper import tensor_dtype_to_np_dtype

    value = value.detach().cpu() if hasattr(value, "detach") else value
    value = value.numpy() if hasattr(value, "numpy") else value
    return np.asarray(value, None if hasattr(value, "dtype") else tensor_dtype_to_np_dtype(elem_type))
"""
_RESERVED = (
    "in_order",
    "types",
    "as_output",
    "names",
    "result",
    "prepare_backend",
    "to_array",
    "without_maps",
    "bake_overrides",
)


def is_backend(converter: Any) -> bool:
    return any(callable(getattr(converter, name, None)) for name in ("prepare", "run_model"))


class Function(Target):
    """`converter` is the object, or a name such as "package.module:function" for the worker to import.

    What a Target states in attributes, such as `precision`, the object may state in its own.
    """

    def __init__(self, converter: Any, *, python: options.Interpreter = None, **stated: Any) -> None:
        super().__init__(python)
        vars(self).update(stated)
        self.converter = converter
        if isinstance(converter, str):
            self.name = converter.rpartition(":")[2]
            return
        self.name = _name(converter)
        _check(converter, self.name)
        self._take_statements()
        user_code.send_by_value_if_lost(_home(converter))

    def load(self) -> dict[str, Any]:
        if isinstance(self.converter, str):
            sys.path.append(str(Path.cwd()))
            try:
                self.converter = pkgutil.resolve_name(self.converter)
            except (ImportError, AttributeError, ValueError) as error:
                raise OnnxdbgError(
                    f"The target {self.converter!r} cannot be imported in {self.python}: {error}. "
                    "Name a function as module:function, or an onnx.backend module."
                ) from None
            _check(self.converter, self.name)
            self._take_statements()
        package = _home(self.converter).partition(".")[0]
        version = getattr(sys.modules.get(package), "__version__", None) if package != "__main__" else None
        if isinstance(version, str):
            return {"version": version, "versions": {package: version}}
        return {"version": ""}

    def _take_statements(self) -> None:
        for name in STATEMENTS:
            value = getattr(self.converter, name, None)
            # An object, unlike a function, may have an attribute of that name for a purpose of its own.
            fits = value in PRECISIONS if isinstance(value, str) else isinstance(value, (bool, dict))
            if fits or (value is not None and inspect.isfunction(self.converter)):
                vars(self).setdefault(name, value)

    @property
    def converts_once(self) -> bool:
        """A function converts and runs in one go."""
        return callable(getattr(self.converter, "prepare", None))

    def convert(self, job: Job) -> Converted:
        import numpy as np

        job.enter("compile" if self.converts_once else "run")
        names, model = job.output_names, job.model_with_weights()
        if is_backend(self.converter):
            call = prepare_backend(self.converter, model, job.feeds)
        else:
            call = functools.partial(self.converter, model)

        def run(feeds: dict[str, Any]) -> list[Any] | None:
            if (result := call(feeds)) is None:
                return None
            return [to_array(y, lambda plain: np.array(plain).view(Untyped)) for y in in_order(result, names)]

        return run

    def code(self, model: onnx.ModelProto | None = None) -> str:
        return codegen.with_widening(self._script(model), model, self.narrows)

    def _script(self, model: onnx.ModelProto | None) -> str:
        if isinstance(self.converter, str):
            source = "import importlib.util\nimport pkgutil\nimport sys\n\n"
            source += f"if not importlib.util.find_spec({re.split('[.:]', self.converter)[0]!r}):\n"
            source += f"    sys.path.append({str(Path.cwd())!r})\n"
            source += f"converter = pkgutil.resolve_name({self.converter!r})"
            name, backend = "converter", None
        else:
            (source, name), backend = (
                user_code.define(self.converter, "converter", _RESERVED, model),
                is_backend(self.converter),
            )
        direct, through = f"{name}(model, feeds)", f"prepare_backend({name}, model, feeds)(feeds)"
        either = f'{through} if hasattr({name}, "prepare") or hasattr({name}, "run_model") else {direct}'
        helpers: list[Any] = [] if backend is False else [bake_overrides, prepare_backend]
        body = [
            "names = [output.name for output in model.graph.output]",
            f"result = {either if backend is None else through if backend else direct}",
        ]
        if has_only_numbers(model):
            body.insert(1, "types = [output.type.tensor_type.elem_type for output in model.graph.output]")
            body.append("return list(map(as_output, in_order(result, names), types))")
            return codegen.script("", [source, in_order, *helpers, _AS_OUTPUT], body)
        body.append("return [to_array(y, lambda number: number) for y in in_order(result, names)]")
        return codegen.script("", [source, in_order, *helpers, to_array, without_maps], body)


def prepare_backend(backend: Any, model: onnx.ModelProto, feeds: dict[str, Any]) -> Converted:
    from copy import deepcopy

    names = list(bake_overrides(model, feeds))
    prepared = backend.prepare(model) if hasattr(backend, "prepare") else None
    run = (lambda inputs: backend.run_model(deepcopy(model), inputs)) if prepared is None else prepared.run
    return lambda given: run([given.get(name) for name in names])


def to_array(value: Any, plain: Any) -> Any:
    """An array from a framework's tensor; `plain` makes one from Python's numbers."""
    import numpy as np

    if isinstance(value, (list, tuple)):
        items = [to_array(item, plain) for item in value]
        numbers = any(isinstance(item, (list, int, float)) for item in value)
        return plain(value) if numbers else items
    if value is None or isinstance(value, dict):
        return without_maps(value)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype).startswith(("torch.bfloat", "torch.float8")):
            import ml_dtypes

            return value.float().numpy().astype(getattr(ml_dtypes, str(value.dtype).removeprefix("torch.")))
    if type(value) in (bool, int, float):
        return plain(value)
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


def _check(converter: Any, name: str) -> None:
    if is_backend(converter):
        return
    advice = "A converter is a function of (model, feeds), or an onnx.backend module, class or instance."
    if not callable(converter) or inspect.isclass(converter):
        raise OnnxdbgError(f"The target {name!r} has no prepare() and is no function. {advice}")
    try:
        inspect.signature(converter, follow_wrapped=False).bind("model", "feeds")
    except TypeError as error:
        raise OnnxdbgError(
            f"The target {name!r} cannot be called with two arguments: {error}. {advice}"
        ) from None
    except ValueError:  # compiled code has no signature
        pass


def _name(converter: Any) -> str:
    while isinstance(converter, functools.partial):
        converter = converter.func
    name = getattr(converter, "__name__", type(converter).__name__)
    return "your function" if name == "<lambda>" else str(name)


def _home(converter: Any) -> str:
    """The name of the module that defines it."""
    while isinstance(converter, functools.partial):
        converter = converter.func
    return converter.__name__ if inspect.ismodule(converter) else getattr(converter, "__module__", None) or ""
