"""Changes of values: of attributes, of the operands that act like them (axes, counts, indices), and of data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from onnxdbg.sweep.variations import arrays, signature, spec
from onnxdbg.sweep.variations.shapes import Changes, Rng, resized
from onnxdbg.sweep.variations.variation import Variation, attribute_text, names_a_dtype

PLAIN_DTYPES = [
    np.dtype(name) for name in ("f4", "f8", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "bool")
]
MOST_LIST_ITEMS = 12
Options = Iterator[tuple[str, Any]]

Transform = Callable[[np.ndarray], np.ndarray]


def attributes(parent: Variation, rng: Rng) -> Changes:
    schema = parent.schema
    for name, declared in sorted(schema.attributes.items()):
        current = parent.attributes.get(name)
        if current is not None and not declared.required:
            yield f"no {name}", partial(parent.with_attribute, name, None)
        for label, value in _attribute_options(parent, rng, name):
            if value != current:
                yield f"{name} {label}", partial(_set, parent, name, value)
        counts = declared.type == OpSchema.AttrType.INT and not spec.is_closed_set(schema, name)
        if counts and "axis" not in name and not names_a_dtype(name):
            for factor in (2, 3):
                yield f"{name} times {factor}", partial(_multiplied, parent, rng, name, factor)


def operands(parent: Variation, rng: Rng) -> Changes:
    for slot, operand in parent.tensors("shape", "index"):
        name, value = parent.formal(slot).name, operand.value
        if value.ndim <= 1 and value.size <= MOST_LIST_ITEMS and value.dtype.kind in "if":
            items = value.ravel().tolist()
            edits = (
                _integer_lists(parent, rng, name, items) if value.dtype.kind == "i" else _scales(rng, items)
            )
            for label, new in edits:
                if value.ndim or len(new) == 1:
                    yield f"{name} {label}", partial(_with_items, parent, slot, value, new)
        if operand.role == "index":
            for size in sorted(set(parent.shape) - {0}):
                drawn = np.array(rng.integers(0, size, value.shape)).astype(value.dtype)
                yield f"{name} drawn", partial(parent.with_operand, slot, value=drawn)
                yield f"{name} last", partial(parent.with_operand, slot, value=np.full_like(value, size - 1))


def negative(parent: Variation, rng: Rng) -> Changes:
    """Axes and indices that count from the end."""
    schema, rank = parent.schema, len(parent.shape)
    for name, declared in sorted(schema.attributes.items()):
        if not spec.may_be_negative(schema, name) or names_a_dtype(name):
            continue
        if declared.type == OpSchema.AttrType.INT and not spec.is_closed_set(schema, name):
            for value in range(-rank - 1, 0):
                yield f"{name} {value}", partial(parent.with_attribute, name, value)
        elif declared.type == OpSchema.AttrType.INTS and name in parent.attributes:
            for label, array in _from_the_end(parent, rng, np.array(parent.attributes[name], np.int64)):
                yield f"{name} {label}", partial(parent.with_attribute, name, array.tolist())
    for slot, operand in parent.tensors("index", "shape"):
        name = parent.formal(slot).name
        if spec.may_be_negative(schema, name) and arrays.is_signed(operand.value.dtype):
            for label, array in _from_the_end(parent, rng, operand.value):
                yield f"{name} {label}", partial(parent.with_operand, slot, value=array)


def _from_the_end(parent: Variation, rng: Rng, array: np.ndarray) -> Options:
    rank = len(parent.shape)
    some = rng.random(array.shape) < 0.5
    for size in sorted({rank, rank + array.size, *parent.shape} - {0}):
        if array.max(initial=0) < size:
            yield "all", np.where(array < 0, array, array - size).astype(array.dtype)
            yield "some", np.where((array < 0) | some, array, array - size).astype(array.dtype)
    yield "-1", np.where(some | (array.size == 1), -1, array).astype(array.dtype)
    yield "negated", np.array(-array)


def _attribute_options(parent: Variation, rng: Rng, name: str) -> Options:
    schema, kinds = parent.schema, OpSchema.AttrType
    kind, usual = schema.attributes[name].type, spec.default(schema, name)
    current = parent.attributes.get(name, usual)
    tested = spec.tested_values(parent.op_type, name)
    found: list[Any] = [] if kind == kinds.GRAPH else [*tested[:MOST_LIST_ITEMS], usual]
    if kind == kinds.INT and names_a_dtype(name):
        found += [helper.np_dtype_to_tensor_dtype(dtype) for dtype in PLAIN_DTYPES]
    elif kind == kinds.INT and spec.is_closed_set(schema, name):
        found += [0, 1]
    elif kind == kinds.INT:
        found += [*range(max(4, len(parent.shape) + 2)), (current or 0) + 1]
    elif kind == kinds.FLOAT:
        found += [(current or 1.0) * factor for factor in (0.5, 3.0)]
        found += [1.0, 1.75, -0.5, 0.0] if name in ("alpha", "beta") else [0.25]
    elif kind == kinds.STRING:
        found += spec.choices(schema, name)
    elif kind == kinds.TENSOR and current is not None:
        array = numpy_helper.to_array(current)
        found += [numpy_helper.from_array(arrays.draw(rng, array.shape, dtype)) for dtype in PLAIN_DTYPES]
    elif kind == kinds.INTS and len(current or ()) <= MOST_LIST_ITEMS:
        length = max(1, len(parent.shape) - 2) * (2 if name == "pads" else 1)
        yield from _integer_lists(parent, rng, name, current or [1] * length)
    elif kind == kinds.FLOATS and current:
        yield from _scales(rng, current)
    yield from ((attribute_text(value), value) for value in found if value is not None)


def _integer_lists(parent: Variation, rng: Rng, name: str, items: list[int]) -> Options:
    rank, order = len(parent.shape), rng.permutation(len(parent.shape)).tolist()
    if name == "perm":
        yield "shuffled", order
        return
    if name in ("axes", "axis"):
        for count in range(1, rank + 1):
            yield f"{count} in order", sorted(order[:count])
            yield f"{count} shuffled", order[:count]
        yield "after the last", [rank]
    if not items:
        return
    at = int(rng.integers(len(items)))
    edits = {"0": 0, "1": 1, "2": 2, "more": min(items[at], 999) + 1, "less": max(items[at], -999) - 1}
    if parent.shape:
        edits |= {"whole": int(rng.choice(parent.shape)), "beyond": max(parent.shape) + 2}
    if "INT_MAX" in (parent.schema.doc or ""):
        edits |= {"largest": 2**63 - 1, "smallest": -(2**63)}
    for label, item in edits.items():
        yield label, [*items[:at], item, *items[at + 1 :]]
    yield "ones", [1] * len(items)
    yield "twos", [2] * len(items)
    yield "small", rng.integers(0, 3, len(items)).tolist()
    yield "uneven", rng.integers(1, 4, len(items)).tolist()
    yield "shuffled", [items[index] for index in rng.permutation(len(items))]
    yield "longer", [1, *items]
    yield "shorter", items[1:]
    yield "moved", [item + (index == at) - (index == at - 1) for index, item in enumerate(items)]
    if name.endswith(("shape", "sizes")):
        yield "same", list(parent.shape)
        yield "same but longer", [1, *parent.shape]
        yield "flat", [int(np.prod(parent.shape))]


def _scales(rng: Rng, items: list[float]) -> Options:
    for factor in (0.5, 0.6, 1.0, 1.5, 2.0, 3.0):
        # A scale of 1 often marks an axis that must stay as it is.
        yield f"all {factor}", [item if item == 1 else factor for item in items]
        at = rng.integers(max(1, len(items)))
        yield f"one {factor}", [item * factor if index == at else item for index, item in enumerate(items)]


def _with_items(parent: Variation, slot: int, like: np.ndarray, items: list[Any]) -> Variation:
    if like.dtype.kind == "i":
        limits = np.iinfo(like.dtype)
        items = [min(max(item, limits.min), limits.max) for item in items]
    return parent.with_operand(slot, value=np.array(items, like.dtype).reshape((-1,) * like.ndim))


def _set(parent: Variation, name: str, value: Any) -> Variation:
    child = parent.with_attribute(name, value)
    if name == "num_outputs":
        return child.with_outputs([True] * max(1, value))
    if name == "auto_pad" and value != b"NOTSET":
        return child.with_attribute("pads", None)
    return child


def _multiplied(parent: Variation, rng: Rng, name: str, factor: int) -> Variation:
    """A count of groups or blocks, with a leading dimension of each operand grown to suit it."""
    grown = {}
    for slot, operand in parent.tensors("data"):
        if operand.value.ndim:
            axis = int(rng.integers(min(2, operand.value.ndim)))
            grown[slot, axis] = operand.value.shape[axis] * factor
    current = parent.attributes.get(name) or spec.default(parent.schema, name) or 1
    return _set(resized(parent, rng, grown), name, current * factor)


def numbers(parent: Variation, rng: Rng) -> Changes:
    """Of the data operands. Node tests often hold only small, distinct, positive ones."""

    def sprinkled(*specials: float) -> Transform:
        return lambda drawn: np.where(rng.random(drawn.shape) < 0.5, rng.choice(specials, drawn.shape), drawn)

    yield "mixed signs", partial(redrawn, parent, rng)
    yield "negative", partial(redrawn, parent, rng, lambda drawn: -np.abs(drawn))
    yield "ties", partial(redrawn, parent, rng, np.sign)
    first_only: dict[str, Transform] = {"zeros": sprinkled(0)}
    dtype = next((operand.value.dtype for _, operand in parent.tensors("data")), np.dtype(bool))
    if arrays.is_float(dtype):
        first_only["halves"] = lambda drawn: np.floor(drawn) + 0.5
        first_only["large"] = lambda drawn: drawn * 40
        first_only["fractions"] = lambda drawn: drawn / 4
        if spec.tests_hold(parent.op_type, "inf"):
            first_only["infinities"] = sprinkled(np.inf, -np.inf)
        if spec.tests_hold(parent.op_type, "nan"):
            first_only["nan"] = sprinkled(np.nan)
    elif dtype.kind in "iu":
        first_only["large"] = lambda drawn: drawn * (2 ** min(dtype.itemsize * 8 - 5, 40) + 1)
    for label, transform in first_only.items():
        yield label, partial(redrawn, parent, rng, transform, first_only=True)
    yield from _wide_integers(parent, rng)


def _wide_integers(parent: Variation, rng: Rng) -> Changes:
    """Converters like to compute int64 in 32 bits, or in floats."""
    wide = np.dtype(np.int64)
    if 0 in parent.slots("data") and wide in spec.allowed_dtypes(parent.schema, parent.formal(0)):
        child = signature.with_dtype(parent, rng, parent.formal(0).type_str, wide)
        for label, factor in {"results": 2**28 + 1, "operands": 2**40 + 1}.items():
            yield label, partial(redrawn, child, rng, partial(np.multiply, factor), first_only=True)


def redrawn(
    parent: Variation, rng: Rng, transform: Transform = np.asarray, first_only: bool = False
) -> Variation:
    child = parent
    for slot, operand in list(parent.tensors("data"))[: 1 if first_only else None]:
        dtype = operand.value.dtype
        drawn = arrays.draw(rng, operand.value.shape, dtype)
        if dtype.kind in "if":
            drawn = np.array(transform(drawn)).astype(dtype)
        elif dtype.kind == "u":
            drawn = np.array(np.abs(transform(drawn.astype(np.int64)))).astype(dtype)
        if parent.formal(slot).name.endswith("_scale"):
            drawn = arrays.draw(rng, drawn.shape, dtype, signed=False)
        if operand.source != "Shape":
            child = child.with_operand(slot, value=drawn)
    return child
