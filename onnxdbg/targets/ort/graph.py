"""Relates the nodes of a model to those that onnxruntime's optimiser made of them."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from onnxdbg.targets.ort.installed import CPU

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

FOLDED = "folded"
_INT64 = 7
_SHAPE_READERS = {"Shape", "Size"}
_DROPPED_WHEN_IDLE = {"Identity", "Dropout", "Cast", "CastLike", "Expand"}
_LAYOUT_GLUE = {"Transpose", "Squeeze", "Unsqueeze", "QuantizeLinear", "DequantizeLinear"}
_SUFFIX = re.compile(r"(_token_\d+|/duplicated)$")


def replacements(source: GraphProto, optimised: GraphProto) -> dict[str, list[NodeProto]]:
    """For each source node, the optimised nodes that do its work: none if it was folded or removed.

    Tensors keep their names where nodes do not. So the optimised nodes between two surviving tensors stand
    for the source nodes between the same two.
    """
    from onnxdbg.graph.model import reads

    old = {name: node for node in source.node for name in node.output if name}
    new = {name: node for node in optimised.node for name in node.output if name}
    given = {value.name for value in source.input} - {tensor.name for tensor in source.initializer}
    kept = (old.keys() & new.keys()) | given

    varying = set(given)
    for node in source.node:
        survives = not kept.isdisjoint(node.output)
        if survives or (node.op_type not in _SHAPE_READERS and not varying.isdisjoint(reads(node))):
            varying.update(name for name in node.output if name)

    def between(start: NodeProto, producers: dict[str, NodeProto]) -> list[NodeProto]:
        nodes, seen = [start], set(start.output)
        for node in nodes:
            for name in reads(node):
                if name in producers and name not in kept and name not in seen:
                    seen.update(producers[name].output)
                    nodes.append(producers[name])
        return nodes[::-1]

    same = {(node.name, node.op_type): node for node in optimised.node}
    found = {node.name: [same[key]] for node in source.node if (key := (node.name, node.op_type)) in same}
    for node in reversed(source.node):  # of two equal nodes one is dropped, and its readers read the other
        for counterpart in found.get(node.name, ()):
            for before, after in zip(node.input, counterpart.input, strict=False):
                dropped = before in varying and before in old and before not in kept and after in kept
                if dropped and after in new and new[after].op_type == old[before].op_type:
                    found.setdefault(old[before].name, [new[after]])

    fused: dict[str, list[NodeProto]] = defaultdict(list)
    computed = {name: node for name, node in old.items() if name in varying and node.name not in found}
    for name in (name for name in new if name in old):
        group = between(new[name], new)
        for node in between(old[name], computed):
            if node.op_type not in _DROPPED_WHEN_IDLE or any(n.op_type == node.op_type for n in group):
                fused[node.name] += [each for each in group if each not in fused[node.name]]
    return {node.name: found.get(node.name) or fused[node.name] for node in source.node}


def assignments(session: Any) -> dict[tuple[str, str], str]:
    """(name, operator) -> provider, for the graph as it was when onnxruntime shared it out."""
    found: dict[tuple[str, str], str] = {}
    for part in session.get_provider_graph_assignment_info():
        for node in part.get_nodes():
            if found.get((node.name, node.op_type)) != CPU:
                found[node.name, node.op_type] = part.ep_name
    return found


def placement(
    source: GraphProto,
    replaced: dict[str, list[NodeProto]],
    assigned: dict[tuple[str, str], str],
    provider: str,
) -> dict[str, str]:
    """A node is on `provider` only if no part of it can have run on the CPU."""
    from onnxdbg.graph.model import walk

    parts = {
        node.name: [node] if (node.name, node.op_type) in assigned else replaced.get(node.name, [node])
        for node in source.node
    }
    known = {(each.name, each.op_type) for nodes in parts.values() for each in walk(nodes)}
    where: dict[tuple[str, str], set[str]] = defaultdict(set)
    strays = set()  # operators on the CPU that no name accounts for
    for (name, op_type), runs_on in assigned.items():
        while (name, op_type) not in known and _SUFFIX.search(name):  # a change of layout renames a node
            name = _SUFFIX.sub("", name)
        if (name, op_type) in known:
            where[name, op_type].add(assigned.get((name, op_type), runs_on))
        elif runs_on == CPU:
            strays.add(op_type)

    def providers(node: NodeProto) -> set[str]:
        if node.op_type == "Constant":
            return set()
        if (node.name, node.op_type) in where:
            return where[node.name, node.op_type]
        return {CPU if node.op_type in strays or strays - _LAYOUT_GLUE else provider}

    placed = {}
    for name, nodes in parts.items():
        used = set().union(*map(providers, walk(nodes)))
        placed[name] = CPU if CPU in used else provider if provider in used else min(used, default=FOLDED)
    return placed


def shape_arithmetic(graph: GraphProto) -> set[str]:
    """The nodes that read only shapes and constants, and so never see the model's data."""
    from onnxdbg.graph.model import reads

    constants = {tensor.name: tensor.data_type for tensor in graph.initializer}
    sizes = {name for name, kind in constants.items() if kind == _INT64}  # as a cut makes of a shape
    found = set()
    for node in graph.node:
        operands = reads(node)
        if node.op_type == "Constant" or (
            operands and all(name in constants and name not in sizes for name in operands)
        ):
            constants.update(dict.fromkeys(node.output, 0))
        elif node.op_type in _SHAPE_READERS or (
            operands and all(n in sizes or n in constants for n in operands)
        ):
            sizes.update(node.output)
            found.add(node.name)
    return found


def outer_quantization(graph: GraphProto) -> set[str]:
    """The nodes that quantize an input or dequantize an output."""
    inputs, outputs = ({value.name for value in values} for values in (graph.input, graph.output))
    return {
        node.name
        for node in graph.node
        if (node.op_type == "QuantizeLinear" and node.input[0] in inputs)
        or (node.op_type == "DequantizeLinear" and node.output[0] in outputs)
    }


def lowered(replaced: dict[str, list[NodeProto]]) -> dict[str, str]:
    sharers: dict[str, list[str]] = defaultdict(list)
    for name, nodes in replaced.items():
        for node in nodes[-1:]:
            sharers[node.name].append(name)
    told = {}
    for name, nodes in replaced.items():
        lines = [
            f"{', '.join(n.output)} = {n.domain + '.' if n.domain else ''}{n.op_type}({', '.join(n.input)})"
            for n in nodes
        ]
        if not nodes:
            lines = ["# folded to a constant, or removed"]
        elif others := [other for other in sharers[nodes[-1].name][:13] if other != name]:
            lines.append(f"# shared with {', '.join(others)}")
        told[name] = "\n".join(lines)
    return told
