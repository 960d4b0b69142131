"""Assembles the Python that reproducers embed."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx

_LAST_NUMPY_TYPE = 15  # TensorProto.COMPLEX128; bfloat16 and the narrower types follow
_STRING = 8


def script(imports: str, helpers: list[Callable[..., Any] | str], body: list[str]) -> str:
    """The imports, the helpers' own source, and `run` made of the lines of `body` that are not empty."""
    run = "def run(model, feeds):\n" + textwrap.indent("\n".join(filter(None, body)), "    ")
    parts = [imports, *(each if isinstance(each, str) else plain_source(each) for each in helpers), run]
    return "\n\n\n".join(part.strip() for part in parts if part.strip()) + "\n"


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
