"""Searches a graph, then the body of each If, Loop, Scan and function call in it as a graph of its own."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import cast

import onnx

from onnxdbg.errors import OnnxdbgError, ResourceError
from onnxdbg.graph.bodies import bodies, standalone
from onnxdbg.graph.describe import blank_step
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model
from onnxdbg.graph.types import value_info
from onnxdbg.inspectors._compare import mismatch
from onnxdbg.locate.bench import Bench
from onnxdbg.locate.lab import Lab
from onnxdbg.locate.merge import culprits, merge
from onnxdbg.locate.passes import passes
from onnxdbg.locate.search import OUT_OF_TIME, Search
from onnxdbg.locate.trace import trace
from onnxdbg.locate.verdicts import Verdicts, verdicts
from onnxdbg.records import Finding, Step, Tensor, Verdict
from onnxdbg.runner.runner import OutOfTimeError
from onnxdbg.runner.store import Stored

FAILURES = ("unsupported", "error", "crash", "timeout")
PASSES_AFTER_A_FINDING = 3
CARRIED = 30  # how far later passes may magnify what was tolerated in one


def prepare(lab: Lab, model: Model, feeds: Mapping[str, Stored]) -> Bench:
    lab.tell("running the reference")
    graph = Graph(model, feeds)
    expected = trace(graph, feeds, lab.reference)
    for output in model.proto.graph.output:
        if not output.HasField("type"):  # a body's outputs need none, but a model's do
            output.CopyFrom(
                value_info(output.name, expected[output.name], [None] * len(expected[output.name].shape))
            )
    return Bench(lab, graph, feeds, expected)


def investigate(bench: Bench, known: Collection[str] = ()) -> Verdicts:
    result = verdicts(bench, Search(bench, known).run())
    outer, result.steps = result.steps, []
    for at, step in enumerate(outer):
        result.steps.append(step)
        if bench.graph.is_container(at):
            result.steps += Container(bench, at, step, result).open()
    return result


class Container:
    def __init__(self, bench: Bench, at: int, step: Step, outer: Verdicts) -> None:
        self.bench = bench
        self.graph = bench.graph
        self.at = at
        self.node = bench.graph.nodes[at]
        self.step = step
        self.outer = outer
        self.own = next((finding for finding in outer.findings if finding.nodes == [step.node]), None)
        self.drift = 0.0  # the most by which a pass's own outputs differed
        self.refused = self.own is not None and self.own.kind in FAILURES

    def open(self) -> list[Step]:
        """The steps inside. The container's own finding gives way to those that explain it."""
        steps: list[Step] = []
        findings: list[Finding] = []
        for path, body in bodies(self.graph, self.node).items():
            inner = self._body(path, body)
            self._rename(path, inner)
            steps += inner.steps
            findings += inner.findings
        self.outer.findings += findings
        if self.own and any(self._explains(finding, self.own) for finding in findings):
            self._acquit("inherited", f"it differs because {findings[0].nodes[0]} inside it does")
        elif self.own and self.own.kind in ("values", "nonfinite"):
            allowed = next((step for step in steps if step.verdict == "tolerated"), None)
            if allowed and 0 < _largest_error(self.step.outputs) <= CARRIED * self.drift:
                self._acquit("tolerated", f"inside it, {allowed.reason}")
        return steps

    def _body(self, path: str, body: onnx.GraphProto) -> Verdicts:
        taken = self._is_taken(path)
        if not taken and not self.refused:
            return self._blank(body, "its branch was not taken", ran=False)
        if self.step.verdict == "unchecked":
            return self._blank(body, self.step.reason)
        try:
            each = list(self._search_passes(body))
        except OutOfTimeError:
            return self._blank(body, OUT_OF_TIME)
        except ResourceError:
            raise
        except OnnxdbgError:  # the reference cannot run the body alone
            if not taken:
                return self._blank(body, "its branch was not taken", ran=False)
            return self._as_a_whole(self._blank(body, f"it cannot be run apart from {self.step.node}"))
        if not each:
            return self._blank(body, "the loop made no pass", ran=False)
        inner = merge(each)
        if not taken:  # it was searched only because a converter has to import both branches
            inner.findings = [finding for finding in inner.findings if finding.kind in FAILURES]
            blamed = culprits([inner])
            unrun = self._blank(body, "its branch was not taken", ran=False).steps
            inner.steps = [
                s if s.node in blamed else blank for s, blank in zip(inner.steps, unrun, strict=True)
            ]
        return self._as_a_whole(inner)

    def _search_passes(self, body: onnx.GraphProto) -> Iterator[Verdicts]:
        """One pass where the container is right or does not convert; else all, until the fault shows."""
        lab, arguments = self.bench.lab, passes(self.bench, self.at, body)
        if arguments is None:
            raise OnnxdbgError(f"cannot follow the body of {self.node.op_type}")
        looping = self.node.op_type in ("Loop", "Scan", "SequenceMap") and not self.graph.function(self.node)
        searching = self.own is not None and not (self.refused and self.own.kind == "unsupported")
        done: list[Verdicts] = []
        left = PASSES_AFTER_A_FINDING
        given = next(arguments, None)
        while given is not None:
            stored = lab.workspace.store(given)
            model, feeds = standalone(self.graph, self.node, body, stored, self.bench.expected)
            bench = prepare(lab, model, cast("dict[str, Stored]", feeds))
            one = investigate(bench, culprits(done))
            records: list[Step | Finding] = [*one.steps, *one.findings]
            for record in records:
                if looping and record.iteration is None:
                    record.iteration = len(done)
            self.drift = max(self.drift, _largest_error([t for t in one.outputs if mismatch(t)]))
            done.append(one)
            yield one
            left -= any(each.findings for each in done)
            if not searching or not left or any(step.reason == OUT_OF_TIME for step in one.steps):
                return
            try:
                given = arguments.send(bench.array)
            except StopIteration:
                return

    def _as_a_whole(self, inner: Verdicts) -> Verdicts:
        """Where the container is right, what goes wrong only once its body is cut out is our own doing."""
        if self.own or self.step.verdict == "diverged" or self.at in self.bench.random:
            return inner
        inner.findings = [finding for finding in inner.findings if finding.kind in ("dtype", "shape")]
        blamed = culprits([inner])
        for step in inner.steps:
            doubted = step.verdict in ("diverged", "unchecked") or (
                step.verdict == "inherited" and not blamed
            )
            if doubted and step._ran and step.node not in blamed and step.reason != OUT_OF_TIME:
                step.verdict, step.reason, step._fallback = (
                    "match",
                    f"compared as part of {self.step.node}",
                    False,
                )
        return inner

    def _is_taken(self, path: str) -> bool:
        if self.node.op_type != "If" or self.graph.function(self.node):
            return True
        return bool(self.bench.array(self.node.input[0]).item()) == path.endswith("/then_branch/")

    def _blank(self, body: onnx.GraphProto, reason: str, *, ran: bool = True) -> Verdicts:
        steps = list(_blank_steps(self.graph, body, ""))
        for step in steps:
            step.reason, step._ran = reason, ran
        return Verdicts(steps, [], [], outputs_explained=True)

    def _rename(self, path: str, inner: Verdicts) -> None:
        """Nodes get their path, and so do tensors: one name may be used in many bodies."""
        local = {tensor.name for step in inner.steps for tensor in step.outputs}
        function = self.graph.function(self.node)
        names = dict(zip(function.input, self.node.input, strict=False)) if function else {}
        names |= {name: path + name for name in local}
        for step in inner.steps:
            step.node = path + step.node
            step.inputs = [names.get(name, name) for name in step.inputs]
            step.placement = self.step.placement
            for tensor in step.outputs:
                tensor.name = names[tensor.name]
        for finding in inner.findings:
            finding.nodes = [path + node for node in finding.nodes] or [self.step.node]
            finding.op_types = finding.op_types or [self.step.op_type]
            finding.tensor = finding.tensor and names.get(finding.tensor, finding.tensor)

    def _explains(self, inner: Finding, own: Finding) -> bool:
        if own.kind == "unsupported" and inner.kind == "unsupported":
            return self.node.op_type not in own.message.split(":", 1)[-1]
        if own.kind in FAILURES and inner.kind not in FAILURES:
            return own.kind != "unsupported"
        return (
            inner.kind == own.kind or own.kind not in FAILURES or "unsupported" not in (inner.kind, own.kind)
        )

    def _acquit(self, verdict: Verdict, reason: str) -> None:
        self.outer.findings = [finding for finding in self.outer.findings if finding is not self.own]
        self.step.verdict, self.step.reason = verdict, reason


def _largest_error(tensors: list[Tensor]) -> float:
    return max((tensor.error or 0.0 for tensor in tensors), default=0.0)


def _blank_steps(graph: Graph, body: onnx.GraphProto, path: str) -> Iterator[Step]:
    for node in body.node:
        step = blank_step(node)
        step.node = path + step.node
        for tensor in step.outputs:
            tensor.name = path + tensor.name
        yield step
        for inner_path, inner in bodies(graph, node).items():
            yield from _blank_steps(graph, inner, path + inner_path)
