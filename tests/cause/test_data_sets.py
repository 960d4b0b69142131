"""The output_N.pb files of ONNX's test layout."""

import numpy as np
import pytest
import support
from onnx import numpy_helper

import onnxdbg

MODEL = support.parse("g (float[3] x) => (float[3] y, float[3] z) { y = Neg(x) \n z = Abs(x) }")
X = np.array([1, -2, 3], np.float32)


def data_set(folder, *outputs):
    folder.mkdir()
    (folder / "input_0.pb").write_bytes(numpy_helper.from_array(X, "x").SerializeToString())
    for at, output in enumerate(outputs):
        content = (
            output if isinstance(output, bytes) else numpy_helper.from_array(*output).SerializeToString()
        )
        (folder / f"output_{at}.pb").write_bytes(content)
    return folder


def diff(inputs, target="ort"):
    return onnxdbg.diff(MODEL, inputs, target, progress=False)


def test_outputs_that_agree_are_noted_whether_paired_by_name_or_number(tmp_path):
    data_set(tmp_path / "test_data_set_0", (-X * np.float32(1.00001),), (abs(X),))
    data_set(tmp_path / "test_data_set_1", (abs(X), "z"), (-X, "y"))
    report = diff(tmp_path)
    assert report.ok
    assert report.notes == ["The data set's output_N.pb (4 files) agree with onnxruntime."]


@pytest.mark.parametrize(
    ("stored", "told"),
    [
        (X, "relative error 1.1"),
        (abs(X)[None], "shape [1, 3] against [3]"),
        (abs(X).astype(np.int64), "int64 against float32"),
        (np.array([1, 2, np.nan], np.float32), "NaN"),
    ],
)
def test_outputs_that_differ_are_no_match(tmp_path, stored, told):
    good = data_set(tmp_path / "test_data_set_0", (-X,), (abs(X),))
    report = diff([good, data_set(tmp_path / "test_data_set_1", (-X,), (stored,))])
    assert (report.status, report.findings) == ("inconclusive", [])
    assert 'test_data_set_1/output_1.pb ("z": ' in str(report)
    assert told in report.notes[0]


def test_outputs_that_side_with_the_target_say_so(tmp_path):
    def target(model, feeds):
        import onnxruntime

        for node in model.graph.node:
            node.op_type = node.op_type.replace("Abs", "Relu")
        return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)

    report = diff(data_set(tmp_path / "set", (-X,), (X.clip(0),)), target)
    assert report.status == "diverged"
    assert "it agrees with the target" in report.notes[0]


def test_a_damaged_or_surplus_file_costs_no_report(tmp_path):
    report = diff(data_set(tmp_path / "set", (-X,), b"\xff\xff\xff", (X,)))
    assert report.ok
    assert [note.partition(" was not compared")[0] for note in report.notes[:2]] == [
        "set/output_1.pb",
        "set/output_2.pb",
    ]
