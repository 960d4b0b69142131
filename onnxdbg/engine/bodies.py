"""The body of an If, a Loop, a Scan or a function call, compared as a graph of its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import Finding
from onnxdbg.base.status import FAILURES
from onnxdbg.base.store import Stored
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.reference_run import run_reference
from onnxdbg.engine.results import GraphResult, NodeResult, uniform
from onnxdbg.graph import ops
from onnxdbg.graph.bodies import bodies, standalone
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model

# Yields the arguments of an iteration, and is sent a function that reads the tensors of that one.
Iterations = Generator[dict[str, Any], Callable[[str], Any], None]


def with_bodies(graph: Graph, result: GraphResult, container: Callable[[int], Container]) -> GraphResult:
    """`result`, with the nodes inside each container after it."""
    inner = {at: container(at).open() for at in range(len(graph)) if graph.is_container(at)}
    result.nodes = [node for at, outer in enumerate(result.nodes) for node in (outer, *inner.get(at, ()))]
    return result


class Container:
    """A node that holds bodies. A front end says how to compare one, and what that means for the container."""

    def __init__(self, trace: ReferenceTrace, at: int, outer: GraphResult) -> None:
        self.trace, self.graph, self.at, self.outer = trace, trace.graph, at, outer
        self.node, self.result = trace.graph.nodes[at], outer.nodes[at]
        self.own = next((finding for finding in outer.findings if finding.nodes == [self.node.name]), None)

    def compare_body(self, path: str, body: onnx.GraphProto) -> GraphResult:
        raise NotImplementedError

    def review(self, inner: list[NodeResult]) -> None:
        """Decide on the container again, now that its bodies are compared."""
        raise NotImplementedError

    def run_body(self, model: Model, feeds: Mapping[str, Stored]) -> ReferenceTrace:
        return run_reference(self.trace.session, model, feeds)

    def open(self) -> list[NodeResult]:
        """The nodes inside. The container's own finding gives way to those that explain it."""
        nodes: list[NodeResult] = []
        findings: list[Finding] = []
        for path, body in bodies(self.graph, self.node).items():
            inner = self._renamed(path, self.compare_body(path, body))
            nodes += inner.nodes
            findings += inner.findings
        self.outer.findings += findings
        if self.own and any(self._explains(finding, self.own) for finding in findings):
            self.withdraw_finding(Reason.DIFFERS_INSIDE(findings[0].nodes[0]))
        self.review(nodes)
        return nodes

    def each_iteration(
        self, body: onnx.GraphProto, compare: Callable[[ReferenceTrace, Mapping[str, Any]], GraphResult]
    ) -> Iterator[GraphResult]:
        """`compare` gets the reference's run of an iteration, and that iteration's arguments."""
        session, arguments = self.trace.session, iterations(self.trace, self.at, body)
        if arguments is None:
            raise OnnxdbgError(f"cannot follow the body of {self.node.op_type}")
        looping = self.node.op_type in ops.LOOPS and not self.graph.function(self.node)
        masks = not self.trace.masks.isdisjoint(self.node.output)
        given, number = next(arguments, None), 0
        while given is not None:
            stored = session.workspace.store(given)
            model, feeds = standalone(self.graph, self.node, body, stored, self.trace.expected)
            trace = self.run_body(model, cast("dict[str, Stored]", feeds))
            trace = replace(trace, in_body=True, outputs_may_be_masks=masks)
            one = compare(trace, given)
            if looping:
                one.findings = [
                    replace(finding, iteration=number) if finding.iteration is None else finding
                    for finding in one.findings
                ]
            for node in one.nodes:
                if looping and node.iteration is None:
                    node.iteration = number
                node.operands += [trace.uncompared(name) for name in node.inputs if name in given]
            yield one
            try:
                given, number = arguments.send(trace.array), number + 1
            except StopIteration:
                return

    def is_taken(self, path: str) -> bool:
        if self.node.op_type != "If" or self.graph.function(self.node):
            return True
        return bool(self.trace.array(self.node.input[0]).item()) == path.endswith("/then_branch/")

    def uniform(self, body: onnx.GraphProto, decision: Decision, *, ran: bool = True) -> GraphResult:
        return uniform(self.graph, body, decision, ran=ran)

    def withdraw_finding(self, decision: Decision) -> None:
        self.outer.findings = [finding for finding in self.outer.findings if finding is not self.own]
        self.result.decision = decision

    def _renamed(self, path: str, inner: GraphResult) -> GraphResult:
        """Nodes get their path, and so do tensors: one name may be used in many bodies."""
        function = self.graph.function(self.node)
        names = dict(zip(function.input, self.node.input, strict=False)) if function else {}
        names |= {tensor.name: path + tensor.name for node in inner.nodes for tensor in node.outputs}
        for node in inner.nodes:
            node.name, node.placement = path + node.name, self.result.placement
            node.inputs = [names.get(name, name) for name in node.inputs]
            node.outputs = [replace(tensor, name=names[tensor.name]) for tensor in node.outputs]
            node.operands = [replace(one, name=names.get(one.name, one.name)) for one in node.operands]
        inner.findings = [
            replace(
                finding,
                nodes=[path + node for node in finding.nodes] or [self.node.name],
                op_types=finding.op_types or [self.node.op_type],
                tensor=finding.tensor and names.get(finding.tensor, finding.tensor),
            )
            for finding in inner.findings
        ]
        return inner

    def _explains(self, inner: Finding, own: Finding) -> bool:
        if own.kind == "unsupported":  # unless the converter names the container's own operator
            return inner.kind == "unsupported" and self.node.op_type not in own.message.split(":", 1)[-1]
        return own.kind not in FAILURES or inner.kind != "unsupported"


def iterations(trace: ReferenceTrace, at: int, body: onnx.GraphProto) -> Iterations | None:
    """None for an operator whose body we cannot follow."""
    graph = trace.graph
    node = graph.nodes[at]
    if graph.function(node) or node.op_type == "If":
        return _once()
    if node.op_type == "Loop":
        return _loop(trace, node, body)
    if node.op_type == "Scan" and graph.opset >= 9:
        return _scan(trace, at, body)
    if node.op_type == "SequenceMap":
        return _sequence_map(trace, node, body)
    return None


def _once() -> Iterations:
    yield {}


def _loop(trace: ReferenceTrace, node: onnx.NodeProto, body: onnx.GraphProto) -> Iterations:
    names = [*node.input, *[""] * (2 - len(node.input))]
    trips, condition, *state = (trace.array(name) if name else None for name in names)
    formals = [value.name for value in body.input]
    go_on = np.array(True) if condition is None else condition
    counter_shape = (1,) * len(body.input[0].type.tensor_type.shape.dim)
    for trip in itertools.count() if trips is None else range(int(trips.item())):
        if not go_on.item():
            return
        read = yield dict(zip(formals, [np.full(counter_shape, trip, np.int64), go_on, *state], strict=True))
        go_on, *state = (read(output.name) for output in body.output[: 1 + len(state)])


def _scan(trace: ReferenceTrace, at: int, body: onnx.GraphProto) -> Iterations:
    graph = trace.graph
    arrays = [trace.array(name) for name in graph.nodes[at].input]
    scanned = graph.attribute(at, "num_scan_inputs")
    state, axes = arrays[:-scanned], graph.attribute(at, "scan_input_axes", [0] * scanned)
    backwards = graph.attribute(at, "scan_input_directions", [0] * scanned)
    rows = [
        np.moveaxis(array, axis, 0)[:: -1 if back else 1]
        for array, axis, back in zip(arrays[-scanned:], axes, backwards, strict=True)
    ]
    for row in zip(*rows, strict=True):
        read = yield dict(zip((value.name for value in body.input), [*state, *row], strict=True))
        state = [read(output.name) for output in body.output[: len(state)]]


def _sequence_map(trace: ReferenceTrace, node: onnx.NodeProto, body: onnx.GraphProto) -> Iterations:
    arguments = [trace.array(name) for name in node.input]
    for item in range(len(arguments[0])):
        yield {
            v.name: a[item] if isinstance(a, list) else a for v, a in zip(body.input, arguments, strict=True)
        }
