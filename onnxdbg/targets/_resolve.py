"""From what a user passes as `target=` or `reference=` to a Target."""

from __future__ import annotations

import inspect
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxdbg import targets
from onnxdbg.errors import OnnxdbgError
from onnxdbg.runner.target import Target
from onnxdbg.targets import _options
from onnxdbg.targets._function import Function, is_backend


def default_name() -> str:
    """ "tvm" if a release without Relay is installed, which is told without importing it."""
    spec = find_spec("tvm")
    folders = (spec and spec.origin and spec.submodule_search_locations) or ()
    return "tvm" if folders and not any((Path(folder) / "relay").is_dir() for folder in folders) else "ort"


def default_reference() -> Target:
    from onnxdbg.targets._ort_reference import Reference

    return Reference()


def known_targets() -> dict[str, Any]:
    return {kind.lower(): getattr(targets, kind) for kind in targets.__all__}


def by_name(name: str, /, python: str | None = None, **options: Any) -> Target:
    known = known_targets()
    kind = known.get({"onnxruntime": "ort", "relax": "tvm"}.get(name.lower(), name.lower()))
    if kind is None and ("." in name or ":" in name):
        for option in options:
            raise _options.unknown(name, option, (), "A converter of your own takes none.")
        return Function(name, python=python)
    if kind is None:
        raise OnnxdbgError(
            f"There is no target {name!r}. Choose from {', '.join(sorted(known))}, "
            "or name your own as module:function."
        )
    parameters = inspect.signature(kind).parameters
    for option in options:
        if option == "self" or (option not in parameters and "more" not in parameters):
            raise _options.unknown(kind.name, option, list(parameters))
    target: Target = kind(python=python, **options)
    return target


def resolve(target: Any) -> Target:
    if target is None:
        return by_name(default_name())
    if isinstance(target, str):
        return by_name(target)
    if isinstance(target, Target):
        return target
    if inspect.isclass(target) and issubclass(target, Target):
        return target()
    if callable(target) or is_backend(target) or inspect.ismodule(target):
        return Function(target)
    raise OnnxdbgError(
        f"A target is a name, one of onnxdbg.targets, a function or an onnx.backend, not {target!r:.80}."
    )
