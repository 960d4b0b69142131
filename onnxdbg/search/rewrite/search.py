"""The comparison of two graphs on one sample: pair their tensors, judge each region, and mend the pairing."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from onnxdbg.base.records import Tensor
from onnxdbg.base.store import Stored
from onnxdbg.base.thresholds import MERGING_FACTOR, MOST_MERGED_ERROR
from onnxdbg.engine.batches import parts, run_together
from onnxdbg.engine.reasons import Reason
from onnxdbg.graph.cut import Subgraph
from onnxdbg.measure.compare import mismatch
from onnxdbg.measure.precision import coarsest, is_float
from onnxdbg.search.rewrite.alignment import GraphAlignment, Region
from onnxdbg.search.rewrite.judge import RegionCheck, RegionJudge, failed, measured
from onnxdbg.search.rewrite.pairs import Pairs, pair_backwards, pair_by_name, pair_folded, pair_forwards
from onnxdbg.search.rewrite.runner import RewriteRunner
from onnxdbg.worker.outcome import Outcome
from onnxdbg.worker.runner import OutOfTimeError

NEAREST_FAULTS = 3


class RewriteSearch:
    """The original and the rewrite on one sample, with a check for each region."""

    def __init__(self, runner: RewriteRunner) -> None:
        self.runner = runner
        self.session = runner.session
        self.expected = runner.trace.expected
        named = pair_by_name(runner.ours, runner.theirs, runner.rewrite, self.expected)
        self._pair(pair_forwards(runner.ours, runner.theirs, named, self.expected))
        self.untouched = Outcome()
        self._checks: dict[Region, RegionCheck] = {}
        self._accumulated: dict[str, Tensor] = {}

    def try_whole(self) -> None:
        """The rewrite exactly as the user would run it."""
        self.session.tell("running the rewrite")
        with contextlib.suppress(OutOfTimeError):
            self.untouched = self.runner.submit(
                Subgraph(self.runner.theirs.model, self.runner.feeds(self.alignment.pairs))
            )

    def run(self) -> RewriteSearch:
        try:
            self.runner.expose(self.alignment.pairs)
            self._judge()
            while self._unpair_reused_names():
                self._judge()
            self._narrow()
        except OutOfTimeError:
            self.session.note_out_of_time()
        return self

    def check(self, region: Region) -> RegionCheck:
        return self._checks.get(region) or RegionCheck(Reason.OUT_OF_TIME())

    @property
    def faulty(self) -> list[Region]:
        return [region for region in self.regions if self.check(region).verdict == "diverged"]

    def accumulated(self, name: str) -> Tensor | None:
        """The tensor as the rewrite computes it from the model's inputs."""
        runner, other = self.runner, self.alignment.pairs.get(name)
        if other is None or other.name not in runner.seen or other.name in runner.stand_ins:
            return None
        if name not in self._accumulated:
            self._accumulated[name] = self.against_reference(name, runner.seen[other.name], "exposed")
        return self._accumulated[name]

    def against_reference(self, name: str, value: Stored, run: str) -> Tensor:
        limit = coarsest([value.dtype, self.expected[name].dtype]).limit(self.session.tolerance)
        return self.runner.compare(name, self.alignment.pairs[name], value, limit, run)

    def _pair(self, pairs: Pairs) -> None:
        self.alignment = GraphAlignment(self.runner.ours, self.runner.theirs, pairs)
        self.regions = self.alignment.regions()
        self._by_output = {name: region for region in self.regions for name in region.outputs}

    def _judge(self) -> None:
        self.session.tell("comparing every region")
        new = [region for region in self.regions if region not in self._checks]
        for regions in parts(new, lambda region: sum(self.expected[name].nbytes for name in region.outputs)):
            results = self._isolate(self.alignment, regions)
            given = self._replay({region: result for region, result in results.items() if result.own})
            for region in regions:
                result = results[region]
                if result.own:
                    inputs = {name: given[name] for name in (*region.inputs, *region.other_inputs)}
                    result = RegionJudge(self.runner, self.alignment, region, result, inputs).run()
                self._checks[region] = result

    def _isolate(self, alignment: GraphAlignment, regions: Sequence[Region]) -> dict[Region, RegionCheck]:
        """Regions whose inputs had not drifted in the exposed run need no other."""
        runner, found, pending = self.runner, {}, []
        for region in regions:
            failures = [runner.failures[at] for at in region.others if at in runner.failures]
            names = alignment.their_names(region.outputs)
            undisturbed = all(self._is_exact(name) for name in region.other_inputs)
            if failures and (undisturbed or failures[0].kind == "timeout"):
                found[region] = failed(failures[0])
            elif all(name in runner.theirs.initializers for name in names):  # it was folded
                values = map(runner.store, map(runner.theirs.initializer_value, names))
                found[region] = measured(
                    runner, alignment, region, dict(zip(region.outputs, values, strict=True))
                )
            elif undisturbed and all(n in runner.seen and n not in runner.stand_ins for n in names):
                raw = {name: runner.seen[other] for name, other in zip(region.outputs, names, strict=True)}
                found[region] = measured(runner, alignment, region, raw)
            else:
                pending.append(region)

        def run(some: Sequence[Region]) -> Outcome:
            fed = {
                alignment.pairs[n].name: runner.fed(n, alignment.pairs[n])
                for r in some
                for n in r.other_inputs
            }
            outputs = alignment.their_names([name for region in some for name in region.outputs])
            return runner.on_rewrite(sorted({at for region in some for at in region.others}), outputs, fed)

        for region, outcome in _together(pending, run):
            if outcome.failure:
                found[region] = failed(outcome.failure)
            else:
                raw = {name: outcome.values[alignment.pairs[name].name] for name in region.outputs}
                found[region] = measured(runner, alignment, region, raw)
        return found

    def _is_exact(self, name: str) -> bool:
        other = self.alignment.pairs[name]
        if name not in self.runner.ours.producer or other.name in self.runner.stand_ins:
            return True
        tensor = self.accumulated(name)
        same_type = tensor is not None and self.runner.seen[other.name].dtype == tensor.expected_dtype
        return same_type and tensor is not None and tensor.error == 0

    def _replay(self, results: dict[Region, RegionCheck]) -> dict[str, Stored]:
        """Give each region its baseline, and return the inputs as the rewrite's types round them."""
        runner, pairs, expected = self.runner, self.alignment.pairs, self.expected
        given = {name: expected[name] for region in results for name in region.inputs}
        for name in dict.fromkeys(name for region in results for name in region.other_inputs):
            value = runner.decoded(name, pairs[name], runner.fed(name, pairs[name]))
            given[name] = value if value.dtype == expected[name].dtype else expected[name]
        for region, result in results.items():
            result.baseline = {name: expected[name] for name in region.outputs}

        def run(some: Sequence[Region]) -> Outcome:
            outputs = [name for region in some for name in region.outputs]
            return runner.on_original(sorted({at for region in some for at in region.nodes}), outputs, given)

        rounded = [r for r in results if any(given[name] is not expected[name] for name in r.inputs)]
        for region, outcome in _together(rounded, run):
            if not outcome.failure:
                results[region].baseline = {name: outcome.values[name] for name in region.outputs}
        return given

    def _unpair_reused_names(self) -> bool:
        """Unpair names that now hold another intermediate or layout. Whether there were any.

        The sign is a later region that is wrong on the reference's values, and right on the rewrite's own.
        """
        alignment, faulty = self.alignment, self.faulty
        dropped = self._absorbed(faulty)
        for region in () if dropped else faulty:
            if not dropped.isdisjoint(region.other_inputs) and not dropped.isdisjoint(region.outputs):
                continue
            bar = min(self.check(region).error / MERGING_FACTOR, MOST_MERGED_ERROR)
            for names in self._unpairing_candidates(region, faulty):
                wider = GraphAlignment(
                    alignment.ours,
                    alignment.theirs,
                    {n: p for n, p in alignment.pairs.items() if n not in names},
                )
                merged = wider.region(region.outputs)
                if self._isolate(wider, [merged])[merged].error < bar:
                    dropped |= names
                    break
        if dropped:
            self._pair({name: pair for name, pair in alignment.pairs.items() if name not in dropped})
        return bool(dropped)

    def _absorbed(self, faulty: Sequence[Region]) -> set[str]:
        """Names that other operators now write, where the model's float outputs are none the worse for it."""
        ours, theirs = self.runner.ours, self.runner.theirs
        finals = [self.accumulated(name) for name in ours.outputs]
        if not all(t and is_float(str(t.expected_dtype)) and not mismatch(t) for t in finals):
            return set()
        return {
            name
            for region in faulty
            if self.check(region).kind in ("values", "shape") and not self.check(region).lossy
            if [ours.ops[at] for at in region.nodes[-1:]] != [theirs.ops[at] for at in region.others[-1:]]
            for name in region.outputs
            if name not in ours.outputs
        }

    def _unpairing_candidates(self, region: Region, faulty: Sequence[Region]) -> Iterator[set[str]]:
        """Sets of tensors between earlier faulty regions and this one, the likeliest first."""
        if region is faulty[0]:
            return
        before = self._upstream(region, lambda name: True)
        earlier = [other for other in faulty if not before.isdisjoint(other.outputs)]
        # A CPU keeps float32 inside a larger region, where an overflow would merely go unseen.
        earlier = [other for other in earlier if self.check(other).kind != "nonfinite"]
        bar = 2 * max(self._drift(name) for name in region.outputs)
        tried: list[set[str]] = [set()]
        choices = [(earlier, self._upstream(region, lambda name: self._drift(name) > bar))]
        choices += [(earlier[-count:], before) for count in range(1, NEAREST_FAULTS + 1)]
        for sources, among in choices:
            names = {name for source in sources for name in source.outputs if name in among}
            for other in self.regions:
                if not names.isdisjoint(other.other_inputs):
                    names.update(among.intersection(other.outputs))
            if names not in tried:
                tried.append(names)
                yield names

    def _upstream(self, region: Region, passes: Callable[[str], bool]) -> set[str]:
        found: set[str] = set()
        pending = [region]
        while pending:
            for name in pending.pop().other_inputs:
                final = (
                    name in self.runner.ours.outputs
                    and self.alignment.pairs[name].name in self.runner.theirs.outputs
                )
                if name not in found and name in self._by_output and not final and passes(name):
                    found.add(name)
                    pending.append(self._by_output[name])
        return found

    def _drift(self, name: str) -> float:
        tensor = self.accumulated(name)
        return math.inf if tensor is None or tensor.error is None else tensor.error

    def _narrow(self) -> None:
        """Split faulty regions further where their ends are alike on both sides, as after renaming or folding."""
        runner, before = self.runner, self.alignment.pairs
        wide = [region for region in self.faulty if len(self.alignment.data_nodes(region)) > 1]
        pairs = pair_backwards(
            runner.ours, runner.theirs, before, [n for region in wide for n in region.outputs]
        )
        inside = runner.ours.all_writes(at for region in self.faulty for at in region.nodes)
        pairs = pair_folded(runner.ours, runner.theirs, pairs, inside)
        if len(pairs) == len(before):
            return
        try:
            self._pair(pairs)
            runner.expose(pairs)
            self._judge()
            while self._unpair_reused_names():
                self._judge()
        except OutOfTimeError:
            self._pair(before)
            return
        if not self.faulty:
            self._pair(before)


def _together(
    regions: Sequence[Region], run: Callable[[Sequence[Region]], Outcome]
) -> Iterator[tuple[Region, Outcome]]:
    return ((region, outcome) for some, outcome in run_together(regions, run) for region in some)
