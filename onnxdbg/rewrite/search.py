"""The comparison of two graphs on one sample: pair their tensors, judge each region, and mend the pairing."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from onnxdbg.graph.cut import Piece
from onnxdbg.inspectors._compare import mismatch
from onnxdbg.inspectors._precision import coarsest, is_float
from onnxdbg.locate.search import OUT_OF_TIME
from onnxdbg.locate.trace import parts
from onnxdbg.records import Tensor
from onnxdbg.rewrite.judge import Judge, Judgement, failed, measured
from onnxdbg.rewrite.pairs import Pairs, pair_backwards, pair_by_name, pair_forwards
from onnxdbg.rewrite.regions import Layout, Region
from onnxdbg.rewrite.stand import Stand
from onnxdbg.runner.outcome import Outcome
from onnxdbg.runner.runner import OutOfTimeError
from onnxdbg.runner.store import Stored

HEALED = 4  # times smaller the error must become
MOST_HEALED_ERROR = 0.25
NEAREST_FAULTS = 3


class Comparison:
    def __init__(self, stand: Stand) -> None:
        self.stand = stand
        self.lab = stand.lab
        self.expected = stand.bench.expected
        named = pair_by_name(stand.ours, stand.theirs, stand.rewrite, self.expected)
        self._pair(pair_forwards(stand.ours, stand.theirs, named, self.expected))
        self.untouched = Outcome()
        self._judgements: dict[Region, Judgement] = {}
        self._accumulated: dict[str, Tensor] = {}

    def try_whole(self) -> None:
        """The rewrite exactly as the user would run it."""
        self.lab.tell("running the rewrite")
        with contextlib.suppress(OutOfTimeError):
            self.untouched = self.stand.submit(
                Piece(self.stand.theirs.model, self.stand.feeds(self.layout.pairs))
            )

    def run(self) -> Comparison:
        try:
            self.stand.expose(self.layout.pairs)
            self._judge()
            while self._heal():
                self._judge()
            self._narrow()
        except OutOfTimeError:
            self.lab.note(
                "The time budget ran out before the search was over. A larger budget= checks the rest."
            )
        return self

    def judgement(self, region: Region) -> Judgement:
        return self._judgements.get(region) or Judgement("unchecked", OUT_OF_TIME)

    @property
    def faulty(self) -> list[Region]:
        return [region for region in self.regions if self.judgement(region).verdict == "fault"]

    def accumulated(self, name: str) -> Tensor | None:
        """The tensor as the rewrite computes it from the model's inputs."""
        stand, other = self.stand, self.layout.pairs.get(name)
        if other is None or other.name not in stand.seen or other.name in stand.stand_ins:
            return None
        if name not in self._accumulated:
            self._accumulated[name] = self.against_reference(name, stand.seen[other.name], "exposed")
        return self._accumulated[name]

    def against_reference(self, name: str, value: Stored, run: str) -> Tensor:
        limit = coarsest([value.dtype, self.expected[name].dtype]).limit(self.lab.tolerance)
        return self.stand.compare(name, self.layout.pairs[name], value, limit, run)

    def _pair(self, pairs: Pairs) -> None:
        self.layout = Layout(self.stand.ours, self.stand.theirs, pairs)
        self.regions = self.layout.regions()
        self._by_output = {name: region for region in self.regions for name in region.outputs}

    def _judge(self) -> None:
        self.lab.tell("comparing every region")
        new = [region for region in self.regions if region not in self._judgements]
        for part in parts(range(len(new)), lambda i: sum(self.expected[n].nbytes for n in new[i].outputs)):
            regions = [new[index] for index in part]
            results = self._isolate(self.layout, regions)
            given = self._replay({region: result for region, result in results.items() if result.own})
            for region in regions:
                result = results[region]
                if result.own:
                    inputs = {name: given[name] for name in (*region.inputs, *region.other_inputs)}
                    result = Judge(self.stand, self.layout, region, result, inputs).run()
                self._judgements[region] = result

    def _isolate(self, layout: Layout, regions: Sequence[Region]) -> dict[Region, Judgement]:
        """Regions whose inputs had not drifted in the exposed run need no other."""
        stand, found, pending = self.stand, {}, []
        for region in regions:
            failures = [stand.failures[at] for at in region.others if at in stand.failures]
            names = layout.their_names(region.outputs)
            undisturbed = all(self._is_exact(name) for name in region.other_inputs)
            if failures and (undisturbed or failures[0].kind == "timeout"):
                found[region] = failed(failures[0])
            elif undisturbed and all(n in stand.seen and n not in stand.stand_ins for n in names):
                raw = {name: stand.seen[other] for name, other in zip(region.outputs, names, strict=True)}
                found[region] = measured(stand, layout, region, raw)
            else:
                pending.append(region)

        def run(some: Sequence[Region]) -> Outcome:
            fed = {layout.pairs[n].name: stand.fed(n, layout.pairs[n]) for r in some for n in r.other_inputs}
            outputs = layout.their_names([name for region in some for name in region.outputs])
            return stand.on_rewrite(sorted({at for region in some for at in region.others}), outputs, fed)

        for region, outcome in _together(pending, run):
            if outcome.failure:
                found[region] = failed(outcome.failure)
            else:
                raw = {name: outcome.values[layout.pairs[name].name] for name in region.outputs}
                found[region] = measured(stand, layout, region, raw)
        return found

    def _is_exact(self, name: str) -> bool:
        other = self.layout.pairs[name]
        if name not in self.stand.ours.producer or other.name in self.stand.stand_ins:
            return True
        tensor = self.accumulated(name)
        same_type = tensor is not None and self.stand.seen[other.name].dtype == tensor.expected_dtype
        return same_type and tensor is not None and tensor.error == 0

    def _replay(self, results: dict[Region, Judgement]) -> dict[str, Stored]:
        """Give each region its baseline, and return the inputs as the rewrite's types round them."""
        stand, pairs, expected = self.stand, self.layout.pairs, self.expected
        given = {name: expected[name] for region in results for name in region.inputs}
        for name in dict.fromkeys(name for region in results for name in region.other_inputs):
            value = stand.decoded(name, pairs[name], stand.fed(name, pairs[name]))
            given[name] = value if value.dtype == expected[name].dtype else expected[name]
        for region, result in results.items():
            result.baseline = {name: expected[name] for name in region.outputs}

        def run(some: Sequence[Region]) -> Outcome:
            outputs = [name for region in some for name in region.outputs]
            return stand.on_original(sorted({at for region in some for at in region.nodes}), outputs, given)

        rounded = [r for r in results if any(given[name] is not expected[name] for name in r.inputs)]
        for region, outcome in _together(rounded, run):
            if not outcome.failure:
                results[region].baseline = {name: outcome.values[name] for name in region.outputs}
        return given

    def _heal(self) -> bool:
        """Unpair names that now hold another intermediate or layout. Whether there were any.

        The sign is a later region that is wrong on the reference's values, and right on the rewrite's own.
        """
        layout, faulty = self.layout, self.faulty
        dropped = self._absorbed(faulty)
        for region in () if dropped else faulty:
            if not dropped.isdisjoint(region.other_inputs) and not dropped.isdisjoint(region.outputs):
                continue
            bar = min(self.judgement(region).error / HEALED, MOST_HEALED_ERROR)
            for names in self._doubtful(region, faulty):
                wider = Layout(
                    layout.ours, layout.theirs, {n: p for n, p in layout.pairs.items() if n not in names}
                )
                merged = wider.region(region.outputs)
                if self._isolate(wider, [merged])[merged].error < bar:
                    dropped |= names
                    break
        if dropped:
            self._pair({name: pair for name, pair in layout.pairs.items() if name not in dropped})
        return bool(dropped)

    def _absorbed(self, faulty: Sequence[Region]) -> set[str]:
        """Names that other operators now write, where the model's float outputs are none the worse for it."""
        ours, theirs = self.stand.ours, self.stand.theirs
        finals = [self.accumulated(name) for name in ours.outputs]
        if not all(t and is_float(str(t.expected_dtype)) and not mismatch(t) for t in finals):
            return set()
        return {
            name
            for region in faulty
            if self.judgement(region).kind in ("values", "shape") and not self.judgement(region).lossy
            if [ours.ops[at] for at in region.nodes[-1:]] != [theirs.ops[at] for at in region.others[-1:]]
            for name in region.outputs
            if name not in ours.outputs
        }

    def _doubtful(self, region: Region, faulty: Sequence[Region]) -> Iterator[set[str]]:
        """Sets of tensors between earlier faulty regions and this one, the likeliest first."""
        if region is faulty[0]:
            return
        before = self._upstream(region, lambda name: True)
        earlier = [other for other in faulty if not before.isdisjoint(other.outputs)]
        # A CPU keeps float32 inside a larger region, where an overflow would merely go unseen.
        earlier = [other for other in earlier if self.judgement(other).kind != "nonfinite"]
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
                    name in self.stand.ours.outputs
                    and self.layout.pairs[name].name in self.stand.theirs.outputs
                )
                if name not in found and name in self._by_output and not final and passes(name):
                    found.add(name)
                    pending.append(self._by_output[name])
        return found

    def _drift(self, name: str) -> float:
        tensor = self.accumulated(name)
        return math.inf if tensor is None or tensor.error is None else tensor.error

    def _narrow(self) -> None:
        """Split faulty regions further where their ends are alike on both sides, as after renaming."""
        stand, before = self.stand, self.layout.pairs
        wide = [region for region in self.faulty if len(self.layout.actors(region)) > 1]
        pairs = pair_backwards(
            stand.ours, stand.theirs, before, [n for region in wide for n in region.outputs]
        )
        if len(pairs) == len(before):
            return
        try:
            self._pair(pairs)
            stand.expose(pairs)
            self._judge()
            while self._heal():
                self._judge()
        except OutOfTimeError:
            self._pair(before)
            return
        if not self.faulty:
            self._pair(before)


def _together(
    regions: Sequence[Region], run: Callable[[Sequence[Region]], Outcome]
) -> Iterator[tuple[Region, Outcome]]:
    """In one run, or in halves where that fails."""
    outcome = run(regions) if regions else Outcome()
    if outcome.failure and len(regions) > 1:
        yield from _together(regions[: len(regions) // 2], run)
        yield from _together(regions[len(regions) // 2 :], run)
    else:
        yield from ((region, outcome) for region in regions)
