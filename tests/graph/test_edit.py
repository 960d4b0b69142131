"""Changes to a graph."""

import numpy as np
import onnx
from support import parse

from onnxdbg.graph.edit import Editor, drop_dead, rename, replace_nodes

MODEL = """g (float[2] x) => (float[2] y) <float w = {2}, float idle = {1}> {
    [scale] a = Mul(x, w)  [sin] b = Sin(a)  [cos] y = Cos(b)  [spare] z = Neg(x)
}"""


def contents(graph):
    return [node.name for node in graph.node], [tensor.name for tensor in graph.initializer]


def test_replacing_drops_only_what_the_replaced_node_needed():
    graph = parse(MODEL).graph
    dropped = replace_nodes(graph, {"sin": [onnx.helper.make_node("Abs", ["x"], ["b"], "abs")]}, {})
    assert (dropped, contents(graph)) == ({"scale": "sin"}, (["abs", "cos", "spare"], ["idle"]))
    drop_dead(graph)
    assert contents(graph) == (["abs", "cos"], [])


def test_a_folded_output_keeps_a_node():
    model = parse(MODEL)
    replace_nodes(model.graph, {"cos": []}, {"y": onnx.numpy_helper.from_array(np.ones(2, "f"), "y")})
    assert contents(model.graph) == (["cos", "spare"], ["idle"])
    onnx.checker.check_model(model)


def test_new_and_renamed_tensors_do_not_clash():
    model = parse(MODEL)
    edit = Editor(model.graph)
    rename(model.graph, {"w": edit.fresh("a")})
    edit.add("Add", "y", edit.constant(np.float32(1), "a"))
    assert contents(model.graph)[1] == ["a_", "idle", "a__"]
    onnx.checker.check_model(model)
