"""A verdict for each node of a run, in order, and for the nodes inside each If, Loop, Scan and function."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import onnx

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.records import Tensor
from onnxdbg.base.store import Stored
from onnxdbg.engine.bodies import Container
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.results import GraphResult, NodeResult, describe_failure, make_finding
from onnxdbg.graph.index import Origin
from onnxdbg.graph.model import Model
from onnxdbg.search.trace.nonfinite import facts_if_made, is_intended
from onnxdbg.search.trace.run import Run, holds, is_finite, run_exposed


@dataclass
class Scope:
    """What is known of the tensors that a graph's nodes can read."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    spoilt: set[str] = field(default_factory=set)  # hold NaN or infinity that is already accounted for


def judge_graph(run: Run, *, failure_is_real: bool) -> GraphResult:
    """For the model itself. `failure_is_real` says that it fails as the user runs it, too."""
    weights = {name: run.uncompared(name) for name in run.graph.initializers if name in run.graph.consumers}
    return Judge(run, Scope(weights, set(filter(run.is_spoilt_input, run.feeds))), failure_is_real).judge()


class Judge:
    """Follows NaN and infinity through one graph."""

    def __init__(self, run: Run, scope: Scope, failure_is_real: bool) -> None:
        self.run, self.graph, self.scope, self.failure_is_real = run, run.graph, scope, failure_is_real
        self.result = GraphResult([], [], [], outputs_explained=True)
        # Weights and constants with NaN or infinity that looks like an accident, by the one that first held it.
        constants = (name for name in self.graph.initializers if name in self.graph.consumers)
        self.stored = {
            name: name for name in constants if name not in scope.spoilt and self._is_damaged(name)
        }

    def judge(self) -> GraphResult:
        graph, result, nodes = self.graph, self.result, []
        for at in range(len(graph)):
            node = self._describe(at)
            result.nodes.append(node)
            node.decision = self._decide(at, node)
            nodes += [node, *(Body(self, at).open() if graph.is_container(at) else ())]
            if node.verdict in ("diverged", "inherited"):
                self.scope.spoilt.update(self._nonfinite_outputs(at))
        result.nodes, result.outputs = nodes, [self.run.uncompared(name) for name in graph.outputs]
        result.inputs = [self.run.uncompared(name) for name in self.run.feeds]
        result.outputs_explained = not any(
            name in self.scope.spoilt or name in self.stored for name in graph.outputs
        )
        return result

    def _describe(self, at: int) -> NodeResult:
        run, node = (
            self.run,
            NodeResult(self.graph.nodes[at], Reason.NO_OUTPUT(), ran=bool(self.graph.writes[at])),
        )
        node.outputs = [run.uncompared(name) for name in self.graph.writes[at]]
        node.operands = [
            self.scope.weights[name] for name in self.graph.reads[at] if name in self.scope.weights
        ]
        node.placement, node.lowered = run.hints.placement.get(node.name), run.hints.lowered.get(node.name)
        node.fallback = node.name in run.hints.fallback
        return node

    def _decide(self, at: int, node: NodeResult) -> Decision:
        run, reads = self.run, self.graph.reads[at]
        if not node.outputs:
            return Reason.NO_OUTPUT()
        if run.stop and at > run.stop[0]:
            return Reason.AFTER_STOP(self.graph.label(run.stop[0]))
        if run.stop and at == run.stop[0] and self.failure_is_real:
            failure = run.stop[1]
            return self._blame(
                at, failure.kind, None, [describe_failure(failure, "It"), *self._input_types(at)]
            )
        if any(tensor.actual_dtype is None for tensor in node.outputs):
            return Reason.CANNOT_EXPOSE()
        spoilt = next((name for name in reads if name in self.scope.spoilt), None)
        names = self._nonfinite_outputs(at)
        if not names:
            return Reason.FINITE_AGAIN(spoilt) if spoilt else Reason.WITHIN_LIMIT()
        if spoilt:
            return Reason.INPUT_NOT_FINITE(spoilt)
        stored = next((self.stored[name] for name in reads if name in self.stored), None)
        is_literal = node.op_type in ("Constant", "ConstantOfShape")
        if is_literal or (stored and self.graph.node_origin(at) != Origin.DATA):
            # A constant NaN is harmless until data meets it: often it fills the side of a Where that is not taken.
            self.stored |= {name: stored or name for name in names if stored or self._is_damaged(name)}
            return Reason.CONSTANT_NOT_FINITE()
        if stored:
            facts = [
                f'The constant "{stored}" holds {holds(run.uncompared(stored))}, and this node passes that on.'
            ]
            return self._blame(
                at, "nonfinite", names[0], [*facts, "Check the weights, and how they were exported."]
            )
        for name in names:
            if facts := facts_if_made(run, at, run.uncompared(name)):
                return self._blame(at, "nonfinite", name, facts)
        return Reason.CARRIES_MASK()

    def _blame(self, at: int, kind: str, tensor: str | None, facts: list[str]) -> Decision:
        name, op_type = self.graph.names[at], self.graph.ops[at]
        self.result.findings.append(make_finding([(name, op_type)], kind, tensor, facts, f"{kind} {op_type}"))
        return Reason.AT_FAULT(facts[0])

    def _input_types(self, at: int) -> list[str]:
        inputs = [tensor for tensor in map(self.run.uncompared, self.graph.reads[at]) if tensor.actual_dtype]
        types = [
            f'"{t.name}" {t.actual_dtype}[{",".join(map(str, t.actual_shape or ()))}]' for t in inputs[:8]
        ]
        return [f"Its inputs are {', '.join(types)}."] if types else []

    def _nonfinite_outputs(self, at: int) -> list[str]:
        return [name for name in self.graph.writes[at] if not is_finite(self.run.uncompared(name))]

    def _is_damaged(self, name: str) -> bool:
        tensor = self.run.uncompared(name)
        return not is_finite(tensor) and not is_intended(tensor)


class Body(Container):
    """Shows the first iteration or, where the container is at fault, the first in which a node inside is."""

    def __init__(self, judge: Judge, at: int) -> None:
        super().__init__(judge.run, at, judge.result)
        self.judge = judge
        self.exhausted = False  # every iteration was seen, and no node was at fault in any

    def run_body(self, model: Model, feeds: Mapping[str, Stored]) -> ReferenceTrace:
        return run_exposed(self.trace.session, model, feeds, self.judge.run.on_reference)

    def compare_body(self, path: str, body: onnx.GraphProto) -> GraphResult:
        if self.result.verdict == "unchecked":
            return self.uniform(body, self.result.decision)
        if not self.is_taken(path):
            return self.uniform(body, Reason.BRANCH_NOT_TAKEN(), ran=False)
        first, deadline = None, time.monotonic() + self.trace.session.timeout
        searching = self.own is not None and self.own.kind != "timeout"
        try:
            for one in self.each_iteration(body, lambda run, given: self._judge(cast(Run, run), body, given)):
                first = first or one
                if one.findings or any(node.verdict == "unchecked" and node.ran for node in one.nodes):
                    return one
                if not searching or time.monotonic() > deadline:
                    return first
        except ResourceError:
            raise
        except OnnxdbgError:
            return self.uniform(body, Reason.CANNOT_RUN_APART(self.node.name))
        self.exhausted = True
        return first or self.uniform(body, Reason.NO_ITERATION(), ran=False)

    def review(self, inner: list[NodeResult]) -> None:
        if self.result.reason is Reason.DIFFERS_INSIDE:
            self.result.decision = Reason.FAULT_INSIDE()
        elif (
            self.own and self.own.kind == "nonfinite" and self.exhausted and self.result.verdict == "diverged"
        ):
            outputs = self.result.outputs
            if not any(tensor.statistics and tensor.statistics.nan for tensor in outputs):
                self.withdraw_finding(Reason.CARRIES_MASK())

    def _judge(self, run: Run, body: onnx.GraphProto, arguments: Mapping[str, Any]) -> GraphResult:
        outer, function = self.judge.scope, self.graph.function(self.node)
        # What each name that the body takes from outside is called there.
        names = dict(zip(function.input, self.node.input, strict=False)) if function else {}
        names = names or {name: name for name in self.graph.reads[self.at] if name not in arguments}
        scope = Scope(
            {inner: outer.weights[name] for inner, name in names.items() if name in outer.weights},
            {inner for inner, name in names.items() if name in outer.spoilt},
        )
        scope.weights |= {weight.name: run.uncompared(weight.name) for weight in body.initializer}
        if outer.spoilt.intersection(self.node.input):
            scope.spoilt.update(filter(run.is_spoilt_input, arguments))
        failed = self.own is not None and self.own.kind != "nonfinite"
        return Judge(run, scope, failure_is_real=failed).judge()
