import dataclasses
import errno
import gc
import json
import math
import os
import zipfile
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import onnxdbg
from onnxdbg import OnnxdbgError
from onnxdbg.api.report import Report
from onnxdbg.base.records import Case, Difference, Finding, Limit, Result, Site, Step, TargetInfo, Tensor

VALUES = {
    "x": np.arange(6, dtype=np.float32).reshape(2, 3),
    "narrow": np.array([1.5, math.nan], ml_dtypes.bfloat16),
    "words": np.array([["é", ""]], object),
    "items": [np.array(1), np.zeros((0, 2), np.int64)],
    "nothing": None,
}


def source(name):
    return SimpleNamespace(read=lambda: VALUES[name])


def tensor(name):
    measured = Difference(math.inf, 0.5, 1, 2), Limit(1e-5, math.inf)
    return Tensor(
        name, "a", "b", (2, 3), (), math.nan, 0.25, "exposed", source(name), source(name), *measured
    )


@pytest.fixture
def report():
    case = Case(
        b"m", {"x": source("x")}, {"y": source("items")}, "code", {"a": "1"}, Limit(1.0, 2.0), 3.0, "py", b"c"
    )
    steps = [
        Step(
            "n",
            "Op",
            "diverged",
            "why",
            [tensor("narrow")],
            "CPU",
            "low",
            ["x", ""],
            {"k": "v"},
            2,
            ["r"],
            False,
            True,
        ),
        Step("m", "Op", "match", outputs=[tensor(name) for name in ("words", "items", "nothing")]),
    ]
    finding = Finding(["n"], ["Op"], "values", "narrow", "text", 1, 2, ["r"], "key", lambda: case)
    target, site = TargetInfo("t", "1", "float32"), Site(["n"], ["Op"], "y", ["r"], 0.1, 0.2, -math.inf, 0.3)
    rest = ["note"], "log \udcff", [site], [tensor("x")], b"graph", b"converted"
    return Report.of(Result(target, target, 0.5, [finding], steps, [tensor("words")], *rest))


def contents(value):
    """Every member, private ones too, in a form that compares."""
    if hasattr(value, "read"):
        return repr(value.read())
    if callable(value):
        return contents(value())
    if dataclasses.is_dataclass(value):
        names = [
            f.name
            for f in dataclasses.fields(value)
            if f.name not in ("python", "write_case", "saved_status")
        ]
        return {name: contents(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return [(key, contents(item)) for key, item in value.items()]
    return [contents(item) for item in value] if isinstance(value, list) else repr(value)


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        data, document = archive.read("data.bin"), json.loads(archive.read("report.json"))
    change(document)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.bin", data)
        archive.writestr("report.json", json.dumps(document))


def test_every_member_survives(report, tmp_path):
    assert contents(onnxdbg.load(report.save(tmp_path / "new" / "r", tensors="all"))) == contents(report)


@pytest.mark.parametrize(("tensors", "kept"), [("findings", {"x", "narrow"}), ("none", set())])
def test_which_tensors_are_kept(report, tmp_path, tensors, kept):
    loaded = onnxdbg.load(report.save(tmp_path / "r", tensors))
    assert {name for name in VALUES if loaded.tensor(name).actual is not None} == kept
    if kept:
        assert loaded.to_dict() == report.to_dict()
        assert loaded.first.make_case().model == b"m"
    else:
        assert (loaded.status, loaded.first.message, loaded.first.make_case) == ("diverged", "text", None)


def test_a_loaded_report_needs_its_file_no_more(report, tmp_path):
    loaded = onnxdbg.load(report.save(tmp_path / "r", "all"))
    loaded.save(tmp_path / "r", "none")
    assert contents(loaded) == contents(report)
    assert onnxdbg.load(tmp_path / "r").tensor("x").expected is None
    folder = loaded.tensor("x").expected_source.workspace.path
    del loaded
    gc.collect()
    assert not folder.exists()


def test_a_file_cannot_name_an_interpreter_or_another_file(report, tmp_path):
    def change(document):
        document["report"]["findings"][0]["_case"]["python"] = "python"
        document["report"]["_inputs"][0]["_expected"]["path"] = __file__

    rewrite(report.save(tmp_path / "r"), change)
    loaded = onnxdbg.load(tmp_path / "r")
    assert loaded.first.make_case().python is None
    np.testing.assert_array_equal(loaded.tensor("x").expected, VALUES["x"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d.update(format=2, report=None), "format 2, which is newer.*[Uu]pgrade"),
        (lambda d: d.pop("format"), "damaged"),
        (lambda d: d["report"].update(status="fine"), "damaged"),
        (lambda d: d["report"]["steps"][0].update(node=7), "damaged"),
        (lambda d: d["report"]["_inputs"][0]["_expected"].update(offset=10**9), "damaged"),
        (lambda d: d["report"]["_inputs"][0]["_expected"].update(dtype="O", shape=[3]), "damaged"),
    ],
)
def test_wrong_records_are_refused(report, tmp_path, change, cause):
    rewrite(report.save(tmp_path / "r"), change)
    with pytest.raises(OnnxdbgError, match=cause):
        onnxdbg.load(tmp_path / "r")


def test_damage_is_refused_or_harmless(report, tmp_path):
    whole = report.save(tmp_path / "r", "all").read_bytes()
    for at in range(0, len(whole), 3):
        (tmp_path / "r").write_bytes(whole[:at])
        with pytest.raises(OnnxdbgError, match="damaged"):
            onnxdbg.load(tmp_path / "r")
        (tmp_path / "r").write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            assert contents(onnxdbg.load(tmp_path / "r")) == contents(report)
        except OnnxdbgError as error:
            assert "damaged" in str(error)


def test_other_files_are_refused(tmp_path):
    np.savez(tmp_path / "inputs.npz", x=1)
    for name, cause in (
        ("inputs.npz", "not a saved report"),
        ("absent", "does not exist"),
        ("", "Cannot read"),
    ):
        with pytest.raises(OnnxdbgError, match=cause):
            onnxdbg.load(tmp_path / name)


def test_a_full_disk_leaves_the_earlier_file_and_nothing_else(report, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = report.save(tmp_path / "r", "none").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OnnxdbgError, match="disk is full"):
        report.save(tmp_path / "r", "all")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_bad_arguments_to_save(report, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"mine")
    for arguments, cause in (
        ((tmp_path / "r", True), "tensors must be"),
        ((tmp_path,), "is a folder"),
        ((tmp_path / "model.onnx",), "another kind"),
        ((tmp_path / "model.onnx" / "r",), "Cannot write"),
    ):
        with pytest.raises(OnnxdbgError, match=cause):
            report.save(*arguments)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"mine"]


def test_format_1_still_opens(tmp_path):
    """Written by `diff` for the case ort-div-mul-integer. It is never made again."""
    report = onnxdbg.load(Path(__file__).parent / "format-1.onnxdbg")
    assert (report.status, report.target.name, report.first.kind) == ("diverged", "ort", "values")
    assert report.first.op_types == ["Div", "Mul"]
    tensor = report.tensor(report.first.tensor)
    assert (tensor.expected.tolist(), tensor.actual.tolist()) == (
        [[0, 0, -5], [0, -7, 0]],
        [[-4, -3, -5], [5, -7, -6]],
    )
    assert "Div" in repr(report)
    assert (report.first.reproduce(tmp_path) / "test_data_set_0" / "output_0.pb").exists()
