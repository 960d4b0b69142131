"""A loaded model: a small protobuf whose large weights stay on disk."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxdbg.base.errors import OnnxdbgError

LFS_POINTER = b"version https://git-lfs"
LFS_REMEDY = "Fetch the real file with `git lfs pull`."
VARYING = "onnxdbg.varying"


@dataclass(frozen=True)
class ModelLocation:
    """Where a model's external weights are to be found."""

    folder: Path
    file: Path | None = None


@dataclass(frozen=True)
class Model:
    """Nodes are sorted and uniquely named. Every external tensor lies in a real file under `weights`."""

    proto: onnx.ModelProto
    weights: Path | None = None
    changes: tuple[str, ...] = ()  # made in loading, to what a converter might refuse in the user's own file

    def with_weights(self) -> onnx.ModelProto:
        """A copy that holds its own weights."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        read_weights(proto, self.weights)
        return proto

    def weight_bytes(self) -> int:
        return external_bytes(all_tensors(self.proto))

    def with_varying(self, symbols: Mapping[str, list[str]]) -> Model:
        """The same model with this record of `varying`, or with none."""
        if symbols == varying(self.proto):
            return self
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        del proto.metadata_props[:]
        proto.metadata_props.extend(entry for entry in self.proto.metadata_props if entry.key != VARYING)
        if symbols:
            proto.metadata_props.add(key=VARYING, value=json.dumps(symbols))
        return Model(proto, self.weights, self.changes)


def varying(proto: onnx.ModelProto) -> dict[str, list[str]]:
    """By tensor, a symbol for each axis on which the samples differ, and "" for the others.

    It is recorded in the model, so that every cut, edit and minimal case is converted as the whole was.
    """
    text = next((entry.value for entry in proto.metadata_props if entry.key == VARYING), "{}")
    try:
        return {name: list(map(str, symbols)) for name, symbols in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError):  # a reproducer's model has the record, and may be edited
        return {}


def varying_inputs(proto: onnx.ModelProto) -> dict[str, list[int]]:
    """The axes on which the samples differ, by input."""
    symbols = varying(proto)
    axes = {
        v.name: [at for at, name in enumerate(symbols.get(v.name, ())) if name] for v in proto.graph.input
    }
    return {name: some for name, some in axes.items() if some}


def read_weights(proto: onnx.ModelProto, folder: Path | None) -> None:
    """Move external tensors into `proto`. onnx's own loader refuses hard links, which caches use."""
    if folder is None:
        return
    for tensor in external_tensors(proto):
        tensor.raw_data = _external_data(tensor, folder)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _external_data(tensor: onnx.TensorProto, folder: Path) -> bytes:
    """Refuses what is no longer as `locate_weights` found it."""
    entries = external_entries(tensor)
    path, remedy = folder / entries["location"], "Run the comparison again on the model as it is now."
    try:
        with path.open("rb") as file:
            file.seek(int(entries["offset"]))
            data = file.read(int(entries["length"]))
    except FileNotFoundError:
        raise OnnxdbgError(f"The weights file {path} has gone since the model was loaded. {remedy}") from None
    if "checksum" in entries and entries["checksum"] != str(zlib.crc32(data)):
        raise OnnxdbgError(
            f"The weights of {tensor.name!r} in {path} have changed since the model was loaded, so they are not "
            f"the ones that were checked. {remedy}"
        )
    return data


def external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def external_bytes(tensors: Iterable[onnx.TensorProto]) -> int:
    return sum(int(external_entries(tensor).get("length", 0)) for tensor in tensors)


def external_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (tensor for tensor in all_tensors(proto) if tensor.data_location == onnx.TensorProto.EXTERNAL)


def all_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Initializers and tensor attributes, in subgraphs and functions too."""
    yield from proto.graph.initializer
    for node in all_nodes(proto):
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.TENSOR:
                yield attribute.t
            elif attribute.type == onnx.AttributeProto.GRAPH:
                yield from attribute.g.initializer
            else:
                yield from attribute.tensors


def sparse_tensors(proto: onnx.ModelProto) -> Iterator[onnx.SparseTensorProto]:
    for graph in all_graphs(proto):
        yield from graph.sparse_initializer
    yield from (attribute.sparse_tensor for attribute in sparse_constants(proto))


def sparse_constants(proto: onnx.ModelProto) -> list[onnx.AttributeProto]:
    constants = (node for node in all_nodes(proto) if node.op_type == "Constant")
    return [a for node in constants for a in node.attribute if a.HasField("sparse_tensor")]


def all_nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """In subgraphs and functions too."""
    for nodes in (proto.graph.node, *(function.node for function in proto.functions)):
        yield from walk(nodes)


def all_graphs(proto: onnx.ModelProto) -> list[onnx.GraphProto]:
    """The main graph and every subgraph, also those in functions."""
    return [proto.graph, *(graph for node in all_nodes(proto) for graph in subgraphs(node).values())]


def subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {a.name: a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH}


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each node, then the nodes of its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node).values():
            yield from walk(graph.node)


def reads(node: onnx.NodeProto) -> list[str]:
    """The tensors that a node needs, with those that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node).values():
        names += captures(graph)
    return list(dict.fromkeys(names))


def captures(graph: onnx.GraphProto) -> list[str]:
    """The tensors that a subgraph takes from the graphs around it."""
    local = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    local.update(name for node in graph.node for name in node.output)
    used = [name for node in graph.node for name in reads(node)] + [value.name for value in graph.output]
    return [name for name in dict.fromkeys(used) if name not in local]
