"""A report as the browser gets it: all but the arrays, with steps and tensors referred to by position."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, get_args

import onnx

from onnxdbg.base.records import Finding, Result, Site, Step, Tensor, Verdict
from onnxdbg.graph.model import reads, subgraphs
from onnxdbg.present.data import plain
from onnxdbg.present.redaction import without_weights
from onnxdbg.present.summary import further_notes, headline, may_repair, repeats, side_names, verdict_word
from onnxdbg.present.ui import assets
from onnxdbg.present.ui.repairs import RepairSummary, repair_data
from onnxdbg.present.ui.slices import figures

MOST_LOG = 50_000  # characters, from the end


def opening_step(result: Result, repair: RepairSummary | None = None) -> str:
    """The node that most deserves a look."""
    steps = {step.node: step for step in result.steps}
    blamed = [node for edit in repair.edits for node in edit.nodes] if repair else []
    blamed += [node for finding in result.findings for node in finding.nodes]
    blamed += [_noisy_node(site, steps) for site in result.sites[:1]]
    doubted = [step.node for step in result.steps if step.verdict == "unchecked" and step.ran]
    doubted += [step.node for step in result.steps if step.verdict == "inherited" and result.traced]
    worst = sorted(result.steps, key=lambda step: -_own_error(step))
    return next((name for name in (*blamed, *doubted, *(step.node for step in worst)) if name in steps), "")


def _noisy_node(site: Site, steps: dict[str, Step]) -> str:
    """Of a site's nodes, the one at whose output its error is measured."""
    known = [steps[node] for node in site.nodes if node in steps]
    ranked = sorted(
        known, key=lambda step: (all(t.name != site.tensor for t in step.outputs), -_own_error(step))
    )
    return ranked[0].node if ranked else ""


def _own_error(step: Step) -> float:
    return max((tensor.own_error or 0 for tensor in step.outputs), default=0)


def loop_data(result: Result, opened: int | None = None) -> dict[str, Any] | None:
    """For the chart of the calls. `opened` is the call whose own report is shown under it."""
    if not result.calls:
        return None
    shown = next(iter(result.searched), 0) if opened is None else opened
    runs = getattr(result, "live", None) is not None
    return {"calls": plain(result.calls), "shown": shown, "opened": opened is not None, "runs": runs}


class Contents:
    """Numbers the report's tensors, so that the browser can ask for one."""

    def __init__(self, result: Result, repair: RepairSummary | None = None) -> None:
        self.result, self.repair = result, repair
        of_steps = [tensor for step in result.steps for tensor in (*step.operands, *step.outputs)]
        self.tensors = list(dict.fromkeys([*result.inputs, *of_steps, *result.outputs]))
        self._places = {tensor: place for place, tensor in enumerate(self.tensors)}

    def place(self, tensor: Tensor) -> int:
        return self._places[tensor]

    def packed(self, folders: Sequence[str | None] = (), loop: dict[str, Any] | None = None) -> bytes:
        """`folders` has, for each finding, where to offer to write its reproducer. For `loop`, see `loop_data`."""
        result, repair = self.result, self.repair
        graphs = _parsed(result.model_graph, result.converted_graph)
        original = graphs[0] if graphs else onnx.ModelProto()
        weights, scopes = assets.weight_types(original), Scopes(original, result.steps)
        texts: dict[str, int] = {}  # the nodes of a fused region share their lowered code
        known = {tensor.name: self.place(tensor) for tensor in result.inputs}
        steps = []
        for step in result.steps:
            inputs = self._inputs(step, scopes.paths.get(step.node, ""), known, weights)
            steps.append({**self._step(step, texts), "inputs": inputs})
            known.update((tensor.name, self.place(tensor)) for tensor in step.outputs)
        reference, target = side_names(result)
        groups = {finding: rank for rank, group in enumerate(repeats(result)) for finding in group}
        return assets.pack(
            {
                "status": result.status,
                "headline": repair.headline if repair else headline(result),
                "repair": repair and repair_data(repair, result, [*graphs, *_parsed(repair.rewrite_graph)]),
                "loop": loop or loop_data(result),
                "warning": result.outputs_warning,
                "model": result.model_name,
                "traced": result.traced,
                "words": {verdict: verdict_word(result, verdict) for verdict in get_args(Verdict)},
                "repairable": may_repair(result),
                "reference": reference,
                "target": "repaired" if repair and repair.edits else target,
                "notes": further_notes(result),
                "log": result.log[-MOST_LOG:],
                "steps": steps,
                "crossings": scopes.crossings,
                "texts": list(texts),
                "tensors": [_tensor(tensor, result.traced, weights) for tensor in self.tensors],
                "inputs": [self.place(tensor) for tensor in result.inputs],
                "outputs": [self.place(tensor) for tensor in result.outputs],
                "findings": [
                    _finding(finding, groups[finding], folder)
                    for finding, folder in zip_longest(result.findings, folders)
                ],
                "sites": _sites(result, graphs[-1] if graphs else original) if result.sites else [],
                "graphs": [_graph(model, converted=place > 0) for place, model in enumerate(graphs)],
            }
        )

    def _inputs(self, step: Step, path: str, known: dict[str, int], weights: dict[str, Any]) -> list[Any]:
        """For each input its tensor's place or, where the report has none, [name, dtype, shape]."""
        operands = {tensor.name: self.place(tensor) for tensor in step.operands}
        # In a body that did not run, an input's name lacks the path that its maker's output has.
        return [
            operands.get(name, known.get(path + name, known.get(name, [name, *weights.get(name, ())])))
            for name in step.inputs
            if name
        ]

    def _step(self, step: Step, texts: dict[str, int]) -> dict[str, Any]:
        return _given(
            node=step.node,
            op=step.op_type,
            verdict=step.verdict,
            reason=step.reason,
            outputs=[self.place(tensor) for tensor in step.outputs],
            attributes=list(step.attributes.items()) or None,
            lowered=texts.setdefault(step.lowered, len(texts)) if step.lowered else None,
            source=texts.setdefault(str(step.source), len(texts)) if step.source else None,
            placement=step.placement,
            fallback=step.fallback or None,
            iteration=step.iteration,
            replacedBy=step.replaced_by or None,
        )


def _parsed(*graphs: bytes | None) -> list[onnx.ModelProto]:
    return [onnx.ModelProto.FromString(without_weights(graph)) for graph in graphs if graph]


def _tensor(tensor: Tensor, traced: bool, weights: dict[str, Any]) -> dict[str, Any]:
    expected = tensor.expected_dtype and [tensor.expected_dtype, tensor.expected_shape]
    actual = tensor.actual_dtype and [tensor.actual_dtype, tensor.actual_shape]
    return _given(
        name=tensor.name,
        # A trace has one side, which the browser finds where it otherwise finds the expected one.
        expected=actual if traced else expected,
        actual=None if traced else actual,
        error=plain(tensor.error),
        own=plain(tensor.own_error),
        run=tensor.run,
        statistics=tensor.statistics and figures(tensor.statistics),
        weight=tensor.name in weights or None,
    )


def _finding(finding: Finding, group: int, folder: str | None) -> dict[str, Any]:
    lines = {"source": finding.source and str(finding.source), "cause": finding.cause and str(finding.cause)}
    return {**plain(finding), **lines, "group": group, "folder": folder}


def _sites(result: Result, converted: onnx.ModelProto) -> list[dict[str, Any]]:
    from onnxdbg.search.rewrite.sites import NAMING_CODE, exclusions, has_unnamed_nodes

    steps, nodes = (
        {step.node: step for step in result.steps},
        {node.name: node for node in converted.graph.node},
    )

    def excluded(site: Site) -> list[str]:
        # Only the site's own nodes, or the whole graph would be parsed once for each site.
        graph = onnx.GraphProto(node=[nodes[name] for name in site.replaced_by if name in nodes])
        return exclusions([site], onnx.ModelProto(graph=graph).SerializeToString())

    return [
        {
            **plain(site),
            "opens": _noisy_node(site, steps),
            "exclusions": excluded(site),
            "naming": NAMING_CODE if has_unnamed_nodes(site) else None,
        }
        for site in result.sites
    ]


def _graph(model: onnx.ModelProto, converted: bool) -> dict[str, Any]:
    return _given(
        model=base64.b64encode(model.SerializeToString()).decode(),
        operators=assets.operator_docs(model),
        ops={node.name: node.op_type for node in model.graph.node} if converted else None,
    )


def _given(**members: Any) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value is not None}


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
