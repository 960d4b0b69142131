import json
from types import SimpleNamespace

import numpy as np
import pytest
import support

import onnxdbg
from onnxdbg.sweep._probe import RefusedForms
from onnxdbg.sweep.gate import decide
from onnxdbg.sweep.scheduler import Scheduler


def wrong(sweep, target=0):
    column = sweep.targets[target]
    return [fault for fault in sweep.faults if fault.outcome == "wrong" and fault.example.target == column]


def test_many_cases_of_one_fault_give_one_minimal_example(converters, bounded_by_count, tmp_path):
    sweep = onnxdbg.probe("Gather", [converters.clamping, converters.correct], budget=bounded_by_count(50))
    (fault,) = wrong(sweep)
    assert fault.trigger == ["negative indices"] and fault.minimal and len(fault.cases) > 1
    assert fault.example.report.tensor("data").expected.size <= 4
    assert not wrong(sweep, 1)
    assert fault.example.name in sweep.changes()["fixed"]
    assert list(fault.example.report.first.reproduce(tmp_path / "bug").glob("*.onnx"))
    assert "Gather: values of output, with negative indices" in str(sweep)
    data = json.loads(json.dumps(sweep.to_dict(), allow_nan=False))
    assert data["faults"][0]["example"] in {case["name"] for case in data["cases"]}


def test_one_seed_gives_one_result(converters, bounded_by_count):
    first, again, other = (
        onnxdbg.probe("ArgMax", converters.narrow, budget=bounded_by_count(12), seed=seed).to_dict()
        for seed in (3, 3, 4)
    )
    assert first == again != other


def test_a_model_is_probed_from_its_own_nodes(converters, bounded_by_count):
    model = support.parse(
        """g (float[40,6] table, int64[3] rows) => (float[3,6] y)
        { picked = Gather(table, rows)  y = Relu(picked) }""",
        opset=13,
    )
    inputs = {"table": np.arange(240, dtype=np.float32).reshape(40, 6), "rows": np.array([0, 39, 7])}
    sweep = onnxdbg.probe(model, converters.clamping, inputs=inputs, budget=bounded_by_count(40))
    assert {case.op_type for case in sweep.cases} == {"Gather", "Relu"}
    (fault,) = wrong(sweep)
    assert fault.trigger == ["negative indices"] and fault.example.description.endswith("opset 13")


def test_an_operator_without_variations_is_no_match(bounded_by_count):
    sweep = onnxdbg.probe(["Abs", "RandomNormalLike"], "ort", budget=bounded_by_count(4))
    assert sweep.status == "inconclusive" and "RandomNormalLike" in sweep.notes[0]


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        ("Gahter", {}, "Did you mean Gather"),
        ("absent.onnx", {}, "absent.onnx"),
        ("Abs", {"budget": -1}, "budget"),
        ("Abs", {"seed": 1.5}, "seed"),
        ("Abs", {"inputs": {}}, "inputs belong to a model"),
    ],
)
def test_bad_arguments_are_refused(subject, options, message):
    with pytest.raises(onnxdbg.OnnxdbgError, match=message):
        onnxdbg.probe(subject, "ort", **options)


def test_the_faults_of_an_old_tvm_are_found_by_name_and_are_gone_from_the_new(bounded_by_count):
    releases = [
        onnxdbg.targets.TVM(python=support.python_with(each)) for each in (support.OLD_TVM, support.TVM)
    ]
    sweep = onnxdbg.probe(["TopK", "GatherElements", "Shape", "Mod"], releases, budget=bounded_by_count(100))
    fixed = sweep.changes()["fixed"]
    found = {(f.example.op_type, f.finding.kind): f.trigger for f in wrong(sweep) if f.example.name in fixed}
    assert found["TopK", "dtype"] == []
    assert found["GatherElements", "values"] == ["negative indices"]
    assert found["Shape", "shape"] in (["start given"], ["end given"])
    assert {"constant A", "constant B"} <= set(found["Mod", "values"])


def test_the_faults_of_relay_are_found_by_name(bounded_by_count):
    relay = onnxdbg.targets.Relay(python=support.python_with(support.HHB))
    sweep = onnxdbg.probe(["Split", "Gather"], relay, budget=bounded_by_count(16), timeout=120)
    assert any(fault.trigger == ["negative indices"] for fault in wrong(sweep))
    assert any("divide" in fault.finding.message for fault in sweep.faults)


def test_a_fault_is_listed_though_no_time_is_left_to_reduce_it(converters, bounded_by_count, monkeypatch):
    drive, calls = Scheduler.drive, []

    def only_the_search(scheduler, tasks, deadline):
        calls.append(tasks)
        drive(scheduler, tasks, deadline if len(calls) == 1 else lambda: 0)

    monkeypatch.setattr(Scheduler, "drive", only_the_search)
    sweep = onnxdbg.probe("ArgMax", converters.narrow, budget=bounded_by_count(5))
    (fault,) = wrong(sweep)
    assert (fault.minimal, len(fault.cases)) == (False, 5)
    assert sweep.case(fault.example.name) is fault.example and "not fully reduced" in str(sweep)


def test_the_budget_goes_to_forms_that_convert(converters, bounded_by_count, monkeypatch):
    def picky(model, feeds):
        if "pads" in feeds or "axes" in feeds:
            raise NotImplementedError("pads at run time are not supported")
        if feeds and next(iter(feeds.values())).dtype != np.float32:
            raise NotImplementedError("only float32 is supported")
        if any(a.s == b"edge" for node in model.graph.node for a in node.attribute):
            return [value + 1 for value in converters.correct(model, feeds)]
        return converters.correct(model, feeds)

    def refusals(sweep):
        return sum(case.outcome == "refused" and "example" not in case.name for case in sweep.cases)

    sweep = onnxdbg.probe("Pad", picky, budget=bounded_by_count(120))
    assert any("edge" in trait for fault in wrong(sweep) for trait in fault.trigger)
    assert any("already being refused" in note for note in sweep.notes)
    assert "The budget of 512 s cut the search short: more variations remain." in str(sweep)
    monkeypatch.setattr(RefusedForms, "rules_out", lambda *_: False)
    assert refusals(sweep) < 0.85 * refusals(onnxdbg.probe("Pad", picky, budget=bounded_by_count(120)))


def test_a_form_is_ruled_out_only_while_nothing_like_it_has_converted():
    def record(outcome, *traits):
        forms.record(traits, SimpleNamespace(outcome=outcome, symptoms=["no"]))

    forms = RefusedForms()
    record("match")
    for other in "abc":
        assert not forms.rules_out({"dynamic", "wrap"})
        record("refused", "dynamic", "wrap", other)
    assert forms.rules_out({"dynamic", "wrap", "d"}) and not forms.rules_out({"wrap"})
    record("refused", "dynamic")
    assert not forms.rules_out({"wrap"})
    assert [forms.rules_out({"dynamic"}) for _ in range(4)] == [True, True, False, True]
    record("match", "dynamic", "wrap")
    assert not forms.rules_out({"dynamic", "wrap"})


def test_a_refused_trait_is_tried_in_each_narrower_way():
    forms, refused = RefusedForms(), SimpleNamespace(outcome="refused", symptoms=["no"])
    forms.record([], SimpleNamespace(outcome="match"))
    for other in "abc":
        forms.record(["axes", other], refused)
    assert forms.rules_out({"axes", "opset", "opset: 11"}) and not forms.rules_out({"axes", "axes: shuffled"})
    forms.record(["axes", "axes: shuffled"], refused)
    assert forms.rules_out({"axes", "axes: shuffled"})


def test_ignored_axes_are_found_behind_the_refusals_that_they_cause(converters, bounded_by_count):
    def ignoring_axes(model, feeds):
        del model.graph.node[-1].input[3:]
        return converters.correct(model, feeds)

    sweep = onnxdbg.probe("Pad", ignoring_axes, budget=bounded_by_count(48))
    assert any("axes given (out of order)" in fault.trigger for fault in wrong(sweep))


def test_a_gate_knows_a_fault_again_under_another_seed(converters, bounded_by_count):
    def probe(target, seed):
        return onnxdbg.probe("Gather", target, budget=bounded_by_count(12), seed=seed)

    def worse(model, feeds):
        return [value[..., :0] if value.ndim else value for value in converters.clamping(model, feeds)]

    accepted, again = probe(converters.clamping, 0).to_dict(), probe(converters.clamping, 1)
    assert (decide(again).status, decide(again, accepted).status) == ("diverged", "match")
    assert decide(probe(worse, 1), accepted).status == "diverged"
