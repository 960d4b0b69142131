"""A node of the original beside one of the rewrite: whether they do the same, and what was changed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from onnxdbg.base.thresholds import SMALLEST_HALF
from onnxdbg.graph.describe import attribute_texts
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import read_weights
from onnxdbg.graph.ops import default_attributes
from onnxdbg.measure.distance import SMALLEST_MASK
from onnxdbg.measure.precision import coarsest, is_float

FLOAT_TYPES = {getattr(onnx.TensorProto, name) for name in ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16")}


def is_constant(graph: Graph, name: str) -> bool:
    return name in graph.initializers or (
        name in graph.producer and graph.ops[graph.producer[name]] == "Constant"
    )


def constant(graph: Graph, name: str) -> Any:
    """The value of an initializer or of a Constant node, else None."""
    if name in graph.initializers:
        return graph.initializer_value(name)
    if not is_constant(graph, name):
        return None
    holder = onnx.ModelProto(graph=onnx.GraphProto(node=[graph.nodes[graph.producer[name]]]))
    read_weights(holder, graph.model.weights)
    for attribute in holder.graph.node[0].attribute:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return onnx.numpy_helper.to_array(value)
        return np.array(value, np.float32 if "float" in attribute.name else None)
    return None


def operand(graph: Graph, at: int, slot: int) -> str:
    inputs = graph.nodes[at].input
    return inputs[slot] if slot < len(inputs) else ""


def changes(ours: Graph, at: int, theirs: Graph, other: int, *, sure: bool = False) -> Iterator[str]:
    """Each attribute and constant in which two nodes of one operator differ by more than rounding.

    With `sure`, only float numbers, since an axis or a shape can be spelled in several ways.
    """
    before, after = _attributes(ours, at), _attributes(theirs, other)
    for name in sorted(before.keys() | after.keys()):
        if sure and not all(name in side and side[name].HasField("f") for side in (before, after)):
            continue
        if not _same(before.get(name), after.get(name)):
            old, new = (_text(side.get(name)) for side in (before, after))
            yield f"The attribute {name} is {new} in the rewrite, and was {old}."
    for name, their_name in zip(ours.nodes[at].input, theirs.nodes[other].input, strict=False):
        if not (is_constant(ours, name) and is_constant(theirs, their_name)):
            continue
        was, now = constant(ours, name), constant(theirs, their_name)
        if sure and not (was.shape == now.shape and is_float(was.dtype.name) and is_float(now.dtype.name)):
            continue
        if change := _constant_change(was, now):
            yield f'The constant "{name}" {change}.'


def alike(ours: Graph, at: int, theirs: Graph, other: int) -> bool:
    """The same operator with constants in the same places, whatever their values."""
    layouts = [
        (graph.ops[node], [is_constant(graph, name) for name in graph.nodes[node].input if name])
        for graph, node in ((ours, at), (theirs, other))
    ]
    return layouts[0] == layouts[1]


def unchanged(ours: Graph, at: int, theirs: Graph, other: int) -> bool:
    return alike(ours, at, theirs, other) and next(changes(ours, at, theirs, other), None) is None


def _attributes(graph: Graph, at: int) -> dict[str, onnx.AttributeProto]:
    """With defaults filled in, since rewriters spell some out and drop others."""
    node = graph.nodes[at]
    found = {} if node.domain else dict(default_attributes(node.op_type, graph.opset))
    for attribute in node.attribute:
        if attribute.type != onnx.AttributeProto.GRAPH:
            found[attribute.name] = attribute
    return found


def _same(before: onnx.AttributeProto | None, after: onnx.AttributeProto | None) -> bool:
    """But for a change of float type."""
    if before is None or after is None:
        return False
    if before.name in ("to", "dtype") and {before.i, after.i} <= FLOAT_TYPES:
        return True
    if not (before.t.data_type and after.t.data_type):
        return bool(onnx.helper.get_attribute_value(before) == onnx.helper.get_attribute_value(after))
    return not _constant_change(*(onnx.numpy_helper.to_array(a.t) for a in (before, after)))


def _text(attribute: onnx.AttributeProto | None) -> str:
    if attribute is None:
        return "not set"
    return attribute_texts(onnx.NodeProto(attribute=[attribute]))[attribute.name]


def _constant_change(before: np.ndarray, after: np.ndarray) -> str | None:
    if before.shape != after.shape:
        return f"has the shape {list(after.shape)} in the rewrite, and had {list(before.shape)}"
    differs = np.asarray(before != after)
    if differs.any() and is_float(before.dtype.name) and is_float(after.dtype.name):
        precision = coarsest([after.dtype.name])
        old, new = (array[differs].astype(np.float64) for array in (before, after))
        floor = SMALLEST_HALF if precision.name == "float16" else 0
        # Whether it is harmless to clamp a huge constant shows only in the node's results.
        with np.errstate(invalid="ignore"):
            clamped = (np.abs(old) > SMALLEST_MASK) & (new * np.sign(old) > SMALLEST_MASK) & bool(floor)
        differs[differs] = ~(np.isclose(new, old, 2 * precision.rounding, floor, equal_nan=True) | clamped)
    if not differs.any():
        return None
    if before.size <= 4:
        return f"is {after!s} in the rewrite, and was {before!s}"
    places = np.nonzero(differs)
    fixed = [str(index[0]) if (index == index[0]).all() else ":" for index in places]
    where = f", all within [{', '.join(fixed)}]" if set(fixed) != {":"} else ""
    return f"differs in {len(places[0]):,} of its {before.size:,} elements{where}"
