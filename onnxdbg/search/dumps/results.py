"""A finished replay as a decision for each node, and findings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxdbg.base.records import Case, Finding, Tensor
from onnxdbg.base.thresholds import FLOAT16_L2
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.results import GraphResult, NodeResult, make_finding
from onnxdbg.engine.subgraphs import cut_case
from onnxdbg.graph.index import Graph
from onnxdbg.measure.compare import mismatch, worst_element
from onnxdbg.search.dumps.replay import Region, Replay

_NOT_THE_MODEL = (
    "onnxruntime computes this from the model, and the recording is taken to be right. "
    "So the model differs from what was recorded, whatever the target does."
)


def graph_result(replay: Replay, *, is_reference: bool = False) -> GraphResult:
    """With `is_reference`, it is the replay that is wrong where the two differ, and not the dump."""
    graph, trace = replay.graph, replay.trace
    cleared = {at for region in replay.regions if _passed(region) for at in region.nodes}
    faulty = _distinct([region for region in replay.regions if region.mismatch], cleared)
    findings = {region: _finding(replay, region, cleared, is_reference) for region in faulty}
    decisions = _decisions(replay, findings)
    own = {name: tensor.error for region in replay.regions for name, tensor in region.own.items()}

    def tensor(name: str) -> Tensor:
        return (
            replace(replay.tensors[name], own_error=own.get(name))
            if name in replay.tensors
            else trace.uncompared(name)
        )

    nodes = []
    for at, node in enumerate(graph.nodes):
        decision = decisions.get(at) or (Reason.NOT_DUMPED() if graph.writes[at] else Reason.NO_OUTPUT())
        nodes.append(NodeResult(node, decision, ran=bool(graph.writes[at])))
        nodes[-1].outputs = list(map(tensor, graph.writes[at]))
    _suggest_precision(replay, faulty)
    compared = all(name in own for name in graph.outputs if name in graph.producer)
    outputs, inputs = list(map(tensor, graph.outputs)), list(map(trace.uncompared, trace.feeds))
    return GraphResult(nodes, list(findings.values()), outputs, compared, inputs)


def _passed(region: Region) -> bool:
    return not region.mismatch and region.decision.verdict != "unchecked"


def _distinct(faulty: Sequence[Region], cleared: set[int]) -> list[Region]:
    """Regions that share a suspect may all show one fault. The smallest of them surely holds one."""
    chosen: list[Region] = []
    suspects: set[int] = set()
    for region in sorted(faulty, key=lambda region: len(region.nodes)):
        if suspects.isdisjoint(region.nodes):
            chosen.append(region)
            suspects.update(set(region.nodes) - cleared)
    return sorted(chosen, key=lambda region: region.nodes[-1])


def _working(graph: Graph, region: Region) -> list[int]:
    return [at for at in region.nodes if graph.ops[at] != "Constant"] or region.nodes


def _decisions(replay: Replay, findings: dict[Region, Finding]) -> dict[int, Decision]:
    """A node that lies in several regions is diverged if one has a finding, and else checked if one passed."""
    graph, decisions = replay.graph, {}
    wrong: set[str] = set()  # dumped tensors that differ by more than rounding
    for region in replay.regions:
        if not _passed(region):
            decision = Reason.BESIDE_CULPRIT() if region.mismatch else region.decision
            decisions.update({at: decision for at in region.nodes if at not in decisions})
            wrong.update(region.outputs)
            continue
        *inner, last = region.nodes
        decision, source = region.decision, next((name for name in region.inputs if name in wrong), None)
        differs = mismatch(*(replay.tensors[name] for name in region.outputs)) is not None
        if decision.verdict == "match" and differs:
            decision = Reason.INPUT_DIFFERS(source) if source else Reason.ROUNDING_CARRIED()
        if differs and decision.verdict != "match":
            wrong.update(region.outputs)
        inside = Reason.IN_REGION(graph.labels(_working(graph, region), 4), "")
        decisions.update(
            {at: inside for at in inner if at not in decisions or decisions[at].verdict == "unchecked"}
        )
        decisions[last] = decision
    for region, finding in findings.items():
        headline, nodes = finding.message.partition("\n")[0], _working(graph, region)
        for at in nodes:
            others = graph.labels([other for other in nodes if other != at], 4)
            decisions[at] = (
                Reason.IN_FAULTY_REGION(others, headline) if len(nodes) > 1 else Reason.AT_FAULT(headline)
            )
    return decisions


def _finding(replay: Replay, region: Region, cleared: set[int], is_reference: bool) -> Finding:
    assert region.mismatch and region.runner
    graph, trace, name = replay.graph, region.runner.trace, region.mismatch.tensor.name
    own, nodes = region.own[name], _working(graph, region)
    if is_reference:
        own = trace.compare(
            name, trace.expected[name], trace.limit(region.nodes), expected=replay.dumped[name]
        )
    found = mismatch(own) or region.mismatch
    facts = [found.message, *filter(None, [worst_element(own)]), *[_NOT_THE_MODEL] * is_reference]
    if len(nodes) > 1:
        likely = [at for at in nodes if at not in cleared]
        facts.append(
            f"The fault is in at least one of these {len(nodes)} nodes, whose own outputs were not dumped."
        )
        if likely and len(likely) < len(nodes):
            facts.append(
                f"Most likely it is in {graph.labels(likely, 9)}: the rest also feed tensors that are right."
            )
        if inner := graph.all_writes([at for at in likely or nodes if at != nodes[-1]]):
            facts.append(
                f'To narrow it down, dump more of their outputs, starting with "{inner[len(inner) // 2]}".'
            )
    key = (
        f"{found.kind} {[(graph.ops[at], [str(each) for each in graph.nodes[at].attribute]) for at in nodes]}"
    )
    return make_finding(graph.named(nodes), found.kind, name, facts, key, _case(replay, region, is_reference))


def _case(replay: Replay, region: Region, is_reference: bool) -> Callable[[], Case]:
    """The region with its dumped inputs, to run on the device; or to run on onnxruntime, if the dump is right."""
    assert region.runner
    make, session = cut_case(region.runner.trace, region.nodes, region.outputs), replay.trace.session
    if not is_reference:
        return lambda: replace(make(), python=None)  # the script cannot be tried here
    recorded = {name: session.workspace.keep(replay.dumped[name]) for name in region.outputs}
    runs, versions = session.reference.target, session.reference.facts["versions"]
    return lambda: replace(
        make(), expected=dict(recorded), code=runs.code(), versions=versions, python=runs.python
    )


def _suggest_precision(replay: Replay, faulty: Sequence[Region]) -> None:
    session = replay.trace.session
    errors = [region.mismatch.tensor.error if region.mismatch else None for region in faulty]
    small = sum(error is not None and error <= FLOAT16_L2 for error in errors)
    if small > len(errors) / 2 and session.target.info.precision == "float32":
        session.note(
            'These errors are no larger than rounding in 16 bits. If the device computes so, give precision="float16".'
        )
