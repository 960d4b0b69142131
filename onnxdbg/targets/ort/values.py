"""Values into and out of an onnxruntime session, whose Python interface knows only numpy's own types.

These functions are copied into reproducers, so they import what they use.
"""

from __future__ import annotations

from typing import Any


def run_session(session: Any, feeds: dict[str, Any]) -> list[Any]:
    import re

    outputs = session.get_outputs()
    if not any(re.search(r"bfloat16|float[468]e|int[24]\)", output.type) for output in outputs):
        narrow = {k: to_ort(v) for k, v in feeds.items() if hasattr(v, "dtype") and v.dtype.isbuiltin == 2}
        return [without_maps(value) for value in session.run(None, {**feeds, **narrow})]
    held = {name: to_ort(value) for name, value in feeds.items() if hasattr(value, "dtype")}
    for each in session.get_inputs():
        if isinstance(feeds.get(each.name), list):
            held[each.name] = to_ort_sequence(feeds[each.name], re.findall(r"\w+", each.type)[-1])
    values = session.run_with_ort_values(None, held)
    return [without_maps(from_ort(value, output.type)) for value, output in zip(values, outputs, strict=True)]


def to_ort(array: Any) -> Any:
    import ctypes

    import onnx
    import onnxruntime

    tensor = onnx.numpy_helper.from_array(array)
    if tensor.data_type == tensor.STRING:
        node = onnx.helper.make_node("Constant", [], ["y"], value=tensor)
        return session_of([node], []).run_with_ort_values(None, {})[0]
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    if array.size:
        ctypes.memmove(value.data_ptr(), tensor.raw_data, value.tensor_size_in_bytes())
    return value


def to_ort_sequence(arrays: list[Any], element: str) -> Any:
    from onnx import TensorProto, helper, numpy_helper

    names = [f"x{index}" for index in range(len(arrays))]
    nodes = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
        for name, array in zip(names, arrays, strict=True)
    ]
    if arrays:
        nodes.append(helper.make_node("SequenceConstruct", names, ["y"]))
    else:
        nodes.append(
            helper.make_node("SequenceEmpty", [], ["y"], dtype=getattr(TensorProto, element.upper()))
        )
    return session_of(nodes, []).run_with_ort_values(None, {})[0]


def from_ort(value: Any, kind: str) -> Any:
    import ctypes

    import onnx

    if not value.has_value():
        return None
    if not value.is_tensor():  # only a session turns a sequence into Python
        text = kind.removeprefix("optional(").replace("tensor(", "").replace(")", "")
        declared = text + "[]" + ")" * text.count("(")
        x = onnx.parser.parse_graph(f"g ({declared} x) => () {{}}").input[0]
        return session_of([], [x]).run(None, {"x": value})[0]
    if value.element_type() < onnx.TensorProto.BFLOAT16:
        return value.numpy().copy()
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw)
    return onnx.numpy_helper.to_array(tensor)


def session_of(nodes: list[Any], inputs: list[Any]) -> Any:
    import onnxruntime
    from onnx import ValueInfoProto, helper

    graph = helper.make_graph(nodes, "g", inputs, inputs or [ValueInfoProto(name="y")])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 16)])
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def without_maps(value: Any) -> Any:
    """A map, as from ZipMap, becomes an array of its values in the order of its keys."""
    import numpy as np

    if isinstance(value, list):
        return [without_maps(item) for item in value]
    if isinstance(value, dict):
        array = np.array([value[key] for key in sorted(value)])
        return array.astype(np.float32) if array.dtype == np.float64 else array
    return value


HELPERS: list[Any] = [run_session, to_ort, to_ort_sequence, from_ort, session_of, without_maps]
