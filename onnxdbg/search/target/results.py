"""A finished search as a decision for each node, and findings."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from onnxdbg.base.records import Case, Finding, Limit, Tensor
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.results import GraphResult, NodeResult, make_finding
from onnxdbg.engine.subgraphs import SubgraphRunner, cut_case
from onnxdbg.graph.index import Graph
from onnxdbg.measure.compare import mismatch
from onnxdbg.measure.precision import is_float
from onnxdbg.search.target.state import Blame, SearchState


def graph_result(runner: SubgraphRunner, state: SearchState) -> GraphResult:
    graph = runner.graph
    blamed = {at: blame for blame in state.blames for at in blame.nodes}
    wrong: set[str] = set()  # tensors that differ by more than rounding
    nodes = []
    for at, names in enumerate(graph.writes):
        differs = (
            mismatch(*(state.first_seen[name] for name in names if name in state.first_seen)) is not None
        )
        source = next((name for name in graph.reads[at] if name in wrong), None)
        decision = (
            _blamed(graph, at, blamed[at]) if at in blamed else _decide(graph, state, at, source, differs)
        )
        node = NodeResult(graph.nodes[at], decision, ran=decision.reason is not Reason.NO_OUTPUT)
        node.placement, node.lowered = state.placement.get(node.name), runner.lowered.get(node.name)
        node.fallback = node.name in state.fallback
        node.outputs = [_tensor(runner, state, at, name, blamed.get(at)) for name in names]
        passes_on = source or node.verdict in ("diverged", "inherited", "tolerated")
        if passes_on and (at in blamed or differs) and node.reason is not Reason.SLICE_BOUND:
            wrong.update(names)
        nodes.append(node)
    findings = [finding_of(runner, blame) for blame in sorted(state.blames, key=lambda blame: blame.nodes)]
    inputs = list(map(runner.trace.uncompared, runner.trace.feeds))

    def case_of(node: str) -> Callable[[], Case] | None:
        at = graph.position.get(node)
        return None if at is None else cut_case(runner.trace, [at], graph.writes[at], runner.cutter)

    return GraphResult(
        nodes,
        findings,
        state.outputs,
        state.outputs_explained,
        inputs,
        case_of,
        state.outputs_note,
        help=state.help,
        rounded_error=state.rounded_error,
    )


def _decide(graph: Graph, state: SearchState, at: int, source: str | None, differs: bool) -> Decision:
    """For a node that is not blamed. `source` is an input that differs by more than rounding."""
    check = state.checks.get(at)
    if graph.names[at] in state.fallback:
        return Reason.FELL_BACK()
    if at in state.unchecked:
        return state.unchecked[at]
    if not graph.writes[at]:
        return Reason.NO_OUTPUT()
    if check is None or check.mismatch:
        return Reason.KNOWN_CULPRIT() if at in state.substituted else Reason.NOT_REACHED()
    if at in state.victims:
        return Reason.VICTIM(graph.label(state.victims[at]))
    if source and differs:
        return Reason.INPUT_DIFFERS(source)
    return (
        Reason.ROUNDING_CARRIED()
        if differs and check.decision.reason is Reason.WITHIN_LIMIT
        else check.decision
    )


def _blamed(graph: Graph, at: int, blame: Blame) -> Decision:
    others = ", ".join(graph.names[other] for other in blame.nodes if other != at)
    return Reason.AT_FAULT_TOGETHER(others, blame.facts[0]) if others else Reason.AT_FAULT(blame.facts[0])


def _tensor(runner: SubgraphRunner, state: SearchState, at: int, name: str, blame: Blame | None) -> Tensor:
    """A culprit shows the run that showed its fault; any other node the first run in which it was seen."""
    first = state.first_seen.get(name)
    if blame and name in blame.run.values:
        expected = blame.run.cutter.known[name] if blame.run.cutter else None
        own = runner.trace.compare(
            name, blame.run.values[name], runner.trace.limit(blame.run.nodes), expected=expected
        )
        seen = first.error if first and mismatch(first) else own.error
        return replace(own, error=seen, own_error=own.error)
    if first is None:
        return runner.trace.uncompared(name)
    return replace(first, own_error=state.checks[at].own_errors.get(name) if at in state.checks else None)


def finding_of(runner: SubgraphRunner, blame: Blame) -> Finding:
    run, tensor = blame.run, blame.tensor
    usual, limit = runner.trace.limit(run.nodes), None
    # A script compares norms, so for a fault that they do not show it draws the line at half of the error seen.
    if tensor and tensor.error and blame.kind == "values" and is_float(str(tensor.expected_dtype)):
        moved = tensor.difference and tensor.difference.unequal
        limit = Limit(min(tensor.error / 2, usual.l2), math.inf) if moved or not mismatch(tensor) else None
    case = cut_case(runner.trace, run.nodes, run.outputs, run.cutter, limit)
    culprits, name = runner.graph.named(blame.nodes), tensor.name if tensor else None
    finding = make_finding(culprits, blame.kind, name, blame.facts, blame.repeat_key, case)
    return replace(finding, doubtful=blame.doubtful)
