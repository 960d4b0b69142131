"""From faulty regions to root causes at nodes of the original."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.index import Origin
from onnxdbg.inspectors._compare import mismatch
from onnxdbg.locate.nested import FAILURES
from onnxdbg.locate.shrink import first_showing
from onnxdbg.rewrite.judge import Judgement, failed
from onnxdbg.rewrite.nodes import changes
from onnxdbg.rewrite.regions import Region
from onnxdbg.rewrite.search import Comparison
from onnxdbg.runner.outcome import Failure, same_fault
from onnxdbg.runner.runner import OutOfTimeError

MOST_CHANGES = 4
MANY_OPERATORS = 3


@dataclass
class Fault:
    nodes: list[int]  # none where the rewrite fails as a whole
    regions: list[Region]  # the first shows it
    judgement: Judgement
    facts: list[str]


def faults(comparison: Comparison) -> list[Fault]:
    failure = comparison.untouched.failure
    if failure and _fails_everywhere(comparison, failure):
        return [_whole(failure, "Nearly every part of it fails in that way, so no node is at fault.")]
    found = _merged(comparison, comparison.faulty)
    if failure and not any(fault.judgement.kind in FAILURES for fault in found):
        return _with_failure(comparison, found, failure)
    return found or list(_accumulated_overflow(comparison))


def _merged(comparison: Comparison, regions: Sequence[Region]) -> list[Fault]:
    """Overlapping regions show one fault when it lies in what they share."""
    layout = comparison.layout
    found: list[Fault] = []
    sound = [r for r in comparison.regions if comparison.judgement(r).verdict in ("match", "tolerated")]
    cleared, cleared_others = {at for r in sound for at in r.nodes}, {at for r in sound for at in r.others}
    for region in regions:
        judgement = comparison.judgement(region)
        nodes = judgement.culprits or layout.suspects(region, cleared)
        facts = [*judgement.facts, *_evidence(comparison, region, nodes)]
        doubted = {
            at for at in region.others if layout.theirs.node_origin(at) == Origin.DATA
        } - cleared_others
        for fault in found:
            if shared := [at for at in fault.nodes if at in nodes]:
                fault.nodes = shared
            elif (
                not judgement.culprits and facts == judgement.facts and doubted & set(fault.regions[0].others)
            ):
                fault.nodes = sorted([*fault.nodes, *nodes])
            else:
                continue
            fault.regions.append(region)
            break
        else:
            found.append(Fault(nodes, [region], judgement, facts))
    return found


def _evidence(comparison: Comparison, region: Region, nodes: Sequence[int]) -> list[str]:
    layout, found = comparison.layout, []
    for at in nodes if len(nodes) == 1 else ():
        if (other := layout.namesake(region, at)) is not None:
            found += list(changes(layout.ours, at, layout.theirs, other))[:MOST_CHANGES]
        elif not any(layout.theirs.ops[other] == layout.ours.ops[at] for other in region.others):
            found += (
                ["No node of its kind is left there."]
                if len(layout.actors(region)) > len(region.others)
                else []
            )
    failing = [at for at in region.others if at in comparison.stand.failures]
    if failing and comparison.judgement(region).kind in FAILURES:
        found.append(f"The rewrite's node that fails is {layout.theirs.label(failing[0])}.")
    return found


def _whole(failure: Failure, remark: str) -> Fault:
    judgement = failed(failure)
    return Fault([], [], judgement, [*judgement.facts, remark])


def _fails_everywhere(comparison: Comparison, failure: Failure) -> bool:
    stand = comparison.stand
    alike = [at for at, one in stand.failures.items() if same_fault(failure, one)]
    many = len({stand.theirs.ops[at] for at in alike}) >= min(
        MANY_OPERATORS, max(len(set(stand.theirs.ops)), 2)
    )
    return many and all(comparison.judgement(region).verdict == "fault" for region in comparison.regions)


def _with_failure(comparison: Comparison, found: list[Fault], failure: Failure) -> list[Fault]:
    """The rewrite does not run, though each region does on the reference's values."""
    stand = comparison.stand
    judgement, at = failed(failure), min(stand.failures, default=None)
    if found and (at is not None or any(fault.judgement.kind in ("dtype", "shape") for fault in found)):
        where = "" if at is None else f" at {stand.theirs.label(at)}"
        cause = next((fault for fault in found if fault.judgement.kind in ("dtype", "shape")), found[0])
        cause.facts.append(f"The rewrite then fails{where}, which is not at fault.")
        return found
    with contextlib.suppress(OutOfTimeError):
        at = _first_refused(comparison, failure) if at is None else at
    region = next((region for region in comparison.regions if at in region.others), None)
    if at is None or region is None:
        where = "No part of it fails in that way." if at is None else f"It fails at {stand.theirs.label(at)}."
        return [_whole(failure, where), *found]
    facts = [*judgement.facts, f"The rewrite's node that fails is {stand.theirs.label(at)}."]
    return [*found, Fault(comparison.layout.suspects(region, ()), [region], judgement, facts)]


def _first_refused(comparison: Comparison, failure: Failure) -> int | None:
    """With the types that the rewrite declares, which the runs of its regions leave out."""
    stand = comparison.stand
    theirs, cutter = stand.theirs, Cutter(stand.theirs, stand.feeds(comparison.layout.pairs))

    def shows(nodes: Sequence[int]) -> bool:
        outputs = [name for name in theirs.all_writes(nodes) if name in theirs.outputs]
        piece = cutter.cut(nodes, outputs or theirs.writes[nodes[-1]])
        if not outputs:
            body = piece.model.proto.graph
            for output in body.output:
                output.CopyFrom(theirs.value_info.get(output.name, output))
        return same_fault(failure, stand.submit(piece).failure)

    nodes = range(len(theirs))
    if failure.kind == "timeout" or not nodes or not shows(nodes):
        return None
    return first_showing(nodes, shows) - 1


def _accumulated_overflow(comparison: Comparison) -> Iterator[Fault]:
    """Small errors can add up to a NaN that no region makes of the reference's values."""
    ours = comparison.stand.ours

    def spoilt(name: str) -> bool:
        tensor = comparison.accumulated(name)
        return bool(tensor and tensor._difference and tensor._difference.nonfinite)

    if not any(map(spoilt, ours.outputs)) or not any(
        comparison.judgement(r).lossy for r in comparison.regions
    ):
        return
    for region in comparison.regions:
        tensor = next((comparison.accumulated(name) for name in region.outputs if spoilt(name)), None)
        if tensor and (found := mismatch(tensor)):
            remark = "It shows only on the rewrite's own inputs to this node, whose rounding has added up."
            judgement = Judgement("fault").convict("nonfinite", tensor.name, found.message, remark)
            yield Fault(comparison.layout.suspects(region, ()), [region], judgement, judgement.facts)
            return
