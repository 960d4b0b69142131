"""From faulty regions to root causes at nodes of the original."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxdbg.base.status import FAILURES
from onnxdbg.engine.shrink import first_showing
from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.index import Origin
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.rewrite.alignment import Region
from onnxdbg.search.rewrite.judge import RegionCheck, failed
from onnxdbg.search.rewrite.nodes import changes
from onnxdbg.search.rewrite.search import RewriteSearch
from onnxdbg.worker.outcome import Failure, same_fault
from onnxdbg.worker.runner import OutOfTimeError

MOST_CHANGES = 4
MANY_OPERATORS = 3


@dataclass
class Fault:
    """One root cause in the rewrite, with the regions that show it."""

    nodes: list[int]  # none where the rewrite fails as a whole
    regions: list[Region]  # the first shows it
    check: RegionCheck
    facts: list[str]


def faults(comparison: RewriteSearch) -> list[Fault]:
    failure = comparison.untouched.failure
    if failure and _fails_everywhere(comparison, failure):
        return [_whole(failure, "Nearly every part of it fails in that way, so no node is at fault.")]
    found = _merged(comparison, comparison.faulty)
    if (
        failure
        and failure.stage in ("import", "compile")
        and not any(same_fault(failure, f.check.failure) for f in found)
    ):
        # Our cuts leave out the types that the rewrite declares, and may then fail at another node than it does.
        found = [fault for fault in found if fault.check.failure is None]
    if failure and not any(fault.check.kind in FAILURES for fault in found):
        return _with_failure(comparison, found, failure)
    return found or list(_accumulated_overflow(comparison))


def _merged(comparison: RewriteSearch, regions: Sequence[Region]) -> list[Fault]:
    """Overlapping regions show one fault when it lies in what they share."""
    alignment = comparison.alignment
    found: list[Fault] = []
    sound = [r for r in comparison.regions if comparison.check(r).verdict in ("match", "tolerated")]
    cleared, cleared_others = {at for r in sound for at in r.nodes}, {at for r in sound for at in r.others}
    for region in regions:
        check = comparison.check(region)
        nodes = check.culprits or alignment.suspects(region, cleared)
        facts = [*check.facts, *_evidence(comparison, region, nodes)]
        suspected = {
            at for at in region.others if alignment.theirs.node_origin(at) == Origin.DATA
        } - cleared_others
        for fault in found:
            if shared := [at for at in fault.nodes if at in nodes]:
                fault.nodes = shared
            elif not check.culprits and facts == check.facts and suspected & set(fault.regions[0].others):
                fault.nodes = sorted([*fault.nodes, *nodes])
            else:
                continue
            fault.regions.append(region)
            break
        else:
            found.append(Fault(nodes, [region], check, facts))
    return found


def _evidence(comparison: RewriteSearch, region: Region, nodes: Sequence[int]) -> list[str]:
    alignment, found = comparison.alignment, []
    for at in nodes if len(nodes) == 1 else ():
        if (other := alignment.namesake(region, at)) is not None:
            dangling = comparison.runner.rewrite.dangling.intersection(alignment.theirs.reads[other])
            found += (
                [] if dangling else list(changes(alignment.ours, at, alignment.theirs, other))[:MOST_CHANGES]
            )
        elif not any(alignment.theirs.ops[other] == alignment.ours.ops[at] for other in region.others):
            found += (
                ["No node of its kind is left there."]
                if len(alignment.data_nodes(region)) > len(region.others)
                else []
            )
    if not region.others and all(
        name in alignment.theirs.initializers for name in alignment.their_names(region.outputs)
    ):
        found.append("The rewrite has folded this into a constant.")
    failing = [at for at in region.others if at in comparison.runner.failures]
    if failing and comparison.check(region).kind in FAILURES:
        found.append(f"The rewrite's node that fails is {alignment.theirs.label(failing[0])}.")
    return found


def _whole(failure: Failure, remark: str) -> Fault:
    check = failed(failure)
    return Fault([], [], check, [*check.facts, remark])


def _fails_everywhere(comparison: RewriteSearch, failure: Failure) -> bool:
    runner = comparison.runner
    alike = [at for at, one in runner.failures.items() if same_fault(failure, one)]
    many = len({runner.theirs.ops[at] for at in alike}) >= min(
        MANY_OPERATORS, max(len(set(runner.theirs.ops)), 2)
    )
    return many and all(comparison.check(region).verdict == "diverged" for region in comparison.regions)


def _with_failure(comparison: RewriteSearch, found: list[Fault], failure: Failure) -> list[Fault]:
    """The rewrite does not run, though each region does on the reference's values."""
    runner = comparison.runner
    own = [
        at
        for at, one in runner.failures.items()
        if failure.stage not in ("import", "compile") or same_fault(failure, one)
    ]
    check, at = failed(failure), min(own, default=None)
    if found and (at is not None or any(fault.check.kind in ("dtype", "shape") for fault in found)):
        where = "" if at is None else f" at {runner.theirs.label(at)}"
        cause = next((fault for fault in found if fault.check.kind in ("dtype", "shape")), found[0])
        cause.facts.append(f"Because of this, the rewrite as a whole then fails{where}.")
        return found
    with contextlib.suppress(OutOfTimeError):
        at = _first_refused(comparison, failure) if at is None else at
    region = next((region for region in comparison.regions if at in region.others), None)
    if at is None or region is None:
        where = (
            "No part of it fails in that way." if at is None else f"It fails at {runner.theirs.label(at)}."
        )
        return [_whole(failure, where), *found]
    facts = [*check.facts, f"The rewrite's node that fails is {runner.theirs.label(at)}."]
    return [*found, Fault(comparison.alignment.suspects(region, ()), [region], check, facts)]


def _first_refused(comparison: RewriteSearch, failure: Failure) -> int | None:
    """With the types that the rewrite declares, which the runs of its regions leave out."""
    runner = comparison.runner
    theirs, cutter = runner.theirs, Cutter(runner.theirs, runner.feeds(comparison.alignment.pairs))

    def shows(nodes: Sequence[int]) -> bool:
        outputs = [name for name in theirs.all_writes(nodes) if name in theirs.outputs]
        subgraph = cutter.cut(nodes, outputs or theirs.writes[nodes[-1]])
        if not outputs:
            body = subgraph.model.proto.graph
            for output in body.output:
                output.CopyFrom(theirs.value_info.get(output.name, output))
        return same_fault(failure, runner.submit(subgraph).failure)

    nodes = range(len(theirs))
    if failure.kind == "timeout" or not nodes or not shows(nodes):
        return None
    return first_showing(nodes, shows) - 1


def _accumulated_overflow(comparison: RewriteSearch) -> Iterator[Fault]:
    """Small errors can add up to a NaN that no region makes of the reference's values."""
    ours = comparison.runner.ours

    def overflowed(name: str) -> bool:
        tensor = comparison.accumulated(name)
        return bool(tensor and tensor.difference and tensor.difference.nonfinite)

    if not any(map(overflowed, ours.outputs)) or not any(
        comparison.check(r).lossy for r in comparison.regions
    ):
        return
    for region in comparison.regions:
        tensor = next((comparison.accumulated(name) for name in region.outputs if overflowed(name)), None)
        if tensor and (found := mismatch(tensor)):
            remark = "It shows only on the rewrite's own inputs to this node, whose rounding has added up."
            check = RegionCheck().fail("nonfinite", tensor.name, found.message, remark)
            yield Fault(comparison.alignment.suspects(region, ()), [region], check, check.facts)
            return
