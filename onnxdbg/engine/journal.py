"""The runs of a search, kept so that a search that ran out of time can go on without making them again."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from onnxdbg.base.store import Stored
from onnxdbg.worker.outcome import Outcome

if TYPE_CHECKING:
    from onnxdbg.graph.model import Model

Key = tuple[int, bytes, str | None]
Entry = tuple[Mapping[str, Stored], Outcome]


class Journal:
    """Each earlier run is given back once, so a search that repeats a run on purpose still gets a second answer."""

    def __init__(self, earlier: dict[Key, list[Entry]] | None = None) -> None:
        self._made: dict[Key, list[Entry]] = defaultdict(list)
        self._earlier = earlier or {}

    @staticmethod
    def key(target: object, model: Model, until: str | None) -> Key:
        return id(target), hashlib.sha256(model.proto.SerializeToString()).digest(), until

    def add(self, key: Key, feeds: Mapping[str, Stored], outcome: Outcome) -> None:
        self._made[key].append((dict(feeds), replace(outcome, values=dict(outcome.values))))

    def take(self, key: Key, feeds: Mapping[str, Stored]) -> Outcome | None:
        entries = self._earlier.get(key, [])
        for at, (fed, outcome) in enumerate(entries):
            kept = not outcome.values or outcome.file is None or outcome.file.exists()
            if kept and fed.keys() == feeds.keys() and all(_same(fed[name], feeds[name]) for name in fed):
                del entries[at]
                return replace(outcome, values=dict(outcome.values))
        return None

    def rewound(self) -> Journal:
        """A journal that gives back all runs so far."""
        keys = self._made.keys() | self._earlier.keys()
        return Journal({key: [*self._made.get(key, ()), *self._earlier.get(key, ())] for key in keys})


def _same(first: Stored, second: Stored) -> bool:
    if first == second or (first.dtype, first.shape) != (second.dtype, second.shape):
        return first == second
    try:
        return (
            first.items is None
            and first.dtype != "none"
            and first.read().tobytes() == second.read().tobytes()
        )
    except OSError:  # it was discarded
        return False
