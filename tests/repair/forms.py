"""Builds every rule's form of a one-node model in this process, and compares it with the node on onnxruntime."""

import numpy as np
import onnx
import onnxruntime

from onnxdbg.base.workspace import Workspace
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model
from onnxdbg.graph.order import sort_and_name
from onnxdbg.repairing.facts import Facts
from onnxdbg.repairing.patch import patched
from onnxdbg.repairing.rules import ORDERED, Place


def runner(model):
    """A function of the feeds, on onnxruntime with its optimiser off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda feeds: session.run(None, feeds)


def run(model, feeds):
    return runner(model)(feeds)


def lacks_kernel(error):
    return "NOT_IMPLEMENTED" in str(error) or "Type Error: Type 'tensor" in str(error)


def facts_of(model, *samples, run=run, fix=None):
    sort_and_name(model)
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    names = [name for node in model.graph.node for name in node.output if name]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    workspace = Workspace()
    traces = [
        workspace.store(feeds | dict(zip(names, run(exposed, feeds), strict=True))) for feeds in samples
    ]
    facts = Facts(Graph(Model(model), samples[0]), traces, fix=list(samples[0]) if fix is None else fix)
    facts.workspace = workspace  # its files must last
    return facts


def forms(model, feeds):
    """Yields each rule that applies, its patch, and whether the results agree: None if onnxruntime lacks a kernel."""
    facts, expected = facts_of(model, feeds), run(model, feeds)
    for rule in ORDERED:
        for patch in rule.patches(Place(facts, facts.graph.nodes, facts.graph.nodes, "values")):
            try:
                actual = run(patched(facts.graph.model, [patch])[0].proto, feeds)
            except Exception as error:
                yield rule, patch, None if lacks_kernel(error) else str(error)
            else:
                yield rule, patch, all(map(agree, expected, actual)) or "differs"


def agree(expected, actual):
    if not isinstance(expected, np.ndarray):
        return len(expected or ()) == len(actual or ()) and all(map(agree, expected or (), actual or ()))
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    limit = 1e-2 if expected.dtype == np.float16 else 3e-5
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, limit, limit * largest, equal_nan=True)
