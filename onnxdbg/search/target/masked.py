"""Faults whose wrong values die out before the outputs, so that the rest of the model need not be converted again."""

from __future__ import annotations

from collections.abc import Mapping

from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.target.exposed import run_exposed
from onnxdbg.search.target.state import SearchState
from onnxdbg.search.target.substituted import NEIGHBOURS
from onnxdbg.tolerance.groups import unexplained
from onnxdbg.tolerance.nodes import NodeCheck, check_exposed

MOST_SPOILT = 32
MOST_SHARE = 0.5  # of the nodes; beyond it, another round costs little more


def spoilt_nodes_pass(
    runner: SubgraphRunner, state: SearchState, whole: SubgraphRun, checks: Mapping[int, NodeCheck]
) -> bool:
    """Whether only a few nodes got wrong inputs from the culprits among `checks`, and they pass on right ones.

    They are rerun exposed, and fused with their neighbours, since wrong inputs could hide a fault of either kind.
    """
    graph, live = runner.graph, state.live
    spoilt, wrong = [], set[str]()
    for at, check in sorted(checks.items()):
        if at not in state.substituted and not wrong.isdisjoint(graph.reads[at]):
            spoilt.append(at)
        elif at not in state.substituted:
            if not _has_passed(check):
                return False
            continue
        wrong.update(tensor.name for tensor in check.tensors if mismatch(tensor))
    if len(spoilt) > MOST_SPOILT or not wrong.isdisjoint(whole.outputs):
        return False
    around = {near for at in spoilt for near in (at, *graph.nearest(at, live)[:NEIGHBOURS])}
    if len(around) > MOST_SHARE * len(live):
        return False
    seen = run_exposed(runner, spoilt)
    again = check_exposed(runner, seen.nodes, seen.values)
    if seen.failures or not all(map(_has_passed, again.values())):
        return False
    fused = runner.run(around)
    if fused.failure or unexplained(runner, fused):
        return False
    state.record(again)
    return True


def _has_passed(check: NodeCheck) -> bool:
    return not (check.pending or check.mismatch or check.passes_on_difference)
