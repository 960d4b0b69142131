"""Groups that differ when fused and are still no fault. Each rule gives its reason, or None."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from onnxdbg.engine.evaluator import in_float64
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.graph import ops
from onnxdbg.graph.index import Origin
from onnxdbg.inspectors._measure import measure
from onnxdbg.inspectors._precision import is_float
from onnxdbg.tolerance.mismatch import NodeMismatch, gap
from onnxdbg.tolerance.thresholds import MOST_REQUANTIZED_SHARE

if TYPE_CHECKING:
    from onnxdbg.tolerance.groups import GroupMismatch


def magnified_rounding(group: GroupMismatch) -> str | Decision | None:
    """The last node is right on what the others, still fused, give it."""
    *others, last = group.run.nodes
    writes, op, decides = group.graph.writes[last], group.graph.ops[last], makes_decision(group.trace, last)
    if not others or group.tensor.name not in writes or not group.run.values.keys() >= set(writes):
        return None
    if not decides and group.is_beyond(replace(group.criteria, whole_limit=True, any_draw=True)):
        return None
    if not group.is_sound(upstream := group.runner.run(others)):
        return None
    decision = group.check_last(upstream.values).decision
    if decision.verdict == "tolerated":
        return decision
    if decision.verdict == "match" or _is_on_the_boundary(group, last):
        return Reason.FLIP(op) if decides else f"{op} magnifies rounding"
    return None


def makes_decision(trace: ReferenceTrace, at: int) -> bool:
    """Whether the node turns floats that were computed from data into one of a few answers."""
    graph = trace.graph
    rounded = any(graph.origin[n] == Origin.DATA and is_float(trace.dtype(n)) for n in graph.reads[at])
    discrete = any("float" not in trace.dtype(name) for name in graph.writes[at])
    return (
        graph.node_origin(at) == Origin.DATA and rounded and (discrete or graph.ops[at] in ops.STEP_FUNCTIONS)
    )


def _is_on_the_boundary(group: GroupMismatch, at: int) -> bool:
    """Whether each answer of this node is one that it gives when a computed input moves by a rounding step."""
    graph, trace = group.graph, group.trace
    rounded = [
        name
        for name in graph.reads[at]
        if graph.producer.get(name) in group.run.nodes
        and graph.ops[graph.producer[name]] not in ops.EXACT | ops.KEEPS_MAGNITUDES
        and is_float(trace.dtype(name))
    ]
    if not rounded or not makes_decision(trace, at):
        return False
    step = 2 * trace.precision([at]).rounding
    tensors = [group.runner.compared_outputs(group.run)[name] for name in graph.writes[at]]
    for tensor in tensors:
        node = NodeMismatch(group.runner, at, {}, tensor, tensors)
        if tensor._difference is None or tensor.actual_dtype != tensor.expected_dtype:
            return False
        moved = ({n: trace.array(n) * (1 + sign * step)} for n in rounded for sign in (-1, 1))
        answers = [answer == node.actual for answer in map(node.on_reference, moved) if answer is not None]
        if not np.logical_or.reduce([node.expected == node.actual, *answers]).all():
            return False
    return True


def merged_quantization(group: GroupMismatch) -> str | None:
    graph, run, wrong = group.graph, group.run, group.tensor
    quantizers = [graph.nodes[at] for at in run.nodes if graph.ops[at] == "QuantizeLinear"]
    if not quantizers or wrong._difference is None or wrong._difference.nonfinite:
        return None
    apart = gap(wrong.actual, wrong.expected)
    if graph.ops[graph.producer[wrong.name]] == "QuantizeLinear":
        # An integer kernel rounds once where the spelled-out nodes round several times, but without a bias.
        few = np.count_nonzero(apart) <= max(2, MOST_REQUANTIZED_SHARE * apart.size)
        return (
            "fused with its neighbours, it rounds a few values to the next step"
            if few and apart.max() <= 1
            else None
        )
    if all(graph.ops[at] in ops.QUANTIZE_PAIR | ops.KEEPS_MAGNITUDES for at in run.nodes):
        steps = sum(float(np.max(group.trace.array(quantizer.input[1]))) for quantizer in quantizers)
        return (
            "merged quantize and dequantize pairs move a value by up to a step"
            if apart.max() <= steps
            else None
        )
    return None


def reference_overflows(group: GroupMismatch) -> str | None:
    wrong = group.tensor
    if wrong._difference is None or not wrong._difference.nonfinite or wrong._limit is None:
        return None
    exact = in_float64(group.trace, group.run.nodes, wrong.name)
    left = None if exact is None or not np.isfinite(wrong.actual).all() else measure(exact, wrong.actual)
    if left is None or left.nonfinite or left.l2 > wrong._limit.l2:
        return None
    return "the reference overflows between these nodes, and the fused form gives what float64 does"
