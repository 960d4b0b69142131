"""Computing in another type that holds every value of the original one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import onnx

from onnxdbg.repairing.builder import Builder, NotApplicableError, require
from onnxdbg.repairing.facts import Facts
from onnxdbg.repairing.patch import Patch
from onnxdbg.repairing.rules.table import Level, Place, group_rule, node_rule

HALVES = ("float16", "bfloat16")
WIDER = {
    **dict.fromkeys(HALVES, "float32"),
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "int32"),
    **dict.fromkeys(("int32", "uint32"), "int64"),
}
# Operators whose result has another meaning in a wider type, or that name a type themselves.
TIED_TO_TYPE = "Cast CastLike BitCast BitShift BitwiseNot QuantizeLinear DequantizeLinear Constant".split()
# Operators that only pick or compare, so that small integers may pass through them as floats.
PICKING = """Abs ArgMax ArgMin Clip Equal Greater GreaterOrEqual Less LessOrEqual Max MaxPool Min ReduceMax ReduceMin
Relu Sign TopK Where"""


def in_type(b: Builder, inputs: Sequence[str], wider: dict[str, str]) -> list[str]:
    """The node with the operands that share its main type cast by `wider`, and its results cast back."""
    require(b.schema and inputs and b.op not in TIED_TO_TYPE and not b.op.startswith("QLinear"))
    assert b.schema
    formals = [b.schema.inputs[min(slot, len(b.schema.inputs) - 1)].type_str for slot in range(len(inputs))]
    main = int(b.op == "Where")
    narrow = b.dtype(inputs[main])
    require(narrow.name in wider)
    chosen = [
        name and (formal == formals[main] or (narrow.name in HALVES and b.dtype(name) == narrow))
        for name, formal in zip(inputs, formals, strict=True)
    ]
    results = b.again(
        *(b.cast(n, wider[narrow.name]) if yes else n for n, yes in zip(inputs, chosen, strict=True))
    )
    return [
        b.cast(new, narrow, always=True) if old and b.dtype(old) == narrow else new
        for old, new in zip(b.node.output, results, strict=True)
    ]


@group_rule("float32", Level.TYPE, ["nonfinite"])
def overflowing_stretch(place: Place) -> Iterator[Patch]:
    """From the culprits on, for as long as a result does not fit float16."""
    facts, graph = place.facts, place.facts.graph
    stretch = {graph.position[node.name] for node in place.culprits if node.name in graph.position}
    for at in range(min(stretch, default=len(graph)), len(graph)):
        if at in stretch and any(_overflows(facts, name) for name in graph.writes[at]):
            stretch.update(graph.children(at))
    try:
        require(stretch)
        yield _in_float32(facts, [graph.nodes[at] for at in sorted(stretch)])
    except NotApplicableError:
        return


@group_rule("float32", Level.PRECISION)
def group_in_float32(place: Place) -> Iterator[Patch]:
    try:
        require(len(place.culprits) > 1)
        yield _in_float32(place.facts, place.culprits)
    except NotApplicableError:
        return


@node_rule("widen", Level.PRECISION, None, "Computes {op} in a wider type.")
def widen(b: Builder, *inputs: str) -> list[str]:
    return in_type(b, inputs, WIDER)


@node_rule("widen", Level.PRECISION, PICKING, "Computes {op} in float32, which holds these integers exactly.")
def small_integers_as_floats(b: Builder, *inputs: str) -> list[str]:
    return in_type(b, inputs, dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "float32"))


def _overflows(facts: Facts, name: str) -> bool:
    halved = facts.knows(name) and facts.dtype(name) == np.float16
    return halved and any(not np.isfinite(t[name].read()).all() for t in facts.traces if name in t)


def _in_float32(facts: Facts, nodes: Sequence[onnx.NodeProto]) -> Patch:
    """Each node reads the float32 result of the one before it, so that nothing is rounded in between."""
    patches, wide = [], dict[str, str]()
    for node in nodes:
        b = Builder(facts, node)
        results = in_type(b, node.input, dict.fromkeys(HALVES, "float32"))
        for cast in b.nodes:
            if cast.op_type == "Cast" and cast.input[0] in wide:
                cast.CopyFrom(onnx.helper.make_node("Identity", [wide[cast.input[0]]], cast.output))
        patches.append(b.finish("float32", "", results))
        wide |= {
            one.output[0]: one.input[0]
            for one in b.nodes
            if one.op_type == "Cast" and one.output[0] in node.output
        }
    return replace(reduce(Patch.then, patches), description="Computes these nodes in float32.")
