"""What is unusual about a variation, in words. A narrow trait comes with the wider one that it implies."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator

import numpy as np

from onnxdbg.inputs.signature import type_text
from onnxdbg.sweep.variations import arrays, signature, spec
from onnxdbg.sweep.variations.variation import Operand, Variation, names_a_dtype, setting_text

NARROWER = ": "  # joins a wide trait to a narrow one


@functools.lru_cache(maxsize=1024)
def traits(variation: Variation) -> set[str]:
    found = {*_of_attributes(variation), *_of_dtypes(variation)}
    for slot, operand in variation.tensors():
        found.update(_of_operand(variation, slot, operand))
    for slot, formal in enumerate(variation.schema.outputs[: len(variation.outputs)]):
        if slot and formal.option == spec.OPTIONAL and variation.outputs[slot]:
            found.add(f"output {formal.name}")
    if variation.opset != variation.usual_opset:
        side = "an older" if variation.opset < variation.usual_opset else "a newer"
        found.add(f"{side} opset{NARROWER}{variation.opset}")
    return found | {trait.partition(NARROWER)[0] for trait in found}


def readable(found: Collection[str]) -> list[str]:
    implied = {trait.partition(NARROWER)[0] for trait in found if NARROWER in trait}
    shown = [trait.partition(NARROWER) for trait in found if trait not in implied]
    return sorted(f"{wide} ({narrow})" if narrow else wide for wide, _, narrow in shown)


def _of_attributes(variation: Variation) -> Iterator[str]:
    schema = variation.schema
    for name, value in variation.attributes.items():
        if value == spec.default(schema, name):
            continue
        listed = value if isinstance(value, list) else [value]
        if isinstance(value, bytes) or (
            isinstance(value, int) and (spec.is_closed_set(schema, name) or names_a_dtype(name))
        ):
            yield setting_text(name, value)
        elif any(isinstance(item, (int, float)) and item < 0 for item in listed):
            yield (
                f"{name} given{NARROWER}negative"
                if not schema.attributes[name].required
                else f"negative {name}"
            )
        elif not schema.attributes[name].required:
            yield f"{name} given"


def _of_dtypes(variation: Variation) -> Iterator[str]:
    for slot in signature.constraints(variation).values():
        operand, formal = variation.inputs[slot], variation.formal(slot)
        assert operand
        dtype, usual = operand.value.dtype, signature.usual_dtypes_of(variation, slot)[0]
        name = formal.name
        if dtype == usual:
            continue
        if not arrays.is_integer(dtype):
            yield f"{type_text(dtype, None)} {name}"
        elif dtype in (np.int32, np.int64) and not arrays.is_integer(usual):
            yield f"integer {name}"
        else:
            width = "unsigned" if dtype.name.startswith("u") else "narrow"
            yield f"integer {name}{NARROWER}{width}"


def _of_operand(variation: Variation, slot: int, operand: Operand) -> Iterator[str]:
    formal, value = variation.formal(slot), operand.value
    name = formal.name
    if formal.option == spec.OPTIONAL:
        is_shuffled = name == "axes" and (np.diff(value.ravel() % max(1, len(variation.shape))) < 0).any()
        yield f"{name} given{NARROWER}out of order" if is_shuffled else f"{name} given"
    if operand.source == "Shape":
        yield f"constant {name}{NARROWER}from Shape"
    if operand.role == "shape" and not operand.constant:
        yield f"{name} at run time"
    elif operand.role != "shape" and operand.source != "input":
        yield f"constant {name}"
    if operand.symbolic and not operand.constant:
        yield "symbolic dimensions"
    if not value.size:
        yield f"empty {name}" if operand.role == "shape" else "an empty tensor"
    if slot == 0 and value.ndim == 0 and operand.role != "shape":
        yield f"zero-rank {name}"
    if arrays.has_negative(value):
        yield f"negative {name}"
    if slot == 0 and operand.role == "data" and arrays.has_ties(value):
        yield f"equal values in {name}"
    if arrays.is_float(value.dtype) and not np.isfinite(value.astype(np.float64)).all():
        yield f"non-finite {name}"
    if (
        value.dtype.kind in "iu"
        and value.itemsize >= 4
        and np.abs(value.astype(np.float64)).max(initial=0) > 2**24
    ):
        yield f"large {name}"
