"""Runs an export in regions, each fed with PyTorch's values, and judges what each gives by its own error."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxdbg.base.records import Tensor
from onnxdbg.base.store import Stored
from onnxdbg.engine.batches import parts, run_together
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.session import Session
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.model import Model
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.measure.compare import Mismatch, compare, mismatch
from onnxdbg.measure.precision import is_float
from onnxdbg.tolerance.groups import unexplained
from onnxdbg.tolerance.nodes import check_alone
from onnxdbg.worker.outcome import Failure, Outcome


@dataclass
class Check:
    """One paired tensor, as the nodes behind it computed it. With neither a mismatch nor a failure it is right."""

    name: str
    nodes: list[int]  # back to the tensors at which the graph is cut
    reads: list[str]  # those tensors
    tensor: Tensor | None = None
    actual: Stored | None = None
    mismatch: Mismatch | None = None
    failure: Failure | None = None
    allowance: Decision | None = None  # of a rule that explains a difference which later nodes may inherit

    @property
    def wrong(self) -> bool:
        return bool(self.mismatch or self.failure)


class Regions:
    """The graph, cut at some paired tensors: their readers get PyTorch's value in place of the export's own."""

    def __init__(
        self,
        session: Session,
        graph: Graph,
        feeds: Mapping[str, Stored],
        pytorch: Mapping[str, Stored],
        cuts: Collection[str],
        random: Collection[str] = (),
    ) -> None:
        """`random` are the paired tensors that PyTorch drew at random."""
        self._session, self._source, self._pytorch, self._random = session, graph, pytorch, random
        self._own = {name: f"{name}~onnx" if name in cuts else name for name in graph.producer}
        self._cuts = cuts
        proto = copy.deepcopy(graph.model.proto)
        body = proto.graph
        for node in body.node:
            node.output[:] = [self._own.get(name, name) for name in node.output]
        body.input.extend(value_info(name, pytorch[name]) for name in cuts)
        del body.output[:], body.value_info[:]
        given = {**feeds, **{name: pytorch[name] for name in cuts}}
        self.values = dict(given)
        self._trace = ReferenceTrace(
            session, Graph(Model(proto, graph.model.weights), given), given, self.values
        )
        self._failures: dict[str, Failure] = {}
        self._checks: dict[str, Check] = {}

    def nodes(self, name: str) -> list[int]:
        graph = self._trace.graph
        found, pending = {self._source.producer[name]}, [self._source.producer[name]]
        while pending:
            fresh = set(graph.parents(pending.pop())) - found
            found |= fresh
            pending += fresh
        return sorted(found)

    def run(self, names: Iterable[str]) -> None:
        """Compute these tensors, with as few runs as memory allows."""
        graph = self._trace.graph

        def run_some(some: Sequence[str]) -> Outcome:
            needed = {at for name in some for at in self.nodes(name)}
            nodes = [at for at in sorted(needed) if graph.writes[at][0] not in self.values]
            return self._trace.replay(nodes, graph.all_writes(nodes), {}) if nodes else Outcome()

        left = [name for name in names if self._own[name] not in self.values and name not in self._failures]
        for part in parts(left, lambda name: self._pytorch[name].nbytes):
            for some, outcome in run_together(part, run_some):
                self.values.update(outcome.values)
                self._failures |= dict.fromkeys(some, outcome.failure) if outcome.failure else {}

    def compare(self, name: str, nodes: Sequence[int]) -> Tensor | None:
        """A tensor that has been run against PyTorch's, under the limit of these nodes."""
        actual = self.values.get(self._own[name])
        if actual is None:
            return None
        run, limit = "isolated" if self._cuts else "exposed", self._trace.limit(nodes)
        return compare(name, self._pytorch[name], actual, limit, run, self._session.workspace)

    def check(self, name: str) -> Check:
        if name not in self._checks:
            self.run([name])
            nodes = self.nodes(name)
            reads = dict.fromkeys(n for at in nodes for n in self._source.reads[at] if n in self._cuts)
            check = self._checks[name] = Check(name, nodes, list(reads), failure=self._failures.get(name))
            if not check.failure:
                check.tensor, check.actual = self.compare(name, nodes), self.values[self._own[name]]
                assert check.tensor
                check.mismatch = mismatch(check.tensor)
                if check.mismatch and check.mismatch.kind not in ("dtype", "shape"):
                    self._ask_rules(check)
        return self._checks[name]

    def _ask_rules(self, check: Check) -> None:
        """The rules replay nodes on onnxruntime, so here PyTorch takes the side that is judged against it."""
        trace, name, last = self._trace, self._own[check.name], self._source.producer[check.name]
        runner, graph = _NoTarget(trace), trace.graph
        if trace.random.intersection(check.nodes):
            if check.name in self._random:
                check.mismatch, check.allowance = None, Reason.RANDOM()
            return
        if graph.ops[last] == "TopK" and self._picks_equal_values(check.name, last):
            check.mismatch, check.allowance = None, Reason.BY_RULE("PyTorch gives equal values in any order")
            return
        values = {**{n: self.values[n] for n in graph.writes[last]}, name: self._pytorch[check.name]}
        alone = (
            None
            if self._makes_own_nonfinite(check)
            else check_alone(SubgraphRun.of(runner.trace, [last], values), last)
        )
        if alone and not alone.mismatch:
            check.mismatch = None
            check.allowance = alone.decision if alone.decision.verdict != "match" else None
        elif len(nodes := [at for at in check.nodes if graph.ops[at] != "Constant"]) > 1:
            run = SubgraphRun.of(runner.trace, nodes, {name: values[name]})
            if not unexplained(run):
                check.mismatch = None

    def _makes_own_nonfinite(self, check: Check) -> bool:
        """What the last node may make of a NaN excuses nothing if the region made that NaN and PyTorch did not."""

        def has_nonfinite(value: Stored) -> bool:
            return is_array(value) and is_float(value.dtype) and not np.isfinite(value.read()).all()

        graph = self._trace.graph
        inner = [name for name in graph.reads[self._source.producer[check.name]] if name in graph.producer]
        return any(has_nonfinite(self.values[name]) for name in inner) and not has_nonfinite(
            self._pytorch[check.name]
        )

    def _picks_equal_values(self, name: str, at: int) -> bool:
        graph, theirs = self._trace.graph, self._pytorch[name].read()
        if graph.writes[at][-1] != self._own[name] or not theirs.size:
            return False
        source, axis = self._trace.array(graph.nodes[at].input[0]), graph.attribute(at, "axis", -1)
        if theirs.min() < 0 or theirs.max() >= source.shape[axis]:
            return False
        picked = [
            np.take_along_axis(source, each, axis) for each in (theirs, self.values[self._own[name]].read())
        ]
        if not graph.attribute(at, "sorted", 1):
            picked = [np.sort(each, axis) for each in picked]
        return bool(np.array_equal(picked[0], picked[1]))


def computing(graph: Graph, nodes: Sequence[int]) -> list[int]:
    """The nodes that work on data, rather than on constants or shapes; all but Constants if there are none."""
    return [at for at in nodes if graph.node_origin(at) == Origin.DATA] or (
        [at for at in nodes if graph.ops[at] != "Constant"] or list(nodes)
    )


class _NoTarget(SubgraphRunner):
    """A rule may want to try the judged side on other inputs, but PyTorch cannot run a part of the export."""

    def submit(self, nodes: Iterable[int], outputs: Iterable[str], *_: Any, **__: Any) -> SubgraphRun:
        failure = Failure("unsupported", "PyTorch", "PyTorch cannot run a part of the export")
        return SubgraphRun(self.trace, tuple(nodes), tuple(outputs), Outcome(failure=failure))
