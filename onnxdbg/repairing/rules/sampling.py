"""Resizing and sampling, as Gathers with weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from onnxdbg.repairing.builder import Builder, require
from onnxdbg.repairing.rules.elementwise import round_to_even
from onnxdbg.repairing.rules.layout import take
from onnxdbg.repairing.rules.table import Level, expansion

ROUNDING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


def _scales(b: Builder, x: str) -> dict[int, np.float32]:
    """By axis, in float32 as runtimes compute them, since that decides which pixel is the nearest."""
    axes = [axis % b.rank(x) for axis in b.get("axes") or range(b.rank(x))]
    if scales := b.get("scales"):
        return dict(zip(axes, np.array(scales, np.float32), strict=True))
    ratios = [
        np.float32(size) / np.float32(b.size(x, axis))
        for axis, size in zip(axes, b.get("sizes"), strict=True)
    ]
    choose = {"not_larger": min, "not_smaller": max}.get(b.get("keep_aspect_ratio_policy"))
    return dict(zip(axes, [choose(ratios)] * len(axes) if choose else ratios, strict=True))


def _sources(b: Builder, before: int, after: int, scale: np.float32, roi: list[float]) -> np.ndarray:
    """The place in the input from which each output pixel is taken."""
    mode, steps = b.get("coordinate_transformation_mode", "asymmetric"), np.arange(after, dtype=np.float32)
    centred = (steps + 0.5) / scale - 0.5
    if mode == "tf_crop_and_resize":
        start, end = np.array(roi, np.float32)
        spread = steps * (end - start) * (before - 1) / max(after - 1, 1)
        return np.asarray(
            start * (before - 1) + spread if after > 1 else steps + (start + end) * (before - 1) / 2
        )
    forms = {
        "asymmetric": steps / scale,
        "half_pixel": centred,
        "pytorch_half_pixel": centred if after > 1 else steps,
        "half_pixel_symmetric": centred + before / 2 * (1 - after / (scale * before)),
        "align_corners": steps * (before - 1) / max(after - 1, 1),
        "tf_half_pixel_for_nn": (steps + 0.5) / scale,
    }
    require(mode in forms)
    return forms[mode]


def _filter(b: Builder, sources: np.ndarray, before: int, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that each output reads, and their weights."""
    cubic, squeeze = b.get("mode") == "cubic", min(scale, 1) if b.get("antialias") else 1
    reach = math.ceil((2 if cubic else 1) / squeeze)
    taps = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    gap = np.abs(taps - sources[:, None].astype(np.float64)) * squeeze
    weights = np.maximum(1 - gap, 0)
    if cubic:
        a = b.get("cubic_coeff_a")
        far = np.where(gap < 2, a * (((gap - 5) * gap + 8) * gap - 4), 0)
        weights = np.where(gap <= 1, ((a + 2) * gap - a - 3) * gap**2 + 1, far)
    if b.get("exclude_outside"):
        weights = np.where((taps >= 0) & (taps < before), weights, 0)
    total = weights.sum(1, keepdims=True)
    return taps.clip(0, before - 1), weights / np.where(total, total, 1)


@expansion("Resize Upsample", "with Gather and constant weights, one axis at a time")
def resize_by_gather(b: Builder, x: str, *_: str) -> str:
    cropping = b.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    scales, result, outside = _scales(b, x), x, np.zeros((), bool)
    roi = b.get("roi") if cropping else []
    for number, (axis, scale) in enumerate(scales.items()):
        span = roi[number :: len(scales)]
        if scale == 1 and span in ([], [0, 1]):
            continue
        before, trailing = b.size(x, axis), [1] * (b.rank(x) - axis - 1)
        sources = _sources(b, before, b.size(b.result, axis), scale, span)
        outside = outside | ((sources < 0) | (sources > before - 1)).reshape(-1, *trailing)
        if b.get("mode") == "nearest":
            nearest = ROUNDING[b.get("nearest_mode", "floor" if scale >= 1 else "ceil")](sources)
            result = take(b, result, axis, nearest.clip(0, before - 1))
            continue
        require(b.is_float(x))
        taps, weights = _filter(b, sources, before, float(scale))
        terms = b.Mul(take(b, result, axis, taps), weights.reshape(*taps.shape, *trailing).astype(b.dtype(x)))
        result = b.ReduceSum(terms, axes=[axis + 1], keepdims=0)
    return b.Where(outside, b.get("extrapolation_value"), result) if cropping and outside.any() else result


@expansion("GridSample", "with GatherElements", Level.TABULATE)
def grid_by_gather(b: Builder, x: str, grid: str) -> str:
    mode, padding, corners = b.get("mode"), b.get("padding_mode"), b.get("align_corners")
    require("cubic" not in mode)
    batch, channels, *sizes = b.shape(x)
    points, choices = b.reshape(grid, [batch, 1, -1, len(sizes)]), []
    for axis, size in enumerate(sizes):  # the grid lists the last axis first
        half = (size - 1) / 2 if corners else size / 2
        place = b.Add(b.Mul(take(b, points, 3, len(sizes) - 1 - axis), half), (size - 1) / 2)
        if padding == "reflection" and half:
            start = (size - 1) / 2 - half
            turns = b.Div(b.Sub(place, start), 4 * half)
            place = b.Add(b.Mul(b.Abs(b.Sub(turns, b.Floor(b.Add(turns, 0.5)))), 4 * half), start)
        if mode == "nearest":
            taps = [(round_to_even(b, place), b.constant(1, b.dtype(grid)))]
        else:
            low = b.Floor(place)
            taps = [(low, b.Sub(b.Add(low, 1), place)), (b.Add(low, 1), b.Sub(place, low))]
        choices.append([_tap(b, tap, weight, size, math.prod(sizes[axis + 1 :])) for tap, weight in taps])
    flat, terms = b.reshape(x, [batch, channels, -1]), []
    for corner in itertools.product(*choices):
        places, weights = zip(*corner, strict=True)
        picked = b.GatherElements(
            flat, b.Tile(reduce(b.Add, places), np.array([1, channels, 1], np.int64)), axis=2
        )
        terms.append(b.Mul(picked, b.cast(reduce(b.Mul, weights), b.dtype(x))))
    return b.reshape(reduce(b.Add, terms), b.shape(b.result))


def _tap(b: Builder, place: str, weight: str, size: int, stride: int) -> tuple[str, str]:
    inside = b.Min(b.Max(place, 0), size - 1)
    if b.get("padding_mode") == "zeros":
        weight = b.Where(b.Equal(inside, place), weight, 0)
    return b.Mul(b.cast(inside, np.int64), stride), weight
