"""A dump as the reference. It may hold the final outputs alone, so it cannot judge the target's nodes itself."""

from __future__ import annotations

from dataclasses import replace

from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.results import GraphResult
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.dumps.replay import Replay


def combine(replay: Replay, replayed: GraphResult, searched: GraphResult) -> GraphResult:
    """The dump judges onnxruntime, and onnxruntime then judges the target, since it has every tensor."""
    trace, session = replay.trace, replay.trace.session
    limit = max(
        trace.limit(range(len(trace.graph))),
        *(t.limit for t in replay.tensors.values() if t.limit),
        key=lambda each: each.l2,
    )
    recorded = [
        tensor for tensor in searched.outputs if tensor.name in replay.dumped and tensor.actual_source
    ]
    actual = session.workspace.store({tensor.name: tensor.actual for tensor in recorded})
    direct = {
        name: trace.compare(name, value, limit, "untouched", replay.dumped[name])
        for name, value in actual.items()
    }
    searched.outputs = [direct.get(tensor.name, tensor) for tensor in searched.outputs]
    if (
        replayed.findings
        and searched.findings
        and len(direct) == len(searched.outputs)
        and not mismatch(*direct.values())
    ):
        session.note(
            "The target gives the recorded outputs and onnxruntime does not, so only those were compared."
        )
        for node in searched.nodes:
            node.decision = node.decision if node.fallback or not node.ran else Reason.THROUGH_READERS()
        return replace(searched, findings=[], outputs_explained=True)
    session.note("The recording was compared with onnxruntime, and the target with onnxruntime's tensors.")
    verdicts = {
        node.name: node.decision for node in replayed.nodes if node.verdict in ("diverged", "unchecked")
    }
    for node in searched.nodes:
        if node.verdict != "diverged" and node.op_type != "Constant":
            node.decision = verdicts.get(node.name, node.decision)
    searched.findings += replayed.findings
    searched.outputs_explained &= replayed.outputs_explained
    return searched
