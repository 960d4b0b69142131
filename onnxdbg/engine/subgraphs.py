"""Runs subgraphs of one graph on the target, fed with the reference's values for one sample."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from onnx import numpy_helper

from onnxdbg.base.records import Case, Limit, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.engine.batches import parts
from onnxdbg.engine.cases import RunnableCase, case_maker, with_types
from onnxdbg.engine.probes import InputKind, Probes, input_kind
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.session import RunAhead
from onnxdbg.graph.cut import Cutter, Subgraph
from onnxdbg.graph.edit import keep_only
from onnxdbg.measure.compare import mismatch
from onnxdbg.worker.outcome import Failure, Outcome
from onnxdbg.worker.process import cores

MOST_RETRIES = 7
SLOW_NODES = 32  # from here on, a slow converter takes longer to compile a graph than to start
VERY_SLOW_NODES = 500  # and from here on, many seconds
MOST_DOUBLED_BYTES = 512 << 20  # of weights, which a second worker holds again
# Given other values for some inputs, the nodes and their outputs: the judged side's values, or none.
Rerun = Callable[[Mapping[str, Stored], Sequence[int], Sequence[str]], Mapping[str, Stored]]


@dataclass(eq=False)
class SubgraphRun:
    """What the target, or whatever else is judged, gave for some nodes."""

    trace: ReferenceTrace
    nodes: tuple[int, ...]
    outputs: tuple[str, ...]
    outcome: Outcome
    rerun: Rerun | None = None  # without it, a difference that needs a retest stays unchecked
    feeds: Mapping[str, Stored] = field(default_factory=dict)
    is_untouched: bool = False
    apart: bool = False
    until: str | None = None
    cutter: Cutter[Stored] | None = None  # as it was set up then, to make the same subgraph again
    memo: dict[str, Any] = field(default_factory=dict)  # what has been worked out from it

    @classmethod
    def of(
        cls,
        trace: ReferenceTrace,
        nodes: Iterable[int],
        values: Mapping[str, Stored],
        rerun: Rerun | None = None,
    ) -> SubgraphRun:
        return cls(trace, tuple(nodes), tuple(values), Outcome(dict(values)), rerun)

    @property
    def failure(self) -> Failure | None:
        return self.outcome.failure

    @property
    def values(self) -> dict[str, Stored]:
        return self.outcome.values

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Each output against the reference's."""
        trace, plain = self.trace, self.trace.limit([])
        mixed = trace.limit(self.nodes) != plain
        return {
            name: trace.compare(name, value, trace.limit_at(name, self.nodes) if mixed else plain)
            for name, value in self.values.items()
        }

    def largest_error(self, only: Iterable[str] | None = None) -> float:
        errors = (self.tensors[name].error for name in (self.tensors if only is None else only))
        return max((math.inf if error is None else error for error in errors), default=0.0)


class TargetCutter(Cutter[Stored]):
    """Gives constants in place of the kinds of input that the target refuses."""

    frozen: frozenset[InputKind] = frozenset()

    def cut(self, *arguments: Any, **keywords: Any) -> Subgraph[Stored]:
        subgraph = super().cut(*arguments, **keywords)
        return freeze(
            subgraph, [n for n, value in subgraph.feeds.items() if input_kind(value) in self.frozen]
        )


def freeze(subgraph: Subgraph[Stored], names: Collection[str]) -> Subgraph[Stored]:
    """Turn these inputs into constants, in place."""
    body = subgraph.model.proto.graph
    for name in names:
        keep_only(body.input, lambda value: value.name not in names)
        body.initializer.append(numpy_helper.from_array(subgraph.feeds.pop(name).read(), name))
    return subgraph


class SubgraphRunner:
    """Runs subgraphs on the target and remembers the runs. It learns what the target needs, and judges nothing."""

    def __init__(self, trace: ReferenceTrace) -> None:
        self.trace, self.graph, self.session = trace, trace.graph, trace.session
        self.cutter = TargetCutter(trace.graph, trace.expected)
        self.own: SubgraphRun | None = None  # the untouched run, once it has been made
        self.unexposable: set[str] = set()  # tensors that make the target fail merely by being outputs
        self.seams: set[int] = set()  # the nodes before which a failing exposed run had to be split
        self.exposing_crashes = False  # an exposed run has crashed, also in a new worker
        self.unstable = False  # the target's answer changes, so a subgraph is run until it goes wrong
        self.lowered: dict[str, str] = {}
        self._explained: set[int] = set()
        self._ahead: tuple[Subgraph[Stored], RunAhead] | None = None
        self._runs: dict[tuple[tuple[int, ...], tuple[str, ...], bool], SubgraphRun] = {}

    @property
    def adaptations(self) -> int:
        """How many things it has learnt about the target that change how it runs a subgraph. It only grows."""
        return (
            len(self.unexposable)
            + self.cutter.sized_outputs
            + (not self.cutter.keeps_value_info)
            + self.unstable
            + len(self.cutter.frozen)
        )

    def declare_output_sizes(self) -> None:
        self.cutter.sized_outputs = True
        self._runs.clear()

    def drop_value_info(self) -> None:
        self.cutter = copy.copy(self.cutter)
        self.cutter.keeps_value_info = False
        self._runs.clear()

    def expect_instability(self) -> None:
        self.unstable = True
        self._runs.clear()

    def freeze_inputs(self, kinds: Iterable[InputKind]) -> None:
        self.cutter = copy.copy(self.cutter)
        self.cutter.frozen = self.cutter.frozen.union(kinds)
        self._runs.clear()

    def untouched(self) -> SubgraphRun:
        """The user's model, exactly as the user would run it. It runs once."""
        if self.own is None:
            self.own = self._run_untouched()
            if len(self.graph) == 1 and not self.own.failure:
                self._runs[self.own.nodes, self.own.outputs, False] = self.own
        return self.own

    def _run_untouched(self) -> SubgraphRun:
        model = Subgraph(self.graph.model, dict(self.trace.feeds))
        return replace(self.submit(range(len(self.graph)), self.graph.outputs, model), is_untouched=True)

    def run(self, nodes: Iterable[int], also: Iterable[str] = (), *, until: str | None = None) -> SubgraphRun:
        """These nodes with their links intact, exposing only what the rest of the model sees, and `also`.

        With `until`, the converter stops after that stage, which is enough to see whether it fails there.
        """
        ordered = sorted(nodes)
        # A node that takes only its shape from a tensor and draws the values must not cause it to be exposed.
        draws = [at for at in self.trace.random if self.graph.ops[at].endswith("Like") and at not in ordered]
        hidden = self.unexposable.union(self.graph.all_writes(draws))
        boundary = [name for name in self.graph.boundary([*ordered, *draws]) if name not in hidden]
        return self._cached(ordered, [*boundary, *also], until=until)

    def expose(self, nodes: Sequence[int], *, apart: bool = False) -> SubgraphRun:
        """These nodes with every output exposed. With `apart`, each one gets the reference's inputs."""
        return self._cached(nodes, self.graph.all_writes(nodes), apart=apart and len(nodes) > 1)

    def gains_by_second_worker(self, nodes: Sequence[int]) -> bool:
        """Whether converting these nodes is slow, and a core is free."""
        target = self.session.target.target
        return (
            target.compiles_slowly
            and not target.one_at_a_time
            and not self.session.has_enough
            and len(nodes) >= SLOW_NODES
            and self.graph.model.weight_bytes() <= MOST_DOUBLED_BYTES
            # A search in another thread is one of several, which keep the cores busy already.
            and threading.current_thread() is threading.main_thread()
            and cores() > 1
        )

    def expose_ahead(self, nodes: Sequence[int], given: Mapping[str, Stored] | None = None) -> bool:
        """Have a second worker begin the exposed run of as many of these nodes as fit in one part, if that gains.

        Returns whether it has begun.
        """
        self._ahead = None
        if self.gains_by_second_worker(nodes):
            first = next(parts([at for at in nodes if self.graph.writes[at]], self.trace.written_bytes))
            outputs = self.graph.all_writes(first)
            if given or (tuple(first), tuple(outputs), False) not in self._runs:
                subgraph = self.cutter.cut(first, outputs, self.trace.overlaid(given) if given else None)
                self._ahead = subgraph, self.session.run_ahead(subgraph.model, subgraph.feeds)
        return self._ahead is not None

    def repeat(self, run: SubgraphRun) -> SubgraphRun:
        if run.is_untouched:
            return self._run_untouched()
        subgraph = self.cutter.cut(run.nodes, self._produced(run.outputs), apart=run.apart)
        return self.submit(run.nodes, self._produced(run.outputs), subgraph)

    def forget_crashes(self) -> None:
        self._runs = {k: t for k, t in self._runs.items() if not t.failure or t.failure.kind != "crash"}

    def submit(
        self,
        nodes: Iterable[int],
        outputs: Iterable[str],
        subgraph: Subgraph[Stored],
        until: str | None = None,
    ) -> SubgraphRun:
        run = SubgraphRun(
            self.trace,
            tuple(nodes),
            tuple(outputs),
            Outcome(),
            self.rerun,
            subgraph.feeds,
            cutter=self.cutter,
        )
        if run.outputs:
            explain = not self._explained.issuperset(run.nodes)
            names = (self.graph.names[at] for at in run.nodes if explain)
            lowered = {name: self.lowered[name] for name in names if name in self.lowered}
            run.outcome = self._made_ahead(subgraph) or self.session.target.run(
                subgraph.model, subgraph.feeds, explain=explain, lowered=lowered, until=until
            )
            if run.failure:
                Probes(self.trace).recover(run.failure)
            for name, text in run.outcome.lowered.items():
                self.lowered.setdefault(name, text)
            if explain and run.values:
                self._explained.update(run.nodes)
            run.values.update(with_types(run.values, self.trace.expected, self.session.workspace))
        return run

    def run_on(
        self,
        given: Mapping[str, Stored],
        nodes: Sequence[int],
        outputs: Sequence[str],
        *,
        apart: bool = False,
    ) -> SubgraphRun:
        """These nodes, with `given` in place of some of the reference's values."""
        return self.submit(
            nodes, outputs, self.cutter.cut(nodes, outputs, self.trace.overlaid(given), apart=apart)
        )

    def rerun(
        self, given: Mapping[str, Stored], nodes: Sequence[int], outputs: Sequence[str]
    ) -> dict[str, Stored]:
        return self.run_on(given, nodes, outputs).values

    def _made_ahead(self, subgraph: Subgraph[Stored]) -> Outcome | None:
        if self._ahead is None:
            return None
        begun, ahead = self._ahead
        is_same = begun.feeds == subgraph.feeds and begun.model.proto == subgraph.model.proto
        return ahead.take() if is_same else None

    def _produced(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.graph.producer]

    def _cached(
        self,
        nodes: Sequence[int],
        outputs: Iterable[str],
        *,
        apart: bool = False,
        until: str | None = None,
    ) -> SubgraphRun:
        key = (tuple(nodes), tuple(dict.fromkeys(outputs)), apart)
        run = self._runs.get(key)
        if run is None or not (run.failure or run.values or run.until == until):
            subgraph = self.cutter.cut(key[0], key[1], apart=apart)
            run = self.submit(key[0], key[1], subgraph, until)
            for _ in range(MOST_RETRIES if self.unstable else 0):
                if not run.failure and not mismatch(*run.tensors.values()):
                    run = self.submit(key[0], key[1], subgraph, until)
            run.apart, run.until = apart, until
            self._runs[key] = run
        return run


def cut_case(
    trace: ReferenceTrace,
    nodes: Sequence[int],
    outputs: Sequence[str],
    cutter: Cutter[Stored] | None = None,
    limit: Limit | None = None,
) -> Callable[[], Case]:
    """For `Finding.make_case`: these nodes on the target."""
    cutter = cutter or trace.cutter
    limit = replace(limit or trace.limit(nodes), masks=not trace.masks.isdisjoint(outputs))

    def build() -> tuple[RunnableCase, None]:
        subgraph = cutter.cut(nodes, [name for name in outputs if name in cutter.graph.producer])
        return RunnableCase(subgraph.model, subgraph.feeds, cutter.known, limit), None

    return case_maker(trace.session.target, build)
