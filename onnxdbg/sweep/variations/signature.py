"""Changes of how a node is written: its dtypes, optional parts, opset, and where its operands come from."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
from onnx.defs import OpSchema

from onnxdbg.sweep.variations import arrays, spec
from onnxdbg.sweep.variations.shapes import MOST_RANK, Changes, Rng
from onnxdbg.sweep.variations.variation import Operand, Variation

MOST_MEASURED_ELEMENTS = 10_000


def dtypes(parent: Variation, rng: Rng) -> Changes:
    for constraint, slot in constraints(parent).items():
        for dtype in spec.allowed_dtypes(parent.schema, parent.formal(slot)):
            yield f"{constraint} {dtype}", partial(with_dtype, parent, rng, constraint, dtype)


def constraints(parent: Variation) -> dict[str, int]:
    """Each type constraint in use, with the position of its first operand."""
    found: dict[str, int] = {}
    for slot in parent.slots():
        found.setdefault(parent.formal(slot).type_str, slot)
    return found


def with_dtype(parent: Variation, rng: Rng, constraint: str, dtype: np.dtype) -> Variation:
    child = parent
    for slot, operand in parent.tensors():
        if parent.formal(slot).type_str == constraint and operand.value.dtype != dtype:
            child = child.with_operand(slot, value=arrays.converted(rng, operand.value, dtype))
    return child


def sources(parent: Variation, rng: Rng) -> Changes:
    """Converters fold constants and track shapes with code of their own."""
    slots = parent.slots()
    yield "all constant", partial(parent.with_source, slots, "initializer")
    yield "all at run time", partial(parent.with_source, slots, "input")
    yield "weights", partial(parent.with_source(slots[:1], "input").with_source, slots[1:], "initializer")
    yield "Constant nodes", partial(parent.with_source, slots[len(slots) > 1 :], "Constant")
    for slot, operand in parent.tensors():
        yield (
            f"flip {slot}",
            partial(parent.with_source, [slot], "input" if operand.constant else "initializer"),
        )
        if could_be_a_shape(operand.value):
            yield f"Shape {slot}", partial(parent.with_source, [slot], "Shape")
    if 0 in slots and np.dtype(np.int64) in spec.allowed_dtypes(parent.schema, parent.formal(0)):
        yield "shape arithmetic", partial(_shape_arithmetic, parent, rng)


def could_be_a_shape(value: np.ndarray) -> bool:
    if value.dtype != np.int64 or value.ndim != 1 or not 0 < value.size <= MOST_RANK or value.min() < 1:
        return False
    return math.prod(value.tolist()) <= MOST_MEASURED_ELEMENTS


def symbolic(parent: Variation, rng: Rng) -> Changes:
    slots = [slot for slot, operand in parent.tensors() if not operand.constant and operand.role != "shape"]
    for which in ("first", "all"):
        yield f"{which} of one", partial(with_symbols, parent, slots[:1], which)
        yield f"{which} of each", partial(with_symbols, parent, slots, which)


def with_symbols(parent: Variation, slots: Iterable[int], which: str) -> Variation:
    for slot in slots:
        parent = parent.with_operand(slot, symbolic=which)
    return parent


def optional(parent: Variation, rng: Rng) -> Changes:
    yield from omissions(parent)
    schema = parent.schema
    for slot, formal in enumerate(schema.inputs):
        if formal.option == spec.OPTIONAL and (slot >= len(parent.inputs) or not parent.inputs[slot]):
            yield f"with {formal.name}", partial(_with_new_operand, parent, rng, slot)
    for slot, formal in enumerate(schema.outputs):
        if formal.option == spec.OPTIONAL:
            wanted = [
                index == slot or parent.outputs[index : index + 1] == (True,)
                for index in range(len(schema.outputs))
            ]
            yield f"with output {formal.name}", partial(parent.with_outputs, wanted)
    last = parent.inputs[-1] if parent.inputs else None
    if last and last.type is None and schema.inputs[-1].option == spec.VARIADIC:
        another = replace(last, value=arrays.draw(rng, last.value.shape, last.value.dtype))
        yield "one more input", partial(parent.with_input, len(parent.inputs), another)
    if schema.outputs[-1].option == spec.VARIADIC:
        yield "one more output", partial(_with_output_count, parent, len(parent.outputs) + 1)


def every_axis(parent: Variation, rng: Rng) -> Changes:
    """Optional `axes` in another order. With fewer, a converter that ignores them fails on the other lists' lengths."""
    schema, rank = parent.schema, len(parent.shape)
    slot = next((slot for slot, formal in enumerate(schema.inputs) if formal.name == "axes"), None)
    orders = {"reversed": np.arange(rank)[::-1], "rotated": np.roll(np.arange(rank), 1)}
    for label, order in orders.items() if rank > 1 else ():
        if slot is not None and slot not in parent.slots():
            yield (
                label,
                partial(parent.with_input, slot, Operand(order.astype(np.int64), "shape", "initializer")),
            )
        elif "axes" in schema.attributes and "axes" not in parent.attributes:
            yield label, partial(parent.with_attribute, "axes", order.tolist())


def omissions(parent: Variation) -> Changes:
    schema = parent.schema
    for slot, operand in enumerate(parent.inputs):
        spare = slot == len(parent.inputs) - 1 and slot >= len(schema.inputs)
        if operand and (spare or parent.formal(slot).option == spec.OPTIONAL):
            yield f"without {parent.formal(slot).name}", partial(parent.with_input, slot, None)
    for slot, formal in enumerate(schema.outputs[: len(parent.outputs)]):
        if formal.option == spec.OPTIONAL and parent.outputs[slot] and sum(parent.outputs) > 1:
            wanted = [kept and index != slot for index, kept in enumerate(parent.outputs)]
            yield f"without output {formal.name}", partial(parent.with_outputs, wanted)
    if len(parent.outputs) > len(schema.outputs):
        yield "one output fewer", partial(_with_output_count, parent, len(parent.outputs) - 1)


def opsets(parent: Variation, rng: Rng) -> Changes:
    for opset in spec.opsets(parent):
        yield f"opset {opset}", partial(with_opset, parent, opset)


def with_opset(parent: Variation, opset: int) -> Variation:
    """Carry attributes and operands over by name: many an attribute became an input in a later version."""
    child = replace(parent, opset=opset, attributes={}, inputs=())
    schema, old = child.schema, parent.schema
    slots = {formal.name.lower(): slot for slot, formal in enumerate(schema.inputs)}
    old_names = {formal.name.lower() for formal in old.inputs}
    for slot, operand in enumerate(parent.inputs):
        name = parent.formal(slot).name.lower()
        renamed = slot < len(schema.inputs) and schema.inputs[slot].name.lower() not in old_names
        if not operand:
            continue
        if name in schema.attributes and operand.type is None:
            items = operand.value.ravel().tolist()
            listed = schema.attributes[name].type in (OpSchema.AttrType.INTS, OpSchema.AttrType.FLOATS)
            child = child.with_attribute(name, items if listed else next(iter(items), None))
        elif parent.formal(slot).option == spec.VARIADIC or (renamed and name not in slots):
            child = child.with_input(slot, operand)
        elif name in slots:
            child = child.with_input(slots[name], operand)
    for name, value in parent.attributes.items():
        if name in schema.attributes:
            child = child.with_attribute(name, value)
        elif name in slots:
            formal = schema.inputs[slots[name]]
            array = np.array([value] if name == "k" else value).astype(_dtype_for(child, formal))
            role = "shape" if spec.is_index(schema, formal) else "data"
            child = child.with_input(slots[name], Operand(array, role, "initializer"))  # type: ignore[arg-type]
    if schema.outputs[-1].option != spec.VARIADIC:
        return child.with_outputs(child.outputs[: len(schema.outputs)])
    return _with_output_count(child, len(child.outputs))


def _with_output_count(parent: Variation, count: int) -> Variation:
    child = parent.with_outputs([True] * count)
    if "num_outputs" in child.schema.attributes and len(child.inputs) == 1:
        return child.with_attribute("num_outputs", count)
    return child


def _dtype_for(parent: Variation, formal: OpSchema.FormalParameter) -> np.dtype:
    """The dtype that the other operands of its constraint have, or else the most usual one."""
    for slot, operand in parent.tensors():
        if parent.formal(slot).type_str == formal.type_str:
            return operand.value.dtype
    return usual_dtypes(parent.schema, formal)[0]


def usual_dtypes(schema: OpSchema, formal: OpSchema.FormalParameter) -> list[np.dtype]:
    allowed = spec.allowed_dtypes(schema, formal) or [np.dtype(np.float32)]
    return [np.dtype(name) for name in ("float32", "int64", "int32") if np.dtype(name) in allowed] or allowed[
        :1
    ]


def usual_dtypes_of(variation: Variation, slot: int) -> list[np.dtype]:
    """From the plainest on. What indexes or counts is plainest as an integer."""
    usual = usual_dtypes(variation.schema, variation.formal(slot))
    return usual if slot in variation.slots("data") else sorted(usual, key=lambda dtype: dtype.kind != "i")


def _with_new_operand(parent: Variation, rng: Rng, slot: int) -> Variation:
    """Shaped like a node test's, like a scalar, or like one dimension of another operand."""
    formal = parent.formal(slot)
    dtype = _dtype_for(parent, formal)
    names = [(test, test.node.input[slot : slot + 1]) for test in spec.tests_of(parent.op_type)]
    tested = [test.inputs[name[0]] for test, name in names if name and name[0]]
    if spec.is_index(parent.schema, formal):
        value = tested[rng.integers(len(tested))] if tested else rng.integers(0, 3, rng.integers(1, 3))
        return parent.with_input(slot, Operand(np.array(value).astype(dtype), "shape", "initializer"))
    known = [operand.value.shape for _, operand in parent.tensors()]
    shapes = [(), *known, *[(size,) for shape in known for size in shape[:2] + shape[-1:]]]
    shapes += [np.shape(value) for value in tested[:3]]
    return parent.with_input(slot, Operand(arrays.draw(rng, shapes[rng.integers(len(shapes))], dtype)))


def _shape_arithmetic(parent: Variation, rng: Rng) -> Variation:
    """The first operand is a shape, as in the code that exporters write around Reshape."""
    constraint = parent.formal(0).type_str
    child = parent.with_source(parent.slots(), "initializer")
    for slot, operand in parent.tensors():
        if parent.formal(slot).type_str == constraint:
            shape = (3,) if slot == 0 or operand.value.size > 1 else operand.value.shape[:1]
            child = child.with_operand(slot, value=np.array(rng.integers(2, 7, shape), np.int64))
        elif operand.role == "index" or parent.formal(slot).name == "axes":
            child = child.with_operand(
                slot, value=arrays.wrapped(operand.value, 3 if operand.role == "index" else 1)
            )
    if "axis" in child.attributes:
        child = child.with_attribute("axis", 0)
    return child.with_operand(0, source="Shape")
