"""Doing without a sequence whose items are known, as exporters write one for a list of tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import onnx

from onnxdbg.repairing.builder import Builder, NotApplicableError, require
from onnxdbg.repairing.facts import Facts
from onnxdbg.repairing.patch import Patch
from onnxdbg.repairing.rules.layout import take
from onnxdbg.repairing.rules.table import Level, Place, group_rule

MAKERS = ("SequenceConstruct", "SequenceEmpty", "SplitToSequence", "SequenceInsert", "SequenceErase")
READERS = ("SequenceAt", "SequenceLength", "ConcatFromSequence")


@group_rule("unpack-sequence", Level.EXPAND)
def without_sequences(place: Place) -> Iterator[Patch]:
    graph = place.facts.graph
    linked = {
        graph.position[n.name]
        for n in place.culprits
        if n.op_type in MAKERS + READERS and n.name in graph.position
    }
    pending = list(linked)
    while pending:
        at = pending.pop()
        near = graph.children(at) if graph.ops[at] in MAKERS else []
        near += [other for other in graph.parents(at) if graph.ops[other] in MAKERS]
        pending += set(near) - linked
        linked.update(near)
    try:
        require(
            linked
            and graph.outputs.keys().isdisjoint(graph.all_writes(a for a in linked if graph.ops[a] in MAKERS))
        )
        yield _unpacked(place.facts, [graph.nodes[at] for at in sorted(linked)])
    except NotApplicableError:
        return


def _unpacked(facts: Facts, nodes: list[onnx.NodeProto]) -> Patch:
    items: dict[str, list[str]] = {}
    patch = Patch("unpack-sequence", "Passes the items of a sequence as plain tensors.", {})
    for node in nodes:
        b = Builder(facts, node)
        if node.op_type in MAKERS:
            items[node.output[0]] = _items(b, items)
            for new in b.nodes:
                new.name = facts.new_name(f"{node.name}_{new.op_type}")
            part = Patch("", "", {node.name: b.nodes}, b.constants, b.assumptions)
        else:
            require(node.op_type in READERS and node.input[0] in items)
            part = b.finish("", "", _read(b, items[node.input[0]]))
        patch = patch.then(part, named=False)
    return patch


def _items(b: Builder, known: dict[str, list[str]]) -> list[str]:
    if b.op in ("SequenceConstruct", "SequenceEmpty"):
        return list(b.node.input)
    x = b.input(0)
    if b.op == "SplitToSequence":
        axis, sizes = b.axis(x), b.get("split")
        if sizes is None and not b.get("keepdims"):
            return [take(b, x, axis, place) for place in range(b.size(x, axis))]
        if not isinstance(sizes, list):
            sizes = [sizes or 1] * -(-b.size(x, axis) // (sizes or 1))
        return [
            b.slice(x, axis, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))
        ]
    require(x in known)
    items = list(known[x])
    if b.op == "SequenceInsert":
        items.insert(b.value(b.input(2)).item() if b.input(2) else len(items), b.input(1))
    else:
        del items[b.value(b.input(1)).item() if b.input(1) else -1]
    return items


def _read(b: Builder, items: list[str]) -> str:
    if b.op == "SequenceLength":
        return b.constant(len(items))
    if b.op == "SequenceAt":
        return items[b.value(b.input(1)).item()]
    axis = b.axis(b.result)
    return b.concat([b.unsqueeze(item, [axis]) for item in items] if b.get("new_axis") else items, axis)
