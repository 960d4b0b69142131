import subprocess

import onnx
import pytest
import support

import onnxdbg
from onnxdbg import targets


@pytest.mark.parametrize(
    ("name", "target", "release"),
    [
        ("ort-div-mul-integer", "ORT", "onnxruntime==1.32.0"),
        ("tvm-onehot-float64", "TVM", support.TVM),
        ("relay-gather-negative", "Relay", support.HHB),
    ],
)
def test_a_real_fault_is_reproduced(tmp_path, name, target, release):
    target = getattr(targets, target)(python=support.python_with(release))
    report = onnxdbg.diff(*support.case(name), target, progress=False)
    folder = report.first.reproduce(tmp_path / "bug")
    assert "it reproduces the fault" in (folder / "report.md").read_text(encoding="utf-8")
    assert "onnxdbg" not in (folder / "reproduce.py").read_text(encoding="utf-8")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    again = onnxdbg.diff(folder / "model.onnx", folder / "test_data_set_0", target, progress=False)
    assert (again.first.nodes, again.first.kind) == (report.first.nodes, report.first.kind)


def test_a_loaded_report_writes_a_case_that_works(tmp_path):
    python = support.python_with("onnxruntime==1.32.0")
    report = onnxdbg.diff(*support.case("ort-div-mul-integer"), "ort", progress=False)
    folder = onnxdbg.load(report.save(tmp_path / "report")).first.reproduce(tmp_path / "bug")
    assert "has not been run" in (folder / "report.md").read_text(encoding="utf-8")
    done = subprocess.run([python, folder / "reproduce.py"], capture_output=True, encoding="utf-8")
    assert done.returncode == 1
    assert "FAULT (values)" in done.stdout
