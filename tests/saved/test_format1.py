"""format1/ holds reports that release 0.1.0 saved with all tensors, each beside the to_dict() that it gave."""

import json
import zipfile
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import numpy as np
import pytest

import onnxdbg

FOLDER = Path(__file__).with_name("format1")
each_report = pytest.mark.parametrize("name", ["diverged", "rewrite", "inconclusive"])


def holds(new, old):
    """A later release may add keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def members(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("report.json"))["report"], archive.read("data.bin")


@each_report
def test_it_gives_the_same_json(name):
    report = onnxdbg.load(FOLDER / f"{name}.onnxdbg")
    assert holds(report.to_dict(), json.loads((FOLDER / f"{name}.json").read_text("utf-8")))
    assert str(report).startswith(report.status.capitalize())


@each_report
def test_saving_it_again_loses_nothing(name, tmp_path):
    path = FOLDER / f"{name}.onnxdbg"
    (old, old_data), (new, new_data) = members(path), members(onnxdbg.load(path).save(tmp_path / "r", "all"))
    assert holds(new, old) and new_data == old_data


def test_its_tensors_and_its_reproducer_are_there(tmp_path):
    report = onnxdbg.load(FOLDER / "diverged.onnxdbg")
    np.testing.assert_allclose(report.tensor("y").actual, np.cos(report.tensor("a").expected), atol=1e-6)
    assert (report.first.reproduce(tmp_path / "bug") / "model.onnx").is_file()
    assert onnxdbg.load(FOLDER / "rewrite.onnxdbg").exclusions()


def test_a_loaded_report_keeps_its_status_and_any_other_derives_it():
    loaded = replace(onnxdbg.load(FOLDER / "rewrite.onnxdbg"), coverage=0.5)
    assert (loaded.status, replace(loaded, saved_status=None).status) == ("match", "inconclusive")
    with pytest.raises(FrozenInstanceError):
        loaded.coverage = 1.0
