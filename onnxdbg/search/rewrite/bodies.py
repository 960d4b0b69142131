"""The nodes inside an If, a Loop, a Scan or a function call, compared as a pair of graphs of their own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, cast

import onnx

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.store import Stored
from onnxdbg.engine.bodies import Container, with_bodies
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.results import GraphResult, NodeResult, merge
from onnxdbg.graph.bodies import bodies, standalone
from onnxdbg.graph.model import captures
from onnxdbg.search.regions.cut import Region
from onnxdbg.search.rewrite.load import Rewrite
from onnxdbg.search.rewrite.results import RewriteResults
from onnxdbg.search.rewrite.runner import RewriteRunner
from onnxdbg.search.rewrite.search import RewriteSearch
from onnxdbg.worker.runner import OutOfTimeError

MOST_ITERATIONS = 32
ITERATIONS_WHEN_SOUND = 3


def compare_bodies(results: RewriteResults) -> GraphResult:
    result = results.graph_result()
    return with_bodies(results.graph, result, lambda at: _RewrittenContainer(results, at, result))


class _RewrittenContainer(Container):
    """A container is opened only where it was not simply right, and the rewrite still has it."""

    def __init__(self, results: RewriteResults, at: int, outer: GraphResult) -> None:
        super().__init__(results.runner.trace, at, outer)
        self.results = results
        self.region = min(results.regions_of.get(at, ()), key=lambda region: len(region.nodes), default=None)
        self.other = results.alignment.namesake(self.region, at) if self.region else None
        self.opened: list[GraphResult | None] = []

    def review(self, inner: list[NodeResult]) -> None:
        for node in inner:
            node.replaced_by = self.result.replaced_by
        verdicts = {node.verdict for node in inner if node.ran}
        if (
            self.result.verdict in ("unchecked", "diverged")
            and self.opened
            and all(self.opened)
            and not self.own
        ):
            if verdicts & {"diverged", "inherited"}:
                self.result.decision = Reason.FAULT_INSIDE()
            elif "unchecked" not in verdicts:
                self.result.decision = Reason.ROUNDING_INSIDE()

    def compare_body(self, path: str, body: onnx.GraphProto) -> GraphResult:
        name, verdict = self.node.name, self.result.verdict
        if not self.is_taken(path):
            return self.uniform(body, Reason.BRANCH_NOT_TAKEN(), ran=False)
        if verdict not in ("diverged", "unchecked"):
            return self.uniform(body, Reason.IN_CONTAINER(name, verdict=verdict), ran=self.result.ran)
        if self.region and self.other is not None:
            self.opened.append(self._compare(path, body, self.region, self.other))
            if found := self.opened[-1]:
                return found
        return self.uniform(body, Reason.CANNOT_COMPARE_APART(name), ran=self.result.ran)

    def _compare(self, path: str, body: onnx.GraphProto, region: Region, other: int) -> GraphResult | None:
        theirs = self.results.runner.theirs
        their_bodies = bodies(theirs, theirs.nodes[other])
        their_body = their_bodies.get(theirs.names[other] + path.removeprefix(self.node.name))
        if their_body is None or (len(their_body.input), len(their_body.output)) != (
            len(body.input),
            len(body.output),
        ):
            return None
        try:
            each = list(self._iterations(body, their_body, region, other))
        except ResourceError:
            raise
        except (OnnxdbgError, OutOfTimeError):  # a body that cannot run alone
            return None
        return merge(each) if each else None

    def _iterations(
        self, body: onnx.GraphProto, their_body: onnx.GraphProto, region: Region, other: int
    ) -> Iterator[GraphResult]:
        runner, session = self.results.runner, self.trace.session
        known = self._outer_values(region, other)
        their_body = self._with_lead_in(their_body, other)
        # A body's inputs and outputs are defined by their places, whatever their names.
        formals = zip((*body.input, *body.output), (*their_body.input, *their_body.output), strict=True)
        names = {mine.name: theirs.name for mine, theirs in formals}

        def compare(trace: ReferenceTrace, given: Mapping[str, Any]) -> GraphResult:
            arguments = session.workspace.store(
                {names[n]: _as_declared(v, their_body, names[n]) for n, v in given.items()}
            )
            model, feeds = standalone(runner.theirs, runner.theirs.nodes[other], their_body, arguments, known)
            pairs = self.results.alignment.pairs
            captured = {n: p.name for n, p in pairs.items() if n in trace.feeds and p.name in feeds}
            extra = cast("dict[str, Stored]", feeds)
            search = RewriteSearch(
                RewriteRunner(trace, Rewrite(model, names | captured), runner.worker, extra)
            )
            search.try_whole()
            search.run()
            return compare_bodies(RewriteResults(search))

        for one in islice(
            self.each_iteration(body, compare), MOST_ITERATIONS if self.own else ITERATIONS_WHEN_SOUND
        ):
            yield one
            if one.findings:
                return

    def _with_lead_in(self, their_body: onnx.GraphProto, other: int) -> onnx.GraphProto:
        """With the unpaired outer nodes that it reads from, where a quantizer may have put its own."""
        theirs, owners = self.results.runner.theirs, self.results.alignment.owners
        if theirs.function(theirs.nodes[other]):
            return their_body
        outer = theirs.producers_of((name for name in captures(their_body) if name not in owners), owners)
        nodes = [*(theirs.nodes[at] for at in outer), *their_body.node]
        return onnx.helper.make_graph(
            nodes, their_body.name, their_body.input, their_body.output, their_body.initializer
        )

    def _outer_values(self, region: Region, other: int) -> dict[str, Stored]:
        """What the rewrite's container reads, when its region is given the reference's values."""
        runner, pairs = self.results.runner, self.results.alignment.pairs
        fed = runner.all_fed(region.other_inputs, pairs)
        before = [at for at in region.others if at < other]
        return fed | (
            runner.on_rewrite(before, runner.theirs.all_writes(before), fed).values if before else {}
        )


def _as_declared(value: Any, body: onnx.GraphProto, name: str) -> Any:
    element = next(v for v in body.input if v.name == name).type.tensor_type.elem_type
    return value.astype(onnx.helper.tensor_dtype_to_np_dtype(element)) if element else value
