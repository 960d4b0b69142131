"""Whether rounding explains one node's difference. Each rule gives its reason, or None."""

from __future__ import annotations

from collections import ChainMap

import numpy as np

from onnxdbg.graph.index import Origin
from onnxdbg.inspectors._measure import HALF_MAX, measure
from onnxdbg.inspectors._precision import Precision, is_float
from onnxdbg.locate.exhibit import Exhibit
from onnxdbg.locate.slack import NORMALIZATIONS, row_length, slack
from onnxdbg.runner.store import numpy_dtype

DRAWS, MOST_DRAWS = 4, 20
MARGIN = 4
MOST_FLIPPED_SHARE = 0.02
MOST_REFERENCE_ERROR = 1e-3
BLINDING = 0.05

FLIP = "{op} flips on an input within rounding of the boundary"
JUMPING = frozenset({"Floor", "Ceil", "Round", "Sign", "Mod", "Hardmax", "ThresholdedRelu", "Shrink"})
# A jump in these is often exactly where a converter goes wrong, so round inputs are never nudged across one.
DISCONTINUOUS = JUMPING | frozenset(
    """Resize Upsample GridSample RoiAlign Range OneHot Cast CastLike Unique NonMaxSuppression Where TopK
    If Loop Scan""".split()
)
# These round nothing themselves, so on the very same inputs they have one right answer.
EXACT = frozenset(
    """Floor Ceil Round Sign Hardmax ThresholdedRelu Cast CastLike Unique Where TopK ArgMax ArgMin Equal Less
    LessOrEqual Greater GreaterOrEqual NonZero IsInf IsNaN""".split()
)
MOVING_OPS = frozenset(
    "Reshape Transpose Squeeze Unsqueeze Flatten Identity Expand Slice Concat Split Neg Abs Relu".split()
)
# Kernels for these are accurate next to 1, not next to a tiny result.
APPROXIMATED = frozenset(
    """Sigmoid Tanh Erf Gelu Softplus Mish Swish Elu Selu Celu HardSigmoid HardSwish Log LogSoftmax Sin Cos
    Sinh Asinh Acosh Atanh Acos ReduceLogSumExp ReduceLogSum""".split()
)
REQUANTIZING = frozenset(
    {
        "DynamicQuantizeLinear",
        "QuantizeLinear",
        "QLinearConv",
        "QLinearMatMul",
        "QLinearAdd",
        "QLinearMul",
        "QGemm",
    }
)


def within_slack(exhibit: Exhibit) -> str | None:
    limit, reason = slack(exhibit.bench, [exhibit.at], exhibit.given)
    if not is_float(exhibit.expected.dtype.name):
        return None
    if limit.l2 > BLINDING:
        return reason if _is_right_when_centred(exhibit) else None
    return reason if exhibit.agrees(exhibit.actual, limit=limit) else None


def _is_right_when_centred(exhibit: Exhibit) -> bool:
    """Such a wide limit would pass anything, so the node must be right on its input without the offset."""
    bench, name = exhibit.bench, exhibit.tensor.name
    if exhibit.op not in NORMALIZATIONS:
        return False
    values = exhibit.input(0)
    rows = values.astype(np.float64).reshape(-1, row_length(bench, exhibit.at))
    centred = (rows - rows.mean(axis=1, keepdims=True)).reshape(values.shape).astype(values.dtype)
    changed = {bench.graph.nodes[exhibit.at].input[0]: centred}
    given = ChainMap(bench.lab.workspace.store(changed), dict(exhibit.given), bench.expected)
    trial = bench.submit([exhibit.at], [name], bench.cutter.cut([exhibit.at], [name], given))
    expected = exhibit.on_reference(changed)
    return not trial.failure and expected is not None and exhibit.agrees(trial.values[name].read(), expected)


def too_small_to_hold(exhibit: Exhibit) -> str | None:
    precision = exhibit.precision
    if not is_float(exhibit.expected.dtype.name):
        return None
    floor = 2 * precision.rounding if exhibit.op in APPROXIMATED else precision.tiny
    if exhibit.agrees_outside(_gap(exhibit.actual, exhibit.expected) <= floor):
        return (
            f"the values are tiny, and differ by less than {floor:.1g}, which is rounding in {precision.name}"
        )
    return None


def saturated(exhibit: Exhibit) -> str | None:
    if (
        not is_float(exhibit.expected.dtype.name)
        or not exhibit.bench.lab.precision([exhibit.expected.dtype.name]).reduced
    ):
        return None
    expected, actual = exhibit.expected.astype(np.float64), exhibit.actual.astype(np.float64)
    if exhibit.agrees_outside(np.isinf(expected) & (actual * np.sign(expected) >= HALF_MAX)):
        return f"an infinity becomes the largest number of {exhibit.precision.name}"
    return None


def near_tie(exhibit: Exhibit) -> str | None:
    """In reduced precision an index may pick a value that is almost, but not exactly, the same."""
    if exhibit.op not in ("ArgMax", "ArgMin", "TopK") or not exhibit.precision.reduced:
        return None
    source = exhibit.input(0)
    if exhibit.expected.dtype.kind != "i" or not is_float(source.dtype.name):
        return None
    axis = exhibit.attribute("axis", -1 if exhibit.op == "TopK" else 0)
    if exhibit.actual.min() < 0 or exhibit.actual.max() >= source.shape[axis]:
        return None
    indices = [
        i if i.ndim == source.ndim else np.expand_dims(i, axis) for i in (exhibit.expected, exhibit.actual)
    ]
    right, chosen = (np.take_along_axis(source, i, axis).astype(np.float64) for i in indices)
    gap, precision = np.abs(right - chosen), exhibit.precision
    near = (gap > 0) & (gap <= 2 * precision.rounding * np.abs(right) + precision.tiny)
    if exhibit.agrees_outside(near.reshape(exhibit.expected.shape)):
        return f"{exhibit.op} flips between values that {precision.name} cannot tell apart"
    return None


def requantized(exhibit: Exhibit) -> str | None:
    if exhibit.op not in REQUANTIZING or "int" not in exhibit.expected.dtype.name:
        return None
    gap = _gap(exhibit.actual, exhibit.expected)
    if exhibit.op == "QuantizeLinear" and not exhibit.precision.reduced:
        return None  # one division: `sensitive` can tell a near half from an exact one
    share = 1.0 if exhibit.precision.reduced else MOST_FLIPPED_SHARE
    if gap.max() <= 1 and np.count_nonzero(gap) <= share * gap.size:
        return "a value within rounding of the boundary is quantized to the next step"
    return None


def sensitive(exhibit: Exhibit) -> str | None:
    """Whether the reference moves as far when its inputs move by one rounding step."""
    expected, precision = exhibit.expected, exhibit.precision
    jumps = exhibit.op in DISCONTINUOUS or expected.dtype.itemsize == 1 or not is_float(expected.dtype.name)
    gap = _gap(exhibit.actual, expected)
    free, reach = np.zeros(expected.shape, bool), np.zeros(expected.shape)
    for draws in (range(DRAWS + 1), range(DRAWS + 1, MOST_DRAWS + 1)):
        for draw in draws:
            inputs = _nudged_inputs(exhibit, draw, spare_round=jumps)
            if inputs and (result := exhibit.on_reference(inputs)) is not None:
                free |= (result == exhibit.actual) | ((result != result) & (exhibit.actual != exhibit.actual))
                reach = np.maximum(reach, np.nan_to_num(_gap(result, expected), nan=0, posinf=0))
        if reach.any() and (is_float(expected.dtype.name) or precision.reduced):
            # A few draws can leave one element still by chance, so each may move as far as the typical one.
            free |= gap <= MARGIN * np.maximum(reach, np.median(reach))
        if exhibit.agrees_outside(free):
            if jumps:
                return FLIP.format(op=exhibit.op)
            return f"{exhibit.op} magnifies the rounding of these inputs in {precision.name}"
        # Among many sensitive elements chance leaves some still, so an error of the right size gets more draws.
        if jumps or not np.linalg.norm(np.nan_to_num(gap)) <= MARGIN * np.linalg.norm(reach):
            break
    return None


def reference_is_off(exhibit: Exhibit) -> str | None:
    """Whether the target is as near to a float64 evaluation as the reference, which is itself only rounding."""
    if not is_float(exhibit.expected.dtype.name) or exhibit.op in DISCONTINUOUS:
        return None
    exact = exhibit.in_float64()
    if exact is None:
        return None
    theirs, ours = measure(exact, exhibit.actual), measure(exact, exhibit.expected)
    if theirs is None or ours is None or theirs.nonfinite or ours.l2 > MOST_REFERENCE_ERROR:
        return None
    if exhibit.agrees(exhibit.actual, exact) and not ours.nonfinite:
        return "the target is closer to a float64 evaluation than the reference is"
    if theirs.l2 <= 2 * ours.l2 and theirs.peak <= 2 * ours.peak:
        return "the reference is about as far from a float64 evaluation as the target is"
    return None


def is_round(values: np.ndarray, precision: Precision) -> np.ndarray:
    """Where a value is held exactly, with bits to spare if the precision is float32."""
    with np.errstate(all="ignore"):
        if precision.reduced:
            return np.asarray(values.astype(numpy_dtype(precision.name)).astype(values.dtype) == values)
        return np.asarray(
            (values.astype(np.float16).astype(values.dtype) == values) | (values == np.rint(values))
        )


def _nudged_inputs(exhibit: Exhibit, draw: int, *, spare_round: bool) -> dict[str, np.ndarray]:
    """Draw 0 rounds to the target's precision; the others move data as far in either direction."""
    precision, bench, nudged = exhibit.precision, exhibit.bench, {}
    for name, values in exhibit.float_inputs.items():
        if draw == 0:
            moved = values.astype(numpy_dtype(precision.name)).astype(values.dtype)
        elif spare_round and not _may_have_moved(exhibit, name):
            continue
        else:
            wide = values.astype(np.float64)
            # A function of the value, so that equal values stay equal. Each second draw mirrors the last.
            # The root keeps evenly spaced values from moving together in every draw.
            wave = np.sin(1e9 * np.sqrt(np.frexp(wide)[0] + (draw + 1) // 2)) * (-1) ** draw
            step = max(precision.rounding * (1 + spare_round), float(np.finfo(np.float32).eps))
            moved = (wide * (1 + step * (np.sign(wave) if spare_round else wave))).astype(values.dtype)
            if spare_round or bench.graph.origin[name] == Origin.CONSTANT:
                spared = is_round(values, precision)
                if (original := bench.array(name)).shape == values.shape:
                    spared = spared & is_round(original, precision)
                moved = np.where(spared, values, moved)
        moved = np.where(np.isfinite(moved), moved, values)
        if not np.array_equal(moved, values, equal_nan=True):
            nudged[name] = moved
    return nudged


def _may_have_moved(exhibit: Exhibit, name: str) -> bool:
    if exhibit.bench.graph.origin[name] == Origin.CONSTANT:
        return False
    return exhibit.op not in EXACT or exhibit.precision.reduced or name in exhibit.given


def _gap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(first.astype(np.float64) - second.astype(np.float64)))


# A user's tolerance replaces the judgement of how large an error may be, but not that of flips.
FLIP_RULES = (near_tie, requantized, saturated)
SIZE_RULES = (too_small_to_hold, within_slack, sensitive, reference_is_off)
