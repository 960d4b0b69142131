"""The original's final outputs when the own errors of some sites are added to its tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxdbg.base.store import Stored
from onnxdbg.graph.cut import Subgraph
from onnxdbg.graph.edit import Editor, keep_only, rename_writes
from onnxdbg.graph.types import element_type, is_array, value_info
from onnxdbg.search.rewrite.runner import RewriteRunner

MOST_STACKED_BYTES = 256 << 20
Outputs = dict[str, Any]


def injected(
    runner: RewriteRunner, errors: Mapping[str, Stored], settings: np.ndarray
) -> Iterator[Outputs | None]:
    """For each row of `settings`, which says which of `errors` are added. None where the model then fails."""
    ours, expected = runner.ours, runner.trace.expected
    sources = [ours.producer[name] for name in errors]
    reached = [*sources, *ours.downstream(sources, [at for at in range(len(ours)) if at not in ours.random])]
    outputs = [name for name in ours.all_writes(sorted(set(reached))) if name in ours.outputs]
    nodes = sorted(
        {*ours.downstream(sources, reached)} | {at for at in sources if set(ours.parents(at)) & set(reached)}
    )
    fixed = {name: expected[name].read() for name in ours.outputs}
    if not outputs:
        yield from [fixed] * len(settings)
        return
    size = sum(expected[name].nbytes for name in outputs)
    stackable = all(is_array(expected[name]) for name in outputs)
    count = max(1, MOST_STACKED_BYTES // max(size, 1)) if stackable else 1
    for start in range(0, len(settings), count):
        rows = settings[start : start + count]
        stacked = (
            _run(runner, _in_a_loop(runner, _subgraph(runner, nodes, errors, outputs), rows))
            if len(rows) > 1
            else None
        )
        for index, row in enumerate(rows):
            if stacked:
                yield fixed | {name: value[index] for name, value in zip(outputs, stacked, strict=True)}
                continue
            subgraph = _subgraph(runner, nodes, errors, outputs)
            subgraph.model.proto.graph.initializer.append(
                numpy_helper.from_array(row.astype(np.float32), "~row")
            )
            alone = _run(runner, subgraph)
            yield fixed | dict(zip(outputs, alone, strict=True)) if alone else None


def _run(runner: RewriteRunner, subgraph: Subgraph[Stored]) -> list[Any]:
    reference = runner.session.reference
    with runner.limited(reference):
        outcome = reference.run(subgraph.model, subgraph.feeds)
    values = (
        [] if outcome.failure else [outcome.values[o.name].read() for o in subgraph.model.proto.graph.output]
    )
    outcome.discard()
    return values


def _subgraph(
    runner: RewriteRunner, nodes: list[int], errors: Mapping[str, Stored], outputs: list[str]
) -> Subgraph[Stored]:
    """It reads the setting from a tensor "~row", which the caller provides."""
    ours, expected = runner.ours, runner.trace.expected
    subgraph = runner.trace.cutter.cut(nodes, outputs, static=True)
    body, slots = subgraph.model.proto.graph, {name: slot for slot, name in enumerate(errors)}
    edit, exact = Editor(body), {name: f"{name}~exact" for name in errors}
    del body.node[:]

    def feed(name: str, value: Stored) -> str:
        subgraph.feeds[name] = value
        body.input.append(value_info(name, value))
        return name

    def add_error(name: str) -> None:
        flag = edit.add("Gather", "~row", edit.constant(np.int64(slots[name])))
        flag = edit.add("Cast", flag, to=element_type(errors[name].dtype))
        edit.add("Add", exact[name], edit.add("Mul", feed(f"{name}~error", errors[name]), flag), output=name)

    # Nothing before these is disturbed, so their nodes need not run.
    first = {name for name in errors if ours.producer[name] not in nodes}
    for field in (body.input, body.initializer):
        keep_only(field, lambda value: value.name not in first)
    for name in filter(first.__contains__, errors):
        subgraph.feeds.pop(name, None)
        feed(exact[name], expected[name])
        add_error(name)
    for at in nodes:
        body.node.append(ours.nodes[at])
        rename_writes(body.node[-1:], exact)
        for name in filter(errors.__contains__, ours.writes[at]):
            add_error(name)
    return subgraph


def _in_a_loop(runner: RewriteRunner, subgraph: Subgraph[Stored], rows: np.ndarray) -> Subgraph[Stored]:
    """One pass for each row, so that the model is loaded once."""
    graph, info = subgraph.model.proto.graph, helper.make_tensor_value_info
    first = [
        helper.make_node("Gather", ["~rows", "~pass"], ["~row"]),
        helper.make_node("Identity", ["~go"], ["~go on"]),
    ]
    results = [info(o.name, element_type(runner.trace.expected[o.name].dtype), None) for o in graph.output]
    body = helper.make_graph(
        [*first, *graph.node],
        "pass",
        [info("~pass", onnx.TensorProto.INT64, []), info("~go", onnx.TensorProto.BOOL, [])],
        [info("~go on", onnx.TensorProto.BOOL, []), *results],
    )
    stacked = [info(f"{result.name}~all", result.type.tensor_type.elem_type, None) for result in results]
    constants: dict[str, np.ndarray] = {
        "~rows": rows.astype(np.float32),
        "~passes": np.array(len(rows), np.int64),
        "~yes": np.array(True),
    }
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    del graph.node[:], graph.output[:]
    graph.node.append(
        helper.make_node("Loop", ["~passes", "~yes"], [value.name for value in stacked], body=body)
    )
    graph.output.extend(stacked)
    return subgraph
