"""Whether two sources of truth give the same outputs. A target is never judged here, only by `diff`."""

from __future__ import annotations

from typing import Any

import numpy as np


def agree(first: Any, second: Any, tolerance: float) -> bool:
    """Floats may differ by `tolerance` of each value, and a tenth of that of the largest one."""
    if isinstance(first, list) and isinstance(second, list):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(agree(a, b, tolerance) for a, b in pairs)
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        return first is None and second is None
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if "float" not in first.dtype.name:
        return bool(np.array_equal(first, second))
    if first.itemsize <= 2:
        tolerance = max(tolerance, 1e-2)
    first, second = first.astype(np.float64), second.astype(np.float64)
    largest = np.abs(first[np.isfinite(first)]).max(initial=1e-2)
    with np.errstate(all="ignore"):
        return bool(np.allclose(first, second, tolerance, tolerance * largest / 10, equal_nan=True))
