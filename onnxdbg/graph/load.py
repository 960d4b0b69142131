"""From whatever a user calls a model to a Model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.graph.limits import check_structure
from onnxdbg.graph.model import Model
from onnxdbg.graph.order import sort_and_name
from onnxdbg.graph.read import read_source
from onnxdbg.graph.sparse import make_dense
from onnxdbg.graph.weights import locate_weights, move_weights_out


def load_model(source: Any, scratch: Path, notes: list[str]) -> Model:
    """Read a path, bytes, a ModelProto or an onnx_ir.Model, and leave it as it is."""
    if isinstance(source, Model):  # as a repair hands it to its check
        return source
    proto, origin = read_source(source)
    if not proto.graph.output:
        raise OnnxdbgError(
            "The model has no outputs, so there is nothing to compare. Add one to graph.output."
        )
    if not proto.opset_import:
        raise OnnxdbgError(
            "The model imports no opset, so it may be truncated. Download or export it again, "
            "or set its opset_import."
        )
    check_structure(proto)
    weights = locate_weights(proto, origin)
    if count := make_dense(proto):
        notes.append(
            f"Sparse tensors ({count}) were made dense, so the target was not tried on the sparse form."
        )
    if sort_and_name(proto):
        notes.append(
            "The model's nodes were not in topological order, as ONNX requires, and were sorted. "
            "A converter may refuse the model as it is."
        )
    weights = weights or move_weights_out(proto, scratch)
    # Protobuf frees a cleared field only with its whole message.
    small = onnx.ModelProto()
    small.CopyFrom(proto)
    return Model(small, weights)
