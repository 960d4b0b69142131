"""The targets that there are: which are installed, and which one a user means by `target=` or `reference=`."""

from __future__ import annotations

import functools
import inspect
import json
import shlex
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg import targets
from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.targets import options as option_checks
from onnxdbg.targets.function import Function, is_backend
from onnxdbg.targets.log import run_program
from onnxdbg.worker.environments import variables_for
from onnxdbg.worker.execution import STATEMENTS
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "onnxdbg.targets"


def default_name() -> str:
    """ "tvm" if a release without Relay is installed, which is told without importing it."""
    spec = find_spec("tvm")
    folders = (spec and spec.origin and spec.submodule_search_locations) or ()
    return "tvm" if folders and not any((Path(folder) / "relay").is_dir() for folder in folders) else "ort"


def default_reference() -> Target:
    from onnxdbg.targets.ort.reference import Reference

    return Reference()


def split_off_dump(target: Target, reference: Target) -> tuple[targets.Recorded | None, Target, Target]:
    """The dump, if either is one, and the two that really run. For a dump as the target, both are the reference."""
    if isinstance(target, targets.Recorded) and isinstance(reference, targets.Recorded):
        raise OnnxdbgError(
            "The target and the reference are both dumps. Compare each with the model, in turn."
        )
    if isinstance(target, targets.Recorded):
        return target, reference, reference
    if isinstance(reference, targets.Recorded):
        return reference, target, default_reference()
    return None, target, reference


def known_targets() -> dict[str, Any]:
    """The built-in ones."""
    return {kind.lower(): getattr(targets, kind) for kind in targets.__all__ if kind not in ("Job", "Target")}


def _aliases() -> dict[str, str]:
    return {alias: name for name, kind in known_targets().items() for alias in kind.aliases}


def plugins() -> dict[str, EntryPoint]:
    """The targets that other packages declare. None is imported, and none replaces a built-in one."""
    from importlib.metadata import entry_points

    taken = {*known_targets(), *_aliases()}
    return {each.name.lower(): each for each in entry_points(group=GROUP) if each.name.lower() not in taken}


def by_name(name: str, /, python: str | None = None, **options: Any) -> Target:
    key = _aliases().get(name.lower(), name.lower())
    if key in known_targets():
        if isinstance(text := options.get("arguments"), str) and not text.lstrip().startswith("["):
            options["arguments"] = _words(text)
        return _construct(known_targets()[key], python, options)
    if plugin := plugins().get(key):
        return _from_plugin(plugin, python, options)
    if "." in name or ":" in name:
        return _function(name, name, python, options)
    raise OnnxdbgError(
        f"There is no target {name!r}. Choose from {', '.join(sorted({*known_targets(), *plugins()}))}, "
        "or name your own as module:function."
    )


def _words(text: str) -> list[str]:
    """Arguments as they are typed on a command line. Quotes group words, and nothing else has a meaning."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = (
        True,
        "",
        "",
    )  # a backslash is part of a path on Windows
    try:
        return list(lexer)
    except ValueError as error:
        raise OnnxdbgError(
            f"Cannot split the option arguments, {text!r}: {error}. Give a JSON list."
        ) from None


def _from_plugin(plugin: EntryPoint, python: str | None, options: dict[str, Any]) -> Target:
    try:
        found = plugin.load()
    except Exception as error:
        raise OnnxdbgError(
            f"The target {plugin.name!r} ({plugin.value}) cannot be imported: {type(error).__name__}: {error}. "
            "Install its package again, with what that needs."
        ) from None
    if inspect.isclass(found) and issubclass(found, Target):
        target = _construct(found, python, options)
    else:
        target = _function(plugin.name, plugin.value, python, options)
    vars(target)["name"] = plugin.name
    return target


def _function(name: str, location: str, python: str | None, options: dict[str, Any]) -> Target:
    for option in options.keys() - STATEMENTS:
        raise option_checks.unknown(name, option, STATEMENTS)
    return Function(location, python=python, **options)


def _construct(kind: type[Target], python: str | None, options: dict[str, Any]) -> Target:
    parameters = inspect.signature(kind).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    for option in options:
        if option == "self" or (option not in parameters and not takes_any):
            raise option_checks.unknown(kind.name, option, list(parameters) or ["none"])
    for name, each in parameters.items():
        is_named = each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        if is_named and each.default is each.empty and name not in options:
            raise OnnxdbgError(
                f"The target {kind.name!r} needs the option {name}. "
                f"Give it as {kind.__name__}({name}=...), or as --option {name}=... on the command line."
            )
    if "python" in parameters:
        return kind(python=python, **options)
    target = kind(**options)
    if python is not None:
        vars(target)["python"] = Target(python).python
    return target


def resolve(target: Any) -> Target:
    if target is None:
        return by_name(default_name())
    if isinstance(target, str):
        return by_name(target)
    if isinstance(target, Target):
        return target
    if inspect.isclass(target) and issubclass(target, Target):
        return _construct(target, None, {})
    if callable(target) or is_backend(target) or inspect.ismodule(target):
        return Function(target)
    raise OnnxdbgError(
        f"A target is a name, one of onnxdbg.targets, a function or an onnx.backend, not {target!r:.80}."
    )


# Which converters an interpreter has is told from its package list, so that none is imported.
_SURVEY = """
import importlib.metadata as metadata, importlib.util as util, json, os, sys
sys.path[:] = filter(None, sys.path)
releases = [(str(d.name).lower().replace("_", "-"), d.version) for d in metadata.distributions()][::-1]
found = {}
for path in sys.argv[1:]:
    top, _, rest = path.partition("/")
    spec = util.find_spec(top)
    folders = spec and (spec.origin or rest) and spec.submodule_search_locations or ()
    found[path] = next(filter(os.path.isdir, (os.path.join(folder, rest) for folder in folders)), None)
print(json.dumps([releases, found]))
"""


def listing(python: option_checks.Interpreter = None) -> list[dict[str, Any]]:
    """For each target: `name`, `installed`, `version` (None if absent or built from source) and `install`.

    A row has a `warning` where its installation is damaged.
    """
    ask, rows = functools.cache(_survey), []
    for name, kind in known_targets().items():
        own = kind.environment and python is None and kind.environment.unless_installed(kind.folders)
        interpreter = own or Target(python).python
        releases, found = ask(interpreter)
        installed = kind.is_installed(found)
        version = kind.release(releases) if installed else None
        rows.append({"name": name, "installed": installed, "version": version, "install": kind.install})
        if warning := kind.damage(interpreter, found):
            rows[-1]["warning"] = warning
    _, found = ask(Target(python).python)
    for name, plugin in sorted(plugins().items()):  # a worker takes these from here if it lacks them
        package = plugin.dist
        version, install = (package.version, f"pip install {package.name}") if package else (None, "")
        rows.append({"name": name, "installed": bool(found["onnx"]), "version": version, "install": install})
    return rows


def installed_targets(python: option_checks.Interpreter = None) -> list[str]:
    """The names of those that have a converter there. A command and a dump are nothing without their options."""
    rows = listing(python)
    return [row["name"] for row in rows if row["installed"] and row["name"] not in ("command", "recorded")]


def _survey(interpreter: str) -> tuple[dict[str, str], dict[str, str | None]]:
    """The release of each of its packages, and the place of each built-in target's folders."""
    paths = ["onnx", *(path for kind in known_targets().values() for path in kind.folders)]
    try:
        keywords = {"env": variables_for(interpreter), "stderr": subprocess.DEVNULL}
        _, printed = run_program([interpreter, "-c", _SURVEY, *paths], keywords, 60)
        releases, found = json.loads(printed.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError) as error:
        cause = getattr(error, "strerror", None) or "it does not answer as Python does"
        raise OnnxdbgError(
            f"Cannot ask the interpreter {interpreter!r}: {cause}. Give the path of a Python executable."
        ) from None
    return dict(releases), found


def install(name: str) -> None:
    """Make the environment of a target that has one of its own. The target then uses it by default."""
    kind = known_targets().get(_aliases().get(name.lower(), name.lower()))
    if kind and kind.environment:
        kind.environment.make()
        return
    apart = " and ".join(each.name for each in known_targets().values() if each.environment)
    advice = (
        f"For {name}, run: {kind.install}" if kind and kind.install else "`onnxdbg targets` lists the rest."
    )
    raise OnnxdbgError(f"Only {apart} get an environment of their own, not {name!r}. {advice}")
