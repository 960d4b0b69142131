"""Finds the regions of an export that do not give PyTorch's result, for one sample."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from onnxdbg.base.bisection import first_true
from onnxdbg.base.store import Stored
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.session import Session
from onnxdbg.graph import ops
from onnxdbg.graph.index import Graph
from onnxdbg.graph.types import is_array
from onnxdbg.measure.compare import mismatch
from onnxdbg.measure.precision import is_float
from onnxdbg.search.pytorch.pairing import Pairing
from onnxdbg.search.pytorch.recording import AtenCall, Recording, TorchValue, calls_behind, movement, to_numpy
from onnxdbg.search.regions import RegionFault
from onnxdbg.search.regions.cut import Region
from onnxdbg.search.regions.judge import RegionCheck, explain
from onnxdbg.search.regions.recorded import RecordedSearch, replay
from onnxdbg.worker.outcome import Failure

MOST_REGIONS_JOINED = 12  # in a row, to show an error that a later node magnifies
MOST_SIZES_TRIED = 12
LARGE_OVER_LIMIT = 100
WRONG_TYPE = ("dtype", "shape")


class ExportSearch(RecordedSearch):
    """The pairs are PyTorch's values, which are taken to be right."""

    def __init__(
        self,
        session: Session,
        graph: Graph,
        feeds: Mapping[str, Stored],
        recording: Recording,
        pairing: Pairing,
        outputs: Mapping[str, TorchValue],
    ) -> None:
        self.recording, self.pairing, self.outputs = recording, pairing, outputs
        used = [at for at in range(len(graph)) if at not in graph.unused]
        paired = pairing.values | dict(outputs)
        self.values = {name: paired[name] for name in graph.all_writes(used) if name in paired}
        self.names_nodes = any(name in self.values for name in pairing.values)
        self.origins: dict[
            Region, str
        ] = {}  # where an error starts that the region's last node only magnifies
        session.tell("running the export")
        recorded = {name: value.stored for name, value in self.values.items() if value.stored}
        computed, _ = replay(ReferenceTrace(session, graph, feeds, {**recorded, **feeds}), used, {})
        # The runs in parts leave out the declared types and the unused nodes, at which the user's own can fail.
        self.failure = (untouched := session.reference.run(graph.model, feeds)).failure
        untouched.discard()
        self.ties: dict[str, Stored] = {}  # PyTorch's indices, where it picked others among equal values
        super().__init__(ReferenceTrace(session, graph, feeds, {**feeds, **computed}), recorded, trusted=True)

    def search(self) -> None:
        """Either choice among equal values is right, so what follows from one is computed from PyTorch's."""
        super().search()
        if self.ties:
            after = sorted({self.graph.producer[name] for name in self.after_ties() - self.ties.keys()})
            values, _ = replay(self.trace, after, self.ties)
            self.trace = replace(self.trace, expected=self.trace.overlaid(values | self.ties))
            self._accumulated.clear()

    def after_ties(self) -> set[str]:
        """The tensors that depend on a choice among equal values."""
        graph, choosing = self.graph, [self.graph.producer[name] for name in self.ties]
        return {*self.ties, *graph.all_writes(graph.downstream(choosing, range(len(graph))))}

    def calls(self, region: Region) -> list[AtenCall]:
        """What PyTorch ran in the place of the region."""
        return calls_behind(self.value(region), self.sources(region))

    def value(self, region: Region) -> TorchValue:
        return self.values[self.check(region).tensor or region.outputs[0]]

    def sources(self, region: Region) -> set[TorchValue]:
        return {*self.recording.inputs.values(), *(self.values[name] for name in region.inputs)}

    def failed(self, region: Region, failure: Failure) -> RegionCheck:
        return RegionCheck(failure=failure).fail(failure.kind, region.outputs[0], _cannot_run(failure))

    def judge(self, region: Region, check: RegionCheck) -> RegionCheck:
        trace, found = self.replays[region], mismatch(*check.own.values())
        if found is None:
            return check
        if found.kind in WRONG_TYPE:
            return check.differs(found)
        if not set(self.graph.random).isdisjoint(region.nodes) and not trace.random.isdisjoint(region.nodes):
            drawn = any(call.random for call in self.calls(region))
            return check.decide(Reason.RANDOM()) if drawn else check.differs(found)
        if self._picks_equal_values(region, check):
            self.ties |= self.recorded(region)
            return check.decide(Reason.BY_RULE("PyTorch gives equal values in any order"))
        if self._is_unstable_translation(region, check):
            return check.differs(found)
        by_last_node = not self._makes_own_nonfinite(region)
        return self.settle(check, explain(trace, region, self.recorded(region), by_last_node=by_last_node))

    def _picks_equal_values(self, region: Region, check: RegionCheck) -> bool:
        graph, trace, at = self.graph, self.replays[region], region.nodes[-1]
        name = graph.writes[at][-1]
        if (
            graph.ops[at] != "TopK"
            or name not in check.own
            or mismatch(*(t for n, t in check.own.items() if n != name))
        ):
            return False
        theirs, source = self.pairs[name].read(), trace.array(graph.nodes[at].input[0])
        axis = graph.attribute(at, "axis", -1)
        if theirs.min() < 0 or theirs.max() >= source.shape[axis]:
            return False
        picked = [np.take_along_axis(source, each, axis) for each in (theirs, trace.array(name))]
        if not graph.attribute(at, "sorted", 1):
            picked = [np.sort(each, axis) for each in picked]
        return bool(np.array_equal(picked[0], picked[1]))

    def _is_unstable_translation(self, region: Region, check: RegionCheck) -> bool:
        """Rounding inside a region is no excuse for a large error where PyTorch has none: exp(x) - 1 for expm1."""
        tensor = max(check.own.values(), key=lambda tensor: tensor.error or 0)
        operators = {self.graph.ops[at] for at in region.nodes} - {"Constant"}
        if not (tensor.error and tensor.limit and is_float(str(tensor.expected_dtype))):
            return False
        if len(operators) < 2 or operators & ops.DISCONTINUOUS or self.graph.random:
            return False
        if not LARGE_OVER_LIMIT * tensor.limit.l2 < tensor.error < math.inf:
            return False
        value, sources = self.values[tensor.name], self.sources(region)
        step = self.session.precision([str(tensor.expected_dtype)]).rounding
        return movement(calls_behind(value, sources), sources, value, step) * LARGE_OVER_LIMIT < tensor.error

    def _makes_own_nonfinite(self, region: Region) -> bool:
        """What the last node may make of a NaN excuses nothing if the region made that NaN and PyTorch did not."""

        def any_nonfinite(values: Iterable[Stored]) -> bool:
            return any(is_array(v) and is_float(v.dtype) and not np.isfinite(v.read()).all() for v in values)

        inner = (n for n in self.graph.reads[region.nodes[-1]] if n in self.graph.producer)
        made = (self.replays[region].expected[name] for name in inner if name not in region.inputs)
        return any_nonfinite(made) and not any_nonfinite(self.recorded(region).values())

    def false_pairs(self) -> set[str]:
        return super().false_pairs() or self._harmless()

    def _harmless(self) -> set[str]:
        """Tensors that may never have held PyTorch's value, where each reader is right on the export's own."""
        false: set[str] = set()
        for region in self.faulty:
            names, check = set(region.outputs), self.check(region)
            doubtful = check.failure or check.kind in WRONG_TYPE or names & self.pairing.by_module
            if doubtful and not any(map(self.is_final, names)):
                readers = [self.merged(r, names) for r in self.regions if not names.isdisjoint(r.inputs)]
                false |= set() if any(check.wrong for check in self.compare(readers)) else names
        return false

    def faults(self, regions: Sequence[Region] | None = None) -> list[RegionFault]:
        """Every region can be right within its limit while the whole is wrong, as after a lost epsilon."""
        found, accounted = list[RegionFault](), set[int]()
        if self.names_nodes:
            found = super().faults([region for region in self.faulty if not self._reads_wrong_type(region)])
            accounted = self._after(r for r in self.regions if self.check(r).verdict != "match")
        for region in self.regions:
            if region.nodes[-1] in accounted or not any(map(self.is_final, region.outputs)):
                continue
            if not (check := self.compare([whole := self.merged(region, self.pairs)])[0]).wrong:
                continue
            if self.names_nodes and not check.failure and (magnified := self._magnified(whole)):
                found.append(self.fault(magnified, set()))
                accounted |= self._after([magnified])
            elif all(fault.nodes for fault in found):
                why = (
                    "Each part of it is right on PyTorch's values, and no few parts together show the difference."
                    if self.names_nodes
                    else "Only the final outputs could be compared, so no node is named."
                )
                found.append(
                    RegionFault([], [whole], check, [*check.facts, f"The export is at fault. {why}"])
                )
        if self.failure and not any(fault.check.failure or fault.check.kind in WRONG_TYPE for fault in found):
            check = RegionCheck(failure=self.failure).fail(self.failure.kind, None, _cannot_run(self.failure))
            found.append(
                RegionFault(
                    [], [], check, [*check.facts, "The export is at fault, though each part of it runs."]
                )
            )
        return found

    def fault(self, region: Region, cleared: set[int]) -> RegionFault:
        """A wrong size often shows only in a later node, so the region is narrowed to where it arises."""
        graph, fault = self.graph, super().fault(region, cleared)
        inputs = {name: self.pairs[name] for name in region.inputs}
        values, failures = replay(self.trace, region.nodes, inputs) if fault.check.failure else ({}, {})
        trace = self.replays.get(region) or replace(self.trace, expected=self.trace.overlaid(values | inputs))
        for name, right in islice(self._wrong_sizes(region, trace, failures), MOST_SIZES_TRIED):
            if self._is_right_with(region, trace, {**inputs, name: right}):
                fault.nodes = [graph.producer[name]] if name in graph.producer else fault.nodes
                fault.facts.append(
                    f'"{name}" has the shape {list(trace.shape(name))}. With PyTorch\'s {list(right.shape)}, '
                    "the nodes after it are right. An export freezes a size that passes through Python, "
                    "as in int(x.size(0)) or len(x)."
                )
                return fault
        if failing := [at for at in region.nodes if not failures.keys().isdisjoint(graph.writes[at])]:
            fault.nodes = graph.main_nodes(graph.ancestors(failing[0], region.nodes))
        return fault

    def _wrong_sizes(
        self, region: Region, trace: ReferenceTrace, missing: Collection[str]
    ) -> Iterator[tuple[str, Stored]]:
        """The region's tensors whose shape PyTorch never had there, in order, each with a value that it had."""
        results = (v for call in self.calls(region) for v in call.outputs if v is not self.value(region))
        theirs = [stored for value in results if (stored := value.stored or self._stored(value))]
        read = dict.fromkeys(name for at in region.nodes for name in self.graph.reads[at])
        shapes = {n: trace.shape(n) for n in read if n not in missing and n not in region.inputs}
        known = {value.shape for value in theirs}
        spare = [value for value in theirs if value.shape not in shapes.values()]
        for name, shape in shapes.items():
            for value in spare if shape not in known else ():
                if (value.dtype, len(value.shape)) == (trace.dtype(name), len(shape)):
                    yield name, value

    def _is_right_with(self, region: Region, trace: ReferenceTrace, given: Mapping[str, Stored]) -> bool:
        nodes = self.graph.producers_of(region.outputs, given)
        values, failures = replay(trace, nodes, given)
        for name, right in self.recorded(region).items():
            limit = self.session.precision([right.dtype]).limit(self.session.tolerance)
            if name in failures or mismatch(trace.compare(name, values[name], limit, "", right)):
                return False
        return True

    def _stored(self, value: TorchValue) -> Stored | None:
        """A view of a weight is not recorded."""
        return None if value.held is None else self.session.workspace.store({"": to_numpy(value.held)})[""]

    def _after(self, regions: Iterable[Region]) -> set[int]:
        ends = {region.nodes[-1] for region in regions}
        return ends.union(self.graph.downstream(ends, range(len(self.graph))))

    def _reads_wrong_type(self, region: Region) -> bool:
        """Whether it fails or has the wrong type only since it was exported for an input of the wrong type."""
        check, makers = self.check(region), (r for r in self.faulty if set(r.outputs) & set(region.inputs))
        if not check.failure and check.kind not in WRONG_TYPE:
            return False
        found = mismatch(*filter(None, map(self.accumulated, region.inputs)))
        return bool(found and found.kind in WRONG_TYPE) or any(
            self.check(r).kind in WRONG_TYPE for r in makers
        )

    def _magnified(self, whole: Region) -> Region | None:
        """The first tensor that is wrong in the whole export, with the fewest regions before it that make it so."""

        def is_wrong(region: Region, unpaired: Collection[str]) -> bool:
            return self.compare([self.merged(region, unpaired)])[0].wrong

        behind = set(whole.nodes)
        differing = [
            region
            for region in self.regions
            if region.nodes[-1] in behind and mismatch(*filter(None, map(self.accumulated, region.outputs)))
        ]
        if not differing:
            return None
        region = differing[first_true(len(differing), lambda n: is_wrong(differing[n - 1], self.pairs)) - 1]
        joined: list[str] = []
        for _ in range(MOST_REGIONS_JOINED):
            if is_wrong(region, joined) or time.monotonic() > self.session.deadline:
                break
            joined += self.merged(region, joined).inputs
        if not is_wrong(region, joined):
            return None
        for name in reversed(list(joined)):
            if is_wrong(region, [other for other in joined if other != name]):
                joined.remove(name)
        if joined:
            self.origins[self.merged(region, joined)] = min(joined, key=self.graph.producer.__getitem__)
        return self.merged(region, joined)


def _cannot_run(failure: Failure) -> str:
    return f"onnxruntime cannot run it: {failure.message}"
