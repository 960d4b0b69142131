"""A report as strict JSON data."""

from __future__ import annotations

import math
from dataclasses import fields, is_dataclass
from typing import Any

from onnxdbg.base.records import Result

FORMAT = 1


def to_dict(result: Result) -> dict[str, Any]:
    return {"format": FORMAT, **plain(result)}


def plain(value: Any) -> Any:
    """A record's public members, with each non-finite number as a string."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in fields(value) if not f.name.startswith("_")}
    return value
