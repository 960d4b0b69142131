"""A random node is checked alone, for all but its values. All other nodes get the values that the reference drew."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from onnxdbg.base.store import Stored
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.results import describe_failure
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph.bodies import bodies
from onnxdbg.graph.edit import Editor
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model, walk
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.target import evidence
from onnxdbg.search.target.state import Blame, SearchState
from onnxdbg.tolerance.nodes import NodeCheck, check_alone

PINNED_VALUE, PINNED_SPREAD = 0.25, 1e-20


def substitute_random_nodes(runner: SubgraphRunner, state: SearchState) -> None:
    containers = sorted(filter(runner.graph.is_container, runner.trace.random))
    pinned = _without_randomness(runner.trace, containers) if containers else None
    for at in sorted(runner.trace.random - state.substituted):
        runner.session.note("Random operators were pinned to the values that the reference drew.")
        run = runner.expose([at])
        if run.failure:
            key = f"{run.failure.kind} {runner.graph.ops[at]}"
            state.blame(Blame([at], run.failure.kind, [describe_failure(run.failure)], run, repeat_key=key))
            continue
        state.placement |= run.outcome.placement
        state.fallback |= run.outcome.fallback
        tensors = list(run.tensors.values())
        judged = pinned if pinned and at in containers and at not in pinned.trace.random else runner
        if judged is runner and at in containers:  # even its shapes may depend on the draw
            found = mismatch(*tensors)
            check = NodeCheck(Reason.RANDOM_INSIDE(), found if found and found.kind == "dtype" else None)
        elif (run := judged.expose([at])).failure:
            check = NodeCheck(Reason.RANDOM_INSIDE())
        else:
            check = check_alone(run, at)
        if check.mismatch:
            state.blame(evidence.wrong_output(judged, [at], check.mismatch, run))
        else:
            decision = check.decision if check.decision.verdict == "unchecked" else Reason.RANDOM()
            state.substitute(at, NodeCheck(decision, tensors=tensors))
            drawn = {name: runner.trace.expected[name] for name in runner.graph.writes[at]}
            pins = SubgraphRun.of(runner.trace, [at], drawn).tensors  # among the final outputs too
            state.outputs = [pins.get(tensor.name, tensor) for tensor in state.outputs]


def pinned_among(trace: ReferenceTrace, at: int, near: Sequence[int]) -> SubgraphRunner | None:
    """For these nodes, when the random node `at` can draw only one value. None unless both sides then draw it."""
    copy, nodes = _narrowed(trace, [at]), sorted([at, *near])
    values = copy.replay(nodes, trace.graph.all_writes(nodes), {}).values
    if not values:
        return None
    runner = SubgraphRunner(replace(copy, expected=trace.overlaid(values), pinned=frozenset([at])))
    alone = runner.expose([at])
    return None if alone.failure or mismatch(*alone.tensors.values()) else runner


def _narrowed(trace: ReferenceTrace, nodes: list[int]) -> ReferenceTrace:
    """With each distribution in these nodes narrowed to one value, where that can be done."""
    proto = onnx.ModelProto()
    proto.CopyFrom(trace.graph.model.proto)
    for node in walk(
        [*(proto.graph.node[at] for at in nodes), *(n for f in proto.functions for n in f.node)]
    ):
        if node.op_type.startswith("Random"):
            narrow = {"mean": PINNED_VALUE, "scale": PINNED_SPREAD}
            if "Uniform" in node.op_type:
                narrow = {
                    "low": PINNED_VALUE,
                    "high": float(np.nextafter(np.float32(PINNED_VALUE), np.float32(1))),
                }
            kept = [attribute for attribute in node.attribute if attribute.name not in narrow]
            del node.attribute[:]
            node.attribute.extend([*kept, *(onnx.helper.make_attribute(*item) for item in narrow.items())])
    for node in (proto.graph.node[at] for at in nodes):
        _make_certain(trace, Editor(proto.graph), node)
    return replace(trace, graph=Graph(Model(proto, trace.graph.model.weights), trace.feeds))


def _make_certain(trace: ReferenceTrace, editor: Editor, node: onnx.NodeProto) -> None:
    """Where an input holds the probabilities, they all become 0 or 1."""
    if node.op_type == "Dropout":
        node.input[1] = editor.constant(np.float32(0))
    elif node.op_type == "Bernoulli":
        node.input[0] = editor.constant(np.rint(trace.array(node.input[0])))
    elif node.op_type == "Multinomial":
        logits = trace.array(node.input[0])
        likeliest = np.arange(logits.shape[1]) == logits.argmax(1)[:, None]
        node.input[0] = editor.constant(np.where(likeliest, 0, -np.inf).astype(logits.dtype))


def _without_randomness(trace: ReferenceTrace, containers: list[int]) -> SubgraphRunner:
    """So that a container's own work, such as which branch it takes and how often it loops, can be compared."""
    copy = _narrowed(trace, containers)
    values: dict[str, Stored] = {}
    pinned = set()
    for at in containers:
        first, second = (copy.replay([at], trace.graph.writes[at], {}).values for _ in range(2))
        limit = trace.limit([at])
        same = (
            first
            and second
            and not mismatch(*(trace.compare(n, first[n], limit, "", second[n]) for n in first))
        )
        inner = walk(node for body in bodies(copy.graph, copy.graph.nodes[at]).values() for node in body.node)
        if same and not any(
            copy.graph.is_random(n) and n.op_type in ("Dropout", "Bernoulli", "Multinomial") for n in inner
        ):
            values |= first
            pinned.add(at)
    return SubgraphRunner(replace(copy, expected=trace.overlaid(values), pinned=frozenset(pinned)))
