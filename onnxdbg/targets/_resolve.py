"""From what a user passes as `target=` or `reference=` to a Target."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

from onnxdbg import targets
from onnxdbg.errors import OnnxdbgError
from onnxdbg.runner.target import Target
from onnxdbg.targets._function import Function


def default_name() -> str:
    return "tvm" if find_spec("tvm") else "ort"


def default_reference() -> Target:
    reference = targets.ORT(optimize=False)
    reference.name = "onnxruntime"
    return reference


def by_name(name: str, /, python: str | None = None, **options: Any) -> Target:
    known = {kind.lower(): getattr(targets, kind) for kind in targets.__all__}
    if name.lower() not in known:
        raise OnnxdbgError(f"There is no target {name!r}. Choose from {', '.join(sorted(known))}.")
    return known[name.lower()](python=python, **options)


def resolve(target: Any) -> Target:
    if target is None:
        return by_name(default_name())
    if isinstance(target, str):
        return by_name(target)
    if isinstance(target, Target):
        return target
    if callable(target):
        return Function(target)
    raise OnnxdbgError(f"A target is a name, one of onnxdbg.targets or a function, not {target!r}.")
