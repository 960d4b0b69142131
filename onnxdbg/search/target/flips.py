"""Rounding that adds up over many nodes and tips one decision, such as a Ceil that sets a length.

No small group shows such a difference, and exposing tensors changes the rounding that causes it.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.shrink import Shows, first_showing
from onnxdbg.engine.subgraphs import SubgraphRunner
from onnxdbg.search.target.state import SearchState
from onnxdbg.tolerance.fused import makes_decision
from onnxdbg.tolerance.nodes import check_alone

LARGEST_FUSION = 63


def substitute_flip(runner: SubgraphRunner, state: SearchState, nodes: Sequence[int], shows: Shows) -> bool:
    """Substitute the deciding nodes that are right in themselves and whose standing in ends the difference.

    A fault upstream of them is not lost: their inputs are compared in the next round.
    """
    deciders = [at for at in nodes if makes_decision(runner.trace, at)]

    def cures(pinned: Sequence[int]) -> bool:
        return not shows(sorted(set(nodes).difference(pinned)))

    if not deciders or not cures(deciders):
        return False
    pinned = deciders[: first_showing(deciders, cures)]
    run = runner.expose(pinned, apart=True)
    checks = {} if run.failure else {at: check_alone(runner, at, run.values) for at in pinned}
    if not checks or any(check.mismatch for check in checks.values()):
        return False
    checks[pinned[-1]].decision = Reason.FLIP(runner.graph.ops[pinned[-1]])
    for at, check in checks.items():
        state.substitute(at, check)
    return True
