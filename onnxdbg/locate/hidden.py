"""Pins wrong outputs that no exposed node accounts for: faults of fusion, which vanish when observed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxdbg.graph.twins import twins
from onnxdbg.inspectors._compare import mismatch
from onnxdbg.locate import evidence, fusions, roles
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.flips import LARGEST_FUSION, pin_flip
from onnxdbg.locate.judge import Ruling
from onnxdbg.locate.ledger import Ledger
from onnxdbg.locate.shrink import all_showing, first_showing, grow
from onnxdbg.locate.symptom import boundary_tensors, largest_error, symptom

SMALLEST_PART = 6
BLURRED = 30  # times the limit


def spoilt_part(bench: Bench, trial: Trial, *, in_parts: bool = True) -> Trial | None:
    """The trial, or a part of it, whose outputs rounding does not explain.

    A model that magnifies rounding a lot could hide any fault in it, so it is compared in ever smaller parts.
    """
    if symptom(bench, trial):
        return trial
    nodes = trial.nodes
    if not in_parts or len(nodes) <= SMALLEST_PART:
        return None
    if largest_error(bench, trial) <= BLURRED * bench.limit(nodes).l2:
        return None
    halves = (bench.run(half) for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]))
    return next(filter(None, (spoilt_part(bench, half) for half in halves if not half.failure)), None)


def hunt_hidden(bench: Bench, ledger: Ledger, whole: Trial, examine: Callable[[Sequence[int]], bool]) -> bool:
    """Whether some node was retired."""
    bench.lab.tell("shrinking to the nodes that spoil the outputs")
    graph, nodes = bench.graph, list(whole.nodes)

    def shows(some: Sequence[int]) -> bool:
        trial = bench.run(some)
        return trial.failure.kind == "crash" if trial.failure else symptom(bench, trial) is not None

    among = nodes[: first_showing(nodes, shows)]
    group = grow(graph, among[-1], among, shows, LARGEST_FUSION)
    if group is None and pin_flip(bench, ledger, among, shows):
        return True
    group = group or grow(graph, among[-1], among, shows)
    if group is None or bench.run(group).failure:
        return False
    if examine(group):
        return True
    settle_group(bench, ledger, bench.run(group))
    repeats = [list(repeat.values()) for repeat in twins(graph, group, ledger.live)]
    for repeat in all_showing(repeats, lambda some: shows(sorted({at for one in some for at in one}))):
        if ledger.retired.isdisjoint(repeat) and not bench.run(repeat).failure:
            settle_group(bench, ledger, bench.run(repeat))
    return True


def settle_group(bench: Bench, ledger: Ledger, trial: Trial) -> None:
    """Blame or tolerate a smallest group that has a symptom."""
    found = symptom(bench, trial, sure=True)
    wrong = found or symptom(bench, trial)
    assert wrong
    reason = next(filter(None, (rule(bench, trial, wrong.tensor) for rule in fusions.RULES)), None)
    if found is None or reason:
        at = bench.graph.producer[wrong.tensor.name]
        reason = reason or f"rounding adds up over {evidence.labels(bench, trial.nodes)}"
        own = ledger.rulings[at].own_errors if at in ledger.rulings else {}
        ledger.retire(at, Ruling("tolerated", reason, tensors=[wrong.tensor], own_errors=own))
        return
    spoilt = [name for name, tensor in boundary_tensors(bench, trial).items() if mismatch(tensor)]
    culprits = roles.without_onlookers(bench.graph, roles.actors(bench.graph, trial.nodes), spoilt)
    if bench.unstable:
        fact = evidence.UNSTABLE
    elif bench.lenient:
        culprits = culprits[:-1] or culprits  # the last one only brings the error to light
        fact = "Large values hide the error in its own output."
    elif len(culprits) > 1:
        fact = "Each node is right alone and when its output is exposed, so the fault is in how they are combined."
    else:
        fact = "It is right when intermediates are exposed."
    ledger.blame(evidence.wrong_output(bench, culprits, found, trial, fact))
