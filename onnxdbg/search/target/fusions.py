"""Pins wrong outputs that no exposed node accounts for: faults of fusion, which vanish when observed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxdbg.base.thresholds import LARGE_ERROR_FACTOR
from onnxdbg.engine.batches import halves
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.shrink import Shows, all_showing, first_showing, grow
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph.repeats import find_repeats
from onnxdbg.measure.compare import Mismatch, mismatch
from onnxdbg.search.target import evidence
from onnxdbg.search.target.artifacts import is_right_when_hidden, is_same_fault
from onnxdbg.search.target.culprits import without_operands, without_side_readers
from onnxdbg.search.target.state import SearchState
from onnxdbg.search.target.whole_model import blame_value_info
from onnxdbg.tolerance.fused import makes_decision
from onnxdbg.tolerance.groups import USUAL, Criteria, FusedMismatch, unexplained
from onnxdbg.tolerance.nodes import NodeCheck, check_alone

LARGEST_FUSION = 63
SMALLEST_PART = 6


def wrong_part(runner: SubgraphRunner, run: SubgraphRun, criteria: Criteria) -> SubgraphRun | None:
    """The run, or a part of it, whose outputs rounding does not explain.

    A model that magnifies rounding a lot could hide any fault in it, so it is compared in ever smaller parts.
    """
    if unexplained(run, criteria):
        return run
    nodes = run.nodes
    if criteria.whole_limit or len(nodes) <= SMALLEST_PART:
        return None
    if run.largest_error() <= LARGE_ERROR_FACTOR * runner.trace.limit(nodes).l2:
        return None
    return next(
        filter(
            None,
            (
                wrong_part(runner, half, criteria)
                for half in map(runner.run, halves(nodes))
                if not half.failure
            ),
        ),
        None,
    )


def locate_fusion(
    runner: SubgraphRunner,
    state: SearchState,
    whole: SubgraphRun,
    criteria: Criteria,
    examine: Callable[[Sequence[int]], bool],
) -> bool:
    """Whether some node was substituted."""
    runner.session.tell("shrinking to the nodes that change the outputs")
    graph, nodes = runner.graph, list(whole.nodes)

    def shows(some: Sequence[int]) -> bool:
        run = runner.run(some)
        return run.failure.kind == "crash" if run.failure else unexplained(run, criteria) is not None

    among = nodes[: first_showing(nodes, shows)]

    def shows_the_same(some: Sequence[int]) -> bool:
        return shows(some) and is_same_fault(runner, runner.run(some), runner.run(among))

    group = grow(graph, among[-1], among, shows_the_same, LARGEST_FUSION)
    group = group or grow(graph, among[-1], among, shows, LARGEST_FUSION)
    if group is None and substitute_flip(runner, state, among, shows):
        return True
    group = group or grow(graph, among[-1], among, shows)
    if group is None or runner.run(group).failure:
        return False
    if examine(group):
        return True
    found = unexplained(runner.run(group), criteria)
    name = found.tensor.name if found else ""
    if found and name not in whole.outputs and is_right_when_hidden(runner, state, runner.run(group), name):
        runner.unexposable.add(name)
        return True
    settle_group(runner, state, runner.run(group), criteria)
    repeats = [list(repeat.values()) for repeat in find_repeats(graph, group, state.live)]
    for repeat in all_showing(repeats, lambda some: shows(sorted({at for one in some for at in one}))):
        if state.substituted.isdisjoint(repeat) and not runner.run(repeat).failure:
            settle_group(runner, state, runner.run(repeat), criteria)
    return True


def settle_group(
    runner: SubgraphRunner, state: SearchState, run: SubgraphRun, criteria: Criteria = USUAL
) -> None:
    """Blame or tolerate a smallest group whose outputs differ."""
    found = unexplained(run, replace(criteria, any_draw=True))
    wrong = found or unexplained(run, criteria)
    assert wrong
    decision = FusedMismatch(runner, run, wrong.tensor, criteria).excuse()
    if found is None or decision:
        at = runner.graph.producer[wrong.tensor.name]
        decision = decision or Reason.ROUNDING_ADDS_UP(runner.graph.labels(run.nodes))
        own = state.checks[at].own_errors if at in state.checks else {}
        state.substitute(at, NodeCheck(decision, tensors=[wrong.tensor], own_errors=own))
        return
    blame_group(runner, state, run, found, criteria)


def blame_group(
    runner: SubgraphRunner, state: SearchState, run: SubgraphRun, found: Mismatch, criteria: Criteria = USUAL
) -> None:
    if blame_value_info(runner, state, run):
        return
    differing = [name for name, tensor in run.tensors.items() if mismatch(tensor)]
    culprits = without_side_readers(runner.graph, without_operands(runner.graph, run.nodes), differing)
    if len(culprits) == 1 and not runner.unstable:  # its computed constants may be folded wrongly
        culprits = runner.graph.without_constants(runner.graph.ancestors(culprits[0], run.nodes)) or culprits
    if runner.unstable:
        fact = evidence.UNSTABLE
    elif criteria.whole_limit:
        culprits = culprits[:-1] or culprits  # the last one only brings the error to light
        fact = "Large values hide the error in its own output."
    elif len(culprits) > 1:
        fact = "Each node is right alone and when its output is exposed, so the fault is in how they are combined."
    else:
        fact = "It is right when intermediates are exposed."
    state.blame(evidence.wrong_output(runner, culprits, found, run, fact))


def substitute_flip(runner: SubgraphRunner, state: SearchState, nodes: Sequence[int], shows: Shows) -> bool:
    """Substitute the deciding nodes that are right in themselves and whose substitution ends the difference.

    Rounding can add up over many nodes and tip one decision, such as a Ceil that sets a length. No small group shows
    that, and exposing changes it. A fault upstream is not lost: their inputs are compared in the next round.
    """
    deciders = [at for at in nodes if makes_decision(runner.trace, at)]

    def cures(pinned: Sequence[int]) -> bool:
        return not shows(sorted(set(nodes).difference(pinned)))

    if not deciders or not cures(deciders):
        return False
    pinned = deciders[: first_showing(deciders, cures)]
    run = runner.expose(pinned, apart=True)
    checks = {} if run.failure else {at: check_alone(run, at) for at in pinned}
    if not checks or any(check.mismatch for check in checks.values()):
        return False
    checks[pinned[-1]].decision = Reason.FLIP(runner.graph.ops[pinned[-1]])
    for at, check in checks.items():
        state.substitute(at, check)
    return True
