"""Converters crash, hang and print; none of it reaches the caller."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import support
from planting import Planted, X, blamed, chain, on_onnxruntime

import onnxdbg
from onnxdbg.runner import worker
from onnxdbg.targets import TVM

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


def test_a_slow_converter_does_its_two_runs_in_two_workers_that_stay_warm(tmp_path):
    support.python_with(support.TVM)

    def sign(module):
        with (tmp_path / "pids").open("a", encoding="utf-8") as file:
            print(os.getpid(), file=file)
        return module

    worker.kill_idle()
    for _ in range(2):
        assert onnxdbg.diff(chain(4), X, TVM(pipeline=sign)).ok
    pids = (tmp_path / "pids").read_text(encoding="utf-8").split()
    assert len(pids) == 4
    assert len(set(pids[:2])) == 2
    assert set(pids[:2]) == set(pids[2:])
