"""Which shapes and values of a graph are the same for all input data, and under which assumptions.

A rule may write a size or a value into the model only if it is fixed in this sense. That a tensor happens to be
equal on all samples is never enough.
"""

from __future__ import annotations

import copy
import itertools
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.graph import ops
from onnxdbg.graph.edit import keep_only
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.model import Model, read_weights, reads, subgraphs, walk
from onnxdbg.graph.opset import STANDARD
from onnxdbg.graph.types import is_array, static_dims
from onnxdbg.inputs.assumptions import SEPARATOR, Assumption, has_shape, has_value, keeps_default

MOST_STEERING_ITEMS = 16
# Operator -> the inputs whose values decide the shape of its result. A Reduce operator has its axes at 1.
SHAPE_SLOTS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("ConstantOfShape", "HannWindow", "HammingWindow", "BlackmanWindow"), (0,)),
    **dict.fromkeys("Reshape Expand Tile Upsample Split TopK Squeeze Unsqueeze OneHot".split(), (1,)),
    **dict.fromkeys(("CenterCropPad", "AffineGrid", "SplitToSequence", "SequenceAt", "SequenceErase"), (1,)),
    **dict.fromkeys(("Col2Im", "DFT"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    **dict.fromkeys(("MaxUnpool", "SequenceInsert"), (2,)),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "MelWeightMatrix": (0, 1),
}
BRANCH_SLOTS = {"If": (0,), "Loop": (0, 1)}
SIZED_BY_DATA = ops.SIZED_BY_DATA | {"StringSplit", "StringNormalizer", "ImageDecoder"}


Needs = frozenset[Assumption] | None  # None: it depends on the data, whatever is assumed
NOTHING: frozenset[Assumption] = frozenset()


def combined(parts: Iterable[Needs]) -> Needs:
    found = NOTHING
    for part in parts:
        if part is None:
            return None
        found = found if part <= found else found | part
    return found


def shape_slots(node: onnx.NodeProto) -> Sequence[int]:
    return SHAPE_SLOTS.get(node.op_type, (1,) if node.op_type.startswith("Reduce") else ())


class Facts:
    """What must be assumed to know each tensor's value, shape or rank.

    `traces` holds every tensor, by sample. Only the inputs in `fix` may be assumed to keep their value.
    """

    def __init__(
        self, graph: Graph, traces: Sequence[Mapping[str, Stored]], fix: Collection[str] = ()
    ) -> None:
        self.fix = fix
        self.graph = graph
        self.traces = traces
        self.opset = graph.opset
        self.values: MutableMapping[str, Stored] = dict(traces[0])
        self.initializers: MutableMapping[str, onnx.TensorProto] = dict(graph.initializers)
        self.value_needs: MutableMapping[str, Needs] = {}
        self.shape_needs: MutableMapping[str, Needs] = {}
        self.rank_needs: MutableMapping[str, Needs] = {}
        self.used = {*graph.outputs, *(name for names in graph.reads for name in names)}
        self._inferred = _inferred(graph.model.proto)
        self._dims: MutableMapping[str, list[int | None] | None] = _declared_dims(self._inferred)
        self._taken = _all_names(graph.model.proto.graph)
        self._add_initializers(graph.initializers.values())
        if graph.model.proto.ir_version >= 4:  # before that, every initializer had to be listed as an input
            for name in graph.initializers.keys() & graph.inputs.keys():
                default, dims = frozenset([Assumption("default", name)]), static_dims(graph.inputs[name])
                shape = default if dims is None or None in dims else NOTHING
                self._set(name, default, shape, default if dims is None else NOTHING)
        for name in graph.inputs.keys() - graph.initializers.keys():
            self._add_input(name)
        self._add_nodes(graph.nodes)

    def learn(
        self,
        nodes: Sequence[onnx.NodeProto],
        constants: Iterable[onnx.TensorProto],
        values: Mapping[str, Stored],
    ) -> None:
        """Take in the new tensors of an edit. Those that it only computes anew keep their facts."""
        self.values.update({name: value for name, value in values.items() if name not in self.values})
        self._add_initializers(tensor for tensor in constants if tensor.name not in self.value_needs)
        self.used.update(name for node in nodes for name in reads(node) if name not in self.value_needs)
        self._add_nodes(nodes)

    def inside(self, container: str, attribute: str, values: Mapping[str, Stored]) -> Facts:
        """The facts in one body of a node, where `values` are some of its tensors in one pass."""
        typed = next(node for node in self._inferred.node if node.name == container)
        body = subgraphs(typed)[attribute]
        inner = copy.copy(self)
        inner.enter(body, values)
        return inner

    def enter(self, body: onnx.GraphProto, values: Mapping[str, Stored]) -> None:
        """Become the facts in `body`. What is added stays out of the facts that this is a copy of."""
        self._inferred, self._dims = body, ChainMap(_declared_dims(body), self._dims)
        self.values = ChainMap({n: v for n, v in values.items() if n not in self.values}, self.values)
        self.initializers = ChainMap({}, self.initializers)
        self.value_needs, self.shape_needs = ChainMap({}, self.value_needs), ChainMap({}, self.shape_needs)
        self.rank_needs = ChainMap({}, self.rank_needs)
        self.used = {*(value.name for value in body.output), *(n for node in body.node for n in reads(node))}
        self._add_initializers(body.initializer)
        for value in body.input:  # a carried value may change its shape from pass to pass
            self._set(value.name, None, None, NOTHING)
        self._add_nodes(body.node)

    def new_name(self, wanted: str) -> str:
        """A name that no node or tensor has."""
        names = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name

    def knows(self, name: str) -> bool:
        """Whether the tensor is an array that was seen."""
        return name in self.initializers or (name in self.values and is_array(self.values[name]))

    def is_data(self, name: str) -> bool:
        """Whether no assumption fixes the tensor's value."""
        return self.value_needs.get(name) is None

    def dtype(self, name: str) -> np.dtype:
        if name in self.initializers:
            return onnx.helper.tensor_dtype_to_np_dtype(self.initializers[name].data_type)
        dtype = self.values[name].dtype
        return np.dtype(object) if dtype == "string" else numpy_dtype(dtype)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.initializers[name].dims) if name in self.initializers else self.values[name].shape

    def array(self, name: str) -> Any:
        if name not in self.initializers:
            return self.values[name].read()
        holder = onnx.ModelProto(graph=onnx.GraphProto(initializer=[self.initializers[name]]))
        read_weights(holder, self.graph.model.weights)
        return onnx.numpy_helper.to_array(holder.graph.initializer[0])

    def size_needs(self, name: str, axis: int) -> Needs:
        dims = self._dims.get(name)
        static = dims is not None and self.knows(name) and len(dims) == len(self.shape(name))
        return NOTHING if dims and static and dims[axis] == self.shape(name)[axis] else self.shape_needs[name]

    def describe(self, assumptions: Iterable[Assumption]) -> str | None:
        """Such as `x is [1,3,48,160]`, or None for no assumption."""
        order = {name: place for place, name in enumerate(self.graph.inputs)}
        parts = []
        for kind, name in sorted(assumptions, key=lambda one: (order[one.input], one.kind)):
            if kind == "shape":
                parts.append(has_shape(name, self.shape(name)))
            elif kind == "value":
                parts.append(has_value(name, self.array(name)))
            else:
                parts.append(keeps_default(name))
        return SEPARATOR.join(parts) or None

    def _set(self, name: str, value: Needs, shape: Needs, rank: Needs) -> None:
        self.value_needs[name], self.shape_needs[name], self.rank_needs[name] = value, shape, rank

    def _add_initializers(self, tensors: Iterable[onnx.TensorProto]) -> None:
        for tensor in tensors:
            self.initializers[tensor.name] = tensor
            self._set(tensor.name, NOTHING, NOTHING, NOTHING)

    def _add_input(self, name: str) -> None:
        seen = [trace[name] for trace in self.traces if name in trace]
        if len(seen) < len(self.traces) or not all(map(is_array, seen)):
            self._set(name, None, None, NOTHING)
            return
        dims = static_dims(self.graph.inputs[name])
        shape: Needs = frozenset([Assumption("shape", name)]) if dims is None or None in dims else NOTHING
        if len({value.shape for value in seen}) > 1:
            shape = None
        value = shape if not seen[0].size else None
        if name in self.fix:
            value = combined([shape, frozenset([Assumption("value", name)])])
        self._set(name, value, shape, shape if dims is None else NOTHING)

    def steers(self, name: str) -> bool:
        """Whether a small input decides shapes or branches. A float one must do so directly, as a scale does."""
        graph, reached = self.graph, {name}
        for at, node in enumerate(graph.nodes):
            if reached.isdisjoint(graph.reads[at]) or node.op_type in ("Shape", "Size"):
                continue
            for inner in walk([node]):
                slots = (*shape_slots(inner), *BRANCH_SLOTS.get(inner.op_type, ()))
                if any(inner.input[slot] in reached for slot in slots if slot < len(inner.input)):
                    return self._is_small(name)
            others = (n for n in graph.reads[at] if n not in reached and graph.origin[n] == Origin.DATA)
            if all(map(self._is_small_integer, (name, *others))) and all(
                map(self._is_small, graph.writes[at])
            ):
                reached.update(graph.writes[at])
        return False

    def _is_small(self, name: str) -> bool:
        return self.knows(name) and len(self.shape(name)) < 2 and sum(self.shape(name)) <= MOST_STEERING_ITEMS

    def _is_small_integer(self, name: str) -> bool:
        return self._is_small(name) and self.dtype(name).kind in "iub"

    def _add_nodes(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            names = reads(node)
            value = self._value_of(node, names)
            shape = combined([*map(self.shape_needs.__getitem__, names), self._shaped_by(node, value)])
            rank = combined(map(self.rank_needs.__getitem__, names))
            squeezes_all = node.op_type == "Squeeze" and not node.attribute and len(names) == 1
            if squeezes_all or node.op_type == "If":
                rank = shape
            for name in node.output:
                if name and name not in self.value_needs:
                    self._add_result(name, value, shape, rank)

    def _add_result(self, name: str, value: Needs, shape: Needs, rank: Needs) -> None:
        if self.knows(name):
            dims = self._dims.get(name)
            if dims is not None and len(dims) == len(self.shape(name)):
                rank, shape = NOTHING, NOTHING if tuple(dims) == self.shape(name) else shape
            if value is None and 0 in self.shape(name):
                value = shape
        self._set(name, value, shape, rank)

    def _value_of(self, node: onnx.NodeProto, names: Sequence[str]) -> Needs:
        if self._may_be_random(node):
            return None
        if node.op_type == "Shape" and self.knows(node.input[0]):
            bounds = {attribute.name: attribute.i for attribute in node.attribute}
            axes = range(len(self.shape(node.input[0])))[bounds.get("start") : bounds.get("end")]
            sizes = (self.size_needs(node.input[0], axis) for axis in axes)
            return combined([self.rank_needs[node.input[0]], *sizes])
        if node.op_type in ("Shape", "Size", "EyeLike", "SequenceLength"):
            return self.shape_needs[node.input[0]]
        return combined(map(self.value_needs.__getitem__, names[:1] if node.op_type == "CastLike" else names))

    def _shaped_by(self, node: onnx.NodeProto, value: Needs) -> Needs:
        """What the shape of a node's results needs beyond the shapes of its operands."""
        if node.op_type == "If" and self.value_needs[node.input[0]] is not None:
            parts = [self.value_needs[node.input[0]]]
            for branch in subgraphs(node).values():
                (inner := copy.copy(self)).enter(branch, {})
                parts += (inner.shape_needs[result.name] for result in branch.output)
            return combined(parts)
        if node.op_type in SIZED_BY_DATA or node.domain not in STANDARD or subgraphs(node):
            return value
        given = (node.input[slot] for slot in shape_slots(node) if slot < len(node.input))
        return combined(self.value_needs[name] for name in given if name)

    def _may_be_random(self, node: onnx.NodeProto) -> bool:
        if node.name in self.graph.position and self.graph.position[node.name] in self.graph.random:
            return True
        return any(
            one.op_type in ops.RANDOM or (one.op_type == "Dropout" and len(one.input) > 2)
            for one in walk([node])
        )


def _inferred(proto: onnx.ModelProto) -> onnx.GraphProto:
    """From the inputs alone, since the shapes that a model declares for other tensors may be stale."""
    bare = Model(proto).with_weights()
    if bare.ir_version >= 4:  # a default value may be overridden, so no shape follows from it
        listed = {value.name for value in bare.graph.input}
        keep_only(bare.graph.initializer, lambda tensor: tensor.name not in listed)
    for graph in (bare.graph, *(body for node in walk(bare.graph.node) for body in subgraphs(node).values())):
        del graph.value_info[:]
        for value in (*graph.output, *(() if graph is bare.graph else graph.input)):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    try:
        return onnx.shape_inference.infer_shapes(bare, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return bare.graph


def _declared_dims(graph: onnx.GraphProto) -> dict[str, list[int | None] | None]:
    return {value.name: static_dims(value) for value in (*graph.output, *graph.value_info, *graph.input)}


def _all_names(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        names.update([node.name, *node.output])
        for body in subgraphs(node).values():
            names |= _all_names(body)
    return names
