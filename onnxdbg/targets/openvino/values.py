"""Values into and out of OpenVINO.

These functions are copied into reproducers, so they import what they use.
"""

from __future__ import annotations

from typing import Any


def input_names(model: Any, network: Any, names: list[str]) -> list[str]:
    """OpenVINO keeps the inputs' order, but may drop one or name it after a later tensor that equals it."""
    if len(network.inputs) == len(names):
        return names
    sources = {output: node.input for node in model.graph.node for output in node.output}
    found = []
    for port in network.inputs:
        pending = sorted(port.names, key=lambda name: name in names)
        while (name := pending.pop()) not in names or name in found:
            pending += reversed(sources.get(name, ()))
        found.append(name)
    return found


def to_openvino(array: Any) -> Any:
    import numpy as np
    import openvino as ov
    from onnx import numpy_helper

    if array.dtype == object:
        return ov.Tensor(array.astype(str))
    if array.dtype.isbuiltin != 2:  # 2: a type that numpy itself lacks
        return array
    short = array.dtype.name.replace("float8_", "f8").replace("float4_", "f4").replace("bfloat", "bf")
    short = short.replace("uint", "u").replace("int", "i").removesuffix("fn").replace("m0fnu", "m0")
    tensor = ov.Tensor(getattr(ov.Type, short), ov.Shape(array.shape))
    tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(
        numpy_helper.from_array(array).raw_data, np.uint8
    )
    return tensor


def from_openvino(tensor: Any) -> Any:
    from onnx import TensorProto, numpy_helper

    kind = tensor.element_type.get_type_name()
    if kind == "string":
        return tensor.str_data.astype(object).reshape(tuple(tensor.shape))
    narrow = {"bf16": "BFLOAT16", "i4": "INT4", "u4": "UINT4", "u2": "UINT2", "f4e2m1": "FLOAT4E2M1"}
    narrow |= {"f8e4m3": "FLOAT8E4M3FN", "f8e5m2": "FLOAT8E5M2", "f8e8m0": "FLOAT8E8M0"}
    if kind not in narrow:
        return tensor.data.copy()
    data_type, raw = getattr(TensorProto, narrow[kind]), tensor.data.tobytes()
    return numpy_helper.to_array(TensorProto(data_type=data_type, dims=list(tensor.shape), raw_data=raw))
