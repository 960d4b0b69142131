"""Which members of a smallest failing group are culprits, which only provide operands, and which are victims."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from onnxdbg.base.store import Stored
from onnxdbg.engine.cases import RunnableCase
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner, freeze
from onnxdbg.graph import ops
from onnxdbg.graph.cut import Subgraph
from onnxdbg.graph.edit import Editor, keep_only
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.worker.outcome import Failure, same_fault

MOST_SWAPS = 4
SIGNED_TYPES = ("float16", "float32", "float64", "int8", "int16", "int32", "int64")


def culprits_of_failure(runner: SubgraphRunner, group: list[int], run: SubgraphRun) -> list[int]:
    """Those members of a smallest failing group that are at fault. Members after them are their victims."""
    graph = runner.graph
    members = without_operands(graph, group)
    assert run.failure
    while len(members) > 1 and _fails_on_its_constant(runner, group, members[0], run.failure):
        members = members[1:]
    if len(members) == 1:
        return members
    # Importers go node by node, so nothing is fused there: the last trips over what the first produced.
    importing = run.failure.stage == "import" and run.failure.node == graph.names[group[-1]]
    # Elsewhere a failure that survives exposing, after a node that may lose its static shape, is no fusion.
    if importing or (
        may_lose_shape(graph, members[0], group) and same_fault(run.failure, runner.expose(group).failure)
    ):
        return [members[0], members[-1]] if graph.ops[members[0]] in ops.SIZED_BY_DATA else members[:1]
    if len(members) > MOST_SWAPS:
        return members
    return [at for at in members if not _fails_with_any_other(runner, group, at, run.failure)] or members


def _fails_on_its_constant(runner: SubgraphRunner, group: list[int], member: int, failure: Failure) -> bool:
    """Whether a member that reads no data only provides a constant: the fault stays with that in its place."""
    graph, rest = runner.graph, [at for at in group if at != member]
    if graph.on_data([member]) or not all(is_array(runner.trace.expected[n]) for n in graph.writes[member]):
        return False
    outputs = graph.boundary(rest)
    subgraph = runner.cutter.cut(rest, outputs)
    freeze(subgraph, subgraph.feeds.keys() & graph.writes[member])
    return same_fault(failure, runner.submit(rest, outputs, subgraph).failure)


def _fails_with_any_other(runner: SubgraphRunner, group: list[int], member: int, failure: Failure) -> bool:
    """Whether the fault stays when an unrelated operator takes the member's place, so that any would do."""
    graph = runner.graph
    rest = [at for at in group if at != member]
    reads = [name for name in graph.reads[member] if graph.producer.get(name) in rest]
    writes = [
        name for name in graph.writes[member] if not set(graph.consumers.get(name, ())).isdisjoint(rest)
    ]
    if reads and writes:
        return False
    names = reads or writes or graph.writes[member][:1]
    if not all(
        is_array(runner.trace.expected[name]) and runner.trace.expected[name].dtype != "string"
        for name in names
    ):
        return False
    seen = [name for name in runner.run(group).outputs if name not in graph.writes[member]]
    subgraph = runner.cutter.cut(rest, seen)
    body = subgraph.model.proto.graph
    for name in names:
        value = runner.trace.expected[name]
        op = "Not" if value.dtype == "bool" else "Neg" if graph.ops[member] == "Abs" else "Abs"
        if writes and name not in subgraph.feeds:  # it was frozen into a constant
            return False
        result = Editor(body).add(op, name) if reads else _feed_through(subgraph, name, op, value)
        if not writes:
            body.output.append(value_info(result, value, [None] * len(value.shape)))
        elif name in graph.outputs:  # the fault may need it to be an output
            body.output.append(graph.outputs[name])
    return same_fault(failure, runner.submit(rest, [output.name for output in body.output], subgraph).failure)


def is_wrong_after_any_other(runner: SubgraphRunner, run: SubgraphRun, member: int, name: str) -> bool:
    """Whether `name` is wrong in just the same way when an unrelated operator gives this first member's result."""
    graph, trace = runner.graph, runner.trace
    written, *more = graph.writes[member]
    if more or not set(graph.parents(member)).isdisjoint(run.nodes) or not is_array(trace.expected[written]):
        return False
    rest = [at for at in run.nodes if at != member]
    subgraph = runner.cutter.cut(rest, [name])
    if written not in subgraph.feeds or trace.expected[written].dtype not in SIGNED_TYPES:
        return False
    op, value = (
        ("Max", trace.array(written)) if graph.ops[member] == "Neg" else ("Neg", -trace.array(written))
    )
    _feed_through(subgraph, written, op, runner.session.workspace.store({"": np.asarray(value)})[""])
    case = RunnableCase(subgraph.model, subgraph.feeds, run.values, trace.limit(rest))
    return case.run(runner.session.target).kind is None


def _feed_through(subgraph: Subgraph[Stored], name: str, op: str, value: Stored) -> str:
    """Have a first node `op` compute the input `name` from `value`."""
    body = subgraph.model.proto.graph
    other = Editor(body).fresh(f"{name}~other")
    body.node.insert(0, onnx.helper.make_node(op, [other] * (2 if op == "Max" else 1), [name], other))
    like = next((declared for declared in body.input if declared.name == name), value_info(other, value))
    body.input.add(name=other, type=like.type)
    keep_only(body.input, lambda declared: declared.name != name)
    subgraph.feeds.pop(name, None)
    subgraph.feeds[other] = value
    return name


def without_operands(graph: Graph, group: Sequence[int]) -> list[int]:
    """The group without the shape arithmetic and the constants that only feed it."""
    inside = set(group)
    operand_producers = _operand_producers(graph, group)
    sized = (at for at in group if at not in operand_producers and _has_computed_parameter(graph, at, inside))
    found = sorted({*graph.on_data(group), *sized})
    return found or [group[-1]]


def without_side_readers(graph: Graph, members: Sequence[int], wrong: Sequence[str]) -> list[int]:
    """Without members that lead to nothing wrong, and are there only to keep a tensor from being an output."""
    leading = {graph.producer[name] for name in wrong}
    for at in reversed(members):
        if at in leading:
            leading.update(graph.parents(at))
    shared = {
        name
        for at in leading.intersection(members)
        for name in graph.reads[at]
        if graph.producer.get(name) in members
    }
    return [at for at in members if at in leading or shared.isdisjoint(graph.reads[at])]


def may_lose_shape(graph: Graph, at: int, group: Sequence[int]) -> bool:
    """Whether the shape of this node's output depends on more than its inputs' shapes and plain constants."""
    parameters = [name for name in _parameters(graph, at) if name]
    if graph.ops[at] == "Squeeze" and not parameters:
        return graph.attribute(at, "axes") is None
    unknown = any(graph.origin[name] == Origin.DATA for name in parameters)
    return unknown or graph.ops[at] in ops.SIZED_BY_DATA or _has_computed_parameter(graph, at, set(group))


def is_sized_by_data(graph: Graph, name: str) -> bool:
    """Whether other values could give this tensor another shape."""
    return any(
        graph.ops[at] in ops.SIZED_BY_DATA
        or graph.is_container(at)
        or "Sequence" in graph.ops[at]
        or any(graph.origin[n] == Origin.DATA for n in _parameters(graph, at) if n)
        for at in graph.producers_of([name])
    )


def _has_computed_parameter(graph: Graph, at: int, inside: set[int]) -> bool:
    names = _parameters(graph, at)
    from_shapes = graph.node_origin(at) == Origin.SHAPE and any(
        graph.origin.get(n) == Origin.SHAPE for n in names
    )
    return from_shapes or any(graph.producer.get(name) in inside for name in names)


def _parameters(graph: Graph, at: int) -> list[str]:
    op, inputs = graph.ops[at], graph.nodes[at].input
    return list(inputs[ops.FIRST_PARAMETER.get(op, 1 if op.startswith("Reduce") else len(inputs)) :])


def _operand_producers(graph: Graph, group: Sequence[int]) -> set[int]:
    """Nodes whose values, not just their shapes, end up in a parameter of another member."""
    makers: set[int] = set()
    for at in reversed(group):
        passes_on = at in makers and graph.ops[at] not in ("Shape", "Size")
        names = graph.reads[at] if passes_on else _parameters(graph, at)
        makers.update(graph.producer[name] for name in names if name in graph.producer)
    return makers
