"""Giving every graph a topological order and unique node names."""

from __future__ import annotations

import heapq
from collections import ChainMap
from collections.abc import Sequence

import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.graph.model import subgraphs

Body = onnx.GraphProto | onnx.FunctionProto
GIVEN = -1  # the producer of an input or initializer
MEND = "The model is not valid ONNX: export it again, or mend the step that edited it."


def sort_and_name(proto: onnx.ModelProto) -> bool:
    """Work in place, and say whether any node moved."""
    moved: list[Body] = []
    _arrange(proto.graph, ChainMap(), "", moved)
    for function in proto.functions:
        _arrange(function, ChainMap(), f" in the function {function.name!r}", moved)
    return bool(moved)


def _arrange(body: Body, outer: ChainMap[str, int], where: str, moved: list[Body]) -> set[str]:
    """Returns the tensors that `body` takes from the graphs around it."""
    nodes = list(body.node)
    _name_nodes(nodes)
    producers = _producers(body, nodes, where)
    scope = outer.new_child(producers)
    captured: set[str] = set()
    parents: list[list[int]] = []
    for node in nodes:
        needed = [name for name in node.input if name]
        for key, graph in subgraphs(node).items():
            needed += _arrange(graph, scope, f" in the {key} of {node.name!r}{where}", moved)
        for name in needed:
            if name in producers:
                continue
            if name not in outer:
                raise OnnxdbgError(
                    f"Node {node.name!r} ({node.op_type}){where} reads {name!r}, which no node, input or "
                    f"initializer provides. {MEND}"
                )
            captured.add(name)
        parents.append([index for name in needed if (index := producers.get(name, GIVEN)) != GIVEN])
    for output in body.output:
        name = output if isinstance(output, str) else output.name
        if name not in scope:
            raise OnnxdbgError(f"Nothing produces the output {name!r}{where}. {MEND}")
        if name not in producers:
            captured.add(name)
    if any(parent >= index for index, some in enumerate(parents) for parent in some):
        order = _stable_order(nodes, parents, where)
        rank = {nodes[index].name: place for place, index in enumerate(order)}
        body.node.sort(key=lambda node: rank[node.name])
        moved.append(body)
    return captured


def _name_nodes(nodes: Sequence[onnx.NodeProto]) -> None:
    taken = {node.name for node in nodes}
    seen = {""}
    for position, node in enumerate(nodes):
        _require_text(node.name, node.op_type, node.domain, *node.output)
        if node.name in seen:
            name = f"{node.op_type}#{position}"
            while name in taken:
                name += "'"
            node.name = name
        seen.add(node.name)


def _require_text(*names: str | bytes) -> None:
    for name in names:
        if isinstance(name, bytes):  # how protobuf hands over what it cannot decode
            raise OnnxdbgError(f"The name {name!r} is not UTF-8. {MEND}")


def _producers(body: Body, nodes: Sequence[onnx.NodeProto], where: str) -> dict[str, int]:
    if isinstance(body, onnx.FunctionProto):
        groups = {"an input": list(body.input)}
    else:
        groups = {
            "an input": [value.name for value in body.input],
            "an initializer": [tensor.name for tensor in body.initializer],
        }
    producers: dict[str, int] = {}
    for noun, names in groups.items():
        _require_text(*names)
        seen: set[str] = set()
        for name in names:
            if name in seen:
                raise OnnxdbgError(f"The tensor {name!r}{where} is defined twice as {noun}. {MEND}")
            seen.add(name)
            producers[name] = GIVEN
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                first = producers[name]
                other = "as an input or initializer" if first == GIVEN else f"by {nodes[first].name!r}"
                raise OnnxdbgError(
                    f"The tensor {name!r}{where} is defined twice: {other} and by {node.name!r}. {MEND}"
                )
            producers[name] = index
    return producers


def _stable_order(nodes: Sequence[onnx.NodeProto], parents: list[list[int]], where: str) -> list[int]:
    children: list[list[int]] = [[] for _ in nodes]
    for index, some in enumerate(parents):
        for parent in some:
            children[parent].append(index)
    waiting = [len(some) for some in parents]
    ready = [index for index, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for child in children[order[-1]]:
            waiting[child] -= 1
            if not waiting[child]:
                heapq.heappush(ready, child)
    if len(order) == len(nodes):
        return order
    # Every node that is left has a parent that is left, so walking up must come round.
    index, visited = next(i for i, count in enumerate(waiting) if count), set()
    while index not in visited:
        visited.add(index)
        index = next(parent for parent in parents[index] if waiting[parent])
    node = nodes[index]
    raise OnnxdbgError(
        f"The graph has a cycle: node {node.name!r} ({node.op_type}){where} needs its own output. {MEND}"
    )
