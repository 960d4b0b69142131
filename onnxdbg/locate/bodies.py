"""Searches a graph, then the body of each If, Loop, Scan and function call in it."""

from __future__ import annotations

from collections.abc import Collection

import onnx

from onnxdbg.engine.bodies import Container, with_bodies
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.results import FAILURES, GraphResult, NodeResult, blamed_nodes, merge
from onnxdbg.engine.subgraphs import SubgraphRunner
from onnxdbg.errors import OnnxdbgError, ResourceError
from onnxdbg.inspectors._compare import mismatch
from onnxdbg.locate.results import graph_result
from onnxdbg.locate.search import Search
from onnxdbg.records import Tensor
from onnxdbg.runner.runner import OutOfTimeError
from onnxdbg.tolerance.thresholds import LOOP_GROWTH_FACTOR

ITERATIONS_AFTER_A_FINDING = 3


def search_graph(runner: SubgraphRunner, known: Collection[str] = ()) -> GraphResult:
    """`known` names nodes that need no search, such as those that an earlier sample showed to be at fault."""
    result = graph_result(runner, Search(runner, known).run())
    return with_bodies(runner.graph, result, lambda at: _SearchedContainer(runner.trace, at, result))


class _SearchedContainer(Container):
    """A container whose bodies are searched on the target."""

    drift = 0.0  # the most by which an iteration's own outputs differed

    def compare_body(self, path: str, body: onnx.GraphProto) -> GraphResult:
        taken, untaken = self.is_taken(path), self.uniform(body, Reason.BRANCH_NOT_TAKEN(), ran=False)
        if not taken and not (self.own and self.own.kind in FAILURES):
            return untaken
        if self.result.verdict == "unchecked":
            return self.uniform(body, self.result.decision)
        try:
            each = self._search_iterations(body)
        except OutOfTimeError:
            return self.uniform(body, Reason.OUT_OF_TIME())
        except ResourceError:
            raise
        except OnnxdbgError:  # the reference cannot run the body alone
            return (
                self._as_a_whole(self.uniform(body, Reason.CANNOT_RUN_APART(self.node.name)))
                if taken
                else untaken
            )
        if not each:
            return self.uniform(body, Reason.NO_ITERATION(), ran=False)
        inner = merge(each)
        if not taken:  # it was searched only because a converter has to import both branches
            inner.findings = [finding for finding in inner.findings if finding.kind in FAILURES]
            blamed = blamed_nodes([inner])
            pairs = zip(inner.nodes, untaken.nodes, strict=True)
            inner.nodes = [node if node.name in blamed else blank for node, blank in pairs]
        return self._as_a_whole(inner)

    def review(self, inner: list[NodeResult]) -> None:
        allowed = next((node for node in inner if node.verdict == "tolerated"), None)
        wrong = self.own in self.outer.findings and self.own.kind in ("values", "nonfinite")
        if wrong and allowed and 0 < _largest_error(self.result.outputs) <= LOOP_GROWTH_FACTOR * self.drift:
            self.withdraw_finding(Reason.TOLERATED_INSIDE(allowed.decision))

    def _search_iterations(self, body: onnx.GraphProto) -> list[GraphResult]:
        """One iteration where the container is right or does not convert; else all, until the fault shows."""
        done: list[GraphResult] = []
        left = ITERATIONS_AFTER_A_FINDING if self.own and self.own.kind != "unsupported" else 0
        for one in self.each_iteration(
            body, lambda trace, _: search_graph(SubgraphRunner(trace), blamed_nodes(done))
        ):
            self.drift = max(self.drift, _largest_error([t for t in one.outputs if mismatch(t)]))
            done.append(one)
            left -= any(each.findings for each in done)
            if left <= 0 or any(node.reason is Reason.OUT_OF_TIME for node in one.nodes):
                break
        return done

    def _as_a_whole(self, inner: GraphResult) -> GraphResult:
        """Where the container is right, what goes wrong only once its body is cut out is our own doing."""
        if self.own or self.result.verdict == "diverged" or self.at in self.trace.random:
            return inner
        inner.findings = [finding for finding in inner.findings if finding.kind in ("dtype", "shape")]
        blamed = blamed_nodes([inner])
        for node in inner.nodes:
            doubted = node.verdict in ("diverged", "unchecked") or (
                node.verdict == "inherited" and not blamed
            )
            if doubted and node.ran and node.name not in blamed and node.reason is not Reason.OUT_OF_TIME:
                node.decision, node.fallback = Reason.IN_CONTAINER(self.node.name), False
        return inner


def _largest_error(tensors: list[Tensor]) -> float:
    return max((tensor.error or 0.0 for tensor in tensors), default=0.0)
