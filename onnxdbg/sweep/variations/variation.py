"""One node with its operands, in a form that is easy to change and to turn into a model."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from onnxdbg.inputs.signature import type_text

USUAL_OPSET = 18  # what exporters write, and so what converters know best
MOST_SHOWN_VALUES = 8

# "shape" is an operand whose values decide the shape of an output.
Role = Literal["data", "index", "shape"]
Source = Literal["input", "initializer", "Constant", "Shape"]


@dataclass(frozen=True, eq=False)
class Operand:
    value: Any  # an array; a list or None only with `type`
    role: Role = "data"
    source: Source = "input"
    symbolic: Literal["", "first", "all"] = ""
    type: onnx.TypeProto | None = None  # of a sequence or an optional

    @property
    def usual_source(self) -> Source:
        return "initializer" if self.role == "shape" else "input"

    @property
    def constant(self) -> bool:
        return self.source in ("initializer", "Constant")


@dataclass(frozen=True, eq=False)
class Variation:
    op_type: str
    domain: str
    opset: int
    attributes: dict[str, Any]
    inputs: tuple[Operand | None, ...]
    outputs: tuple[bool, ...]  # whether each is asked for
    usual_opset: int = USUAL_OPSET

    @property
    def schema(self) -> OpSchema:
        return _schema_at(self.op_type, self.opset, self.domain)

    def tensors(self, *roles: Role) -> Iterator[tuple[int, Operand]]:
        """The operands that are plain tensors, with their positions."""
        for slot, operand in enumerate(self.inputs):
            if operand and operand.type is None and (not roles or operand.role in roles):
                yield slot, operand

    def slots(self, *roles: Role) -> list[int]:
        return [slot for slot, _ in self.tensors(*roles)]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first operand, to which axes and indices refer."""
        value: Any = self.inputs[0].value if self.inputs and self.inputs[0] else None
        return np.shape(value[0] if isinstance(value, list) and value else value)

    @property
    def size(self) -> int:
        return sum(operand.value.size for _, operand in self.tensors())

    def formal(self, slot: int) -> OpSchema.FormalParameter:
        formals = self.schema.inputs
        return formals[min(slot, len(formals) - 1)]

    def input_name(self, slot: int) -> str:
        return _name(self.schema.inputs, slot)

    def output_names(self) -> list[str]:
        taken = {self.input_name(slot) for slot in range(len(self.inputs))}
        names = [_name(self.schema.outputs, slot) for slot in range(len(self.outputs))]
        names = [f"{name}_out" if name in taken else name for name in names]
        return [name if wanted else "" for name, wanted in zip(names, self.outputs, strict=True)]

    def with_input(self, slot: int, operand: Operand | None) -> Variation:
        inputs = [*self.inputs, *[None] * (slot + 1 - len(self.inputs))]
        inputs[slot] = operand
        while inputs and inputs[-1] is None:
            inputs.pop()
        return replace(self, inputs=tuple(inputs))

    def with_operand(self, slot: int, **changes: Any) -> Variation:
        operand = self.inputs[slot]
        assert operand
        return self.with_input(slot, replace(operand, **changes))

    def with_source(self, slots: Iterable[int], source: Source) -> Variation:
        child = self
        for slot in slots:
            child = child.with_operand(slot, source=source)
        return child

    def with_usual_sources(self) -> Variation:
        child = self
        for slot, operand in self.tensors():
            child = child.with_operand(slot, source=operand.usual_source)
        return child

    def with_attribute(self, name: str, value: Any) -> Variation:
        """None removes it."""
        merged = {**self.attributes, name: value}
        return replace(
            self, attributes={key: merged[key] for key in sorted(merged) if merged[key] is not None}
        )

    def with_outputs(self, outputs: Sequence[bool]) -> Variation:
        last = max((slot for slot, wanted in enumerate(outputs) if wanted), default=0)
        return replace(self, outputs=tuple(outputs[: last + 1]))

    def build(self, results: Sequence[Any] | None = None) -> tuple[onnx.ModelProto, dict[str, Any]]:
        """The model and its inputs. Outputs are declared like `results`, and without them have no type."""
        graph = onnx.GraphProto(name=self.op_type)
        feeds: dict[str, Any] = {}
        names = [self.input_name(slot) if operand else "" for slot, operand in enumerate(self.inputs)]
        for name, operand in zip(names, self.inputs, strict=True):
            if operand:
                _supply(graph, feeds, name, operand)
        node = helper.make_node(self.op_type, names, self.output_names(), self.op_type, domain=self.domain)
        declared = self.schema.attributes
        for name, value in self.attributes.items():
            kind: Any = declared[name].type
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind.value))
        graph.node.append(node)
        static = not any(operand.symbolic for _, operand in self.tensors())
        for number, name in enumerate(filter(None, node.output)):
            output = graph.output.add(name=name)
            if results is not None:
                output.type.CopyFrom(_type_like(results[number], static))
        opsets = [helper.make_opsetid(*pair) for pair in {"": USUAL_OPSET, self.domain: self.opset}.items()]
        ir_version = max(4, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version), feeds

    def fingerprint(self) -> bytes:
        model, feeds = self.build()
        digest = hashlib.sha256(model.SerializeToString())
        for value in feeds.values():
            for item in value if isinstance(value, list) else [np.asarray(value)]:
                digest.update(repr(item.tolist()).encode() if item.dtype == object else item.tobytes())
        return digest.digest()

    def __str__(self) -> str:
        """Such as `Y = Mod<fmod=0>(A: constant int64[1] = [-4], B: ...) in opset 18`."""
        attributes = ", ".join(setting_text(name, value) for name, value in self.attributes.items())
        operands = ", ".join(
            f"{self.input_name(slot)}: {_operand_text(operand)}"
            for slot, operand in enumerate(self.inputs)
            if operand
        )
        outputs = ", ".join(filter(None, self.output_names()))
        operator = f"{self.op_type}<{attributes}>" if attributes else self.op_type
        return f"{outputs} = {operator}({operands}) in opset {self.opset}"


@functools.cache
def _schema_at(op_type: str, opset: int, domain: str) -> OpSchema:
    return onnx.defs.get_schema(op_type, opset, domain)


def names_a_dtype(name: str) -> bool:
    return name == "to" or name.endswith(("dtype", "datatype"))


def setting_text(name: str, value: Any) -> str:
    if names_a_dtype(name) and value in onnx.TensorProto.DataType.values():
        return f"{name}={onnx.TensorProto.DataType.Name(value)}"
    return f"{name}={attribute_text(value)}"


def attribute_text(value: Any) -> str:
    if isinstance(value, list):
        more = ",..." if len(value) > MOST_SHOWN_VALUES else ""
        return f"[{','.join(map(attribute_text, value[:MOST_SHOWN_VALUES]))}{more}]"
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    if isinstance(value, onnx.TensorProto):
        return _operand_text(Operand(numpy_helper.to_array(value)))
    if isinstance(value, (int, str)):
        return str(value)
    return f"{value:.6g}" if isinstance(value, float) else "..."


def _operand_text(operand: Operand) -> str:
    if operand.type:
        return str(operand.type.WhichOneof("value")).removesuffix("_type")
    value = operand.value
    source = {"input": "symbolic " if operand.symbolic else "", "Shape": "from Shape "}.get(
        operand.source, "constant "
    )
    shown = f" = {attribute_text(value.ravel().tolist())}" if 0 < value.size <= MOST_SHOWN_VALUES else ""
    return f"{source}{type_text(value.dtype, value.shape)}{shown}"


def _name(formals: Sequence[OpSchema.FormalParameter], slot: int) -> str:
    formal = formals[min(slot, len(formals) - 1)]
    name = "_".join(formal.name.split())
    variadic = formal.option == OpSchema.FormalParameterOption.Variadic
    return f"{name.removesuffix('_0')}_{slot - len(formals) + 1}" if variadic else name


def _supply(graph: onnx.GraphProto, feeds: dict[str, Any], name: str, operand: Operand) -> None:
    value = operand.value
    if operand.source == "initializer":
        graph.initializer.append(numpy_helper.from_array(value, name))
    elif operand.source == "Constant":
        tensor = numpy_helper.from_array(value, name)
        graph.node.append(helper.make_node("Constant", [], [name], f"{name}_constant", value=tensor))
    elif operand.source == "Shape":
        measured = Operand(np.ones(value.tolist(), np.float32), symbolic=operand.symbolic)
        _supply(graph, feeds, f"{name}_measured", measured)
        graph.node.append(helper.make_node("Shape", [f"{name}_measured"], [name], f"{name}_shape"))
    elif operand.type:
        graph.input.append(helper.make_value_info(name, operand.type))
        feeds[name] = value
    else:
        free = {"": 0, "first": 1, "all": value.ndim}[operand.symbolic]
        # Equal sizes share a symbol, and a 1 stays a 1: it may be broadcast.
        shape = [f"n{size}" if axis < free and size != 1 else size for axis, size in enumerate(value.shape)]
        graph.input.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
        )
        feeds[name] = value


def _type_like(value: Any, static: bool) -> onnx.TypeProto:
    if isinstance(value, np.ndarray):
        shape = value.shape if static else [None] * value.ndim
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
    element = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
    return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
