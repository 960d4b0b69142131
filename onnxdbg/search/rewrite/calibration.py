"""Scales that are used consistently but do not suit the values: they clip many, or leave a few levels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxdbg.base.thresholds import (
    CLIP_OUTLIER_FACTOR,
    LEAST_CLIPPED_ELEMENTS,
    LEAST_COARSE_ELEMENTS,
    LEAST_USED_CODES,
    MOST_CLIPPED_DATA,
    MOST_CLIPPED_WEIGHT,
    NOTICEABLE_ERROR,
    SURELY_CLIPPED,
    SURELY_CLIPPED_ERROR,
    SURELY_COARSE_ERROR,
)
from onnxdbg.measure.distance import mask_threshold, measure
from onnxdbg.search.rewrite.quant_params import QuantParams

FEW = 2  # scales that may be wrong together


@dataclass(frozen=True)
class CalibrationStats:
    """How well one scale and zero point suit the values of their tensor."""

    tensor: str
    key: tuple[bytes, bytes]  # equal for tensors that share a scale and a zero point
    weight: bool
    low: float
    high: float
    least: float
    most: float
    used: float  # the share of the codes' range that the values span
    clipped: float  # the share of the values
    clip_error: float
    error: float
    size: int


def calibration_stats(
    tensor: str, values: np.ndarray, quant: QuantParams, *, weight: bool = False
) -> CalibrationStats | None:
    if not values.size or quant.zero.dtype == np.int32:
        return None
    values = values.astype(np.float32)
    values = np.where(np.isfinite(values), values, 0)
    try:
        (low, high), step = quant.bounds(values.shape), quant.step(values)
    except ValueError:
        return None
    with np.errstate(all="ignore"):
        beyond = (values < low - step / 2) | (values > high + step / 2)
        beyond &= values > mask_threshold(values)
        shares = np.nan_to_num(values / (high - low))
        clipping, rounding = (
            measure(values, v)
            for v in (
                np.where(beyond, np.clip(values, low, high), values),
                quant.decode(quant.encode(values)),
            )
        )
    assert clipping and rounding
    return CalibrationStats(
        tensor,
        (quant.scale.tobytes(), quant.zero.tobytes()),
        weight,
        low=float(low.min()),
        high=float(high.max()),
        least=float(values.min()),
        most=float(values.max()),
        used=float(shares.max(initial=0) - shares.min(initial=0)),
        clipped=float(beyond.mean()),
        clip_error=clipping.l2,
        error=rounding.l2,
        size=values.size,
    )


def unsuitable_scales(
    samples: Sequence[Iterable[CalibrationStats]],
) -> Iterator[tuple[int, CalibrationStats, str]]:
    """Each with its sample and a message.

    Inputs unlike the calibration data strain all scales of a model at once, which is no fault of any.
    So a scale is wrong only if it fits far worse than the others do, or so badly that little of its tensor is left.
    Where many are that bad, the first stands for all.
    """
    each = [_distinct(stats) for stats in samples]
    coarse = [{one.tensor for one in stats if _is_coarse(one, stats)} for stats in each]
    for sample, stats in enumerate(each):
        outliers = [
            one for one in stats if _is_clipped(one, stats) or all(one.tensor in names for names in coarse)
        ]
        ruined = [one for one in stats if one not in outliers and _is_ruined(one, each)]
        for one in outliers:
            yield sample, one, _describe(one)
        if ruined:
            others = f" {len(ruined) - 1} more of the model's scales fit as badly." if ruined[1:] else ""
            yield sample, ruined[0], _describe(ruined[0]) + others


def _describe(one: CalibrationStats) -> str:
    effect = (
        f"which clips {one.clipped:.0%} of its values"
        if clips_heavily(one)
        else f"so it uses only {one.used:.2%} of the codes"
    )
    return (
        f'"{one.tensor}" lies between {one.least:.3g} and {one.most:.3g}, and its scale and '
        f"zero point cover {one.low:.3g} to {one.high:.3g}, {effect}."
    )


def _is_ruined(one: CalibrationStats, each: Sequence[Sequence[CalibrationStats]]) -> bool:
    if _is_fixed(one) or one.size < LEAST_COARSE_ELEMENTS:
        return False
    same = [other for stats in each for other in stats if other.key == one.key]
    coarse = all(other.used < LEAST_USED_CODES and other.error > SURELY_COARSE_ERROR for other in same)
    return coarse or (clips_heavily(one) and one.clip_error > SURELY_CLIPPED_ERROR)


def clips_heavily(one: CalibrationStats) -> bool:
    share, error = MOST_CLIPPED_WEIGHT if one.weight else MOST_CLIPPED_DATA
    enough = one.clipped > SURELY_CLIPPED or one.weight or one.clipped * one.size >= LEAST_CLIPPED_ELEMENTS
    return enough and one.clipped > share and one.clip_error > error


def _distinct(stats: Iterable[CalibrationStats]) -> list[CalibrationStats]:
    """A shared scale is judged by the tensor that fills most of it."""
    found: dict[tuple[bytes, bytes], CalibrationStats] = {}
    for one in stats:
        if one.key not in found or one.used > 1.01 * found[one.key].used:
            found[one.key] = one
    return list(found.values())


def _peers(one: CalibrationStats, stats: Sequence[CalibrationStats]) -> list[CalibrationStats]:
    return [
        other for other in stats if other is not one and other.weight == one.weight and not _is_fixed(other)
    ]


def _is_fixed(one: CalibrationStats) -> bool:
    """The range of a Softmax, Sigmoid or Tanh is not calibrated."""
    return 0.98 < one.high < 1.01 and (one.low == 0 or -1.01 < one.low < -0.98)


def _is_clipped(one: CalibrationStats, stats: Sequence[CalibrationStats]) -> bool:
    if not clips_heavily(one):
        return False
    errors = [] if one.weight else sorted((peer.clip_error for peer in _peers(one, stats)), reverse=True)
    return one.clip_error > CLIP_OUTLIER_FACTOR * _usual(errors, 0)


def _is_coarse(one: CalibrationStats, stats: Sequence[CalibrationStats]) -> bool:
    if (
        one.used >= LEAST_USED_CODES
        or one.error < NOTICEABLE_ERROR
        or one.size < LEAST_COARSE_ELEMENTS
        or _is_fixed(one)
    ):
        return False
    return one.used < LEAST_USED_CODES * min(
        1.5 * _usual(sorted(peer.used for peer in _peers(one, stats)), 1), 1
    )


def _usual(worst_first: Sequence[float], default: float) -> float:
    """A high but ordinary value among the other scales. The worst few are skipped, as they may be wrong too."""
    return worst_first[min(len(worst_first) // 2, FEW)] if worst_first else default
