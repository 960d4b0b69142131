"""onnxruntime with faults of a whole operator, which a repair has never met. Workers import this module."""

import copy
import time

import numpy as np
import onnx.reference
from onnx import helper
from onnx.reference.op_run import OpRun
from planting import on_onnxruntime


def _graphs(model):
    pending = [model.graph, *model.functions]
    while pending:
        yield (graph := pending.pop())
        pending += [one.g for node in graph.node for one in node.attribute if one.HasField("g")]


class Lacking:
    """Refuses these operators."""

    def __init__(self, *ops):
        self.ops = ops

    def __call__(self, model, feeds):
        for node in (node for graph in _graphs(model) for node in graph.node if node.op_type in self.ops):
            raise NotImplementedError(f"{node.op_type} is not supported")
        return on_onnxruntime(model, feeds)


class Confusing:
    """Computes each operator that is a key as the operator that is its value."""

    def __init__(self, **instead):
        self.instead = instead

    def __call__(self, model, feeds):
        model = copy.deepcopy(model)
        for node in (node for graph in _graphs(model) for node in graph.node):
            node.op_type = self.instead.get(node.op_type, node.op_type)
        return on_onnxruntime(model, feeds)


class NeedingConstants:
    """Takes the second input of these operators only as a constant."""

    def __init__(self, *ops):
        self.ops = ops

    def __call__(self, model, feeds):
        constants = {tensor.name for tensor in model.graph.initializer}
        if any(node.op_type in self.ops and node.input[1] not in constants for node in model.graph.node):
            raise ValueError("a computed operand")
        return on_onnxruntime(model, feeds)


def with_wrong_neg_of_one_place(model, feeds):
    """Gets Softsign wrong always, and Neg only when the first item of its operand is not the largest."""
    model = copy.deepcopy(model)
    nodes = []
    for node in model.graph.node:
        node.op_type = "Tanh" if node.op_type == "Softsign" else node.op_type
        nodes.append(copy.deepcopy(node))
        if node.op_type == "Neg":
            name, x = node.output[0], node.input[0]
            nodes[-1].output[0] = f"{name}~right"
            nodes += [
                helper.make_node("ArgMax", [x], [f"{name}~place"]),
                helper.make_node("Cast", [f"{name}~place"], [f"{name}~error"], to=1),
                helper.make_node("Add", [f"{name}~right", f"{name}~error"], [name]),
            ]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return on_onnxruntime(model, feeds)


def minding_value_info(model, feeds):
    """Believes a declared size, as tract does."""
    for value in model.graph.value_info:
        if any(dim.dim_value == 99 for dim in value.type.tensor_type.shape.dim):
            raise ValueError(f"the facts of {value.name} clash")
    return on_onnxruntime(model, feeds)


def up_to_opset_13(model, feeds):
    if model.opset_import[0].version > 13:
        raise ValueError("this opset is too new")
    return on_onnxruntime(model, feeds)


def refusing_everything(model, feeds):
    raise ValueError("no licence")


def squaring_in_float16(model, feeds):
    """Sums the squares of ReduceL2 in its operand's own type, where float16 overflows."""

    class ReduceL2(OpRun):
        op_domain = ""

        def _run(self, x, axes, **_):
            with np.errstate(over="ignore"):
                return (np.sqrt((x * x).sum(tuple(axes), keepdims=True)),)

    return onnx.reference.ReferenceEvaluator(model, new_ops=[ReduceL2]).run(None, feeds)


class IgnoringAttributes:
    """Runs one operator with its default attributes."""

    def __init__(self, op):
        self.op = op

    def __call__(self, model, feeds):
        model = copy.deepcopy(model)
        for node in (node for graph in _graphs(model) for node in graph.node if node.op_type == self.op):
            del node.attribute[:]
        return on_onnxruntime(model, feeds)


class IgnoringSizes:
    """Takes an input of any size, whatever the model declares, and then is the target `then`."""

    def __init__(self, then):
        self.then = then

    def __call__(self, model, feeds):
        model = copy.deepcopy(model)
        del model.graph.value_info[:]
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.ClearField("shape")
        return self.then(model, feeds)


def taking_negative_indices_as_zero(model, feeds):
    model = copy.deepcopy(model)
    for graph in _graphs(model):
        for at, node in reversed(list(enumerate(graph.node))):
            if node.op_type == "Gather":
                indices, node.input[1] = node.input[1], f"{node.output[0]}~at"
                graph.node.insert(
                    at, helper.make_node("Max", [indices, f"{node.output[0]}~0"], [node.input[1]])
                )
                graph.node.insert(at, helper.make_node("Sub", [indices, indices], [f"{node.output[0]}~0"]))
    return on_onnxruntime(model, feeds)


def slowly_lacking_softsign(model, feeds):
    """Takes a minute for any other form of it."""
    if not any(node.op_type == "Softsign" for node in model.graph.node) and "Abs" in str(model):
        time.sleep(60)
    return Lacking("Softsign")(model, feeds)
