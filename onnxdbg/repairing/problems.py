"""What is to be repaired: each finding or CPU fallback, with its minimal case and its place in the graph."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import Cause, Finding
from onnxdbg.base.status import KINDS
from onnxdbg.engine.cases import RunnableCase
from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import subgraphs
from onnxdbg.repairing.patch import Patch, apply
from onnxdbg.repairing.runs import Runs, Values
from onnxdbg.search.comparison import Compared

Path = tuple[tuple[str, str], ...]  # (node, attribute) for each body on the way in


@dataclass(frozen=True)
class Problem:
    """`nodes` go by their names in the model that is being repaired."""

    nodes: tuple[str, ...]
    kind: str
    message: str
    key: str  # equal for repeats of one fault
    sample: int = 0
    finding: Finding | None = field(default=None, compare=False)

    @property
    def cause(self) -> Cause | None:
        return self.finding.cause if self.finding else None


class Site(NamedTuple):
    """Some nodes of one graph, which may be a body."""

    path: Path
    body: onnx.GraphProto
    names: Sequence[str]  # as they are in that graph

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        return [node for node in self.body.node if node.name in self.names]

    @property
    def steps(self) -> list[str]:
        return [step_name(self.path, name) for name in self.names]


def problem_of(finding: Finding, nodes: Sequence[str]) -> Problem:
    key = finding.repeat_key or f"{finding.kind} {tuple(nodes)}"
    return Problem(tuple(nodes), finding.kind, finding.message, key, finding.sample, finding)


def problems_in(check: Compared, graph: Graph, left_to_cpu: Collection[str]) -> list[Problem]:
    report, mixer = check.result, check.mixer
    rewritten, found = report.converted_graph is not None, []
    groups = [*mixer.faults, *mixer.overflows] if mixer else []
    of_rewrite = {name for nodes in groups for name in nodes}  # no fault of the target's
    for one in report.findings:
        if one.kind in KINDS and of_rewrite.isdisjoint(one.nodes):
            found.append(problem_of(one, one.replaced_by if rewritten else one.nodes))
    blamed = {name for problem in found for name in problem.nodes}
    for step in report.steps:
        for name in (step.replaced_by if rewritten else [step.node]) if step.fallback else ():
            op = graph.ops[graph.position[name]] if name in graph.position else None
            if op and op not in left_to_cpu and name not in blamed:
                blamed.add(name)
                found.append(Problem((name,), "fallback", step.reason, f"fallback {op}"))
    return found


def finding_case(runs: Runs, finding: Finding | None) -> RunnableCase | None:
    if finding is None or finding.make_case is None:
        return None
    try:
        case = finding.make_case()
    except OnnxdbgError:  # too large for one protobuf
        return None
    return None if case.converted else RunnableCase.of(case, runs.workspace)


def cut_case(runs: Runs, graph: Graph, trace: Values, names: Collection[str]) -> RunnableCase:
    nodes = sorted(graph.position[name] for name in names if name in graph.position)
    outputs = graph.boundary(nodes)
    subgraph = Cutter(graph, trace).cut(nodes, outputs)
    expected = {name: trace[name] for name in outputs}
    return RunnableCase(
        subgraph.model,
        subgraph.feeds,
        expected,
        runs.limit([*subgraph.feeds.values(), *expected.values()], on_target=True),
    )


def step_name(path: Path, name: str) -> str:
    return "".join(f"{node}/{attribute}/" for node, attribute in path) + name


def locate(graph: onnx.GraphProto, name: str) -> tuple[Path, onnx.GraphProto, str] | None:
    """For a step's name such as `loop/body/add`: the way to its graph, that graph, and its name there.

    A node inside a function gives its caller.
    """
    if any(node.name == name for node in graph.node):
        return (), graph, name
    for node in (node for node in graph.node if name.startswith(f"{node.name}/")):
        for attribute, body in subgraphs(node).items():
            if inner := locate(body, name.removeprefix(f"{node.name}/{attribute}/")):
                return ((node.name, attribute), *inner[0]), inner[1], inner[2]
        if node.domain and not subgraphs(node):
            return (), graph, node.name
    return None


def lifted(graph: onnx.GraphProto, patches: Sequence[tuple[Path, Patch]]) -> Patch:
    """Patches inside one top-level node, as a patch that replaces that node."""
    outer = copy.deepcopy(next(node for node in graph.node if node.name == patches[0][0][0][0]))
    for path, patch in patches:
        body = subgraphs(outer)[path[0][1]]
        for name, attribute in path[1:]:
            body = subgraphs(next(node for node in body.node if node.name == name))[attribute]
        apply(body, [patch])
    return replace(patches[0][1], replaced={outer.name: [outer]}, constants={})
