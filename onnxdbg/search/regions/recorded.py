"""The search for a side that is only a recording: a dump, or the values that PyTorch gave.

The reference computes each recorded tensor from the recorded tensors before it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from onnxdbg.base.records import Case, Difference, Limit, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.engine.batches import parts, run_together
from onnxdbg.engine.cases import RunnableCase, case_maker
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.graph.cut import Cutter, Subgraph
from onnxdbg.measure.compare import Mismatch, mismatch
from onnxdbg.search.regions import RegionSearch
from onnxdbg.search.regions.cut import Region, Values, run_with_inputs_replaced
from onnxdbg.search.regions.judge import RegionCheck
from onnxdbg.worker.outcome import Failure, Outcome


class RecordedSearch(RegionSearch[Stored, RegionCheck]):
    """`pairs` holds the recorded values. With `trusted` they are taken to be right, and the graph is judged."""

    new_check = RegionCheck

    def __init__(self, trace: ReferenceTrace, pairs: Values, *, trusted: bool) -> None:
        super().__init__(trace, pairs)
        self.trusted = trusted
        self.replays: dict[Region, ReferenceTrace] = {}  # the reference's values, from the recorded inputs
        self._accumulated: dict[str, Tensor] = {}

    def accumulated(self, name: str) -> Tensor | None:
        if name not in self.pairs or name not in self.trace.expected:
            return None
        if name not in self._accumulated:
            limit = self.trace.limit([self.graph.producer[name]] if name in self.graph.producer else [])
            run = "untouched" if name in self.graph.outputs and not self.trusted else "exposed"
            self._accumulated[name] = self._compare(name, self.trace.expected[name], limit, run)
        return self._accumulated[name]

    def measure(self, regions: Sequence[Region]) -> dict[Region, RegionCheck]:
        """The regions must be cut at the same tensors. Those whose inputs had not drifted need no new run."""
        known = self.trace.expected
        drifted = [r for r in regions if r.outputs[0] not in known or not all(map(self._is_exact, r.inputs))]
        given = {name: self.pairs[name] for region in drifted for name in region.inputs}
        values, failures = replay(self.trace, sorted({at for r in drifted for at in r.nodes}), given)
        checks, again = {}, set(drifted)
        for region in regions:
            if region in again and (failure := failures.get(region.outputs[0])):
                checks[region] = self.failed(region, failure)
                continue
            inputs = {name: self.pairs[name] for name in region.inputs}
            own = ChainMap(inputs, values if region in again else {}, known)  # type: ignore[arg-type]
            self.replays[region] = trace = replace(self.trace, expected=own)
            limit = trace.limit(region.nodes)
            checks[region] = RegionCheck(
                own={name: self._compare(name, own[name], limit, "isolated") for name in region.outputs},
                actual={name: (own if self.trusted else self.pairs)[name] for name in region.outputs},
            )
        return checks

    def failed(self, region: Region, failure: Failure) -> RegionCheck:
        return RegionCheck(Reason.CANNOT_REPLAY())

    def recorded(self, region: Region) -> Values:
        return {name: self.pairs[name] for name in region.outputs}

    def settle(self, check: RegionCheck, found: Decision | Mismatch) -> RegionCheck:
        """The rules always judge the recording against the reference, so a trusted one has its sides swapped."""
        if isinstance(found, Decision):
            return check.decide(found)
        own = check.own[found.tensor.name]
        return check.differs(mismatch(own) or Mismatch(found.kind, found.message, own))

    def case(self, region: Region, versions: Mapping[str, str] | None = None) -> Callable[[], Case]:
        """The region with its recorded inputs, on the reference."""
        session, check, recorded = self.session, self.check(region), self.recorded(region)
        inputs = {name: self.pairs[name] for name in region.inputs}
        replayed = self.replays[region].expected if check.own else self.trace.expected
        cutter = Cutter(self.graph, ChainMap(inputs, replayed, recorded))  # type: ignore[arg-type]
        plain = session.precision(value.dtype for value in recorded.values()).limit(session.tolerance)
        limit = next((tensor.limit for tensor in check.own.values() if tensor.limit), plain)
        expected, timeout = recorded if self.trusted else replayed, session.timeout

        def build() -> tuple[RunnableCase, None]:
            subgraph = cutter.cut(region.nodes, region.outputs, static=True)
            return RunnableCase(subgraph.model, subgraph.feeds, expected, limit), None

        make = case_maker(session.reference, build, versions)
        return lambda: replace(make(), timeout=timeout)

    def _compare(self, name: str, computed: Stored, limit: Limit, run: str) -> Tensor:
        expected, actual = (self.pairs[name], computed) if self.trusted else (computed, self.pairs[name])
        return self.trace.compare(name, actual, limit, run, expected)

    def _is_exact(self, name: str) -> bool:
        tensor = self.accumulated(name)
        return bool(tensor and tensor.difference == Difference() and not mismatch(tensor))


def replay(
    trace: ReferenceTrace, nodes: Sequence[int], given: Values
) -> tuple[dict[str, Stored], dict[str, Failure]]:
    """Every output of these nodes, whose readers get `given` instead; and for each that is missing, the cause."""
    graph, reference = trace.graph, trace.session.reference
    values: dict[str, Stored] = {}
    failures: dict[str, Failure] = {}
    ready: list[int] = []  # those of the latest run that had their inputs

    def submit(subgraph: Subgraph[Stored]) -> Outcome:
        return reference.run(subgraph.model, subgraph.feeds)

    def run(some: Sequence[int]) -> Outcome:
        ready.clear()
        for at in some:
            if lost := [name for name in graph.reads[at] if name in failures and name not in given]:
                failures.update(dict.fromkeys(graph.writes[at], failures[lost[0]]))
            else:
                ready.append(at)
        if not ready:
            return Outcome()
        known = ChainMap(values, trace.expected)  # type: ignore[arg-type]
        return run_with_inputs_replaced(graph, ready, graph.all_writes(ready), given, submit, known)

    def size(at: int) -> int:
        return sum(trace.expected[name].nbytes for name in graph.writes[at] if name in trace.expected)

    for part in parts(nodes, size):
        for _, outcome in run_together(part, run, lambda: len(ready) == 1):
            values.update(outcome.values)
            if outcome.failure:
                failures.update(dict.fromkeys(graph.writes[ready[0]], outcome.failure))
    return values, failures
