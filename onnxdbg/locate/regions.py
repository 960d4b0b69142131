"""Nodes that cannot be watched alone: exposing them makes the target fail, or moves them to the CPU."""

from __future__ import annotations

from collections.abc import Sequence

from onnxdbg.graph.twins import twins
from onnxdbg.locate import roles
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.evidence import labels
from onnxdbg.locate.hidden import settle_group
from onnxdbg.locate.judge import Ruling
from onnxdbg.locate.ledger import Ledger
from onnxdbg.locate.shrink import grow
from onnxdbg.locate.symptom import largest_error, symptom

MOST_NEIGHBOURS = 63
MOST_MISSES = 8


class Regions:
    """Compares each such node inside the smallest region that runs as it does in the user's model."""

    def __init__(self, bench: Bench, ledger: Ledger) -> None:
        self.bench = bench
        self.graph = bench.graph
        self.ledger = ledger
        self.found: dict[tuple[str, ...], list[list[int]]] = {}  # by their operators
        self.rulings: dict[int, Ruling] = {}
        self._misses = 0

    def check(self, strays: Sequence[int]) -> bool:
        """Whether some node was retired."""
        retired = len(self.ledger.retired)
        # A node that was merely tolerated or cleared may still be needed to keep its neighbour in place.
        blamed = {at for blame in self.ledger.blames for at in blame.nodes}
        live = [at for at in range(len(self.graph)) if at not in blamed and at not in self.bench.random]
        for at in strays:
            if at in self.rulings or at in self.ledger.retired or at in self.ledger.unchecked:
                continue
            self.bench.lab.tell(f"finding the region around {self.graph.label(at)}")
            region = self._find(at, live)
            if region is None:
                self.ledger.unchecked[at] = (
                    "the target runs it only as part of a larger graph, with its output hidden"
                )
                continue
            self._compare(region, [other for other in strays if other in region])
            for repeat in twins(self.graph, region, live):
                twin = sorted(repeat.values())
                if repeat[at] in strays and repeat[at] not in self.rulings and self._holds(repeat[at], twin):
                    self._compare(twin, [other for other in strays if other in twin])
        return len(self.ledger.retired) > retired

    def point_at_costliest(self, whole: Trial) -> None:
        """Note the kind of region that causes most of the final error, if one does."""
        error = largest_error(self.bench, whole)
        for ops, regions in self.found.items():
            inner = [name for region in regions for name in self.graph.all_writes(region)]
            unfused = self.bench.run(whole.nodes, inner) if error else None
            if (
                unfused
                and not unfused.failure
                and (rest := largest_error(self.bench, unfused, whole.values)) < error / 2
            ):
                first, last = (self.graph.names[regions[0][end]] for end in (0, -1))
                repeated = f", and in {len(regions) - 1} more places" if len(regions) > 1 else ""
                self.bench.lab.note(
                    f"The largest source of the final error is the fused {_pattern_name(ops)} from {first} to "
                    f"{last}{repeated}: kept from fusing, the error falls from {error:.2g} to {rest:.2g}."
                )

    def _find(self, at: int, live: Sequence[int]) -> list[int] | None:
        if self._misses >= MOST_MISSES:
            return None
        region = grow(self.graph, at, live, lambda nodes: self._holds(at, nodes), MOST_NEIGHBOURS)
        self._misses += region is None
        return region

    def _holds(self, at: int, nodes: Sequence[int]) -> bool:
        trial = self.bench.run(nodes)
        if trial.failure or self.graph.names[at] in trial.outcome.fallback:
            return False
        return not set(trial.values).isdisjoint(
            self.graph.all_writes([at, *roles.downstream(self.graph, [at], nodes)])
        )

    def _compare(self, region: list[int], strays: Sequence[int]) -> None:
        trial = self.bench.run(region)
        if symptom(self.bench, trial):
            settle_group(self.bench, self.ledger, trial)
        if len(region) > 1:
            self.found.setdefault(tuple(self.graph.ops[at] for at in region), []).append(region)
        error = largest_error(self.bench, trial)
        reason = f"compared inside the fused region {labels(self.bench, region, 9)}, whose own error is {error:.2g}"
        for at in set(strays) - self.ledger.retired:
            self.rulings[at] = Ruling("match", reason)


def _pattern_name(ops: tuple[str, ...]) -> str:
    spelled = "+".join(ops)
    return f"GELU ({spelled})" if "Erf" in ops and "Mul" in ops else spelled
