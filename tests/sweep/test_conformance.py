import gc
import json
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import support

import onnxdbg
from onnxdbg.sweep import node_tests


@pytest.fixture(scope="module")
def sweep(converters):
    return onnxdbg.conformance([converters.correct, converters.moody], ["abs", "Neg", "Sign", "Relu"])


def test_each_case_has_its_reports_status_and_a_crash_costs_only_its_own(sweep):
    outcomes = {case.name: (case.status, case.outcome) for case in sweep.cases if case.target.name == "moody"}
    assert outcomes == {
        "test_abs": ("diverged", "crashed"),
        "test_neg": ("diverged", "refused"),
        "test_neg_example": ("diverged", "refused"),
        "test_relu": ("match", "match"),
        "test_sign": ("diverged", "wrong"),
    }
    assert {case.status for case in sweep.cases if case.target.name == "correct"} == {"match"}
    assert sweep.status == "diverged"
    assert sweep.changes() == {
        "fixed": [],
        "changed": [],
        "broken": ["test_abs", "test_neg", "test_neg_example", "test_sign"],
    }
    assert sweep.changes("moody", "correct")["fixed"] == sweep.changes()["broken"]


def test_a_case_keeps_its_report_with_the_tensors(sweep):
    report = sweep.case("test_sign", "moody").report
    tensor = report.tensor(report.first.tensor)
    np.testing.assert_array_equal(tensor.actual, tensor.expected + 1)
    with pytest.raises(onnxdbg.OnnxdbgError, match="which target"):
        sweep.case("test_sign")
    with pytest.raises(KeyError, match="Did you mean 'test_sign'"):
        sweep.case("test_sing", 0)


def test_silently_wrong_results_come_first_and_text_stays_text(sweep):
    text, page = str(sweep), sweep._repr_html_()
    assert text.index("Silently wrong") < text.index("Crashed") < text.index("Refused")
    assert page.index(">Sign<") < page.index(">Abs<") < page.index(">Neg<") < page.index(">Relu<")
    assert "&lt;b&gt;is" in page and "<b>is" not in page


def test_a_cell_of_the_widget_opens_its_report(sweep):
    table = sweep.explore()
    assert table._picker.label == "test_sign on moody: wrong"
    (before,) = table._explorer.children
    next(cell for cell in table.children[1].children if cell.description == "2 refused").click()
    assert table._picker.label == "test_neg on moody: refused"
    assert table._explorer.children[0] is not before


def test_what_the_reference_cannot_run_or_gets_wrong_is_skipped(converters):
    sweep = onnxdbg.conformance("ort", ["Neg", "Sign"], reference=converters.moody)
    assert {case.status for case in sweep.cases} == {"skipped"}
    assert "does not pass" in sweep.case("test_sign").reason
    assert sweep.status == "inconclusive"


def test_a_sweep_keeps_no_files_and_leaves_numpys_generator_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    state = np.random.get_state()[1].copy()
    sweep = onnxdbg.conformance("ort", "TopK")
    gc.collect()
    assert sweep.ok and not list(tmp_path.iterdir())
    np.testing.assert_array_equal(np.random.get_state()[1], state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ops": ["TopJ"]}, "Did you mean TopK"),
        ({"ops": []}, "ops is empty"),
        ({"ops": "SequenceAt"}, "no node test"),
        ({"target": []}, "empty"),
        ({"target": onnxdbg.targets.ORT(python="no-such-python"), "ops": "Abs"}, "no-such-python"),
        ({"executor": 4}, "concurrent.futures"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(onnxdbg.OnnxdbgError, match=message):
        onnxdbg.conformance(**{"target": "ort", **arguments})


def test_the_callers_executor_stays_open():
    with ThreadPoolExecutor(1) as executor:
        assert onnxdbg.conformance("ort", "Abs", executor=executor).ok
        assert executor.submit(int).result() == 0


def test_reports_come_back_from_a_cluster_that_shares_no_folder(converters, bounded_by_count, tmp_path):
    try:
        import distributed
    except ImportError:
        support.missing("needs distributed")
    theirs = tmp_path / "theirs"
    theirs.mkdir()
    private = dict.fromkeys(("TMPDIR", "TEMP"), str(theirs))
    options = {"dashboard_address": None, "local_directory": tmp_path, "host": "127.0.0.1", "env": private}
    with distributed.LocalCluster(n_workers=1, **options) as cluster, distributed.Client(cluster) as client:
        assert list(map(Path, client.run(tempfile.gettempdir).values())) == [theirs]
        sweep = onnxdbg.conformance(converters.narrow, "TopK", executor=client.get_executor())
        probed = onnxdbg.probe(
            "TopK", converters.narrow, budget=bounded_by_count(4), executor=client.get_executor()
        )
    theirs.rename(tmp_path / "gone")
    assert sweep.case("test_top_k").report.tensor("indices").actual.dtype == np.int32
    assert probed.faults[0].example.report.first.kind == "dtype"


def test_the_command_prints_json_and_finds_an_old_fault():
    python = support.python_with(support.OLD_TVM)
    command = ["conformance", "--op", "Shape", "--target", "tvm", "--python", python, "--json"]
    done = subprocess.run([sys.executable, "-m", "onnxdbg", *command], capture_output=True, encoding="utf-8")
    data = json.loads(done.stdout)
    cases = {case["name"]: case for case in data["cases"]}
    assert (done.returncode, data["format"], cases["test_shape"]["status"]) == (1, 1, "match")
    assert cases["test_shape_start_1"]["findings"][0]["kind"] == "shape"
    assert cases["test_shape_start_1"]["target"]["version"].startswith("0.25")


HANGING = """
import pathlib, signal, sys, time, psutil, onnxdbg

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"

def hang(model, feeds):
    pathlib.Path(MARK).touch()
    time.sleep(600)

MARK = sys.argv[1]
try:
    onnxdbg.conformance(hang, ["Add", "Mul"], timeout=600)
except KeyboardInterrupt:
    time.sleep(0.5)  # a thread that outlived the sweep would have started a new worker by now
    print(len(psutil.Process().children(recursive=True)), "children")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="a signal cannot be sent to one console process")
def test_ctrl_c_ends_a_sweep_and_leaves_no_child(tmp_path):
    mark = tmp_path / "running"
    with subprocess.Popen([sys.executable, "-c", HANGING, mark], stdout=subprocess.PIPE, text=True) as child:
        try:
            while not mark.exists() and child.poll() is None:
                time.sleep(0.05)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=120)[0] == "0 children\n"
        finally:
            child.kill()


def test_node_tests_are_kept_in_the_chosen_cache_folder(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / f"node-tests-{onnx.__version__}.zip", "w") as archive:
        archive.writestr("Abs/only/model", onnx.ModelProto().SerializeToString())
    monkeypatch.setenv("ONNXDBG_CACHE", str(tmp_path))
    monkeypatch.setattr(node_tests, "_archive", node_tests._archive.__wrapped__)
    assert [test.name for test in node_tests.node_tests()] == ["only"]
