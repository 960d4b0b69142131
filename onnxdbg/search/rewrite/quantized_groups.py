"""A statically quantized rewrite on a target, compared from one quantization to the next.

A target runs each dequantize, operator and quantize group as one integer kernel. Exposing the floats inside
would test other kernels than the user's, and slow ones, so only the codes are exposed here. The search gets
just the groups that this leaves in doubt.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable

from onnxdbg.base.store import Stored
from onnxdbg.base.thresholds import COMPARABLE_FACTOR
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.results import GraphResult, NodeResult
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph import ops
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.rewrite.runner import run_with_inputs_replaced
from onnxdbg.search.target import search_graph
from onnxdbg.tolerance.groups import unexplained
from onnxdbg.tolerance.rounding import is_rounding_of_codes
from onnxdbg.worker.runner import OutOfTimeError


def search_by_groups(runner: SubgraphRunner, known: Collection[str]) -> GraphResult:
    graph = runner.graph
    quantizers = (at for at, op in enumerate(graph.ops) if op == "QuantizeLinear")
    codes = graph.all_writes(at for at in quantizers if graph.node_origin(at) == Origin.DATA)
    groups = _Groups(runner, codes)
    if codes and not graph.random and not any(map(graph.is_container, range(len(graph)))):
        with contextlib.suppress(OutOfTimeError):
            groups.compare()
    if groups.whole and len(groups.sound) == len(graph):
        nodes = [NodeResult(node, Reason.NOT_REACHED()) for node in graph.nodes]
        for node in nodes:
            node.outputs, node.lowered = (
                [runner.trace.uncompared(t.name) for t in node.outputs],
                runner.lowered.get(node.name),
            )
        found = GraphResult(nodes, [], [], outputs_explained=True)
    else:
        found = search_graph(runner, {*known, *(graph.names[at] for at in groups.sound)})
    groups.fill_in(found)
    with contextlib.suppress(OutOfTimeError):
        groups.check_unseen(found)
    return found


class _Groups:
    """Compares the groups between the tensors `codes`, and remembers the nodes of those that are sound."""

    def __init__(self, runner: SubgraphRunner, codes: list[str]) -> None:
        self.runner, self.trace, self.graph = runner, runner.trace, runner.graph
        self.codes = codes
        self.whole: SubgraphRun | None = None
        self.sound: set[int] = set()
        self.seen: dict[str, Stored] = {}

    def compare(self) -> None:
        trace, graph, everything = self.trace, self.graph, range(len(self.graph))
        trace.session.tell("comparing every quantized group")
        whole = self.runner.untouched()
        if whole.failure or (exposed := self.runner.run(everything, self.codes)).failure:
            return
        if _working(graph, exposed.outcome.fallback - whole.outcome.fallback) or not self._alike(
            whole, exposed
        ):
            return
        if any(value.dtype != trace.expected[name].dtype for name, value in exposed.values.items()):
            return
        decoders = (
            at for name in self.codes for at in graph.consumers[name] if graph.ops[at] == "DequantizeLinear"
        )
        decoded, reference = graph.all_writes(decoders), trace.session.reference
        given = {**trace.feeds, **{name: exposed.values[name] for name in self.codes}}
        replay = run_with_inputs_replaced(
            graph, everything, [*exposed.values, *decoded], given, lambda p: reference.run(p.model, p.feeds)
        )
        if replay.failure:
            return
        suspected = [n for n, value in exposed.values.items() if not self._agrees(n, value, replay.values[n])]
        self.sound = set(everything).difference(graph.producers_of(suspected, self.codes))
        self.whole, self.seen = whole, {name: replay.values[name] for name in decoded} | exposed.values

    def fill_in(self, found: GraphResult) -> None:
        trace, whole = self.trace, self.whole
        if whole is None:
            return
        limit = trace.limit(whole.nodes)
        for note in whole.outcome.notes:
            trace.session.note(note)
        found.outputs = [trace.compare(n, value, limit, "untouched") for n, value in whole.values.items()]
        for at in self.sound:
            node = found.nodes[at]
            node.placement, node.fallback = (
                whole.outcome.placement.get(node.name),
                node.name in whole.outcome.fallback,
            )
            node.decision = Reason.FELL_BACK() if node.fallback else Reason.IN_QUANTIZED_GROUP()
            node.outputs = [
                trace.compare(t.name, self.seen[t.name], limit, "exposed") if t.name in self.seen else t
                for t in node.outputs
            ]

    def check_unseen(self, found: GraphResult) -> None:
        """What the search could not watch alone gets another run, inside its group."""
        graph = self.graph
        unchecked = {
            node.name: node
            for node in found.nodes
            if node.verdict == "unchecked" and node.reason is not Reason.KNOWN_CULPRIT
        }
        for name in (
            (*self.codes, *graph.outputs) if self.codes and all(f.nodes for f in found.findings) else ()
        ):
            group = graph.producers_of([name], self.codes)
            unseen = [s for at in group if (s := unchecked.get(graph.names[at])) and not s.fallback]
            if not unseen or (run := self.runner.run(group)).failure or _working(graph, run.outcome.fallback):
                continue
            for node in () if unexplained(run) else unseen:
                node.decision = Reason.IN_QUANTIZED_GROUP()

    def _alike(self, whole: SubgraphRun, exposed: SubgraphRun) -> bool:
        """Whether the exposed run accounts for the user's own."""
        trace, limit = self.trace, self.trace.limit(whole.nodes)
        for name, value in whole.values.items():
            ours, theirs = (
                trace.compare(name, v, limit, "") for v in (value, exposed.values.get(name, value))
            )
            found = mismatch(ours)
            if found and (
                found.kind != "values" or (ours.error or 0) > COMPARABLE_FACTOR * (theirs.error or 0)
            ):
                return False
        return True

    def _agrees(self, name: str, actual: Stored, expected: Stored) -> bool:
        trace = self.trace
        if not mismatch(trace.compare(name, actual, trace.limit([self.graph.producer[name]]), "", expected)):
            return True
        if name not in self.codes or actual.shape != expected.shape or "int" not in actual.dtype:
            return False
        return is_rounding_of_codes(actual.read(), expected.read())


def _working(graph: Graph, names: Iterable[str]) -> list[str]:
    return [name for name in names if graph.ops[graph.position[name]] not in ops.CONVERSIONS]
