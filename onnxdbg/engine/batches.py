"""Running many things at once, within memory and in spite of the ones that fail."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from onnxdbg.worker.outcome import Failure

PART_BYTES = 512 << 20
MOST_FAILURES = 64


class _MayFail(Protocol):
    """The result of a run."""

    @property
    def failure(self) -> Failure | None: ...


T = TypeVar("T")
R = TypeVar("R", bound=_MayFail)


def parts(items: Sequence[T], size: Callable[[T], int]) -> Iterator[Sequence[T]]:
    """Runs of consecutive items whose outputs fit in memory together."""
    start = total = 0
    for end, item in enumerate(items):
        if total + size(item) > PART_BYTES and end > start:
            yield items[start:end]
            start, total = end, 0
        total += size(item)
    if items:
        yield items[start:]


def halves(items: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def run_together(
    items: Sequence[T],
    run: Callable[[Sequence[T]], R],
    give_up: Callable[[], bool] = lambda: False,
    split: Callable[[Sequence[T]], Iterable[Sequence[T]]] = halves,
) -> Iterator[tuple[Sequence[T], R]]:
    """Run all the items at once, and split any group that fails, down to single items.

    Once `give_up` returns true, a group that fails is yielded whole.
    """
    if not items:
        return
    result = run(items)
    if result.failure and len(items) > 1 and not give_up():
        for some in split(items):
            yield from run_together(some, run, give_up, split)
    else:
        yield items, result
