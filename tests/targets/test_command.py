"""`Command`, against local programs that stand in for a vendor's tool, ssh and adb."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import parse

import onnxdbg
from onnxdbg import OnnxdbgError
from onnxdbg.base.workspace import Workspace
from onnxdbg.graph.model import Model
from onnxdbg.targets import Command
from onnxdbg.targets.resolve import by_name
from onnxdbg.worker.runner import Runner

STAND_IN = str(Path(__file__).with_name("stand_in.py"))
FILES = ["{model}", "{inputs}", "{outputs}"]
FAULTY = parse("g (float[4] x) => (float[4] y) { [exp] e = Exp(x) [neg] y = Neg(e) }")
WITH_TANH = parse("g (float[4] x) => (float[4] y) { [neg] n = Neg(x) [tanh] y = Tanh(n) }")
X = np.arange(4, dtype="f")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs sh and signals")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tool(*habit):
    return Command([sys.executable, STAND_IN, *FILES, *habit])


def python(code):
    return Command([sys.executable, "-c", code, *FILES])


def test_the_node_is_found_and_the_reproducer_runs_the_command(tmp_path):
    report = onnxdbg.diff(FAULTY, [X], tool())
    assert [finding.nodes for finding in report.findings] == [["exp"]]
    script = report.first.reproduce(tmp_path / "case") / "reproduce.py"
    assert "FAULT (values)" in subprocess.run([sys.executable, script], capture_output=True, text=True).stdout


def test_any_name_reaches_the_program_as_data(run, tmp_path):
    model = parse("g (float[4] file) => (float[4] y) { y = Neg(file) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = name = "/a b/$(touch hit); {model}"
    assert run(tool(), model, {"file": X}).arrays[name].tolist() == (-X).tolist()
    assert not list(tmp_path.iterdir())


def test_slow_runs_never_overlap(run):
    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(lambda _: run(tool("slow"), WITH_TANH, {"x": X}), range(3)))
    assert [outcome.failure for outcome in outcomes] == [None] * 3


def test_a_refusal_is_pinned_in_the_tools_own_words():
    report = onnxdbg.diff(WITH_TANH, [X], tool("refuses"))
    assert [(finding.kind, finding.nodes) for finding in report.findings] == [("unsupported", ["tanh"])]
    assert "Tanh is not supported" in report.first.message


@posix_only
def test_a_crash_is_a_crash(run):
    failure = run(tool("crashes"), WITH_TANH, {"x": X}).failure
    assert (failure.kind, "SIGABRT" in failure.message) == ("crash", True)


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def hung_programs_have_ended():
    processes = [
        psutil.Process(int(pid)) for pid in Path("pids").read_text().split() if psutil.pid_exists(int(pid))
    ]
    return all(process.status() == psutil.STATUS_ZOMBIE for process in processes)


def test_a_hang_is_a_finding_and_leaves_no_process():
    report = onnxdbg.diff(WITH_TANH, [X], tool("hangs"), timeout=8)
    assert [(finding.kind, finding.nodes) for finding in report.findings] == [("timeout", ["tanh"])]
    wait_until(hung_programs_have_ended)


def test_a_hung_program_ends_even_if_onnxdbg_is_killed():
    Path("model.onnx").write_bytes(WITH_TANH.SerializeToString())
    code = f"import onnxdbg; onnxdbg.diff('model.onnx', None, onnxdbg.targets.Command({tool('hangs').arguments}))"
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        try:
            wait_until(lambda: Path("pids").exists() and Path("pids").read_text())
        finally:
            parent.kill()
    wait_until(hung_programs_have_ended)


@pytest.mark.parametrize(
    ("printed", "status"),
    [
        ("", 69),
        ("ssh: connect to host board port 22: No route to host", 255),
        ("client_loop: send disconnect: Broken pipe", 255),
        ("adb: no devices/emulators found", 1),
        ("error: device 'R58M' not found", 1),
    ],
)
def test_a_lost_device_is_a_refusal(printed, status):
    with pytest.raises(OnnxdbgError, match="cannot reach its device"):
        onnxdbg.diff(FAULTY, [X], python(f"print({printed!r}); raise SystemExit({status})"))


def test_a_device_that_stops_working_in_its_own_words_is_a_refusal():
    with pytest.raises(OnnxdbgError, match=r"a model that ran before now fails.*E0x17"):
        onnxdbg.diff(FAULTY, [X], tool("breaks"))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise SystemExit(255)", "status 255"),
        ("pass", "did not write"),
        ("import sys; open(sys.argv[3], 'w').write('PK')", "no .npz file"),
        ("import sys, numpy; numpy.savez(sys.argv[3], other=1)", "lacks 'y'"),
    ],
)
def test_other_failures_are_the_tools(code, message, run):
    assert message in run(python(code), FAULTY, {"x": X}).failure.message


def test_a_flood_takes_no_disk_and_its_end_is_kept(run):
    code = "import os\nfor _ in range(50): print('x' * 10**6)\n"
    code += "raise SystemExit(f'on disk: {os.fstat(1).st_size > 10**6}')"
    assert run(python(code), FAULTY, {"x": X}).failure.message.endswith("on disk: False")


def test_a_program_that_is_ended_leaves_no_copy_of_the_model():
    code = "import sys, time; open('given', 'w').write(sys.argv[1]); time.sleep(600)"
    runner = Runner(python(code), workspace := Workspace(), timeout=5)
    assert runner.run(Model(FAULTY), workspace.store({"x": X})).failure.kind == "timeout"
    runner.close()
    workspace.remove()
    assert not Path(Path("given").read_text()).exists()


def test_bad_arguments_are_refused(run):
    with pytest.raises(OnnxdbgError, match="is a list"):
        Command("./run.sh {model} {inputs} {outputs}")
    with pytest.raises(OnnxdbgError, match="where to write"):
        Command(["./run.sh", "{model}"])
    with pytest.raises(OnnxdbgError, match="needs the option arguments"):
        by_name("command")
    with pytest.raises(OnnxdbgError, match="was not found"):
        run(Command(["./run.sh", *FILES]), FAULTY, {"x": X})
    typed = by_name("command", arguments=r"C:\run.exe 'a b' --out={outputs}")
    assert (typed.arguments, typed.whole_model_only) == ([r"C:\run.exe", "a b", "--out={outputs}"], True)


# Each runs its command on this machine, and is unplugged once a file says so.
STAND_INS = {
    "run-model": f"""[ -e "$DEVICE/faulty" ] && kill -s SEGV $$
        [ -e "$DEVICE/loose" ] && touch "$DEVICE/unplugged" && exit 1
        exec "{sys.executable}" "{STAND_IN}" "$@" """,
    # As OpenSSH does, it passes on an exit status, and has only 255 for a shell that a signal has ended.
    "ssh": f"""[ -e "$DEVICE/unplugged" ] && exit 255
        shift 7; cd "$DEVICE" && exec "{sys.executable}" -c 'import subprocess, sys
status = subprocess.call(["bash", "-c", sys.argv[1]])
sys.exit(255 if status < 0 else status)' "$1" """,
    "adb": """[ -e "$DEVICE/unplugged" ] && exit 1
        here() { echo "$1" | sed "s|/data/local/tmp|$DEVICE|"; }
        case $1 in
            shell) exec sh -c "$(here "$2")";;
            push) cp -r "$2" "$(here "$3")";;
            pull) cp -r "$(here "$2")" "$3";;
        esac""",
}


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins need sh and timeout")
@pytest.mark.parametrize(("name", "interpreter"), [("on-board.sh", "sh"), ("on_phone.py", sys.executable)])
def test_the_documented_scripts_run_a_model_and_tell_a_crash_from_a_lost_device(
    name, interpreter, run, tmp_path
):
    page = (Path(__file__).parents[2] / "docs" / "boards.md").read_text(encoding="utf-8")
    (script,) = [block for block in re.findall(r"```\w+\n(.*?)```", page, re.DOTALL) if f"# {name}" in block]
    Path(name).write_text(script, encoding="utf-8")
    for program, body in STAND_INS.items():
        Path(program).write_text(f"#!/bin/sh\n{body}\n", encoding="utf-8")
        Path(program).chmod(0o755)
    # Through env, so that no worker that was started with another PATH can find the real ssh or adb.
    variables = [f"PATH={tmp_path}{os.pathsep}{os.environ['PATH']}", f"DEVICE={tmp_path}", "BOARD=stand-in"]
    target = Command(["env", *variables, interpreter, name, *FILES])
    np.testing.assert_allclose(run(target, WITH_TANH, {"x": X}).arrays["y"], np.tanh(-X), rtol=1e-5)
    Path("faulty").touch()
    assert run(target, WITH_TANH, {"x": X}).failure.kind == "crash"
    if name == "on-board.sh":
        Path(name).write_text(script.replace("; exit $?", ""), encoding="utf-8")
        assert "status 255" in run(target, WITH_TANH, {"x": X}).failure.message
    Path("faulty").unlink()
    Path("loose").touch()
    with pytest.raises(OnnxdbgError, match="cannot reach its device"):
        run(target, WITH_TANH, {"x": X})
