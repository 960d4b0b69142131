"""Judges a dump with no conversion: the reference computes each dumped tensor from the dumped tensors before it.

The nodes between those are the tensor's region. A region's own error is its fault, whatever went wrong earlier.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from onnxdbg.base.records import Difference, Limit, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.base.thresholds import WIDEST_USEFUL_BOUND
from onnxdbg.engine.batches import parts
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.measure.compare import Mismatch, mismatch
from onnxdbg.tolerance.groups import Criteria, unexplained
from onnxdbg.tolerance.nodes import check_alone

SHAPE_READERS = ("Shape", "Size")


@dataclass(eq=False)
class Region:
    """A node with a dumped output, which comes last, and the nodes before it whose outputs were not dumped."""

    nodes: list[int]
    outputs: list[str]  # those that were dumped
    inputs: list[str]
    decision: Decision = field(default_factory=Reason.CANNOT_REPLAY)
    mismatch: Mismatch | None = None  # what rounding does not explain
    own: dict[str, Tensor] = field(default_factory=dict)  # the dump against the replay
    runner: SubgraphRunner | None = None  # whose reference values are those of the replay


class Replay:
    """The regions of one dump, and how each did."""

    def __init__(self, trace: ReferenceTrace, dumped: Mapping[str, Stored]) -> None:
        self.trace, self.graph, self.dumped = trace, trace.graph, dumped
        outputs = self.graph.outputs
        self.tensors = {  # against the reference run, so with the error that has added up
            name: trace.compare(name, value, self._limit(name), "untouched" if name in outputs else "exposed")
            for name, value in dumped.items()
        }
        self._drifted = {name for name, tensor in self.tensors.items() if tensor.difference != Difference()}
        self._shapes_differ = any(value.shape != trace.shape(name) for name, value in dumped.items())
        ends = [at for at, names in enumerate(self.graph.writes) if not dumped.keys().isdisjoint(names)]
        self.regions = list(map(self._region, ends))

    def check(self, region: Region) -> None:
        graph, (*inner, last) = self.graph, region.nodes
        if unrepeatable := [at for at in inner if self._may_vary(at)]:
            region.decision = Reason.NOT_REPEATABLE(graph.label(unrepeatable[0]))
            return
        if (replayed := self._replayed(region)) is None:
            return
        region.runner = runner = SubgraphRunner(replace(self.trace, expected=replayed))
        values = {name: self.dumped[name] for name in region.outputs}
        limit = runner.trace.limit(region.nodes)
        region.own = {name: runner.trace.compare(name, value, limit) for name, value in values.items()}
        alone = check_alone(
            SubgraphRun.of(
                runner.trace, [last], {**{name: replayed[name] for name in graph.writes[last]}, **values}
            ),
            last,
        )
        if not alone.mismatch or all(graph.ops[at] == "Constant" for at in inner):
            region.decision, region.mismatch = alone.decision, alone.mismatch
            return
        run = SubgraphRun.of(runner.trace, region.nodes, values)
        region.decision = Reason.WITHIN_LIMIT()
        if unexplained(run):
            # A node that uses all of its limit in 16 bits would make any fault pass for rounding.
            lenient = Criteria(whole_limit=not runner.trace.precision(region.nodes).reduced, any_draw=True)
            region.decision = Reason.ROUNDING_ADDS_UP(graph.labels(region.nodes, 4))
            region.mismatch = unexplained(run, lenient)
        worst = mismatch(*region.own.values())
        if not region.mismatch and worst and (worst.tensor.error or 0) > WIDEST_USEFUL_BOUND:
            region.decision = Reason.REGION_TOO_LARGE(f'"{worst.tensor.name}"', worst.tensor.error)

    def _limit(self, name: str) -> Limit:
        return self.trace.limit([self.graph.producer[name]] if name in self.graph.producer else [])

    def _region(self, last: int) -> Region:
        graph, nodes, pending = self.graph, {last}, [last]
        while pending:
            at = pending.pop()
            # A right shape says nothing of the values, so what makes those is no part of this region.
            if graph.ops[at] not in SHAPE_READERS or self._shapes_differ:
                hidden = (
                    name for name in graph.reads[at] if name in graph.producer and name not in self.dumped
                )
                fresh = {graph.producer[name] for name in hidden} - nodes
                nodes |= fresh
                pending += fresh
        ordered = sorted(nodes)
        inputs = dict.fromkeys(name for at in ordered for name in graph.reads[at] if name in self.dumped)
        return Region(ordered, [name for name in graph.writes[last] if name in self.dumped], list(inputs))

    def _replayed(self, region: Region) -> Mapping[str, Stored] | None:
        """Every tensor as the reference has it when it starts from the region's dumped inputs."""
        given = {name: self.dumped[name] for name in region.inputs}
        if any(value.dtype != self.trace.dtype(name) for name, value in given.items()):
            return None
        if self._drifted.isdisjoint(given):
            return self.trace.expected
        values: dict[str, Stored] = {}
        # A node may have one output in the dump and one not. Its readers must get the first from the dump.
        cuts = [at for at in region.nodes if not given.keys().isdisjoint(self.graph.writes[at])]
        for start, end in zip([-1, *cuts], [*cuts, region.nodes[-1]], strict=True):
            for part in parts([at for at in region.nodes if start < at <= end], self.trace.written_bytes):
                outcome = self.trace.replay(part, self.graph.all_writes(part), values | given)
                if outcome.failure:
                    return None
                values |= outcome.values
        return ChainMap(values | given, self.trace.expected)  # type: ignore[arg-type]

    def _may_vary(self, at: int) -> bool:
        is_unsorted = self.graph.ops[at] == "TopK" and not self.graph.attribute(at, "sorted", 1)
        return is_unsorted or at in self.trace.random
