"""Keeping a converter from fusing or simplifying across a tensor, by a step that changes no value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

import onnx

from onnxdbg.repairing.builder import Builder, NotApplicableError
from onnxdbg.repairing.patch import Patch
from onnxdbg.repairing.rules.table import Level, Place, group_rule

MOST_SINGLE_EDGES = 3
# Optimisers remove an Identity, and adding 0 or multiplying by 1, before they fuse.
BARRIERS: dict[str, Callable[[Builder, str], str]] = {
    "Max(x, x)": lambda b, x: b.And(x, x) if b.dtype(x) == "bool" else b.Max(x, x),
    "Neg(Neg(x))": lambda b, x: b.Not(b.Not(x)) if b.dtype(x) == "bool" else b.Neg(b.Neg(x)),
    "Squeeze(Unsqueeze(x))": lambda b, x: b.Squeeze(b.unsqueeze(x, [0]), axes=[0]),
}


@group_rule("break-fusion", Level.BARRIER)
def break_fusion(place: Place) -> Iterator[Patch]:
    makers = {name: node.name for node in place.nodes for name in node.output if node.op_type != "Constant"}
    blamed = {node.name for node in place.culprits}
    edges = [
        (node, name)
        for node in place.nodes
        for name in dict.fromkeys(node.input)
        if name and name in makers and blamed & {node.name, makers[name]}
    ]
    # Arithmetic on sizes is not fused, and `fold` deals with it.
    edges = [edge for edge in edges if place.facts.knows(edge[1]) and not place.facts.value_needs[edge[1]]]
    edges.sort(key=lambda edge: not blamed >= {edge[0].name, makers[edge[1]]})
    for barrier in BARRIERS:
        for chosen in [*([edge] for edge in edges[:MOST_SINGLE_EDGES]), *([edges] if len(edges) > 1 else [])]:
            try:
                yield _with_barriers(place, barrier, chosen)
            except NotApplicableError:
                continue


def _with_barriers(place: Place, barrier: str, edges: Sequence[tuple[onnx.NodeProto, str]]) -> Patch:
    patches = []
    for node in place.nodes:
        if names := [name for reader, name in edges if reader is node]:
            b = Builder(place.facts, node)
            guarded = {name: BARRIERS[barrier](b, name) for name in names}
            patches.append(b.finish("break-fusion", "", b.again(*(guarded.get(n, n) for n in node.input))))
    description = f"Passes an operand through {barrier}, which changes no value but prevents a fusion."
    return replace(reduce(Patch.then, patches), description=description)
