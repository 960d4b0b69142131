"""Scales that are used consistently but do not suit the values: they clip many, or leave a few levels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxdbg.inspectors._measure import mask_threshold, measure
from onnxdbg.rewrite.grids import Grid

LEAST_ELEMENTS = 16
MOST_CLIPPED = {False: (0.05, 0.15), True: (0.02, 0.05)}  # share and L2 error, by whether it is a weight
SURELY_CLIPPED = 0.25  # a smaller share counts only with enough elements behind it
LEAST_CLIPPED_ELEMENTS = 64
FEW = 2
OUT_OF_LINE = 3
LEAST_USED = 1 / 8
NOTICEABLE = 0.03


@dataclass(frozen=True)
class Fit:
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


def fit(tensor: str, values: np.ndarray, grid: Grid, *, weight: bool = False) -> Fit | None:
    if not values.size or grid.zero.dtype == np.int32:
        return None
    values = values.astype(np.float32)
    values = np.where(np.isfinite(values), values, 0)
    try:
        (low, high), step = grid.bounds(values.shape), grid.step(values)
    except ValueError:
        return None
    with np.errstate(all="ignore"):
        beyond = (values < low - step / 2) | (values > high + step / 2)
        beyond &= values > mask_threshold(values)
        shares = np.nan_to_num(values / (high - low))
        clipping, rounding = (
            measure(values, v)
            for v in (np.where(beyond, np.clip(values, low, high), values), grid.decode(grid.encode(values)))
        )
    assert clipping and rounding
    return Fit(
        tensor,
        (grid.scale.tobytes(), grid.zero.tobytes()),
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


def misfits(samples: Sequence[Iterable[Fit]]) -> Iterator[tuple[int, Fit, str]]:
    """Each with its sample and a message.

    Inputs unlike the calibration data strain all scales of a model at once, which is no fault of any.
    So a scale is wrong only if it fits far worse than the others do.
    """
    each = [_distinct(fits) for fits in samples]
    coarse = [{one.tensor for one in fits if _is_coarse(one, fits)} for fits in each]
    for sample, fits in enumerate(each):
        for one in fits:
            ranges = (
                f'"{one.tensor}" lies between {one.least:.3g} and {one.most:.3g}, and its scale and '
                f"zero point cover {one.low:.3g} to {one.high:.3g}"
            )
            if _is_clipped(one, fits):
                yield sample, one, f"{ranges}, which clips {one.clipped:.0%} of its values."
            elif all(one.tensor in names for names in coarse):
                yield sample, one, f"{ranges}, so it uses only {one.used:.2%} of the codes."


def clips_heavily(one: Fit) -> bool:
    share, error = MOST_CLIPPED[one.weight]
    enough = one.clipped > SURELY_CLIPPED or one.weight or one.clipped * one.size >= LEAST_CLIPPED_ELEMENTS
    return enough and one.clipped > share and one.clip_error > error


def _distinct(fits: Iterable[Fit]) -> list[Fit]:
    """A shared scale is judged by the tensor that fills most of it."""
    found: dict[tuple[bytes, bytes], Fit] = {}
    for one in fits:
        if one.key not in found or one.used > 1.01 * found[one.key].used:
            found[one.key] = one
    return list(found.values())


def _peers(one: Fit, fits: Sequence[Fit]) -> list[Fit]:
    return [
        other for other in fits if other is not one and other.weight == one.weight and not _is_fixed(other)
    ]


def _is_fixed(one: Fit) -> bool:
    """The range of a Softmax, Sigmoid or Tanh is not calibrated."""
    return 0.98 < one.high < 1.01 and (one.low == 0 or -1.01 < one.low < -0.98)


def _is_clipped(one: Fit, fits: Sequence[Fit]) -> bool:
    if not clips_heavily(one):
        return False
    errors = [] if one.weight else sorted((peer.clip_error for peer in _peers(one, fits)), reverse=True)
    return one.clip_error > OUT_OF_LINE * _usual(errors, 0)


def _is_coarse(one: Fit, fits: Sequence[Fit]) -> bool:
    if one.used >= LEAST_USED or one.error < NOTICEABLE or one.size < LEAST_ELEMENTS or _is_fixed(one):
        return False
    return one.used < LEAST_USED * min(1.5 * _usual(sorted(peer.used for peer in _peers(one, fits)), 1), 1)


def _usual(worst_first: Sequence[float], default: float) -> float:
    """Past the few that may be wrong too."""
    return worst_first[min(len(worst_first) // 2, FEW)] if worst_first else default
