"""All that a search has established about one graph and one sample."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from onnxdbg.locate.bench import Trial
from onnxdbg.locate.judge import Ruling
from onnxdbg.records import Tensor


@dataclass
class Blame:
    nodes: list[int]
    kind: str
    facts: list[str]
    trial: Trial  # the smallest run that showed it
    tensor: Tensor | None = None
    repeat_key: str = ""


@dataclass
class Ledger:
    """A node that is `retired` has its verdict, and the reference's values stand in for it from then on."""

    size: int
    retired: set[int] = field(default_factory=set)
    blames: list[Blame] = field(default_factory=list)
    victims: dict[int, int] = field(default_factory=dict)  # victim -> culprit
    rulings: dict[int, Ruling] = field(default_factory=dict)  # the latest that could be made
    first_seen: dict[str, Tensor] = field(default_factory=dict)  # with the error that had accumulated
    placement: dict[str, str] = field(default_factory=dict)
    fallback: set[str] = field(default_factory=set)
    unchecked: dict[int, str] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)
    outputs_explained: bool = False

    @property
    def live(self) -> list[int]:
        return [at for at in range(self.size) if at not in self.retired]

    def blame(self, blame: Blame, victims: Iterable[int] = ()) -> None:
        self.blames.append(blame)
        self.retired.update(blame.nodes)
        for victim in victims:
            self.victims.setdefault(victim, blame.nodes[0])

    def record(self, rulings: Mapping[int, Ruling]) -> None:
        for at, ruling in rulings.items():
            for tensor in ruling.tensors:
                self.first_seen.setdefault(tensor.name, tensor)
            if ruling.verdict != "pending":
                self.rulings[at] = ruling

    def retire_tolerated(self, rulings: Mapping[int, Ruling]) -> bool:
        """What a node is allowed to do differently would otherwise spoil all comparisons after it."""
        loud = {
            at: ruling for at, ruling in rulings.items() if ruling.verdict == "tolerated" and ruling.differs
        }
        fresh = loud.keys() - self.retired
        for at in fresh:
            self.retire(at, loud[at])
        return bool(fresh)

    def leave_unchecked(self, reason: str, nodes: Iterable[int] | None = None) -> None:
        """Those of `nodes`, by default all that are live, that have no verdict yet."""
        for at in self.live if nodes is None else nodes:
            if at not in self.rulings or self.rulings[at].verdict == "suspect":
                self.unchecked.setdefault(at, reason)

    def retire(self, at: int, ruling: Ruling) -> None:
        self.record({at: ruling})
        self.retired.add(at)
