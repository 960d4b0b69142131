"""A case's values in ONNX's test layout."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxdbg.base.records import Case
from onnxdbg.present.reproduce.folder import FOLDER


class DataSet:
    def __init__(self, case: Case, graph: onnx.GraphProto) -> None:
        self.inputs = {name: source.read() for name, source in case.inputs.items()}
        self.outputs = {name: source.read() for name, source in case.expected.items()}
        self._optional = {v.name for v in (*graph.input, *graph.output) if v.type.HasField("optional_type")}

    @property
    def containers(self) -> dict[str, str]:
        """The kind of protobuf in each file that holds no plain tensor."""
        kinds = {file: self._kind(name, value) for file, name, value in self._entries()}
        return {file: kind.__name__ for file, kind in kinds.items() if kind is not onnx.TensorProto}

    def files(self) -> Iterator[tuple[str, bytes]]:
        for file, name, value in self._entries():
            yield f"{FOLDER}/{file}", _to_proto(self._kind(name, value), name, value).SerializeToString()

    def _entries(self) -> Iterator[tuple[str, str, Any]]:
        for role, values in (("input", self.inputs), ("output", self.outputs)):
            for index, (name, value) in enumerate(values.items()):
                yield f"{role}_{index}.pb", name, value

    def _kind(self, name: str, value: Any) -> type:
        if value is None or name in self._optional:
            return onnx.OptionalProto
        return onnx.SequenceProto if isinstance(value, list) else onnx.TensorProto


def _to_proto(kind: type, name: str, value: Any) -> Any:
    if kind is onnx.TensorProto:
        return numpy_helper.from_array(np.asarray(value), name)
    if kind is onnx.SequenceProto:
        return numpy_helper.from_list(value, name, onnx.SequenceProto.TENSOR)
    return numpy_helper.from_optional(value, name)
