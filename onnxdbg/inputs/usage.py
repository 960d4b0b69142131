"""How a graph consumes its inputs, which is all that says what values make sense for them."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from onnxdbg.graph.model import subgraphs, walk
from onnxdbg.graph.types import static_dims
from onnxdbg.inputs.signature import Input

Dims = tuple[int | None, ...]

# Operators whose output has the axes of their first input.
KEEP_AXES = frozenset(
    {"Add", "Sub", "Mul", "Div", "Cast", "CastLike", "Identity", "Clip", "Relu", "Pad", "Resize"}
    | {
        "QuantizeLinear",
        "DequantizeLinear",
        "DynamicQuantizeLinear",
        "BatchNormalization",
        "LayerNormalization",
    }
    | {"Scaler", "Normalizer", "Imputer", "Binarizer"}
)
# Operators whose output holds the values of their first input.
KEEP_VALUES = frozenset(
    {"Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"}
    | {"Tile", "Slice", "Split", "Gather", "GatherElements", "GatherND", "Pad", "Abs", "ReduceMax", "Clip"}
)
# Those that pass on the values of any input.
MERGE_VALUES = frozenset({"Concat", "Where", "Min", "Max"})


@dataclass(frozen=True)
class Use:
    node: onnx.NodeProto
    slot: int
    offset: float = 0  # the constant that was added on the way

    @property
    def key(self) -> tuple[str, int]:
        return self.node.op_type, self.slot

    def attribute(self, name: str, default: Any) -> Any:
        given = (a for a in self.node.attribute if a.name == name and a.type and not a.ref_attr_name)
        return next(map(onnx.helper.get_attribute_value, given), default)


class Usage:
    def __init__(self, original: onnx.ModelProto, inputs: Sequence[Input]) -> None:
        self.inputs = inputs
        self._proto = onnx.ModelProto()
        self._proto.CopyFrom(original)
        if original.functions:
            with contextlib.suppress(Exception):  # without it, a call only hides how its inputs are used
                self._proto = onnx.inliner.inline_local_functions(self._proto)
        graph = self._proto.graph
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self._constants: dict[str, onnx.TensorProto] = {}
        for node in walk(graph.node):
            for slot, name in enumerate(node.input):
                self._readers[name].append((node, slot))
            if (
                node.op_type == "Constant"
                and node.output
                and node.attribute
                and node.attribute[0].HasField("t")
            ):
                self._constants[node.output[0]] = node.attribute[0].t
        self._constants.update((tensor.name, tensor) for g in _graphs(graph) for tensor in g.initializer)
        self._shapes: dict[str, Dims] = {name: tuple(t.dims) for name, t in self._constants.items()}
        # Declared shapes may be stale, and would then contradict any size that we try.
        graph.ClearField("value_info")
        graph.ClearField("output")

    def uses(self, name: str, through: Collection[str] = KEEP_VALUES | MERGE_VALUES) -> Iterator[Use]:
        """The nodes that read a tensor, directly or after operators in `through`, the nearest first."""
        queue, seen = [(name, 0.0)], {name}
        for current, offset in queue:
            for node, slot in self._readers.get(current, ()):
                yield Use(node, slot, offset)
                for onward, added in self._onward(node, slot, through):
                    if onward and onward not in seen:
                        seen.add(onward)
                        queue.append((onward, offset + added))

    def _onward(self, node: onnx.NodeProto, slot: int, through: Collection[str]) -> list[tuple[str, float]]:
        kind = node.op_type
        if kind in through and (slot == 0 or kind in MERGE_VALUES):
            return [] if (kind, slot) == ("Where", 0) else [(name, 0) for name in node.output]
        if (kind == "Add" or (kind, slot) == ("Sub", 0)) and len(node.input) == 2:
            added = self.scalar(node.input[1 - slot])
            return (
                [] if added is None else [(name, added if kind == "Add" else -added) for name in node.output]
            )
        if kind in ("Loop", "Scan") and (kind, slot) != ("Loop", 0):
            return [
                (value.name, 0) for body in subgraphs(node).values() for value in body.input[slot : slot + 1]
            ]
        return []

    def constant(self, name: str) -> np.ndarray | None:
        """None also for a large weight, which is on disk."""
        tensor = self._constants.get(name)
        if tensor is None or tensor.data_location == onnx.TensorProto.EXTERNAL:
            return None
        try:
            return onnx.numpy_helper.to_array(tensor)
        except (TypeError, ValueError):
            return None

    def scalar(self, name: str) -> float | None:
        array = self.constant(name)
        try:
            return None if array is None else float(array.item())
        except (TypeError, ValueError):
            return None

    def shape(self, node: onnx.NodeProto, slot: int = 0) -> Dims | None:
        return self._shapes.get(node.input[slot]) if slot < len(node.input) else None

    def size(self, node: onnx.NodeProto, slot: int, axis: int) -> int | None:
        dims = self.shape(node, slot)
        return dims[axis] if dims and -len(dims) <= axis < len(dims) else None

    def infer(self, shapes: Mapping[str, tuple[int, ...]], strict: bool) -> bool:
        """Work out the shapes that follow from those of the inputs. False if they contradict each other."""
        for value in self._proto.graph.input:
            if value.name in shapes and value.type.HasField("tensor_type"):
                element = value.type.tensor_type.elem_type
                value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, shapes[value.name]))
        try:
            inferred = onnx.shape_inference.infer_shapes(self._proto, strict_mode=strict, data_prop=True)
        except Exception:  # the C++ code raises several kinds
            return False
        for inner in _graphs(inferred.graph):
            for value in (*inner.input, *inner.value_info):
                if (dims := static_dims(value)) is not None:
                    self._shapes[value.name] = tuple(dims)
        return True


def _graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(inner for node in walk(graph.node) for inner in subgraphs(node).values())]
