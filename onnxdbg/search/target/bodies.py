"""Searches a graph, then the body of each If, Loop, Scan and function call in it."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.records import Tensor
from onnxdbg.base.status import FAILURES
from onnxdbg.base.thresholds import COMPARABLE_FACTOR, LOOP_GROWTH_FACTOR, WIDEST_USEFUL_BOUND
from onnxdbg.engine.bodies import Container, with_bodies
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.results import GraphResult, NodeResult, blamed_nodes, merge
from onnxdbg.engine.subgraphs import SubgraphRunner
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.target.results import graph_result
from onnxdbg.search.target.search import GraphSearch
from onnxdbg.worker.runner import OutOfTimeError

ITERATIONS_AFTER_A_FINDING = 3
ITERATIONS_WHEN_UNBOUNDED = 16
UNBOUNDED = (Reason.RANDOM_INSIDE, Reason.NO_USEFUL_BOUND)  # the container's outputs vouch for nothing in it


def search_graph(runner: SubgraphRunner, known: Collection[str] = ()) -> GraphResult:
    """`known` names nodes that need no search, such as those that an earlier sample showed to be at fault."""
    result = graph_result(runner, GraphSearch(runner, known).run())
    return with_bodies(runner.graph, result, lambda at: _SearchedContainer(runner.trace, at, result))


class _SearchedContainer(Container):
    """A container whose bodies are searched on the target."""

    def __init__(self, trace: ReferenceTrace, at: int, outer: GraphResult) -> None:
        super().__init__(trace, at, outer)
        self.iterations: list[list[Tensor]] = []  # the outputs of each that was searched
        self.explained = True  # whether the nodes inside account for all of those

    def compare_body(self, path: str, body: onnx.GraphProto) -> GraphResult:
        taken, untaken = self.is_taken(path), self.uniform(body, Reason.BRANCH_NOT_TAKEN(), ran=False)
        if not taken and not (self.own and self.own.kind in FAILURES):
            return untaken
        if self.result.verdict == "unchecked" and self.result.reason not in UNBOUNDED:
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
        if not wrong or not self.explained or any(node.verdict == "diverged" for node in inner):
            return
        differing = [tensor for tensor in self.result.outputs if mismatch(tensor)]
        error = _largest_error(differing)
        drift = _largest_error(
            [tensor for outputs in self.iterations for tensor in outputs if mismatch(tensor)]
        )
        growth = LOOP_GROWTH_FACTOR if len(self.iterations) > 1 else COMPARABLE_FACTOR
        if all(map(self._is_what_the_body_gives, differing)) or error <= min(
            growth * drift, WIDEST_USEFUL_BOUND
        ):
            self.withdraw_finding(
                Reason.TOLERATED_INSIDE(allowed.decision) if allowed else Reason.ROUNDING_INSIDE()
            )
        elif allowed and len(self.iterations) > 1 and error <= growth * drift:
            self.withdraw_finding(Reason.NO_USEFUL_BOUND(f"inside it, {allowed.decision}"))

    def _is_what_the_body_gives(self, tensor: Tensor) -> bool:
        """Whether the target gives this for the body alone: as its last output, or as all of them stacked."""
        columns = [[output.actual for output in column] for column in zip(*self.iterations, strict=False)]
        stacked = (
            np.stack(c)
            for c in columns
            if all(isinstance(v, np.ndarray) and v.shape == c[0].shape for v in c)
        )
        store, limit = self.trace.session.workspace.store, self.trace.limit([self.at])
        actual = store({"": tensor.actual})[""]
        candidates = (store({"": value})[""] for value in (*(column[-1] for column in columns), *stacked))
        return any(
            not mismatch(self.trace.compare(tensor.name, actual, limit, "", other)) for other in candidates
        )

    def _search_iterations(self, body: onnx.GraphProto) -> list[GraphResult]:
        """One iteration where the container is right or does not convert; else all, until the fault shows."""
        done: list[GraphResult] = []
        left = ITERATIONS_AFTER_A_FINDING if self.own and self.own.kind != "unsupported" else 0
        most = ITERATIONS_WHEN_UNBOUNDED if self.result.reason in UNBOUNDED else 1
        for one in self.each_iteration(
            body, lambda trace, _: search_graph(SubgraphRunner(trace), blamed_nodes(done))
        ):
            self.iterations.append(one.outputs)
            self.explained &= one.outputs_explained
            done.append(one)
            left -= any(each.findings for each in done)
            if (left <= 0 and (one.findings or self.own or len(done) >= most)) or any(
                node.reason is Reason.OUT_OF_TIME for node in one.nodes
            ):
                break
        return done

    def _as_a_whole(self, inner: GraphResult) -> GraphResult:
        """Where the container is right, what goes wrong only once its body is cut out is our own doing."""
        if self.own or self.result.verdict == "diverged" or self.at in self.trace.random:
            return inner
        # A wrong value stands unless it reaches the body's outputs, which the container has right.
        outputs = [tensor for outputs in self.iterations for tensor in outputs]
        right = all(tensor.actual_dtype for tensor in outputs) and not mismatch(*outputs)
        vouched = self.result.verdict not in ("tolerated", "unchecked") and not right
        dropped = (*FAILURES, "values", "nonfinite") if vouched else FAILURES
        inner.findings = [finding for finding in inner.findings if finding.kind not in dropped]
        if self.result.verdict == "unchecked":
            return inner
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
