"""Every writer stopped at many moments, saves that overlap, and processes that are ended."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import parse

import onnxdbg
from onnxdbg import OnnxdbgError
from onnxdbg.base import temporary
from onnxdbg.base.workspace import Workspace
from onnxdbg.gate.decision import write_junit
from onnxdbg.gate.reports import decide
from onnxdbg.graph.model import Model
from onnxdbg.repairing import saving

WRITERS = tuple(
    str(Path(onnxdbg.__file__).parent / name)
    for name in ("base/writing.py", "base/temporary.py", "repairing/saving.py", "present/reproduce/folder.py")
)
MOMENTS = 40
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def model(seed):
    """Its graph and its weights both tell the seed."""
    proto = parse(f"g{seed} (float[1,200] x) => (float[1,200] y) {{ a = MatMul(x, w) y = Softsign(a) }}")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.full((200, 200), seed + 1, "f"), "w"))
    return proto


def save(seed, path):
    return saving.save_model(Model(model(seed)), path, [])


def seed_of(path):
    graph = onnx.load(path).graph
    assert (onnx.numpy_helper.to_array(graph.initializer[0]) == int(graph.name[1:]) + 1).all()
    return int(graph.name[1:])


def refusing(model, feeds, op="Softsign"):
    import onnxruntime

    if any(node.op_type == op for node in model.graph.node):
        raise NotImplementedError(op)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


@pytest.fixture(autouse=True)
def weights_go_beside(monkeypatch):
    monkeypatch.setattr(saving, "MOST_INLINE_BYTES", 1000)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Loaded ones, whose reproducers start no process."""
    path = tmp_path_factory.mktemp("reports") / "r"
    made = [onnxdbg.diff(model(0), np.full((1, 200), n, "f"), refusing, progress=False) for n in (1, 2)]
    return [onnxdbg.load(replace(one, notes=[str(n)]).save(path)) for n, one in enumerate(made)]


@contextlib.contextmanager
def at_each_line(action):
    def trace(frame, event, _):
        if event == "line":
            action()
        return trace if frame.f_code.co_filename in WRITERS else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def files(path):
    found = [path] if path.is_file() else [one for one in path.rglob("*") if ".part" not in str(one)]
    return {str(one.relative_to(path)): one.read_bytes() for one in found if one.is_file()}


@pytest.mark.parametrize("writer", ["report", "page", "JUnit", "reproducer", "repair"])
def test_an_interrupt_leaves_the_old_file_or_the_new(writer, reports, tmp_path):
    path = tmp_path / "out"
    write = {
        "report": lambda n: reports[n].save(path),
        "page": lambda n: reports[n].to_html(path),
        "JUnit": lambda n: write_junit(decide(reports[n], reports[0].to_dict() if n else None, 1), path),
        "reproducer": lambda n: reports[n].first.reproduce(path),
        "repair": lambda n: save(n, path),
    }[writer]
    read = seed_of if writer == "repair" else files
    write(0)
    old, lines = read(path), []
    with at_each_line(lambda: lines.append(read(path))):  # what a process that is killed there leaves
        write(1)
    new, seen = read(path), []
    assert old != new
    # A folder's files cannot be exchanged at once. Meanwhile it has no script.
    assert all(one in (old, new) or (writer == "reproducer" and "reproduce.py" not in one) for one in lines)

    for moment in [*random.Random(0).sample(range(len(lines)), MOMENTS), len(lines)]:
        write(0)
        countdown = iter(range(moment, -1, -1))

        def interrupt(countdown=countdown):
            if next(countdown, None) == 0:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt), at_each_line(interrupt):
            write(1)
        seen.append(read(path))
        assert seen[-1] in (old, new)
    assert old in seen and new in seen
    write(1)
    assert len(list(tmp_path.glob("*.data"))) == (writer == "repair")


def test_a_second_save_at_any_moment_of_the_first(tmp_path):
    path, lines = tmp_path / "m.onnx", []
    save(0, path)
    with at_each_line(lambda: lines.append(0)):
        save(1, path)
    for moment in range(0, len(lines), 3):
        countdown = iter(range(moment, -1, -1))
        with at_each_line(lambda countdown=countdown: next(countdown, None) == 0 and save(2, path)):
            save(1, path)
        assert seed_of(path) in (1, 2)
        assert len(list(tmp_path.iterdir())) == 2


def test_a_copy_of_a_repair_keeps_its_weights(tmp_path):
    (tmp_path / "best.onnx").write_bytes(save(0, tmp_path / "m.onnx").read_bytes())
    assert (seed_of(save(1, tmp_path / "m.onnx")), seed_of(tmp_path / "best.onnx")) == (1, 0)


@pytest.mark.parametrize("edit", ["graph", "weights", "earlier release", "text"])
def test_an_edited_repair_is_not_overwritten(tmp_path, edit):
    path = tmp_path / ("m.onnxtxt" if edit == "text" else "m.onnx")
    save(1, path)
    save(0, path)
    if edit == "weights":
        with next(tmp_path.glob("*.data")).open("r+b") as file:
            file.write(b"mine")
    elif edit == "earlier release":
        proto = model(0)
        proto.metadata_props.add(key="onnxdbg.repair", value="Written by onnxdbg repair")
        onnx.save(proto, path)
    else:
        path.write_bytes(path.read_bytes().replace(b"Softsign", b"Softplus"))
    before = path.read_bytes()
    with pytest.raises(OnnxdbgError, match=r"edited.*not overwritten"):
        save(1, path)
    assert path.read_bytes() == before
    assert edit != "weights" or next(tmp_path.glob("*.data")).read_bytes().startswith(b"mine")


def test_weights_that_changed_since_the_check_are_refused(tmp_path):
    def export(seed):
        (tmp_path / "w.bin").unlink(missing_ok=True)
        onnx.save(model(seed), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")

    export(0)
    repair = onnxdbg.repair(tmp_path / "m.onnx", None, refusing, progress=False)
    finding = onnxdbg.diff(tmp_path / "m.onnx", None, partial(refusing, op="MatMul"), progress=False).first
    for change in (lambda: export(1), (tmp_path / "w.bin").unlink):
        change()
        for use in (repair.save, lambda _: repair.model, finding.reproduce):
            with pytest.raises(OnnxdbgError, match="since the model was loaded"):
                use(tmp_path / "out")
    export(0)  # the same weights in a new file are fine
    assert seed_of(repair.save(tmp_path / "out")) == 0


WAITING = """
import signal, sys
from onnxdbg.base.workspace import Workspace
from onnxdbg.base.writing import PAGE, writing
if sys.argv[2] == "own handler":
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(7))
else:
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
workspace = Workspace()
values = workspace.store({"x": 1})
with writing(sys.argv[1], PAGE):
    print(flush=True)
    sys.stdin.read()
"""


@posix_only
@pytest.mark.parametrize(
    ("ending", "host", "status"),
    [("SIGHUP", "", -1), ("SIGTERM", "", -15), ("SIGHUP", "own handler", 7), ("SIGKILL", "", -9)],
)
def test_an_ended_process_leaves_no_temporary_file(tmp_path, monkeypatch, ending, host, status):
    command, variables = [sys.executable, "-c", WAITING, tmp_path / "page", host], {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=os.environ | variables, stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        temporary.remove_abandoned(tmp_path)
        assert len(list(tmp_path.iterdir())) == 2
        process.send_signal(getattr(signal, ending))
        assert process.wait() == status
    if ending == "SIGKILL":  # the next process clears up
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        Workspace().remove()
    assert not list(tmp_path.iterdir())


@posix_only
def test_a_closed_terminal_stops_the_command_and_its_search(tmp_path):
    (temporary_folder := tmp_path / "temporary").mkdir()
    onnx.save(model(0), tmp_path / "m.onnx")
    (tmp_path / "closing.py").write_text(
        "import os, signal, time\ndef run(model, feeds):\n    os.kill(os.getppid(), signal.SIGHUP); time.sleep(60)"
    )
    start = (
        "import signal, sys; signal.signal(1, signal.SIG_DFL); from onnxdbg.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", start, "diff", "m.onnx", "--target", "closing:run"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary_folder)})
    assert done.returncode == 130 and not list(temporary_folder.iterdir())


def test_a_workspace_can_be_made_in_any_thread():
    made = []
    thread = threading.Thread(target=lambda: made.append(Workspace()))
    thread.start()
    thread.join()
    assert made[0].path.is_dir()
