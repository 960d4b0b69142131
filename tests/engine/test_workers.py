"""Converters crash, hang and print; none of it reaches the caller."""

import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from planting import Planted, X, blamed, chain, on_onnxruntime

import onnxdbg

posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
HANGING = """
import sys, pathlib, onnxdbg, planting
try:
    onnxdbg.diff(planting.chain(2), planting.X, planting.Planted({"n0": "timeout"}, pathlib.Path(sys.argv[1])))
except KeyboardInterrupt:
    print("interrupted", flush=True)
    sys.stdin.read()
"""


def test_a_hang_is_pinned_to_its_node():
    onnxdbg.diff(chain(1), X, Planted())
    report = onnxdbg.diff(chain(3), X, Planted({"n1": "timeout"}), timeout=3)
    assert blamed(report) == [("timeout", ["n1"])]


@posix_only
def test_a_crash_names_its_signal():
    report = onnxdbg.diff(chain(3), X, Planted({"n2": "crash"}))
    assert blamed(report) == [("crash", ["n2"])]
    assert "SIGSEGV" in report.first.message


def test_chatter_goes_into_the_log(capfd):
    def chatty(model, feeds):
        print("from Python")
        os.write(1, b"from C\n")
        return on_onnxruntime(model, feeds)

    report = onnxdbg.diff(chain(2), X, chatty)
    assert report.ok
    assert "from Python" in report.log and "from C" in report.log
    assert capfd.readouterr() == ("", "")


@posix_only
@pytest.mark.parametrize("resource", ["memory", "disk"])
def test_an_exhausted_machine_blames_no_node_and_leaves_nothing(resource, tmp_path, monkeypatch):
    def starved(model, feeds):
        if resource == "memory":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(onnxdbg.OnnxdbgError, match=resource):
        onnxdbg.diff(chain(2), X, starved)
    assert not list(tmp_path.iterdir())


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@posix_only
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_no_worker_outlives_an_interrupt_or_its_parent(ending, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    with subprocess.Popen(
        [
            sys.executable,
            "-c",
            "import signal; signal.signal(2, signal.default_int_handler)" + HANGING,
            tmp_path / "t",
        ],
        cwd=Path(__file__).parent.parent,
        env={**os.environ, "TMPDIR": str(temporary)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as parent:
        wait_for((tmp_path / "t").exists)
        workers = psutil.Process(parent.pid).children(recursive=True)
        assert workers
        parent.send_signal(getattr(signal, ending))
        if ending == "SIGINT":
            assert parent.stdout.readline() == "interrupted\n"
            assert not psutil.Process(parent.pid).children()
            assert not list(temporary.iterdir())
        wait_for(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers))


def test_a_warm_worker_does_not_keep_its_old_environment(monkeypatch):
    def fragile(model, feeds):
        print("worker", os.getpid())
        return [value + float(os.environ.get("OFFSET", 0)) for value in on_onnxruntime(model, feeds)]

    first = onnxdbg.diff(chain(1), X, fragile)
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "another test")
    assert first.ok and onnxdbg.diff(chain(1), X, fragile).log.split()[1] in first.log
    monkeypatch.setenv("OFFSET", "1")
    assert onnxdbg.diff(chain(1), X, fragile).status == "diverged"
    monkeypatch.delenv("OFFSET")
    assert onnxdbg.diff(chain(1), X, fragile).ok


FORKING = """
import os, sys, psutil, onnxdbg
from planting import Planted, X, chain

def workers():
    return {child.pid for child in psutil.Process().children()}

report, before = onnxdbg.diff(chain(2), X, Planted()), workers()
if not (child := os.fork()):
    sys.exit(onnxdbg.diff(chain(2), X, Planted({"n1": "values"}), timeout=60).first.nodes != ["n1"])
assert os.waitpid(child, 0)[1] == 0
assert report.outputs[0].expected.shape == (3, 4)
assert onnxdbg.diff(chain(2), X, Planted()).ok
assert before <= workers()
"""


def run_python(code):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent.parent, capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


@posix_only
def test_a_forked_child_leaves_its_parents_workers_and_tensors_alone():
    run_python(FORKING)


def test_a_report_with_findings_comes_back_from_a_process_pool(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        report = pool.submit(onnxdbg.diff, chain(3), X, Planted({"n1": "values"})).result()
    assert blamed(report) == [("values", ["n1"])]
    np.testing.assert_allclose(report.tensor("t0").actual, np.sin(X["x"]), rtol=1e-5)
    assert (report.first.reproduce(tmp_path) / "model.onnx").is_file()


INTERRUPTED_IMPORT = """
import signal, sys, onnxdbg

class Interrupter:
    def find_spec(self, name, *_):
        if name == "onnx.helper":  # onnx's compiled module has loaded by now
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
try:
    onnxdbg.diff("cases/ort-div-mul-integer/model.onnxtxt", None, "ort")
except KeyboardInterrupt:
    assert sys.modules["onnx"].checker
else:
    sys.exit("the interrupt was lost")
"""


def test_an_interrupt_waits_for_the_first_import_of_onnx():
    run_python(INTERRUPTED_IMPORT)


@posix_only
def test_a_flood_of_chatter_takes_no_disk_and_its_end_is_kept():
    def flooding(model, feeds):
        for _ in range(100):
            os.write(1, b"x" * 1_000_000)
        print("\non disk:", os.fstat(1).st_size > 1_000_000)
        return on_onnxruntime(model, feeds)

    report = onnxdbg.diff(chain(1), X, flooding)
    assert report.ok and report.log.endswith("on disk: False\n") and len(report.log) < 250_000


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Non-zero status code returned while running Sin node. Status Message: std::bad_alloc"),
        RuntimeError("Failed to allocate memory for requested buffer of size 4294967296"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 40000000000 bytes."),
        OSError(errno.ENOMEM, "ENOMEM"),
        pytest.param("terminate called after throwing an instance of 'std::bad_alloc'", id="abort"),
    ],
)
def test_a_failed_allocation_blames_no_node(error):
    def starved(model, feeds):
        if isinstance(error, str):
            print(error)
            os._exit(134)
        raise error

    with pytest.raises(onnxdbg.OnnxdbgError, match="out of memory, which is no fault of any node"):
        onnxdbg.diff(chain(2), X, starved)


def test_an_allocation_that_no_machine_has_is_the_converters_fault():
    def miscounting(model, feeds):
        if any(node.name == "n1" for node in model.graph.node):
            raise RuntimeError("Failed to allocate memory for requested buffer of size 18446744073709551612")
        return on_onnxruntime(model, feeds)

    assert blamed(onnxdbg.diff(chain(2), X, miscounting)) == [("error", ["n1"])]


def test_escape_codes_of_a_model_are_shown_as_text_in_a_refusal():
    model = chain(1)
    model.graph.node[0].name, model.graph.node[0].op_type = "\x1b[2J\x9b", "No\x1b]0;x\x07"
    with pytest.raises(onnxdbg.OnnxdbgError) as caught:
        onnxdbg.diff(model, X, Planted())
    assert r"\x1b[2J" in str(caught.value) and str(caught.value).replace("\n", "").isprintable()
