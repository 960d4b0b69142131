"""Binary search, for anything that is costly to try."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def first_true(most: int, holds: Callable[[int], bool]) -> int:
    """A count at which `holds` turns true, given that it is false at 0 and true at `most`."""
    low, high = 0, most
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def least_subset(items: Sequence[T], enough: Callable[[list[T]], bool]) -> list[T]:
    """A subset that is `enough`, and from which nothing can be left out. All of `items` are known to be enough."""
    needed: list[T] = []
    rest = list(items)
    while rest and not (needed and enough(needed)):
        count = first_true(len(rest), lambda count: enough(needed + rest[:count]))  # noqa: B023 (called at once)
        needed.append(rest[count - 1])
        rest = rest[: count - 1]
    return needed[::-1]
