"""Assembles the Python that reproducers embed."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from onnxdbg.worker.execution import output_dtypes, widen

if TYPE_CHECKING:
    import onnx


def script(imports: str, helpers: list[Callable[..., Any] | str], body: list[str]) -> str:
    """The imports, the helpers' own source, and `run` made of the lines of `body` that are not empty."""
    run = "def run(model, feeds):\n" + textwrap.indent("\n".join(filter(None, body)), "    ")
    parts = [imports, *(each if isinstance(each, str) else plain_source(each) for each in helpers), run]
    return "\n\n\n".join(part.strip() for part in parts if part.strip()) + "\n"


def with_widening(code: str, model: onnx.ModelProto | None, narrows: Mapping[str, str]) -> str:
    """`code`, whose `run` then returns the declared dtypes, so that a reproducer shows the fault and not the habit."""
    if model is not None:
        narrows = {wide: narrow for wide, narrow in narrows.items() if wide in output_dtypes(model)}
    if not narrows or plain_source(widen) in code:
        return code
    body = [
        "dtypes = output_dtypes(model)",
        f"return widen(list(run_narrow(model, feeds)), dtypes, {dict(narrows)!r})",
    ]
    return f"{code}\n\n{script('run_narrow = run', [output_dtypes, widen], body)}"


@functools.cache
def plain_source(function: Callable[..., Any]) -> str:
    """Without its annotations, which name types that a script does not import."""
    source = inspect.getsource(function)
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    arguments = ", ".join(argument.arg for argument in definition.args.args)
    body = source.splitlines()[definition.body[0].lineno - 1 :]
    return "\n".join([f"def {definition.name}({arguments}):", *body])
