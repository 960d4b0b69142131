"""Other nodes that could have a fault that was cured, although the samples do not show it there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
import onnx

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.engine.cases import RunnableCase
from onnxdbg.graph.bodies import standalone
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.model import subgraphs, walk
from onnxdbg.inputs.assumptions import Assumption
from onnxdbg.repairing import fresh
from onnxdbg.repairing.facts import Facts
from onnxdbg.repairing.problems import Path, Problem, Site, cut_case
from onnxdbg.repairing.runs import Runs, Values
from onnxdbg.repairing.search import Limitation, symptom_of

SILENT = ("dtype", "shape", "nonfinite", "values", "crash")  # what crashes on one input can corrupt another


@dataclass(frozen=True)
class Cure:
    """A fault, and the edit that cured it."""

    problem: Problem
    nodes: Sequence[onnx.NodeProto]  # none if it has no repeats
    description: str
    limitation: Limitation
    needs_values: bool = False  # whether ordinary values do not show it


class Scope(NamedTuple):
    """A graph or a body with the values of one pass through it."""

    graph: Graph
    trace: Values
    reached: bool  # by a sample, rather than by force


def needs_values(runs: Runs, facts: Facts, case: RunnableCase) -> bool:
    """Whether the fault goes away on positive values near 1, so that other nodes can pass by luck."""

    def ordinary(array: np.ndarray, random: np.random.Generator) -> Any:
        if "float" in array.dtype.name:
            return random.uniform(0.6, 1.4, array.shape)
        return np.abs(array) if array.dtype.kind == "i" else array

    other = _redrawn(runs, facts, case, ordinary)
    return bool(case.feeds) and (other is None or symptom_of(runs, other, other.model) is None)


def provoked(runs: Runs, facts: Facts, case: RunnableCase) -> RunnableCase | None:
    """The case with values on which the target gets it wrong, if there are any among the usual draws."""
    draws = (_redrawn(runs, facts, case, draw) for draw in (fresh.signed, fresh.round_numbers))
    return next((one for one in (case, *draws) if one and symptom_of(runs, one, one.model)), None)


def _redrawn(runs: Runs, facts: Facts, case: RunnableCase, draw: fresh.Draw) -> RunnableCase | None:
    feeds = fresh.varied(case.feeds, facts.is_data, draw, runs.workspace)
    outcome = runs.on_reference(case.model, feeds)
    return None if outcome.failure else replace(case, feeds=feeds, expected=outcome.values)


def sites_like(graph: Graph, cure: Cure) -> Iterator[Site]:
    """Each place with the cured nodes' operators and modes, and each call of a function that has them."""
    ops = {node.op_type for node in cure.nodes}

    def has_ops(node: onnx.NodeProto) -> bool:
        function = graph.function(node)
        return any(one.op_type in ops or has_ops(one) for one in walk(function.node if function else ()))

    def search(path: Path, body: onnx.GraphProto) -> Iterator[Site]:
        producers = {name: node for node in body.node for name in node.output}
        for node in body.node:
            if names := [node.name] if has_ops(node) else _match(cure.nodes[-1], cure.nodes, node, producers):
                yield Site(path, body, names)
            for attribute, inner in subgraphs(node).items():
                yield from search((*path, (node.name, attribute)), inner)

    return search((), graph.model.proto.graph)


def _match(
    ours: onnx.NodeProto,
    group: Sequence[onnx.NodeProto],
    theirs: onnx.NodeProto | None,
    producers: Mapping[str, onnx.NodeProto],
) -> list[str]:
    """The nodes that lead to `theirs` as the group's lead to `ours`, or none."""
    if theirs is None or (theirs.op_type, theirs.domain, _modes(theirs)) != (
        ours.op_type,
        ours.domain,
        _modes(ours),
    ):
        return []
    names = []
    for parent in (node for node in group if not set(node.output).isdisjoint(ours.input)):
        options = (_match(parent, group, producers.get(name), producers) for name in theirs.input)
        if not (found := next(filter(None, options), None)):
            return []
        names += found
    return list(dict.fromkeys([*names, theirs.name]))


def _modes(node: onnx.NodeProto) -> dict[str, bytes]:
    """A text attribute selects another algorithm, where a number only tunes it."""
    return {one.name: one.s for one in node.attribute if one.type == onnx.AttributeProto.STRING}


class Repeats:
    """Decides for each site whether the check is enough there, and makes a case for it where it is not."""

    def __init__(self, runs: Runs, facts: Facts, assumed: frozenset[Assumption]) -> None:
        self.runs = runs
        self.facts = facts
        self.assumed = assumed
        self.scope = cache(self._scope)

    def is_at_risk(self, site: Site, cure: Cure) -> bool:
        if self._is_never_taken(site.path):
            return False
        scope = self.scope(site.path)
        if scope is None or not scope.reached:
            return True
        if cure.problem.kind not in SILENT and not cure.needs_values:
            return False
        if any(map(scope.graph.function, site.nodes)):
            return True
        operands = [name for node in site.nodes for name in node.input if name]
        if cure.needs_values:
            return any(scope.graph.origin[name] == Origin.DATA for name in operands)
        # Any values show this fault, so only another size could bring it out.
        needs = (self.facts.shape_needs.get(name) for name in operands)
        is_dynamic = any(one is None or not one <= self.assumed for one in needs)
        ours, theirs = cure.nodes[-1], site.nodes[-1]
        return is_dynamic and bool(_modes(ours) or (ours.attribute and ours.attribute == theirs.attribute))

    def case(self, site: Site) -> RunnableCase | None:
        scope = self.scope(site.path)
        return scope and cut_case(self.runs, scope.graph, scope.trace, site.names)

    def _is_never_taken(self, path: Path) -> bool:
        """Whether the way leads into a branch that a fixed condition rules out."""
        facts = self.facts
        for depth, (name, attribute) in enumerate(path):
            if (outer := self.scope(path[:depth])) is None:
                break
            if depth:
                facts = facts.inside(*path[depth - 1], outer.trace)
            node = outer.graph.nodes[outer.graph.position[name]]
            needs = facts.value_needs.get(node.input[0]) if node.op_type == "If" else None
            if needs is not None and needs <= self.assumed and not _enters(outer, node, attribute):
                return True
        return False

    def _scope(self, path: Path) -> Scope | None:
        """A body that no sample enters is run all the same. None where the reference cannot do that."""
        if not path:
            return Scope(self.facts.graph, self.facts.traces[0], reached=True)
        if (outer := self.scope(path[:-1])) is None:
            return None
        name, attribute = path[-1]
        node = outer.graph.nodes[outer.graph.position[name]]
        body = subgraphs(node)[attribute]
        if len(path) == 1:
            samples = (Scope(outer.graph, trace, reached=True) for trace in self.facts.traces)
            outer = next((one for one in samples if _enters(one, node, attribute)), outer)
        try:
            names = (value.name for value in body.input)
            arguments = self.runs.workspace.store(dict(zip(names, _first_pass(outer, node), strict=True)))
            model, feeds = standalone(outer.graph, node, body, arguments, outer.trace)
            trace = self.runs.trace(model, cast("Values", feeds))
        except ResourceError:
            raise
        except (OnnxdbgError, IndexError, ValueError):  # these values were not meant for it
            return None
        return Scope(Graph(model, feeds), trace, outer.reached and _enters(outer, node, attribute))


def _value(scope: Scope, name: str) -> Any:
    return scope.trace[name].read() if name in scope.trace else scope.graph.initializer_value(name)


def _enters(scope: Scope, node: onnx.NodeProto, attribute: str) -> bool:
    if node.op_type == "If":
        return bool(_value(scope, node.input[0])) == (attribute == "then_branch")
    return node.op_type != "Loop" or all(_value(scope, name) > 0 for name in node.input[:2] if name)


def _first_pass(scope: Scope, node: onnx.NodeProto) -> list[Any]:
    """The arguments of the node's body."""
    if node.op_type == "If":
        return []
    if node.op_type == "Loop":
        return [np.array(0, np.int64), np.array(True), *(_value(scope, name) for name in node.input[2:])]
    at, values = scope.graph.position[node.name], [_value(scope, name) for name in node.input]
    if node.op_type != "Scan":
        return [value[0] if isinstance(value, list) else value for value in values]
    count = scope.graph.attribute(at, "num_scan_inputs")
    axes = scope.graph.attribute(at, "scan_input_axes", [0] * count)
    return [*values[:-count], *(np.take(v, 0, axis) for v, axis in zip(values[-count:], axes, strict=True))]
