"""A user's function or target as text for a script: an import, its source, or failing those a pickle."""

from __future__ import annotations

import ast
import base64
import builtins
import dis
import inspect
import site
import sys
import sysconfig
import textwrap
from collections.abc import Collection, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

_ALWAYS_RESERVED = ("run", "model", "feeds")
MOST_LITERAL_CHARACTERS = 2000


class _NoSourceError(Exception):
    pass


def define(value: Any, spare_name: str, reserved: Collection[str]) -> tuple[str, str]:
    """Statements that define `value`, and the name that they give it."""
    name = getattr(value, "__name__", "")
    taken = {*_ALWAYS_RESERVED, *reserved}
    writer = _Writer(taken)
    if not name.isidentifier() or name in taken:
        name = spare_name
    try:
        writer.bind(name, value)
    except _NoSourceError:
        return _pickled(value, spare_name), spare_name
    return "\n\n\n".join(filter(None, ["\n".join(dict.fromkeys(writer.imports)), *writer.definitions])), name


def call_target(target: Any) -> str:
    """Code for a target that brings none: it rebuilds the target and calls it."""
    kind, state = type(target), {name: value for name, value in vars(target).items() if name != "python"}
    if importable_home(kind) and _is_literal(state):
        source, name = define(kind, "Converter", ("target",))
        source += f"\n\ntarget = {name}.__new__({name})\nvars(target).update({state!r})"
    else:
        send_by_value_if_lost(kind.__module__)
        source = _pickled(target, "target")
    return f"{source}\n\n\ndef run(model, feeds):\n    return target(model, feeds)\n"


def send_by_value_if_lost(module_name: str) -> None:
    """cloudpickle sends a function by its name, which fails if its module was loaded from a bare file."""
    module = sys.modules.get(module_name)
    if module and module_name != "__main__" and not _is_importable(module_name):
        import cloudpickle

        cloudpickle.register_pickle_by_value(module)


def _is_importable(module_name: str) -> bool:
    top = module_name.partition(".")[0]
    if top == "__main__" or module_name not in sys.modules:
        return False
    finders = [finder for finder in sys.meta_path if "pytest" not in type(finder).__module__]
    return PathFinder.find_spec(top) is not None or any(finder.find_spec(top, None) for finder in finders)


class _Writer:
    def __init__(self, reserved: Collection[str]) -> None:
        self.reserved = reserved
        self.imports: list[str] = []
        self.definitions: list[str] = []
        self.bound: dict[str, Any] = {}

    def bind(self, name: str, value: Any) -> None:
        if name in self.reserved or self.bound.get(name, value) is not value:
            raise _NoSourceError
        if name in self.bound:
            return
        self.bound[name] = value
        if inspect.ismodule(value) and _is_importable(value.__name__):
            self._import(value.__name__, f"import {value.__name__}", value.__name__, name)
        elif home := importable_home(value):
            self._import(home, f"from {home} import {value.__name__}", value.__name__, name)
        elif isinstance(value, FunctionType):
            self._function(name, value)
        elif _is_literal(value):
            self.definitions.append(f"{name} = {value!r}")
        else:
            raise _NoSourceError

    def _import(self, module: str, statement: str, own_name: str, name: str) -> None:
        file = getattr(sys.modules[module], "__file__", None)
        installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
        if file and not any(Path(file).is_relative_to(folder) for folder in installed):
            depth = module.count(".") + (Path(file).stem == "__init__")
            self.imports += ["import sys", f"sys.path.append({str(Path(file).resolve().parents[depth])!r})"]
        self.imports.append(statement if name == own_name else f"{statement} as {name}")

    def _function(self, name: str, function: FunctionType) -> None:
        try:
            source = textwrap.dedent(inspect.getsource(function.__code__))
            definition = ast.parse(source).body[0]
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except (OSError, SyntaxError, ValueError):
            raise _NoSourceError from None
        if not isinstance(definition, ast.FunctionDef) or definition.name != function.__code__.co_name:
            raise _NoSourceError
        if definition.decorator_list or any(isinstance(node, ast.Nonlocal) for node in ast.walk(definition)):
            raise _NoSourceError
        scope = function.__globals__ | dict(zip(function.__code__.co_freevars, cells, strict=True))
        signature = [definition.args, *filter(None, [definition.returns])]
        used = [node.id for part in signature for node in ast.walk(part) if isinstance(node, ast.Name)]
        for each in dict.fromkeys([*used, *function.__code__.co_freevars, *_globals_read(function.__code__)]):
            if each in scope:
                self.bind(each, scope[each])
                self._submodules(each, scope[each], source)
            elif not hasattr(builtins, each):
                raise _NoSourceError
        self.definitions.append(source.strip().replace(f"def {definition.name}", f"def {name}", 1))

    def _submodules(self, name: str, value: Any, source: str) -> None:
        """`import onnx.reference` binds only `onnx`."""
        if inspect.ismodule(value):
            below = [each for each in sys.modules if each.startswith(f"{value.__name__}.")]
            for module in below:
                if f"{name}{module.removeprefix(value.__name__)}." in source:
                    self.imports.append(f"import {module}")


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_read(inner)


def importable_home(value: Any) -> str | None:
    home = getattr(value, "__module__", None)
    if not isinstance(home, str) or not _is_importable(home):
        return None
    return home if getattr(sys.modules[home], getattr(value, "__name__", ""), None) is value else None


def _is_literal(value: Any) -> bool:
    if not isinstance(value, (type(None), int, float, str, bytes, tuple, list, dict, set)):
        return False
    try:
        return len(repr(value)) <= MOST_LITERAL_CHARACTERS and ast.literal_eval(repr(value)) == value
    except (ValueError, SyntaxError):
        return False


def _pickled(value: Any, name: str) -> str:
    import cloudpickle

    payload = base64.b64encode(cloudpickle.dumps(value)).decode()
    lines = "".join(f'    "{line}"\n' for line in textwrap.wrap(payload, 100))
    version = ".".join(map(str, sys.version_info[:2]))
    return (
        "import base64\nimport pickle\n\n"
        f"# This has no source to show, so it is pickled. It needs cloudpickle and Python {version},\n"
        "# and loading it runs code: do so only if you trust whoever sent this file.\n"
        f"{name} = pickle.loads(base64.b64decode(\n{lines}))"
    )
