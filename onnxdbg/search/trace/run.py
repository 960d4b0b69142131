"""A graph run with every tensor exposed, as far as it goes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxdbg.base.disk import check_disk
from onnxdbg.base.records import Source, Statistics, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.base.workspace import Workspace
from onnxdbg.engine.batches import parts, run_together
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.reference_run import estimate_sizes
from onnxdbg.engine.session import Session
from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model
from onnxdbg.measure.statistics import statistics
from onnxdbg.worker.outcome import Failure, Outcome


@dataclass(frozen=True, eq=False)
class Run(ReferenceTrace):
    """`expected` holds what the traced target computed, which ends before the node `stop` if there is one."""

    on_reference: bool = True
    stop: tuple[int, Failure] | None = None
    failed: bool = False  # also where the nodes failed only together, and so no single one stopped the run
    hints: Outcome = field(default_factory=Outcome)  # the placement and lowered code of the nodes
    _tensors: dict[str, Tensor] = field(default_factory=dict)

    def uncompared(self, name: str) -> Tensor:
        """Any tensor of the graph, with its statistics. One that the run did not reach has only its name."""
        if name not in self._tensors:
            if name in self.expected:
                run = None if name in self.feeds else "exposed"
                self._tensors[name] = self.traced(name, self.expected[name], run)
            elif name in self.graph.initializers:
                weight = _Weight(self.graph, name, self.session.workspace)
                dtype = self.dtype(name).replace("object", "string")
                self._tensors[name] = _tensor(name, dtype, self.shape(name), weight, None, both_sides=True)
            else:
                return Tensor(name)
        return self._tensors[name]

    def traced(self, name: str, value: Stored, run: str | None) -> Tensor:
        source = self.session.workspace.keep(value)
        return _tensor(
            name, value.dtype, value.shape, source, run, both_sides=self.on_reference or run is None
        )

    def is_nonfinite_input(self, name: str) -> bool:
        """Minus infinity alone is how a mask is fed."""
        tensor = self.uncompared(name)
        return not is_finite(tensor) and not (flat(tensor.actual).astype(np.float64) < np.inf).all()


@dataclass(frozen=True, eq=False)
class _Weight:
    """An initializer, read where it lies. The workspace may be where that is, and so is kept alive."""

    graph: Graph
    name: str
    workspace: Workspace

    def read(self) -> Any:
        return self.graph.initializer_value(self.name)


def run_exposed(session: Session, model: Model, feeds: Mapping[str, Stored], on_reference: bool) -> Run:
    session.tell("running the model")
    graph, values, hints = Graph(model, feeds), dict(feeds), Outcome()
    cutter, failures = Cutter(graph, values), []

    def run(nodes: Sequence[int]) -> Outcome:
        subgraph = cutter.cut(nodes, graph.all_writes(nodes))
        outcome = session.target.run(subgraph.model, subgraph.feeds, explain=not on_reference)
        values.update(outcome.values)
        hints.placement |= outcome.placement
        hints.fallback |= outcome.fallback
        hints.lowered |= outcome.lowered
        if outcome.failure:
            failures.append(outcome.failure)
            session.tell("looking for the node that fails")
        return outcome

    sizes = estimate_sizes(graph, feeds)
    check_disk(sum(sizes), session.workspace.path)
    batches = parts([at for at in range(len(graph)) if graph.writes[at]], sizes.__getitem__)
    runs = (each for part in batches for each in run_together(part, run))
    stop = next(((nodes[0], outcome.failure) for nodes, outcome in runs if outcome.failure), None)
    session.tell("measuring the tensors")
    return Run(
        session,
        graph,
        feeds,
        values,
        on_reference=on_reference,
        stop=stop,
        failed=bool(failures),
        hints=hints,
    )


def flat(value: Any) -> np.ndarray:
    """The elements of an array, a sequence or an empty optional."""
    if isinstance(value, list):
        return np.concatenate([flat(item) for item in value]) if value else np.empty(0)
    return np.empty(0) if value is None else value.reshape(-1)


def is_finite(tensor: Tensor) -> bool:
    return tensor.statistics is None or not (tensor.statistics.nan or tensor.statistics.infinite)


def holds(tensor: Tensor) -> str:
    """Such as `2 NaN and 1 infinite values`."""
    measured = tensor.statistics or Statistics()
    kinds = {"NaN": measured.nan, "infinite": measured.infinite}
    noun = "value" if measured.nan + measured.infinite == 1 else "values"
    return f"{' and '.join(f'{number:,} {kind}' for kind, number in kinds.items() if number)} {noun}"


def _tensor(
    name: str, dtype: str, shape: tuple[int, ...], source: Source, run: str | None, both_sides: bool
) -> Tensor:
    measured = statistics(flat(source.read()))
    tensor = Tensor(
        name, actual_dtype=dtype, actual_shape=shape, run=run, actual_source=source, statistics=measured
    )
    return (
        replace(tensor, expected_dtype=dtype, expected_shape=shape, expected_source=source)
        if both_sides
        else tensor
    )
