"""Groups that differ when fused and are still no fault. Each rule gives its reason, or None."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from onnxdbg.base.thresholds import MOST_REQUANTIZED_SHARE
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.reference import ReferenceTrace, in_float64
from onnxdbg.graph import ops
from onnxdbg.graph.index import Origin
from onnxdbg.measure.distance import measure
from onnxdbg.measure.precision import REAL_FLOATS, is_float
from onnxdbg.tolerance.error_bound import offset_bound
from onnxdbg.tolerance.mismatch import NodeMismatch, gap, is_misshapen
from onnxdbg.tolerance.retest import is_right_on
from onnxdbg.tolerance.rounding import LARGE_OFFSET, is_rounding_of_codes
from onnxdbg.tolerance.spec import undefined_places

if TYPE_CHECKING:
    from onnxdbg.tolerance.groups import FusedMismatch


def magnified_rounding(group: FusedMismatch) -> str | Decision | None:
    """The node that wrote the tensor is right on what the nodes before it, still fused, give it."""
    graph, at = group.graph, group.at
    check, decides = group.last_on_its_inputs(), makes_decision(group.trace, at)
    if check is None or (whole := group.with_all_outputs()) is None:
        return None
    if check.is_allowed and check.decision.reason is not Reason.FLIP:
        return check.decision
    if not decides and group.is_beyond(replace(group.criteria, whole_limit=True, any_draw=True)):
        return None
    if check.decision.verdict != "unchecked" or _is_on_the_boundary(whole, at):
        return Reason.FLIP(graph.ops[at]) if decides else f"{graph.ops[at]} magnifies rounding"
    return None


def fused_offset(group: FusedMismatch) -> str | None:
    difference, bound = group.tensor.difference, offset_bound(group.trace, group.nodes, {})
    if difference and not (difference.nonfinite or difference.unequal) and difference.l2 <= bound.l2:
        return LARGE_OFFSET
    return None


def makes_decision(trace: ReferenceTrace, at: int) -> bool:
    """Whether the node turns floats that were computed from data into one of a few answers."""
    graph = trace.graph
    rounded = any(graph.origin[n] == Origin.DATA and is_float(trace.dtype(n)) for n in graph.reads[at])
    discrete = any("float" not in trace.dtype(name) for name in graph.writes[at])
    return (
        graph.node_origin(at) == Origin.DATA and rounded and (discrete or graph.ops[at] in ops.STEP_FUNCTIONS)
    )


def _is_on_the_boundary(group: FusedMismatch, at: int) -> bool:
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
    tensors = [group.run.tensors[name] for name in graph.writes[at]]
    for tensor in tensors:
        node = NodeMismatch(group.run, at, {}, tensor, tensors)
        if is_misshapen(tensor):
            return False
        moved = ({n: trace.array(n) * (1 + sign * step)} for n in rounded for sign in (-1, 1))
        answers = [answer == node.actual for answer in map(node.on_reference, moved) if answer is not None]
        if not np.logical_or.reduce([node.expected == node.actual, *answers]).all():
            return False
    return True


def merged_quantization(group: FusedMismatch) -> str | None:
    graph, run, wrong = group.graph, group.run, group.tensor
    quantizers = [graph.nodes[at] for at in run.nodes if graph.ops[at] == "QuantizeLinear"]
    if not quantizers or wrong.difference is None or wrong.difference.nonfinite:
        return None
    if graph.ops[group.at] == "QuantizeLinear" and "int" in str(wrong.expected_dtype):
        # An integer kernel rounds once where the spelled-out nodes round several times.
        few = is_rounding_of_codes(wrong.actual, wrong.expected, MOST_REQUANTIZED_SHARE)
        return "fused with its neighbours, it rounds a few values to the next step" if few else None
    if all(graph.ops[at] in ops.QUANTIZE_PAIR | ops.KEEPS_MAGNITUDES | {"Constant"} for at in run.nodes):
        steps = sum(float(np.max(group.trace.array(quantizer.input[1]))) for quantizer in quantizers)
        return (
            "merged quantize and dequantize pairs move a value by up to a step"
            if gap(wrong.actual, wrong.expected).max() <= steps
            else None
        )
    return None


def fused_cast_out_of_range(group: FusedMismatch) -> str | None:
    """Only the elements that depend on an undefined cast differ, and none does once the inputs are small."""
    trace, graph, wrong = group.trace, group.graph, group.tensor
    places = {at: undefined_places(trace, at) for at in group.nodes if graph.ops[at] in ops.CASTS}
    results = {graph.writes[at][0]: where for at, where in places.items() if where.any()}
    if not results or wrong.limit is None or not isinstance(wrong.actual, np.ndarray):
        return None
    rest = [at for at in group.nodes if results.keys().isdisjoint(graph.writes[at])]
    free = np.broadcast_to(results.get(wrong.name, False), wrong.actual.shape)
    for fill in () if wrong.name in results else (0, 1):
        filled = {name: np.where(where, fill, trace.array(name)) for name, where in results.items()}
        other = trace.replay(rest, [wrong.name], trace.session.workspace.store(filled)).values.get(wrong.name)
        if other and other.shape == free.shape:
            free = free | (other.read() != wrong.expected)
    elsewhere = np.where(free, wrong.expected, wrong.actual)
    if not wrong.limit.allows(measure(wrong.expected, elsewhere, masks=wrong.limit.masks)):
        return None
    inputs = {name: value.read() for name, value in group.run.feeds.items() if value.dtype in REAL_FLOATS}
    small = {name: np.nan_to_num(value).clip(-100, 100) for name, value in inputs.items()}
    if is_right_on(trace, group.run.rerun, group.run.nodes, wrong.name, small):
        return "it differs only where a float is cast out of the integer's range, which is undefined"
    return None


def reference_overflows(group: FusedMismatch) -> str | None:
    """Or underflows, in a narrow type that the target skips between the nodes."""
    trace, wrong = group.trace, group.tensor
    floats = [name for name in group.graph.all_writes(group.nodes) if trace.dtype(name) in REAL_FLOATS]
    overflows = not all(np.isfinite(trace.array(name)).all() for name in floats)
    if wrong.difference is None or wrong.limit is None or not isinstance(wrong.actual, np.ndarray):
        return None
    if not overflows and not any(trace.dtype(name) == "float16" for name in floats if name != wrong.name):
        return None
    exact = in_float64(trace, group.nodes, wrong.name)
    rounded = None if exact is None else exact.astype(wrong.actual.dtype)
    if not wrong.limit.allows(measure(rounded, wrong.actual, masks=wrong.limit.masks)):
        return None
    loss = "overflows" if overflows else "rounds to float16"
    return f"the reference {loss} between these nodes, and the fused form gives what float64 does"
