"""The order of variations: kinds take turns, each with its least tried change, so any prefix is broad."""

from __future__ import annotations

import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from onnxdbg.sweep.variations import seeds, shapes, signature, values
from onnxdbg.sweep.variations.shapes import Changes, Rng
from onnxdbg.sweep.variations.validation import Validator, ValidVariation, well_formed
from onnxdbg.sweep.variations.variation import Variation

Kind = Callable[[Variation, Rng], Changes]
# Attributes, sizes and numbers have the most to vary, and get two turns.
KINDS: list[Kind] = [
    values.negative,
    signature.sources,
    shapes.sizes,
    values.attributes,
    signature.dtypes,
    values.numbers,
    shapes.ranks,
    shapes.broadcasts,
    values.operands,
    signature.optional,
    signature.every_axis,
    signature.opsets,
    shapes.empty,
    signature.symbolic,
    shapes.zero_rank,
    values.attributes,
    shapes.sizes,
    values.numbers,
]
ATTEMPTS_IN_A_TURN = 8
MOST_IDLE_ROUNDS = 3
SEEDS_IN_A_ROUND = 3
COMMON_DTYPES = ("float32", "int64", "int32", "bool")


class Stream:
    """The same seed gives the same variations in the same order, whatever the targets make of them."""

    def __init__(self, op_type: str, nodes: Sequence[Variation], validator: Validator, seed: int) -> None:
        """`nodes` are the user's own; without any, it starts from the operator's node tests."""
        self.op_type, self.nodes, self.validator = op_type, nodes, validator
        self.rng = np.random.default_rng([seed, zlib.crc32(op_type.encode())])
        self.roots: list[Variation] = []
        self.parents: list[Variation] = []
        self.given: set[ValidVariation] = set()
        self.tried: Counter[tuple[Kind, str]] = Counter()
        self.misses: Counter[Kind] = Counter()
        self.exhausted = False

    def __iter__(self) -> Iterator[ValidVariation]:
        fresh, idle = self._seeds(), 0
        for round_number in itertools.count():
            before = len(self.given)
            yield from itertools.islice(fresh, SEEDS_IN_A_ROUND)
            for kind in KINDS if self.roots else ():
                # A kind that this operator has no use for is tried ever less often.
                if round_number % (1 + self.misses[kind] // 2) == 0 and (child := self._turn(kind)):
                    yield child
            idle = 0 if len(self.given) > before else idle + 1
            if idle > MOST_IDLE_ROUNDS:
                self.exhausted = True
                return

    def _seeds(self) -> Iterator[ValidVariation]:
        groups = (
            (self.nodes, True),
            (seeds.from_node_tests(self.op_type), False),
            (seeds.from_schema(self.op_type, self.rng), False),
        )
        for group, is_users in groups:
            for seed in _most_different_first(list(group)):
                small = usual = seeds.prepared(seed, self.validator, self.rng, keep_opset=is_users)
                for change in (seeds.widened,) if is_users else (seeds.widened, seeds.as_exported):
                    usual = usual and (
                        self.validator.validate(partial(change, usual.variation, self.rng)) or usual
                    )
                for found in (small, usual):
                    if found and found not in self.given:
                        self.given.add(found)
                        self.roots.append(found.variation)
                        yield found
            if self.roots:
                return

    def _turn(self, kind: Kind) -> ValidVariation | None:
        for _ in range(ATTEMPTS_IN_A_TURN):
            parent = self._parent()
            changes = list(well_formed(kind(parent, self.rng)))
            if not changes:
                continue
            rank = [self.tried[kind, label] + self.rng.random() for label, _ in changes]
            label, change = changes[int(np.argmin(rank))]
            child = self.validator.validate(change)
            if child is None or child in self.given:
                self.tried[kind, label] += 1
                continue
            self.tried[kind, label] += 3
            self.misses[kind] = 0
            if _is_ordinary(child.variation):
                self.parents.append(child.variation)
            child = self._with_second_change(child, kind)
            self.given.add(child)
            return child
        self.misses[kind] += 1
        return None

    def _parent(self) -> Variation:
        pool = self.parents if self.parents and self.rng.random() < 0.5 else self.roots
        first, second = (pool[index] for index in self.rng.integers(len(pool), size=2))
        return first if _is_ordinary(first) else second

    def _with_second_change(self, child: ValidVariation, kind: Kind) -> ValidVariation:
        """Many faults need two things at once, and the second is mostly signed data or constants."""
        if kind is not values.numbers and self.rng.random() < 0.5:
            child = self._if_valid(partial(values.redrawn, child.variation, self.rng), child)
        slots, chance = child.variation.slots(), self.rng.random()
        if kind not in (signature.sources, signature.symbolic) and chance < 0.35:
            constant = slots if chance < 0.17 else slots[1:]
            child = self._if_valid(partial(child.variation.with_source, constant, "initializer"), child)
        return child

    def _if_valid(self, change: Callable[[], Variation], otherwise: ValidVariation) -> ValidVariation:
        found = self.validator.validate(change)
        return found if found and found not in self.given else otherwise


def _is_ordinary(variation: Variation) -> bool:
    """The children of anything else would mostly repeat its refusal."""
    return variation.size < 2000 and all(
        operand.value.size
        and operand.value.dtype.name in COMMON_DTYPES
        and not operand.symbolic
        and (operand.constant if operand.role == "shape" else slot > 0 or operand.source == "input")
        for slot, operand in variation.tensors()
    )


def _most_different_first(candidates: list[Variation]) -> Iterator[Variation]:
    """Each next seed is the one that brings the most attribute values and operands not yet seen."""

    def features(seed: Variation) -> set[object]:
        operands = {(slot, operand.value.ndim, operand.value.dtype.kind) for slot, operand in seed.tensors()}
        return {
            *operands,
            *((name, repr(value)[:40]) for name, value in seed.attributes.items()),
            seed.outputs,
        }

    left = {seed: features(seed) for seed in candidates}
    seen: set[object] = set()
    while left:
        best = max(left, key=lambda seed: len(left[seed] - seen) + 2 * _is_ordinary(seed))
        seen |= left.pop(best)
        yield best
