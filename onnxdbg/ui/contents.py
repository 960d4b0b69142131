"""A report as the browser gets it: all but the arrays, with steps and tensors referred to by position."""

from __future__ import annotations

import base64
from dataclasses import asdict
from typing import Any

import onnx

from onnxdbg.records import Finding, Result, Step, Tensor
from onnxdbg.render.data import plain
from onnxdbg.render.summary import headline
from onnxdbg.ui import assets, netron_files

MOST_LOG = 50_000  # characters, from the end


def opening_step(result: Result) -> str:
    """The node that most deserves a look."""
    names = {step.node for step in result.steps}
    blamed = [node for finding in result.findings for node in finding.nodes]
    blamed += [node for site in result.sites for node in site.nodes]
    unchecked = [step.node for step in result.steps if step.verdict == "unchecked" and step._ran]
    worst = sorted(result.steps, key=lambda step: -max((t.own_error or 0 for t in step.outputs), default=0))
    return next((name for name in (*blamed, *unchecked, *(step.node for step in worst)) if name in names), "")


class Contents:
    def __init__(self, result: Result) -> None:
        self.result = result
        self.tensors = [*result._inputs, *(t for step in result.steps for t in step.outputs), *result.outputs]
        self._places = {id(tensor): place for place, tensor in reversed(list(enumerate(self.tensors)))}

    def place(self, tensor: Tensor) -> int:
        return self._places[id(tensor)]

    def packed(self, with_log: bool) -> bytes:
        result = self.result
        graphs = [netron_files.drawable(g) for g in (result._graph, result._converted_graph) if g]
        weights = netron_files.weight_types(graphs[0]) if graphs else {}
        texts: dict[str, int] = {}  # the nodes of a fused region share their lowered code
        known = {tensor.name: self.place(tensor) for tensor in result._inputs}
        steps = []
        for step in result.steps:
            steps.append(self._step(step, known, weights, texts))
            known.update((tensor.name, self.place(tensor)) for tensor in step.outputs)
        return assets.pack(
            {
                "status": result.status,
                "headline": headline(result),
                "reference": result.reference.name,
                "target": "converted" if self._runs_on_reference() else result.target.name,
                "notes": result.notes,
                "log": result.log[-MOST_LOG:] if with_log else "",
                "steps": steps,
                "texts": list(texts),
                "tensors": [_tensor(tensor) for tensor in self.tensors],
                "inputs": [self.place(tensor) for tensor in result._inputs],
                "outputs": [self.place(tensor) for tensor in result.outputs],
                "findings": [_finding(finding) for finding in result.findings],
                "sites": plain([asdict(site) for site in result.sites]),
                "graphs": [_graph(model, converted=place > 0) for place, model in enumerate(graphs)],
            }
        )

    def _runs_on_reference(self) -> bool:
        return self.result._converted_graph is not None and self.result.target == self.result.reference

    def _step(
        self, step: Step, known: dict[str, int], weights: dict[str, Any], texts: dict[str, int]
    ) -> dict[str, Any]:
        return {
            "node": step.node,
            "op": step.op_type,
            "verdict": step.verdict,
            "reason": step.reason,
            # A tensor's place or, for one that no step made, [name, dtype, shape].
            "inputs": [known.get(name, [name, *weights.get(name, ())]) for name in step.inputs if name],
            "outputs": [self.place(tensor) for tensor in step.outputs],
            **_given(
                attributes=list(step.attributes.items()) or None,
                lowered=texts.setdefault(step.lowered, len(texts)) if step.lowered else None,
                placement=step.placement,
                fallback=step._fallback or None,
                iteration=step.iteration,
                replacedBy=step.replaced_by or None,
            ),
        }


def _tensor(tensor: Tensor) -> dict[str, Any]:
    return _given(
        name=tensor.name,
        expected=tensor.expected_dtype and [tensor.expected_dtype, tensor.expected_shape],
        actual=tensor.actual_dtype and [tensor.actual_dtype, tensor.actual_shape],
        error=plain(tensor.error),
        own=plain(tensor.own_error),
        run=tensor.run,
    )


def _finding(finding: Finding) -> dict[str, Any]:
    return {**plain(finding), "reproducible": finding._case is not None}


def _graph(model: onnx.ModelProto, converted: bool) -> dict[str, Any]:
    return _given(
        model=base64.b64encode(model.SerializeToString()).decode(),
        operators=netron_files.operator_docs(model),
        ops={node.name: node.op_type for node in model.graph.node} if converted else None,
    )


def _given(**members: Any) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value is not None}
