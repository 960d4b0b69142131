"""A user's function or target as text for a script: its code, and of its values only those that hold no secret.

Reproducers are sent to vendors, and a converter's globals and attributes may be tokens or weights. So nothing is
pickled. Each value is written as an expression if `_Harmless` accepts it, and else left for the reader to fill in.
"""

from __future__ import annotations

import abc
import ast
import base64
import contextlib
import dataclasses
import dis
import functools
import inspect
import logging
import marshal
import math
import re
import site
import sys
import sysconfig
import textwrap
from collections.abc import Collection, Iterator
from importlib.machinery import PathFinder
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from onnxdbg.worker.code import is_local_path, plain_source, script, to_fill_in

_ALWAYS_RESERVED = ("run", "model", "feeds", "local_path", "from_bytecode", "left_out")
MOST_ITEMS = 32  # in one value: more may be weights
MOST_DIGITS = 4
MOST_CHARACTERS = 4
_SETTING = re.compile(
    r"(?:b?float|u?int|complex)\d{1,3}|double|[A-Za-z]{2,16}ExecutionProvider|(?:cuda|gpu|npu):\d"
    r"|ai\.onnx(?:\.ml)?|com\.microsoft|vulkan|opencl|metal|default|basic|extended"
)
_WORD = re.compile(r"[A-Za-z_]{1,16}")
_KEY = re.compile(r"[A-Za-z_.]{1,48}\d{0,2}")
_NOT_FOR_A_SCRIPT = ("_abc_impl", "install", "shareable")


class _LeftOutError(Exception):
    pass


def define(value: Any, spare_name: str, reserved: Collection[str], model: Any = None) -> tuple[str, str]:
    """Statements that define the converter `value`, and the name that they give it."""
    writer = _Writer(value, {*_ALWAYS_RESERVED, *reserved}, model)
    name = getattr(value, "__name__", "")
    name = writer.new_name(name if name.isidentifier() and name not in writer.taken else spare_name, value)
    writer.bind(name, value)
    return writer.text(), name


def call_target(target: Any, model: Any) -> str:
    """Code for a target that brings none: it rebuilds the target and calls it."""
    source, name = define(target, "target", (), model)
    return script("", [source], [f"return {name}(model, feeds)"])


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


class _Harmless:
    """Tells the numbers and texts that are settings from those that could be secrets."""

    def __init__(self, parts: list[Any], model: Any) -> None:
        self.words = (
            {parts[0].name} if hasattr(parts[0], "converts_once") else set()
        )  # a target's is in the report
        for node in model.graph.node if model else ():  # the reproducer has these anyway
            self.words |= {
                node.name,
                node.op_type,
                *node.input,
                *node.output,
                *(a.name for a in node.attribute),
            }
        self._read: list[Any] = []
        for part in parts:
            self._add_choices(part if inspect.isroutine(part) else type(part))

    def __call__(self, value: Any) -> bool:
        if isinstance(value, str):
            import onnx.defs

            is_known = value in self.words or _SETTING.fullmatch(value) or is_local_path(value)
            return bool(
                is_known or len(value) <= MOST_CHARACTERS or (value.isalnum() and onnx.defs.has(value))
            )
        if isinstance(value, int) and any(abs(value + step).bit_count() == 1 for step in (0, 1)):
            return True
        return isinstance(value, (int, float)) and (
            math.isnan(value) or float(f"{value:.{MOST_DIGITS}g}") == value
        )

    def _add_choices(self, code: Any) -> None:
        """The words that this function or class tells apart, as in `if mode == "strict"`, and those that it calls."""
        self._read.append(code)
        try:
            nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
            scope = vars(sys.modules[code.__module__])
        except (OSError, SyntaxError, TypeError, KeyError):
            return
        for node in nodes:
            choices = node.comparators if isinstance(node, ast.Compare) else getattr(node, "keys", [])
            for each in (leaf for choice in filter(None, choices) for leaf in ast.walk(choice)):
                if isinstance(each, ast.Constant) and _WORD.fullmatch(str(each.value)):
                    self.words.add(str(each.value))
            called = scope.get(node.id) if isinstance(node, ast.Name) else None
            if (
                inspect.isfunction(called)
                and called.__module__ == code.__module__
                and called not in self._read
            ):
                self._add_choices(called)


class _Writer:
    """Writes the statements that rebuild one converter."""

    def __init__(self, converter: Any, reserved: Collection[str], model: Any) -> None:
        self.taken: dict[str, Any] = dict.fromkeys(reserved, self)  # the script's variables, and their values
        self._parts = [converter]  # it, and what it only wraps
        while isinstance(last := self._parts[-1], (functools.partial, MethodType)):
            self._parts.append(last.func if isinstance(last, functools.partial) else last.__self__)
        self._is_harmless = _Harmless(self._parts, model)
        self._shareable = {name for part in self._parts for name in getattr(part, "shareable", ())}
        self._imports: list[str] = []
        self._statements: list[str] = []
        self._left_out: dict[str, str] = {}
        self._names: dict[
            int, str
        ] = {}  # of the functions, classes and objects that are written, by identity
        self._room: float = (
            0  # for the items of the value that is being written; without limit if it is shareable
        )

    def text(self) -> str:
        imports = "\n".join(dict.fromkeys(self._imports))
        return "\n\n\n".join(filter(None, [to_fill_in(self._left_out), imports, *self._statements]))

    def new_name(self, hint: str, value: Any) -> str:
        name = re.sub(r"\W|^(?=\d)", "_", hint)
        while self.taken.setdefault(name, value) is not value:
            name += "_"
        return name

    def bind(self, name: str, value: Any) -> None:
        if (expression := self._value(value, name)) != name:
            self._statements.append(f"{name} = {expression}")

    def _value(self, value: Any, name: str, where: str = "") -> str:
        """An expression for what the user's code calls `name`, or else a variable to fill in."""
        outer, self._room = self._room, math.inf if name in self._shareable else MOST_ITEMS
        try:
            return self._expression(value, name)
        except _LeftOutError:
            variable = self.new_name(name, value)
            self._left_out[variable] = f"{type(value).__name__}{where and f', for {name} of {where}'}"
            return variable
        finally:
            self._room = outer

    def _expression(self, value: Any, name: str) -> str:
        self._room -= 1
        if self._room < 0:
            raise _LeftOutError
        if value is None or type(value) in (bool, int, float, str):
            if value is not None and self._room < math.inf and not self._is_harmless(value):
                raise _LeftOutError
            return (
                f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
            )
        if type(value) in (list, tuple, set, frozenset):
            items = ", ".join(self._expression(item, f"{name}_item") for item in value)
            return f"[{items}]" if isinstance(value, list) else f"{type(value).__name__}([{items}])"
        if type(value) is dict:
            return self._table(value, name)
        if id(value) in self._names:
            return self._names[id(value)]
        if inspect.ismodule(value) or importable_home(value):
            return self._import(value, name)
        if isinstance(value, FunctionType):
            return self._function(value, name)
        if inspect.isclass(value):
            return self._class(value, name)
        return self._common_object(value, name) or self._object(value, name)

    def _table(self, table: dict[Any, Any], name: str) -> str:
        keys = [
            repr(k) if isinstance(k, str) and _KEY.fullmatch(k) else self._expression(k, name) for k in table
        ]
        values = [self._expression(value, f"{name}_item") for value in table.values()]
        return f"{{{', '.join(map(': '.join, zip(keys, values, strict=True)))}}}"

    def _common_object(self, value: Any, name: str) -> str | None:
        def call(function: Any, *arguments: Any) -> str:
            listed = ", ".join(self._expression(each, name) for each in arguments)
            return f"{self._import(function, function.__name__)}({listed})"

        if isinstance(value, functools.partial):
            arguments = [self._value(each, f"{name}_argument") for each in (value.func, *value.args)]
            arguments += [f"{key}={self._value(each, key, name)}" for key, each in value.keywords.items()]
            return f"{self._import(functools, 'functools')}.partial({', '.join(arguments)})"
        if isinstance(value, MethodType):
            return f"{self._expression(value.__self__, f'{name}_owner')}.{value.__name__}"
        if isinstance(value, (staticmethod, classmethod)):
            return call(type(value), value.__func__)
        if isinstance(value, property):
            return call(property, value.fget, value.fset)
        if hasattr(type(value), "cache_clear"):  # a function under functools.cache
            return self._expression(value.__wrapped__, name)
        if hasattr(type(value), "__members__"):  # an enumeration, of Python or of pybind11
            return f"{self._expression(type(value), type(value).__name__)}.__members__[{value.name!r}]"
        if isinstance(value, PurePath):
            return call(Path, str(value))
        if isinstance(value, logging.Logger):
            return call(logging.getLogger)
        if isinstance(value, np.dtype):
            return call(np.dtype, value.name)
        if isinstance(value, np.number):
            return call(type(value), float(str(value)) if isinstance(value, np.floating) else value.item())
        if isinstance(value, np.ndarray) and self._room == math.inf:
            return call(np.array, value.tolist(), value.dtype.name)
        return None

    def _import(self, value: Any, hint: str) -> str:
        module = value.__name__ if inspect.ismodule(value) else value.__module__
        file, name = getattr(sys.modules.get(module, value), "__file__", None), self.new_name(hint, value)
        if module == "builtins" and not inspect.ismodule(value):
            return str(value.__name__)
        if not _is_importable(module):
            raise _LeftOutError
        top = module.partition(".")[0]
        installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
        if top == "onnxdbg":  # by its public name, which later releases keep
            public = sys.modules["onnxdbg.targets"]
            module = public.__name__ if getattr(public, value.__name__, None) is value else module
        elif file and not any(Path(file).is_relative_to(folder) for folder in installed):
            folder = Path(file).resolve().parents[module.count(".") + (Path(file).stem == "__init__")]
            self._imports += ["import importlib.util", "import sys"]
            self._imports.append(
                f"if not importlib.util.find_spec({top!r}):\n    sys.path.append({str(folder)!r})"
            )
        statement = (
            f"import {module}" if inspect.ismodule(value) else f"from {module} import {value.__name__}"
        )
        self._imports.append(statement if name == value.__name__ else f"{statement} as {name}")
        return name

    def _object(self, value: Any, hint: str) -> str:
        """The converter's attributes are left out one by one, and any other object as a whole."""
        kind, is_converter = type(value), any(value is part for part in self._parts)
        has_only_a_dict = hasattr(value, "__dict__") and not vars(kind).get("__slots__")
        if inspect.getattr_static(kind, "__new__") is not object.__new__ or not has_only_a_dict:
            raise _LeftOutError
        state = {key: each for key, each in vars(value).items() if key not in _NOT_FOR_A_SCRIPT}
        if hasattr(kind, "converts_once"):
            state.pop("python", None)  # the script runs in that interpreter
        table = "" if is_converter else self._table(state, hint)
        maker = self._expression(kind, kind.__name__)
        name = self._names[id(value)] = self.new_name(hint, value)
        self._statements.append(f"{name} = object.__new__({maker})")
        if is_converter:
            table = (
                f"{{{', '.join(f'{key!r}: {self._value(each, key, name)}' for key, each in state.items())}}}"
            )
        self._statements.append(f"vars({name}).update({table})")
        return name

    def _class(self, kind: type, hint: str) -> str:
        if type(kind) not in (type, abc.ABCMeta):
            raise _LeftOutError
        bases = ", ".join(self._expression(base, base.__name__) for base in kind.__bases__)
        name = self._names[id(kind)] = self.new_name(hint, kind)
        unused = ["__init__"] * any(
            type(part) is kind for part in self._parts
        )  # its work is in the attributes
        unused += ["__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__"] * dataclasses.is_dataclass(
            kind
        )
        self._statements.append(f"class {name}({bases}):\n    pass")
        for key, member in vars(kind).items():
            if key not in (*unused, *_NOT_FOR_A_SCRIPT) and (key[:2] != "__" or inspect.isfunction(member)):
                self._statements.append(f"{name}.{key} = {self._value(member, key, name)}")
        if inspect.isabstract(kind) != any(map(inspect.isabstract, kind.__bases__)):
            self._statements.append(f"{name}.__abstractmethods__ = frozenset()")
        return name

    def _function(self, function: FunctionType, hint: str) -> str:
        code, scope = function.__code__, function.__globals__
        used = {name: scope[name] for name in _globals_read(code) if name in scope}
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                cells[name] = cell.cell_contents
        name, definition = self.new_name(hint, function), _definition(code)
        variables = {key: value for key, value in (used | cells).items() if key.isidentifier()}
        if definition and all(self.taken.get(key, value) is value for key, value in variables.items()):
            self.taken.update(variables)
            self._from_source(function, name, definition, variables)
        else:
            self._from_bytecode(function, name, used, cells)
        attributes = set(_names_in(code))
        for module in filter(
            inspect.ismodule, variables.values()
        ):  # `import onnx.reference` binds only `onnx`
            for below in [each for each in sys.modules if each.startswith(f"{module.__name__}.")]:
                if attributes.issuperset(below.removeprefix(f"{module.__name__}.").split(".")):
                    self._imports += ["import importlib", f"importlib.import_module({below!r})"]
        return name

    def _defaults(self, function: FunctionType, name: str) -> dict[str, str]:
        """By parameter. They are values like any other, even where the source spells them out."""
        code, positional = function.__code__, function.__defaults__ or ()
        given = dict(zip(code.co_varnames[code.co_argcount - len(positional) :], positional, strict=False))
        return {
            key: self._value(each, key, name)
            for key, each in (given | (function.__kwdefaults__ or {})).items()
        }

    def _from_source(
        self, function: FunctionType, name: str, definition: ast.FunctionDef, variables: dict[str, Any]
    ) -> None:
        defaults = {
            key: ast.parse(text, mode="eval").body for key, text in self._defaults(function, name).items()
        }
        signature = definition.args
        signature.defaults = [
            defaults[a.arg] for a in signature.posonlyargs + signature.args if a.arg in defaults
        ]
        signature.kw_defaults = [defaults.get(each.arg) for each in signature.kwonlyargs]
        for each in ast.walk(signature):
            if isinstance(each, ast.arg):
                each.annotation = None
        definition.name, definition.decorator_list, definition.returns = name, [], None
        self._names[id(function)] = name
        self._statements.append(ast.unparse(definition))
        for key, value in variables.items():
            self.bind(key, value)

    def _from_bytecode(
        self, function: FunctionType, name: str, used: dict[str, Any], cells: dict[str, Any]
    ) -> None:
        code = function.__code__
        payload = base64.b64encode(marshal.dumps(_without_file_name(code))).decode()
        lines = "".join(f'    b"{line}"\n' for line in textwrap.wrap(payload, 100))
        if plain_source(from_bytecode) not in self._statements:
            self._statements.append(plain_source(from_bytecode))
        self._names[id(function)] = name
        self._statements.append(f"{name} = from_bytecode({tuple(sys.version_info[:2])},\n{lines})")
        steps = [
            f"{name}.__globals__[{key!r}] = {self._value(value, key, name)}" for key, value in used.items()
        ]
        for key, value in cells.items():
            at = code.co_freevars.index(key)
            steps.append(f"{name}.__closure__[{at}].cell_contents = {self._value(value, key, name)}")
        defaults, by_keyword = self._defaults(function, name), function.__kwdefaults__ or {}
        if positional := [text for key, text in defaults.items() if key not in by_keyword]:
            steps.append(f"{name}.__defaults__ = ({', '.join(positional)},)")
        if by_keyword:
            steps.append(
                f"{name}.__kwdefaults__ = dict({', '.join(f'{key}={defaults[key]}' for key in by_keyword)})"
            )
        self._statements.append("\n".join(steps))


def from_bytecode(version: tuple[int, int], text: bytes) -> Any:
    """A function whose source could not be shown. Run it only if you trust whoever sent this file."""
    import base64
    import marshal
    import sys
    import types

    if sys.version_info[:2] != version:
        print("NOT RUN: this script needs Python {}.{}.".format(*version))
        raise SystemExit(2)
    code = marshal.loads(base64.b64decode(text))
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__}, None, None, cells)


def _definition(code: CodeType) -> ast.FunctionDef | None:
    """The function's source, if that means the same at the top of a script."""
    try:
        source = textwrap.dedent(inspect.getsource(code))
        definition = ast.parse(source).body[0]
    except (OSError, SyntaxError, IndexError):
        return None
    needs_its_place = "__class__" in code.co_freevars or re.search(r"\bnonlocal\b|\.__\w*[^\W_]\b", source)
    is_it = isinstance(definition, ast.FunctionDef) and definition.name == code.co_name
    return definition if is_it and not needs_its_place else None  # type: ignore[return-value]


def _without_file_name(code: CodeType) -> CodeType:
    constants = tuple(
        _without_file_name(each) if isinstance(each, CodeType) else each for each in code.co_consts
    )
    return code.replace(co_filename="<converter>", co_consts=constants)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (
        step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_read(inner)


def importable_home(value: Any) -> str | None:
    home = getattr(value, "__module__", None)
    if not isinstance(home, str) or not _is_importable(home):
        return None
    return home if getattr(sys.modules[home], getattr(value, "__name__", ""), None) is value else None
