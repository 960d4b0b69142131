"""Finds the regions of an export that do not give PyTorch's result, for one sample."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from onnxdbg.base.bisection import first_true
from onnxdbg.base.records import SourceLine, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.engine.session import Session
from onnxdbg.graph import ops
from onnxdbg.graph.index import Graph
from onnxdbg.graph.source import sources
from onnxdbg.measure.compare import mismatch
from onnxdbg.measure.precision import is_float
from onnxdbg.search.pytorch.pairing import Pairs
from onnxdbg.search.pytorch.recording import Call, Recording, Value, calls_behind
from onnxdbg.search.pytorch.regions import Check, Regions
from onnxdbg.search.pytorch.replay import movement

MOST_REGIONS_JOINED = 12  # in a row, to show an error that a later node magnifies
LARGE_OVER_LIMIT = 100


@dataclass
class Fault:
    """A wrong region. `origin` is the tensor where the error starts, which a later node may only magnify."""

    check: Check
    origin: str


class Search:
    """`run` fills in `checks`, `faults` and `unexplained`."""

    def __init__(
        self,
        session: Session,
        graph: Graph,
        feeds: Mapping[str, Stored],
        recording: Recording,
        pairs: Pairs,
        outputs: Mapping[str, Value],
    ) -> None:
        self.session, self.graph, self.feeds, self.recording, self.pairs = (
            session,
            graph,
            feeds,
            recording,
            pairs,
        )
        self.outputs = outputs
        paired = pairs.values | {name: value for name, value in outputs.items() if name in graph.producer}
        used = [name for name in graph.producer if graph.producer[name] not in graph.unused]
        self.paired = {name: paired[name] for name in used if name in paired}
        self.pytorch = {name: value.stored for name, value in self.paired.items() if value.stored}
        self.names_nodes = any(name in self.paired for name in pairs.values)
        self.checks: dict[str, Check] = {}
        self.faults: list[Fault] = []
        self.unexplained: list[Check] = []  # final outputs that are wrong, with no region to blame
        self.whole = self._cut_at(())

    def run(self) -> None:
        self.session.tell("running the export")
        self.whole.run(self.pytorch)
        self.session.tell("comparing the export with PyTorch")
        self._check_regions(self.pytorch)
        if not self.names_nodes:
            self.unexplained = [self.whole.check(name) for name, check in self.checks.items() if check.wrong]
            self.unexplained = [check for check in self.unexplained if check.wrong]
            return
        self._drop_doubtful_pairs()
        for check in self.checks.values():
            if not check.wrong and self._is_unstable_translation(check):
                check.mismatch, check.allowance = mismatch(check.tensor) if check.tensor else None, None
        for check in self.checks.values():
            if check.wrong and not self._follows_fault(check):
                self.faults.append(Fault(check, check.name))
        self._explain_outputs()

    @cached_property
    def accumulated(self) -> dict[str, Tensor]:
        """Each paired tensor as the whole export computes it."""
        tensors = {name: self.whole.compare(name, [self.graph.producer[name]]) for name in self.pytorch}
        return {name: tensor for name, tensor in tensors.items() if tensor}

    @cached_property
    def source_lines(self) -> dict[str, SourceLine]:
        return sources(self.graph.model.proto)

    def calls(self, check: Check) -> list[Call]:
        """What PyTorch ran in the place of the region."""
        return calls_behind(self.paired[check.name], self.sources(check))

    def sources(self, check: Check) -> set[Value]:
        return {*self.recording.inputs.values(), *(self.paired[name] for name in check.reads)}

    def _cut_at(self, cuts: Collection[str]) -> Regions:
        stops = {self.paired[name] for name in cuts}
        drawn = any(call.random for call in self.recording.calls)
        random = [
            name
            for name, value in self.paired.items()
            if drawn and any(call.random for call in calls_behind(value, stops))
        ]
        return Regions(self.session, self.graph, self.feeds, self.pytorch, dict.fromkeys(cuts), random)

    def _check_regions(self, cuts: Collection[str]) -> None:
        regions = self._cut_at(cuts)
        regions.run(cuts)
        self.checks = {name: regions.check(name) for name in cuts}

    def _drop_doubtful_pairs(self) -> None:
        """An optimiser may give a tensor another meaning under its old name, and make up for it in the readers.

        Such a tensor looks wrong, yet the regions around it are right when they run as one.
        """
        confirmed: set[str] = set()
        while doubtful := self._doubtful() - confirmed:
            # The first of each chain on its own, so that a true fault further on does not vouch for it.
            first = {name for name in doubtful if doubtful.isdisjoint(self.checks[name].reads)}
            second = {name for name in doubtful if first.intersection(self.checks[name].reads)}
            if dropped := self._refuted(first) or (second and self._refuted(first | second)):
                self._check_regions([name for name in self.checks if name not in dropped])
            else:
                confirmed |= first

    def _doubtful(self) -> set[str]:
        wrong = [check for check in self.checks.values() if check.wrong]
        read = {name for check in wrong for name in check.reads}
        return {
            check.name
            for check in wrong
            if check.name not in self.graph.outputs
            and (
                check.failure
                or check.name in read
                or check.name in self.pairs.by_module
                or (check.mismatch and check.mismatch.kind in ("dtype", "shape"))
            )
        }

    def _refuted(self, doubtful: set[str]) -> set[str]:
        kept = [name for name in self.checks if name not in doubtful]
        joined, writers = self._cut_at(kept), {self.graph.producer[name] for name in doubtful}
        holders = {name: nodes for name in kept if writers & (nodes := set(joined.nodes(name)))}
        joined.run(holders)
        refuted = set()
        for name in doubtful:
            readers = [other for other, nodes in holders.items() if self.graph.producer[name] in nodes]
            right = [other for other in readers if not joined.check(other).wrong]
            if right == readers or any(self.checks[other].wrong for other in right):
                refuted.add(name)
        return refuted

    def _is_unstable_translation(self, check: Check) -> bool:
        """Rounding inside a region is no excuse for a large error where PyTorch has none: exp(x) - 1 for expm1."""
        tensor, operators = check.tensor, {self.graph.ops[at] for at in check.nodes} - {"Constant"}
        if not (tensor and tensor.error and tensor.limit and is_float(str(tensor.expected_dtype))):
            return False
        if len(operators) < 2 or operators & ops.DISCONTINUOUS or self.graph.random:
            return False
        if not LARGE_OVER_LIMIT * tensor.limit.l2 < tensor.error < math.inf:
            return False
        calls = self.calls(check)
        step = self.session.precision([str(tensor.expected_dtype)]).rounding
        return (
            movement(calls, self.sources(check), self.paired[check.name], step) * LARGE_OVER_LIMIT
            < tensor.error
        )

    def _follows_fault(self, check: Check) -> bool:
        """Whether it shares nodes with an earlier fault, or reads a tensor whose type it was not exported for."""
        for fault in self.faults:
            earlier = fault.check
            shared = set(earlier.nodes) & set(check.nodes)
            if any(self.graph.ops[at] != "Constant" and self.graph.ops[at] != "Shape" for at in shared):
                return True
        misfits = {
            name
            for name, other in self.checks.items()
            if other.mismatch and other.mismatch.kind in ("dtype", "shape")
        }
        unfit = {name for name in check.reads if self._has_other_type(name)} | misfits
        return bool(unfit.intersection(check.reads)) and (bool(check.failure) or check.name in misfits)

    def _has_other_type(self, name: str) -> bool:
        tensor = self.accumulated.get(name)
        found = tensor and mismatch(tensor)
        return bool(found and found.kind in ("dtype", "shape"))

    def _explain_outputs(self) -> None:
        """Every region can be right within its limit while the whole is wrong, as after a lost epsilon."""
        accounted = self.downstream(
            name for name, check in self.checks.items() if check.wrong or check.allowance
        )
        for name in self.graph.outputs:
            if name not in self.pytorch or self.graph.producer[name] in accounted:
                continue
            if (whole := self.whole.check(name)).wrong:
                if fault := self._magnified(whole):
                    self.faults.append(fault)
                    accounted |= self.downstream([fault.check.name])
                else:
                    self.unexplained.append(whole)

    def downstream(self, names: Iterable[str]) -> set[int]:
        """The writers of these tensors, and all nodes that depend on them."""
        found = {self.graph.producer[name] for name in names}
        for at in range(len(self.graph)):
            if not found.isdisjoint(self.graph.parents(at)):
                found.add(at)
        return found

    def _magnified(self, output: Check) -> Fault | None:
        """The first tensor that is wrong in the whole export, with the fewest regions before it that make it so."""
        behind = set(output.nodes)
        names = [
            name
            for name in self.checks
            if self.graph.producer[name] in behind
            and name in self.accumulated
            and mismatch(self.accumulated[name])
        ]
        if output.failure or not names:
            return None
        name = names[first_true(len(names), lambda count: self.whole.check(names[count - 1]).wrong) - 1]
        joined: list[str] = []

        def check_with(some: Collection[str]) -> Check:
            return self._cut_at([cut for cut in self.checks if cut not in some]).check(name)

        check = self.checks[name]
        for _ in range(MOST_REGIONS_JOINED):
            if check.wrong or not check.reads or time.monotonic() > self.session.deadline:
                break
            joined += check.reads
            check = check_with(joined)
        if not check.wrong:
            return None
        for cut in reversed(list(joined)):
            if (smaller := check_with([other for other in joined if other != cut])).wrong:
                joined.remove(cut)
                check = smaller
        return Fault(check, min(joined, key=self.graph.producer.__getitem__, default=name))
