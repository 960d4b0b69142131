"""A target converts once and runs many times."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import parse

import onnxdbg
from onnxdbg.base.workspace import Workspace
from onnxdbg.graph.model import Model
from onnxdbg.targets import ORT, Target
from onnxdbg.targets.resolve import resolve
from onnxdbg.worker.runner import Runner

NEG = "g (float[n] x) => (float[n] y) { y = Neg(x) }"


@pytest.fixture
def start():
    runners = []

    def start(target):
        runners.append(Runner(resolve(target), Workspace(), timeout=120))
        return runners[-1]

    yield start
    for runner in runners:
        runner.close()


def y_of(runner, text, **feeds):
    stored = runner.workspace.store({name: np.array(value, "f") for name, value in feeds.items()})
    outcome = runner.run(Model(parse(text)), stored)
    return outcome.failure or outcome.values["y"].read().tolist()


@pytest.mark.parametrize(
    "kind", ["ORT", "Evaluator", "TVM", "OpenVINO", "OpenCV", "MNN", "IREE", "Tract", "QNN"]
)
def test_each_converter_runs_several_samples_on_one_conversion(kind, make, start):
    runner, arrays = start(make(kind)), [np.array(x, "f") for x in ([1, 2], [3, 4], [1, 2], [5, 6, 7])]
    samples = (runner.workspace.store({"x": x}) for x in arrays)
    outcomes = list(runner.run_each(Model(parse(NEG, opset=17)), samples))
    for outcome, x in zip(outcomes, arrays, strict=True):
        np.testing.assert_allclose(outcome.values["y"].read(), -x, rtol=1e-3)
    assert [outcome.convert_seconds > 0 for outcome in outcomes] == [
        True,
        False,
        False,
        not runner.target.dynamic,
    ]
    assert runner.runs == 2 - bool(runner.target.dynamic) and all(
        outcome.run_seconds > 0 for outcome in outcomes
    )


@pytest.mark.parametrize("kind", ["IREE", "Tract", "Relay"])
def test_an_axis_on_which_the_samples_differ_stays_symbolic(kind, make, start, run_code):
    model = Model(parse(NEG.replace("[n]", "[batch, n]"), opset=17)).with_varying({"x": ["", "n"]})
    runner, arrays = start(make(kind)), [np.ones(shape, "f") for shape in ((2, 3), (2, 5), (1, 5))]
    outcomes = list(runner.run_each(model, (runner.workspace.store({"x": x}) for x in arrays)))
    assert [outcome.values["y"].shape for outcome in outcomes] == [x.shape for x in arrays]
    assert [outcome.convert_seconds > 0 for outcome in outcomes] == [True, False, True]
    assert "symbolic={'x': [1]}" in runner.target.code(model.proto)
    assert run_code(runner.target, model.proto, {"x": arrays[0]}) == [((-arrays[0]).tolist(), "float32")]


def test_new_feeds_cost_no_conversion_but_a_repeated_run_does(start):
    runner = start("ort")
    assert [y_of(runner, NEG, x=[x]) for x in (1, 2, 3)] == [[-1], [-2], [-3]] and runner.runs == 1
    assert y_of(runner, NEG, x=[1]) == [-1] and runner.runs == 2


def test_a_value_for_an_initializer_is_part_of_the_conversion(make, start):
    runner, text = (
        start(make("Tract")),
        "g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {1}> { y = Mul(x, w) }",
    )
    assert [y_of(runner, text, x=[x], w=[w]) for x, w in ((1, 2), (2, 2), (3, 5))] == [[2], [4], [15]]
    assert runner.runs == 2


def test_only_a_few_conversions_are_kept_and_none_after_a_failure(start):
    runner = start("ort")
    for op in ("Neg", "Abs", "Sin", "Cos", "Exp"):
        y_of(runner, NEG.replace("Neg", op), x=[1])
    assert y_of(runner, NEG.replace("Neg", "Abs"), x=[2]) == [2] and runner.runs == 5
    assert y_of(runner, NEG, x=[2]) == [-2] and runner.runs == 6
    assert y_of(runner, NEG.replace("Neg", "Not"), x=[2]).kind == "error"
    assert y_of(runner, NEG, x=[3]) == [-3] and runner.runs == 8


def test_a_seeded_random_node_starts_afresh_for_each_sample(start):
    runner, text = start("ort"), NEG.replace("Neg", "RandomUniformLike<seed=1.0>")
    assert y_of(runner, text, x=[1]) == y_of(runner, text, x=[2])


def test_a_class_that_defines_convert_is_searched_and_converts_no_more_for_more_samples(tmp_path):
    class Once(Target):
        def convert(self, job):
            with (tmp_path / "tally").open("ab") as file:
                file.write(b".")
            for node in job.model.graph.node:
                node.op_type = "Cos" if node.op_type == "Exp" else node.op_type
            evaluator = ReferenceEvaluator(job.model)
            return lambda feeds: evaluator.run(None, feeds)

    samples = [{"x": np.full(3, at, "f")} for at in range(6)]
    text = "g (float[3] x) => (float[3] y) { [sin] s = Sin(x) [last] y = Neg(s) }"
    assert onnxdbg.diff(parse(text), samples, Once()).ok
    assert (tmp_path / "tally").stat().st_size <= 2
    assert onnxdbg.diff(parse(text.replace("Neg", "Exp")), samples[1], Once()).first.nodes == ["last"]


def test_a_class_with_its_own_run_is_called_for_every_sample(start):
    class Shifted(ORT):
        def run(self, job):
            return [y + 1 for y in super().run(job)]

    runner = start(Shifted())
    assert [y_of(runner, NEG, x=[x]) for x in (1, 2)] == [[0], [-1]] and runner.runs == 2
