"""Runs subgraphs of one graph on the target, fed with the reference's values for one sample."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxdbg.base.records import Tensor
from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.engine.probes import recover
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.graph.cut import Cutter, Subgraph
from onnxdbg.graph.types import is_array
from onnxdbg.measure.compare import mismatch
from onnxdbg.worker.outcome import Failure, Outcome
from onnxdbg.worker.runner import Runner

MOST_RETRIES = 7


@dataclass(eq=False)
class SubgraphRun:
    """One run of some nodes on the target."""

    nodes: tuple[int, ...]
    outputs: tuple[str, ...]
    outcome: Outcome
    is_untouched: bool = False
    apart: bool = False
    until: str | None = None
    cutter: Cutter[Stored] | None = None  # as it was set up then, to make the same subgraph again
    memo: dict[str, Any] = field(default_factory=dict)  # what has been worked out from it

    @property
    def failure(self) -> Failure | None:
        return self.outcome.failure

    @property
    def values(self) -> dict[str, Stored]:
        return self.outcome.values


class SubgraphRunner:
    """Runs subgraphs on the target and remembers the runs. It learns what the target needs, and judges nothing."""

    def __init__(self, trace: ReferenceTrace) -> None:
        self.trace, self.graph, self.session = trace, trace.graph, trace.session
        self.cutter = Cutter(trace.graph, trace.expected)
        self.unexposable: set[str] = set()  # tensors that make the target fail merely by being outputs
        self.unstable = (
            False  # the target's answer was seen to change, so a subgraph is run until it goes wrong
        )
        self.lowered: dict[str, str] = {}
        self.memo: dict[object, Any] = {}  # the results of experiments that are not to be repeated
        self._explained: set[int] = set()
        self._runs: dict[tuple[tuple[int, ...], tuple[str, ...], bool], SubgraphRun] = {}

    @property
    def adaptations(self) -> int:
        """How many things it has learnt about the target that change how it runs a subgraph. It only grows."""
        return (
            len(self.unexposable)
            + self.cutter.sized_outputs
            + (not self.cutter.keeps_value_info)
            + self.unstable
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

    def untouched(self) -> SubgraphRun:
        """The user's model, exactly as the user would run it."""
        run = self.submit(
            range(len(self.graph)), self.graph.outputs, Subgraph(self.graph.model, dict(self.trace.feeds))
        )
        run.is_untouched = True
        if len(self.graph) == 1 and not run.failure:
            self._runs[run.nodes, run.outputs, False] = run
        return run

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

    def expose(
        self, nodes: Sequence[int], *, apart: bool = False, worker: Runner | None = None
    ) -> SubgraphRun:
        """These nodes with every output exposed. With `apart`, each one gets the reference's inputs."""
        return self._cached(
            nodes, self.graph.all_writes(nodes), apart=apart and len(nodes) > 1, worker=worker
        )

    def repeat(self, run: SubgraphRun) -> SubgraphRun:
        if run.is_untouched:
            return self.untouched()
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
        worker: Runner | None = None,
    ) -> SubgraphRun:
        run = SubgraphRun(tuple(nodes), tuple(outputs), Outcome(), cutter=self.cutter)
        if run.outputs:
            explain = worker is None and not self._explained.issuperset(run.nodes)
            run.outcome = (worker or self.session.target).run(
                subgraph.model, subgraph.feeds, explain=explain, until=until
            )
            if run.failure:
                recover(self.trace, worker or self.session.target, run.failure)
            for name, text in run.outcome.lowered.items():
                self.lowered.setdefault(name, text)
            if explain and run.values:
                self._explained.update(run.nodes)
            self._give_types(run.values)
        return run

    def compared_outputs(self, run: SubgraphRun) -> dict[str, Tensor]:
        """Each output of the run against the reference's."""
        trace = self.trace
        if "tensors" not in run.memo:
            plain = trace.limit([])
            mixed = trace.limit(run.nodes) != plain
            run.memo["tensors"] = {
                name: trace.compare(name, value, trace.limit_at(name, run.nodes) if mixed else plain)
                for name, value in run.values.items()
            }
        return run.memo["tensors"]

    def largest_error(self, run: SubgraphRun, only: Iterable[str] | None = None) -> float:
        tensors = self.compared_outputs(run)
        errors = (tensors[name].error for name in (tensors if only is None else only))
        return max((math.inf if error is None else error for error in errors), default=0.0)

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

    def _produced(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.graph.producer]

    def _cached(
        self,
        nodes: Sequence[int],
        outputs: Iterable[str],
        *,
        apart: bool = False,
        until: str | None = None,
        worker: Runner | None = None,
    ) -> SubgraphRun:
        key = (tuple(nodes), tuple(dict.fromkeys(outputs)), apart)
        run = self._runs.get(key)
        if run is None or not (run.failure or run.values or run.until == until):
            subgraph = self.cutter.cut(key[0], key[1], apart=apart)
            run = self.submit(key[0], key[1], subgraph, until, worker)
            for _ in range(MOST_RETRIES if self.unstable else 0):
                if self._is_right(run):
                    run = self.submit(key[0], key[1], subgraph, until, worker)
            run.apart, run.until = apart, until
            self._runs[key] = run
        return run

    def _is_right(self, run: SubgraphRun) -> bool:
        limit = self.trace.limit(run.nodes)
        return not run.failure and not mismatch(
            *(self.trace.compare(n, v, limit) for n, v in run.values.items())
        )

    def _give_types(self, values: dict[str, Stored]) -> None:
        """A shape object or a plain number has no dtype or rank of its own, so it takes the expected ones."""
        typed = {}
        for name, value in values.items():
            expected = self.trace.expected.get(name)
            if not value.untyped or expected is None or not is_array(expected) or expected.dtype == "string":
                continue
            if (value.dtype, value.shape) != (expected.dtype, expected.shape):
                array = value.read()
                cast = array.astype(numpy_dtype(expected.dtype))
                array = cast if "float" in expected.dtype or np.array_equal(cast, array) else array
                typed[name] = array.reshape(expected.shape) if array.size == expected.size == 1 else array
        if typed:
            values.update(self.session.workspace.store(typed))
