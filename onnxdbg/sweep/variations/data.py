"""Changes of the numbers in data operands. Node tests often hold only small, distinct, positive ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from onnxdbg.sweep.variations import signature, spec, values
from onnxdbg.sweep.variations.shapes import Changes, Rng
from onnxdbg.sweep.variations.variation import Variation

Flavour = Callable[[np.ndarray], np.ndarray]


def numbers(parent: Variation, rng: Rng) -> Changes:
    yield from _flavours(parent, rng)
    yield from _wide_integers(parent, rng)


def _flavours(parent: Variation, rng: Rng) -> Changes:
    def sprinkled(*specials: float) -> Flavour:
        return lambda drawn: np.where(rng.random(drawn.shape) < 0.5, rng.choice(specials, drawn.shape), drawn)

    yield "mixed signs", partial(redrawn, parent, rng)
    yield "negative", partial(redrawn, parent, rng, lambda drawn: -np.abs(drawn))
    yield "ties", partial(redrawn, parent, rng, np.sign)
    first_only: dict[str, Flavour] = {"zeros": sprinkled(0)}
    dtype = next((operand.value.dtype for _, operand in parent.tensors("data")), np.dtype(bool))
    if values.is_float(dtype):
        first_only["halves"] = lambda drawn: np.floor(drawn) + 0.5
        first_only["large"] = lambda drawn: drawn * 40
        first_only["fractions"] = lambda drawn: drawn / 4
        if spec.tests_hold(parent.op_type, "inf"):
            first_only["infinities"] = sprinkled(np.inf, -np.inf)
        if spec.tests_hold(parent.op_type, "nan"):
            first_only["nan"] = sprinkled(np.nan)
    elif dtype.kind in "iu":
        first_only["large"] = lambda drawn: drawn * (2 ** min(dtype.itemsize * 8 - 5, 40) + 1)
    for label, flavour in first_only.items():
        yield label, partial(redrawn, parent, rng, flavour, first_only=True)


def _wide_integers(parent: Variation, rng: Rng) -> Changes:
    """Converters like to compute int64 in 32 bits, or in floats."""
    wide = np.dtype(np.int64)
    if 0 in dict(parent.tensors("data")) and wide in spec.allowed_dtypes(parent.schema, parent.formal(0)):
        child = signature.with_dtype(parent, rng, parent.formal(0).type_str, wide)
        for label, factor in {"results": 2**28 + 1, "operands": 2**40 + 1}.items():
            yield label, partial(redrawn, child, rng, partial(np.multiply, factor), first_only=True)


def redrawn(
    parent: Variation, rng: Rng, flavour: Flavour = np.asarray, first_only: bool = False
) -> Variation:
    child = parent
    for slot, operand in list(parent.tensors("data"))[: 1 if first_only else None]:
        dtype = operand.value.dtype
        drawn = values.draw(rng, operand.value.shape, dtype)
        if dtype.kind in "if":
            drawn = np.array(flavour(drawn)).astype(dtype)
        elif dtype.kind == "u":
            drawn = np.array(np.abs(flavour(drawn.astype(np.int64)))).astype(dtype)
        if parent.formal(slot).name.endswith("_scale"):
            drawn = values.draw(rng, drawn.shape, dtype, signed=False)
        if operand.source != "Shape":
            child = child.with_operand(slot, value=drawn)
    return child
