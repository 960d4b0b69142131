"""Computing in advance what does not depend on the data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import onnx
from onnx import numpy_helper

from onnxdbg.graph.model import reads
from onnxdbg.repairing.builder import MOST_TABLE_ITEMS, Builder, Place, require
from onnxdbg.repairing.facts import NOTHING, Assumption, Facts, combined, shape_slots
from onnxdbg.repairing.patch import Patch

SMALL_ITEMS = 4096
FOLDED = "Replaces what does not depend on the data with its value."


def fold(facts: Facts, nodes: Iterable[onnx.NodeProto], description: str = FOLDED) -> Patch:
    """These nodes' results as constants. Each node must be `foldable`."""
    nodes = list(nodes)
    names = [name for node in nodes for name in node.output if name]
    needs = combined(facts.value_needs[name] for name in names)
    assert needs is not None
    constants = {name: numpy_helper.from_array(facts.array(name), name) for name in names}
    return Patch("fold", description, {node.name: [] for node in nodes}, constants, needs)


def foldable(facts: Facts, node: onnx.NodeProto, most: int = MOST_TABLE_ITEMS) -> bool:
    return all(
        facts.knows(name) and facts.value_needs[name] is not None and math.prod(facts.shape(name)) <= most
        for name in node.output
        if name
    )


def settled(
    facts: Facts, nodes: Sequence[onnx.NodeProto], assumed: frozenset[Assumption]
) -> list[onnx.NodeProto]:
    """The nodes that fold under these assumptions, except for those that would store a weight a second time."""

    def is_settled(node: onnx.NodeProto) -> bool:
        needs = combined(facts.value_needs[name] for name in node.output if name)
        if needs is None or not needs <= assumed or node.op_type == "DequantizeLinear":
            return False
        from_sizes = any(one.kind != "default" for one in needs)
        return foldable(facts, node, MOST_TABLE_ITEMS if from_sizes else SMALL_ITEMS)

    return list(filter(is_settled, nodes))


def fold_constants(place: Place) -> Iterator[Patch]:
    """The culprits or their operands first, then all of the case."""
    facts = place.facts
    blamed = {node.name for node in place.culprits}
    # Quantized weights stay as they are, unless decoding them is the fault.
    spared = [node for node in place.nodes if node.op_type == "DequantizeLinear" and blamed != {node.name}]
    fixed = [n for n in place.nodes if n.op_type != "Constant" and n not in spared and foldable(facts, n)]
    operands = {name for node in place.culprits for name in node.input}
    choices = [
        [node for node in fixed if node.name in blamed],
        [node for node in fixed if not operands.isdisjoint(node.output)],
        [node for node in fixed if all(facts.value_needs[name] == NOTHING for name in node.output if name)],
        fixed,
    ]
    for number, nodes in enumerate(choices):
        if nodes and nodes not in choices[:number]:
            yield fold(facts, nodes)


def fix_parameters(b: Builder, *inputs: str) -> list[str]:
    slots = [s for s in shape_slots(b.node) if b.input(s) and b.input(s) not in b.facts.graph.initializers]
    slots += [s for s in shape_slots(b.node) if b.input(s) in b.facts.graph.inputs and s not in slots]
    require(any(inputs[slot] in b.facts.graph.inputs for slot in slots))  # what a node computes, `fold` fixes
    return b.again(*(b.value(name) if slot in slots else name for slot, name in enumerate(inputs)))


def freeze_inputs(place: Place) -> Iterator[Patch]:
    """For a converter that is only right where an operand is a constant."""
    needs = [place.facts.value_needs[name] for node in place.nodes for name in reads(node)]
    frozen = [some for some in needs if some and any(one.kind == "value" for one in some)]
    if frozen:
        description = "Stores the value of an input that fix= names."
        yield Patch("freeze-input", description, {}, assumptions=NOTHING.union(*frozen))


def declare_sizes(place: Place) -> Iterator[Patch]:
    """For a converter that is only right on static shapes."""
    names = (name for node in place.nodes for name in node.input if name)
    needs = [place.facts.shape_needs[name] or NOTHING for name in names]
    if sizes := frozenset(one for some in needs for one in some if one.kind == "shape"):
        yield Patch("declare-sizes", "Declares the sizes of dynamic inputs.", {}, assumptions=sizes)


def drop_unused(b: Builder, *inputs: str) -> list[str]:
    wanted = [slot for slot in range(len(b.node.output)) if b.wants(slot)]
    if not wanted:
        return []
    count = wanted[-1] + 1
    require(b.schema and b.schema.min_output <= count < len(b.node.output) and len(b.schema.outputs) > 1)
    return b.emit(b.op, inputs, {one.name: one for one in b.node.attribute}, count)
