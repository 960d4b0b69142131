"""The rewrite with some of the original's nodes put back, as a model that can be run and shipped."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.graph.cut import rename_reads
from onnxdbg.graph.index import Origin
from onnxdbg.graph.model import Model, read_weights, reads
from onnxdbg.graph.order import sort_and_name
from onnxdbg.graph.types import element_type, is_array, static_dims
from onnxdbg.measure.distance import HALF_MAX
from onnxdbg.measure.precision import FLOAT16, is_float
from onnxdbg.search.rewrite.search import RewriteSearch


class Mixer:
    """Keeps what `diff` learnt of how the two graphs pair up. It holds no worker, so it may outlive the search."""

    def __init__(self, comparisons: Sequence[RewriteSearch]) -> None:
        first = comparisons[0]
        self.ours, self.theirs, self.pairs = first.runner.ours, first.runner.theirs, first.alignment.pairs
        self.traces = [one.expected for one in comparisons]
        self.feeds = [one.runner.feeds(one.alignment.pairs) for one in comparisons]  # of the rewrite
        self.runs = all(
            one.runner.worker is one.session.reference and one.untouched.values for one in comparisons
        )  # on the reference
        self._workspace = first.session.workspace
        self.dtypes = {
            name: (first.runner.seen.get(other.name) or first.runner.fed(name, other)).dtype
            for name, other in self.pairs.items()
        }
        self.overflows: list[list[str]] = []  # each stretch that does not fit float16
        self.faults: list[list[str]] = []  # the nodes of each other faulty region
        for one in comparisons:
            for region in one.faulty:
                halved = any(self.dtypes.get(name) == "float16" for name in (*region.inputs, *region.outputs))
                nodes = one.alignment.data_nodes(region)
                if halved and one.check(region).kind == "nonfinite":
                    self._add_overflow(nodes)
                elif (names := [self.ours.names[at] for at in nodes]) not in self.faults:
                    self.faults.append(names)

    def mixed(self, nodes: Collection[str]) -> Model:
        """With these nodes of the original, and as many of their neighbours as it takes to reach paired tensors."""
        restored = self.ours.producers_of(self._paired_results(nodes), self.pairs)
        return _Splice(self, restored).model() if restored else self.theirs.model

    def outputs(self, values: Mapping[str, Stored]) -> dict[str, Any] | None:
        """The results of a mixed model by the original's names and in its types; None if one has no counterpart."""
        found = {}
        for name in self.ours.outputs:
            other, expected = self.pairs.get(name), self.traces[0][name]
            if other is None or other.name not in values:
                return None
            value = values[other.name].read()
            with contextlib.suppress(ValueError):
                value = other.quant.decode(value) if other.quant else value
            floats = is_array(expected) and is_float(expected.dtype) and isinstance(value, np.ndarray)
            found[name] = value.astype(numpy_dtype(expected.dtype)) if floats else value
        return found

    def _paired_results(self, names: Iterable[str]) -> set[str]:
        ours, found = self.ours, set[str]()
        pending = [ours.position[name] for name in names]
        seen = set(pending)
        while pending:
            for name in ours.writes[pending.pop()]:
                if name in self.pairs:
                    found.add(name)
                else:
                    pending += set(ours.consumers.get(name, ())) - seen
                    seen.update(pending)
        return found

    def _add_overflow(self, nodes: Iterable[int]) -> None:
        """Every node that writes or reads a tensor that does not fit belongs to the stretch."""
        ours, stretch = self.ours, set(nodes)
        pending = list(stretch)
        while pending:
            at = pending.pop()
            for name in filter(self._does_not_fit, (*ours.reads[at], *ours.writes[at])):
                near = {*ours.consumers.get(name, ()), ours.producer.get(name, at)}
                pending += near - stretch
                stretch |= near
        touching = [names for names in self.overflows if stretch.intersection(map(ours.position.get, names))]
        stretch.update(ours.position[name] for names in touching for name in names)
        self.overflows = [names for names in self.overflows if names not in touching]
        self.overflows.append([ours.names[at] for at in sorted(stretch)])

    def _does_not_fit(self, name: str) -> bool:
        if self.ours.origin[name] != Origin.DATA or self.traces[0][name].dtype not in ("float32", "float64"):
            return False
        sizes = [np.abs(trace[name].read()) for trace in self.traces]
        largest = [float(some[np.isfinite(some)].max(initial=0)) for some in sizes]
        return max(largest) > HALF_MAX or any(0 < size < FLOAT16.tiny for size in largest)


class _Splice:
    """Restored tensors keep the original's names, so that a later comparison pairs them."""

    def __init__(self, mixer: Mixer, restored: Sequence[int]) -> None:
        self.mixer = mixer
        self.ours, self.theirs, self.pairs = mixer.ours, mixer.theirs, mixer.pairs
        self.restored = restored
        self.written = set(self.ours.all_writes(restored))
        self.proto = copy.deepcopy(self.theirs.model.proto)
        self.graph = self.proto.graph
        self.taken = {*self.ours.origin, *self.theirs.origin, *self.ours.names, *self.theirs.names}
        self.theirs_now: dict[str, str] = {}  # the rewrite's tensors that give way, by their old names
        self.ours_now: dict[str, str] = {}
        self.added: list[onnx.NodeProto] = []

    def model(self) -> Model:
        ours, graph = self.ours, self.graph
        needed = list(dict.fromkeys(name for at in self.restored for name in ours.reads[at]))
        weights = [name for name in needed if name in ours.initializers]
        self._make_room([*ours.all_writes(self.restored), *weights])
        for name in needed:
            if name not in self.written and name not in weights:
                self._hand_in(name)
        nodes = [copy.deepcopy(ours.nodes[at]) for at in self.restored]
        rename_reads(nodes, self.ours_now)
        for node in nodes:
            node.output[:] = [self.ours_now.get(name, name) for name in node.output]
        copies = onnx.ModelProto(
            graph=onnx.GraphProto(node=nodes, initializer=[ours.initializers[name] for name in weights])
        )
        for tensor in copies.graph.initializer:
            tensor.name = self.ours_now.get(tensor.name, tensor.name)
        folder = self.theirs.model.weights or ours.model.weights
        if ours.model.weights != folder:
            read_weights(copies, ours.model.weights)
        self._hand_back([name for name in ours.all_writes(self.restored) if name in self.pairs])
        for node in graph.node:
            node.name = (
                self._new_name(f"{node.name}_rewritten")
                if ours.position.get(node.name) in self.restored
                else node.name
            )
        graph.node.extend([*copies.graph.node, *self.added])
        graph.initializer.extend(copies.graph.initializer)
        self._import_what_the_original_does()
        self._free_sizes()
        self._prune()
        sort_and_name(self.proto)
        return Model(self.proto, folder)

    def _make_room(self, names: Sequence[str]) -> None:
        """Where both have a name, the rewrite's tensor is renamed, unless it is an input or an output."""
        for name in names:
            other = self.pairs.get(name)
            if name in self.theirs.inputs or name in self.theirs.outputs:
                if not (other and other.name == name and self._is_plain(name)):
                    self.ours_now[name] = self._new_name(f"{name}_restored")
            elif name in self.theirs.origin:
                self.theirs_now[name] = self._new_name(f"{name}_rewritten")
        rename_reads(self.graph.node, self.theirs_now)
        for node in self.graph.node:
            node.output[:] = [self.theirs_now.get(name, name) for name in node.output]
        for tensor in self.graph.initializer:
            tensor.name = self.theirs_now.get(tensor.name, tensor.name)

    def _hand_in(self, name: str) -> None:
        """Let the restored nodes read the rewrite's value of a tensor."""
        if name not in self.pairs:  # an input that the rewrite no longer has
            self.graph.input.append(self.ours.inputs[name])
            return
        other = self.pairs[name]
        source = self.theirs_now.get(other.name, other.name)
        if not self._is_plain(name):
            dtype = self.mixer.traces[0][name].dtype
            if other.quant:
                source = self._quantizing("DequantizeLinear", name, source, self._new_name(f"{name}_decoded"))
            if not other.quant or dtype != "float32":
                source = self._add(
                    "Cast", [source], self._new_name(f"{name}_{dtype}"), to=element_type(dtype)
                )
        self.ours_now[name] = source

    def _hand_back(self, names: Sequence[str]) -> None:
        """Let the rewrite's nodes read the restored values of these tensors."""
        replaced, aliases = set(), {}
        for name in names:
            other, source = self.pairs[name], self.ours_now.get(name, name)
            result = self.theirs_now.get(other.name, other.name)
            replaced.add(result)
            if other.quant:
                self._quantizing("QuantizeLinear", name, source, result)
            elif not self._is_plain(name):
                self._add("Cast", [source], result, to=element_type(self.mixer.dtypes[name]))
            elif result not in self.theirs.outputs:
                aliases[result] = source
            elif result != source:
                self._add("Identity", [source], result)
        rename_reads(self.graph.node, aliases)
        for node in self.graph.node:
            node.output[:] = [self._new_name(f"{n}_unused") if n in replaced else n for n in node.output]

    def _is_plain(self, name: str) -> bool:
        """Whether the rewrite holds the tensor in the original's type."""
        expected = self.mixer.traces[0][name]
        return not is_array(expected) or self.mixer.dtypes[name] == expected.dtype

    def _quantizing(self, op: str, name: str, source: str, result: str) -> str:
        quant = self.pairs[name].quant
        assert quant
        scale, zero = (self._new_name(f"{name}_{role}") for role in ("scale", "zero_point"))
        self.graph.initializer.append(numpy_helper.from_array(quant.scale.astype(np.float32), scale))
        self.graph.initializer.append(
            numpy_helper.from_array(np.broadcast_to(quant.zero, quant.scale.shape), zero)
        )
        axis = {"axis": quant.axis, **({"block_size": quant.block} if quant.block else {})}
        return self._add(op, [source, scale, zero], result, **(axis if quant.scale.size > 1 else {}))

    def _add(self, op: str, inputs: list[str], result: str, **attributes: Any) -> str:
        self.added.append(
            helper.make_node(op, inputs, [result], self._new_name(f"{result}_{op}"), **attributes)
        )
        return result

    def _new_name(self, name: str) -> str:
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def _import_what_the_original_does(self) -> None:
        source, proto = self.ours.model.proto, self.proto
        domains = {one.domain for one in proto.opset_import}
        proto.opset_import.extend(one for one in source.opset_import if one.domain not in domains)
        proto.functions.extend(
            f for key, f in self.ours.functions.items() if key not in self.theirs.functions
        )
        proto.ir_version = max(proto.ir_version, source.ir_version, 4)

    def _free_sizes(self) -> None:
        """Where the rewrite fixed an input at a size that the samples do not have, take the original's sizes."""
        fits = all(
            size in (None, actual)
            for feeds in self.mixer.feeds
            for name, value in feeds.items()
            for size, actual in zip(static_dims(self.theirs.inputs[name]) or (), value.shape, strict=False)
        )
        declared = {
            self.pairs[n].name: v
            for n, v in (self.ours.inputs | self.ours.outputs).items()
            if n in self.pairs
        }
        for value in () if fits else (*self.graph.input, *self.graph.output):
            if value.name in declared and value.type.HasField("tensor_type"):
                value.type.tensor_type.shape.CopyFrom(declared[value.name].type.tensor_type.shape)

    def _prune(self) -> None:
        """The declared types of inner tensors go too, since some no longer hold."""
        graph = self.graph
        makers = {name: node for node in graph.node for name in node.output if name}
        used, pending = set[str](), [value.name for value in graph.output]
        while pending:
            if (name := pending.pop()) not in used:
                used.add(name)
                pending += reads(makers[name]) if name in makers else []
        listed = {value.name for value in graph.input}
        kept = onnx.GraphProto(
            node=[node for node in graph.node if not used.isdisjoint(node.output)],
            initializer=[
                tensor for tensor in graph.initializer if tensor.name in used or tensor.name in listed
            ],
        )
        del graph.node[:], graph.initializer[:], graph.value_info[:]
        graph.MergeFrom(kept)
