"""From many diverged variations to a few distinct faults, each with its smallest example.

Cases with one symptom are taken from the plainest up. Each is reduced while the symptom lasts; what it then
still has of the unusual is the fault's trigger, and accounts for every other case that has all of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from onnxdbg.sweep.bench import Task
from onnxdbg.sweep.cases import OUTCOMES, Case, Fault, Specimen, outcome_of
from onnxdbg.sweep.variations.simpler import simplifications
from onnxdbg.sweep.variations.traits import readable, traits
from onnxdbg.sweep.variations.vetting import Vetted, Vetter, well_formed

MOST_RUNS_FOR_A_REDUCTION = 40


@dataclass(frozen=True, eq=False)
class Suspect:
    vetted: Vetted
    case: Case
    column: int
    symptom: str

    @property
    def outcome(self) -> str:
        return outcome_of(self.case.findings[self.case.symptoms.index(self.symptom)])

    @property
    def traits(self) -> set[str]:
        return traits(self.vetted.variation)


@dataclass(eq=False)
class Cluster:
    smallest: Suspect
    members: list[Suspect] = field(default_factory=list)
    minimal: bool = False


class Triage:
    def __init__(
        self, suspects: Iterable[Suspect], vetter: Vetter, seed: int, tick: Callable[[], None]
    ) -> None:
        self.vetter, self.seed, self.tick = vetter, seed, tick
        self.unexplained: dict[tuple[int, str, str], list[Suspect]] = {}
        self.clusters: dict[tuple[int, str, str], list[Cluster]] = {}
        self.known: dict[tuple[Vetted, int], Case] = {}
        self.names: dict[Vetted, str] = {}
        for suspect in sorted(suspects, key=_plainness):
            key = suspect.column, suspect.case.op_type, suspect.symptom
            self.unexplained.setdefault(key, []).append(suspect)
            self.known[suspect.vetted, suspect.column] = suspect.case

    def reductions(self) -> Iterator[Task]:
        """Silently wrong results get the time first."""
        for key in sorted(self.unexplained, key=lambda key: OUTCOMES.index(self.unexplained[key][0].outcome)):
            yield self._explain(self.unexplained[key], self.clusters.setdefault(key, []))

    def settle(self) -> None:
        """What the budget left unreduced joins a fault that may account for it, or else stands as one."""
        for key, left in self.unexplained.items():
            clusters = self.clusters.setdefault(key, [])
            if len(clusters) > 1 and not clusters[-1].minimal:  # its reduction was cut short
                half_done = clusters.pop()
                left.insert(0, replace(half_done.smallest, case=half_done.members[0].case))
            for suspect in left:
                home = next((c for c in clusters if c.smallest.traits <= suspect.traits), None)
                if (home := home or next((c for c in clusters if not c.minimal), None)) is None:
                    clusters.append(home := Cluster(suspect))
                home.members.append(suspect)
        for cluster in self._ordered():
            vetted = cluster.smallest.vetted
            if vetted not in self.names:
                op_type = vetted.variation.op_type
                number = sum(other.variation.op_type == op_type for other in self.names) + 1
                self.names[vetted] = f"{op_type}_example_{number}"
        self.known = {
            (vetted, column): replace(case, name=self.names[vetted])
            for (vetted, column), case in self.known.items()
            if vetted in self.names
        }

    def cross_checks(self, columns: Iterable[int]) -> Iterator[Task]:
        """Each example on the other targets too, so that the table compares them."""
        for vetted in self.names:
            yield from (self._run(vetted, column) for column in columns if (vetted, column) not in self.known)

    def examples(self) -> list[Case]:
        return [self.known[key] for key in sorted(self.known, key=lambda key: (self.names[key[0]], key[1]))]

    def faults(self) -> list[Fault]:
        faults = []
        for cluster in self._ordered():
            smallest = cluster.smallest
            example = self.known[smallest.vetted, smallest.column]
            finding = example.findings[example.symptoms.index(smallest.symptom)]
            names = [member.case.name for member in cluster.members]
            faults.append(Fault(example, finding, readable(smallest.traits), names, cluster.minimal))
        return faults

    def _explain(self, left: list[Suspect], clusters: list[Cluster]) -> Task:
        while left:
            cluster = Cluster(left[0], [left.pop(0)])
            clusters.append(cluster)
            yield from self._reduce(cluster)
            trigger = cluster.smallest.traits
            if same := next((other for other in clusters[:-1] if other.smallest.traits <= trigger), None):
                same.members += clusters.pop().members
                continue
            for narrower in [other for other in clusters[:-1] if trigger < other.smallest.traits]:
                cluster.members += narrower.members
                clusters.remove(narrower)
            # A refusal's message already tells it apart from others.
            repeats = [each for each in left if each.outcome == "refused" or trigger <= each.traits]
            cluster.members += repeats
            left[:] = [each for each in left if each not in repeats]

    def _reduce(self, cluster: Cluster) -> Task:
        rng, column = np.random.default_rng(self.seed), cluster.smallest.column
        failed: set[str] = set()
        runs = 0
        while runs < MOST_RUNS_FOR_A_REDUCTION:
            for label, change in well_formed(simplifications(cluster.smallest.vetted.variation, rng)):
                vetted = None if label in failed else self.vetter.vet(change)
                if vetted is None or vetted is cluster.smallest.vetted:
                    continue
                if (vetted, column) not in self.known:
                    yield from self._run(vetted, column)
                runs += 1
                if cluster.smallest.symptom in self.known[vetted, column].symptoms:
                    cluster.smallest = replace(
                        cluster.smallest, vetted=vetted, case=self.known[vetted, column]
                    )
                    break
                failed.add(label)
            else:
                break
        cluster.minimal = True

    def _run(self, vetted: Vetted, column: int) -> Task:
        self.known[vetted, column] = yield specimen_of(self.names.get(vetted, ""), vetted), column
        self.tick()

    def _ordered(self) -> list[Cluster]:
        clusters = [cluster for group in self.clusters.values() for cluster in group]
        return sorted(
            clusters,
            key=lambda c: (OUTCOMES.index(c.smallest.outcome), c.smallest.case.op_type, c.smallest.column),
        )


def specimen_of(name: str, vetted: Vetted) -> Specimen:
    return Specimen(name, vetted.variation.op_type, vetted.model, vetted.inputs, str(vetted.variation))


def _plainness(suspect: Suspect) -> tuple[int, int, str, int]:
    return len(suspect.traits), suspect.vetted.variation.size, suspect.case.name, suspect.column
