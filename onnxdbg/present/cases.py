"""What a minimal case holds of the user's model and data, and whether that is too much to write unasked."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx
from google.protobuf.message import DecodeError

from onnxdbg.base.phrases import count, size_text, some
from onnxdbg.base.records import Case, Result
from onnxdbg.base.store import byte_count
from onnxdbg.graph.model import all_nodes, all_tensors
from onnxdbg.graph.weights import tensor_bytes
from onnxdbg.present.redaction import DATA_FIELDS, LARGEST_CONSTANT, without_notes

MOST_BYTES = 25 << 20  # what a public tracker takes as an attachment
# Up to these, a model is an example, whose case is bound to be all of it.
FEW_WEIGHT_BYTES, FEW_NODES = 256 << 10, 50
ALLOW_LARGE = "pass allow_large=True (--allow-large)"


@dataclass(frozen=True)
class Weights:
    """The constants of a model: tensors, and lists too long to be an operator's parameters."""

    sizes: dict[str, int]  # bytes by name
    inside: dict[str, int]  # the same, of those whose values are in the protobuf
    nodes: int

    @classmethod
    def of(cls, serialized: bytes | None) -> Weights:
        try:
            model = onnx.ModelProto.FromString(serialized or b"")
        except DecodeError:  # in a damaged report
            model = onnx.ModelProto()
        nodes = list(all_nodes(model))
        inside = {}
        for node in nodes:
            for attribute in node.attribute:
                name = (
                    "".join(node.output[:1])
                    if node.op_type == "Constant"
                    else f"{node.name}.{attribute.name}"
                )
                lengths = len(attribute.floats), len(attribute.ints), len(attribute.strings)
                if attribute.HasField("t"):
                    attribute.t.name = name
                elif max(lengths) > LARGEST_CONSTANT:
                    inside[name] = attribute.ByteSize()
        sizes = dict(inside)
        for tensor in all_tensors(model):
            sizes[tensor.name] = tensor_bytes(tensor) or tensor.ByteSize()
            if any(len(getattr(tensor, field)) for field in DATA_FIELDS.split()):
                inside[tensor.name] = sizes[tensor.name]
        return cls(sizes, inside, len(nodes))

    @property
    def total_bytes(self) -> int:
        return sum(self.sizes.values())


def shareable(case: Case) -> Case:
    return replace(
        case, model=without_notes(case.model), converted=case.converted and without_notes(case.converted)
    )


def objection(case: Case, model: Weights) -> str | None:
    """Why the case is written only when asked for. `model` is the whole one."""
    own = Weights.of(case.model)
    if own.total_bytes > max(model.total_bytes / 2, FEW_WEIGHT_BYTES):
        return f"holds most of the model's weights ({size_text(own.total_bytes)})"
    if own.nodes > max(model.nodes / 2, FEW_NODES):
        return f"is most of the model ({own.nodes:,} of {count(model.nodes, 'node')})"
    values = (*case.inputs.values(), *case.expected.values())
    size = len(case.model) + len(case.converted or b"") + sum(byte_count(value.read()) for value in values)
    return f"takes {size_text(size)}, which is over {size_text(MOST_BYTES)}" if size > MOST_BYTES else None


def holdings(about: Result, weights: dict[str, int], tensors: list[str]) -> str:
    """Such as `1 weight (w), 1 input (x) and 2 computed tensors (a, y)`, with the largest weights first."""
    fed = {tensor.name for tensor in about.inputs}
    groups = {
        "weight": sorted(weights, key=lambda name: -weights[name]),
        "input": [name for name in dict.fromkeys(tensors) if name in fed],
        "computed tensor": [
            name for name in dict.fromkeys(tensors) if name not in fed and name not in weights
        ],
    }
    parts = [
        f"{count(len(names), noun)} ({some(names, 8)})" if names else f"no {noun}"
        for noun, names in groups.items()
    ]
    return f"{parts[0]}, {parts[1]} and {parts[2]}."


def case_weights(case: Case) -> dict[str, int]:
    return Weights.of(case.model).inside | Weights.of(case.converted).inside
