"""Small phrases that messages in every layer are made of."""

from __future__ import annotations

from collections.abc import Sequence


def printable(line: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return line if line.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_text(count: float) -> str:
    for unit in ("bytes", "KB", "MB", "GB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TB"


def some(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def type_text(dtype: str | None, shape: Sequence[object] | None) -> str:
    """Such as `int64[3,4]`."""
    if dtype is None:
        return "not measured"
    return dtype if shape is None or dtype == "none" else f"{dtype}[{','.join(map(str, shape))}]"
