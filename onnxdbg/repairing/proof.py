"""Checks an edit against the original nodes on the reference, before the target sees it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.model import Model
from onnxdbg.repairing import fresh
from onnxdbg.repairing.facts import Facts
from onnxdbg.repairing.patch import Patch, patched
from onnxdbg.repairing.runs import Runs, Values


class _Example(NamedTuple):
    """The original nodes as a model, with feeds and the results that they give."""

    model: Model
    feeds: Values
    expected: Values


class Prover:
    """Uses every sample, and values drawn anew at the edit's own inputs."""

    def __init__(self, runs: Runs, facts: Facts) -> None:
        self.runs = runs
        self.facts = facts
        self._cutters = [Cutter(facts.graph, trace) for trace in facts.traces]
        self._examples: dict[tuple[int, ...], list[_Example]] = {}

    def objection(self, patch: Patch) -> str | None:
        """Why the patch is not shown to be equivalent, or None if it is."""
        graph = self.facts.graph
        nodes = tuple(sorted(graph.position[name] for name in patch.replaced))
        outputs = [name for name in graph.boundary(nodes) if name in self.facts.used]
        if not outputs:
            return None
        if nodes not in self._examples:
            self._examples[nodes] = list(self._make_examples(nodes, outputs))
        if len(self._examples[nodes]) < len(self._cutters):
            return "the reference cannot run these nodes alone"
        for model, feeds, expected in self._examples[nodes]:
            if found := self._differs(patched(model, [patch])[0], feeds, expected):
                return found
        return None

    def objection_to_model(self, model: Model) -> str | None:
        """The same for a change of the whole model."""
        graph = self.facts.graph
        for trace in self.facts.traces:
            expected = {} if graph.random else {name: trace[name] for name in graph.outputs}
            if found := self._differs(model, trace, expected):
                return found
        return None

    def _differs(self, model: Model, feeds: Values, expected: Values) -> str | None:
        outcome = self.runs.on_reference(model, feeds)
        if outcome.failure:
            return "the reference cannot run it"
        limit = self.runs.limit([*expected.values(), *feeds.values()], on_target=False)
        found = self.runs.difference(expected, {name: outcome.values[name] for name in expected}, limit)
        outcome.discard()
        return found and "it differs from the original on the reference"

    def _make_examples(self, nodes: tuple[int, ...], outputs: list[str]) -> Iterator[_Example]:
        subgraphs = [cutter.cut(nodes, outputs, static=True) for cutter in self._cutters]
        for subgraph in subgraphs:
            outcome = self.runs.on_reference(subgraph.model, subgraph.feeds)
            if outcome.failure:
                return
            yield _Example(subgraph.model, subgraph.feeds, outcome.values)
        model = subgraphs[0].model
        for draw in (fresh.signed, fresh.round_numbers) if subgraphs[0].feeds else ():
            feeds = fresh.varied(subgraphs[0].feeds, self.facts.is_data, draw, self.runs.workspace)
            outcome = self.runs.on_reference(model, feeds)
            if not outcome.failure:  # else these values are not valid for the nodes
                yield _Example(model, feeds, outcome.values)
