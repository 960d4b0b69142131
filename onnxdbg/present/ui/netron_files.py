"""Netron's files, read from its installed package, and the copy of a graph that it is given to draw."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.graph.model import all_tensors, subgraphs, walk
from onnxdbg.present.ui import assets

# Not browser.js or index.js: our frame replaces them, and with them all that Netron does on the network.
MODULES = "base dagre flatbuffers grapher json onnx onnx-proto protobuf text view zip"
LARGEST_CONSTANT = 16  # elements: enough for shapes, axes and scalars, which explain a node
LONGEST_TEXT = 200  # bytes of a string attribute; a compiled context or a vocabulary is longer
_DATA_FIELDS = "raw_data float_data double_data int32_data int64_data uint64_data string_data"


@functools.cache
def viewer() -> bytes:
    """Netron and the frame that hosts it, packed."""
    names = ["index.html", "grapher.css", *(f"{module}.js" for module in MODULES.split())]
    files = {name: _read(name) for name in names}
    return assets.pack(
        {"files": files, "script": assets.script("frame.js"), "style": assets.read("frame.css")}
    )


def drawable(serialized: bytes) -> onnx.ModelProto:
    """The model without its weights, and without the notes in which exporters leave stack traces."""
    model = onnx.ModelProto.FromString(serialized)
    for tensor in all_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL or prod(tensor.dims) > LARGEST_CONSTANT:
            _clear(tensor, f"{_DATA_FIELDS} external_data data_location")
    attributes = [a for node in _nodes(model) for a in node.attribute]
    attributes += [default for function in model.functions for default in function.attribute_proto]
    for attribute in attributes:
        # Constant and the classical operators also keep weights as lists, as sparse tensors or as text.
        if max(len(attribute.floats), len(attribute.ints), len(attribute.strings)) > LARGEST_CONSTANT:
            _clear(attribute, "floats ints strings")
        if len(attribute.s) >= LONGEST_TEXT:
            _clear(attribute, "s")
        if attribute.HasField("t") and prod(attribute.t.dims) > LARGEST_CONSTANT:
            _clear(attribute.t, _DATA_FIELDS)
        if attribute.HasField("sparse_tensor"):
            _clear(attribute.sparse_tensor.values, _DATA_FIELDS)
            _clear(attribute.sparse_tensor.indices, _DATA_FIELDS)
    graphs = _graphs(model)
    values = [v for g in graphs for part in (g.input, g.output, g.value_info, g.initializer) for v in part]
    for part in (model, *model.functions, *graphs, *_nodes(model), *values):
        _clear(part, "doc_string metadata_props")
    _clear(model, "training_info")
    return model


def weight_types(model: onnx.ModelProto) -> dict[str, tuple[str, list[int]]]:
    """The dtype and shape of each initializer."""
    return {
        tensor.name: (_dtype_name(tensor.data_type), list(tensor.dims))
        for graph in _graphs(model)
        for tensor in graph.initializer
    }


def operator_docs(model: onnx.ModelProto) -> list[dict[str, Any]]:
    """The entries of Netron's 6 MB operator table that this model needs."""
    opsets = {opset.domain or "ai.onnx": opset.version for opset in model.opset_import}
    entries = []
    for domain, name in sorted({(node.domain or "ai.onnx", node.op_type) for node in _nodes(model)}):
        known = [e for e in _operators().get((domain, name), []) if e["version"] <= opsets.get(domain, 0)]
        entries += sorted(known, key=lambda entry: entry["version"])[-1:]
    return entries


@functools.cache
def _operators() -> dict[tuple[str, str], list[dict[str, Any]]]:
    table: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for entry in json.loads(_read("onnx-metadata.json")):
        entry.pop("examples", None)
        table.setdefault((entry["module"], entry["name"]), []).append(entry)
    return table


def _dtype_name(element_type: int) -> str:
    if element_type == onnx.TensorProto.STRING:
        return "string"
    return onnx.helper.tensor_dtype_to_np_dtype(element_type).name


def _graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(graph for node in _nodes(model) for graph in subgraphs(node).values())]


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    yield from walk(model.graph.node)
    for function in model.functions:
        yield from walk(function.node)


def _clear(message: Any, fields: str) -> None:
    for field in fields.split():
        message.ClearField(field)


def _read(name: str) -> str:
    spec = find_spec("netron")
    if spec is None or spec.origin is None:
        raise OnnxdbgError('Drawing the graph needs Netron. Install it with: pip install "netron>=9.3,<9.4"')
    return (Path(spec.origin).parent / name).read_text(encoding="utf-8")
