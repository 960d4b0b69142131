import json
import subprocess
import sys

import onnx
import pytest
from support import TVM, case, parse, python_with

import onnxdbg


def run(*arguments):
    command = [sys.executable, "-m", "onnxdbg", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)


def diff(name, *arguments):
    model, inputs = case(name)
    return run("diff", model, "--inputs", inputs, *arguments)


def test_a_fault_exits_1_with_only_json_on_standard_output(tmp_path):
    files = ["--html", tmp_path / "r.html", "--save", tmp_path / "r.onnxdbg", "--reproduce", tmp_path / "bug"]
    done = diff("ort-div-mul-integer", "--target", "ort", "--json", *files)
    assert done.returncode == 1
    data = json.loads(done.stdout)
    assert data["findings"][0]["nodes"] == ["n2", "n3"]
    assert onnxdbg.load(tmp_path / "r.onnxdbg").to_dict() == data
    assert (tmp_path / "r.html").is_file() and (tmp_path / "bug" / "model.onnx").is_file()


def test_options_reach_the_target():
    done = diff("ort-div-mul-integer", "--target", "ort", "--option", "optimize=false")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("Match on ort")


def test_a_name_map_pairs_a_renamed_tensor(tmp_path):
    for name, result in (("a", "y"), ("b", "z")):
        onnx.save(
            parse(f"g (float[2] x) => (float[2] {result}) {{{result}=Add(x,x)}}"), tmp_path / f"{name}.onnx"
        )
    (tmp_path / "names.json").write_text('{"y": "z"}', "utf-8-sig")
    done = run(
        "diff", tmp_path / "a.onnx", "--converted", tmp_path / "b.onnx", "--names", tmp_path / "names.json"
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_default_target_is_tvm_where_it_is_installed():
    python_with(TVM)
    done = diff("tvm-onehot-float64", "--budget", "0", "--json")
    assert done.returncode == 3
    assert json.loads(done.stdout)["target"]["name"] == "tvm"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--target", "tvn"], "tvn"),
        (["--target", "ort", "--option", "optimize"], "KEY=VALUE"),
        (["--target", "ort", "--python", "no-such-python"], "no-such-python"),
        (["--html", "no/such/folder/r.html"], "folder"),
    ],
)
def test_a_refusal_exits_2_with_its_cause_on_standard_error(arguments, cause):
    done = diff("ort-div-mul-integer", "--json", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr and "Traceback" not in done.stderr


def test_targets_lists_what_is_installed_and_how_to_get_the_rest():
    lines = dict(line.split(None, 1) for line in run("targets").stdout.splitlines())
    assert lines["ort"][0].isdigit()
    assert lines["relay"].startswith("not installed: ")
