"""One edit of a graph as data, and how it is applied."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import onnx

from onnxdbg.graph.model import Model, reads
from onnxdbg.repairing.facts import NOTHING, Assumption

IR_WITH_UNLISTED_INITIALIZERS = 4


@dataclass(frozen=True)
class Patch:
    """Nodes that take the place of others. A tensor that the rest of the graph reads keeps its name."""

    rule: str
    description: str
    replaced: dict[str, list[onnx.NodeProto]]  # by the name of the node that goes
    constants: dict[str, onnx.TensorProto] = field(default_factory=dict)
    assumptions: frozenset[Assumption] = NOTHING
    corrects: frozenset[tuple[str, str]] = (
        frozenset()
    )  # (node, kind) of faults that stay, and are made up for
    ranges: frozenset[str] = (
        frozenset()
    )  # such as `the input of Sin "n1" is within ±256`; beyond, it gives NaN

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        return [node for nodes in self.replaced.values() for node in nodes]

    @property
    def provided(self) -> set[str]:
        return {*self.constants, *(name for node in self.nodes for name in node.output if name)}

    def then(self, later: Patch, *, named: bool = True) -> Patch:
        """This edit, and another made to its result. One that only tidies up is not `named`."""
        own = {node.name for node in self.nodes}
        replaced = {
            name: [new for node in nodes for new in later.replaced.get(node.name, [node])]
            for name, nodes in self.replaced.items()
        }
        named = named and later.description not in self.description
        return Patch(
            f"{self.rule}+{later.rule}" if named and later.rule not in self.rule.split("+") else self.rule,
            f"{self.description} {later.description}" if named else self.description,
            replaced | {name: nodes for name, nodes in later.replaced.items() if name not in own},
            self.constants | later.constants,
            self.assumptions | later.assumptions,
            self.corrects | later.corrects,
            self.ranges | later.ranges,
        )


def patched(model: Model, patches: Collection[Patch]) -> tuple[Model, dict[str, str]]:
    """A copy with the patches applied, and what `apply` returns."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    proto.ir_version = max(proto.ir_version, IR_WITH_UNLISTED_INITIALIZERS)
    return Model(proto, model.weights), apply(proto.graph, patches)


def apply(graph: onnx.GraphProto, patches: Collection[Patch]) -> dict[str, str]:
    """In place. Nodes that only replaced ones needed go too; returns, for each of these, such a replaced node."""
    replaced = {name: nodes for patch in patches for name, nodes in patch.replaced.items()}
    constants = {name: tensor for patch in patches for name, tensor in patch.constants.items()}
    outputs = {value.name for value in graph.output}
    before = list(graph.node)
    was_read = {name for node in before for name in reads(node)}
    nodes, new = [], set[int]()
    for node in before:
        added = replaced.get(node.name, [node])
        if node.name in replaced:
            # Converters expect a node behind each output.
            folded = [name for name in node.output if name in outputs and name in constants]
            added = [*added, *(_constant_node(node, constants.pop(name)) for name in folded)]
            new.update(map(id, added))
        nodes += added
    uses = Counter([*outputs, *(name for node in nodes for name in reads(node))])
    kept = []
    for node in reversed(nodes):
        # A node that was never needed is none of our business.
        if any(uses[name] for name in node.output) or (
            id(node) not in new and was_read.isdisjoint(node.output)
        ):
            kept.append(node)
        else:
            uses.subtract(reads(node))
    kept.reverse()
    dropped = _owners(before, replaced, {id(node) for node in kept})
    listed, written = {value.name for value in graph.input}, {name for node in kept for name in node.output}
    tensors = [t for t in graph.initializer if uses[t.name] or t.name in listed or t.name not in was_read]
    tensors += [tensor for name, tensor in constants.items() if uses[name]]
    gone = {name for node in before for name in node.output} - written
    gone |= {tensor.name for tensor in graph.initializer} - {tensor.name for tensor in tensors}
    types = [value for value in graph.value_info if value.name not in gone]
    result = onnx.GraphProto(node=kept, initializer=tensors, value_info=types)
    del graph.node[:], graph.initializer[:], graph.value_info[:]
    graph.MergeFrom(result)
    return dropped


def _constant_node(folded: onnx.NodeProto, tensor: onnx.TensorProto) -> onnx.NodeProto:
    name = folded.name if tensor.name == folded.output[0] else f"{folded.name}_{tensor.name}"
    return onnx.helper.make_node("Constant", [], [tensor.name], name, value=tensor)


def _owners(before: list[onnx.NodeProto], replaced: Iterable[str], kept: set[int]) -> dict[str, str]:
    roots, needed_by, owners = set(replaced), dict[str, str](), {}
    for node in reversed(before):
        if node.name in roots:
            needed_by.update(dict.fromkeys(reads(node), node.name))
        elif id(node) not in kept:
            owners[node.name] = next(needed_by[name] for name in node.output if name in needed_by)
            needed_by.update(dict.fromkeys(reads(node), owners[node.name]))
    return owners
