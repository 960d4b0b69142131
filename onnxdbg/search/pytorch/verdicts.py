"""A finished search of an export as node results and findings."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

import torch

from onnxdbg.base.records import Case, Finding, SourceLine, Tensor
from onnxdbg.engine.cases import with_weights
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.results import GraphResult, NodeResult, make_finding
from onnxdbg.graph.cut import Cutter
from onnxdbg.measure.compare import compare, expected_only, mismatch, worst_element
from onnxdbg.search.pytorch.recording import Call
from onnxdbg.search.pytorch.regions import Check, computing
from onnxdbg.search.pytorch.search import Fault, Search
from onnxdbg.search.pytorch.stages import Diagnosis, diagnose

MOST_DIAGNOSED = 8  # each costs an export
MOST_RIGHT_WHEN_FRESH = 2  # the wrong checkpoint makes a fault of every layer
MOST_LISTED = 4


def graph_result(search: Search, diagnoses: dict[str, Diagnosis]) -> GraphResult:
    """`diagnoses` is shared between samples, so that each fault is exported again only once."""
    workspace, graph = search.session.workspace, search.graph
    outputs = [_output(search, name) for name in graph.outputs]
    findings = [_finding(search, fault, diagnoses) for fault in search.faults]
    findings += [_whole_finding(search, check) for check in search.unexplained[:1]]
    for tensor in outputs:
        if tensor.name not in graph.producer and (found := mismatch(tensor)):
            facts = [found.message, "The export is at fault: no node computes this output."]
            findings.append(make_finding([], found.kind, tensor.name, facts))
    decisions = _decisions(search)
    nodes = []
    for at, node in enumerate(graph.nodes):
        result = NodeResult(node, decisions.get(at, Reason.UNUSED()), ran=at not in graph.unused)
        result.outputs = [_tensor(search, name) for name in graph.writes[at]]
        nodes.append(result)
    inputs = [expected_only(name, value, workspace) for name, value in search.feeds.items()]
    compared = all(tensor.expected_dtype and tensor.actual_dtype for tensor in outputs)
    return GraphResult(nodes, findings, outputs, compared and not search.unexplained, inputs)


def _decisions(search: Search) -> dict[int, Decision]:
    graph = search.graph
    decisions: dict[int, Decision] = {}
    spoilt = search.downstream(
        [
            *(fault.check.name for fault in search.faults),
            *(n for n, c in search.checks.items() if c.allowance),
        ]
    )
    for check in sorted(search.checks.values(), key=lambda check: not check.wrong):
        last, members = graph.producer[check.name], computing(graph, check.nodes)
        region = Reason.IN_REGION(f'that computes "{check.name}"', "")
        accumulated = search.accumulated.get(check.name)
        differing = [name for name in check.reads if graph.producer[name] in spoilt]
        for at in check.nodes:
            if graph.ops[at] == "Constant":
                decision = region
            elif check.wrong and not search.names_nodes:
                decision = Reason.CANNOT_COMPARE_APART("the rest of the model")
            elif check.wrong:
                decision = Reason.CANNOT_COMPARE_APART("a node that is at fault")
            elif check.allowance and at == last:
                decision = check.allowance
            elif differing and at in spoilt and accumulated and mismatch(accumulated):
                decision = Reason.INPUT_DIFFERS(differing[0])
            else:
                decision = Reason.WITHIN_LIMIT() if at == last and len(members) == 1 else region
            if at not in decisions or decisions[at].verdict == "unchecked" or at == last:
                decisions[at] = decision
    for fault in search.faults:
        blamed, fact = computing(graph, fault.check.nodes), _first_fact(fault.check)
        for at in blamed:
            others = ", ".join(graph.names[other] for other in blamed if other != at)
            decisions[at] = Reason.AT_FAULT_TOGETHER(others, fact) if others else Reason.AT_FAULT(fact)
    return decisions


def _tensor(search: Search, name: str) -> Tensor:
    """A culprit shows the run that convicted it, and any other node the run of the whole export."""
    own = next((fault.check for fault in search.faults if fault.check.name == name), search.checks.get(name))
    whole = search.accumulated.get(name) if own else None
    if own and own.tensor and (own.wrong or whole is None):
        return replace(own.tensor, own_error=own.tensor.error)
    if own and whole:
        return replace(whole, own_error=own.tensor.error if own.tensor else None)
    if own:
        return expected_only(name, search.pytorch[name], search.session.workspace)
    if (value := search.whole.values.get(name)) is None:
        return Tensor(name)
    kept = search.session.workspace.keep(value)
    return Tensor(name, actual_dtype=value.dtype, actual_shape=value.shape, run="exposed", actual_source=kept)


def _output(search: Search, name: str) -> Tensor:
    session, expected = search.session, search.outputs[name].stored
    if expected is None:
        return Tensor(name)
    if name in search.graph.producer:
        return search.accumulated.get(name) or expected_only(name, expected, session.workspace)
    actual = (
        search.feeds.get(name) or session.workspace.store({name: search.graph.initializer_value(name)})[name]
    )
    limit = session.precision([expected.dtype]).limit(session.tolerance)
    return compare(name, expected, actual, limit, "exposed", session.workspace)


def _first_fact(check: Check) -> str:
    if check.failure:
        return f"onnxruntime cannot run it: {check.failure.message}"
    assert check.mismatch
    return check.mismatch.message


def _kind(check: Check) -> str:
    problem = check.failure or check.mismatch
    assert problem
    return problem.kind


def _facts(check: Check) -> list[str]:
    element = check.tensor and _kind(check) in ("values", "nonfinite") and worst_element(check.tensor)
    return [_first_fact(check), *([element] if element else [])]


def _whole_finding(search: Search, check: Check) -> Finding:
    why = (
        "Each part of it is right on PyTorch's values, and no few parts together show the difference."
        if search.names_nodes
        else "Only the final outputs could be compared, so no node is named."
    )
    facts = [*_facts(check), f"The export is at fault. {why}"]
    return make_finding([], _kind(check), check.name, facts, case=_case_maker(search, check))


def _diagnosis(search: Search, check: Check, key: str, diagnoses: dict[str, Diagnosis]) -> Diagnosis:
    right = sum(each.fresh_is_right for each in diagnoses.values())
    affordable = len(diagnoses) < MOST_DIAGNOSED and time.monotonic() < search.session.deadline
    if key not in diagnoses and affordable and right < MOST_RIGHT_WHEN_FRESH:
        search.session.tell("exporting the faulty operations again")
        diagnoses[key] = diagnose(search, check, legacy=search.pairs.translated is None)
    return diagnoses.get(key, Diagnosis())


def _source(search: Search, fault: Fault, calls: list[Call], guilty: Call | None) -> SourceLine | None:
    """The run knows the innermost line, and has one for a legacy export too. Else it is the metadata's."""
    told = search.source_lines.get(search.graph.names[search.graph.producer[fault.origin]])
    call = guilty and next(
        (each for each in calls if (each.op, each.stack) == (guilty.op, guilty.stack)), None
    )
    if call is None and told and told.line:
        call = search.paired[fault.origin].call
        call = call if call and call.is_under(told.file, told.line) else None
    elif call is None and len({each.frame for each in calls}) == 1:
        call = calls[-1]
    if call is None or call.frame is None:
        return told
    # A module that is shared has several names, and the metadata has the one that was used.
    same = told and told.module is not None and search.recording.names.get(told.module) == call.module
    return SourceLine(told.module if told and same else call.module, *call.frame)


def _finding(search: Search, fault: Fault, diagnoses: dict[str, Diagnosis]) -> Finding:
    graph, check, calls = search.graph, fault.check, search.calls(fault.check)
    blamed = computing(graph, check.nodes)
    key = f"export {_kind(check)} {[graph.ops[at] for at in blamed]} {sorted({str(call.frame) for call in calls})}"
    diagnosis = _diagnosis(search, check, key, diagnoses)
    facts = _facts(check)
    if check.failure and check.failure.kind == "unsupported":
        facts.append("The export cannot be checked here, since it needs what onnxruntime lacks on the CPU.")
    else:
        facts.append(
            f"The export is at fault: PyTorch computes this with {_listed(calls)}."
            if calls
            else "The export is at fault."
        )
    if fault.origin != check.name:
        facts.append(f'"{fault.origin}" is off by very little, and the nodes after it magnify that.')
    if lost := _without_nodes(search, calls, blamed):
        facts.append(f"The export has no node of its own for {_listed(lost)}.")
    if diagnosis.fresh_is_right:
        facts.append(
            "A fresh export of just these operations is right. Check that the file was exported from this module "
            "with these weights, that it was not changed since, and that its shapes were meant to vary."
        )
    culprits = [(graph.names[at], graph.ops[at]) for at in blamed]
    finding = make_finding(culprits, _kind(check), check.name, facts, key, _case_maker(search, check))
    return replace(finding, source=_source(search, fault, calls, diagnosis.call), cause=diagnosis.cause)


def _without_nodes(search: Search, calls: list[Call], blamed: list[int]) -> list[Call]:
    """Told only where every node belongs to a known call, since the others may be what became of the rest."""
    pairs = search.pairs
    if pairs.translated is None or not pairs.matched_nodes.issuperset(blamed):
        return []
    return [call for call in calls if call not in pairs.translated and not call.op.is_view]


def _listed(calls: list[Call]) -> str:
    def label(call: Call) -> str:
        return f"{call.name} ({call.frame.file}:{call.frame.line})" if call.frame else call.name

    labels = list(dict.fromkeys(map(label, calls)))
    rest = f" and {len(labels) - MOST_LISTED} more" if len(labels) > MOST_LISTED else ""
    return ", ".join(labels[:MOST_LISTED]) + rest


def _case_maker(search: Search, check: Check) -> Callable[[], Case]:
    """The region on onnxruntime, with PyTorch's result as the expected one. The function holds no worker."""
    session, name = search.session, check.name
    known = {**search.feeds, **{read: search.pytorch[read] for read in check.reads}}
    cutter, expected = (
        Cutter(search.graph, {**known, name: check.actual or search.pytorch[name]}),
        search.pytorch[name],
    )
    reference, workspace, timeout = session.reference.target, session.workspace, session.timeout
    versions = {"torch": str(torch.__version__), **session.reference.facts["versions"]}
    limit = (check.tensor and check.tensor.limit) or session.precision([expected.dtype]).limit(
        session.tolerance
    )

    def make() -> Case:
        subgraph = cutter.cut(check.nodes, [name], static=True)
        proto = with_weights(subgraph.model)
        return Case(
            model=proto.SerializeToString(),
            inputs={key: workspace.keep(value) for key, value in subgraph.feeds.items()},
            expected={name: workspace.keep(expected)},
            code=reference.code(proto),
            versions=versions,
            limit=limit,
            timeout=timeout,
            python=reference.python,
        )

    return make
