"""Changes to a graph, made in place: renaming tensors, adding and replacing nodes, and dropping dead ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxdbg.graph.model import reads, subgraphs, walk


class Editor:
    """Appends nodes and constants to a graph, under names that neither it nor `reserved` has."""

    def __init__(self, graph: onnx.GraphProto, reserved: Iterable[str] = ()) -> None:
        self.graph = graph
        self._taken = {*reserved, *(v.name for v in graph.input), *(t.name for t in graph.initializer)}
        self._taken.update(name for node in walk(graph.node) for name in (node.name, *node.output))

    def fresh(self, wanted: str) -> str:
        self._taken.add(name := fresh_name(wanted, self._taken))
        return name

    def add(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Returns the node's output, which gets a fresh name unless one is given."""
        output = output or self.fresh(f"{op.lower()}~{len(self.graph.node)}")
        self.graph.node.append(
            helper.make_node(op, inputs, [output], self.fresh(f"{output}_{op}"), **attributes)
        )
        return output

    def constant(self, value: Any, wanted: str = "") -> str:
        name = self.fresh(wanted or f"constant~{len(self.graph.initializer)}")
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def fresh_name(wanted: str, taken: Container[str]) -> str:
    while wanted in taken:
        wanted += "_"
    return wanted


def keep_only(field: Any, wanted: Callable[[Any], object]) -> None:
    """Filter a repeated field, such as `graph.input`, without copying what stays."""
    for index in reversed([index for index, item in enumerate(field) if not wanted(item)]):
        del field[index]


def rename_reads(nodes: Iterable[onnx.NodeProto], names: Mapping[str, str]) -> None:
    """Also inside the nodes' bodies, except where a body has a tensor of its own by that name."""
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        for graph in subgraphs(node).values():
            local = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
            local.update(name for child in graph.node for name in child.output)
            visible = {old: new for old, new in names.items() if old not in local}
            rename_reads(graph.node, visible)
            for value in graph.output:
                value.name = visible.get(value.name, value.name)


def rename_writes(nodes: Iterable[onnx.NodeProto], names: Mapping[str, str]) -> None:
    """The readers keep the old name, so something else must provide it."""
    for node in nodes:
        node.output[:] = [names.get(name, name) for name in node.output]


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """In the nodes and initializers. The graph's declared inputs and outputs stay as they are."""
    rename_reads(graph.node, names)
    rename_writes(graph.node, names)
    for tensor in graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)


def drop_dead(graph: onnx.GraphProto, spared: Iterable[str] = ()) -> None:
    """Drop the nodes, initializers and declared types that neither an output nor one of `spared` needs."""
    writers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set[str](), [*spared, *(value.name for value in (*graph.input, *graph.output))]
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += reads(writers[name]) if name in writers else []
    keep_only(graph.node, lambda node: not needed.isdisjoint(node.output))
    keep_only(graph.initializer, lambda tensor: tensor.name in needed)
    needed.update(name for node in graph.node for name in node.output)
    keep_only(graph.value_info, lambda value: value.name in needed)


def replace_nodes(
    graph: onnx.GraphProto,
    replaced: Mapping[str, Sequence[onnx.NodeProto]],
    constants: Mapping[str, onnx.TensorProto],
) -> dict[str, str]:
    """`replaced` goes by the name of each node that goes, and `constants` become initializers.

    Nodes that only replaced ones needed go too. Returns, for each of these, such a replaced node.
    """
    before = list(onnx.GraphProto(node=graph.node).node)
    outputs, was_read = {value.name for value in graph.output}, {n for node in before for n in reads(node)}
    # What was never needed is none of the edit's business.
    spared = [tensor.name for tensor in graph.initializer if tensor.name not in was_read]
    del graph.node[:]
    for node in before:
        graph.node.extend(replaced.get(node.name, [node]))
        if node.name in replaced:  # converters expect a node behind each output
            folded = (constants[name] for name in node.output if name in outputs and name in constants)
            graph.node.extend(_constant_node(node, tensor) for tensor in folded)
        elif was_read.isdisjoint(node.output):
            spared += node.output
    written = {name for node in graph.node for name in node.output}
    graph.initializer.extend(t for name, t in constants.items() if name not in outputs or name not in written)
    drop_dead(graph, spared)
    return _dropped_with(before, replaced, {name for node in graph.node for name in node.output if name})


def _constant_node(folded: onnx.NodeProto, tensor: onnx.TensorProto) -> onnx.NodeProto:
    name = folded.name if tensor.name == folded.output[0] else f"{folded.name}_{tensor.name}"
    return helper.make_node("Constant", [], [tensor.name], name, value=tensor)


def _dropped_with(
    before: list[onnx.NodeProto], replaced: Collection[str], written: set[str]
) -> dict[str, str]:
    needed_by, dropped = dict[str, str](), {}
    for node in reversed(before):
        if node.name in replaced:
            needed_by.update(dict.fromkeys(reads(node), node.name))
        elif written.isdisjoint(node.output) and (names := [n for n in node.output if n in needed_by]):
            dropped[node.name] = needed_by[names[0]]
            needed_by.update(dict.fromkeys(reads(node), dropped[node.name]))
    return dropped
