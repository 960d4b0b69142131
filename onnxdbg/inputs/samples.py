"""From whatever a user calls inputs to samples that fit the model."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.writing import expand
from onnxdbg.graph.model import Model
from onnxdbg.inputs.assumptions import assumed, check_sample
from onnxdbg.inputs.files import read_samples
from onnxdbg.inputs.signature import Input, fit_value, signature
from onnxdbg.inputs.sizes import GivenShapes, read_shapes
from onnxdbg.inputs.tensor_files import read_tensor


def prepare_samples(model: Model, inputs: Any, notes: list[str], shapes: Any = None) -> list[dict[str, Any]]:
    """One dict for each sample, in the order of the graph's inputs.

    A value is an array (of str objects for strings), a list of arrays for a sequence, or None for an empty
    optional. An input that has an initializer is there only if it was given.
    """
    return list(each_sample(model, inputs, notes, shapes))


def each_sample(
    model: Model, inputs: Any, notes: list[str], shapes: Any = None, *, as_stream: bool = False
) -> Iterator[dict[str, Any]]:
    """As `prepare_samples`, read one at a time. In a stream, what a later sample leaves out is as in the first."""
    declared = signature(model.proto.graph)
    sizes = read_shapes(shapes, declared)
    if inputs is None:
        from onnxdbg.inputs.generate import generate_sample

        for index, one in enumerate(sizes):
            yield generate_sample(model, declared, one, [] if index else notes)
        return
    if len(sizes) > 1:
        raise OnnxdbgError(
            "A list of sizes in shapes= (--shape) generates samples, so leave out either that or the inputs."
        )
    remarks: list[str] = []
    given, first, index = _split_samples(inputs, declared, remarks), None, -1
    for index, sample in enumerate(given):
        try:
            named = _by_name(sample, declared)
            fitted = _fit_sample(model, {**first, **named} if first else named, declared, sizes[0], remarks)
        except OnnxdbgError as error:
            is_only = isinstance(given, list) and len(given) == 1
            raise OnnxdbgError(str(error) if is_only else f"Sample {index}: {error}") from None
        first = first or (fitted if as_stream else None)
        notes += [remark for remark in dict.fromkeys(remarks) if remark not in notes]
        remarks.clear()
        yield fitted
    if index < 0:
        raise OnnxdbgError("The inputs hold no sample. An iterator can be used only once, so make it again.")


def _split_samples(inputs: Any, declared: Sequence[Input], notes: list[str]) -> Iterable[Any]:
    """Several files are read only as their turn comes."""
    if isinstance(inputs, (str, os.PathLike)):
        return read_samples(expand(inputs), declared, notes)
    # A str in a list is a file's name, unless the model could take it as a value.
    takes_text = any(value.dtype == object for value in declared)
    whole = (Mapping, os.PathLike) if takes_text else (Mapping, os.PathLike, str)
    is_listed = (
        isinstance(inputs, (list, tuple)) and inputs and all(isinstance(item, whole) for item in inputs)
    )
    if is_listed and len(inputs) == 1:
        return _split_samples(inputs[0], declared, notes)
    if is_listed or _yields_samples(inputs):
        return (
            sample
            for item in inputs
            for sample in (_split_samples(item, declared, notes) if isinstance(item, whole) else [item])
        )
    return [inputs]


def _yields_samples(inputs: Any) -> bool:
    """As a generator or a data loader does, and unlike anything that numpy can make one array of."""
    if isinstance(inputs, Iterator):
        return True
    return isinstance(inputs, Iterable) and not any(
        hasattr(inputs, name) for name in ("__getitem__", "__array__")
    )


def _by_name(sample: Any, declared: Sequence[Input]) -> Mapping[Any, Any]:
    if isinstance(sample, Mapping):
        return sample
    fed = [value for value in declared if not value.has_default]
    required = [value for value in fed if not value.optional]
    is_list = isinstance(sample, (list, tuple))
    items = sample if is_list else [sample]
    for choice in (fed, declared, required):
        if len(choice) == len(items):
            return {value.name: item for value, item in zip(choice, items, strict=True)}
    came = (
        f"a list of {len(items)} came, which is read as one item for each input"
        if is_list
        else "one value came"
    )
    raise OnnxdbgError(f"The model takes {_listing(fed)}, but {came}. Pass a dict by name.")


def _fit_sample(
    model: Model, given: Mapping[Any, Any], declared: Sequence[Input], sizes: GivenShapes, notes: list[str]
) -> dict[str, Any]:
    missing = [v for v in declared if v.name not in given and not v.has_default and not v.optional]
    if missing:
        came = ", ".join(map(repr, given)) or "nothing"
        raise OnnxdbgError(f"Missing {_listing(missing)}; got {came}. Pass a value under each input's name.")
    names = {value.name for value in declared}
    if extra := [repr(name) for name in given if name not in names]:
        notes.append(f"Ignored {', '.join(extra)}: the model has no such input.")
    sample = {}
    for value in declared:
        try:
            item = given.get(value.name)
        except ValueError as error:  # a lazy mapping, such as numpy's for an .npz file
            raise OnnxdbgError(f"Cannot read the input {value.name!r}: {error}") from None
        if isinstance(item, os.PathLike) or (isinstance(item, str) and value.dtype != object):
            item = read_tensor(expand(item), sizes.applied(value), notes)
        check_sample(model.proto, {value.name: item})
        if item is not None or not value.has_default:
            sample[value.name] = fit_value(item, value, notes)
            sizes.check(value, sample[value.name])
    check_sample(model.proto, _for_removed_inputs(given, {name for _, name in assumed(model.proto)} - names))
    _note_conflicts(sample, declared, notes)
    return sample


def _for_removed_inputs(given: Mapping[Any, Any], removed: Collection[str]) -> dict[str, Any]:
    """What is still given for inputs that a repair has frozen. A folder gives it under its file's name."""
    values = {}
    for name in removed:
        item = given.get(name, given.get(f"{name}.npy"))
        is_file = isinstance(item, (str, os.PathLike))
        values[name] = (
            read_tensor(expand(item), Input(name, np.dtype(np.float32), None), []) if is_file else item
        )
    return values


def _note_conflicts(sample: Mapping[str, Any], declared: Sequence[Input], notes: list[str]) -> None:
    """Not a refusal: exporters reuse names carelessly, and onnxruntime runs such models."""
    first: dict[str, tuple[int, str]] = {}
    for value in declared:
        array = sample.get(value.name)
        if not isinstance(array, np.ndarray) or value.dims is None:
            continue
        for symbol, size in zip(value.dims, array.shape, strict=True):
            if isinstance(symbol, str):
                other_size, other = first.setdefault(symbol, (size, value.name))
                if other_size != size:
                    notes.append(
                        f"The dimension {symbol!r} is {other_size} in the input {other!r} but {size} in "
                        f"{value.name!r}. A converter may rely on their being equal."
                    )


def _listing(values: Sequence[Input]) -> str:
    if not values:
        return "no inputs"
    named = ", ".join(f"{value.name!r} ({value})" for value in values)
    return f"the input {named}" if len(values) == 1 else f"{len(values)} inputs, {named}"
