"""From many diverged variations to a few distinct faults, each with its smallest example.

Cases with one symptom are taken from the plainest up. Each is reduced while the symptom lasts; what it then
still has of the unusual is the fault's trigger, and accounts for every other case that has all of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from onnxdbg.present.table import OUTCOMES, outcome_of
from onnxdbg.sweep.cases import CaseRequest, DistinctFault, SweepCase
from onnxdbg.sweep.scheduler import Task
from onnxdbg.sweep.variations import arrays, shapes, signature, spec
from onnxdbg.sweep.variations.shapes import Changes, Rng
from onnxdbg.sweep.variations.traits import readable, traits
from onnxdbg.sweep.variations.validation import Validator, ValidVariation, well_formed
from onnxdbg.sweep.variations.variation import Variation

MOST_RUNS_FOR_A_REDUCTION = 40


@dataclass(frozen=True, eq=False)
class Divergence:
    valid: ValidVariation
    case: SweepCase
    column: int
    symptom: str

    @property
    def outcome(self) -> str:
        return outcome_of(self.case.findings[self.case.symptoms.index(self.symptom)])

    @property
    def traits(self) -> set[str]:
        return traits(self.valid.variation)


@dataclass(eq=False)
class Cluster:
    smallest: Divergence
    members: list[Divergence] = field(default_factory=list)
    minimal: bool = False


class Triage:
    def __init__(
        self, divergences: Iterable[Divergence], validator: Validator, seed: int, tick: Callable[[], None]
    ) -> None:
        self.validator, self.seed, self.tick = validator, seed, tick
        self.unexplained: dict[tuple[int, str, str], list[Divergence]] = {}
        self.clusters: dict[tuple[int, str, str], list[Cluster]] = {}
        self.known: dict[tuple[ValidVariation, int], SweepCase] = {}
        self.names: dict[ValidVariation, str] = {}
        for divergence in sorted(divergences, key=_plainness):
            key = divergence.column, divergence.case.op_type, divergence.symptom
            self.unexplained.setdefault(key, []).append(divergence)
            self.known[divergence.valid, divergence.column] = divergence.case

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
            for divergence in left:
                home = next((c for c in clusters if c.smallest.traits <= divergence.traits), None)
                if (home := home or next((c for c in clusters if not c.minimal), None)) is None:
                    clusters.append(home := Cluster(divergence))
                home.members.append(divergence)
        for cluster in self._ordered():
            valid = cluster.smallest.valid
            if valid not in self.names:
                op_type = valid.variation.op_type
                number = sum(other.variation.op_type == op_type for other in self.names) + 1
                self.names[valid] = f"{op_type}_example_{number}"
        self.known = {
            (valid, column): replace(case, name=self.names[valid])
            for (valid, column), case in self.known.items()
            if valid in self.names
        }

    def cross_checks(self, columns: Iterable[int]) -> Iterator[Task]:
        """Each example on the other targets too, so that the table compares them."""
        for valid in self.names:
            yield from (self._run(valid, column) for column in columns if (valid, column) not in self.known)

    def examples(self) -> list[SweepCase]:
        return [self.known[key] for key in sorted(self.known, key=lambda key: (self.names[key[0]], key[1]))]

    def faults(self) -> list[DistinctFault]:
        faults = []
        for cluster in self._ordered():
            smallest = cluster.smallest
            example = self.known[smallest.valid, smallest.column]
            finding = example.findings[example.symptoms.index(smallest.symptom)]
            names = [member.case.name for member in cluster.members]
            faults.append(DistinctFault(example, finding, readable(smallest.traits), names, cluster.minimal))
        return faults

    def _explain(self, left: list[Divergence], clusters: list[Cluster]) -> Task:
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
            for label, change in well_formed(_simplifications(cluster.smallest.valid.variation, rng)):
                valid = None if label in failed else self.validator.validate(change)
                if valid is None or valid is cluster.smallest.valid:
                    continue
                if (valid, column) not in self.known:
                    yield from self._run(valid, column)
                runs += 1
                if cluster.smallest.symptom in self.known[valid, column].symptoms:
                    cluster.smallest = replace(cluster.smallest, valid=valid, case=self.known[valid, column])
                    break
                failed.add(label)
            else:
                break
        cluster.minimal = True

    def _run(self, valid: ValidVariation, column: int) -> Task:
        self.known[valid, column] = yield request_for(self.names.get(valid, ""), valid), column
        self.tick()

    def _ordered(self) -> list[Cluster]:
        clusters = [cluster for group in self.clusters.values() for cluster in group]
        return sorted(
            clusters,
            key=lambda c: (OUTCOMES.index(c.smallest.outcome), c.smallest.case.op_type, c.smallest.column),
        )


def request_for(name: str, valid: ValidVariation) -> CaseRequest:
    return CaseRequest(name, valid.variation.op_type, valid.model, valid.inputs, str(valid.variation))


def _plainness(divergence: Divergence) -> tuple[int, int, str, int]:
    return len(divergence.traits), divergence.valid.variation.size, divergence.case.name, divergence.column


def _simplifications(parent: Variation, rng: Rng) -> Changes:
    """Steps towards the plainest and smallest node, the boldest first.

    One that lost the fault is not tried again under the same label.
    """
    yield from _plainer(parent, rng)
    yield from _smaller(parent, rng)


def _plainer(parent: Variation, rng: Rng) -> Changes:
    schema, tensors = parent.schema, list(parent.tensors())
    yield "static", partial(signature.with_symbols, parent, parent.slots(), "")
    unusual = [(slot, operand) for slot, operand in tensors if operand.source != operand.usual_source]
    yield "usual sources", parent.with_usual_sources
    for slot, operand in unusual:
        yield f"source {slot}", partial(parent.with_operand, slot, source=operand.usual_source)
        if operand.source in ("Constant", "Shape"):
            yield f"initializer {slot}", partial(parent.with_operand, slot, source="initializer")
    if parent.opset != parent.usual_opset:
        yield "opset", partial(signature.with_opset, parent, parent.usual_opset)
    for constraint, slot in signature.constraints(parent).items():
        for dtype in signature.usual_dtypes_of(parent, slot):
            if dtype == dict(tensors)[slot].value.dtype:
                break
            yield f"{constraint} {dtype}", partial(signature.with_dtype, parent, rng, constraint, dtype)
    yield from signature.omissions(parent)
    for name, value in parent.attributes.items():
        if not schema.attributes[name].required:
            yield f"no {name}", partial(parent.with_attribute, name, None)
        if isinstance(value, int) and value < 0 and spec.may_be_negative(schema, name):
            yield f"positive {name}", partial(parent.with_attribute, name, max(0, value + len(parent.shape)))
    for slot, operand in tensors:
        yield from _plainer_numbers(parent, rng, slot, operand.value, operand.role == "data")
    if group := shapes.places(parent).get(0):
        yield "not empty", partial(shapes.resized, parent, rng, dict.fromkeys(group, 2))
    if tensors and not parent.shape:
        yield "not zero-rank", partial(shapes.with_rank, parent, rng, 1)


def _plainer_numbers(parent: Variation, rng: Rng, slot: int, value: np.ndarray, is_data: bool) -> Changes:
    if not arrays.is_signed(value.dtype) and not arrays.is_integer(value.dtype):
        return
    if is_data and not (np.abs(value.astype(np.float64)) < 2**24).all():
        yield (
            f"ordinary {slot}",
            partial(parent.with_operand, slot, value=arrays.draw(rng, value.shape, value.dtype)),
        )
    if slot == 0 and is_data and arrays.has_ties(value):
        apart = value + np.arange(value.size).reshape(value.shape) / 1024 * np.where(value < 0, -1, 1)
        yield "no ties", partial(parent.with_operand, slot, value=apart.astype(value.dtype))
    if not arrays.has_negative(value):
        return
    if is_data:
        yield f"positive {slot}", partial(parent.with_operand, slot, value=np.array(np.abs(value)))
        return
    # The first size that gives a valid node is nearly always the one that the index counts back from.
    axis = parent.attributes.get("axis", 0)
    counts_axes = parent.formal(slot).name in ("axes", "axis")
    sizes = [len(parent.shape)] if counts_axes else [*parent.shape[axis:][:1], *sorted(parent.shape)]
    for size in sizes:
        positive = np.where(value < 0, np.maximum(0, value.astype(np.int64) + size), value).astype(
            value.dtype
        )
        yield f"positive {slot}", partial(parent.with_operand, slot, value=positive)


def _smaller(parent: Variation, rng: Rng) -> Changes:
    rank = len(parent.shape)
    for most in (2, 3):
        yield f"counts to {most}", partial(_with_lower_counts, parent, most)
    for lower in range(1, rank):
        yield f"rank {lower}", partial(shapes.with_rank, parent, rng, lower)
    for old, group in sorted(shapes.places(parent).items(), reverse=True):
        for new in sorted({2, 3, old // 2 + 1} & set(range(2, old))):
            for end, start in enumerate((parent, _reversed(parent))):
                for _, change in shapes.resizings(start, rng, old, new, group):
                    yield f"size {old} to {new} from {end}", change


def _with_lower_counts(parent: Variation, most: int) -> Variation:
    for slot, operand in parent.tensors("shape", "index"):
        if arrays.is_integer(operand.value.dtype) and parent.formal(slot).name not in ("axes", "axis"):
            limit = most if operand.role == "shape" else most - 1
            parent = parent.with_operand(slot, value=np.array(np.minimum(operand.value, limit)))
    return parent


def _reversed(parent: Variation) -> Variation:
    """Shrinking keeps the first elements, and the fault may be in the last."""
    for slot, operand in parent.tensors("data", "index"):
        parent = parent.with_operand(slot, value=np.array(np.flip(operand.value), operand.value.dtype))
    return parent
