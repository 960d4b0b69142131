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

from onnxdbg.api.diff import diff
from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import some
from onnxdbg.base.workspace import Workspace
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.load import load_model
from onnxdbg.graph.model import all_nodes, subgraphs
from onnxdbg.sweep.variations import arrays, shapes, signature, spec
from onnxdbg.sweep.variations.shapes import Rng
from onnxdbg.sweep.variations.validation import MALFORMED, MOST_ELEMENTS, Validator, ValidVariation
from onnxdbg.sweep.variations.variation import USUAL_OPSET, Operand, Variation
from onnxdbg.targets.resolve import default_reference

SMALL_SIZE = 8
SCHEMA_GUESSES = 40

MOST_NODES_OF_AN_OPERATOR = 8


def from_node_tests(op_type: str) -> Iterator[Variation]:
    for test in spec.tests_of(op_type):
        types = {info.name: info.type for info in test.model.graph.input}
        yield _from_node(test.node, test.model, test.inputs, types).with_usual_sources()


def _from_node(
    node: onnx.NodeProto,
    model: onnx.ModelProto,
    operands: Mapping[str, Any],
    types: Mapping[str, onnx.TypeProto],
) -> Variation:
    """`types` is needed only for operands that are not plain tensors."""

    def operand(name: str) -> Operand:
        declared = types.get(name)
        return Operand(
            operands[name], type=None if declared is None or declared.HasField("tensor_type") else declared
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


def prepared(seed: Variation, validator: Validator, rng: Rng, keep_opset: bool) -> ValidVariation | None:
    """The seed made small and, unless it is the user's, moved to the usual opset where it loses nothing."""
    opsets = [seed.opset]
    if not keep_opset and not seed.domain:
        opsets = [USUAL_OPSET, seed.opset, *reversed(spec.opsets(seed))]
    for opset in dict.fromkeys(opsets):
        with suppress(*MALFORMED):
            moved = (
                seed if opset == seed.opset else replace(signature.with_opset(seed, opset), usual_opset=opset)
            )
            if _settings(moved) >= _settings(seed) and (small := _small(moved, validator, rng)):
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
    return seed.with_source(filter(None, seed.slots("data")), "initializer")


def _settings(variation: Variation) -> int:
    return len(variation.attributes) + sum(map(bool, variation.inputs)) + sum(variation.outputs)


def _small(seed: Variation, validator: Validator, rng: Rng) -> ValidVariation | None:
    large = sorted((size for size in shapes.places(seed) if size > SMALL_SIZE), reverse=True)
    if seed.size < 200 or not large:
        return validator.validate(lambda: seed)
    best = None
    for number, size in enumerate(large):
        group = shapes.places(seed).get(size, [])
        for _, change in shapes.resizings(seed, rng, size, max(4, SMALL_SIZE - 1 - number), group):
            if seed.size > MOST_ELEMENTS and number < len(large) - 1:
                seed = change()  # still too large to try
                break
            if smaller := validator.validate(change):
                best, seed = smaller, smaller.variation
                break
    return best or validator.validate(partial(replace, seed))


def _with_roles(seed: Variation) -> Variation:
    """An operand has the role "shape" if ONNX's shape inference gets less far without its values."""
    small = [slot for slot, operand in seed.tensors() if operand.value.size <= 2 * SMALL_SIZE]
    known = seed.with_source(small, "initializer")
    inferred = _inferred(known)
    for slot in seed.slots():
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
        return Operand(arrays.draw(rng, shape, signature.usual_dtypes(schema, formal)[0]))
    items = [arrays.draw(rng, shape, np.dtype(np.float32)) for _ in range(3)]
    element = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    return Operand(items, type=helper.make_sequence_type_proto(element))


def from_model(source: Any, inputs: Any, shapes: Any, notes: list[str]) -> dict[str, list[Variation]]:
    """The nodes of a user's model by operator, each with the tensors that reach it on the reference.

    An operator used only inside subgraphs or functions has none, and starts from its node tests.
    """
    report = diff(
        source, inputs, default_reference(), progress=False, **({"shapes": shapes} if shapes else {})
    )
    workspace = Workspace()
    model = load_model(source, workspace.path, [])
    graph = Graph(model, [tensor.name for tensor in report.inputs])
    everywhere = list(all_nodes(model.proto))
    standard = [node for node in everywhere if _is_standard(node)]
    nodes: dict[str, list[Variation]] = {node.op_type: [] for node in standard if node.op_type != "Constant"}
    if custom := sorted({n.op_type for n in everywhere if not _is_standard(n) and not graph.function(n)}):
        notes.append(f"Not probed, as ONNX has no schema for them: {some(custom, 20)}.")
    if not nodes:
        raise OnnxdbgError(
            "The model has no node of a standard operator but Constant, so nothing can be varied."
        )

    def value(name: str) -> Any:
        return graph.initializer_value(name) if name in graph.initializers else report.tensor(name).expected

    def form(name: str) -> object:
        if name in graph.initializers:
            return graph.initializers[name].data_type, len(graph.initializers[name].dims)
        tensor = report.tensor(name)
        return tensor.expected_dtype, len(tensor.expected_shape or ()), graph.origin[name]

    seen: set[object] = set()
    for node in graph.nodes:
        own = nodes.get(node.op_type)
        if own is None or len(own) == MOST_NODES_OF_AN_OPERATOR or not _is_standard(node) or subgraphs(node):
            continue
        names = list(filter(None, node.input))
        key = (
            node.op_type,
            *(a.SerializeToString() for a in node.attribute),
            *map(form, names),
            len(node.output),
        )
        if key in seen:
            continue
        seen.add(key)
        operands = {name: value(name) for name in names}
        if all(isinstance(array, np.ndarray) for array in operands.values()):
            known = [at for at, name in enumerate(node.input) if name and graph.origin[name] != Origin.DATA]
            own.append(_from_node(node, model.proto, operands, {}).with_source(known, "initializer"))
    return nodes


def _is_standard(node: onnx.NodeProto) -> bool:
    domain = "" if node.domain == "ai.onnx" else node.domain
    return any(schema.domain == domain for schema in spec.versions(node.op_type))
