"""A real converter (onnxruntime) with faults planted at chosen nodes. Workers import this module."""

import ctypes
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def on_onnxruntime(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


@dataclass
class Planted:
    """`faults` maps a node's name to a kind, or to ("fusion", producer) for a fault that needs both nodes."""

    faults: dict = field(default_factory=dict)
    tally: Path | None = None  # grows by a byte with each conversion

    def __call__(self, model, feeds):
        if self.tally:
            with self.tally.open("ab") as file:
                file.write(b".")
        for graph in (model.graph, *model.functions):
            self._spoil(graph)
        del model.graph.value_info[:]
        for output in model.graph.output:
            output.ClearField("type")
        return on_onnxruntime(model, feeds)

    def _spoil(self, graph):
        outputs = {getattr(output, "name", output) for output in graph.output}
        by_name = {node.name: node for node in graph.node}
        nodes = []
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self._spoil(attribute.g)
            fault = self.faults.get(node.name)
            if isinstance(fault, tuple):
                producer = by_name.get(fault[1])
                fault = "values" if producer is not None and producer.output[0] not in outputs else None
            nodes += _with_fault(node, fault)
        copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del graph.node[:]
        graph.node.extend(copies)


def _with_fault(node, fault):
    if fault is None:
        return [node]
    if fault == "error":
        raise RuntimeError("the converter is broken")
    if fault == "unsupported":
        raise NotImplementedError(f"{node.op_type} is not supported")
    if fault == "crash":
        ctypes.string_at(0)
    if fault == "timeout":
        time.sleep(600)
    name = node.output[0]
    node.output[0] = right = f"{name}_right"
    if fault == "dtype":
        return [node, helper.make_node("Cast", [right], [name], to=TensorProto.DOUBLE)]
    op, operand = {
        "shape": ("Unsqueeze", np.array([0])),
        "values": ("Add", np.float32(0.25)),
        "nonfinite": ("Add", np.float32("nan")),
        "slight": ("Mul", np.float32(1.001)),
    }[fault]
    constant = helper.make_node(
        "Constant", [], [f"{name}_by"], value=numpy_helper.from_array(np.array(operand))
    )
    return [node, constant, helper.make_node(op, [right, f"{name}_by"], [name])]


def chain(length, ops=("Sin", "Neg", "Abs", "Cos")):
    """Nodes n0, n1, ... in a row, from x[3,4] to the last one's output."""
    nodes = [
        helper.make_node(ops[at % len(ops)], [f"t{at - 1}" if at else "x"], [f"t{at}"], name=f"n{at}")
        for at in range(length)
    ]
    return model_of(nodes, [f"t{length - 1}"])


def model_of(nodes, outputs):
    def typed(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [3, 4])

    graph = helper.make_graph(nodes, "g", [typed("x")], [typed(name) for name in outputs])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


X = {"x": np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)}


def blamed(report):
    return [(finding.kind, finding.nodes) for finding in report.findings]
