"""A node's inputs and attributes, as a report shows them."""

from __future__ import annotations

import onnx
from onnx import AttributeProto

from onnxdbg.graph.model import reads

MOST_CHARACTERS = 200
MOST_SHOWN_BYTES = 256


def input_names(node: onnx.NodeProto) -> list[str]:
    """With what its bodies read from outside."""
    return [*node.input, *(name for name in reads(node) if name not in node.input)]


def attribute_texts(node: onnx.NodeProto) -> dict[str, str]:
    return {attribute.name: _text(attribute)[:MOST_CHARACTERS] for attribute in node.attribute}


def _text(attribute: AttributeProto) -> str:
    if attribute.ref_attr_name:
        return f"@{attribute.ref_attr_name}"
    if attribute.type == AttributeProto.GRAPH:
        return f"graph of {len(attribute.g.node)} nodes"
    if attribute.type == AttributeProto.TENSOR:
        return _tensor_text(attribute.t)
    if attribute.type == AttributeProto.FLOAT:
        return f"{attribute.f:.7g}"
    if attribute.type == AttributeProto.FLOATS:
        return f"[{', '.join(f'{number:.7g}' for number in attribute.floats[:MOST_CHARACTERS])}]"
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode("utf-8", "replace")
    if attribute.type == AttributeProto.STRINGS:
        return str([item.decode("utf-8", "replace") for item in attribute.strings[:MOST_CHARACTERS]])
    if attribute.type == AttributeProto.INT:
        return str(attribute.i)
    if attribute.type == AttributeProto.INTS:
        return str(attribute.ints[:MOST_CHARACTERS])
    return AttributeProto.AttributeType.Name(attribute.type).lower()


def _tensor_text(tensor: onnx.TensorProto) -> str:
    text = f"{onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name}[{','.join(map(str, tensor.dims))}]"
    if tensor.data_location == onnx.TensorProto.EXTERNAL or tensor.ByteSize() > MOST_SHOWN_BYTES:
        return text
    return f"{text} {onnx.numpy_helper.to_array(tensor).tolist()}"
