"""The budget binds every run, and `resume` goes on where it ended."""

import time
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from planting import Planted, X, blamed, chain
from support import parse

import onnxdbg

COUNTING = parse("""g (float x, float step) => (float y) <float zero = {0}, bool go = {1}> {
    [loop] y = Loop("", go, x) <body = b (int64 i, bool c, float v) => (bool more, float w) {
        [add] w = Add(v, step) [test] more = Less(w, zero)}>}""")
ENDS = {"x": np.float32(-3), "step": np.float32(1)}
ENDLESS = {"x": np.float32(-3), "step": np.float32(0)}


@pytest.mark.parametrize("keywords", [{"target": "ort"}, {"converted": COUNTING}])
def test_an_endless_loop_on_the_reference_ends_with_the_budget(keywords):
    report = onnxdbg.diff(COUNTING, ENDLESS, budget=1, **keywords)
    assert (report.status, report.coverage) == ("inconclusive", 0)
    assert [step.node for step in report.steps] == ["loop", "loop/body/add", "loop/body/test"]
    assert "Check that each Loop ends" in str(report)
    assert report.to_dict()["status"] == "inconclusive"


def test_an_endless_sample_does_not_cost_the_findings_of_the_one_before():
    model = onnx.ModelProto.FromString(COUNTING.SerializeToString())
    model.graph.node.append(onnx.helper.make_node("Neg", ["x"], ["z"], name="neg"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, []))
    onnxdbg.diff(model, ENDS, Planted())  # so that no time goes into starting workers
    report = onnxdbg.diff(model, [ENDS, ENDLESS], Planted({"neg": "values"}), budget=6)
    assert blamed(report) == [("values", ["neg"])]
    assert report.step("loop").verdict == "unchecked"


@dataclass
class Stalling(Planted):
    """Hangs in one conversion, so that the budget ends at a known point."""

    stalls_at: int = 0

    def __call__(self, model, feeds):
        outputs = super().__call__(model, feeds)
        if self.tally.stat().st_size == self.stalls_at:
            time.sleep(600)
        return outputs


def test_resume_gives_the_whole_result_and_repeats_no_finished_conversion(tmp_path):
    faults, model = {"n5": "error", "n20": "values"}, chain(30)
    whole = onnxdbg.diff(model, X, Planted(faults, tmp_path / "whole"))
    needed = (tmp_path / "whole").stat().st_size

    cut = onnxdbg.diff(model, X, Stalling(faults, tmp_path / "cut", needed - 5), budget=6)
    assert blamed(cut)[0] == ("error", ["n5"])
    assert cut.coverage < 1
    assert "report.resume(" in str(cut)

    resumed = cut.resume(budget=None)
    assert resumed.to_dict()["steps"] == whole.to_dict()["steps"]
    assert blamed(resumed) == blamed(whole) == [("error", ["n5"]), ("values", ["n20"])]
    assert (tmp_path / "cut").stat().st_size == needed + 1
    assert cut.coverage < 1 == resumed.coverage
    assert resumed.resume() is resumed


def test_a_loaded_report_cannot_be_resumed(tmp_path):
    saved = onnxdbg.diff(chain(3), X, "ort", budget=0).save(tmp_path / "cut.onnxdbg")
    with pytest.raises(onnxdbg.OnnxdbgError, match="Run diff again"):
        onnxdbg.load(saved).resume()


def test_wrong_outputs_are_in_the_headline_when_the_search_is_unfinished(tmp_path):
    report = onnxdbg.diff(chain(8), X, Stalling({"n3": "values"}, tmp_path / "tally", 2), budget=4)
    assert "the final outputs are wrong, and the search is unfinished" in str(report).splitlines()[0]
