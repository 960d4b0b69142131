"""Assembles the Python that reproducers embed."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxdbg.targets.prepare import bake_overrides
from onnxdbg.worker.execution import output_dtypes, widen

if TYPE_CHECKING:
    import onnx

_LAST_NUMPY_TYPE = 15  # TensorProto.COMPLEX128; bfloat16 and the narrower types follow
_STRING = 8


def script(imports: str, helpers: list[Callable[..., Any] | str], body: list[str]) -> str:
    """The imports, the helpers' own source, and `run` made of the lines of `body` that are not empty."""
    run = "def run(model, feeds):\n" + textwrap.indent("\n".join(filter(None, body)), "    ")
    parts = [imports, *(each if isinstance(each, str) else plain_source(each) for each in helpers), run]
    return "\n\n\n".join(part.strip() for part in parts if part.strip()) + "\n"


def around(
    convert: Callable[..., Any],
    model: onnx.ModelProto | None,
    imports: str,
    options: str,
    *,
    first: Sequence[Callable[..., Any]] = (),
    helpers: Sequence[Callable[..., Any]] = (),
    narrows: Mapping[str, str] | None = None,
) -> str:
    """A script that calls the target's own `convert(model, feeds, *options, enter)`, so that the two agree.

    Each of `first` is called on the model and the feeds before that.
    """
    overridable = has_overridable(model)
    call = f"{convert.__name__}({', '.join(filter(None, ['model', 'feeds', options, 'lambda stage: None']))})"
    body = [
        "feeds = bake_overrides(model, feeds)"
        if overridable
        else "feeds = {value.name: feeds[value.name] for value in model.graph.input}",
        *(f"{step.__name__}(model, feeds)" for step in first),
        f"return {call}",
    ]
    parts: list[Any] = [*[bake_overrides] * overridable, *first, *helpers, convert]
    return with_widening(script(imports, parts, body), model, narrows or {})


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


def has_overridable(model: onnx.ModelProto | None) -> bool:
    if model is None:
        return True
    return bool({value.name for value in model.graph.input} & {t.name for t in model.graph.initializer})


def has_only_numbers(model: onnx.ModelProto | None) -> bool:
    """Whether every input and output is known to be a tensor of one of numpy's own numeric types."""
    if model is None:
        return False
    kinds = {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)}
    return all(0 < kind <= _LAST_NUMPY_TYPE and kind != _STRING for kind in kinds)
