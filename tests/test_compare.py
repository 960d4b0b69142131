"""One model on several targets. The converters are small functions, since none of them is the point."""

import json
import os
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support import parse

import onnxdbg
from onnxdbg import OnnxdbgError, cli
from onnxdbg.targets import ORT, Evaluator, Target
from onnxdbg.worker import execution, process

MODEL = parse(
    "g (float[n,4] x) => (float[n,4] y) { [exp] a = Exp(x) [elu] b = Elu<alpha=2.0>(x) [add] y = Add(a, b) }"
)
X = np.linspace(-1, 1, 8, dtype="f").reshape(2, 4)


class Toy(Target):
    """onnx.reference with one vice. With a `diary`, it writes down when it converts and runs which model."""

    def __init__(self, name="toy", vice=None, diary=None, pause=0.0, token=None):
        self.name, self.vice, self.diary, self.pause, self.token = name, vice, diary, pause, token

    def load(self):
        import onnx.reference  # noqa: F401 (before the timeout counts)

        if self.vice == "absent":
            import abacus  # noqa: F401
        return {"version": "1"}

    def convert(self, job):
        from onnx.reference import ReferenceEvaluator

        elus = [node for node in job.model.graph.node if node.op_type == "Elu"]
        for node in elus if self.vice == "ignores alpha" else ():
            del node.attribute[:]
        if elus and self.vice == "crashes":
            os._exit(7)
        if elus and self.vice == "hangs":
            time.sleep(600)
        evaluator, runs = ReferenceEvaluator(job.model), []

        def run(feeds):
            began = time.time()
            runs.append(began)
            if self.vice == "runs once" and len(runs) > 1:
                raise RuntimeError("the buffer is gone")
            time.sleep(self.pause * (10 if len(runs) == 1 else 1))
            if self.diary:
                with Path(self.diary, self.name).open("a") as file:
                    print(json.dumps([job.timed, len(job.model.graph.output), began, time.time()]), file=file)
            return evaluator.run(None, feeds)

        return run


def entries(diary, name):
    return [json.loads(line) for line in (diary / name).read_text().splitlines()]


@pytest.fixture(scope="module")
def table():
    targets = ["ort", Toy("<b>sloppy", "ignores alpha"), Toy("absent", "absent"), ORT(optimize=False)]
    return onnxdbg.compare(MODEL, [X], targets, repair=True, progress=False)


def test_each_target_has_a_row_with_its_fault_and_its_repair(table):
    assert [row.status for row in table.rows] == ["match", "diverged", "inconclusive", "match"]
    good, sloppy, absent, _ = table.rows
    assert (table.status, table.ok, good.findings, good.repair.status) == ("diverged", False, [], "unneeded")
    assert [one.nodes for one in sloppy.findings] == [["elu"]]
    assert good.final_error < 1e-6 < 0.1 < sloppy.final_error
    assert sloppy.repair.status == "repaired"
    assert min(good.convert_seconds, good.run_seconds, sloppy.run_seconds, sloppy.repaired_run_seconds) > 0
    assert (absent.report, absent.run_seconds, "abacus" in absent.reason) == (None, None, True)
    assert good.report.step("add").lowered, "the timed run is the search's own untouched run"


def test_one_converter_twice_is_told_apart_by_its_options(table):
    assert [row.target.label.split()[-1] for row in table.rows[::3]] == [
        "(optimize=True)",
        "(optimize=False)",
    ]
    assert table.row("absent") is table.rows[2]
    with pytest.raises(KeyError, match="optimize=False"):
        table.row("ort")


def test_the_text_the_html_and_the_json_say_the_same(table):
    text, page, data = (
        str(table),
        table._repr_html_(),
        json.loads(json.dumps(table.to_dict(), allow_nan=False)),
    )
    assert text.startswith("The model matches on 2 of 4 targets; checked at one size only (n=2)")
    (line,) = (line for line in text.splitlines() if line.startswith("<b>sloppy"))
    assert all(part in line and part in page for part in ("diverged", "repaired (1 edit)", "Elu: values"))
    assert ("&lt;b&gt;sloppy" in page, "<b>sloppy" in page) == (True, False)
    row = data["rows"][1]
    assert (data["format"], row["target"]["name"], row["findings"][0]["nodes"]) == (1, "<b>sloppy", ["elu"])
    assert (row["report"]["status"], row["repair"]["status"]) == ("diverged", "repaired")


def test_a_crash_a_hang_and_a_second_run_that_fails_are_rows_and_the_rest_go_on(capsys):
    vices = ("crashes", "hangs", "runs once")
    table = onnxdbg.compare(MODEL, [X], [*(Toy(vice, vice) for vice in vices), "ort"], timeout=4)
    found = [[(one.kind, one.nodes) for one in row.findings] for row in table.rows]
    assert found[:2] == [[("crash", ["elu"])], [("timeout", ["elu"])]]
    assert "the buffer is gone" in table.rows[2].findings[0].message
    assert [row.ok for row in table.rows] == [False, False, False, True]
    assert "onnxdbg: crashes 1: diverged; Elu: crash" in capsys.readouterr().err


def test_the_reference_runs_once_and_timed_runs_are_warm_and_alone(tmp_path):
    names = ("a", "b", "c")
    targets = [Toy(name, diary=str(tmp_path), pause=0.02) for name in names]
    table = onnxdbg.compare(
        MODEL, [X], targets, reference=Toy("reference", diary=str(tmp_path)), progress=False
    )
    assert (table.ok, len(entries(tmp_path, "reference"))) == (True, 1)
    for name, row in zip(names, table.rows, strict=True):
        own = entries(tmp_path, name)
        timed = [(began, ended) for is_timed, _, began, ended in own if is_timed]
        assert [outputs for is_timed, outputs, *_ in own if not is_timed] == [3], (
            "only the exposed model is left"
        )
        first, *warm = (ended - began for began, ended in timed)
        assert min(warm) <= row.run_seconds < first
        others = [entry for other in {*names} - {name} for entry in entries(tmp_path, other)]
        assert all(ended < timed[1][0] or began > timed[-1][1] for *_, began, ended in others)


@pytest.mark.parametrize(
    ("seconds", "wanted", "most_runs"),
    [([0.001], 0.001, 200), ([5.0], 5.0, 1), ([0.2, 0.1, 0.08, 0.07, 0.06, 0.04], 0.04, 25)],
    ids=["quick", "slow", "warming up"],
)
def test_timing_goes_on_until_the_runs_are_steady_and_no_longer(seconds, wanted, most_runs, monkeypatch):
    taken = []

    class Clocked(Target):
        def convert(self, job):
            return lambda feeds: taken.append(seconds[min(len(taken), len(seconds) - 1)])

    monkeypatch.setattr(execution, "time", SimpleNamespace(perf_counter=lambda: sum(taken)))
    conversion = execution.Conversion(Clocked(), {"narrows": {}}, execution.Job(MODEL, None, {}, Path()))
    assert conversion.time_warm_runs(dict) == pytest.approx(wanted)
    assert len(taken) <= most_runs


def test_the_keywords_of_diff_hold_for_every_row():
    samples = ({"x": X[:size]} for size in (1, 2) * 5)  # it can be read only once
    table = onnxdbg.compare(MODEL, samples, ["ort", Toy(vice="ignores alpha")], tolerance=5, progress=False)
    assert [len(row.report.sample_errors) for row in table.rows] == [10, 10]
    assert [[one.kind for one in row.findings] for row in table.rows] == [[], ["accuracy"]]

    table = onnxdbg.compare(MODEL, [X / 9], ["ort", Toy()], feedback={"y": "x"}, calls=2, progress=False)
    assert [(row.status, len(row.report.calls)) for row in table.rows] == [("match", 2)] * 2

    other = parse("g (float[n,4] x) => (float[n,4] y) { a = Exp(x) b = Elu(x) y = Add(a, b) }")
    (row,) = onnxdbg.compare(MODEL, [X], "ort", converted=other, progress=False).rows
    assert (row.findings[0].nodes, row.run_seconds > 0) == (["elu"], True)


def test_without_targets_it_takes_those_that_are_installed(monkeypatch):
    rows = [
        {"name": name, "installed": name != "tvm"} for name in ("command", "evaluator", "recorded", "tvm")
    ]
    monkeypatch.setattr("onnxdbg.targets.resolve.listing", lambda python: rows)
    assert [row.target.name for row in onnxdbg.compare(MODEL, [X], progress=False).rows] == [Evaluator.name]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"targets": []}, "empty"),
        ({"targets": ["ort", "abacus"]}, "no target 'abacus'"),
        ({"target": "ort"}, "targets="),
        ({"targets": "ort", "fix": ["x"]}, "repair=True"),
        ({"targets": "ort", "inputs": {"z": X}}, "'z'"),
    ],
)
def test_what_no_row_could_use_is_refused(keywords, message):
    with pytest.raises(OnnxdbgError, match=message):
        onnxdbg.compare(MODEL, **keywords)


def test_ctrl_c_ends_the_searches_that_run_in_other_threads():
    class Stuck(Toy):
        def convert(self, job):
            if not job.timed:
                os.kill(self.parent, signal.SIGINT)
                time.sleep(600)
            return super().convert(job)

    if os.name == "nt":
        pytest.skip("Windows has no SIGINT to send")
    Stuck.parent = os.getpid()
    with pytest.raises(KeyboardInterrupt):
        onnxdbg.compare(MODEL, [X], [Stuck()], progress=False)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("onnxdbg-compare")]
    assert not [worker for worker in process._alive if worker.key[1] == "Stuck"]


def test_the_page_holds_no_path_and_no_text_of_a_users_own_target(tmp_path):
    targets = [Toy(token="s3cret-a"), Toy(token="s3cret-b"), ORT(python=tmp_path / "private" / "python")]
    table = onnxdbg.compare(MODEL, [X], targets, progress=False)
    page = table.to_html(tmp_path / "table.html").read_text("utf-8")
    assert [row.target.label for row in table.rows] == ["toy 1 #1", "toy 1 #2", "ort"]
    assert ("Cannot start the interpreter" in page, str(tmp_path) in page, "s3cret" in page) == (
        True,
        False,
        False,
    )


def test_the_command_gives_each_option_to_the_target_before_it(tmp_path, capsys):
    onnx.save(MODEL, model := tmp_path / "model.onnx")
    command = ["compare", str(model), "--target", "ort", "--option", "optimize=false", "--target", "ort"]
    assert cli.main([*command, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["target"]["label"].split()[-1] for row in rows] == ["(optimize=False)", "(optimize=True)"]

    assert cli.main([*command, "--python", "no-such-python", "--html", str(tmp_path / "table.html")]) == 1
    assert "model.onnx matches on 1 of 2 targets" in capsys.readouterr().out
    assert (tmp_path / "table.html").exists()
    assert cli.main([*command, "--html", str(model)]) == 2
    assert cli.main(["compare", str(model), "--option", "optimize=false"]) == 2
