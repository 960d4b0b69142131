"""The nodes of a user's model as seeds, each with the tensors that reach it on the reference."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from onnxdbg.api.diff import diff
from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import some
from onnxdbg.base.workspace import Workspace
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.load import load_model
from onnxdbg.graph.model import subgraphs, walk
from onnxdbg.sweep.variations import seeds, signature, spec
from onnxdbg.sweep.variations.variation import Variation
from onnxdbg.targets.resolve import default_reference

MOST_NODES_OF_AN_OPERATOR = 8


def model_nodes(source: Any, inputs: Any, shapes: Any, notes: list[str]) -> dict[str, list[Variation]]:
    """By operator. One used only inside subgraphs or functions has none, and starts from its node tests."""
    report = diff(
        source, inputs, default_reference(), progress=False, **({"shapes": shapes} if shapes else {})
    )
    workspace = Workspace()
    model = load_model(source, workspace.path, [])
    graph = Graph(model, [tensor.name for tensor in report.inputs])
    everywhere = [*walk(graph.nodes), *(node for f in model.proto.functions for node in walk(f.node))]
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
        arrays = {name: value(name) for name in names}
        if all(isinstance(array, np.ndarray) for array in arrays.values()):
            known = [at for at, name in enumerate(node.input) if name and graph.origin[name] != Origin.DATA]
            own.append(
                signature.with_source(seeds.from_node(node, model.proto, arrays, {}), known, "initializer")
            )
    return nodes


def _is_standard(node: onnx.NodeProto) -> bool:
    domain = "" if node.domain == "ai.onnx" else node.domain
    return any(schema.domain == domain for schema in spec.versions(node.op_type))
