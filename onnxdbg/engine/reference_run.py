"""The reference run, which keeps every tensor on disk."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from onnxdbg.base.bisection import first_true
from onnxdbg.base.disk import check_disk
from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import Tensor
from onnxdbg.base.store import Stored
from onnxdbg.engine.batches import parts
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.results import GraphResult, uniform
from onnxdbg.engine.session import Session
from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model
from onnxdbg.graph.types import inferred_types, static_bytes, value_info
from onnxdbg.inputs.generate import advice_on_generated
from onnxdbg.worker.outcome import Failure


def run_reference(session: Session, model: Model, feeds: Mapping[str, Stored]) -> ReferenceTrace:
    """Random nodes are drawn once, here. Raises OutOfTimeError where the budget ends first."""
    session.tell("running the reference")
    graph = Graph(model, feeds)
    with session.reference_within_budget():
        values = _every_value(graph, feeds, session)
    for output in model.proto.graph.output:
        if not output.HasField("type"):  # a body's outputs need none, but a model's do
            value = values[output.name]
            output.CopyFrom(value_info(output.name, value, [None] * len(value.shape)))
    return ReferenceTrace(session, graph, feeds, values)


def out_of_time(session: Session, model: Model, feeds: Mapping[str, Stored]) -> GraphResult:
    """The result of a sample that the reference had no time to run."""
    graph = Graph(model, feeds)
    result = uniform(graph, model.proto.graph, Reason.OUT_OF_TIME())
    if not session.out_of_time:
        session.note_out_of_time()
        loops = any(node.op_type == "Loop" for node in result.nodes)
        hint = " Check that each Loop ends on these inputs." if loops else ""
        session.note(f"The reference ({session.reference.target.name}) was still running the model.{hint}")
    inputs, outputs = list(map(Tensor, feeds)), list(map(Tensor, graph.outputs))
    return replace(result, inputs=inputs, outputs=outputs, outputs_explained=False)


def _every_value(graph: Graph, feeds: Mapping[str, Stored], session: Session) -> dict[str, Stored]:
    values, reference = dict(feeds), session.reference
    cutter = Cutter(graph, values)

    def run(nodes: Sequence[int]) -> Failure | None:
        subgraph = cutter.cut(nodes, graph.all_writes(nodes))
        outcome = reference.run(subgraph.model, subgraph.feeds)
        values.update(outcome.values)
        return outcome.failure

    sizes = estimate_sizes(graph, feeds)
    check_disk(2 * sum(sizes), reference.workspace.path)
    for part in parts([at for at in range(len(graph)) if graph.writes[at]], sizes.__getitem__):
        if failure := run(part):
            raise _refusal(graph, session, part, failure, run)
    if constants := [name for name in graph.outputs if name not in values]:
        values.update(reference.workspace.store({name: graph.initializer_value(name) for name in constants}))
    return values


def estimate_sizes(graph: Graph, feeds: Mapping[str, Stored]) -> list[int]:
    """Bytes that each node writes. Where inference cannot tell, as many as its largest input has."""
    types = inferred_types(graph.model.proto, feeds)
    size = {name: value.nbytes for name, value in feeds.items()}
    for at, names in enumerate(graph.writes):
        for name in names:
            known = static_bytes(types.get(name))
            size[name] = max((size.get(n, 0) for n in graph.reads[at]), default=0) if known is None else known
    return [sum(size[name] for name in names) for names in graph.writes]


def _refusal(
    graph: Graph,
    session: Session,
    nodes: Sequence[int],
    failure: Failure,
    run: Callable[[Sequence[int]], Failure | None],
) -> OnnxdbgError:
    where = "this model"
    if failure.kind != "timeout":
        nodes = [nodes[first_true(len(nodes), lambda count: bool(run(nodes[:count]))) - 1]]
        if alone := run(nodes):
            where, failure = f"node {graph.label(nodes[0])}", alone
    advice = advice_on_generated(session.notes) or "Check that the inputs suit the model."
    return OnnxdbgError(
        f"The reference ({session.reference.target.name}) cannot run {where}: {failure.message}\n"
        f"{advice} If the inputs are right, choose another reference, "
        'such as reference="evaluator" (--reference evaluator).'
    )
