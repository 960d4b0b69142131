"""No writer destroys a file of the user's."""

import errno
import json
import os

import numpy as np
import onnx
import pytest
from planting import Planted, X, chain
from support import case, parse

import onnxdbg
from onnxdbg.present.reproduce import write_cases
from onnxdbg.present.text import summary

MODEL, INPUTS = case("ort-div-mul-integer")


@pytest.fixture(scope="module")
def report():
    return onnxdbg.diff(chain(3), X, Planted({"n0": "values", "n2": "shape"}))


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--html m.onnx", "this run reads"),
        ("--html ./x.npz", "this run reads"),
        ("--junit twin", "this run reads"),
        ("--accept r.onnxdbg --save r.onnxdbg", "this run reads"),
        ("--save m.onnx.data", "another kind"),
        ("--html index.html", "another kind"),
        ("--html r.onnxdbg", "another kind"),
        ("--junit pytest.xml", "another kind"),
        ("--html out --save ./out", "both name"),
        ("--junit out --reproduce out", "both name"),
        ("--html report.md --reproduce .", "files of the case"),
        ("--reproduce mine", "not from an earlier case"),
        ("--reproduce m.onnx", "is a file"),
        ("--reproduce m.onnx/bug", "Cannot write"),
    ],
)
def test_a_destination_is_refused_before_the_search(command, report, tmp_path, monkeypatch, arguments, cause):
    (tmp_path / "mine").mkdir()
    for name in ("m.onnx", "m.onnx.data", "x.npz", "index.html", "pytest.xml", "mine/model.onnx"):
        (tmp_path / name).write_bytes(b"<!DOCTYPE html><testsuites>")
    os.link(tmp_path / "m.onnx", tmp_path / "twin")
    report.save("r.onnxdbg")
    before = contents(tmp_path)
    monkeypatch.setattr(onnxdbg, "diff", lambda *_, **__: pytest.fail("it searched"), raising=False)
    status, printed, said = command("diff", "m.onnx", "--inputs", "x.npz", *arguments.split())
    assert (status, printed) == (2, "") and cause in said
    assert contents(tmp_path) == before


@pytest.mark.parametrize("method", ["save", "to_html"])
def test_a_writer_replaces_only_its_own_kind_and_does_so_atomically(report, tmp_path, monkeypatch, method):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write = getattr(report, method)
    (tmp_path / "notes.ipynb").write_text('{"cells": []}', "utf-8")
    (tmp_path / "ours").touch()
    assert write(tmp_path / "ours") == write(tmp_path / "ours")
    before = contents(tmp_path)
    with pytest.raises(onnxdbg.OnnxdbgError, match="another kind"):
        write(tmp_path / "notes.ipynb")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(onnxdbg.OnnxdbgError, match="disk is full"):
        write(tmp_path / "ours")
    assert contents(tmp_path) == before and before["ours"]


def test_the_home_folder_is_expanded_everywhere(command, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    (home / "m.onnxtxt").write_bytes(MODEL.read_bytes())
    (home / "x.npz").write_bytes(INPUTS.read_bytes())
    files = ["--html=~/r.html", "--save=~/r", "--junit=~/r.xml", "--reproduce=~/bug"]
    assert command("diff", "~/m.onnxtxt", "--inputs=~/x.npz", "--target=ort", *files)[0] == 1
    assert command("show", "~/r", "--accept=~/r")[0] == 0
    assert {"r.html", "r", "r.xml", "bug/model.onnx"} <= set(contents(home))
    assert list(tmp_path.iterdir()) == [home]


def test_a_second_run_replaces_all_cases_of_the_first(report, tmp_path):
    loaded = onnxdbg.load(report.save(tmp_path / "r"))  # which does not try its scripts
    list(write_cases(loaded, tmp_path / "bug"))
    assert (tmp_path / "bug/fault-2/model.onnx").is_file()
    (tmp_path / "bug/fault-2/notes.txt").write_bytes(b"mine")
    del loaded.findings[1]
    list(write_cases(loaded, tmp_path / "bug"))
    assert contents(tmp_path / "bug/fault-2") == {"notes.txt": b"mine"}


def test_a_case_is_not_written_over_the_case_that_was_read(report, tmp_path):
    folder = onnxdbg.load(report.save(tmp_path / "r")).first.reproduce(tmp_path / "bug")
    before = contents(folder)
    again = onnxdbg.diff(folder / "model.onnx", folder, Planted({"n0": "values"}))
    with pytest.raises(onnxdbg.OnnxdbgError, match="this run reads"):
        again.first.reproduce(folder)
    assert contents(folder) == before


def test_a_late_refusal_costs_neither_the_report_nor_the_other_files(command, report, tmp_path, monkeypatch):
    def search(*_, **__):
        (tmp_path / "r.onnxdbg").write_bytes(b"came meanwhile")
        return report

    monkeypatch.setattr(onnxdbg, "diff", search, raising=False)
    status, printed, said = command("diff", MODEL, "--save", "r.onnxdbg", "--html", "r.html")
    assert (status, printed) == (2, summary(report, shell=True) + "\n") and "another kind" in said
    assert (tmp_path / "r.html").is_file()


def test_repeated_inputs_are_samples_and_named_ones_are_one(command, tmp_path):
    onnx.save(
        parse("g (int64[N] a, int64[N] b) => (y) <int64 one={1}> { r = Div(one, a)  y = Mul(r, b) }"),
        "m.onnx",
    )
    ones, twos = np.array([1, 1]), np.array([2, 2])
    np.savez("right.npz", a=ones, b=twos)
    np.savez("wrong.npz", a=twos, b=twos)
    twos.tofile("twos.raw")
    diff = ("diff", "m.onnx", "--target", "ort", "--json", "--inputs")
    status, printed, _ = command(*diff, "right.npz", "--inputs", "wrong.npz", "--inputs", "right.npz")
    assert (status, json.loads(printed)["findings"][0]["sample"]) == (1, 1)
    assert command(*diff, "a=twos.raw", "--inputs", "b=twos.raw")[0] == 1


def test_generated_inputs_that_fail_are_owned_up_to_and_the_advice_works(command):
    onnx.save(
        parse("g (float[N,M] x) => (y) <int64[2] s = {4, 4}> { t = Relu(x)  y = Reshape(t, s) }"), "m.onnx"
    )
    status, _, said = command("diff", "m.onnx", "--target", "ort")
    assert status == 2
    assert all(part in said for part in ("onnxdbg generated them", "x float32[2,7]", "--inputs", "--shape"))
    assert command("diff", "m.onnx", "--target", "ort", "--shape", "N=2", "--shape", "M=8")[0] == 0
