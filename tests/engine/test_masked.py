"""A fault that dies out before the outputs spares the second round, and hides no other fault."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from onnx import TensorProto, helper
from planting import Planted, X, blamed, chain, model_of

import onnxdbg

pytestmark = pytest.mark.quick
LENGTH = 150


@dataclass
class Logged:
    convert: Planted
    log: Path

    def __call__(self, model, feeds):
        with self.log.open("a") as file:
            print(len(model.graph.node), file=file)
        return self.convert(model, feeds)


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


def test_the_model_is_converted_whole_only_twice(tmp_path):
    log = tmp_path / "sizes"
    report = onnxdbg.diff(masked_branch(), X, Logged(Planted({"abs": "nonfinite"}), log))
    assert blamed(report) == [("nonfinite", ["abs"])] and report.coverage == 1
    assert sum(int(size) >= LENGTH for size in log.read_text().split()) == 2
    assert [step.node for step in report.steps if step.verdict == "inherited"] == ["neg", "exp"]


@pytest.mark.parametrize(
    ("hidden", "nodes"),
    [
        ({"neg": "values"}, ["neg"]),
        ({"cast": ("fusion", "less")}, ["less", "cast"]),
        ({"n149": ("fusion", "n148")}, ["n148", "n149"]),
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
