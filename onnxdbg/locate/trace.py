"""The reference run, which keeps every tensor on disk."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from onnxdbg.errors import OnnxdbgError
from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.index import Graph
from onnxdbg.graph.limits import check_disk
from onnxdbg.graph.types import inferred_types, static_bytes
from onnxdbg.runner.outcome import Failure
from onnxdbg.runner.runner import Runner
from onnxdbg.runner.store import Stored

PART_BYTES = 512 << 20


def parts(nodes: Sequence[int], size: Callable[[int], int]) -> Iterator[Sequence[int]]:
    """Runs of consecutive nodes whose outputs fit in memory together."""
    start = total = 0
    for end, at in enumerate(nodes):
        if total + size(at) > PART_BYTES and end > start:
            yield nodes[start:end]
            start, total = end, 0
        total += size(at)
    if nodes:
        yield nodes[start:]


def trace(graph: Graph, feeds: Mapping[str, Stored], reference: Runner) -> dict[str, Stored]:
    """The value of every input and of every node's outputs. Random nodes are drawn once, here."""
    values = dict(feeds)
    cutter = Cutter(graph, values)

    def run(nodes: Sequence[int]) -> Failure | None:
        piece = cutter.cut(nodes, graph.all_writes(nodes))
        outcome = reference.run(piece.model, piece.feeds)
        values.update(outcome.values)
        return outcome.failure

    sizes = _estimate_sizes(graph, feeds)
    check_disk(2 * sum(sizes), reference.workspace.path)
    for part in parts([at for at in range(len(graph)) if graph.writes[at]], sizes.__getitem__):
        if failure := run(part):
            raise _refusal(graph, reference, part, failure, run)
    if constants := [name for name in graph.outputs if name not in values]:
        values.update(reference.workspace.store({name: graph.initializer_value(name) for name in constants}))
    return values


def _estimate_sizes(graph: Graph, feeds: Mapping[str, Stored]) -> list[int]:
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
    reference: Runner,
    nodes: Sequence[int],
    failure: Failure,
    run: Callable[[Sequence[int]], Failure | None],
) -> OnnxdbgError:
    where = "this model"
    if failure.kind != "timeout":
        while len(nodes) > 1:
            first, second = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
            nodes = first if run(first) else second
        if alone := run(nodes):
            where, failure = f"node {graph.label(nodes[0])}", alone
    return OnnxdbgError(
        f"The reference ({reference.target.name}) cannot run {where}: {failure.message}\n"
        "Check that the inputs suit the model. If they do, choose another reference, "
        'such as reference="evaluator" (--reference evaluator).'
    )
