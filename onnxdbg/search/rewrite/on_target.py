"""What a target makes of the rewrite, told at the nodes of the original."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import replace

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.records import Finding, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.base.thresholds import COMPARABLE_FACTOR
from onnxdbg.base.workspace import Kept
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.reference_run import run_reference
from onnxdbg.engine.results import GraphResult, NodeResult
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph import ops
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.regions.cut import run_with_inputs_replaced
from onnxdbg.search.rewrite.results import RewriteResults
from onnxdbg.search.target import search_graph
from onnxdbg.tolerance.groups import unexplained
from onnxdbg.tolerance.rounding import is_rounding_of_codes
from onnxdbg.worker.runner import OutOfTimeError


def search_target(results: RewriteResults, known: Collection[str]) -> GraphResult | None:
    """The rewrite on the target against the rewrite on the reference. None if the reference cannot run it."""
    runner = results.runner
    if results.search.untouched.failure:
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
    return _search_by_groups(SubgraphRunner(trace), known)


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
    result.help = theirs.help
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
        regions = [region for region in results.search.regions if other in region.others]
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


def _search_by_groups(runner: SubgraphRunner, known: Collection[str]) -> GraphResult:
    """A statically quantized rewrite is compared from one quantization to the next.

    A target runs each dequantize, operator and quantize group as one integer kernel. Exposing the floats inside
    would test other kernels than the user's, and slow ones, so only the codes are exposed here. The search gets
    just the groups that this leaves in doubt.
    """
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
        found.help = list(whole.outcome.help)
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
