"""A converter that runs onnxruntime one node at a time, so that a test can change any result in plain numpy."""

from collections import ChainMap
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper
from planting import on_onnxruntime


@dataclass
class Retyped:
    """A changed value that is not cast back to the tensor's dtype."""

    value: np.ndarray


@dataclass
class Interpreter:
    """`changes` holds (tensor, function). The function gets the value and the run, and returns the new value.

    The run has `precision`, `values` (all tensors so far) and `hidden(name)`, which says whether this graph
    computes that tensor and does not return it, so that it could be fused away.
    """

    changes: list = field(default_factory=list)
    precision: str = "float32"

    def __call__(self, model, feeds):
        return self._run(model, model.graph, dict(feeds))

    def _run(self, model, graph, given):
        values = ChainMap({}, given)
        values.update({t.name: numpy_helper.to_array(t) for t in getattr(graph, "initializer", ())})
        outputs = [getattr(output, "name", output) for output in graph.output]
        inner = {name for node in graph.node for name in node.output}.difference(outputs)
        run = SimpleNamespace(values=values, hidden=inner.__contains__, precision=self.precision)
        for node in graph.node:
            values.update(zip(node.output, self._node(model, node, values), strict=False))
            for name, change in self.changes:
                if name in node.output:
                    with np.errstate(all="ignore"):
                        new = change(values[name], run)
                        kept = isinstance(new, Retyped)
                        values[name] = new.value if kept else np.asarray(new).astype(values[name].dtype)
        return [values[name] for name in outputs]

    def _node(self, model, node, values):
        bodies = {attribute.name: attribute.g for attribute in node.attribute}
        if node.op_type == "If":
            return self._run(model, bodies["then_branch" if values[node.input[0]] else "else_branch"], values)
        if node.op_type == "Loop":  # with one scan output, and no state
            counter, condition = (value.name for value in bodies["body"].input)
            trips = (
                {counter: np.array(trip), condition: np.array(True)} for trip in range(values[node.input[0]])
            )
            return [np.stack([self._run(model, bodies["body"], ChainMap(trip, values))[1] for trip in trips])]
        for function in model.functions:
            if function.name == node.op_type:
                return self._run(
                    model, function, dict(zip(function.input, map(values.get, node.input), strict=True))
                )
        feeds = {name: np.asarray(values[name]) for name in node.input if name}
        types = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for n, v in feeds.items()
        ]
        graph = helper.make_graph([node], "node", types, [ValueInfoProto(name=name) for name in node.output])
        return on_onnxruntime(
            helper.make_model(graph, ir_version=10, opset_imports=model.opset_import), feeds
        )
