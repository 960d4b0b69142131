"""What adapters do to a model and its inputs, in a run and in the same way in a reproducer.

The functions up to `without_maps` are copied into reproducers, so they import what they use.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import some
from onnxdbg.targets.log import captured_log
from onnxdbg.worker.code import script, with_widening
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.outcome import with_reasons
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    import onnx

_LAST_NUMPY_TYPE = 15  # TensorProto.COMPLEX128; bfloat16 and the narrower types follow
_STRING = 8
_BAKED = "values given for initializers written into the model"


def fix_shapes(model: onnx.ModelProto, feeds: dict[str, Any], symbolic: Any = None) -> dict[str, list[int]]:
    """Give dynamic inputs the shapes of their values, and return those. The `symbolic` axes of each stay, as -1."""
    fixed = {}
    for value in model.graph.input:
        if value.name in feeds and value.type.HasField("tensor_type"):
            tensor, kept = value.type.tensor_type, (symbolic or {}).get(value.name, ())
            shape = [-1 if axis in kept else size for axis, size in enumerate(feeds[value.name].shape)]
            declared = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
            if not tensor.HasField("shape") or declared != shape:
                names = dict(enumerate(dim.dim_param for dim in tensor.shape.dim))
                tensor.shape.Clear()
                for axis, size in enumerate(shape):
                    if size < 0:
                        tensor.shape.dim.add(dim_param=names.get(axis) or None)
                    else:
                        tensor.shape.dim.add(dim_value=size)
                fixed[value.name] = shape
    return fixed


def forget_symbols(model: onnx.ModelProto) -> str:
    """Leave the symbolic sizes of all tensors but the inputs for the converter to work out. Say so, if it had any."""
    values = (*model.graph.value_info, *model.graph.output)
    dims = [dim for value in values for dim in value.type.tensor_type.shape.dim]
    symbolic = [dim for dim in dims if dim.HasField("dim_param") or dim.dim_value < 0]
    for dim in symbolic:
        dim.Clear()
    return "symbolic sizes removed from outputs and value_info" if symbolic else ""


def make_static(model: onnx.ModelProto, feeds: dict[str, Any], symbolic: Any = None) -> None:
    """Fix the inputs' shapes. The symbols that then stand for nothing go too."""
    if fix_shapes(model, feeds, symbolic):
        forget_symbols(model)


def with_help(attempt: Callable[[], Any], remedies: list[Callable[[], str]], given: list[str]) -> Any:
    """Try the model as it is. Only while that fails, apply the next remedy, and add what it says to `given`."""
    left = iter(remedies)
    while True:
        try:
            return attempt()
        except Exception:
            if not (said := next(filter(None, (remedy() for remedy in left)), "")):
                raise
            given.append(said)


def keep_intermediates(model: onnx.ModelProto, feeds: Any) -> None:
    """Give a reader to each intermediate output that the converter may fuse away, or merge with an equal constant.

    A cut marks those. The outputs of the user's own model stay as they are, so that losing one is still found.
    """
    from onnx.helper import make_node

    at_risk = {name for node in model.graph.node for name in node.input or node.output}
    for output in model.graph.output:
        if output.doc_string == "intermediate" and output.name in at_risk:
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


def without_maps(value: Any) -> Any:
    """A map, as from ZipMap, becomes an array of its values in the order of its keys."""
    import numpy as np

    if isinstance(value, list):
        return [without_maps(item) for item in value]
    if isinstance(value, dict):
        array = np.array([value[key] for key in sorted(value)])
        return array.astype(np.float32) if array.dtype == np.float64 else array
    return value


def fix_shapes_with_note(job: Job, converter: str) -> None:
    job.fixed_shapes = fix_shapes(job.model, job.feeds, job.symbolic)
    if job.fixed_shapes:
        shapes = some(
            [f"{name} " + str(shape).replace("-1", "?") for name, shape in job.fixed_shapes.items()], 8
        )
        what = "The sizes that all samples share" if job.symbolic else "Dynamic shapes"
        job.notes.append(f"{what} were fixed from the inputs for {converter}: {shapes}.")


def fixing(step: Callable[..., Any], target: Target, model: onnx.ModelProto | None) -> list[Any]:
    """For `script_around`: `fix_shapes` or `make_static`, as far as the target's `dynamic` calls for it."""
    symbolic = target.symbolic_axes(model)
    return [] if target.dynamic else [partial(step, symbolic=symbolic) if symbolic else step]


def shapes_for_importer(job: Job, feeds: dict[str, Any]) -> dict[str, list[int]] | None:
    """For an importer that takes the shapes beside the model. Only the model itself can say that some are symbolic."""
    import onnx

    if job.symbolic:
        job.fixed_shapes = fix_shapes(job.model, feeds, job.symbolic)
        return None
    inputs = onnx.ModelProto(graph=onnx.GraphProto(input=job.model.graph.input))
    job.fixed_shapes = fix_shapes(inputs, feeds)
    return {name: list(value.shape) for name, value in feeds.items()}


def importer_shapes_code(target: Target, model: onnx.ModelProto | None) -> tuple[str, str, list[Any]]:
    """What `shapes_for_importer` does, for a script: a line, the importer's second argument, and the helpers."""
    if symbolic := target.symbolic_axes(model):
        return f"fix_shapes(model, feeds, symbolic={symbolic!r})", "", [fix_shapes]
    return "", "" if target.dynamic else "{name: list(x.shape) for name, x in feeds.items()}", []


def tensor_inputs(job: Job, converter: str) -> dict[str, Any]:
    feeds = bake_overrides(job.model, job.feeds)
    if _BAKED not in job.help and any(tensor.name in job.feeds for tensor in job.model.graph.initializer):
        job.help.append(_BAKED)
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
        with captured_log() as log, tempfile.TemporaryDirectory() as scratch:
            target.run(Job(model, None, {"x": np.ones(2, np.float32)}, Path(scratch)))
    except ImportError:
        raise
    except Exception as error:
        said = with_reasons(str(error), target.reasons_in_log, log[0])
        raise OnnxdbgError(
            f"The target {target.name!r} cannot run a model of one Relu with {options}: "
            f"{' '.join(said.split())[:400].rstrip('.')}. Check these options."
        ) from None


def tiny_model(body: str, opset: int = 13, ir_version: int = 7) -> onnx.ModelProto:
    from onnx.parser import parse_model

    return parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> probe {body}')


def in_order_of(feeds: dict[str, Any], converted: Converted) -> Converted:
    """`converted`, which then gets only the inputs that `feeds` has, and in its order."""
    names = list(feeds)
    return lambda given: converted({name: given[name] for name in names})


def script_around(
    convert: Callable[..., Any],
    model: onnx.ModelProto | None,
    imports: str,
    options: str,
    *,
    first: Sequence[Callable[..., Any]] = (),
    helpers: Sequence[Callable[..., Any]] = (),
    narrows: Mapping[str, str] | None = None,
) -> str:
    """A script that calls the adapter's own `convert(model, *options, enter)`, so that the two agree.

    Each of `first` is called on the model and the feeds before that. A `partial` adds its keywords.
    """
    binding, binders = input_binding(model)
    call = f"{convert.__name__}({', '.join(filter(None, ['model', options, 'lambda stage: None']))})"
    steps = [step if isinstance(step, partial) else partial(step) for step in first]
    body = [binding]
    for step in steps:
        keywords = "".join(f", {name}={value!r}" for name, value in step.keywords.items())
        body.append(f"{step.func.__name__}(model, feeds{keywords})")
    body.append(f"return {call}(feeds)")
    parts: list[Any] = [*binders, *(step.func for step in steps), *helpers, convert]
    return with_widening(script(imports, parts, body), model, narrows or {})


def input_binding(model: onnx.ModelProto | None) -> tuple[str, list[Any]]:
    """The line of a script that does what `tensor_inputs` does, and the functions that it calls."""
    if model is None or {value.name for value in model.graph.input} & {
        t.name for t in model.graph.initializer
    }:
        return "feeds = bake_overrides(model, feeds)", [bake_overrides]
    return "feeds = {value.name: feeds[value.name] for value in model.graph.input}", []


def has_only_numbers(model: onnx.ModelProto | None) -> bool:
    """Whether every input and output is known to be a tensor of one of numpy's own numeric types."""
    if model is None:
        return False
    kinds = {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)}
    return all(0 < kind <= _LAST_NUMPY_TYPE and kind != _STRING for kind in kinds)
