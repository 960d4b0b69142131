"""What a target makes of the rewrite, told at the nodes of the original."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from onnxdbg.errors import OnnxdbgError, ResourceError
from onnxdbg.graph.index import Origin
from onnxdbg.locate.nested import prepare
from onnxdbg.locate.verdicts import KNOWN, Verdicts
from onnxdbg.records import Finding, Step, Tensor
from onnxdbg.rewrite.groups import search_by_groups
from onnxdbg.rewrite.pairs import CONVERSIONS
from onnxdbg.rewrite.verdicts import Account
from onnxdbg.runner.store import Stored
from onnxdbg.runner.workspace import Kept

NOT_RUN = "the rewrite does not run, so the target was not tried"


def search_target(account: Account, known: Collection[str]) -> Verdicts | None:
    """The rewrite on the target against the rewrite on the reference. None if the reference cannot run it."""
    stand = account.stand
    if account.comparison.untouched.failure:
        return None
    try:
        bench = prepare(stand.lab, stand.theirs.model, stand.feeds(account.layout.pairs))
    except ResourceError:
        raise
    except OnnxdbgError:
        if not account.faults:
            raise
        return None
    return search_by_groups(bench, known)


def add_target(account: Account, result: Verdicts, theirs: Verdicts | None) -> None:
    if theirs is None:
        for step in result.steps:
            if step.verdict != "diverged":
                step.verdict, step.reason = "unchecked", NOT_RUN
        result.outputs = [account.final(tensor.name, None) for tensor in result.outputs]
        return
    steps = {step.node: step for step in theirs.steps}
    tensors = {tensor.name: tensor for step in theirs.steps for tensor in step.outputs}
    findings = [_at_original(account, finding) for finding in theirs.findings]
    blamed = {node: finding for finding in findings for node in finding.nodes}
    for step in result.steps:
        _combine(account, step, [steps[name] for name in step.replaced_by if name in steps], theirs)
        if step.verdict != "diverged":
            step.outputs = [_on_target(account, tensor, tensors) for tensor in step.outputs]
            if step.node in blamed:
                step.verdict, step.reason = "diverged", blamed[step.node].message.partition("\n")[0]
    result.findings += findings
    finals = {tensor.name: tensor for tensor in theirs.outputs}
    pairs = account.layout.pairs
    result.outputs = [
        account.final(t.name, _stored(finals.get(pairs[t.name].name)) if t.name in pairs else None)
        for t in result.outputs
    ]
    result.outputs_explained &= theirs.outputs_explained
    # A node that the rewrite added, or one in a body, has no step of its own to be unchecked in.
    placed = {name for step in result.steps for name in step.replaced_by}
    rest = (s for s in theirs.steps if s.node not in placed and s.op_type not in (*CONVERSIONS, "Constant"))
    unseen = next((s for s in rest if s._ran and s.verdict == "unchecked" and s.reason != KNOWN), None)
    if unseen and result.outputs_explained:
        account.stand.lab.note(f"In the rewrite, {unseen.node} is unchecked: {unseen.reason}.")
        result.outputs_explained = False


def _combine(account: Account, step: Step, others: list[Step], theirs: Verdicts) -> None:
    graph = account.stand.theirs
    # A provider may leave the conversions at a model's ends to the CPU, and still run every real node.
    working = [other for other in others if other.op_type not in CONVERSIONS] or others
    working = [o for o in working if graph.node_origin(graph.position[o.node]) == Origin.DATA] or working
    step.placement = ", ".join(dict.fromkeys(other.placement for other in working if other.placement)) or None
    step.lowered = "\n".join(dict.fromkeys(other.lowered for other in others if other.lowered)) or None
    if step.verdict in ("diverged", "unchecked") or step.op_type == "Constant":
        return
    by_verdict = {o.verdict: o for o in reversed(others) if o._ran and (o in working or not o._fallback)}
    if other := by_verdict.get("unchecked"):
        step.verdict, step.reason, step._fallback = "unchecked", other.reason, other._fallback
    elif theirs.findings and (other := by_verdict.get("inherited") or by_verdict.get("diverged")):
        step.verdict, step.reason = "inherited", other.reason
    elif (other := by_verdict.get("tolerated")) and step.verdict == "match":
        step.verdict, step.reason = "tolerated", other.reason
    elif not others and any(not finding.nodes for finding in theirs.findings):
        step.verdict, step.reason = "unchecked", "the target fails on the model as a whole"


def _on_target(account: Account, tensor: Tensor, tensors: dict[str, Tensor]) -> Tensor:
    other = account.layout.pairs.get(tensor.name)
    seen = tensors.get(other.name) if other else None
    if other is None:
        return tensor
    shown = account.final(tensor.name, _stored(seen), str(seen and seen.run))
    if seen is None or shown.actual_dtype is None:
        return shown
    # The rewrite's own error and the target's have no common measure but their size.
    return replace(shown, own_error=max(tensor.own_error or 0.0, seen.own_error or 0.0))


def _stored(tensor: Tensor | None) -> Stored | None:
    return tensor._actual.value if tensor and isinstance(tensor._actual, Kept) else None


def _at_original(account: Account, finding: Finding) -> Finding:
    layout, nodes = account.layout, set()
    ours, theirs = layout.ours, layout.theirs
    for name in finding.nodes:
        outer = name if name in theirs.position else next(n for n in theirs.names if name.startswith(f"{n}/"))
        other = theirs.position[outer]
        regions = [region for region in account.comparison.regions if other in region.others]
        if regions:
            region = min(regions, key=lambda region: len(region.nodes))
            same = [at for at in region.nodes if layout.namesake(region, at) == other]
            nodes.update(same or layout.suspects(region, ()))
    target = account.stand.lab.target.target.name
    remark = f"The fault is the target's: {target} and the reference disagree on the rewrite itself."
    return replace(
        finding,
        nodes=[ours.names[at] for at in sorted(nodes)],
        op_types=[ours.ops[at] for at in sorted(nodes)],
        tensor=layout.owners.get(finding.tensor or ""),
        message=f"{finding.message}\n{remark}",
        replaced_by=finding.nodes,
    )
