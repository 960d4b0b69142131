"""How far final outputs are from the right ones, as the user of the model would judge it, or by a named metric."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import Tensor
from onnxdbg.base.thresholds import CANCELLED, COMPARABLE_FACTOR, NEXT_TO_NOTHING, NOISE_MARGIN
from onnxdbg.measure.distance import measure
from onnxdbg.measure.parts import Part, error_above, largest_magnitude, split
from onnxdbg.measure.precision import FLOAT32, Precision, is_float, is_real_float

MOST_PAIRED_ELEMENTS = 10_000_000
_REORDERED = "its selected items are paired by value, whatever their order"
_NUMBERS = "it is judged by the numbers that it spells, or else by the share of its elements that differ"
_FEW_DIFFER = "that is the share of its elements that differ"
_NEXT_TO_NOTHING = "its values are next to nothing on both sides"


@dataclass(frozen=True)
class Traits:
    """What the model and the target tell of an output, beyond its values."""

    precision: Precision = FLOAT32
    floor: float = 0.0  # the operator that makes it is not accurate below this size
    has_probabilities: bool = False
    input_size: float = 1.0  # the largest value among the model's inputs, and at least 1
    selections: Collection[int] = ()  # how many items each TopK or NonMaxSuppression before it selects
    limit: float = math.inf  # only a larger error is worth the runs behind `rounded`
    rounded: Callable[[], Sequence[Any]] = tuple  # its values where each node of the reference rounds


class OutputError(NamedTuple):
    """The error of the whole output or, where that is larger, of a part."""

    error: float
    part: Part | None = None
    excuse: str = ""  # why it is less than the plain relative L2 error, where it is


def output_error(tensor: Tensor, traits: Traits = Traits()) -> OutputError | None:
    """None if the target gave no value, and infinite if it gave one that cannot be laid over the right one."""
    if tensor.actual_dtype is None:
        return None
    plain = math.inf if tensor.error is None or math.isnan(tensor.error) else tensor.error
    if not plain:
        return OutputError(0.0)
    expected, actual = tensor.expected, tensor.actual
    if isinstance(expected, list) and plain < math.inf:
        items = (_error(*pair, Traits(traits.precision)) for pair in zip(expected, actual, strict=True))
        return OutputError(max(item.error for item in items))
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return OutputError(plain)
    found = OutputError(plain) if plain == math.inf else _error(expected, actual, traits)
    for pair in _in_other_orders(expected, actual, traits.selections):
        unordered = Traits(traits.precision, traits.floor, traits.has_probabilities)
        found = min(
            found, OutputError(_error(*pair, unordered).error, None, _REORDERED), key=lambda each: each.error
        )
    return found


def rounding_error(expected: Any, rounded: Sequence[Any], part: Part | None) -> float | None:
    """How far rounding moves the reference's own output, or this part of it: the median of the draws."""
    errors = [
        measure(*(part.of(each) if part else each for each in (expected, values)))
        for values in rounded
        if getattr(values, "shape", ()) == getattr(expected, "shape", None)
    ]
    finite = [each.l2 for each in errors if each is not None and not each.nonfinite]
    return float(np.median(finite)) if finite else None


def _error(expected: np.ndarray, actual: np.ndarray, traits: Traits) -> OutputError:
    if not is_float(expected.dtype.name):
        return OutputError(
            _exact_error(expected, actual), None, _NUMBERS if expected.dtype == object else _FEW_DIFFER
        )
    if not is_real_float(expected.dtype):
        return OutputError(error_above(0, expected, actual))

    def is_rounding(error: float, part: Part | None) -> bool:
        moved = rounding_error(expected, traits.rounded(), part) if traits.limit < error < math.inf else None
        return moved is not None and error <= NOISE_MARGIN * moved

    # Rounding excuses only what is small beside something else. In all other values its effect is the error.
    found = OutputError(error_above(traits.floor, expected, actual), None, _NEXT_TO_NOTHING)
    if (size := largest_magnitude(expected)) < CANCELLED * traits.input_size and is_rounding(
        found.error, None
    ):
        return OutputError(min(traits.limit, found.error * size / traits.input_size), None, _NEXT_TO_NOTHING)
    parts = [(part, part.of(expected)) for part in split(expected)]
    has_probabilities = bool(parts) and (traits.has_probabilities or _sums_to_one(expected))
    probable = {
        part: float(ours.max()) for part, ours in parts if has_probabilities and _is_within_unit(ours)
    }
    # Where the whole is over the limit, no excuse for a part that is about as far off would change anything.
    like_the_whole = COMPARABLE_FACTOR * found.error if found.error > traits.limit else 0
    for part, ours in parts:
        # Probabilities share one scale: an unlikely class counts for as much as it is likely.
        floor = max(traits.floor, part.floor(traits.precision))
        floor = max(NEXT_TO_NOTHING, *probable.values()) if part in probable else floor
        error = error_above(floor, ours, part.of(actual))
        if error > found.error and (
            part in probable or error < like_the_whole or not is_rounding(error, part)
        ):
            found = OutputError(error, part)
    return found


def _is_within_unit(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _sums_to_one(values: np.ndarray) -> bool:
    sums = (values.sum(axis, np.float64) for axis in range(values.ndim))
    return _is_within_unit(values) and any(np.allclose(each, 1, atol=0.01) for each in sums)


def _exact_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Labels and masks are close if few of them differ, and pixels or codes if they differ by little."""
    if expected.dtype == object:
        with contextlib.suppress(ValueError):  # the spelling of a number is left open
            return error_above(0, expected.astype(float), actual.astype(float))
        return float(np.mean(expected != actual))
    marked = int(np.count_nonzero((expected != 0) | (actual != 0)))  # a mask's background would dilute it
    return min(int(np.count_nonzero(expected != actual)) / max(marked, 1), error_above(0, expected, actual))


def _in_other_orders(
    expected: np.ndarray, actual: np.ndarray, selections: Collection[int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The two with their selected items paired by value. A near tie swaps items, and the order may be open."""
    if (
        expected.ndim != actual.ndim
        or object in (expected.dtype, actual.dtype)
        or not expected.size * actual.size
    ):
        return
    for axis, length in enumerate(expected.shape):
        if length not in selections or np.delete(np.subtract(expected.shape, actual.shape), axis).any():
            continue
        before = math.prod(expected.shape[:axis])
        ours, theirs = (each.reshape(before, each.shape[axis], -1) for each in (expected, actual))
        if ours.shape == theirs.shape:  # TopK orders each row or column by itself
            yield np.sort(expected, axis), np.sort(actual, axis)
        # Among single numbers one is always near, so those pair by distance only where their count differs.
        by_distance = ours.shape[2] > 1 or ours.shape != theirs.shape
        if by_distance and ours.size * theirs.shape[1] <= MOST_PAIRED_ELEMENTS:
            with np.errstate(all="ignore"):
                gaps = np.square(ours[:, :, None].astype(np.float64) - theirs[:, None]).sum(3)
            # Each item of either side beside the nearest of the other, so that a lost or an added one counts.
            nearest_ours = np.take_along_axis(ours, gaps.argmin(1)[..., None], 1)
            nearest_theirs = np.take_along_axis(theirs, gaps.argmin(2)[..., None], 1)
            yield np.hstack([ours, nearest_ours]), np.hstack([nearest_theirs, theirs])


Outputs = Mapping[str, Any]


def top1(expected: Outputs, actual: Outputs) -> float:
    """The share of rows whose largest value is in the same place, or of labels that are equal."""
    # Beside its logits a decoder gives a cache, in which the largest value means nothing.
    expected = {name: value for name, value in expected.items() if "logits" in name.lower()} or expected
    shares = []
    for ours, theirs in _arrays(expected, actual):
        is_scores = is_float(ours.dtype.name)
        if is_scores and ours.shape[-1:] in ((), (1,)):
            continue
        if ours.shape != theirs.shape:
            return 0.0
        same = ours == theirs
        if is_scores:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            same = (ours.argmax(-1) == theirs.argmax(-1)) & (
                np.isnan(ours).any(-1) == np.isnan(theirs).any(-1)
            )
        shares.append(float(np.mean(same)))
    if not shares and any(_arrays(expected, actual)):
        raise OnnxdbgError(
            'top1 needs labels, or scores along the last axis, and the outputs have none. Try "cosine"'
        )
    return min(shares, default=1.0)


def cosine(expected: Outputs, actual: Outputs) -> float:
    """The cosine similarity of each output as one vector."""
    found = [1.0]
    for ours, theirs in _arrays(expected, actual):
        if ours.shape != theirs.shape:
            return 0.0
        if ours.dtype == object:
            found.append(float(np.mean(ours == theirs)))
            continue
        ours, theirs = ours.astype(np.float64).ravel(), theirs.astype(np.float64).ravel()
        shared = ~np.isfinite(ours) & ((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))
        ours, theirs = ours[~shared], theirs[~shared]
        if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
            return math.nan
        if not np.array_equal(ours, theirs):
            lengths = np.linalg.norm(ours) * np.linalg.norm(theirs)
            found.append(float(ours @ theirs / lengths) if lengths else 0.0)
    return min(found)


# Each gives 1 for a perfect result, and the worst output counts.
NAMED = {"top1": top1, "cosine": cosine}


def read_metric(metric: Any) -> Callable[..., float] | None:
    if metric is None or callable(metric):
        return metric
    if isinstance(metric, str) and metric.lower() in NAMED:
        return NAMED[metric.lower()]
    raise OnnxdbgError(
        f"metric must be a function (expected, actual) -> float of two dicts of outputs, or one of the names "
        f"{' and '.join(map(repr, NAMED))}, not {metric!r:.60}."
    )


def _arrays(expected: Outputs, actual: Outputs) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The outputs and the items of sequences, in pairs, without empty ones."""
    for name, value in expected.items():
        ours, theirs = (each if isinstance(each, list) else [each] for each in (value, actual[name]))
        for at, item in enumerate(ours):
            if item is not None and item.size:
                yield item, np.asarray(theirs[at] if len(ours) == len(theirs) else ())
