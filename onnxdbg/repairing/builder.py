"""Writes another form of one node, and records what that form assumes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxdbg.graph.model import reads, walk
from onnxdbg.graph.ops import find_schema
from onnxdbg.graph.opset import STANDARD
from onnxdbg.repairing.facts import NOTHING, Facts, Needs
from onnxdbg.repairing.patch import Patch

Operand = Any  # a tensor's name, "" for none, an array, a Size, or a number in the type of the other operands
Size = Any  # an int, or a RunTimeSize

MOST_TABLE_ITEMS = 1 << 24  # of a constant or a result that a rule makes up
GIVE_BOOL = frozenset("Equal Less Greater LessOrEqual GreaterOrEqual IsNaN IsInf".split())
GIVE_INT64 = frozenset("Shape Size ArgMax ArgMin NonZero".split())


class NotApplicableError(Exception):
    """The rule has no form for this node."""


def require(condition: Any) -> None:
    if not condition:
        raise NotApplicableError


@dataclass(frozen=True)
class Place:
    """The nodes of a minimal case, in order, and those of them that are blamed."""

    facts: Facts
    nodes: Sequence[onnx.NodeProto]
    culprits: Sequence[onnx.NodeProto]
    kind: str
    alike: bool = False  # the culprits have one fault each, not one together, so a form is for all of them


@dataclass(frozen=True, eq=False)
class RunTimeSize:
    """A size that the model computes, as an int64 scalar. Arithmetic on it adds nodes, so it can stand for an int."""

    builder: Builder
    name: str

    def _combined(self, op_type: str, other: Size, neutral: int) -> RunTimeSize:
        if other == neutral:
            return self
        return RunTimeSize(self.builder, self.builder.emit(op_type, [self, other], {})[0])

    def __add__(self, other: Size) -> RunTimeSize:
        return self._combined("Add", other, 0)

    def __sub__(self, other: Size) -> RunTimeSize:
        return self._combined("Sub", other, 0)

    def __mul__(self, other: Size) -> RunTimeSize:
        return self._combined("Mul", other, 1)

    def __floordiv__(self, other: Size) -> RunTimeSize:
        """Of a size that is not negative."""
        return self._combined("Div", other, 1)

    def __mod__(self, other: Size) -> RunTimeSize:
        return self - self // other * other

    __radd__, __rmul__ = __add__, __mul__


class Builder:
    """`b.Add(x, 1)` adds a node and returns the name of its result.

    A keyword, as in `b.ReduceSum(x, axes=[1])`, becomes an attribute or an input, whichever the model's opset has.

    `dim` and `dims` give sizes that hold for every input, computed at run time where need be, unless `fix_sizes` is
    set. `size`, `shape` and `value` give the sample's, and record that as an assumption. They raise
    NotApplicableError if the data decides it.
    """

    def __init__(self, facts: Facts, node: onnx.NodeProto, *, fix_sizes: bool = False) -> None:
        self.fix_sizes = fix_sizes
        self.computes_sizes = False
        self.facts = facts
        self.node = node
        self.op = node.op_type
        self.opset = facts.opset
        self.schema = find_schema(node.op_type, facts.opset) if node.domain in STANDARD else None
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self.assumptions = NOTHING
        self.ranges: set[str] = set()
        self._dtypes: dict[str, np.dtype] = {}
        self._stem = next((name for name in node.output if name), node.name)

    # What is known of the node.

    def assume(self, needs: Needs) -> None:
        if needs is None:
            raise NotApplicableError
        self.assumptions |= needs

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or the fixed input that has that name in the operator's schema, as plain Python."""
        given = next((one for one in self.node.attribute if one.name == name), None)
        if given is None and self.schema:
            slots = [one.name for one in self.schema.inputs]
            if name in slots and (source := self.input(slots.index(name))):
                return self.value(source).tolist()
            if name in self.schema.attributes and self.schema.attributes[name].default_value.type:
                given = self.schema.attributes[name].default_value
        return default if given is None else _plain(helper.get_attribute_value(given))

    def input(self, slot: int) -> str:
        return self.node.input[slot] if slot < len(self.node.input) else ""

    def wants(self, slot: int) -> bool:
        """Whether anything reads that output."""
        return slot < len(self.node.output) and self.node.output[slot] in self.facts.used

    @property
    def result(self) -> str:
        return self._stem

    def dtype(self, name: str) -> np.dtype:
        if name in self._dtypes:
            return self._dtypes[name]
        require(self.facts.knows(name))
        return self.facts.dtype(name)

    def is_float(self, name: str) -> bool:
        return "float" in self.dtype(name).name

    def rank(self, name: str) -> int:
        require(self.facts.knows(name))
        self.assume(self.facts.rank_needs[name])
        return len(self.facts.shape(name))

    def axis(self, name: str, default: int | None = None) -> int:
        """The node's `axis`, counted from the start of that tensor."""
        return int(self.get("axis", default)) % max(self.rank(name), 1)

    def size(self, name: str, axis: int) -> int:
        require(-self.rank(name) <= axis < self.rank(name))
        self.assume(self.facts.size_needs(name, axis))
        return self.facts.shape(name)[axis]

    def shape(self, name: str) -> list[int]:
        return [self.size(name, axis) for axis in range(self.rank(name))]

    def dim(self, name: str, axis: int) -> Size:
        require(-self.rank(name) <= axis < self.rank(name))
        needs = self.facts.size_needs(name, axis)
        if needs == NOTHING or (self.fix_sizes and needs is not None):
            return self.size(name, axis)
        self.computes_sizes = True
        return RunTimeSize(self, self.Gather(self.Shape(name), axis % self.rank(name)))

    def dims(self, name: str) -> list[Size]:
        return [self.dim(name, axis) for axis in range(self.rank(name))]

    def value(self, name: str) -> np.ndarray:
        require(self.facts.knows(name))
        self.assume(self.facts.value_needs[name])
        return np.asarray(self.facts.array(name))

    # New nodes.

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *operands, **keywords: self.emit(op_type, operands, keywords)[0]

    def emit(
        self, op_type: str, operands: Sequence[Operand], keywords: dict[str, Any], count: int = 1
    ) -> list[str]:
        known = find_schema(op_type, self.opset)
        if known is None or known.deprecated:
            raise NotApplicableError
        operands = [one.name if isinstance(one, RunTimeSize) else one for one in operands]
        typed = operands[1:] if op_type == "Where" else operands
        dtype = next((self.dtype(one) for one in typed if isinstance(one, str) and self._has_type(one)), None)
        inputs = [
            one if isinstance(one, str) else self.constant(one, _number_type(one, dtype)) for one in operands
        ]
        slots, attributes = [one.name for one in known.inputs], {}
        for name, value in keywords.items():
            if value is None:
                continue
            if isinstance(value, list) and any(isinstance(one, RunTimeSize) for one in value):
                require(name in slots)
                value = self.vector(value)
            if name in known.attributes:
                attributes[name] = _attribute(name, value, known.attributes[name].type)
                continue
            require(name in slots)
            inputs += [""] * (slots.index(name) + 1 - len(inputs))
            inputs[slots.index(name)] = value if isinstance(value, str) else self.constant(value)
        while inputs and not inputs[-1]:
            inputs.pop()
        outputs = [self.new_tensor(op_type) for _ in range(count)]
        self.nodes.append(
            onnx.NodeProto(op_type=op_type, input=inputs, output=outputs, attribute=attributes.values())
        )
        first = inputs[op_type == "Where"] if inputs else ""
        if op_type in GIVE_BOOL or op_type in GIVE_INT64:
            self._dtypes[outputs[0]] = np.dtype(bool if op_type in GIVE_BOOL else np.int64)
        elif self._has_type(first):
            self._dtypes.update(dict.fromkeys(outputs, self.dtype(first)))
        return outputs

    def again(self, *operands: Operand, **changes: Any) -> list[str]:
        """The same operator on other operands. A keyword set to None is dropped."""
        require(self.schema)
        attributes = {one.name: one for one in self.node.attribute}
        outputs = self.emit(self.op, operands, attributes | changes, len(self.node.output))
        for slot, (old, new) in enumerate(zip(self.node.output, outputs, strict=True)):
            if not old:
                self.nodes[-1].output[slot] = ""
            elif self.facts.knows(old) and self.dtype(old) != self.dtype(self.input(0) or old):
                self._dtypes[new] = self.dtype(old)
        return outputs

    def new_tensor(self, role: str, dtype: np.dtype | None = None) -> str:
        name = self.facts.new_name(f"{self._stem}_{role}")
        if dtype is not None:
            self._dtypes[name] = dtype
        return name

    def constant(self, value: Any, dtype: Any = None) -> str:
        """Plain integers become int64 and plain floats float32, unless `dtype` is given."""
        array = np.asarray(value, dtype)
        if dtype is None and not isinstance(value, (np.ndarray, np.generic)) and array.dtype.kind != "b":
            array = array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)
        require(array.size <= MOST_TABLE_ITEMS)
        name = self.new_tensor("constant", array.dtype)
        self.constants[name] = numpy_helper.from_array(array, name)
        return name

    def cast(self, name: str, dtype: Any, *, always: bool = False) -> str:
        if not always and self.dtype(name) == dtype:
            return name
        result = self.Cast(name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        self._dtypes[result] = np.dtype(dtype)
        return result

    def scalar(self, size: Size) -> str:
        return size.name if isinstance(size, RunTimeSize) else self.constant(size, np.int64)

    def vector(self, sizes: Sequence[Size]) -> str:
        if not any(isinstance(size, RunTimeSize) for size in sizes):
            return self.constant(list(sizes), np.int64)
        return self.concat([self.unsqueeze(self.scalar(size), [0]) for size in sizes], 0)

    def steps(self, count: Size) -> str:
        """0, 1, 2 and so on."""
        if isinstance(count, RunTimeSize):
            return self.Range(np.int64(0), count, np.int64(1))
        require(count <= MOST_TABLE_ITEMS)
        return self.constant(np.arange(count, dtype=np.int64))

    def reshape(self, name: str, shape: Sequence[Size]) -> str:
        """A 0 means 0. A single size that is only known at run time is left to Reshape to work out."""
        unknown = [size for size in shape if isinstance(size, RunTimeSize) or size == -1]
        if len(unknown) == 1 and 0 not in shape:
            return self.Reshape(name, shape=[-1 if size is unknown[0] else size for size in shape])
        may_be_empty = 0 in shape or (unknown and -1 not in shape and self.opset >= 14)
        return self.Reshape(name, shape=list(shape), allowzero=1 if may_be_empty else None)

    def select(self, condition: str, x: Operand, y: Operand, dtype: np.dtype) -> str:
        """Where, which few runtimes have for booleans."""
        if dtype != "bool":
            return self.Where(condition, x, y)
        return self.Or(self.And(condition, x), self.And(self.Not(condition), y))

    def within(self, x: str, bound: float, result: str) -> str:
        """`result` where the size of the node's input `x` is at most `bound`, and NaN beyond. The edit says so."""
        name = self.node.name.replace("; ", ";")
        self.ranges.add(f'the input of {self.op} "{name}" is within ±{bound:g}')
        return self.Where(self.Greater(self.Abs(x), bound), math.nan, result)

    def transpose(self, name: str, order: Sequence[int]) -> str:
        return name if list(order) == sorted(order) else self.Transpose(name, perm=list(order))

    def unsqueeze(self, name: str, axes: Sequence[int]) -> str:
        return self.Unsqueeze(name, axes=list(axes)) if axes else name

    def slice(self, name: str, axis: int, start: Size, end: Size) -> str:
        return self.Slice(name, starts=[start], ends=[end], axes=[axis])

    def concat(self, names: Sequence[str], axis: int) -> str:
        return names[0] if len(names) == 1 else self.Concat(*names, axis=axis)

    def extreme(self, name: str, *, lowest: bool) -> np.ndarray:
        """The value of that tensor's type below, or above, which there is none."""
        dtype = self.dtype(name)
        if self.is_float(name):
            return np.array(-np.inf if lowest else np.inf, dtype)
        require(dtype.kind in "iu")
        return np.array(ml_dtypes.iinfo(dtype).min if lowest else ml_dtypes.iinfo(dtype).max, dtype)

    def finish(self, rule: str, description: str, results: str | Sequence[str]) -> Patch:
        """`results` take the names of the node's outputs. One that nothing reads may be "" or left out."""
        results = [results] if isinstance(results, str) else list(results)
        results += [""] * (len(self.node.output) - len(results))
        made, names = {name for node in self.nodes for name in node.output}, dict[str, str]()
        for slot, (old, new) in enumerate(zip(self.node.output, results, strict=False)):
            require(new or not self.wants(slot))
            if old and new:
                names[new if new in made and new not in names else self.Identity(new)] = old
        for node in walk(self.nodes):
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        self._drop_unread()
        same_operator = next((node for node in self.nodes if node.op_type == self.op and not node.name), None)
        for node in self.nodes:
            node.name = (
                self.node.name
                if node is same_operator
                else self.facts.new_name(f"{self.node.name}_{node.name or node.op_type}")
            )
            node.metadata_props.extend(() if node.metadata_props else self.node.metadata_props)
        require(not self._changes_nothing())
        replaced = {self.node.name: self.nodes}
        return Patch(
            rule, description, replaced, self.constants, self.assumptions, ranges=frozenset(self.ranges)
        )

    def _drop_unread(self) -> None:
        needed, kept = set(self.node.output) - {""}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed.update(reads(node))
        self.nodes = kept[::-1]
        self.constants = {name: tensor for name, tensor in self.constants.items() if name in needed}

    def _has_type(self, name: str) -> bool:
        return name in self._dtypes or self.facts.knows(name)

    def _changes_nothing(self) -> bool:
        if [(node.op_type, node.output) for node in self.nodes] != [(self.op, self.node.output)]:
            return False
        new, old = self.nodes[0], self.node
        attributes = [
            {one.name: helper.get_attribute_value(one) for one in node.attribute} for node in (new, old)
        ]
        inputs = [[name for name in node.input if name] for node in (new, old)]
        return (
            attributes[0] == attributes[1]
            and len(inputs[0]) == len(inputs[1])
            and all(map(self._same, *inputs))
        )

    def _same(self, new: str, old: str) -> bool:
        if new not in self.constants or old not in self.facts.initializers:
            return new == old
        ours, theirs = numpy_helper.to_array(self.constants[new]), self.facts.array(old)
        return ours.dtype == theirs.dtype and np.array_equal(ours, theirs)


def _number_type(operand: Operand, dtype: np.dtype | None) -> np.dtype | None:
    return None if isinstance(operand, (np.ndarray, np.generic)) else dtype


def _attribute(name: str, value: Any, kind: Any) -> onnx.AttributeProto:
    if isinstance(value, onnx.AttributeProto):
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if kind == onnx.AttributeProto.FLOAT:
        value = float(value)
    return helper.make_attribute(name, value, attr_type=int(kind))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode() if isinstance(value, bytes) else value
