"""What a search costs, counted in conversions. Each shortcut must also leave the findings as they are."""

import ctypes
import json
import os
import time

import pytest
from onnx.helper import make_node
from planting import Planted, X, blamed, chain

import onnxdbg
from onnxdbg.engine.subgraphs import SubgraphRunner
from onnxdbg.repairing.rounds import Round
from onnxdbg.targets import Target
from onnxdbg.worker import process as worker

LENGTH = 64


class Logged(Target):
    """Notes each conversion, calls `check` on its model, and is then onnxruntime with planted faults."""

    def __init__(self, folder, check=None, faults=()):
        super().__init__()
        self.path, self.check, self.faults = str(folder / "conversions"), check, dict(faults)

    def note(self, job, stage):
        job.enter(stage)
        entry = [stage, len(job.model.graph.node), len(job.output_names), os.getpid()]
        with open(self.path, "a", encoding="utf-8") as file:  # noqa: PTH123
            file.write(json.dumps(entry) + "\n")

    def convert(self, job):
        self.note(job, "compile")
        if self.check:
            self.check(self, job)
        self.note(job, "codegen")
        return lambda feeds: Planted(self.faults)(job.model, feeds)

    def entries(self, stage="compile", least_nodes=0):
        with open(self.path, encoding="utf-8") as file:  # noqa: PTH123
            return [rest for kind, *rest in map(json.loads, file) if kind == stage and rest[0] >= least_nodes]


def refusing(*op_types):
    def check(target, job):
        if found := sorted({node.op_type for node in job.model.graph.node}.intersection(op_types)):
            raise RuntimeError(
                f"These operators are not supported: {' | '.join(f'ONNX::{op}' for op in found)}"
            )

    return check


def failing_at(culprit, message):
    def check(target, job):
        if any(node.name == culprit for node in job.model.graph.node):
            raise RuntimeError(message)

    return check


def test_operators_that_one_refusal_lists_are_confirmed_together(tmp_path):
    model, refused = chain(LENGTH), {40: "Erf", 45: "Tanh", 50: "Erf", 55: "Atan"}
    for at, op in refused.items():
        model.graph.node[at].op_type = op
    target = Logged(tmp_path, refusing("Erf", "Tanh", "Atan"))
    assert sorted(blamed(onnxdbg.diff(model, X, target))) == [("unsupported", [f"n{at}"]) for at in refused]
    assert len(target.entries(least_nodes=8)) == 3  # the refusal, then the rest as it is and exposed


def test_a_target_that_lists_every_operator_has_no_node_blamed(tmp_path):
    target = Logged(tmp_path, refusing("Sin", "Neg", "Abs", "Cos", "Identity", "Max"))
    assert blamed(onnxdbg.diff(chain(8), X, target)) == [("unsupported", [])]


@pytest.mark.parametrize("named", ['loc("n50"): no layout', "no layout for t50."])
def test_the_search_starts_at_the_node_that_a_message_names(named, tmp_path):
    target = Logged(tmp_path, failing_at("n50", named))
    assert blamed(onnxdbg.diff(chain(LENGTH), X, target)) == [("error", ["n50"])]
    # The refusal, the other nodes with that operator, then the rest as it is and exposed.
    assert [nodes for nodes, *_ in target.entries(least_nodes=3)] == [LENGTH, 14, LENGTH - 1, LENGTH - 1]


def test_a_named_node_that_fails_only_with_a_neighbour_is_found_near_it(tmp_path):
    def check(target, job):
        if {"n49", "n50"} <= {node.name for node in job.model.graph.node}:
            raise RuntimeError("no layout for 'n50'")

    target = Logged(tmp_path, check)
    assert blamed(onnxdbg.diff(chain(LENGTH), X, target)) == [("error", ["n49", "n50"])]
    assert len(target.entries(least_nodes=LENGTH // 2)) == 3


@pytest.mark.parametrize("innocent", ["n3", "n52"])
def test_a_message_that_names_the_wrong_node_does_not_get_it_blamed(innocent, tmp_path):
    target = Logged(tmp_path, failing_at("n50", f"no layout for '{innocent}'"))
    assert blamed(onnxdbg.diff(chain(LENGTH), X, target)) == [("error", ["n50"])]


def test_the_search_for_a_failure_before_codegen_generates_no_code(tmp_path):
    target = Logged(tmp_path, failing_at("n50", "no layout"))
    assert blamed(onnxdbg.diff(chain(LENGTH), X, target)) == [("error", ["n50"])]
    assert [nodes for nodes, *_ in target.entries("codegen", least_nodes=4)] == [LENGTH - 1] * 2


def test_a_crash_on_exposed_outputs_is_tracked_down_once(tmp_path):
    def crash_if_both_are_outputs(target, job):
        if {"t20", "t21"} <= set(job.output_names):
            target.note(job, "import")
            ctypes.string_at(0)

    # The wrong shape hides the fault after it, so there are three rounds.
    target = Logged(tmp_path, crash_if_both_are_outputs, {"n2": "shape", "n9": "values"})
    assert blamed(onnxdbg.diff(chain(32), X, target)) == [("shape", ["n2"]), ("values", ["n9"])]
    crashes = [nodes for nodes, *_ in target.entries("import")]
    assert [nodes for nodes in crashes if nodes <= 16] == [16, 8, 4, 2]
    # Only the first is tried again in a new worker.
    assert [nodes for nodes in crashes if nodes > 16] == [32, 32, 31, 30]


class Slow(Logged):
    compiles_slowly = True


class Importing(Slow):
    """Its importer has no rule for three operators."""

    def convert(self, job):
        self.note(job, "import")
        for node in job.model.graph.node:
            if node.op_type in ("Erf", "Tanh", "Atan"):
                job.enter("import", node.name)
                raise RuntimeError("no rule")
        return super().convert(job)


def takes_a_while(target, job):
    time.sleep(0.5 * (len(job.model.graph.node) > 32))


@pytest.mark.skipif(worker.cores() < 2, reason="needs two cores")
def test_a_slow_converter_makes_its_two_conversions_in_two_workers(tmp_path):
    target = Slow(tmp_path)
    assert onnxdbg.diff(chain(LENGTH), X, target).ok
    assert sorted(outputs for _, outputs, _ in target.entries()) == [1, LENGTH]
    assert len({pid for *_, pid in target.entries()}) == 2


def test_a_slow_converter_has_the_findings_of_any_other(tmp_path):
    faults = {"n5": "error", "n20": "values", "n41": ("fusion", "n40")}
    found = [blamed(onnxdbg.diff(chain(LENGTH), X, kind(tmp_path, faults=faults))) for kind in (Logged, Slow)]
    assert found == [[("error", ["n5"]), ("values", ["n20"]), ("values", ["n40", "n41"])]] * 2


@pytest.mark.skipif(worker.cores() < 2, reason="needs two cores")
def test_after_a_failed_import_the_second_worker_begins_only_once_an_import_gets_through(tmp_path):
    model, target = chain(LENGTH), Importing(tmp_path, takes_a_while)
    for at, op in {10: "Erf", 20: "Tanh", 30: "Atan"}.items():
        model.graph.node[at].op_type = op
    assert blamed(onnxdbg.diff(model, X, target)) == [("error", [f"n{at}"]) for at in (10, 20, 30)]
    exposed = {nodes for nodes, outputs, _ in target.entries("import", 32) if outputs == nodes}
    assert exposed - {LENGTH} == {LENGTH - 3}
    assert len({pid for *_, pid in target.entries("codegen", least_nodes=32)}) == 2


@pytest.mark.skipif(worker.cores() < 2, reason="needs two cores")
@pytest.mark.parametrize(
    "faults", [{}, {"n5": "values"}, {"n39": "slight", "n40": "values"}, {"n70": "shape"}]
)
def test_later_parts_run_on_the_second_worker_with_the_same_result(faults, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxdbg.engine.batches.PART_BYTES", 40 * X["x"].nbytes)

    def search(kind):
        (folder := tmp_path / kind.__name__).mkdir()
        report = onnxdbg.diff(chain(120), X, target := kind(folder, faults=faults))
        pids = [pid for nodes, outputs, pid in target.entries() if nodes == outputs == 40]
        whole = next(pid for nodes, _, pid in target.entries() if nodes == 120)
        return blamed(report), [(s.verdict, s.outputs[0].error) for s in report.steps], whole in pids

    plain, slow = search(Logged), search(Slow)
    assert [nodes for _, nodes in slow[0]] == [[name] for name in faults] and slow[:2] == plain[:2]
    assert (plain[2], slow[2]) == (True, False)


def test_a_failure_that_needs_a_size_computed_far_before_is_found_by_halving(tmp_path):
    def check(target, job):
        if {"shape", "n90"} <= {node.name for node in job.model.graph.node}:
            raise RuntimeError("the size is not static")

    model, target = chain(128), Slow(tmp_path, check)
    model.graph.node[90].CopyFrom(make_node("Reshape", ["t89", "s"], ["t90"], "n90"))
    model.graph.node.insert(0, make_node("Shape", ["x"], ["s"], "shape"))
    target.one_at_a_time = True
    assert blamed(onnxdbg.diff(model, X, target)) == [("error", ["n90"])]
    # The whole, its two halves, and the rest as it is and exposed. Prefixes would take seven more.
    assert len(target.entries(least_nodes=64)) == 5


@pytest.mark.parametrize("is_curable", [True, False])
def test_a_repairs_check_compiles_the_rest_only_once_it_finds_nothing_new(is_curable, tmp_path, monkeypatch):
    def check(target, job):  # the edit of Softsign brings an Abs, which brings out a second fault
        ops = {node.op_type: node.name for node in job.model.graph.node}
        if "Softsign" in ops or {"Abs", "Relu"} <= ops.keys():
            job.enter("compile", ops.get("Softsign") or ops["Relu"])
            raise RuntimeError("no kernel")

    def repair(least_nodes):
        monkeypatch.setattr("onnxdbg.repairing.loop.VERY_SLOW_NODES", least_nodes)
        (folder := tmp_path / str(least_nodes)).mkdir()
        target, model = Logged(folder, check), chain(20, ("Neg", "Sinh"))
        target.compiles_slowly = True
        model.graph.node[2].op_type, model.graph.node[-1].op_type = "Softsign", "Relu"
        return onnxdbg.repair(model, X, target), len(target.entries("codegen", least_nodes=15))

    if not is_curable:
        cure = Round._cure
        monkeypatch.setattr(
            Round, "_cure", lambda self, one, *rest: one.nodes == ("n2",) and cure(self, one, *rest)
        )
    (plain, before), (quick, after) = repair(1000), repair(0)
    assert (quick.status, quick.edits, quick.report.coverage) == (plain.status, plain.edits, 1)
    assert (quick.status == "repaired" and after < before) if is_curable else quick.status == "partial"


def test_a_fault_in_size_arithmetic_costs_a_failing_model_no_second_compile(tmp_path, monkeypatch):
    model = chain(LENGTH)
    model.graph.node[40].op_type = "Erf"
    model.graph.node.extend(
        [make_node("Shape", ["x"], ["s"], "shape"), make_node("Cast", ["s"], ["sizes"], "cast", to=1)]
    )
    model.graph.output.add(name="sizes").type.tensor_type.elem_type = 1

    def search(least_nodes):
        monkeypatch.setattr("onnxdbg.search.target.search.VERY_SLOW_NODES", least_nodes)
        (folder := tmp_path / str(least_nodes)).mkdir()
        target = Logged(folder, refusing("Erf"), {"cast": "values"})
        target.compiles_slowly = target.one_at_a_time = True
        return sorted(blamed(onnxdbg.diff(model, X, target))), len(target.entries("codegen", least_nodes=32))

    found = [("unsupported", ["n40"]), ("values", ["cast"])]
    assert (search(1000), search(0)) == ((found, 4), (found, 2))


def test_a_worker_that_is_left_in_a_run_does_not_answer_the_next_diff(tmp_path, monkeypatch):
    def refuse(*_):
        raise onnxdbg.OnnxdbgError("no second worker")

    model = chain(LENGTH)
    model.graph.node[10].op_type = "Erf"
    calls = iter([lambda *_: False])
    with monkeypatch.context() as patch:
        patch.setattr(SubgraphRunner, "expose_ahead", lambda *_: next(calls, refuse)())
        with pytest.raises(onnxdbg.OnnxdbgError, match="no second worker"):
            onnxdbg.diff(model, X, Importing(tmp_path, takes_a_while))
    assert blamed(onnxdbg.diff(chain(4), X, Importing(tmp_path, faults={"n1": "values"}))) == [
        ("values", ["n1"])
    ]
