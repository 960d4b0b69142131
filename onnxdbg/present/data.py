"""A report as strict JSON data."""

from __future__ import annotations

import math
from dataclasses import is_dataclass
from functools import cache
from typing import Any

from onnxdbg.base.records import Result, saved_keys

FORMAT = 1


def to_dict(result: Result) -> dict[str, Any]:
    return {"format": FORMAT, **plain(result), "status": result.status}


def plain(value: Any) -> Any:
    """What `to_dict()` shows of a record, with each non-finite number as a string."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if is_dataclass(value):
        kind: type = type(value)
        return {key: plain(getattr(value, name)) for key, name in _shown_keys(kind)}
    return value


@cache
def _shown_keys(kind: type) -> list[tuple[str, str]]:
    return [(key, name) for key, name in saved_keys(kind).items() if key[0] != "_"]
