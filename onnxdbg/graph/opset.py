"""Lowering a model that is stamped newer than the reference takes."""

from __future__ import annotations

import re
from collections.abc import Iterable

import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.graph.model import Model, walk
from onnxdbg.graph.ops import find_schema
from onnxdbg.graph.order import sort_and_name

STANDARD = ("", "ai.onnx")


def fit_versions(model: Model, max_opset: int | None, max_ir_version: int | None, notes: list[str]) -> Model:
    """The same model where it fits, else a lowered copy."""
    stamps = [
        standard_opset(model.proto.opset_import),
        *(standard_opset(f.opset_import) for f in model.proto.functions),
    ]
    opset, ir_version = max(stamps), model.proto.ir_version
    new_opset, new_ir_version = min(opset, max_opset or opset), min(ir_version, max_ir_version or ir_version)
    if (new_opset, new_ir_version) == (opset, ir_version):
        return model
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    changes = []
    if new_opset < opset:
        _lower(proto, opset, new_opset)
        changes.append(f"opset {opset} to {new_opset}")
    if new_ir_version < ir_version:
        proto.ir_version = new_ir_version
        changes.append(f"IR version {ir_version} to {new_ir_version}")
    notes.append(
        f"The model was lowered from {' and from '.join(changes)}, since the reference reads nothing newer. "
        "The target got the lowered model too."
    )
    lowered = f"its opset lowered to {new_opset}" if new_opset < opset else "its IR version lowered"
    return Model(proto, model.weights, (*model.changes, lowered))


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    return max((entry.version for entry in imports if entry.domain in STANDARD), default=0)


def _lower(proto: onnx.ModelProto, old: int, new: int) -> None:
    def refusal(reason: str) -> OnnxdbgError:
        return OnnxdbgError(
            f"The model has opset {old}, the reference takes at most {new}, and {reason}. Export the model "
            f"at opset {new}, upgrade onnx and onnxruntime, or choose another reference, "
            'such as reference="evaluator" (--reference evaluator).'
        )

    if old > onnx.defs.onnx_opset_version():
        raise refusal(f"onnx {onnx.__version__} does not know that opset, so it cannot be lowered")
    for function in proto.functions:
        if node := _first_changed(function.node, standard_opset(function.opset_import), new):
            raise refusal(f"{node.op_type} in the function {function.name!r} cannot be lowered")
    if node := _first_changed(proto.graph.node, standard_opset(proto.opset_import), new):
        try:
            proto.graph.CopyFrom(onnx.version_converter.convert_version(proto, new).graph)
        except Exception:  # the C++ converter raises several kinds
            raise refusal(f"node {node.name!r} ({node.op_type}) cannot be lowered") from None
        if node := next((each for each in walk(proto.graph.node) if _makes_a_new_choice(each, new)), None):
            raise refusal(f"node {node.name!r} ({node.op_type}) has an attribute value that is new")
        sort_and_name(proto)
    for imports in (proto.opset_import, *(function.opset_import for function in proto.functions)):
        for entry in imports:
            if entry.domain in STANDARD:
                entry.version = min(entry.version, new)


def _first_changed(nodes: Iterable[onnx.NodeProto], old: int, new: int) -> onnx.NodeProto | None:
    """The first node that would mean something else under the older stamp. Most releases only add types."""
    if old <= new:
        return None
    for node in walk(nodes):
        if node.domain in STANDARD and not _reads_the_same(node, old, new):
            return node
    return None


def _reads_the_same(node: onnx.NodeProto, old: int, new: int) -> bool:
    written, lowered = find_schema(node.op_type, old), find_schema(node.op_type, new)
    if written is None or lowered is None:
        return written is None
    if written.since_version == lowered.since_version:
        return True
    return (
        [value.name for value in written.inputs] == [value.name for value in lowered.inputs]
        and len(written.outputs) == len(lowered.outputs)
        and _defaults(written) == _defaults(lowered)
        and not _makes_a_new_choice(node, new)
    )


def _makes_a_new_choice(node: onnx.NodeProto, opset: int) -> bool:
    """Whether a word such as reduction="mean" is listed only by a later schema. No checker reads these words."""
    older, newest = (
        find_schema(node.op_type, opset),
        find_schema(node.op_type, onnx.defs.onnx_opset_version()),
    )

    def lists(schema: onnx.defs.OpSchema | None, attribute: onnx.AttributeProto) -> bool:
        described = schema and schema.attributes.get(attribute.name)
        return bool(
            described and attribute.s.decode("utf-8", "replace") in re.findall(r"\w+", described.description)
        )

    return any(a.s and lists(newest, a) and not lists(older, a) for a in node.attribute)


def _defaults(schema: onnx.defs.OpSchema) -> dict[str, bytes]:
    return {name: value.default_value.SerializeToString() for name, value in schema.attributes.items()}
