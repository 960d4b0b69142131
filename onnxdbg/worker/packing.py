"""A target as JSON, so that a worker can rebuild it, perhaps in another interpreter."""

from __future__ import annotations

import base64
import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.worker.target import Target


def pack(target: Target) -> dict[str, Any]:
    """The search path and the arguments of `unpack`. What JSON would change, or no import finds, is pickled."""
    from onnxdbg.worker.environments import is_this_interpreter
    from onnxdbg.worker.user_code import importable_home, send_by_value_if_lost

    kind, here = type(target), is_this_interpreter(target.python)
    plain = {name: value for name, value in vars(target).items() if _is_json(value, exactly=here)}
    rest = {name: value for name, value in vars(target).items() if name not in plain}
    if not importable_home(kind):
        send_by_value_if_lost(kind.__module__)
        rest["class"] = kind
    top = sys.modules.get(kind.__module__.partition(".")[0])
    return {
        "module": kind.__module__,
        "kind": kind.__name__,
        "home": getattr(top, "__file__", None),
        "plain": plain,
        "pickled": _pickle(target.name, rest, here) if rest else None,
        "path": [str(Path(entry).absolute()) for entry in sys.path] if here else [],
        "cwd": str(Path.cwd()),
    }


def unpack(
    module: str,
    kind: str,
    home: str | None,
    plain: dict[str, Any],
    pickled: str | None,
    cwd: str,
) -> Target:
    os.chdir(cwd)
    if pickled:
        import cloudpickle

        plain.update(cloudpickle.loads(base64.b64decode(pickled)))
    target: Target = object.__new__(plain.pop("class", None) or getattr(_import(module, home), kind))
    vars(target).update(plain)
    return target


def _import(module: str, home: str | None) -> Any:
    """An interpreter that has the converter but not the target's package takes that from the parent's `home`."""
    top = module.partition(".")[0]
    if home and top not in sys.modules and importlib.util.find_spec(top) is None:
        spec = importlib.util.spec_from_file_location(top, home)
        assert spec and spec.loader
        sys.modules[top] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[top])
    return importlib.import_module(module)


def _pickle(name: str, values: dict[str, Any], here: bool) -> str:
    import cloudpickle

    if not here:
        raise OnnxdbgError(
            f"The {', '.join(values)} of the target {name!r} is Python code, which cannot move to "
            "another interpreter. Leave python= out, or run onnxdbg in that interpreter."
        )
    try:
        return base64.b64encode(cloudpickle.dumps(values)).decode()
    except Exception as error:
        raise OnnxdbgError(
            f"The target {name!r} cannot be sent to a worker process: {error}. "
            "Create sessions, files and locks inside the function, or in a Target's load(), not around it."
        ) from None


def _is_json(value: Any, *, exactly: bool) -> bool:
    try:
        copy = json.loads(json.dumps(value))
    except (TypeError, ValueError):
        return False
    return not exactly or repr(copy) == repr(value)  # JSON makes lists of tuples, and text of keys
