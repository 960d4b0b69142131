"""Faults in the small values of an output, such as a detector's scores, which its large values hide in a norm.

The search for them goes by effect: some nodes run on the target, and the reference computes the output from there.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxdbg.base.store import Stored
from onnxdbg.base.thresholds import (
    CLEARLY_WRONG_FACTOR,
    COMPARABLE_FACTOR,
    LARGE_ERROR_FACTOR,
    NOISE_MARGIN,
    WIDEST_USEFUL_BOUND,
)
from onnxdbg.engine.shrink import first_showing, grow
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.measure.compare import Mismatch
from onnxdbg.measure.parts import Part, split
from onnxdbg.search.target import evidence
from onnxdbg.search.target.culprits import without_operands
from onnxdbg.search.target.fusions import LARGEST_FUSION, settle_group
from onnxdbg.search.target.state import SearchState
from onnxdbg.tolerance.fused import makes_decision
from onnxdbg.tolerance.groups import unexplained
from onnxdbg.tolerance.noise import noisy_values


@dataclass
class OutputPart:
    """A part of the output `name` of the run `whole`."""

    whole: SubgraphRun
    name: str
    part: Part

    def error(self, values: Mapping[str, Stored]) -> float:
        return self._error(values[self.name].read()) if self.name in values else 0.0

    def allowed(self, exposed: Mapping[str, Stored]) -> float:
        """What rounding explains. If exposing changes little, each node has passed, and may use all of its limit."""
        trace, nodes = self.whole.trace, self.whole.nodes
        limit, margin = trace.limit(nodes).l2, float(NOISE_MARGIN)
        least = CLEARLY_WRONG_FACTOR * limit
        if self.error(self.whole.values) <= COMPARABLE_FACTOR * self.error(exposed):
            margin *= max(1, limit / trace.precision(nodes).rounding)
            least = max(least, min(LARGE_ERROR_FACTOR * limit, WIDEST_USEFUL_BOUND))
        if self.error(self.whole.values) <= least:
            return least
        draws = map(self._error, noisy_values(self.whole, self.name, margin))
        return least + margin * max(draws, default=float("inf"))

    def effect(self, run: SubgraphRun) -> float:
        """Its error if only the nodes of `run` are the target's."""
        trace = run.trace
        after = trace.graph.downstream(run.nodes, self.whole.nodes)
        if run.failure or trace.graph.producer[self.name] not in after:
            return self.error(run.values)
        return self.error(trace.replay(after, [self.name], run.values).values)

    def _error(self, actual: object) -> float:
        trace = self.whole.trace
        expected = trace.array(self.name)
        if not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
            return float("inf")
        return self.part.error(expected, actual, trace.precision(self.whole.nodes))


def wrong_parts(whole: SubgraphRun, exposed: Mapping[str, Stored]) -> Iterator[tuple[OutputPart, float]]:
    """The parts of the final outputs that are further off than rounding explains, each with what it does explain."""
    graph = whole.trace.graph
    for name, tensor in whole.tensors.items():
        if name in graph.outputs and name in graph.producer and tensor.error:
            for part in (OutputPart(whole, name, part) for part in split(tensor.expected)):
                if part.error(whole.values) > (allowed := part.allowed(exposed)):
                    yield part, allowed


def locate_in_part(runner: SubgraphRunner, state: SearchState, part: OutputPart, allowed: float) -> bool:
    """Whether some node was substituted."""
    graph, nodes = runner.graph, part.whole.nodes
    runner.session.tell(f'finding what moves "{part.name}"{part.part}')
    least = max(allowed, part.error(part.whole.values) / COMPARABLE_FACTOR)

    def shows(some: Sequence[int]) -> bool:
        return part.effect(runner.run(some)) >= least

    among = nodes[: first_showing(nodes, shows)]
    group = grow(graph, among[-1], among, shows, LARGEST_FUSION)
    if group is None:
        return False
    run = runner.run(group)
    if unexplained(run):
        settle_group(runner, state, run)
        return True
    if any(makes_decision(runner.trace, at) for at in group):  # it may be a flip
        return False
    tensor = max(run.tensors.values(), key=lambda tensor: tensor.error or 0)
    message = (
        f'Wrong small values, which put "{part.name}"{part.part} off by {part.effect(run):.3g} (relative L2). '
        f"Rounding explains {allowed:.3g}."
    )
    found, fact = Mismatch("values", message, tensor), "Large values hide the error in its own output."
    state.blame(evidence.wrong_output(runner, without_operands(graph, group), found, run, fact))
    return True
