"""The original beside the rewrite on one sample: how each region of the rewrite runs, and which faults it has."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from onnxdbg.base.records import Tensor
from onnxdbg.base.status import FAILURES
from onnxdbg.base.store import Stored
from onnxdbg.engine.batches import run_together
from onnxdbg.engine.shrink import first_showing
from onnxdbg.graph.cut import Cutter, Subgraph
from onnxdbg.measure.compare import mismatch
from onnxdbg.measure.precision import coarsest, is_float
from onnxdbg.search.regions import RegionFault, RegionSearch
from onnxdbg.search.regions.cut import Region
from onnxdbg.search.rewrite.judge import RewriteCheck, RewriteJudge, failed, measured
from onnxdbg.search.rewrite.pairs import (
    Counterpart,
    GraphAlignment,
    changes,
    pair_backwards,
    pair_by_name,
    pair_folded,
    pair_forwards,
)
from onnxdbg.search.rewrite.runner import RewriteRunner
from onnxdbg.worker.outcome import Failure, Outcome, same_fault
from onnxdbg.worker.runner import OutOfTimeError

MOST_CHANGES = 4
MANY_OPERATORS = 3


class RewriteSearch(RegionSearch[Counterpart, RewriteCheck]):
    """Both sides of a region get the original's values, as the reference computed them."""

    new_check = RewriteCheck

    def __init__(self, runner: RewriteRunner) -> None:
        self.runner, self.expected = runner, runner.trace.expected
        named = pair_by_name(runner.ours, runner.theirs, runner.rewrite, self.expected)
        super().__init__(runner.trace, pair_forwards(runner.ours, runner.theirs, named, self.expected))
        self.untouched = Outcome()
        self._accumulated: dict[str, Tensor] = {}

    def pair(self, pairs: Mapping[str, Counterpart]) -> None:
        self.alignment = GraphAlignment(self.runner.ours, self.runner.theirs, pairs)
        super().pair(pairs)

    def cut(self, outputs: Sequence[str], paired: Collection[str]) -> Region:
        return self.alignment.region(outputs, paired)

    def is_final(self, name: str) -> bool:
        return super().is_final(name) and self.pairs[name].name in self.runner.theirs.outputs

    def try_whole(self) -> None:
        """The rewrite exactly as the user would run it."""
        self.session.tell("running the rewrite")
        with contextlib.suppress(OutOfTimeError):
            self.untouched = self.runner.submit(
                Subgraph(self.runner.theirs.model, self.runner.feeds(self.pairs))
            )

    def search(self) -> None:
        self.runner.expose(self.pairs)
        super().search()
        self._narrow()

    def accumulated(self, name: str) -> Tensor | None:
        """The tensor as the rewrite computes it from the model's inputs."""
        runner, other = self.runner, self.pairs.get(name)
        if other is None or other.name not in runner.seen or other.name in runner.substituted:
            return None
        if name not in self._accumulated:
            self._accumulated[name] = self.against_reference(name, runner.seen[other.name], "exposed")
        return self._accumulated[name]

    def against_reference(self, name: str, value: Stored, run: str) -> Tensor:
        limit = coarsest([value.dtype, self.expected[name].dtype]).limit(self.session.tolerance)
        return self.runner.compare(name, self.pairs[name], value, limit, run)

    def measure(self, regions: Sequence[Region]) -> dict[Region, RewriteCheck]:
        """Regions whose inputs had not drifted in the exposed run need no other."""
        runner, alignment, found, pending = self.runner, self.alignment, {}, []
        for region in regions:
            failures = [runner.failures[at] for at in region.others if at in runner.failures]
            names = alignment.their_names(region.outputs)
            undisturbed = all(self._is_exact(name) for name in region.other_inputs)
            if failures and (undisturbed or failures[0].kind == "timeout"):
                found[region] = failed(failures[0])
            elif all(name in runner.theirs.initializers for name in names):  # it was folded
                folded = {name: runner.store(runner.theirs.initializer_value(name)) for name in names}
                found[region] = measured(runner, alignment, region, folded)
            elif undisturbed and all(n in runner.seen and n not in runner.substituted for n in names):
                found[region] = measured(runner, alignment, region, runner.seen)
            else:
                pending.append(region)

        def run(some: Sequence[Region]) -> Outcome:
            fed = runner.all_fed((name for region in some for name in region.other_inputs), self.pairs)
            outputs = alignment.their_names([name for region in some for name in region.outputs])
            return runner.on_rewrite(sorted({at for region in some for at in region.others}), outputs, fed)

        for region, outcome in _together(pending, run):
            failure = outcome.failure
            found[region] = (
                failed(failure) if failure else measured(runner, alignment, region, outcome.values)
            )
        self._add_baselines({region: check for region, check in found.items() if check.own})
        return {region: found[region] for region in regions}

    def judge(self, region: Region, check: RewriteCheck) -> RewriteCheck:
        return RewriteJudge(self.runner, self.alignment, region, check).run()

    def _is_exact(self, name: str) -> bool:
        other = self.pairs[name]
        if name not in self.runner.ours.producer or other.name in self.runner.substituted:
            return True
        tensor = self.accumulated(name)
        same_type = tensor is not None and self.runner.seen[other.name].dtype == tensor.expected_dtype
        return same_type and tensor is not None and tensor.error == 0

    def _add_baselines(self, results: dict[Region, RewriteCheck]) -> None:
        runner, pairs, expected = self.runner, self.pairs, self.expected
        given = {name: expected[name] for region in results for name in region.inputs}
        for name in dict.fromkeys(name for region in results for name in region.other_inputs):
            value = runner.decoded(name, pairs[name], runner.fed(name, pairs[name]))
            given[name] = value if value.dtype == expected[name].dtype else expected[name]
        for region, result in results.items():
            result.given = {name: given[name] for name in (*region.inputs, *region.other_inputs)}
            result.baseline = {name: expected[name] for name in region.outputs}

        def run(some: Sequence[Region]) -> Outcome:
            outputs = [name for region in some for name in region.outputs]
            return runner.on_original(sorted({at for region in some for at in region.nodes}), outputs, given)

        rounded = [r for r in results if any(given[name] is not expected[name] for name in r.inputs)]
        for region, outcome in _together(rounded, run):
            if not outcome.failure:
                results[region].baseline = {name: outcome.values[name] for name in region.outputs}

    def false_pairs(self) -> set[str]:
        return self._absorbed() or super().false_pairs()

    def _absorbed(self) -> set[str]:
        """Names that other operators now write, where the model's float outputs are none the worse for it."""
        ours, theirs = self.runner.ours, self.runner.theirs
        finals = [self.accumulated(name) for name in ours.outputs]
        if not all(t and is_float(str(t.expected_dtype)) and not mismatch(t) for t in finals):
            return set()
        return {
            name
            for region in self.faulty
            if self.check(region).kind in ("values", "shape") and not self.check(region).lossy
            if [ours.ops[at] for at in region.nodes[-1:]] != [theirs.ops[at] for at in region.others[-1:]]
            for name in region.outputs
            if name not in ours.outputs
        }

    def _narrow(self) -> None:
        """Split faulty regions further where their ends are alike on both sides, as after renaming or folding."""
        runner, before = self.runner, self.pairs
        wide = [region for region in self.faulty if len(self.graph.main_nodes(region.nodes)) > 1]
        pairs = pair_backwards(
            runner.ours, runner.theirs, before, [n for region in wide for n in region.outputs]
        )
        inside = runner.ours.all_writes(at for region in self.faulty for at in region.nodes)
        pairs = pair_folded(runner.ours, runner.theirs, pairs, inside)
        if len(pairs) == len(before):
            return
        try:
            self.pair(pairs)
            runner.expose(pairs)
            super().search()
        except OutOfTimeError:
            self.pair(before)
            return
        if not self.faulty:
            self.pair(before)

    def faults(self, regions: Sequence[Region] | None = None) -> list[RegionFault]:
        """A rewrite that fails as the user runs it always has one."""
        failure = self.untouched.failure
        if failure and _fails_everywhere(self, failure):
            return [_whole(failure, "Nearly every part of it fails in that way, so no node is at fault.")]
        found = super().faults(regions)
        refused = failure and failure.is_before_running
        if failure and refused and not any(same_fault(failure, fault.check.failure) for fault in found):
            # Our cuts leave out the types that the rewrite declares, and may then fail at another node.
            found = [fault for fault in found if fault.check.failure is None]
        if failure and not any(fault.check.kind in FAILURES for fault in found):
            return _with_failure(self, found, failure)
        return found or list(_accumulated_overflow(self))

    def fault(self, region: Region, cleared: set[int]) -> RegionFault:
        """With both graphs at hand, it names only the nodes that the rewrite changed."""
        check = self.check(region)
        nodes = check.culprits or self.alignment.suspects(region, cleared)
        return RegionFault(nodes, [region], check, [*check.facts, *_evidence(self, region, nodes)])

    def join(self, fault: RegionFault, other: RegionFault, cleared: set[int]) -> bool:
        """It lies in the changed nodes that both share, or in a node of the rewrite that both do."""
        if shared := [at for at in fault.nodes if at in other.nodes]:
            fault.nodes = shared
            return True
        first, second = fault.regions[0], other.regions[0]
        common = set(self.runner.theirs.on_data(first.others)).intersection(second.others)
        sound = (at for region in self.regions if self.check(region).passed for at in region.others)
        if (
            not common
            or self.check(second).culprits
            or other.facts != other.check.facts
            or not common.difference(sound)
        ):
            return False
        fault.nodes = sorted([*fault.nodes, *other.nodes])
        return True


def _together(
    regions: Sequence[Region], run: Callable[[Sequence[Region]], Outcome]
) -> Iterator[tuple[Region, Outcome]]:
    return ((region, outcome) for some, outcome in run_together(regions, run) for region in some)


def _evidence(search: RewriteSearch, region: Region, nodes: Sequence[int]) -> list[str]:
    alignment, found = search.alignment, []
    for at in nodes if len(nodes) == 1 else ():
        if (other := alignment.namesake(region, at)) is not None:
            dangling = search.runner.rewrite.dangling.intersection(alignment.theirs.reads[other])
            found += (
                [] if dangling else list(changes(alignment.ours, at, alignment.theirs, other))[:MOST_CHANGES]
            )
        elif not any(alignment.theirs.ops[other] == alignment.ours.ops[at] for other in region.others):
            found += (
                ["No node of its kind is left there."]
                if len(alignment.ours.main_nodes(region.nodes)) > len(region.others)
                else []
            )
    if not region.others and all(
        name in alignment.theirs.initializers for name in alignment.their_names(region.outputs)
    ):
        found.append("The rewrite has folded this into a constant.")
    failing = [at for at in region.others if at in search.runner.failures]
    if failing and search.check(region).kind in FAILURES:
        found.append(f"The rewrite's node that fails is {alignment.theirs.label(failing[0])}.")
    return found


def _whole(failure: Failure, remark: str) -> RegionFault:
    check = failed(failure)
    return RegionFault([], [], check, [*check.facts, remark])


def _fails_everywhere(search: RewriteSearch, failure: Failure) -> bool:
    runner = search.runner
    alike = [at for at, one in runner.failures.items() if same_fault(failure, one)]
    many = len({runner.theirs.ops[at] for at in alike}) >= min(
        MANY_OPERATORS, max(len(set(runner.theirs.ops)), 2)
    )
    return many and all(search.check(region).verdict == "diverged" for region in search.regions)


def _with_failure(search: RewriteSearch, found: list[RegionFault], failure: Failure) -> list[RegionFault]:
    """The rewrite does not run, though each region does on the reference's values."""
    runner = search.runner
    own = [
        at for at, one in runner.failures.items() if not failure.is_before_running or same_fault(failure, one)
    ]
    check, at = failed(failure), min(own, default=None)
    if found and (at is not None or any(fault.check.kind in ("dtype", "shape") for fault in found)):
        where = "" if at is None else f" at {runner.theirs.label(at)}"
        cause = next((fault for fault in found if fault.check.kind in ("dtype", "shape")), found[0])
        cause.facts.append(f"Because of this, the rewrite as a whole then fails{where}.")
        return found
    with contextlib.suppress(OutOfTimeError):
        at = _first_refused(search, failure) if at is None else at
    region = next((region for region in search.regions if at in region.others), None)
    if at is None or region is None:
        where = (
            "No part of it fails in that way." if at is None else f"It fails at {runner.theirs.label(at)}."
        )
        return [_whole(failure, where), *found]
    facts = [*check.facts, f"The rewrite's node that fails is {runner.theirs.label(at)}."]
    return [*found, RegionFault(search.alignment.suspects(region, ()), [region], check, facts)]


def _first_refused(search: RewriteSearch, failure: Failure) -> int | None:
    """With the types that the rewrite declares, which the runs of its regions leave out."""
    runner = search.runner
    theirs, cutter = runner.theirs, Cutter(runner.theirs, runner.feeds(search.alignment.pairs))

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


def _accumulated_overflow(search: RewriteSearch) -> Iterator[RegionFault]:
    """Small errors can add up to a NaN that no region makes of the reference's values."""
    ours = search.runner.ours

    def overflowed(name: str) -> bool:
        tensor = search.accumulated(name)
        return bool(tensor and tensor.difference and tensor.difference.nonfinite)

    if not any(map(overflowed, ours.outputs)) or not any(search.check(r).lossy for r in search.regions):
        return
    for region in search.regions:
        tensor = next((search.accumulated(name) for name in region.outputs if overflowed(name)), None)
        if tensor and (found := mismatch(tensor)):
            remark = "It shows only on the rewrite's own inputs to this node, whose rounding has added up."
            check = RewriteCheck().fail("nonfinite", tensor.name, found.message, remark)
            yield RegionFault(search.alignment.suspects(region, ()), [region], check, check.facts)
            return
