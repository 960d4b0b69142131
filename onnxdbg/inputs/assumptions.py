"""What a repaired model says that it assumes of its inputs, and the refusal of inputs that break it."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx

from onnxdbg.base.errors import OnnxdbgError

KEY = "onnxdbg.assumes"
SEPARATOR = "; "
MOST_WRITTEN_ITEMS = 16
SHAPE = re.compile(r"(?P<name>.*) is \[(?P<sizes>[\d,]*)\]", re.DOTALL)
VALUE = re.compile(r"(?P<name>.*) has the value (?P<value>.*)", re.DOTALL)
DEFAULT = re.compile(r"(?P<name>.*) keeps its default value", re.DOTALL)
Kind = Literal["shape", "value", "default"]
_KINDS: dict[re.Pattern[str], Kind] = {SHAPE: "shape", VALUE: "value", DEFAULT: "default"}


class Assumption(NamedTuple):
    """An input keeps the shape or the value that it has in the samples, or the default that the model gives it."""

    kind: Kind
    input: str


def has_shape(name: str, shape: Iterable[int]) -> str:
    return f"{name} is [{','.join(map(str, shape))}]"


def has_value(name: str, value: np.ndarray) -> str:
    return f"{name} has the value {_written(value)}"


def keeps_default(name: str) -> str:
    return f"{name} keeps its default value"


def split(text: str | None) -> list[str]:
    return text.split(SEPARATOR) if text else []


def stated(proto: onnx.ModelProto) -> list[str]:
    entries = (entry.value for entry in proto.metadata_props if entry.key == KEY)
    return list(dict.fromkeys(sentence for text in entries for sentence in split(text)))


def state(proto: onnx.ModelProto, sentences: Iterable[str]) -> None:
    """Add to what the model states already, in one entry."""
    merged = dict.fromkeys([*stated(proto), *sentences])
    others = [entry for entry in proto.metadata_props if entry.key != KEY]
    del proto.metadata_props[:]
    proto.metadata_props.extend(others)
    if merged:
        proto.metadata_props.add(key=KEY, value=SEPARATOR.join(merged))


def assumed(proto: onnx.ModelProto) -> frozenset[Assumption]:
    found = filter(None, map(_parse, stated(proto)))
    return frozenset(Assumption(_KINDS[one.re], one["name"]) for one in found)


def consequence(sentence: str, enforced: bool) -> str:
    """The assumption, and what the model does where it is broken. `enforced` says that other shapes were tried."""
    found = _parse(sentence)
    if found is None:
        return f"The model is right while {sentence}. Beyond that it gives NaN."
    if found.re is SHAPE:
        refusal = " The model refuses other shapes." if enforced else ""
        return f"The shape of {found['name']} is fixed at [{found['sizes']}].{refusal}"
    return f"{sentence}, and is no longer an input."


def check_sample(proto: onnx.ModelProto, sample: Mapping[str, Any]) -> None:
    """`sample` may hold values for inputs that the repair has removed."""
    for found in filter(None, map(_parse, stated(proto))):
        sentence, name = found[0], found["name"]
        if sample.get(name) is None:
            continue
        value = np.asarray(sample[name])
        if found.re is SHAPE:
            holds, given = has_shape(name, value.shape) == sentence, has_shape(name, value.shape)
        elif found.re is VALUE:
            holds, given = _is_written_as(value, found["value"]), has_value(name, value)
        else:
            holds, given = _is_default(proto, name, value), f"{name} is given"
        if not holds:
            raise OnnxdbgError(
                f"This model was repaired on the assumption that {sentence}, but here {given}. "
                "Give inputs that keep to it, or repair the original model for these inputs."
            )


def _parse(sentence: str) -> re.Match[str] | None:
    """None for a range, which is about a tensor inside the model."""
    return SHAPE.fullmatch(sentence) or VALUE.fullmatch(sentence) or DEFAULT.fullmatch(sentence)


def _written(value: np.ndarray) -> str:
    if value.size <= MOST_WRITTEN_ITEMS and value.dtype.kind not in "OUS":
        return str(value.tolist())
    return f"whose digest is {hashlib.sha256(str(value.tolist()).encode()).hexdigest()[:16]}"


def _is_written_as(value: np.ndarray, text: str) -> bool:
    """A Python float stands for the float32 that it would be fed as, and a list of one for its item."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        frozen = np.ravel(ast.literal_eval(text))
        if frozen.size == value.size and frozen.dtype.kind == "f":
            return bool(np.array_equal(frozen.astype(np.float32), value.ravel().astype(np.float32)))
        return frozen.tolist() == value.ravel().tolist()
    return text == _written(value)


def _is_default(proto: onnx.ModelProto, name: str, value: np.ndarray) -> bool:
    stored = (one for one in proto.graph.initializer if one.name == name and not one.external_data)
    return any(np.array_equal(onnx.numpy_helper.to_array(one), value) for one in stored)
