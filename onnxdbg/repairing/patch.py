"""One edit of a graph as data, and how it is applied."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import onnx

from onnxdbg.graph.edit import replace_nodes
from onnxdbg.graph.model import Model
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
    return replace_nodes(graph, replaced, constants)
