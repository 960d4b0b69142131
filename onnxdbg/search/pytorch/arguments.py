"""From the user's inputs to a call of the module and the ONNX feeds that go with it; and the same for outputs."""

from __future__ import annotations

import copy
import inspect
import os
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.workspace import Workspace
from onnxdbg.graph.model import Model
from onnxdbg.graph.source import metadata
from onnxdbg.inputs.samples import prepare_samples
from onnxdbg.inputs.signature import signature
from onnxdbg.search.pytorch.recording import Recording, TorchValue, to_numpy, to_torch

ORIGINAL_NAME = "pkg.torch.onnx.original_node_name"
_ARRAYS = (torch.Tensor, np.ndarray)


@dataclass
class Sample:
    """One call of the module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    fed: dict[str, Any]  # the leaves of the arguments that the ONNX model takes, by its names for them
    feeds: dict[str, Any]  # the same as arrays


@dataclass
class Program:
    """The user's reference as a module that can be watched, and how it is called."""

    module: torch.nn.Module
    parameters: inspect.Signature
    keywords: Collection[str] | None = None  # of a captured program, which takes only these by keyword

    @classmethod
    def of(cls, reference: Any) -> Program:
        module = getattr(reference, "_orig_mod", reference)  # what torch.compile wrapped
        if isinstance(module, torch.export.ExportedProgram):
            spec = module.call_spec.in_spec
            keywords = spec.unflatten([None] * spec.num_leaves)[1]
            parameters = inspect.signature(module.module().forward)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return cls(torch.export.unflatten(module), parameters, keywords)  # with its submodules back
        if isinstance(module, torch.jit.ScriptModule):
            # A copy, since its attributes live outside Python, where we could not put them back.
            return cls(copy.deepcopy(module).eval(), _script_parameters(module), ())
        keywords = () if isinstance(module, torch.fx.GraphModule) else None
        return cls(module, inspect.signature(module.forward), keywords)

    @property
    def is_captured(self) -> bool:
        """Whether it is a graph, which may have kept the mode that it was made in."""
        return self.keywords is not None


def _script_parameters(module: Any) -> inspect.Signature:
    if not hasattr(getattr(module, "forward", None), "schema"):
        raise OnnxdbgError(
            "The TorchScript module has no compiled forward(). Pass the module that was exported."
        )
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return inspect.Signature(
        [
            inspect.Parameter(
                re.sub(r"\W", "_", each.name),
                kind,
                default=each.default_value if each.has_default_value() else empty,
            )
            for each in module.forward.schema.arguments[1:]
        ]
    )


def samples_for(program: Program, model: Model, inputs: Any, notes: list[str], shapes: Any) -> list[Sample]:
    listed = isinstance(inputs, (list, tuple)) and len(inputs) > 0
    if inputs is None or all(
        isinstance(item, (str, os.PathLike)) for item in (inputs if listed else [inputs])
    ):
        given: Sequence[Any] = prepare_samples(model, inputs, notes, shapes)
    else:
        several = isinstance(inputs, list) and listed and all(isinstance(item, Mapping) for item in inputs)
        given = inputs if several else [inputs]
    return [_sample(program, model, each, notes, shapes) for each in given]


def _sample(program: Program, model: Model, inputs: Any, notes: list[str], shapes: Any) -> Sample:
    module, parameters = program.module, program.parameters
    names = [value.name for value in signature(model.proto.graph) if not value.has_default]
    try:
        bound = _bind(parameters, inputs, names)
    except TypeError as error:
        raise OnnxdbgError(
            f"The inputs do not fit forward{parameters} of the PyTorch module: {error}. "
            "Pass a tuple of its arguments, or a dict by their names."
        ) from None
    arguments: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        spread = parameters.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        arguments |= value if spread else {name: value}
    paths, structure = pytree.tree_flatten_with_path(arguments)
    leaves = [leaf for _, leaf in paths]
    places = _input_places(model, names, [_leaf_name(path) for path, _ in paths], leaves)
    arrays = {
        n: to_numpy(leaves[at]) if torch.is_tensor(leaves[at]) else leaves[at] for n, at in places.items()
    }
    (feeds,) = prepare_samples(model, arrays, notes, shapes)
    device = next((tensor.device for tensor in (*module.parameters(), *module.buffers())), "cpu")
    fitted = {at: feeds[name] for name, at in places.items()}
    for at, leaf in enumerate(leaves):
        # Both sides get the very same values, also where the ONNX model's dtype made them change.
        if isinstance(leaf, _ARRAYS) and not (isinstance(leaf, torch.Tensor) and leaf.is_complex()):
            tensor = to_torch(fitted.get(at, to_numpy(leaf) if torch.is_tensor(leaf) else leaf))
            leaves[at] = tensor.to(leaf.device if torch.is_tensor(leaf) else device)
    arguments = pytree.tree_unflatten(leaves, structure)
    for name, value in bound.arguments.items():
        spread = parameters.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        bound.arguments[name] = {key: arguments[key] for key in value} if spread else arguments[name]
    args, kwargs = bound.args, bound.kwargs
    if program.keywords:
        args = tuple(value for name, value in bound.arguments.items() if name not in program.keywords)
        kwargs = {name: bound.arguments[name] for name in program.keywords}
    elif (
        not program.is_captured
        and isinstance(inputs, Mapping)
        and inputs.keys() <= parameters.parameters.keys()
    ):
        args, kwargs = (), dict(bound.arguments)  # a decorator of forward() may look for a keyword
    return Sample(args, kwargs, {name: leaves[at] for name, at in places.items()}, feeds)


def _bind(parameters: inspect.Signature, inputs: Any, names: list[str]) -> inspect.BoundArguments:
    known = parameters.parameters
    if isinstance(inputs, Mapping):
        if inputs.keys() <= known.keys() or set(inputs) != set(names):
            return parameters.bind(**inputs)
        try:
            return (
                parameters.bind(**inputs)
                if known.keys() & inputs.keys()
                else _by_order(parameters, inputs, names)
            )
        except TypeError:
            return _by_order(parameters, inputs, names)
    args = tuple(inputs) if isinstance(inputs, (list, tuple)) else (inputs,)
    # As for torch.onnx.export, a dict at the end holds the keywords.
    if args and isinstance(args[-1], Mapping) and args[-1].keys() <= set(list(known)[len(args) - 1 :]):
        return parameters.bind(*args[:-1], **args[-1])
    return parameters.bind(*args)


def _by_order(
    parameters: inspect.Signature, inputs: Mapping[str, Any], names: list[str]
) -> inspect.BoundArguments:
    """For inputs under the ONNX model's own names."""
    return parameters.bind(*(inputs[name] for name in names))


def _leaf_name(path: Sequence[Any]) -> str:
    """As the exporter names an input: `x`, or `batch_mask` for the key "mask" of the argument `batch`."""
    return "_".join(str(getattr(key, "key", getattr(key, "idx", getattr(key, "name", key)))) for key in path)


def _input_places(model: Model, names: list[str], labels: list[str], leaves: list[Any]) -> dict[str, int]:
    """For each ONNX input, its place among the leaves of the arguments."""
    original = {
        value.name: metadata(value).get(ORIGINAL_NAME, value.name) for value in model.proto.graph.input
    }
    # The exporter writes names in lower case, which tells nothing where two arguments differ only in case.
    for spell in (str, str.lower):
        named = [(spell(label), at) for at, label in enumerate(labels) if leaves[at] is not None]
        by_label, wanted = dict(named), [spell(original[name]) for name in names]
        if len(by_label) == len(named) and len(by_label.keys() & wanted) == len(names):
            return {name: by_label[label] for name, label in zip(names, wanted, strict=True)}
    for kinds in (_ARRAYS, (*_ARRAYS, bool, int, float)):  # the legacy exporter makes inputs of numbers too
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, kinds)]
        if len(places) == len(names):
            return dict(zip(names, places, strict=True))
    given = [label for label, leaf in zip(labels, leaves, strict=True) if isinstance(leaf, _ARRAYS)]
    raise OnnxdbgError(
        f"The ONNX model takes {names}, but the PyTorch module was given the tensors {given}, so neither names "
        "nor positions pair them. Pass the arguments that it was exported with, or export it with input_names "
        "that are the names in its forward()."
    )


def output_values(model: Model, recording: Recording, workspace: Workspace) -> dict[str, TorchValue]:
    """The module's result for each ONNX output."""
    names = [output.name for output in model.proto.graph.output]
    tensors = [value for _, value in recording.outputs if value]
    keyed = {key: value for key, value in recording.outputs if value}
    if len(tensors) == len(names):
        return dict(zip(names, tensors, strict=True))
    if len(recording.outputs) == len(names):
        numbers = iter(recording.numbers)
        return {
            name: value or TorchValue(workspace.store({name: torch.tensor(next(numbers)).numpy()})[name])
            for name, (_, value) in zip(names, recording.outputs, strict=True)
        }
    if all(name in keyed for name in names):
        return {name: keyed[name] for name in names}
    raise OnnxdbgError(
        f"The PyTorch module returns {len(tensors)} tensors, but the ONNX model has {len(names)} outputs, {names}. "
        "Pass the very module that was exported, with any wrapper around it, and the same arguments."
    )
