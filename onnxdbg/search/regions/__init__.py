"""Compares a graph with another side that has only some of its tensors: a rewrite, a PyTorch module or a dump.

1. Pair. A front end says which tensors the other side has.
2. Cut (cut.py). The nodes between paired tensors form a region.
3. Judge (judge.py). Both sides of a region get the same inputs, so what differs is that region's own doing.
4. Merge (here). Regions become one where a pair proves false, and faults where their regions overlap.

results.py then gives each node its verdict. recorded.py is the search for a side that cannot be run again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from onnxdbg.base.records import Tensor
from onnxdbg.base.thresholds import MERGING_FACTOR, MOST_MERGED_ERROR
from onnxdbg.engine.batches import parts
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.search.regions.cut import Region, cut_region
from onnxdbg.search.regions.judge import RegionCheck
from onnxdbg.worker.runner import OutOfTimeError

P = TypeVar("P")  # what a tensor is paired with
C = TypeVar("C", bound=RegionCheck)

NEAREST_FAULTS = 3


@dataclass
class RegionFault:
    """One root cause, with the regions that show it."""

    nodes: list[int]  # none where the graph is wrong only as a whole
    regions: list[Region]  # `check` is that of the first
    check: RegionCheck
    facts: list[str]


class RegionSearch(Generic[P, C]):
    """The search on one sample. A front end gives the pairs, and defines the three methods that come first."""

    new_check: type[C]

    def __init__(self, trace: ReferenceTrace, pairs: Mapping[str, P]) -> None:
        self.trace, self.graph, self.session = trace, trace.graph, trace.session
        self.checks: dict[Region, C] = {}
        self.pair(pairs)

    def measure(self, regions: Sequence[Region]) -> dict[Region, C]:
        """Give both sides of each region the same inputs. Only the errors are filled in, or a failure."""
        raise NotImplementedError

    def judge(self, region: Region, check: C) -> C:
        """Decide on a region that `measure` found errors for."""
        raise NotImplementedError

    def accumulated(self, name: str) -> Tensor | None:
        """A paired tensor as each side computes it from the model's inputs."""
        raise NotImplementedError

    # Pair and cut

    def pair(self, pairs: Mapping[str, P]) -> None:
        self.pairs = pairs
        paired = ([name for name in names if name in pairs] for names in self.graph.writes)
        self.regions = [self.cut(outputs, pairs) for outputs in paired if outputs]
        self._by_output = {name: region for region in self.regions for name in region.outputs}

    def cut(self, outputs: Sequence[str], paired: Collection[str]) -> Region:
        return cut_region(self.graph, outputs, paired)

    def merged(self, region: Region, unpaired: Collection[str]) -> Region:
        """With the regions before it that write these tensors."""
        return self.cut(region.outputs, self.pairs.keys() - unpaired)

    # Judge

    def run(self) -> None:
        try:
            self.search()
        except OutOfTimeError:
            self.session.note_out_of_time()

    def search(self) -> None:
        self.compare(self.regions)
        while false := self.false_pairs():
            self.pair({name: other for name, other in self.pairs.items() if name not in false})
            self.compare(self.regions)

    def compare(self, regions: Sequence[Region]) -> list[C]:
        """Each region is measured and judged once, and as many together as memory allows."""
        self.session.tell("comparing every region")
        new, known = [region for region in regions if region not in self.checks], self.trace.expected
        for some in parts(new, lambda region: sum(known[n].nbytes for n in region.outputs if n in known)):
            for region, check in self.measure(some).items():
                self.checks[region] = self.judge(region, check) if check.own else check
        return [self.checks[region] for region in regions]

    def check(self, region: Region) -> C:
        return self.checks.get(region) or self.new_check(Reason.OUT_OF_TIME())

    @property
    def faulty(self) -> list[Region]:
        return [region for region in self.regions if self.check(region).wrong]

    # Merge regions

    def false_pairs(self) -> set[str]:
        """An optimiser may keep a name and store something else under it, and make up for that in its readers.

        The sign is a later region that looks wrong too, and is right when the two run as one.
        """
        faulty, false = self.faulty, set[str]()
        for region in faulty[1:]:
            if not false.isdisjoint(region.other_inputs) and not false.isdisjoint(region.outputs):
                continue
            bar = min(self.check(region).error / MERGING_FACTOR, MOST_MERGED_ERROR)
            for names in self._doubtful_pairs(region, faulty):
                merged = self.merged(region, names)
                if self.measure([merged])[merged].error < bar:
                    false |= names
                    break
        return false

    def _doubtful_pairs(self, region: Region, faulty: Sequence[Region]) -> Iterator[set[str]]:
        """Sets of tensors between earlier faulty regions and this one, the likeliest first."""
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
                if name not in found and name in self._by_output and not self.is_final(name) and passes(name):
                    found.add(name)
                    pending.append(self._by_output[name])
        return found

    def is_final(self, name: str) -> bool:
        """Whether it is an output on both sides, so that its pair is beyond doubt."""
        return name in self.graph.outputs

    def _drift(self, name: str) -> float:
        tensor = self.accumulated(name)
        return math.inf if tensor is None or tensor.error is None else tensor.error

    # Merge faults

    def faults(self, regions: Sequence[Region] | None = None) -> list[RegionFault]:
        """Faulty regions that share a suspect may all show one fault. The smallest surely holds one."""
        cleared, found = self.cleared(), list[RegionFault]()
        for region in sorted(self.faulty if regions is None else regions, key=lambda r: len(r.nodes)):
            fault = self.fault(region, cleared)
            if earlier := next((each for each in found if self.join(each, fault, cleared)), None):
                earlier.regions.append(region)
            else:
                found.append(fault)
        return sorted(found, key=lambda fault: fault.regions[0].nodes[-1])

    def cleared(self) -> set[int]:
        """The nodes that lie in a region that passed."""
        return {at for region in self.regions if self.check(region).passed for at in region.nodes}

    def fault(self, region: Region, cleared: set[int]) -> RegionFault:
        check = self.check(region)
        return RegionFault(self.graph.main_nodes(region.nodes), [region], check, list(check.facts))

    def join(self, fault: RegionFault, other: RegionFault, cleared: set[int]) -> bool:
        """Whether `other` is the same fault. If so, a front end may add to `fault` what `other` tells."""
        shared = set(fault.regions[0].nodes).intersection(other.regions[0].nodes) - cleared
        return any(self.graph.ops[at] not in ("Constant", "Shape") for at in shared)
