"""Each node's own error: its outputs on the target against the reference's, on the very same inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxdbg.base.records import Difference, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.engine.batches import parts, run_together
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.subgraphs import SubgraphRun
from onnxdbg.graph import ops
from onnxdbg.measure.compare import Mismatch, mismatch
from onnxdbg.measure.precision import is_float
from onnxdbg.tolerance.mismatch import NodeMismatch, is_compared_exactly, is_misshapen, wrongly_moved
from onnxdbg.tolerance.rules import Scope, explain


@dataclass
class NodeCheck:
    """How one node did in one run. With a `mismatch`, which no rule explains, it is a suspect."""

    decision: Decision
    mismatch: Mismatch | None = None
    tensors: list[Tensor] = field(default_factory=list)  # against the reference run: accumulated error
    own_errors: dict[str, float | None] = field(default_factory=dict)

    @property
    def pending(self) -> bool:
        """Whether its inputs were too wrong to judge it by."""
        return self.decision.reason is Reason.CANNOT_REPLAY

    @property
    def is_allowed(self) -> bool:
        """Whether a rule covers its difference, with a useful bound or without."""
        return self.decision.verdict == "tolerated" or self.decision.reason is Reason.NO_USEFUL_BOUND

    @property
    def passes_on_difference(self) -> bool:
        """Whether it is allowed to differ, and later nodes may differ because of it."""
        harmful = self.is_allowed and self.decision.reason is not Reason.SLICE_BOUND
        return harmful and mismatch(*self.tensors) is not None


def check_alone(run: SubgraphRun, at: int) -> NodeCheck:
    """A node that was given the reference's inputs."""
    limit = run.trace.limit([at])
    tensors = [run.trace.compare(name, run.values[name], limit) for name in run.trace.graph.writes[at]]
    return _check(run, at, {}, tensors, tensors)


def check_exposed(run: SubgraphRun, fused_with: Sequence[int] = ()) -> dict[int, NodeCheck]:
    """Nodes that ran together. Those whose inputs had drifted are replayed on the reference with those inputs."""
    graph, trace, nodes, seen = run.trace.graph, run.trace, run.nodes, run.values
    label = "isolated" if fused_with else "exposed"
    names = {*graph.all_writes(nodes), *(name for at in nodes for name in graph.reads[at] if name in seen)}
    tensors = {n: trace.compare(n, seen[n], trace.limit([graph.producer[n]]), label) for n in names}
    outputs = {at: [tensors[name] for name in graph.writes[at]] for at in nodes}
    drifted = {name: seen[name] for name, tensor in tensors.items() if tensor.difference != Difference()}
    unfit = {n for n, t in tensors.items() if is_misshapen(t)}
    checks = {at: NodeCheck(Reason.CANNOT_REPLAY(), tensors=outputs[at]) for at in sorted(nodes)}
    to_replay = []
    for at in nodes:
        if drifted.keys().isdisjoint(graph.reads[at]) and unfit.isdisjoint(graph.reads[at]):
            checks[at] = _check(run, at, {}, outputs[at], outputs[at], fused_with)
        elif unfit.isdisjoint(graph.reads[at]):
            to_replay.append(at)
    for part in parts(to_replay, trace.written_bytes):
        for some, replay in run_together(
            part, lambda s: trace.replay(s, graph.all_writes(s), drifted, apart=True)
        ):
            for at in () if replay.failure else some:
                limit = trace.limit([at])
                own = [
                    trace.compare(n, seen[n], limit, "exposed", replay.values[n]) for n in graph.writes[at]
                ]
                given = {name: drifted[name] for name in graph.reads[at] if name in drifted}
                checks[at] = _check(run, at, given, own, outputs[at], fused_with)
            replay.discard()
    tensors |= {tensor.name: tensor for check in checks.values() for tensor in check.tensors}
    for at, check in checks.items():
        if check.decision.verdict == "match" and (found := mismatch(*check.tensors)):
            inputs = [tensors[name] for name in graph.reads[at] if name in tensors]
            if _flips(graph.ops[at], found, mismatch(*inputs)):
                check.decision = Reason.FLIP(graph.ops[at])
    return checks


def _flips(op: str, found: Mismatch, in_inputs: Mismatch | None) -> bool:
    """Whether a node that is right on the inputs that it got has turned their rounding into another answer."""
    if in_inputs and not (in_inputs.kind == "values" and is_float(str(in_inputs.tensor.actual_dtype))):
        return False
    discrete = not is_float(str(found.tensor.expected_dtype).removeprefix("sequence("))
    return found.kind != "values" or discrete or op in ops.STEP_FUNCTIONS


def _check(
    run: SubgraphRun,
    at: int,
    given: Mapping[str, Stored],
    own: list[Tensor],
    tensors: list[Tensor],
    fused_with: Sequence[int] = (),
) -> NodeCheck:
    errors = {tensor.name: tensor.error for tensor in own}
    decision, worst = Reason.WITHIN_LIMIT(), mismatch(*own)
    if worst and worst.kind in ("dtype", "shape"):
        return NodeCheck(Reason.NOT_REACHED(), worst, tensors, errors)
    if not worst and not fused_with and is_compared_exactly(run.trace, at):
        moved = (wrongly_moved(tensor, run.trace.precision([at])) for tensor in own)
        differing = list(filter(None, moved))
        marked = {found.tensor.name: found.tensor for found in differing}
        tensors = [marked.get(tensor.name, tensor) if tensor in own else tensor for tensor in tensors]
        own = [marked.get(tensor.name, tensor) for tensor in own]
    else:
        differing = list(filter(None, map(mismatch, own)))
    for found in differing:
        node = NodeMismatch(run, at, given, found.tensor, own, fused_with=fused_with)
        kind = node.expected.dtype.kind if isinstance(node.expected, np.ndarray) else "c"
        explained = None if kind == "c" else explain(Scope.TEXT if kind == "O" else Scope.NODE, node)
        if explained is None:
            return NodeCheck(Reason.NOT_REACHED(), found, tensors, errors)
        decision = decision if decision.verdict == "unchecked" else explained
    return NodeCheck(decision, None, tensors, errors)
