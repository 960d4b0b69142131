"""Where values cross the edge of a subgraph or a function, and so change their names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx

from onnxdbg.base.records import Step
from onnxdbg.graph.model import reads, subgraphs


class Crossing(NamedTuple):
    """A tensor as one step names it, which becomes a tensor of another step. Steps go by their position."""

    source: int
    source_tensor: str
    sink: int
    sink_tensor: str


class Scopes:
    """The graph's nesting, laid over the steps."""

    def __init__(self, model: onnx.ModelProto, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._places = {step.node: place for place, step in enumerate(steps)}
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.paths: dict[str, str] = {}  # by step: what the names of its body's nodes and tensors start with
        self.crossings = list(self._walk(model.graph.node, ""))

    def _walk(self, nodes: Iterable[onnx.NodeProto], path: str) -> Iterator[Crossing]:
        for node in nodes:
            name = path + node.name
            if name not in self._places:
                continue
            self.paths[name] = path
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                yield from self._leaving(node, path, f"{name}/", function.node, function.output)
                yield from self._walk(function.node, f"{name}/")
            for attribute, body in subgraphs(node).items():
                inner, results = f"{name}/{attribute}/", [value.name for value in body.output]
                # A Loop's first result is its condition, which is no output of the node.
                yield from self._leaving(node, path, inner, body.node, results[node.op_type == "Loop" :])
                yield from self._entering(node, name, inner, body)
                yield from self._walk(body.node, inner)

    def _leaving(
        self,
        node: onnx.NodeProto,
        path: str,
        inner: str,
        body: Sequence[onnx.NodeProto],
        results: Sequence[str],
    ) -> Iterator[Crossing]:
        for result, output in zip(results, node.output, strict=False):
            for maker in self._makers(body, inner, result) if output else ():
                yield Crossing(maker, inner + result, self._places[path + node.name], path + output)

    def _entering(
        self, node: onnx.NodeProto, name: str, inner: str, body: onnx.GraphProto
    ) -> Iterator[Crossing]:
        """From the node to each reader of an argument, and from one iteration to the next."""
        outer, formals = self._places[name], [value.name for value in body.input]
        given = self._steps[outer].inputs[: len(node.input)][-len(formals) :]  # Scan-8 has one more in front
        scanned = next((a.i for a in node.attribute if a.name == "num_scan_inputs"), len(formals))
        states = formals[1:] if node.op_type == "Loop" else formals[: len(formals) - scanned]
        carried = dict(zip(states, (value.name for value in body.output), strict=False))
        for formal, actual in zip(formals, given, strict=False):
            for reader in self._known(inner, (each for each in body.node if formal in reads(each))):
                yield Crossing(outer, actual, reader, formal)
                for maker in self._makers(body.node, inner, carried[formal]) if formal in carried else ():
                    yield Crossing(maker, inner + carried[formal], reader, formal)

    def _makers(self, body: Iterable[onnx.NodeProto], inner: str, tensor: str) -> list[int]:
        return self._known(inner, (node for node in body if tensor in node.output))

    def _known(self, inner: str, nodes: Iterable[onnx.NodeProto]) -> list[int]:
        return [self._places[inner + node.name] for node in nodes if inner + node.name in self._places]
