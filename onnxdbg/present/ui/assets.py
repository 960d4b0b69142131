"""The files that go to the browser: our scripts and styles, and Netron's, which are read from its package."""

from __future__ import annotations

import functools
import gzip
import json
import re
from collections.abc import Iterator
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.graph.model import subgraphs, walk

# Not browser.js or index.js: our frame replaces them, and with them all that Netron does on the network.
NETRON_MODULES = "base dagre flatbuffers grapher json onnx onnx-proto protobuf text view zip"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)


def read(name: str) -> str:
    return (files("onnxdbg.present.ui") / "static" / name).read_text(encoding="utf-8")


def script(entry: str) -> str:
    """A module and those that it imports as one module, since a widget or an offline page can fetch none."""
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in sources:
            source = read(name)
            for imported in _IMPORT.findall(source):
                add(imported)
            sources[name] = _IMPORT.sub("", source)

    add(entry)
    return "\n".join(sources.values())


def pack(content: Any) -> bytes:
    """Bytes, or else JSON, in the form that the browser's DecompressionStream opens."""
    if not isinstance(content, bytes):
        content = json.dumps(content, separators=(",", ":"), allow_nan=False).encode()
    return gzip.compress(content, compresslevel=4, mtime=0)


@functools.cache
def viewer() -> bytes:
    """Netron and the frame that hosts it, packed."""
    names = ["index.html", "grapher.css", *(f"{module}.js" for module in NETRON_MODULES.split())]
    sources = {name: _read_netron(name) for name in names}
    return pack({"files": sources, "script": script("frame.js"), "style": read("frame.css")})


def weight_types(model: onnx.ModelProto) -> dict[str, tuple[str, list[int]]]:
    """The dtype and shape of each initializer."""
    return {
        tensor.name: (dtype_name(tensor.data_type), list(tensor.dims))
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
    for entry in json.loads(_read_netron("onnx-metadata.json")):
        entry.pop("examples", None)
        table.setdefault((entry["module"], entry["name"]), []).append(entry)
    return table


def dtype_name(element_type: int) -> str:
    if element_type == onnx.TensorProto.STRING:
        return "string"
    return onnx.helper.tensor_dtype_to_np_dtype(element_type).name


def _graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(graph for node in _nodes(model) for graph in subgraphs(node).values())]


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    yield from walk(model.graph.node)
    for function in model.functions:
        yield from walk(function.node)


def _read_netron(name: str) -> str:
    spec = find_spec("netron")
    if spec is None or spec.origin is None:
        raise OnnxdbgError('Drawing the graph needs Netron. Install it with: pip install "netron>=9.3,<9.4"')
    return (Path(spec.origin).parent / name).read_text(encoding="utf-8")
