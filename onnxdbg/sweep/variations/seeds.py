"""Where variations start: ONNX's node tests, the nodes of a user's model, or the bare schema."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.defs import OpSchema

from onnxdbg.sweep.variations import shapes, signature, spec, values
from onnxdbg.sweep.variations.shapes import Rng
from onnxdbg.sweep.variations.variation import USUAL_OPSET, Operand, Variation
from onnxdbg.sweep.variations.vetting import MALFORMED, MOST_ELEMENTS, Vetted, Vetter

SMALL_SIZE = 8
SCHEMA_GUESSES = 40


def from_node_tests(op_type: str) -> Iterator[Variation]:
    for test in spec.tests_of(op_type):
        types = {info.name: info.type for info in test.model.graph.input}
        seed = from_node(test.node, test.model, test.inputs, types)
        for slot, operand in seed.tensors():
            seed = seed.with_operand(slot, source=operand.usual_source)
        yield seed


def from_node(
    node: onnx.NodeProto,
    model: onnx.ModelProto,
    arrays: Mapping[str, Any],
    types: Mapping[str, onnx.TypeProto],
) -> Variation:
    """`types` is needed only for operands that are not plain tensors."""

    def operand(name: str) -> Operand:
        declared = types.get(name)
        return Operand(
            arrays[name], type=None if declared is None or declared.HasField("tensor_type") else declared
        )

    domain = "" if node.domain == "ai.onnx" else node.domain
    opset = next(entry.version for entry in model.opset_import if entry.domain in (node.domain, domain))
    attributes = {a.name: helper.get_attribute_value(a) for a in sorted(node.attribute, key=lambda a: a.name)}
    inputs = tuple(operand(name) if name else None for name in node.input)
    outputs = tuple(map(bool, node.output))
    return _with_roles(Variation(node.op_type, domain, opset, attributes, inputs, outputs, opset))


def from_schema(op_type: str, rng: Rng) -> Iterator[Variation]:
    """Guesses, for an operator that has no node test that both references pass."""
    schemas = [schema for schema in spec.versions(op_type) if not schema.deprecated]
    for attempt in range(SCHEMA_GUESSES if schemas else 0):
        schema = schemas[-1 - attempt % len(schemas)]
        shape = (2, 3, 4, 5)[: rng.integers(1, 5)]
        attributes = {
            name: value
            for name, declared in sorted(schema.attributes.items())
            if (declared.required or rng.random() < 0.3)
            and (value := _guess_attribute(declared, shape)) is not None
        }
        formals = [formal for formal in schema.inputs if formal.option != spec.OPTIONAL]
        inputs = tuple(_guess_operand(schema, formal, shape, rng) for formal in formals)
        opset = schema.since_version if schema.domain else max(schema.since_version, spec.OLDEST_OPSET)
        yield Variation(
            op_type, schema.domain, opset, attributes, inputs, (True,) * max(1, schema.min_output), opset
        )


def prepared(seed: Variation, vetter: Vetter, rng: Rng, keep_opset: bool) -> Vetted | None:
    """The seed made small and, unless it is the user's, moved to the usual opset where it loses nothing."""
    opsets = [seed.opset]
    if not keep_opset and not seed.domain:
        opsets = [USUAL_OPSET, seed.opset, *reversed(spec.opsets(seed))]
    for opset in dict.fromkeys(opsets):
        with suppress(*MALFORMED):
            moved = (
                seed if opset == seed.opset else replace(signature.with_opset(seed, opset), usual_opset=opset)
            )
            if _settings(moved) >= _settings(seed) and (small := _small(moved, vetter, rng)):
                return small
    return None


def widened(seed: Variation, rng: Rng) -> Variation:
    """With a batch of one and one channel, as in many node tests, a mixed-up axis changes nothing."""
    if 1 not in seed.shape[:2]:
        return seed
    return shapes.resized(seed, rng, {place: 2 for place in shapes.places(seed).get(1, []) if place[1] < 2})


def as_exported(seed: Variation, rng: Rng) -> Variation:
    """As exporters write a node, and so as converters best take it: int64 indices and fixed weights."""
    for constraint, slot in signature.constraints(seed).items():
        if (usual := signature.usual_dtypes_of(seed, slot)[0]) == np.int64:
            seed = signature.with_dtype(seed, rng, constraint, usual)
    return signature.with_source(seed, [slot for slot, _ in seed.tensors("data") if slot], "initializer")


def _settings(variation: Variation) -> int:
    return len(variation.attributes) + sum(map(bool, variation.inputs)) + sum(variation.outputs)


def _small(seed: Variation, vetter: Vetter, rng: Rng) -> Vetted | None:
    large = sorted((size for size in shapes.places(seed) if size > SMALL_SIZE), reverse=True)
    if seed.size < 200 or not large:
        return vetter.vet(lambda: seed)
    best = None
    for number, size in enumerate(large):
        group = shapes.places(seed).get(size, [])
        for _, change in shapes.resizings(seed, rng, size, max(4, SMALL_SIZE - 1 - number), group):
            if seed.size > MOST_ELEMENTS and number < len(large) - 1:
                seed = change()  # still too large to try
                break
            if smaller := vetter.vet(change):
                best, seed = smaller, smaller.variation
                break
    return best or vetter.vet(partial(replace, seed))


def _with_roles(seed: Variation) -> Variation:
    """An operand has the role "shape" if ONNX's shape inference gets less far without its values."""
    small = [slot for slot, operand in seed.tensors() if operand.value.size <= 2 * SMALL_SIZE]
    known = signature.with_source(seed, small, "initializer")
    inferred = _inferred(known)
    for slot, _ in seed.tensors():
        needed = slot in small and _inferred(known.with_operand(slot, source="input")) != inferred
        if needed or seed.formal(slot).name in ("axes", "axis"):
            seed = seed.with_operand(slot, role="shape")
        elif spec.is_index(seed.schema, seed.formal(slot)):
            seed = seed.with_operand(slot, role="index")
    return seed


def _inferred(variation: Variation) -> list[str]:
    try:
        model = onnx.shape_inference.infer_shapes(variation.build()[0])
    except (*MALFORMED, onnx.shape_inference.InferenceError):
        return []
    return [str(value.type) for value in (*model.graph.value_info, *model.graph.output)]


def _guess_attribute(declared: OpSchema.Attribute, shape: tuple[int, ...]) -> Any:
    kinds = OpSchema.AttrType
    guesses = {
        kinds.INT: 1,
        kinds.FLOAT: 0.5,
        kinds.INTS: [2] * max(1, len(shape) - 2),
        kinds.FLOATS: [0.5] * shape[-1],
    }
    return guesses.get(declared.type)


def _guess_operand(
    schema: OpSchema, formal: OpSchema.FormalParameter, shape: tuple[int, ...], rng: Rng
) -> Operand:
    if spec.is_index(schema, formal):
        return Operand(np.array(rng.integers(0, 2, (1,) * rng.integers(2)), np.int64), "index")
    if spec.allowed_dtypes(schema, formal):
        return Operand(values.draw(rng, shape, signature.usual_dtypes(schema, formal)[0]))
    items = [values.draw(rng, shape, np.dtype(np.float32)) for _ in range(3)]
    element = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    return Operand(items, type=helper.make_sequence_type_proto(element))
