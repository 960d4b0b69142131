"""Cases built by hand, so that each kind of fault and of value is cheap to try."""

import errno
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mistune
import ml_dtypes
import numpy as np
import onnx
import pytest
from support import HHB, parse, python_with

from onnxdbg import OnnxdbgError
from onnxdbg.base.records import Case, Finding, Limit, Result, TargetInfo
from onnxdbg.base.workspace import Workspace
from onnxdbg.measure.compare import compare, mismatch
from onnxdbg.present.reproduce import write_case
from onnxdbg.worker.code import local_path, plain_source

X = np.array([1, -2, 3], np.float32)
LIMIT = Limit(1e-5, 8e-5)
ABOUT = Result(TargetInfo("acme", "1.2", "float32"), TargetInfo("onnxruntime", "1.0", ""), 1, [], [], [])


def write(folder, body="return [feeds['x']]", kind="values", value=X, name="y", message="Wrong.", **changes):
    source = SimpleNamespace(read=lambda: value)
    model = parse("g (float[3] x) => (float[3] y) { y = Identity(x) }")
    model.graph.node[0].output[0] = model.graph.output[0].name = name
    fields = {"versions": {"acme": "1.2"}, "limit": LIMIT, "timeout": 60, "python": sys.executable, **changes}
    code = f"import os, time\n\ndef run(model, feeds):\n    {body}\n"
    case = Case(model.SerializeToString(), {"x": source}, {name: source}, code, **fields)
    write_case(ABOUT, Finding([name], ["Identity"], kind, name, message, make_case=lambda: case), folder)
    return (folder / "report.md").read_text(encoding="utf-8")


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_layout_and_report(tmp_path):
    report = write(tmp_path / "a" / "b", "open('litter', 'w'); return [abs(feeds['x'])]")
    assert listing(tmp_path / "a" / "b") == [
        "model.onnx",
        "report.md",
        "reproduce.py",
        "test_data_set_0/input_0.pb",
        "test_data_set_0/output_0.pb",
    ]
    for part in (
        "# Identity on acme 1.2: wrong values",
        "it reproduces the fault",
        "expected  float32[3]: 1.0, -2.0, 3.0\n  actual    float32[3]: 1.0, 2.0, 3.0",
        "at [1], expected -2.0, got 2.0",
        "https://onnx.ai/onnx/operators/onnx__Identity.html",
        "`acme` `1.2`",
    ):
        assert part in report


@pytest.mark.parametrize(
    ("body", "kind", "status", "printed"),
    [
        ("return [feeds['x']]", "values", 0, "OK"),
        ("raise NotImplementedError('no Identity')", "unsupported", 1, "FAULT (error): NotImplementedError"),
        ("os.abort()", "crash", 1, "FAULT (crash)"),
        ("raise ChildProcessError('SIGSEGV')", "crash", 1, "FAULT (crash)"),
        ("os._exit(0)", "crash", 1, "FAULT (crash)"),
        ("time.sleep(60)", "timeout", 1, "FAULT (timeout)"),
        ("pass\nimport absent_converter", "error", 2, "NOT RUN"),
        ("import absent_converter", "error", 2, "NOT RUN"),
    ],
)
def test_exit_status(tmp_path, body, kind, status, printed):
    write(tmp_path, body, kind, python=None, timeout=0.2 if kind == "timeout" else 60)
    done = subprocess.run(
        [sys.executable, "reproduce.py"], cwd=tmp_path, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == status
    assert printed in done.stdout


@pytest.mark.parametrize(
    ("body", "kind", "verdict"),
    [
        ("return [feeds['x']]", "values", "The fault did not show"),
        ("raise ValueError", "values", "fails in another way"),
        ("import absent_converter", "error", "could not run the converter"),
        ("return [feeds['x']]", "too_large", "from the inspector `too_large`"),
    ],
)
def test_the_report_claims_only_what_was_seen(tmp_path, body, kind, verdict):
    report = write(tmp_path, body, kind)
    assert verdict in report
    assert "it reproduces" not in report


def test_a_case_without_an_interpreter_is_never_run(tmp_path):
    report = write(tmp_path / "case", f"pass\nopen({str(tmp_path / 'ran')!r}, 'w')", python=None)
    assert "has not been run" in report
    assert not (tmp_path / "ran").exists()


def test_the_converted_model_is_the_one_that_runs(tmp_path):
    converted = parse("g (float[3] x) => (float[3] y) { y = Neg(x) }").SerializeToString()
    body = "from onnx.reference import ReferenceEvaluator as E; return E(model).run(None, feeds)"
    assert "it reproduces" in write(tmp_path, body, converted=converted)
    assert onnx.load(tmp_path / "converted.onnx").graph.node[0].op_type == "Neg"


@pytest.mark.parametrize("value", [X.astype(ml_dtypes.float8_e4m3fn), [X, X]], ids=["float8", "sequence"])
def test_the_oldest_python_and_onnx_read_the_data(tmp_path, value):
    assert "OK: the outputs" in write(tmp_path, value=value, python=python_with(HHB))


def test_names_stay_data(tmp_path):
    name = 'a"""\n```\n<img src=x> `$code` \\ é'
    report = write(tmp_path, "return [-feeds['x']]", name=name, message=f"{name} is wrong.")
    assert "it reproduces" in report
    assert "img" not in (tmp_path / "reproduce.py").read_text(encoding="utf-8")
    html = mistune.create_markdown(escape=False)(report)
    assert "&lt;img" in html
    assert "<img" not in html


def test_local_paths_are_left_out_and_node_names_kept(tmp_path):
    places = f"{tmp_path / 'k.so'}, {Path.home() / 'src' / 'op.cc'}, {np.__file__}, /encoder/layer.0/Add"
    report = write(
        tmp_path, f"raise ValueError({places!r})", "error", name="/encoder/layer.0/Add", message=places
    )
    assert report.count("k.so, op.cc, ") == report.count(", /encoder/layer.0/Add") >= 4
    assert "site-packages" not in report and str(tmp_path) not in report


@pytest.mark.parametrize(
    ("body", "kind", "message", "in_title", "in_traceback"),
    [
        (
            "raise KeyError('axis')",
            "error",
            "It fails: KeyError: 'axis'",
            "`KeyError: 'axis'`",
            "KeyError: 'axis'",
        ),
        ("os.abort()", "crash", "The process died with SIGABRT", "`SIGABRT`", "Fatal Python error: Aborted"),
    ],
)
def test_a_failure_is_in_the_title_and_has_its_traceback(
    tmp_path, body, kind, message, in_title, in_traceback
):
    report = write(tmp_path, body, kind, message=message)
    traceback = report.partition("## Traceback")[2]
    assert in_title in report.splitlines()[0]
    assert in_traceback in traceback and 'File "reproduce.py"' in traceback and "in run" in traceback
    assert str(tmp_path) not in report


@pytest.mark.parametrize(("value", "needs_files"), [(X, False), (np.arange(99, dtype="f"), True)])
def test_the_code_in_the_report_runs(tmp_path, monkeypatch, capsys, value, needs_files):
    report = write(
        tmp_path / "bug", "return [model.graph.node[0].op_type, feeds['x'][2]]", value=value, python=None
    )
    monkeypatch.chdir(tmp_path / "bug" if needs_files else tmp_path)
    exec(report.partition("```python")[2].partition("```")[0], {})
    assert str(["Identity", value[2]]) in capsys.readouterr().out


def test_the_code_in_the_report_can_still_look_up_a_local_path(tmp_path):
    lookup = plain_source(local_path)
    report = write(tmp_path, f"pass  # /srv/secret/notes\n\n{lookup}", python=None)
    assert lookup in report and "secret" not in report


def test_a_script_that_lacks_a_private_value_says_so(tmp_path):
    report = write(tmp_path, "pass\nprint('NOT RUN: fill in TOKEN'); raise SystemExit(2)")
    assert "lacks a value" in report and "did not load" not in report


def test_a_page_for_a_browser_comes_and_goes_with_its_case(tmp_path):
    assert "index.html" in write(tmp_path, python=None, page="<p>").partition("<!--")[0]
    assert (tmp_path / "index.html").read_text() == "<p>"
    write(tmp_path, python=None)
    assert not (tmp_path / "index.html").exists()
    (tmp_path / "index.html").write_text("mine")
    write(tmp_path, python=None)
    with pytest.raises(OnnxdbgError, match="not overwritten"):
        write(tmp_path, python=None, page="<p>")
    assert (tmp_path / "index.html").read_text() == "mine"


def test_a_second_case_replaces_the_first_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write(tmp_path, python=None, converted=parse("g () => () {}").SerializeToString())
    assert "Other." in write(tmp_path, python=None, message="Other.")
    assert not (tmp_path / "converted.onnx").exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["model.onnx", "report.md", "reproduce.py", "test_data_set_0/input_1.pb"])
@pytest.mark.parametrize("after_a_case", [False, True])
def test_the_users_files_and_edits_are_never_overwritten(tmp_path, name, after_a_case):
    if after_a_case:
        write(tmp_path, python=None)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    with (tmp_path / name).open("ab") as file:
        file.write(b"mine")
    before = listing(tmp_path)
    with pytest.raises(OnnxdbgError, match="not overwritten"):
        write(tmp_path, python=None)
    assert (tmp_path / name).read_bytes().endswith(b"mine")
    assert listing(tmp_path) == before


def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(OnnxdbgError, match="disk is full"):
        write(tmp_path / "a" / "b")
    assert not list(tmp_path.iterdir())


def pairs():
    random = np.random.default_rng(0)
    base = random.standard_normal(400).astype(np.float32)
    spike = np.eye(1, 400, dtype=np.float32)[0]
    for size in (0, 3e-6, 3e-5, 1e-4, 1e-2):
        yield base, base * np.float32(1 + size)
        yield base, base + spike * size
        yield 0 * base, base * size
        yield base.astype(np.float64) * 1e200, base.astype(np.float64) * 1e200 * (1 + size)
        yield base + 1j, base + 1j * (1 + size)
    for ours in (-3.4e38, -1e9, -1e4, -np.inf, np.nan):
        for theirs in (ours, -1e4, -65504, -np.inf, 0):
            for factor in (1, 1.1):
                yield np.where(base < 0, ours, base), np.where(base < 0, theirs, base * factor)
    for dtype in (np.int64, bool, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4):
        for actual in (X.astype(dtype), (X - 1).astype(dtype), X, X.astype(dtype)[None]):
            yield X.astype(dtype), actual
    yield np.array([2**60]), np.array([2**60 + 1])
    yield X[:0], X[:0]
    yield from ((np.array(1.0), np.array(actual)) for actual in (1.0, 2.0))
    yield from ((np.array(["a", "é"], object), np.array(["a", last])) for last in "ée")
    yield from (([X, X[:1]], actual) for actual in ([X, X[:1]], [X], [X, X], [X, -X[:1]]))
    yield from (([], []), (None, None), (None, X))


def test_the_script_judges_as_the_inspectors_do(tmp_path, capsys):
    workspace, seen = Workspace(), set()
    for expected, actual in pairs():
        stored = workspace.store({"expected": expected, "actual": actual})
        found = mismatch(compare("y", stored["expected"], stored["actual"], LIMIT, "isolated", workspace))
        write(tmp_path, value=expected, python=None, timeout=math.inf)
        script = {"__name__": "script", "__file__": str(tmp_path / "reproduce.py")}
        exec((tmp_path / "reproduce.py").read_text(encoding="utf-8"), script)
        script["run"] = lambda model, feeds, actual=actual: [actual]
        script["faulthandler"] = SimpleNamespace(
            dump_traceback_later=lambda *_, **__: None, cancel_dump_traceback_later=int
        )
        assert script["check_case"]() == bool(found), (expected, actual)
        assert (f"FAULT ({found.kind})" if found else "OK") in capsys.readouterr().out
        seen.add(found and found.kind)
    assert seen == {None, "dtype", "shape", "nonfinite", "values"}
