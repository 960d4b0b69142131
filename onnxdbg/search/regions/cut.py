"""A graph cut at its paired tensors, and runs in which each node reads given values in their place."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx

from onnxdbg.base.store import Stored
from onnxdbg.graph.cut import Cutter, Subgraph
from onnxdbg.graph.edit import rename_writes
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.worker.outcome import Outcome

Values = Mapping[str, Stored]


@dataclass(frozen=True)
class Region:
    """What computes a node's paired outputs from the nearest paired tensors. That node comes last.

    Regions overlap where an unpaired tensor has several readers.
    """

    outputs: tuple[str, ...]
    nodes: tuple[int, ...]
    inputs: tuple[str, ...]  # the paired tensors that those nodes read
    other_inputs: tuple[str, ...]  # and that the other side reads, by this graph's names
    others: tuple[int, ...] = ()  # the other side's nodes, where it is a graph too


def cut_region(
    graph: Graph, outputs: Sequence[str], paired: Container[str], ends: Container[str] = ()
) -> Region:
    """The region does not reach behind an operator in `ends`."""
    nodes, pending = {graph.producer[outputs[0]]}, [graph.producer[outputs[0]]]
    while pending:
        at = pending.pop()
        hidden = (name for name in graph.reads[at] if name in graph.producer and name not in paired)
        fresh = set() if graph.ops[at] in ends else {graph.producer[name] for name in hidden} - nodes
        nodes |= fresh
        pending += fresh
    inputs = tuple(dict.fromkeys(name for at in sorted(nodes) for name in graph.reads[at] if name in paired))
    return Region(tuple(outputs), tuple(sorted(nodes)), inputs, inputs)


def run_with_inputs_replaced(
    graph: Graph,
    nodes: Sequence[int],
    outputs: Iterable[str],
    given: Values,
    run: Callable[[Subgraph[Stored]], Outcome],
    known: Values | None = None,
) -> Outcome:
    """Each node reads `given` in place of the tensors of those names, even where another writes one.

    So one run serves many regions. `known` has what else the nodes read and do not write.
    """
    values: Values = ChainMap(given, known or {})  # type: ignore[arg-type]
    subgraph = Cutter(graph, values).cut(nodes, [], static=True)
    body, read = subgraph.model.proto.graph, {name for at in nodes for name in graph.reads[at]}
    replaced = (n for n in graph.all_writes(nodes) if n in read and n in given)
    own = {name: f"{name}~own" for name in replaced if is_array(given[name]) or given[name].items}
    rename_writes(body.node, own)
    for name in own:
        if graph.origin[name] == Origin.DATA or not is_array(given[name]):
            subgraph.feeds[name] = given[name]
            body.input.append(value_info(name, given[name]))
        else:
            body.initializer.append(onnx.numpy_helper.from_array(given[name].read(), name))
    wanted = {own.get(name, name): name for name in outputs}
    body.initializer.extend(
        graph.initializers[n] for n in wanted if n in graph.initializers and n not in read
    )
    body.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    outcome = run(subgraph)
    outcome.values = {wanted[name]: value for name, value in outcome.values.items()}
    return outcome
