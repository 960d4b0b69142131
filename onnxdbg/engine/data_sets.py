"""Compares the `output_N.pb` files of ONNX's test layout with the outputs that the model gave."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import count, some
from onnxdbg.base.records import Tensor
from onnxdbg.base.writing import expand
from onnxdbg.engine.found import Found
from onnxdbg.graph import ops
from onnxdbg.inputs.signature import Input
from onnxdbg.inputs.tensor_files import read_proto
from onnxdbg.measure.distance import measure

# The files were computed elsewhere, so all of the model's rounding adds up. ONNX's own runner allows 1e-3.
MOST_ERROR, MOST_ERROR_IN_16_BITS = 1e-3, 5e-2


def compare_data_sets(found: Found, inputs: Any) -> tuple[list[str], list[str]]:
    """A note if the stored outputs are far from the reference's, which rules out a match; and any other notes."""
    folders, graph = _folders(inputs), found.model.proto.graph
    if len(folders) != len(found.sample_outputs):
        return [], []
    agreeing, differing, unread = 0, [], []
    for folder, tensors in zip(folders, found.sample_outputs, strict=True):
        for number, file in _numbered(folder, "output_", ".pb"):
            label = f"{file.parent.name}/{file.name}"
            try:
                tensor, stored = _read(file, number, graph, tensors)
            except OnnxdbgError as error:
                unread.append(f"{label} was not compared: {error}")
                continue
            if gap := _gap(stored, tensor.expected):
                sides = tensor.actual_dtype and not _gap(stored, tensor.actual)
                differing.append(
                    f'{label} ("{tensor.name}": {gap}{"; it agrees with the target" * bool(sides)})'
                )
            else:
                agreeing += 1
    reference = found.reference.name
    if not differing:
        agreement = f"The data set's output_N.pb ({count(agreeing, 'file')}) agree with {reference}."
        return [], [*unread, agreement] if agreeing else unread
    if any(step.op_type in ops.RANDOM for step in found.steps):
        return [], [
            *unread,
            f"The model is random, which may be why {reference} does not give {some(differing)}.",
        ]
    return [
        f"The data set's expected outputs differ from what {reference} gives: {some(differing)}. "
        "They may come from another model or other inputs, or from a framework whose export went wrong."
    ], unread


def has_expected_outputs(inputs: Any) -> bool:
    return any(_numbered(folder, "output_", ".pb") for folder in _folders(inputs))


def _folders(inputs: Any) -> list[Path | None]:
    """For each sample, its folder if it came from one."""
    if isinstance(inputs, (list, tuple)) and any(isinstance(item, (str, os.PathLike)) for item in inputs):
        return [folder for item in inputs for folder in _folders(item)]
    if not isinstance(inputs, (str, os.PathLike)) or not os.path.isdir(path := expand(inputs)):  # noqa: PTH112
        return [None]
    return [folder for _, folder in _numbered(path, "test_data_set_", "")] or [path.absolute()]


def _numbered(folder: Path | None, prefix: str, suffix: str) -> list[tuple[int, Path]]:
    paths = folder.glob(f"{prefix}*{suffix}") if folder else ()
    matches = ((re.fullmatch(rf"{prefix}(\d+){re.escape(suffix)}", path.name), path) for path in paths)
    return sorted((int(match[1]), path) for match, path in matches if match)


def _read(file: Path, number: int, graph: onnx.GraphProto, tensors: Sequence[Tensor]) -> tuple[Tensor, Any]:
    """The output that the file is for, by the name in it or else by its number, and its value."""
    if number >= len(graph.output):
        raise OnnxdbgError(f"the model has only {count(len(graph.output), 'output')}.")
    declared = graph.output[number]
    kind = declared.type.WhichOneof("value")
    slot = Input(declared.name, np.dtype(np.float32), None, kind == "sequence_type", kind == "optional_type")
    name, value = read_proto(file, slot)
    by_name = {tensor.name: tensor for tensor in tensors}
    tensor = by_name.get(name) or by_name.get(declared.name)
    if tensor is None or tensor.expected_dtype is None:
        raise OnnxdbgError("that output was not computed.")
    return tensor, value


def _gap(stored: Any, computed: Any) -> str | None:
    """How the two differ, if by more than rounding."""
    if isinstance(stored, np.ndarray) and isinstance(computed, np.ndarray):
        if stored.shape != computed.shape:
            return f"shape {list(stored.shape)} against {list(computed.shape)}"
        if stored.dtype != computed.dtype:
            return f"{stored.dtype.name} against {computed.dtype.name}"
    difference = measure(stored, computed)
    if difference is None:
        return "another type or shape"
    if difference.nonfinite:
        return f"NaN or infinity on one side only, in {count(difference.nonfinite, 'element')}"
    if difference.unequal:
        return f"{count(difference.unequal, 'unequal element')}"
    narrow = isinstance(stored, np.ndarray) and stored.dtype.itemsize <= 2
    far = difference.l2 > (MOST_ERROR_IN_16_BITS if narrow else MOST_ERROR)
    return f"relative error {difference.l2:.2g}" if far else None
