"""What converters need done to a model, and read from their errors.

The first four functions are copied into reproducers, so they import what they use.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.worker.job import Job
from onnxdbg.worker.target import Target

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


def forget_symbols(model: onnx.ModelProto) -> None:
    """Once the inputs' shapes are fixed, leave the symbolic sizes of other tensors for the converter to work out."""
    for value in (*model.graph.value_info, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.HasField("dim_param") or dim.dim_value < 0:
                dim.Clear()


def keep_intermediates(model: onnx.ModelProto, feeds: Any) -> None:
    """Give a second reader to each intermediate that is an output, or the converter may fuse it away.

    A cut marks those. The outputs of the user's own model stay as they are, so that losing one is still found.
    """
    from onnx.helper import make_node

    read = {name for node in model.graph.node for name in node.input}
    for output in model.graph.output:
        if output.doc_string == "intermediate" and output.name in read:
            # MNN drops an Identity before it fuses, but not a Cast.
            ends = [output.name], [f"{output.name}/kept"]
            is_float = output.type.tensor_type.elem_type == 1
            model.graph.node.append(
                make_node("Cast", *ends, to=1) if is_float else make_node("Identity", *ends)
            )
            output.name += "/kept"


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


def numeric_inputs(job: Job, converter: str) -> dict[str, Any]:
    """The inputs in order, for a converter whose Python interface has only numpy's own numeric types."""
    from onnx import TensorProto

    feeds = tensor_inputs(job, converter)
    for value in (*(each for each in job.model.graph.input if each.name in feeds), *job.model.graph.output):
        kind, code = value.type.WhichOneof("value") or "tensor_type", value.type.tensor_type.elem_type
        if kind != "tensor_type" or code == TensorProto.STRING or code >= TensorProto.BFLOAT16:
            what = TensorProto.DataType.Name(code).lower() if code else kind.removesuffix("_type")
            raise NotImplementedError(
                f"{converter} does not support {what} values as inputs or outputs in Python ({value.name!r})"
            )
    return feeds


def try_options(target: Target, options: Any) -> None:
    """Refuse options with which nothing converts, so that no node is blamed for them."""
    import numpy as np

    model = tiny_model("(float[2] x) => (float[2] y) { y = Relu(x) }", 17, 8)
    try:
        target.run(Job(model, None, {"x": np.ones(2, np.float32)}, Path(), False, lambda _: None))
    except ImportError:
        raise
    except Exception as error:
        raise OnnxdbgError(
            f"The target {target.name!r} cannot run a model of one Relu with {options}: "
            f"{' '.join(str(error).split())[:400].rstrip('.')}. Check these options."
        ) from None


def tiny_model(body: str, opset: int = 13, ir_version: int = 7) -> onnx.ModelProto:
    from onnx.parser import parse_model

    return parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> probe {body}')


def one_line(error: BaseException) -> str:
    """The last thing that a converter's long message says."""
    return (str(error).strip("; \n").splitlines() or [type(error).__name__])[-1].strip().rstrip(".")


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
