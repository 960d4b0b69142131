"""Steps from a variation towards the plainest and smallest node, the boldest first."""

from __future__ import annotations

from functools import partial

import numpy as np

from onnxdbg.sweep.variations import shapes, signature, spec, values
from onnxdbg.sweep.variations.shapes import Changes, Rng
from onnxdbg.sweep.variations.variation import Variation


def simplifications(parent: Variation, rng: Rng) -> Changes:
    """A step that lost the fault is not tried again under the same label."""
    yield from _plainer(parent, rng)
    yield from _smaller(parent, rng)


def _plainer(parent: Variation, rng: Rng) -> Changes:
    schema, tensors = parent.schema, list(parent.tensors())
    yield "static", partial(signature.with_symbols, parent, [slot for slot, _ in tensors], "")
    unusual = [(slot, operand) for slot, operand in tensors if operand.source != operand.usual_source]
    yield "usual sources", partial(_with_usual_sources, parent)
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
    if not values.is_signed(value.dtype) and not values.is_integer(value.dtype):
        return
    if is_data and not (np.abs(value.astype(np.float64)) < 2**24).all():
        yield (
            f"ordinary {slot}",
            partial(parent.with_operand, slot, value=values.draw(rng, value.shape, value.dtype)),
        )
    if slot == 0 and is_data and values.has_ties(value):
        apart = value + np.arange(value.size).reshape(value.shape) / 1024 * np.where(value < 0, -1, 1)
        yield "no ties", partial(parent.with_operand, slot, value=apart.astype(value.dtype))
    if not values.has_negative(value):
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
        if values.is_integer(operand.value.dtype) and parent.formal(slot).name not in ("axes", "axis"):
            limit = most if operand.role == "shape" else most - 1
            parent = parent.with_operand(slot, value=np.array(np.minimum(operand.value, limit)))
    return parent


def _reversed(parent: Variation) -> Variation:
    """Shrinking keeps the first elements, and the fault may be in the last."""
    for slot, operand in parent.tensors("data", "index"):
        parent = parent.with_operand(slot, value=np.array(np.flip(operand.value), operand.value.dtype))
    return parent


def _with_usual_sources(parent: Variation) -> Variation:
    for slot, operand in parent.tensors():
        parent = parent.with_operand(slot, source=operand.usual_source)
    return parent
