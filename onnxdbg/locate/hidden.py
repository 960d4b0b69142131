"""Pins wrong outputs that no exposed node accounts for: faults of fusion, which vanish when observed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxdbg.graph.twins import twins
from onnxdbg.locate import evidence, roles
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.flips import LARGEST_FUSION, is_on_the_boundary, pin_flip
from onnxdbg.locate.judge import judge
from onnxdbg.locate.ledger import Ledger
from onnxdbg.locate.rounding import FLIP
from onnxdbg.locate.shrink import all_showing, first_showing, grow
from onnxdbg.locate.symptom import largest_error, symptom

SMALLEST_PART = 24
BLURRED = 30  # times the limit
VANISHES = (
    "Each node is right alone and when its output is exposed, so the fault is in how they are combined."
)


def spoilt_part(bench: Bench, trial: Trial) -> Trial | None:
    """The trial, or a part of it, whose outputs rounding does not explain.

    A model that magnifies rounding a lot could hide any fault in it, so it is compared in ever smaller parts.
    """
    if symptom(bench, trial):
        return trial
    nodes = trial.nodes
    if len(nodes) <= SMALLEST_PART or largest_error(bench, trial) <= BLURRED * bench.limit(nodes).l2:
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
    if group is None:
        return False
    trial = bench.run(group)
    if trial.failure:
        return False
    if examine(group) or _only_magnifies_rounding(bench, ledger, group, trial):
        return True
    culprits = roles.actors(graph, group)
    if not blame_group(bench, ledger, culprits, trial):
        return _tolerate(bench, ledger, culprits)
    for repeat in all_showing(twins(graph, group, ledger.live), lambda some: shows(_union(some))):
        if ledger.retired.isdisjoint(repeat.values()):
            blame_group(bench, ledger, sorted(repeat[at] for at in culprits), bench.run(repeat.values()))
    return True


def blame_group(bench: Bench, ledger: Ledger, culprits: list[int], trial: Trial) -> bool:
    found = None if trial.failure else symptom(bench, trial, sure=True)
    if found is None:
        return False
    facts = [VANISHES] if len(culprits) > 1 else ["It is right when intermediates are exposed."]
    if evidence.UNSTABLE in bench.lab.notes:
        facts = [evidence.UNSTABLE]
    ledger.blame(evidence.wrong_output(bench, culprits, found, trial, *facts))
    return True


def _union(repeats: Sequence[dict[int, int]]) -> list[int]:
    return sorted({at for repeat in repeats for at in repeat.values()})


def _only_magnifies_rounding(bench: Bench, ledger: Ledger, group: list[int], trial: Trial) -> bool:
    """Whether the last node is right on what the others, still fused, give it."""
    last = group[-1]
    if len(group) == 1 or not trial.values.keys() >= set(bench.graph.writes[last]):
        return False
    upstream = bench.run(group[:-1])
    if upstream.failure or symptom(bench, upstream) or not symptom(bench, trial, bench.graph.writes[last]):
        return False
    ruling = judge(bench, [last], {**upstream.values, **trial.values}, "isolated")[last]
    if ruling.verdict not in ("match", "tolerated") and not is_on_the_boundary(bench, last, trial):
        return False
    ruling.verdict, ruling.reason = "tolerated", ruling.reason or FLIP.format(op=bench.graph.ops[last])
    ruling.mismatch = None
    ledger.retire(last, ruling)
    return True


def _tolerate(bench: Bench, ledger: Ledger, nodes: list[int]) -> bool:
    """The group is at the edge of what rounding does, which is too little to blame it for."""
    if nodes[-1] not in ledger.rulings:
        return False
    ruling = ledger.rulings[nodes[-1]]
    ruling.verdict, ruling.reason = "tolerated", f"rounding adds up over {evidence.labels(bench, nodes)}"
    ledger.retire(nodes[-1], ruling)
    return True
