"""Checks of a target's options, which may come from a command line."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from onnxdbg.base.errors import OnnxdbgError

Interpreter = str | os.PathLike[str] | None


def choice(name: str, value: Any, allowed: Collection[Any]) -> Any:
    for candidate in allowed:
        if str(value).lower() == str(candidate).lower() or value == candidate:
            return candidate
    listed = ", ".join(str(candidate) for candidate in allowed)
    raise OnnxdbgError(f"The option {name} is one of {listed}, not {value!r}.")


def flag(name: str, value: Any) -> bool:
    return bool(choice(name, value, (True, False)))


def dynamic(value: Any) -> bool | None:
    return None if (chosen := choice("dynamic", value, (True, False, None))) is None else bool(chosen)


def text(name: str, value: Any, example: str) -> str:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise OnnxdbgError(f"The option {name} is text, such as {example!r}, not {value!r}.")
    return str(os.fspath(value))


def arguments(name: str, value: Any, example: str) -> list[str]:
    """A program's arguments. They are never split from one text, which would take a shell's rules."""
    if not isinstance(value, (list, tuple)) or not all(
        isinstance(each, (str, os.PathLike, int, float)) and "\0" not in str(each) for each in value
    ):
        raise OnnxdbgError(
            f"The option {name} is a list with one item for each argument, not {value!r}. "
            f"Write {example}, or on the command line --option '{name}={example}'."
        )
    return [str(os.fspath(each) if isinstance(each, os.PathLike) else each) for each in value]


def merged(name: str, table: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A converter's own settings, given as one mapping or as keywords."""
    if table is not None and not isinstance(table, Mapping):
        raise OnnxdbgError(f"The option {name} maps names to values; {table!r} does not.")
    return {str(key): value for key, value in {**(table or {}), **keywords}.items()}


def unknown(target: str, option: str, known: Collection[str], remedy: str = "") -> OnnxdbgError:
    close = get_close_matches(option, known, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else remedy or f"It takes {', '.join(known)}."
    return OnnxdbgError(f"The target {target!r} has no option {option!r}. {advice}")
