"""The metrics that `metric=` knows by name. Each gives 1 for a perfect result, and its worst output counts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.measure.precision import is_float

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
