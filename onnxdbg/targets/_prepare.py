"""What converters need done to a model, and read from their errors.

`fix_shapes` and `bake_overrides` are copied into reproducers, so they import what they use.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from onnxdbg.runner.job import Job

if TYPE_CHECKING:
    import onnx

# How onnxruntime and OpenVINO name a node, or one of its outputs.
_NAMED = re.compile(
    r"Name:'(.+?)' Status|node with name '(.+?)'|Node \((.+?)\) Op|<Node\(\w+\): (.+?)>|in node \((.+?)\)"
    r"|Node:(\S+)|with friendly_name '(.+?)'"
)
# Relay puts its C++ stack before the message, and OpenVINO each place that passed the error on.
_NOISE = re.compile(
    r"^Traceback \(most recent call last\):\n(?: .*\n)+|^Exception from src/\S+:\n"
    r"|^Check 'false' failed at \S+:\n",
    re.MULTILINE,
)
_REFUSED_OPERATORS = re.compile(
    r"(?:not supported for frontend ONNX|No conversion rule found for operations): (.+)"
)


def fix_shapes(model: onnx.ModelProto, feeds: dict[str, Any]) -> dict[str, list[int]]:
    """Give dynamic inputs the shapes of their values, and return those."""
    fixed = {}
    for value in model.graph.input:
        if value.name in feeds and value.type.HasField("tensor_type"):
            tensor, shape = value.type.tensor_type, list(feeds[value.name].shape)
            if not tensor.HasField("shape") or [dim.dim_value for dim in tensor.shape.dim] != shape:
                tensor.shape.Clear()
                for size in shape:
                    tensor.shape.dim.add(dim_value=size)
                fixed[value.name] = shape
    return fixed


def bake_overrides(model: onnx.ModelProto, feeds: dict[str, Any]) -> dict[str, Any]:
    """Write the values given for initializers into the model, and return the other inputs in order."""
    from onnx import numpy_helper

    for tensor in model.graph.initializer:
        if tensor.name in feeds:
            tensor.CopyFrom(numpy_helper.from_array(feeds[tensor.name], tensor.name))
    constant = {tensor.name for tensor in model.graph.initializer}
    return {value.name: feeds.get(value.name) for value in model.graph.input if value.name not in constant}


def fix_shapes_with_note(job: Job, converter: str) -> None:
    if fixed := fix_shapes(job.model, job.feeds):
        shapes = ", ".join(f"{name} {shape}" for name, shape in fixed.items())
        job.notes.append(f"Dynamic shapes were fixed from the inputs for {converter}: {shapes}.")


def tensor_inputs(job: Job, converter: str) -> dict[str, Any]:
    feeds = bake_overrides(job.model, job.feeds)
    for name, value in feeds.items():
        if value is None or isinstance(value, list):
            kind = "an empty optional" if value is None else "a sequence"
            raise NotImplementedError(f"{converter} does not support {kind} as an input ({name!r})")
    return feeds


def tiny_model(body: str, opset: int = 13, ir_version: int = 7) -> onnx.ModelProto:
    from onnx.parser import parse_model

    return parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> probe {body}')


def one_line(error: BaseException) -> str:
    """The last thing that a converter's long message says."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip().rstrip(".")


@contextlib.contextmanager
def stage(job: Job, name: str) -> Iterator[None]:
    """Enter a stage. If it fails, trim the message; a node that it names is the hint."""
    job.enter(name)
    try:
        yield
    except Exception as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            message = _NOISE.sub("", error.args[0]).strip().removeprefix(f"{type(error).__name__}: ")
            error.args = (message or error.args[0],)
        if node := named_node(job.model, str(error)):
            job.enter(name, node)
        raise


def named_node(model: onnx.ModelProto, message: str) -> str | None:
    owners = {output: node.name for node in model.graph.node for output in node.output}
    owners.update((node.name, node.name) for node in model.graph.node)
    for match in _NAMED.finditer(message):
        if (name := match[match.lastindex or 0]) in owners:
            return owners[name]
    if refused := _REFUSED_OPERATORS.search(message):
        op_types = set(re.findall(r"\w+", refused[1]))
        return next((node.name for node in model.graph.node if node.op_type in op_types), None)
    return None
