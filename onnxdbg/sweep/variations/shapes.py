"""Changes of size and rank. Which dimensions belong together is guessed; validation drops the wrong guesses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from onnxdbg.sweep.variations import arrays
from onnxdbg.sweep.variations.variation import Variation

Rng = np.random.Generator
# A label, by which untried changes are put first, and a function that makes the change.
Changes = Iterator[tuple[str, Callable[[], Variation]]]
Place = tuple[int, int]  # an operand's position and one of its axes
MOST_RANK = 5


def sizes(parent: Variation, rng: Rng) -> Changes:
    """Sizes that do not divide, sizes of one, and equal sizes, at which a wrong axis raises no error."""
    yield from _resizings(
        parent, rng, lambda size: {"larger": size + 1, "odd": size * 2 + 1 + 2 * (size == 1)}
    )
    yield from _resizings(
        parent, rng, lambda size: {"smaller": max(1, size - 1), "one": 1, "twice": size * 2}
    )
    rank = len(parent.shape)
    yield "all equal", partial(_main_shape, parent, rng, (3,) * rank)
    yield "all different", partial(_main_shape, parent, rng, tuple(rng.permutation(max(rank, 4))[:rank] + 2))
    yield "long", partial(_main_shape, parent, rng, (*parent.shape[:-1], 37))


def empty(parent: Variation, rng: Rng) -> Changes:
    yield from _resizings(parent, rng, lambda size: {"empty": 0})
    for slot, operand in parent.tensors("shape"):
        if operand.value.ndim == 1:
            yield f"empty {slot}", partial(parent.with_operand, slot, value=operand.value[:0])


def zero_rank(parent: Variation, rng: Rng) -> Changes:
    yield "all", partial(with_rank, parent, rng, 0)
    for slot in parent.slots():
        yield f"only {slot}", partial(with_shapes, parent, rng, {slot: ()})


def ranks(parent: Variation, rng: Rng) -> Changes:
    rank = len(parent.shape)
    for other in range(1, MOST_RANK + 1):
        if other != rank:
            yield f"rank {other}", partial(with_rank, parent, rng, other)
    for slot, operand in parent.tensors():
        shape = operand.value.shape
        options = {"one": (1,)} | (
            {} if operand.role == "shape" else {"lower": shape[1:], "higher": (2, *shape)}
        )
        for label, new in options.items():
            if new != shape:
                yield f"{label} {slot}", partial(with_shapes, parent, rng, {slot: new})


def broadcasts(parent: Variation, rng: Rng) -> Changes:
    """One operand broadcast against the others, in their present shape and in new ones."""
    slots = parent.slots("data")
    fresh = tuple(rng.permutation(4)[: rng.integers(2, 5)] + 2)
    whole = {"present": parent.shape, "unequal": fresh, "equal": (3,) * len(fresh), "image": (2, 3, 4, 3)}
    for name, full in whole.items():
        tail = full[rng.integers(len(full) + 1) :]
        patterns = {
            "last axis": full[-1:],
            "channel": (*full[1:2], *[1] * (len(full) - 2)),
            "tail": tuple(size if rng.random() < 0.7 else 1 for size in tail),
            "ones": tuple(size if rng.random() < 0.5 else 1 for size in full),
        }
        others = {} if name == "present" else dict.fromkeys(slots, full)
        for slot in slots if len(slots) > 1 else ():
            for label, shape in patterns.items():
                yield f"{name} {label} {slot}", partial(with_shapes, parent, rng, {**others, slot: shape})


def places(parent: Variation) -> dict[int, list[Place]]:
    """Every dimension of the operands, by size."""
    found: dict[int, list[Place]] = {}
    for slot, operand in parent.tensors("data", "index"):
        for axis, size in enumerate(operand.value.shape):
            found.setdefault(size, []).append((slot, axis))
    return found


def resizings(parent: Variation, rng: Rng, old: int, new: int, group: list[Place]) -> Changes:
    """Ways to change dimensions of one size, from all of them together to each alone."""
    yield "everywhere", partial(_substituted, parent, rng, old, new, group)
    yield "together", partial(resized, parent, rng, dict.fromkeys(group, new))
    if len(group) > 1:
        for axis in sorted({axis for _, axis in group}):
            aligned = {place: new for place in group if place[1] == axis}
            yield f"axis {axis}", partial(resized, parent, rng, aligned)
        for place in group:
            yield f"only {place}", partial(resized, parent, rng, {place: new})


def resized(parent: Variation, rng: Rng, new_sizes: dict[Place, int]) -> Variation:
    shapes = {
        slot: tuple(new_sizes.get((slot, axis), size) for axis, size in enumerate(operand.value.shape))
        for slot, operand in parent.tensors("data", "index")
    }
    return with_shapes(parent, rng, shapes)


def with_shapes(parent: Variation, rng: Rng, shapes: dict[int, tuple[int, ...]]) -> Variation:
    child = parent
    for slot, operand in parent.tensors():
        if shapes.get(slot, operand.value.shape) != operand.value.shape:
            child = child.with_operand(slot, value=arrays.reshaped(rng, operand.value, shapes[slot]))
    for old, new in zip(parent.shape, child.shape, strict=False):
        for slot, operand in child.tensors("index"):
            if new < old and operand.value.max(initial=0) < old:
                child = child.with_operand(slot, value=arrays.wrapped(operand.value, new))
    return child


def with_rank(parent: Variation, rng: Rng, rank: int) -> Variation:
    """Add or drop last axes, in the operands of the main rank and in the lists that have an item for each."""
    old = len(parent.shape)
    added = tuple(rng.integers(2, 4, max(0, rank - old)).tolist())
    same = [(slot, op.value.shape) for slot, op in parent.tensors("data", "index") if op.value.ndim == old]
    child = with_shapes(parent, rng, {slot: (*shape, *added)[:rank] for slot, shape in same})

    def follow(name: str, items: list[Any]) -> list[Any]:
        if name == "perm":
            return [axis for axis in [*items, *range(old, rank)] if axis < rank]
        if name == "axes":
            return [axis for axis in items if -rank <= axis < rank]
        halves = [items[: len(items) // 2], items[len(items) // 2 :]] if name == "pads" else [items]
        if len(halves[0]) not in (old, old - 2):
            return items
        length = max(0, len(halves[0]) + rank - old)
        return [item for half in halves for item in (half + half[-1:] * rank)[:length]]

    child = _with_lists(child, follow)
    axis = child.attributes.get("axis")
    if axis is not None and rank and not -rank <= axis < rank:
        return child.with_attribute("axis", rank - 1 if axis > 0 else -rank)
    return child


def _resizings(parent: Variation, rng: Rng, targets: Callable[[int], dict[str, int]]) -> Changes:
    for old, group in places(parent).items():
        for label, new in targets(old).items():
            if new != old:
                for how, change in resizings(parent, rng, old, new, group):
                    yield f"{label} {how}", change
                some = {place: new for place in group if rng.random() < 0.5}
                yield f"{label} some", partial(resized, parent, rng, some)


def _main_shape(parent: Variation, rng: Rng, shape: tuple[int, ...]) -> Variation:
    """Give the first operand this shape, and let the sizes that others share with it follow."""
    shapes = {}
    for slot, operand in parent.tensors("data", "index"):
        own = operand.value.shape
        aligned = list(zip(reversed(own), reversed(parent.shape), reversed(shape), strict=False))
        tail = [int(new) if size == old else size for size, old, new in reversed(aligned)]
        shapes[slot] = (*own[: len(own) - len(tail)], *tail)
    return with_shapes(parent, rng, shapes)


def _substituted(parent: Variation, rng: Rng, old: int, new: int, group: list[Place]) -> Variation:
    """Change a size in the attributes and shape operands that repeat it, too."""
    child = resized(parent, rng, dict.fromkeys(group, new))
    if old < 2:
        return child
    for name, value in child.attributes.items():
        if isinstance(value, int) and value == old and "axis" not in name and name != "to":
            child = child.with_attribute(name, new)

    def follow(name: str, items: list[Any]) -> list[Any]:
        return items if name in ("axes", "perm") else [new if item == old else item for item in items]

    return _with_lists(child, follow)


def _with_lists(parent: Variation, change: Callable[[str, list[Any]], list[Any]]) -> Variation:
    child = parent
    for name, value in parent.attributes.items():
        if isinstance(value, list) and value and isinstance(value[0], int):
            child = child.with_attribute(name, change(name, value))
    for slot, operand in parent.tensors("shape"):
        if operand.value.ndim == 1:
            items = change(parent.formal(slot).name, operand.value.tolist())
            child = child.with_operand(slot, value=np.array(items, operand.value.dtype))
    return child
