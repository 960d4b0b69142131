"""A model's top-level graph with its links, where a node is its position in sorted order."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from onnxdbg.graph import ops
from onnxdbg.graph.model import Model, external_bytes, read_weights, reads, subgraphs
from onnxdbg.graph.opset import standard_opset


class Origin(IntEnum):
    """What a tensor derives from. A converter knows the first two before any data arrives."""

    CONSTANT = 0
    SHAPE = 1
    DATA = 2


class Graph:
    """Tensors go by their names, and nodes by their positions, which the code calls `at`."""

    def __init__(self, model: Model, fed: Collection[str]) -> None:
        graph = model.proto.graph
        self.model = model
        self.nodes = list(graph.node)
        self.names = [node.name for node in self.nodes]
        self.ops = [node.op_type for node in self.nodes]
        self.reads = [reads(node) for node in self.nodes]
        self.writes = [[name for name in node.output if name] for node in self.nodes]
        self.initializers = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in fed}
        self.inputs = {value.name: value for value in graph.input}
        self.outputs = {value.name: value for value in graph.output}
        self.value_info = {value.name: value for value in graph.value_info}
        self.functions = {(f.domain, f.name, f.overload): f for f in model.proto.functions}
        self.position = {name: at for at, name in enumerate(self.names)}
        self.producer = {name: at for at, names in enumerate(self.writes) for name in names}
        self.consumers: dict[str, list[int]] = defaultdict(list)
        for at, names in enumerate(self.reads):
            for name in names:
                self.consumers[name].append(at)
        self.random = [at for at, node in enumerate(self.nodes) if self.is_random(node)]
        self.origin = self._origins(fed)

    def __len__(self) -> int:
        return len(self.nodes)

    @cached_property
    def opset(self) -> int:
        return standard_opset(self.model.proto.opset_import)

    @cached_property
    def unused(self) -> set[int]:
        """The nodes on which no output depends."""
        return set(range(len(self))).difference(self.producers_of(self.outputs))

    def ancestors(self, at: int, among: Collection[int]) -> list[int]:
        """The node and all of `among` that it depends on."""
        inside, found, pending = set(among), {at}, [at]
        while pending:
            fresh = inside.intersection(self.parents(pending.pop())) - found
            found |= fresh
            pending += fresh
        return sorted(found)

    def downstream(self, sources: Iterable[int], among: Iterable[int]) -> list[int]:
        """Those of `among` that depend on `sources`, without these."""
        first = set(sources)
        reached = set(first)
        for at in sorted(among):
            if not reached.isdisjoint(self.parents(at)):
                reached.add(at)
        return sorted(reached - first)

    def producers_of(self, names: Iterable[str], stop: Collection[str] = ()) -> tuple[int, ...]:
        """The nodes that compute these tensors from those in `stop`, in order."""
        found = {self.producer[name] for name in names if name in self.producer}
        pending = list(found)
        while pending:
            for name in self.reads[pending.pop()]:
                if name in self.producer and name not in stop and self.producer[name] not in found:
                    found.add(self.producer[name])
                    pending.append(self.producer[name])
        return tuple(sorted(found))

    def named(self, nodes: Iterable[int]) -> list[tuple[str, str]]:
        return [(self.names[at], self.ops[at]) for at in nodes]

    def labels(self, nodes: Sequence[int], most: int = 5) -> str:
        rest = f" and {len(nodes) - most} more" if len(nodes) > most else ""
        return ", ".join(map(self.label, nodes[:most])) + rest

    def label(self, at: int) -> str:
        return f"{self.names[at]} ({self.ops[at]})"

    def function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload)) if self.functions else None

    def is_container(self, at: int) -> bool:
        return bool(subgraphs(self.nodes[at]) or self.function(self.nodes[at]))

    def attribute(self, at: int, name: str, default: Any = None) -> Any:
        for attribute in self.nodes[at].attribute:
            if attribute.name == name:
                return onnx.helper.get_attribute_value(attribute)
        return default

    def initializer_value(self, name: str) -> Any:
        holder = onnx.ModelProto(graph=onnx.GraphProto(initializer=[self.initializers[name]]))
        read_weights(holder, self.model.weights)
        return onnx.numpy_helper.to_array(holder.graph.initializer[0])

    def operand(self, at: int, slot: int) -> str:
        """The name of a node's input, or "" if it is not given."""
        inputs = self.nodes[at].input
        return inputs[slot] if slot < len(inputs) else ""

    def is_constant(self, name: str) -> bool:
        return name in self.initializers or (
            name in self.producer and self.ops[self.producer[name]] == "Constant"
        )

    def constant(self, name: str) -> Any:
        """The value of an initializer or of a Constant node, else None."""
        if name in self.initializers:
            return self.initializer_value(name)
        if not self.is_constant(name):
            return None
        holder = onnx.ModelProto(graph=onnx.GraphProto(node=[self.nodes[self.producer[name]]]))
        read_weights(holder, self.model.weights)
        for attribute in holder.graph.node[0].attribute:
            value = onnx.helper.get_attribute_value(attribute)
            if isinstance(value, onnx.TensorProto):
                return onnx.numpy_helper.to_array(value)
            return np.array(value, np.float32 if "float" in attribute.name else None)
        return None

    def weight_bytes(self, at: int) -> int:
        """Of the large weights that the node reads."""
        return external_bytes(self.initializers[name] for name in self.reads[at] if name in self.initializers)

    def node_origin(self, at: int) -> Origin:
        return max((self.origin[name] for name in self.writes[at]), default=Origin.DATA)

    def without_constants(self, nodes: Iterable[int]) -> list[int]:
        return [at for at in nodes if self.ops[at] != "Constant"]

    def on_data(self, nodes: Iterable[int]) -> list[int]:
        """Those that work on data, and not only on constants and shapes."""
        return [at for at in nodes if self.node_origin(at) == Origin.DATA]

    def main_nodes(self, nodes: Iterable[int]) -> list[int]:
        """The nodes to name for a group: those on data; failing that, all but the Constants; failing that, all."""
        nodes = list(nodes)
        return self.on_data(nodes) or self.without_constants(nodes) or nodes

    def parents(self, at: int) -> list[int]:
        return [self.producer[name] for name in self.reads[at] if name in self.producer]

    def children(self, at: int) -> list[int]:
        return [child for name in self.writes[at] for child in self.consumers.get(name, ())]

    def all_writes(self, nodes: Iterable[int]) -> list[str]:
        return [name for at in nodes for name in self.writes[at]]

    def boundary(self, nodes: Collection[int]) -> list[str]:
        """What the rest of the model sees of these nodes. Exposing no more than this lets fusions survive."""
        inside = set(nodes)
        seen = [
            name
            for name in self.all_writes(nodes)
            if name in self.outputs or not inside.issuperset(self.consumers.get(name, ()))
        ]
        return seen or [name for name in self.all_writes(nodes) if not self.consumers.get(name)]

    def nearest(self, anchor: int, among: Iterable[int]) -> list[int]:
        """`among` without the anchor, by distance from it. Upstream counts as nearer; the unlinked come last."""
        remaining = set(among)
        remaining.add(anchor)
        order: list[int] = []
        shared: set[str] = set()
        frontier = [(0, -anchor)]
        while frontier:
            distance, negated = heapq.heappop(frontier)
            if (at := -negated) not in remaining:
                continue
            remaining.remove(at)
            order.append(at)
            links = [(1, other) for other in self.parents(at)] + [(4, other) for other in self.children(at)]
            for name in self.reads[at]:
                if name not in shared and self.origin[name] == Origin.DATA:
                    shared.add(name)
                    links += [(5, other) for other in self.consumers[name]]
            for length, other in links:
                if other in remaining:
                    heapq.heappush(frontier, (distance + length, -other))
        return order[1:] + sorted(remaining, key=lambda at: abs(at - anchor))

    def _origins(self, fed: Collection[str]) -> dict[str, Origin]:
        origin = dict.fromkeys(self.initializers, Origin.CONSTANT) | dict.fromkeys(fed, Origin.DATA)
        random = set(self.random)
        for at, op in enumerate(self.ops):
            source = max((origin[name] for name in self.reads[at]), default=Origin.CONSTANT)
            if at in random:
                source = Origin.DATA
            elif op in ("Shape", "Size"):
                source = min(source, Origin.SHAPE)
            origin.update(dict.fromkeys(self.writes[at], source))
        return origin

    def is_random(self, node: onnx.NodeProto) -> bool:
        if node.op_type == "Dropout":
            return len(node.input) > 2 and bool(node.input[2]) and self._may_be_true(node.input[2])
        if function := self.function(node):
            return any(map(self.is_random, function.node))
        inner = (child for graph in subgraphs(node).values() for child in graph.node)
        return node.op_type in ops.RANDOM or any(map(self.is_random, inner))

    def _may_be_true(self, name: str) -> bool:
        value = self.constant(name)
        return value is None or bool(value.any())
