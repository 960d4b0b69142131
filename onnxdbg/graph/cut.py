"""Some of a graph's nodes as a model of their own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar, cast

import onnx

from onnxdbg.graph.edit import fresh_name, rename_reads
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.model import Model, varying, walk
from onnxdbg.graph.types import Value, inferred_types, is_array, static_dims, value_info

V = TypeVar("V", bound=Value)

# Marks the inputs and outputs that a cut made, so that a target may adapt them to a limit of its interface.
INTERMEDIATE = "intermediate"
MOST_FROZEN_BYTES = 64 << 20
MOST_UNPACKED_ITEMS = 256
IR_WITH_UNLISTED_INITIALIZERS = 4


@dataclass(frozen=True)
class Subgraph(Generic[V]):
    model: Model
    feeds: dict[str, V]


class Cutter(Generic[V]):
    """Cuts subgraphs out of `graph`. `known` holds the reference's value of each tensor, as far as it has run."""

    def __init__(self, graph: Graph, known: Mapping[str, V]) -> None:
        self.graph = graph
        self.known = known
        self.sized_outputs = False  # for a converter that refuses outputs without sizes
        self.keeps_value_info = True

    def cut(
        self,
        nodes: Sequence[int],
        outputs: Iterable[str],
        values: Mapping[str, V] | None = None,
        *,
        apart: bool = False,
        static: bool = False,
    ) -> Subgraph[V]:
        """`nodes`, in order, with `values` (by default the reference's) standing in for all other nodes.

        What a converter could know in advance stays a constant; only data becomes an input. With `apart`,
        the edges between the nodes are cut too. With `static`, every input gets the shape of its value.
        """
        graph, source = self.graph, self.graph.model.proto
        values = self.known if values is None else values
        proto = onnx.ModelProto(
            ir_version=max(source.ir_version, IR_WITH_UNLISTED_INITIALIZERS),
            opset_import=source.opset_import,
            producer_name=source.producer_name,
            functions=self._functions(nodes),
        )
        body = proto.graph
        body.name = source.graph.name or "subgraph"
        body.node.extend(graph.nodes[at] for at in nodes)
        produced = set(graph.all_writes(nodes))
        used = dict.fromkeys(name for at in nodes for name in graph.reads[at])
        needed = [name for name in graph.inputs if name in used] + [
            name for name in used if name not in graph.inputs
        ]
        aliases = {n: fresh_name(f"{n}_in", graph.origin) for n in needed if apart and n in produced}
        if aliases:
            rename_reads(body.node, aliases)
        feeds: dict[str, V] = {}
        for name in needed:
            if name in aliases or name not in produced:
                self._supply(body, feeds, name, aliases.get(name, name), values, static)
        wanted = dict.fromkeys(outputs)
        body.output.extend(self._output(name, static) for name in wanted)
        if graph.value_info and self.keeps_value_info and not static:
            inner = (name for name in graph.all_writes(nodes) if name not in wanted)
            body.value_info.extend(graph.value_info[name] for name in inner if name in graph.value_info)
        model = Model(proto, graph.model.weights)
        if self._varying and not static:
            owners = {alias: name for name, alias in aliases.items()}
            recorded = {
                name: self._varying.get(owners.get(name, name)) for name in sorted({*feeds, *produced})
            }
            model = model.with_varying({name: symbols for name, symbols in recorded.items() if symbols})
        return Subgraph(model, feeds)

    def _supply(
        self,
        body: onnx.GraphProto,
        feeds: dict[str, V],
        name: str,
        alias: str,
        values: Mapping[str, V],
        static: bool,
    ) -> None:
        graph = self.graph
        if name not in values:
            body.initializer.append(graph.initializers[name])
            if name in graph.inputs and graph.model.proto.ir_version >= IR_WITH_UNLISTED_INITIALIZERS:
                body.input.append(graph.inputs[name])
            return
        value = values[name]
        if self._stays_constant(name, value, static):
            body.initializer.append(onnx.numpy_helper.from_array(value.read(), alias))
            return
        declared = graph.inputs.get(name)
        if value.items and declared is None and not static and len(value.items) <= MOST_UNPACKED_ITEMS:
            # Converters that handle sequences inside a graph often refuse them as inputs.
            items = {f"{alias}~{at}": cast("V", item) for at, item in enumerate(value.items)}
            feeds.update(items)
            body.input.extend(value_info(key, item) for key, item in items.items())
            body.node.insert(
                0, onnx.helper.make_node("SequenceConstruct", list(items), [alias], f"{alias}~pack")
            )
            return
        feeds[alias] = value
        if declared is not None and not (static and declared.type.HasField("tensor_type")):
            body.input.append(declared)
        elif is_array(value):
            body.input.append(value_info(alias, value, None if static else self._dims(name, value)))
            if declared is None:
                body.input[-1].doc_string = INTERMEDIATE
        else:
            inferred = self._inferred.get(name)
            typed = value_info(alias, value) if inferred is None else inferred
            body.input.add(name=alias, type=typed.type)

    def _stays_constant(self, name: str, value: V, static: bool) -> bool:
        origin = self.graph.origin[name]
        if origin == Origin.DATA or not is_array(value) or value.nbytes > MOST_FROZEN_BYTES:
            return False
        lists_sizes = "int" in value.dtype and len(value.shape) < 2
        if (
            static
            or origin == Origin.CONSTANT
            or (lists_sizes and self.graph.ops[self.graph.producer[name]] != "Range")
        ):
            return True
        # A mask that is as long as a symbolic dimension would not fit its neighbours once frozen.
        return not any(isinstance(dim, str) for dim in self._dims(name, value))

    def _output(self, name: str, static: bool) -> onnx.ValueInfoProto:
        value = self.known.get(name)
        if name in self.graph.outputs and not static:
            return self.graph.outputs[name]
        if value is None:
            return onnx.ValueInfoProto(name=name)
        if not is_array(value) or self.graph.ops[self.graph.producer[name]] == "Optional":
            return self._inferred.get(name) or value_info(name, value)
        # Sizes are the converter's to work out: telling it would hide its mistakes, or turn them into errors.
        output = value_info(
            name, value, None if self.sized_outputs and not static else [None] * len(value.shape)
        )
        output.doc_string = INTERMEDIATE
        return output

    def _dims(self, name: str, value: V) -> list[int | str]:
        """Symbolic where the tensor takes its size from a symbolic input, as it does in the whole model."""
        guessed, symbols = self._guessed_dims(name, value), self._varying.get(name)
        if not self._varying:
            return guessed
        # What was seen to vary needs no guess. Any other axis must not get the symbol of one that varies.
        dims: list[int | str] = []
        for axis, (size, guess) in enumerate(zip(value.shape, guessed, strict=True)):
            if symbols and len(symbols) == len(guessed) and (symbol := symbols[axis]):
                dims.append(symbol if self._sizes[symbol] == size else f"{symbol}_{size}")
            else:
                dims.append(size if guess in self._sizes else guess)
        return dims

    @cached_property
    def _varying(self) -> dict[str, list[str]]:
        return varying(self.graph.model.proto)

    @cached_property
    def _sizes(self) -> dict[object, int | None]:
        """Of each symbol that varies, on this sample. The inputs come first."""
        sizes: dict[object, int | None] = {}
        for name in sorted(
            self._varying, key=lambda name: (name not in self.known, name not in self.graph.inputs)
        ):
            shape = dict(enumerate(self.known[name].shape)) if name in self.known else {}
            for axis, symbol in enumerate(self._varying[name]):
                sizes.setdefault(symbol, shape.get(axis))
        return sizes

    def _guessed_dims(self, name: str, value: V) -> list[int | str]:
        if not self._symbols:
            return list(value.shape)
        static = static_dims(self._inferred.get(name))
        if static is None or len(static) != len(value.shape):
            return [self._symbols.get(size, size) if size > 1 else size for size in value.shape]
        pairs = zip(value.shape, static, strict=True)
        return [self._symbols.get(size, size) if fixed is None else size for size, fixed in pairs]

    @cached_property
    def _symbols(self) -> dict[int, str]:
        """The name of each size that a symbolic dimension of an input has."""
        return {
            size: dim.dim_param or f"dim_{size}"
            for name, declared in self.graph.inputs.items()
            if name in self.known
            for dim, size in zip(declared.type.tensor_type.shape.dim, self.known[name].shape, strict=False)
            if not dim.HasField("dim_value") or dim.dim_value < 0
        }

    @cached_property
    def _inferred(self) -> dict[str, onnx.ValueInfoProto]:
        return inferred_types(self.graph.model.proto)

    def _functions(self, nodes: Sequence[int]) -> list[onnx.FunctionProto]:
        if not self.graph.functions:
            return []
        used: set[int] = set()
        pending = list(walk(self.graph.nodes[at] for at in nodes))
        while pending:
            function = self.graph.function(pending.pop())
            if function is not None and id(function) not in used:
                used.add(id(function))
                pending.extend(walk(function.node))
        return [function for function in self.graph.functions.values() if id(function) in used]
