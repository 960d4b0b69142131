"""What a target makes of the rewrite, told at the nodes of the original."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.records import Finding, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.base.workspace import Kept
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.reference_run import run_reference
from onnxdbg.engine.results import GraphResult, NodeResult
from onnxdbg.engine.subgraphs import SubgraphRunner
from onnxdbg.graph import ops
from onnxdbg.graph.index import Origin
from onnxdbg.search.rewrite.quantized_groups import search_by_groups
from onnxdbg.search.rewrite.results import RewriteResults
from onnxdbg.worker.runner import OutOfTimeError


def search_target(results: RewriteResults, known: Collection[str]) -> GraphResult | None:
    """The rewrite on the target against the rewrite on the reference. None if the reference cannot run it."""
    runner = results.runner
    if results.comparison.untouched.failure:
        return None
    try:
        trace = run_reference(runner.session, runner.theirs.model, runner.feeds(results.alignment.pairs))
    except OutOfTimeError:
        runner.session.note_out_of_time()
        return None
    except ResourceError:
        raise
    except OnnxdbgError:
        if not results.faults:
            raise
        return None
    return search_by_groups(SubgraphRunner(trace), known)


def add_target(results: RewriteResults, result: GraphResult, theirs: GraphResult | None) -> None:
    if theirs is None:
        for node in result.nodes:
            if node.verdict != "diverged":
                node.decision = Reason.TARGET_NOT_TRIED()
        result.outputs = [results.final(tensor.name, None) for tensor in result.outputs]
        return
    nodes = {node.name: node for node in theirs.nodes}
    tensors = {tensor.name: tensor for node in theirs.nodes for tensor in node.outputs}
    findings = [_at_original(results, finding) for finding in theirs.findings]
    blamed = {node: finding for finding in findings for node in finding.nodes}
    for node in result.nodes:
        _combine(results, node, [nodes[name] for name in node.replaced_by if name in nodes], theirs)
        if node.verdict != "diverged":
            node.outputs = [_on_target(results, tensor, tensors) for tensor in node.outputs]
            if node.name in blamed:
                node.decision = Reason.AT_FAULT(blamed[node.name].message.partition("\n")[0])
    result.findings += findings
    finals = {tensor.name: tensor for tensor in theirs.outputs}
    pairs = results.alignment.pairs
    result.outputs = [
        results.final(t.name, _stored(finals.get(pairs[t.name].name)) if t.name in pairs else None)
        for t in result.outputs
    ]
    result.outputs_explained &= theirs.outputs_explained
    # A node that the rewrite added, or one in a body, has no step of its own to be unchecked in.
    placed = {name for node in result.nodes for name in node.replaced_by}
    rest = (
        s for s in theirs.nodes if s.name not in placed and s.op_type not in (*ops.CONVERSIONS, "Constant")
    )
    unseen = next(
        (s for s in rest if s.ran and s.verdict == "unchecked" and s.reason is not Reason.KNOWN_CULPRIT), None
    )
    if unseen and result.outputs_explained:
        results.runner.session.note(f"In the rewrite, {unseen.name} is unchecked: {unseen.decision}.")
        result.outputs_explained = False


def _combine(
    results: RewriteResults, node: NodeResult, others: list[NodeResult], theirs: GraphResult
) -> None:
    graph = results.runner.theirs
    # A provider may leave the conversions at a model's ends to the CPU, and still run every real node.
    working = [other for other in others if other.op_type not in ops.CONVERSIONS] or others
    working = [o for o in working if graph.node_origin(graph.position[o.name]) == Origin.DATA] or working
    node.placement = ", ".join(dict.fromkeys(other.placement for other in working if other.placement)) or None
    node.lowered = "\n".join(dict.fromkeys(other.lowered for other in others if other.lowered)) or None
    if node.verdict in ("diverged", "unchecked") or node.op_type == "Constant":
        return
    by_verdict = {o.verdict: o for o in reversed(others) if o.ran and (o in working or not o.fallback)}
    if other := by_verdict.get("unchecked"):
        node.decision, node.fallback = other.decision, other.fallback
    elif theirs.findings and (other := by_verdict.get("inherited") or by_verdict.get("diverged")):
        node.decision = replace(other.decision, verdict="inherited")
    elif (other := by_verdict.get("tolerated")) and node.verdict == "match":
        node.decision = other.decision
    elif not others and any(not finding.nodes for finding in theirs.findings):
        node.decision = Reason.TARGET_FAILS()


def _on_target(results: RewriteResults, tensor: Tensor, tensors: dict[str, Tensor]) -> Tensor:
    other = results.alignment.pairs.get(tensor.name)
    seen = tensors.get(other.name) if other else None
    if other is None:
        return tensor
    shown = results.final(tensor.name, _stored(seen), str(seen and seen.run))
    if seen is None or shown.actual_dtype is None:
        return shown
    # The rewrite's own error and the target's have no common measure but their size.
    return replace(shown, own_error=max(tensor.own_error or 0.0, seen.own_error or 0.0))


def _stored(tensor: Tensor | None) -> Stored | None:
    return tensor.actual_source.value if tensor and isinstance(tensor.actual_source, Kept) else None


def _at_original(results: RewriteResults, finding: Finding) -> Finding:
    alignment, nodes = results.alignment, set()
    ours, theirs = alignment.ours, alignment.theirs
    for name in finding.nodes:
        outer = name if name in theirs.position else next(n for n in theirs.names if name.startswith(f"{n}/"))
        other = theirs.position[outer]
        regions = [region for region in results.comparison.regions if other in region.others]
        if regions:
            region = min(regions, key=lambda region: len(region.nodes))
            same = [at for at in region.nodes if alignment.namesake(region, at) == other]
            nodes.update(same or alignment.suspects(region, ()))
    target = results.runner.session.target.target.name
    remark = f"The fault is the target's: {target} and the reference disagree on the rewrite itself."
    return replace(
        finding,
        nodes=[ours.names[at] for at in sorted(nodes)],
        op_types=[ours.ops[at] for at in sorted(nodes)],
        tensor=alignment.owners.get(finding.tensor or ""),
        message=f"{finding.message}\n{remark}",
        replaced_by=finding.nodes,
    )
