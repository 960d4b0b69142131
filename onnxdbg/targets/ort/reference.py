"""onnxruntime as the default reference: no optimiser, exact integer products, and real float16."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxdbg.targets.ort import ORT
from onnxdbg.targets.prepare import tiny_model
from onnxdbg.worker.execution import Converted, Job

if TYPE_CHECKING:
    import onnx

# The keys of `slots` below, which cannot share them: its function is copied whole into reproducers.
_INTEGER_PRODUCTS = frozenset(
    """MatMulInteger ConvInteger QLinearMatMul QLinearConv QGemm QAttention MatMulIntegerToFloat
    DynamicQuantizeMatMul DynamicQuantizeLSTM""".split()
)


class Reference(ORT):
    name = "onnxruntime"

    def __init__(self) -> None:
        super().__init__(optimize=False)

    def _session_entries(self) -> dict[str, str]:
        return {"session.disable_prepacking": "1"}  # packing would copy every weight into memory

    def convert(self, job: Job) -> Converted:
        if _multiplies_integers(job.model) and _saturates():
            make_products_unsigned(job.model, job.feeds)
        if _has_float16(job.model):
            round_after_each_node(job.model, job.feeds)
        return super().convert(job)

    def code(self, model: onnx.ModelProto | None = None) -> str:
        steps = [make_products_unsigned] if model is None or _multiplies_integers(model) else []
        steps += [round_after_each_node] if model is None or _has_float16(model) else []
        return self._script(model, "", "None", "{}", steps)


def _multiplies_integers(model: onnx.ModelProto) -> bool:
    from onnxdbg.graph.model import walk

    return any(node.op_type in _INTEGER_PRODUCTS for node in walk(model.graph.node))


def _has_float16(model: onnx.ModelProto) -> bool:
    from onnx import TensorProto

    from onnxdbg.graph.model import subgraphs, walk

    nodes = list(walk([*model.graph.node, *(node for function in model.functions for node in function.node)]))
    graphs = [model.graph, *(body for node in nodes for body in subgraphs(node).values())]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    types = {tensor.data_type for graph in graphs for tensor in graph.initializer}
    for value in model.graph.input:
        types |= {value.type.tensor_type.elem_type, value.type.sequence_type.elem_type.tensor_type.elem_type}
    types |= {a.i if a.name.endswith(("to", "dtype")) else a.t.data_type for a in attributes}
    return TensorProto.FLOAT16 in types


def round_after_each_node(model: onnx.ModelProto, feeds: Any) -> None:
    # onnxruntime computes float16 nodes in float32, and drops the casts between them. A pair of Identity nodes
    # stays in float16, so each node then reads its input as rounded.
    from onnx import TensorProto, helper, shape_inference

    def rewrite(graph, typed, values):  # type: ignore[no-untyped-def]
        known = {v.name: v.type for v in values if v.type.WhichOneof("value")}
        for at, node in reversed(list(enumerate(graph.node))):
            for attribute, inferred in zip(node.attribute, typed.node[at].attribute, strict=True):
                if attribute.HasField("g"):
                    rewrite(attribute.g, inferred.g, [*inferred.g.value_info, *inferred.g.output])
            for slot, name in enumerate(node.output):
                unknown = name not in known and not any(
                    word in node.op_type for word in ("Sequence", "Optional")
                )
                half = name in known and known[name].tensor_type.elem_type == TensorProto.FLOAT16
                if name and node.op_type != "Constant" and (half or unknown):
                    node.output[slot] = f"{name}/computed"
                    graph.node.insert(at + 1, helper.make_node("Identity", [f"{name}/rounded"], [name]))
                    graph.node.insert(
                        at + 1, helper.make_node("Identity", [f"{name}/computed"], [f"{name}/rounded"])
                    )

    typed = shape_inference.infer_shapes(model).graph
    rewrite(model.graph, typed, [*typed.value_info, *typed.output])
    for function in model.functions:
        rewrite(function, function, [])


@functools.cache
def _saturates() -> bool:
    model = tiny_model("(uint8[4,16] a, int8[16,4] b) => (int32[4,4] y) { y = MatMulInteger(a, b) }")
    feeds = {"a": np.full((4, 16), 255, np.uint8), "b": np.full((16, 4), 127, np.int8)}
    (y,) = ORT(optimize=False).open_session(model).run(None, feeds)
    return bool((y != 16 * 255 * 127).any())


def make_products_unsigned(model: onnx.ModelProto, feeds: Any) -> None:
    # On x86 without VNNI, onnxruntime saturates sums of uint8 times int8. Adding 128 to the int8 operand and
    # to its zero point leaves the result as it is, and selects a kernel that is exact.
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper, shape_inference

    # Operator -> the slots of (operand, its zero point, the other operand's zero point and itself).
    slots = {"MatMulInteger": [(1, 3, 2, 0)], "ConvInteger": [(0, 2, 3, 1)]}
    slots |= {op: [(3, 5, 2, 0)] for op in ("QLinearMatMul", "QLinearConv", "QGemm")}
    slots |= {"QAttention": [(1, 7, 6, 0)], "MatMulIntegerToFloat": [(1, 5, 4, 0)]}
    slots |= {"DynamicQuantizeMatMul": [(1, 3, 0, 0)], "DynamicQuantizeLSTM": [(1, 9, 0, 0), (2, 11, 0, 0)]}

    def constant(name, value):  # type: ignore[no-untyped-def]
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))

    def shifted(source, name):  # type: ignore[no-untyped-def]
        if not source:
            return [constant(name, np.uint8(128))]
        return [
            constant(f"{name}/offset", np.int32(128)),
            helper.make_node("Cast", [source], [f"{name}/wide"], to=TensorProto.INT32),
            helper.make_node("Add", [f"{name}/wide", f"{name}/offset"], [f"{name}/sum"]),
            helper.make_node("Cast", [f"{name}/sum"], [name], to=TensorProto.UINT8),
        ]

    def rewrite(graph, typed, signed):  # type: ignore[no-untyped-def]
        values = [*typed.input, *typed.value_info, *typed.output]
        signed = signed | {v.name for v in values if v.type.tensor_type.elem_type == TensorProto.INT8}
        signed |= {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.INT8}
        for at, node in reversed(list(enumerate(graph.node))):
            for attribute, inferred in zip(node.attribute, typed.node[at].attribute, strict=True):
                if attribute.HasField("g"):
                    rewrite(attribute.g, inferred.g, signed)
            for operand, zero, *other in slots.get(node.op_type, ()):
                names = dict(enumerate(node.input))
                if signed.isdisjoint(map(names.get, (operand, zero))) or signed & set(map(names.get, other)):
                    continue
                node.input.extend([""] * (zero + 1 - len(node.input)))
                for slot in (operand, zero):
                    source, node.input[slot] = node.input[slot], f"{max(node.output)}/unsigned {slot}"
                    for extra in reversed(shifted(source, node.input[slot])):
                        graph.node.insert(at, extra)

    rewrite(model.graph, shape_inference.infer_shapes(model).graph, set())
