"""The rewrite with some of the original's nodes put back, as a model that can be run and shipped."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.graph.edit import Editor, drop_dead, rename, rename_reads, rename_writes
from onnxdbg.graph.index import Origin
from onnxdbg.graph.model import Model, external_bytes, read_weights
from onnxdbg.graph.order import sort_and_name
from onnxdbg.graph.types import element_type, is_array, static_dims
from onnxdbg.measure.distance import HALF_MAX
from onnxdbg.measure.precision import FLOAT16, is_float
from onnxdbg.search.rewrite.search import RewriteSearch

MOST_FOLLOWER_BYTES = 1024


class Mixer:
    """Keeps what `diff` learnt of how the two graphs pair up. It holds no worker, so it may outlive the search."""

    def __init__(self, searches: Sequence[RewriteSearch]) -> None:
        first = searches[0]
        self.ours, self.theirs, self.pairs = first.runner.ours, first.runner.theirs, first.alignment.pairs
        self.traces = [one.expected for one in searches]
        self.feeds = [one.runner.feeds(one.alignment.pairs) for one in searches]  # of the rewrite
        self.runs = all(
            one.runner.worker is one.session.reference and one.untouched.values for one in searches
        )  # on the reference
        self._workspace = first.session.workspace
        self.dtypes = {
            name: (first.runner.seen.get(other.name) or first.runner.fed(name, other)).dtype
            for name, other in self.pairs.items()
        }
        lossy = (region for one in searches for region in one.regions if one.check(region).lossy)
        self.lossy = sorted(set(lossy), key=lambda region: region.nodes[::-1])
        self._shared: dict[str, bool] = {}
        self.overflows: list[list[str]] = []  # each stretch that does not fit float16
        self.faults: list[list[str]] = []  # the nodes of each other faulty region
        for one in searches:
            for region in one.faulty:
                halved = any(self.dtypes.get(name) == "float16" for name in (*region.inputs, *region.outputs))
                nodes = self.ours.main_nodes(region.nodes)
                if halved and one.check(region).kind == "nonfinite":
                    self._add_overflow(nodes)
                elif (names := [self.ours.names[at] for at in nodes]) not in self.faults:
                    self.faults.append(names)

    def mixed(self, nodes: Collection[str]) -> Model:
        """With these nodes of the original, and as many of their neighbours as it takes to reach paired tensors."""
        restored = self.ours.producers_of(self._paired_results(nodes), self.pairs)
        return _Splice(self, restored).model() if restored else self.theirs.model

    def with_followers(self, sites: Sequence[list[str]]) -> list[list[str]]:
        """Each site with the lossy regions after it that are no site, and have no weights to speak of.

        A MaxPool on codes adds no error of its own, but it would round the restored values again.
        """
        ours, found = self.ours, [list(nodes) for nodes in sites]
        site_of = {ours.position[name]: number for number, nodes in enumerate(sites) for name in nodes}
        for region in self.lossy:
            sources = [site_of[at] for name in region.inputs if (at := ours.producer.get(name)) in site_of]
            nodes = [at for at in ours.main_nodes(region.nodes) if at not in site_of]
            names = [ours.names[at] for at in nodes]
            if sources and nodes and self.added_bytes(names) <= MOST_FOLLOWER_BYTES:
                site_of |= dict.fromkeys(nodes, sources[0])
                found[sources[0]] += names
        return found

    def added_bytes(self, nodes: Collection[str]) -> int:
        """Of the original's weights that these nodes bring back. One that several read counts once."""
        ours = self.ours
        restored = ours.producers_of(self._paired_results(nodes), self.pairs)
        names = {name for at in restored for name in ours.reads[at] if name in ours.initializers}
        tensors = [ours.initializers[name] for name in names if not self.is_shared(name)]
        tensors += filter(
            None, (ours.attribute(at, "value") for at in restored if ours.ops[at] == "Constant")
        )
        return sum(tensor.ByteSize() for tensor in tensors) + external_bytes(tensors)

    def is_shared(self, name: str) -> bool:
        """Whether the rewrite still has this weight of the original, as it was."""
        if name not in self._shared:
            ours, theirs = self.ours.initializers[name], self.theirs.initializers.get(name)
            alike = theirs is not None and (ours.data_type, ours.dims) == (theirs.data_type, theirs.dims)
            values = (graph.initializer_value(name) for graph in (self.ours, self.theirs))
            self._shared[name] = alike and np.array_equal(*values)
        return self._shared[name]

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
        self.edit = Editor(self.graph, (*self.ours.origin, *self.ours.names))
        self.theirs_now: dict[str, str] = {}  # the rewrite's tensors that give way, by their old names
        self.ours_now: dict[str, str] = {}

    def model(self) -> Model:
        ours, graph = self.ours, self.graph
        needed = list(dict.fromkeys(name for at in self.restored for name in ours.reads[at]))
        weights = [name for name in needed if name in ours.initializers and not self.mixer.is_shared(name)]
        self._make_room([*ours.all_writes(self.restored), *weights])
        for name in needed:
            if name not in self.written and name not in ours.initializers:
                self._hand_in(name)
        copies = onnx.ModelProto()
        copies.graph.node.extend(ours.nodes[at] for at in self.restored)
        copies.graph.initializer.extend(ours.initializers[name] for name in weights)
        rename(copies.graph, self.ours_now)
        folder = self.theirs.model.weights or ours.model.weights
        if ours.model.weights != folder:
            read_weights(copies, ours.model.weights)
        self._hand_back([name for name in ours.all_writes(self.restored) if name in self.pairs])
        names = {ours.names[at] for at in self.restored}
        for node in (node for node in graph.node if node.name in names):
            node.name = self.edit.fresh(f"{node.name}_rewritten")
        graph.MergeFrom(copies.graph)
        self._import_what_the_original_does()
        self._free_sizes()
        drop_dead(graph)
        del graph.value_info[:]  # some of the declared types no longer hold
        sort_and_name(self.proto)
        return Model(self.proto, folder)

    def _make_room(self, names: Sequence[str]) -> None:
        """Where both have a name, the rewrite's tensor is renamed, unless it is an input or an output."""
        for name in names:
            other = self.pairs.get(name)
            if name in self.theirs.inputs or name in self.theirs.outputs:
                if not (other and other.name == name and self._is_plain(name)):
                    self.ours_now[name] = self.edit.fresh(f"{name}_restored")
            elif name in self.theirs.origin:
                self.theirs_now[name] = self.edit.fresh(f"{name}_rewritten")
        rename(self.graph, self.theirs_now)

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
                source = self._quantizing(
                    "DequantizeLinear", name, source, self.edit.fresh(f"{name}_decoded")
                )
            if not other.quant or dtype != "float32":
                wide = self.edit.fresh(f"{name}_{dtype}")
                source = self.edit.add("Cast", source, output=wide, to=element_type(dtype))
        self.ours_now[name] = source

    def _hand_back(self, names: Sequence[str]) -> None:
        """Let the rewrite's nodes read the restored values of these tensors."""
        results = {name: self.theirs_now.get(self.pairs[name].name, self.pairs[name].name) for name in names}
        rename_writes(self.graph.node, {n: self.edit.fresh(f"{n}_unused") for n in results.values()})
        aliases = {}
        for name, result in results.items():
            source = self.ours_now.get(name, name)
            if self.pairs[name].quant:
                self._quantizing("QuantizeLinear", name, source, result)
            elif not self._is_plain(name):
                self.edit.add("Cast", source, output=result, to=element_type(self.mixer.dtypes[name]))
            elif result not in self.theirs.outputs:
                aliases[result] = source
            elif result != source:
                self.edit.add("Identity", source, output=result)
        rename_reads(self.graph.node, aliases)

    def _is_plain(self, name: str) -> bool:
        """Whether the rewrite holds the tensor in the original's type."""
        expected = self.mixer.traces[0][name]
        return not is_array(expected) or self.mixer.dtypes[name] == expected.dtype

    def _quantizing(self, op: str, name: str, source: str, result: str) -> str:
        quant = self.pairs[name].quant
        assert quant
        scale = self.edit.constant(quant.scale.astype(np.float32), f"{name}_scale")
        zero = self.edit.constant(np.broadcast_to(quant.zero, quant.scale.shape), f"{name}_zero_point")
        axis: dict[str, Any] = {"axis": quant.axis, **({"block_size": quant.block} if quant.block else {})}
        return self.edit.add(op, source, scale, zero, output=result, **(axis if quant.scale.size > 1 else {}))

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
