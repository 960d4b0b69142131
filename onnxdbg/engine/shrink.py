"""Searches for the fewest nodes that still show something, in a number of runs that grows as log n."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from onnxdbg.base.bisection import first_true
from onnxdbg.engine.batches import halves
from onnxdbg.graph.index import Graph

T = TypeVar("T")
Shows = Callable[[Sequence[int]], bool]


def first_showing(items: Sequence[T], shows: Callable[[Sequence[T]], bool]) -> int:
    """The length of the shortest prefix that shows it, given that the whole does.

    A prefix of a graph cuts no input, so what it shows is true of the model and not of our surgery.
    """
    return first_true(len(items), lambda count: shows(items[:count]))


def grow(
    graph: Graph, anchor: int, among: Sequence[int], shows: Shows, most: int | None = None
) -> list[int] | None:
    """The anchor with the fewest of its neighbours that show it, or None if all (or the `most` nearest) do not."""
    near = graph.nearest(anchor, among)[:most]
    if (size := _enough(anchor, near, shows)) is None:
        return None
    kept = near[:size]
    # Dropping one node can make another needless, so prune until each that is left was tried and is needed.
    while len(fewer := _prune([anchor], list(kept), shows)[::-1]) < len(kept):
        kept = fewer
    return sorted([anchor, *kept])


def grow_upstream(graph: Graph, anchor: int, among: Sequence[int], shows: Shows) -> list[int] | None:
    """As `grow`, with only nodes that the anchor depends on. That takes far fewer runs in a densely linked graph."""
    allowed = set(graph.without_constants(among))
    near = _by_depth(graph, anchor, allowed)
    if (size := _enough(anchor, near, shows)) is None:
        return None
    # Nearest first, since all that reaches the anchor only through a dropped node goes with it.
    kept, tried = near[:size], None
    while kept != tried:  # here too, dropping one node can make another needless
        for at in (tried := kept):
            if at in kept and shows([anchor, *(fewer := _by_depth(graph, anchor, set(kept) - {at}))]):
                kept = fewer
    return sorted([anchor, *kept])


def _enough(anchor: int, near: Sequence[int], shows: Shows) -> int | None:
    """How many of `near` show it with the anchor, by doubling."""
    size = 0
    while not shows([anchor, *near[:size]]):
        if size >= len(near):
            return None
        size = min(len(near), 2 * size + 1)
    return size


def _by_depth(graph: Graph, anchor: int, allowed: set[int]) -> list[int]:
    """The allowed nodes that reach the anchor through allowed nodes, the nearest first."""
    found, seen = [anchor], {anchor}
    for at in found:
        fresh = [
            parent for parent in dict.fromkeys(graph.parents(at)) if parent in allowed and parent not in seen
        ]
        seen.update(fresh)
        found += fresh
    return found[1:]


def showing_half(nodes: Sequence[int], shows: Shows, least: int) -> Sequence[int]:
    """A stretch that shows it, by halving for as long as one half does. All the runs cost about two of the whole."""
    while len(nodes) > least and (half := next(filter(shows, halves(nodes)), None)):
        nodes = half
    return nodes


def _prune(fixed: list[int], optional: list[int], shows: Shows) -> list[int]:
    """Drop nodes from the far end, in strides that double while that works and halve when it does not."""
    kept: list[int] = []
    stride = max(1, len(optional) // 4)
    while optional:
        stride = min(stride, len(optional))
        rest = optional[:-stride]
        if shows([*fixed, *rest, *kept]):
            optional, stride = rest, 2 * stride
        elif stride > 1:
            stride //= 2
        else:
            kept.append(optional.pop())
    return kept


def all_showing(candidates: Sequence[T], shows: Callable[[Sequence[T]], bool]) -> list[T]:
    """Those that show it alone: one run for each of them, and few for all the innocent ones together."""
    found: list[T] = []
    rest = list(candidates)
    while rest:
        if shows(rest[:1]):
            found.append(rest.pop(0))
        elif len(rest) > 1 and shows(rest[1:]):
            rest = rest[first_showing(rest[1:], shows) :]
        else:
            break
    return found
