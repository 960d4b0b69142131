"""A fault that dies out before the outputs is found, and hides no other fault."""

import pytest
from onnx import TensorProto, helper
from planting import Planted, X, blamed, chain, model_of

import onnxdbg

pytestmark = pytest.mark.quick
LENGTH = 6


def masked_branch():
    """`exp` is never negative, and neither is NaN, so nothing before `less` changes the output."""
    node = helper.make_node
    branch = [
        node("Abs", ["x"], ["a"], name="abs"),
        node("Neg", ["a"], ["b"], name="neg"),
        node("Exp", ["b"], ["c"], name="exp"),
        node("Constant", [], ["zero"], name="zero", value_float=0.0),
        node("Less", ["c", "zero"], ["d"], name="less"),
        node("Cast", ["d"], ["e"], name="cast", to=TensorProto.FLOAT),
        node("Add", [f"t{LENGTH - 1}", "e"], ["y"], name="add"),
    ]
    return model_of([*chain(LENGTH).graph.node, *branch], ["y"])


def test_a_fault_that_no_output_shows_is_found():
    report = onnxdbg.diff(masked_branch(), X, Planted({"abs": "nonfinite"}))
    assert blamed(report) == [("nonfinite", ["abs"])] and report.coverage == 1
    assert [step.node for step in report.steps if step.verdict == "inherited"] == ["neg", "exp"]


@pytest.mark.parametrize(
    ("hidden", "nodes"),
    [
        ({"neg": "values"}, ["neg"]),
        ({"cast": ("fusion", "less")}, ["less", "cast"]),
        ({"n5": ("fusion", "n4")}, ["n4", "n5"]),
    ],
)
def test_another_fault_is_still_found(hidden, nodes):
    report = onnxdbg.diff(masked_branch(), X, Planted({"abs": "nonfinite", **hidden}))
    assert ("nonfinite", ["abs"]) in blamed(report) and ("values", nodes) in blamed(report)


def test_a_fusion_fault_that_only_right_inputs_show_is_found():
    def spoil_finite_values(model, feeds):
        """Fused with `neg`, `exp` loses 2, which a NaN does not show."""
        names = {node.name for node in model.graph.node}
        if {"neg", "exp"} <= names and all(output.name != "b" for output in model.graph.output):
            at, exp = next((at, node) for at, node in enumerate(model.graph.node) if node.name == "exp")
            exp.output[0] = "right"
            model.graph.node.insert(at + 1, helper.make_node("Sub", ["right", "two"], ["c"]))
            model.graph.node.insert(0, helper.make_node("Constant", [], ["two"], value_float=2.0))
        return Planted({"abs": "nonfinite"})(model, feeds)

    report = onnxdbg.diff(masked_branch(), X, spoil_finite_values)
    assert blamed(report) == [("nonfinite", ["abs"]), ("values", ["neg", "exp"])]
