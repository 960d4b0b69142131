"""Runs pieces of one graph on the target, fed with the reference's values for one sample."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from onnxdbg.graph.cut import Cutter, Piece
from onnxdbg.graph.index import Graph
from onnxdbg.graph.jitter import Jitter
from onnxdbg.graph.types import is_array
from onnxdbg.inspectors._compare import compare, mismatch
from onnxdbg.inspectors._precision import Precision, is_float, outside_range
from onnxdbg.locate.lab import Lab
from onnxdbg.records import Limit, Tensor
from onnxdbg.runner.outcome import Failure, Outcome
from onnxdbg.runner.runner import Runner
from onnxdbg.runner.store import Stored, numpy_dtype

MOST_RETRIES = 7


@dataclass(eq=False)
class Trial:
    """One run of some nodes on the target."""

    nodes: tuple[int, ...]
    outputs: tuple[str, ...]
    outcome: Outcome
    is_untouched: bool = False
    apart: bool = False
    until: str | None = None
    memo: dict[str, Any] = field(default_factory=dict)

    @property
    def failure(self) -> Failure | None:
        return self.outcome.failure

    @property
    def values(self) -> dict[str, Stored]:
        return self.outcome.values


class Bench:
    def __init__(
        self, lab: Lab, graph: Graph, feeds: Mapping[str, Stored], expected: dict[str, Stored]
    ) -> None:
        self.lab = lab
        self.graph = graph
        self.feeds = feeds
        self.expected = expected
        self.cutter = Cutter(graph, expected)
        self.unexposable: set[str] = set()  # tensors that make the target fail merely by being outputs
        self.lowered: dict[str, str] = {}
        self.unstable = False  # the target's answer changes, so a piece is run until it goes wrong
        self.ignored: Collection[str] = ()  # tensors whose differences are no symptom just now
        self.lenient = False  # whether each node may use all of its limit, rather than one rounding step
        self._explained: set[int] = set()
        self.jitters: dict[str, Jitter | None] = {}
        self._trials: dict[tuple[tuple[int, ...], tuple[str, ...], bool], Trial] = {}

    @cached_property
    def random(self) -> set[int]:
        """Dropout is random only while its training_mode is on."""
        nodes = self.graph.nodes
        return {
            at
            for at in self.graph.random
            if nodes[at].op_type != "Dropout" or self.array(nodes[at].input[2]).any()
        }

    @cached_property
    def undefined(self) -> dict[int, np.ndarray]:
        """Each cast of floats that its integer type cannot hold, with the places of those."""
        found = {}
        for at, op in enumerate(self.graph.ops):
            if op not in ("Cast", "CastLike") or not self.graph.writes[at]:
                continue
            source, dtype = self.graph.nodes[at].input[0], self._dtype(self.graph.writes[at][0])
            if "int" in dtype and is_float(self._dtype(source)):
                found[at] = outside_range(self.array(source), numpy_dtype(dtype))
        return {at: places for at, places in found.items() if places.any()}

    @contextmanager
    def scrutiny(self, *, ignored: Collection[str] = (), lenient: bool = False) -> Iterator[None]:
        before = self.ignored, self.lenient
        self.ignored, self.lenient = ignored, lenient
        try:
            yield
        finally:
            self.ignored, self.lenient = before

    def declare_output_sizes(self) -> None:
        self.cutter.sized_outputs = True
        self._trials.clear()

    def expect_instability(self) -> None:
        self.unstable = True
        self._trials.clear()

    def untouched(self) -> Trial:
        """The user's model, exactly as the user would run it."""
        trial = self.submit(
            range(len(self.graph)), self.graph.outputs, Piece(self.graph.model, dict(self.feeds))
        )
        trial.is_untouched = True
        if len(self.graph) == 1 and not trial.failure:
            self._trials[trial.nodes, trial.outputs, False] = trial
        return trial

    def run(self, nodes: Iterable[int], also: Iterable[str] = (), *, until: str | None = None) -> Trial:
        """These nodes with their links intact, exposing only what the rest of the model sees, and `also`.

        With `until`, the converter stops after that stage, which is enough to see whether it fails there.
        """
        ordered = sorted(nodes)
        boundary = [name for name in self.graph.boundary(ordered) if name not in self.unexposable]
        return self._cached(ordered, [*boundary, *also], until=until)

    def expose(self, nodes: Sequence[int], *, apart: bool = False, runner: Runner | None = None) -> Trial:
        """These nodes with every output exposed. With `apart`, each one gets the reference's inputs."""
        return self._cached(
            nodes, self.graph.all_writes(nodes), apart=apart and len(nodes) > 1, runner=runner
        )

    def repeat(self, trial: Trial) -> Trial:
        if trial.is_untouched:
            return self.untouched()
        piece = self.cutter.cut(trial.nodes, self._produced(trial.outputs), apart=trial.apart)
        return self.submit(trial.nodes, self._produced(trial.outputs), piece)

    def forget_crashes(self) -> None:
        self._trials = {k: t for k, t in self._trials.items() if not t.failure or t.failure.kind != "crash"}

    def submit(
        self,
        nodes: Iterable[int],
        outputs: Iterable[str],
        piece: Piece[Stored],
        until: str | None = None,
        runner: Runner | None = None,
    ) -> Trial:
        trial = Trial(tuple(nodes), tuple(outputs), Outcome())
        if trial.outputs:
            explain = runner is None and not self._explained.issuperset(trial.nodes)
            trial.outcome = (runner or self.lab.target).run(
                piece.model, piece.feeds, explain=explain, until=until
            )
            for name, text in trial.outcome.lowered.items():
                self.lowered.setdefault(name, text)
            if explain and trial.values:
                self._explained.update(trial.nodes)
            self._give_types(trial.values)
        return trial

    def on_reference(
        self,
        nodes: Sequence[int],
        outputs: Iterable[str],
        given: Mapping[str, Stored],
        *,
        apart: bool = False,
    ) -> Outcome:
        """What the reference makes of these nodes when `given` replaces some of their inputs."""
        piece = self.cutter.cut(
            nodes, outputs, ChainMap(dict(given), self.expected), apart=apart, static=True
        )
        return self.lab.reference.run(piece.model, piece.feeds)

    def array(self, name: str, given: Mapping[str, Stored] | None = None) -> Any:
        """The value of any tensor, initializers included."""
        value = (given or {}).get(name) or self.expected.get(name)
        return self.graph.initializer_value(name) if value is None else value.read()

    def shape(self, name: str) -> tuple[int, ...]:
        value = self.expected.get(name)
        return tuple(self.graph.initializers[name].dims) if value is None else value.shape

    def written_bytes(self, at: int) -> int:
        return sum(self.expected[name].nbytes for name in self.graph.writes[at])

    def precision(self, nodes: Iterable[int]) -> Precision:
        names = (name for at in nodes for name in (*self.graph.reads[at], *self.graph.writes[at]))
        return self.lab.precision({self._dtype(name) for name in names})

    def limit(self, nodes: Iterable[int]) -> Limit:
        return self.precision(nodes).limit(self.lab.tolerance)

    def limit_at(self, name: str, nodes: Sequence[int]) -> Limit:
        """For one output of these nodes: a narrow type in an unrelated branch must not widen it."""
        if name not in self.graph.producer:
            return self.limit([])
        return self.limit(self.graph.ancestors(self.graph.producer[name], nodes))

    def compare(
        self, name: str, actual: Stored, limit: Limit, run: str, expected: Stored | None = None
    ) -> Tensor:
        return compare(name, expected or self.expected[name], actual, limit, run, self.lab.workspace)

    def _dtype(self, name: str) -> str:
        if name in self.expected:
            return self.expected[name].dtype
        return onnx.helper.tensor_dtype_to_np_dtype(self.graph.initializers[name].data_type).name

    def _produced(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.graph.producer]

    def _cached(
        self,
        nodes: Sequence[int],
        outputs: Iterable[str],
        *,
        apart: bool = False,
        until: str | None = None,
        runner: Runner | None = None,
    ) -> Trial:
        key = (tuple(nodes), tuple(dict.fromkeys(outputs)), apart)
        trial = self._trials.get(key)
        if trial is None or not (trial.failure or trial.values or trial.until == until):
            piece = self.cutter.cut(key[0], key[1], apart=apart)
            trial = self.submit(key[0], key[1], piece, until, runner)
            for _ in range(MOST_RETRIES if self.unstable else 0):
                if self._is_right(trial):
                    trial = self.submit(key[0], key[1], piece, until, runner)
            trial.apart, trial.until = apart, until
            self._trials[key] = trial
        return trial

    def _is_right(self, trial: Trial) -> bool:
        limit = self.limit(trial.nodes)
        return not trial.failure and not mismatch(
            *(self.compare(n, v, limit, "") for n, v in trial.values.items())
        )

    def _give_types(self, values: dict[str, Stored]) -> None:
        """A shape object or a plain number has no dtype or rank of its own, so it takes the expected ones."""
        typed = {}
        for name, value in values.items():
            expected = self.expected.get(name)
            if not value.untyped or expected is None or not is_array(expected) or expected.dtype == "string":
                continue
            if (value.dtype, value.shape) != (expected.dtype, expected.shape):
                array = value.read()
                cast = array.astype(numpy_dtype(expected.dtype))
                array = cast if "float" in expected.dtype or np.array_equal(cast, array) else array
                typed[name] = array.reshape(expected.shape) if array.size == expected.size == 1 else array
        if typed:
            values.update(self.lab.workspace.store(typed))
