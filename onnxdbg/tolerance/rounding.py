"""Whether rounding explains one node's difference. Each rule gives its reason, or None."""

from __future__ import annotations

import numpy as np

from onnxdbg.base.thresholds import (
    AS_FAR_FACTOR,
    BOUNDARY_STEPS,
    FEW_CODES,
    MOST_CODE_BIAS,
    MOST_FLIPPED_SHARE,
    MOST_NODE_DRAWS,
    MOST_REFERENCE_ERROR,
    NODE_DRAWS,
    NOISE_MARGIN,
)
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.graph import ops
from onnxdbg.graph.index import Origin
from onnxdbg.measure.distance import HALF_MAX, measure
from onnxdbg.measure.precision import Precision, coarsest, is_float
from onnxdbg.tolerance.error_bound import error_bound, offset_bound, row_length
from onnxdbg.tolerance.mismatch import NodeMismatch, gap

LARGE_OFFSET = "normalizing values with a large offset magnifies rounding"


def within_error_bound(node: NodeMismatch) -> str | None:
    limit, reason = error_bound(node.trace, [node.at])
    return reason if node.is_float and node.agrees(node.actual, limit=limit) else None


def large_offset(node: NodeMismatch) -> str | None:
    if node.op not in ops.NORMALIZATIONS or not node.is_float:
        return None
    return (
        LARGE_OFFSET
        if node.agrees(node.actual, limit=offset_bound(node.trace, [node.at], node.given))
        else None
    )


def constant_rows(node: NodeMismatch) -> str | None:
    """A row of equal values minus its rounded mean is not quite zero, and is then divided by next to nothing."""
    if node.op not in ops.NORMALIZATIONS or node.expected.shape != node.input(0).shape:
        return None
    rows = node.input(0).astype(np.float64).reshape(-1, row_length(node.trace, node.at))
    scale = np.abs(node.input(1)).max() if len(node.trace.graph.nodes[node.at].input) > 1 else 1
    bound = (
        NOISE_MARGIN
        * node.precision.rounding
        * np.abs(rows)
        * float(scale)
        / np.sqrt(node.attribute("epsilon", 1e-5))
    )
    free = (np.ptp(rows, axis=1, keepdims=True) == 0) & (node.gap.reshape(rows.shape) <= bound)
    if node.agrees_outside(free.reshape(node.expected.shape)):
        return "normalizing a row of equal values magnifies the rounding of its mean"
    return None


def too_small_to_hold(node: NodeMismatch) -> str | None:
    precision = node.precision
    if not node.is_float:
        return None
    floor = 2 * precision.rounding if node.op in ops.APPROXIMATED else precision.tiny
    if node.agrees_outside(node.gap <= floor):
        return (
            f"the values are tiny, and differ by less than {floor:.1g}, which is rounding in {precision.name}"
        )
    return None


def saturated(node: NodeMismatch) -> str | None:
    if not node.is_float or not max(node.trace.precision([]), coarsest([node.expected.dtype.name])).reduced:
        return None
    if node.op in ops.CASTS and node.expected.dtype == np.float16:
        return None  # the spec says infinity
    expected, actual = node.expected.astype(np.float64), node.actual.astype(np.float64)
    if node.agrees_outside(np.isinf(expected) & (actual * np.sign(expected) >= HALF_MAX)):
        return f"an infinity becomes the largest number of {node.precision.name}"
    return None


def near_tie(node: NodeMismatch) -> str | None:
    """In reduced precision an index may pick a value that is almost, but not exactly, the same."""
    if node.op not in ops.RANKING or not node.precision.reduced:
        return None
    source = node.input(0)
    if node.expected.dtype.kind != "i" or not is_float(source.dtype.name):
        return None
    axis = node.attribute("axis", -1 if node.op == "TopK" else 0)
    if node.actual.min() < 0 or node.actual.max() >= source.shape[axis]:
        return None
    indices = [i if i.ndim == source.ndim else np.expand_dims(i, axis) for i in (node.expected, node.actual)]
    right, chosen = (np.take_along_axis(source, i, axis).astype(np.float64) for i in indices)
    apart, precision = np.abs(right - chosen), node.precision
    near = (apart > 0) & (apart <= 2 * precision.rounding * np.abs(right) + precision.tiny)
    if node.agrees_outside(near.reshape(node.expected.shape)):
        return f"{node.op} flips between values that {precision.name} cannot tell apart"
    return None


def requantized(node: NodeMismatch) -> str | None:
    if node.op not in ops.REQUANTIZING or "int" not in node.expected.dtype.name:
        return None
    reason, reduced = (
        "a value within rounding of the boundary is quantized to the next step",
        node.precision.reduced,
    )
    if node.op == "QuantizeLinear" and not reduced:
        return None  # one division: `flip` can tell a near half from an exact one
    if not is_rounding_of_codes(node.actual, node.expected, 1.0 if reduced else MOST_FLIPPED_SHARE):
        return None
    if node.op == "DynamicQuantizeLinear" and node.tensor is node.siblings[0] and len(node.siblings) > 1:
        scale = node.siblings[1].expected
        exact = not reduced and _is_power_of_two(scale) and np.array_equal(scale, node.siblings[1].actual)
    elif node.op == "QuantizeLinear" and node.input(1).size == 1:
        scale, exact = node.input(1), False
    else:  # an integer kernel, which has only its scales to round by
        scales = list(node.float_inputs.values()) if node.op.startswith(("QLinear", "QGemm")) else []
        return None if scales and not reduced and all(map(_is_power_of_two, scales)) else reason
    steps = node.input(0).astype(np.float64) / float(scale.item())
    reach = (
        BOUNDARY_STEPS
        * node.precision.rounding
        * np.maximum(np.abs(steps), np.abs(node.expected.astype(np.float64)))
    )
    off = np.abs(steps % 1 - 0.5)
    return reason if node.agrees_outside((off <= reach) & ~(exact & (off == 0))) else None


def _is_power_of_two(scale: np.ndarray) -> bool:
    """Dividing by such a scale rounds nothing, so a tie is exact and must go to the even code."""
    return bool((np.frexp(scale.astype(np.float64))[0] == 0.5).all())


def flip(node: NodeMismatch) -> Decision | None:
    if node.op in ops.REQUANTIZING and node.precision.reduced and node.expected.dtype in (np.int8, np.uint8):
        return None  # `requantized` has the tighter bound
    return Reason.FLIP(node.op) if _jumps(node) and _is_sensitive(node) else None


def ill_conditioned(node: NodeMismatch) -> str | None:
    if not _jumps(node) and _is_sensitive(node):
        return f"{node.op} magnifies the rounding of these inputs in {node.precision.name}"
    return None


def _jumps(node: NodeMismatch) -> bool:
    return node.op in ops.DISCONTINUOUS or node.expected.dtype.itemsize == 1 or not node.is_float


def _is_sensitive(node: NodeMismatch) -> bool:
    """Whether the reference moves as far when its inputs move by one rounding step."""
    expected, jumps = node.expected, _jumps(node)
    free, reach = np.zeros(expected.shape, bool), np.zeros(expected.shape)
    for draws in (range(NODE_DRAWS + 1), range(NODE_DRAWS + 1, MOST_NODE_DRAWS + 1)):
        for draw in draws:
            inputs = perturb_inputs(node, draw, spare_round=jumps)
            if inputs and (result := node.on_reference(inputs)) is not None:
                free |= (result == node.actual) | ((result != result) & (node.actual != node.actual))
                reach = np.maximum(reach, np.nan_to_num(gap(result, expected), nan=0, posinf=0))
        if reach.any() and (node.is_float or node.precision.reduced):
            # A few draws can leave one element still by chance, so each may move as far as the typical one.
            free |= node.gap <= NOISE_MARGIN * np.maximum(reach, np.median(reach))
        if node.agrees_outside(free):
            return True
        # Among many sensitive elements chance leaves some still, so an error of the right size gets more draws.
        if jumps or not np.linalg.norm(np.nan_to_num(node.gap)) <= NOISE_MARGIN * np.linalg.norm(reach):
            break
    return False


def inexact_reference(node: NodeMismatch) -> str | None:
    """Whether the target is as near to a float64 evaluation as the reference, which is itself only rounding."""
    if not node.is_float or node.op in ops.DISCONTINUOUS:
        return None
    exact = node.in_float64()
    if exact is None:
        return None
    theirs, ours = measure(exact, node.actual, masks=False), measure(exact, node.expected)
    if theirs is None or ours is None or theirs.nonfinite or ours.l2 > MOST_REFERENCE_ERROR:
        return None
    if node.agrees(node.actual, exact) and not ours.nonfinite:
        return "the target is closer to a float64 evaluation than the reference is"
    if theirs.l2 <= AS_FAR_FACTOR * ours.l2 and theirs.peak <= AS_FAR_FACTOR * ours.peak:
        return "the reference is about as far from a float64 evaluation as the target is"
    return None


def is_rounding_of_codes(actual: np.ndarray, expected: np.ndarray, share: float = 1.0) -> bool:
    """At most `share` of the codes are off, each by one step, and not mostly in one direction."""
    steps = actual.astype(np.int64) - expected.astype(np.int64)
    count = np.count_nonzero(steps)
    unbiased = abs(steps.sum()) <= max(FEW_CODES, MOST_CODE_BIAS * steps.size)
    return bool(
        np.abs(steps).max(initial=0) <= 1 and unbiased and count <= max(FEW_CODES, share * steps.size)
    )


def is_round(values: np.ndarray, precision: Precision) -> np.ndarray:
    """Where a value is held exactly, with bits to spare if the precision is float32."""
    with np.errstate(all="ignore"):
        if precision.reduced:
            return np.asarray(precision.round(values) == values)
        return np.asarray(
            (values.astype(np.float16).astype(values.dtype) == values) | (values == np.rint(values))
        )


def perturb_inputs(node: NodeMismatch, draw: int, *, spare_round: bool) -> dict[str, np.ndarray]:
    """Draw 0 rounds to the target's precision; the others move data as far in either direction."""
    precision, trace, changed = node.precision, node.trace, {}
    for name, values in node.float_inputs.items():
        if draw == 0:
            moved = precision.round(values)
        elif spare_round and not _may_have_moved(node, name):
            continue
        else:
            wide = values.astype(np.float64)
            # A function of the value, so that equal values stay equal. Each second draw mirrors the last.
            # The root keeps evenly spaced values from moving together in every draw.
            wave = np.sin(1e9 * np.sqrt(np.frexp(wide)[0] + (draw + 1) // 2)) * (-1) ** draw
            step = max(precision.rounding * (1 + spare_round), float(np.finfo(np.float32).eps))
            moved = (wide * (1 + step * (np.sign(wave) if spare_round else wave))).astype(values.dtype)
            if spare_round or trace.graph.origin[name] == Origin.CONSTANT:
                spared = is_round(values, precision)
                if (original := trace.array(name)).shape == values.shape:
                    spared = spared & is_round(original, precision)
                moved = np.where(spared, values, moved)
        moved = np.where(np.isfinite(moved), moved, values)
        if not np.array_equal(moved, values, equal_nan=True):
            changed[name] = moved
    return changed


def _may_have_moved(node: NodeMismatch, name: str) -> bool:
    if node.trace.graph.origin[name] == Origin.CONSTANT:
        return False
    return node.op not in ops.EXACT or node.precision.reduced or name in node.given
