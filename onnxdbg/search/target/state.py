"""All that a search has established about one graph and one sample."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from onnxdbg.base.records import Tensor
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.subgraphs import SubgraphRun
from onnxdbg.tolerance.nodes import NodeCheck


@dataclass(eq=False)
class Blame:
    """Some nodes found at fault, with the evidence. It becomes a Finding."""

    nodes: list[int]
    kind: str
    facts: list[str]
    run: SubgraphRun  # the smallest run that showed it
    tensor: Tensor | None = None
    repeat_key: str = ""
    doubtful: bool = False  # the evidence is against the reference


@dataclass
class SearchState:
    """A `substituted` node has its verdict, and the reference's values replace its outputs from then on."""

    size: int
    substituted: set[int] = field(default_factory=set)
    blames: list[Blame] = field(default_factory=list)
    victims: dict[int, int] = field(default_factory=dict)  # victim -> culprit
    checks: dict[int, NodeCheck] = field(default_factory=dict)  # the latest that could be made
    first_seen: dict[str, Tensor] = field(default_factory=dict)  # with the error that had accumulated
    placement: dict[str, str] = field(default_factory=dict)
    fallback: set[str] = field(default_factory=set)
    unchecked: dict[int, Decision] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)
    outputs_explained: bool = False
    outputs_note: str = ""
    rounded_error: float = 0.0
    help: list[str] = field(default_factory=list)
    on_blame: Callable[[Blame], None] = lambda blame: None

    @property
    def live(self) -> list[int]:
        return [at for at in range(self.size) if at not in self.substituted]

    def blame(self, blame: Blame, victims: Iterable[int] = ()) -> None:
        self.blames.append(blame)
        self.on_blame(blame)
        self.substituted.update(blame.nodes)
        for victim in victims:
            self.victims.setdefault(victim, blame.nodes[0])

    def record(self, checks: Mapping[int, NodeCheck]) -> None:
        for at, check in checks.items():
            for tensor in check.tensors:
                self.first_seen.setdefault(tensor.name, tensor)
            if not check.pending:
                self.checks[at] = check

    def tolerated(self, but: Collection[int] = ()) -> list[int]:
        """The nodes that are allowed a difference, and pass it on."""
        return [
            at for at, check in sorted(self.checks.items()) if check.passes_on_difference and at not in but
        ]

    def substitute_tolerated(self, checks: Mapping[int, NodeCheck]) -> bool:
        """What a node is allowed to do differently would otherwise disturb all comparisons after it."""
        fresh = {at for at, check in checks.items() if check.passes_on_difference} - self.substituted
        for at in fresh:
            self.substitute(at, checks[at])
        return bool(fresh)

    def leave_unchecked(self, reason: Reason, nodes: Iterable[int] | None = None) -> None:
        """Those of `nodes`, by default all that are live, that have no verdict yet."""
        for at in self.live if nodes is None else nodes:
            if at not in self.checks or self.checks[at].mismatch:
                self.unchecked.setdefault(at, reason())

    def substitute(self, at: int, check: NodeCheck) -> None:
        self.record({at: check})
        self.substituted.add(at)

    def give_up(self, at: int, reason: Reason) -> None:
        self.unchecked[at] = reason()
        self.substituted.add(at)
