"""Cases that are too much to share, what each writer says, and pickles."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import parse

import onnxdbg
from onnxdbg.cli import main
from onnxdbg.present import cases, saved
from onnxdbg.present.ui.actions import Actions


def without_add(model, feeds):
    import onnxruntime

    for node in model.graph.node:
        node.op_type = node.op_type.replace("Add", "Sub")
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def diff(at_fault, other):
    model = parse("g (float[N] x) => (float[?] y, float[?] z) { a = Neg(x) y = Add(a, w) z = Mul(x, v) }")
    for name, size in {"w": at_fault, "v": other}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(size, "f"), name))
    return onnxdbg.diff(model, np.ones(1, "f"), without_add, progress=False)


@pytest.fixture(scope="module")
def small():
    return diff(4, 1)


def test_most_of_the_model_is_written_only_when_asked_for(tmp_path, capsys):
    report, bug = diff(100_000, 1), tmp_path / "bug"
    with pytest.raises(onnxdbg.OnnxdbgError, match=r"most of the model's weights.*allow_large=True"):
        report.first.reproduce(bug)
    assert "most of the model" in Actions(report).reproduce(0, str(bug))["large"]
    assert not bug.exists()
    assert "was not saved" in repr(report.save(tmp_path / "r"))
    loaded = onnxdbg.load(tmp_path / "r")
    assert loaded.first.make_case is None and "allow_large" in loaded.notes[-1]

    show = ["show", str(report.save(tmp_path / "r", allow_large=True)), "--reproduce", str(bug)]
    assert main(show) == 1
    assert "add --allow-large" in capsys.readouterr().err and not bug.exists()
    assert main([*show, "--allow-large"]) == 1
    assert "1 weight (w)" in capsys.readouterr().err and (bug / "model.onnx").stat().st_size > 400_000
    assert "Wrote" in Actions(report).reproduce(0, str(tmp_path / "button"), large=True)["wrote"]


def test_a_small_share_is_written_unless_it_is_large(tmp_path, monkeypatch):
    report = diff(100_000, 300_000)
    assert report.first.reproduce(tmp_path / "bug").is_dir()
    monkeypatch.setattr(cases, "MOST_BYTES", 700_000)  # over the weights, under them with the output
    with pytest.raises(onnxdbg.OnnxdbgError, match="takes 78"):
        report.first.reproduce(tmp_path / "bug")


def test_each_writer_says_what_it_wrote_and_returns_its_path(small, tmp_path):
    for path, holds in [
        (small.save(tmp_path / "all", "all"), "2 weights (w, v), 1 input (x) and 3 computed tensors"),
        (small.save(tmp_path / "none", "none"), "no weight, no input and no computed tensor."),
        (small.to_html(tmp_path / "page"), "2 weights (w, v), no input and no computed tensor."),
        (small.first.reproduce(tmp_path / "bug"), "1 weight (w), no input and 2 computed tensors (a, y)."),
    ]:
        assert (
            path == tmp_path / path.name and isinstance(path, Path) and str(path) == f"{tmp_path / path.name}"
        )
        assert repr(path).startswith("Wrote") and "B). It holds " + holds in repr(path).replace("bytes", "B")
        assert "Wrote" not in repr(path / "inner") and pickle.loads(pickle.dumps(path)) == path


def test_a_new_folder_is_not_taken_for_the_name_of_a_file(small, tmp_path):
    for write in (small.save, small.to_html, small.repair().save):
        with pytest.raises(onnxdbg.OnnxdbgError, match="is a folder"):
            write(f"{tmp_path}/new/")
    assert not list(tmp_path.iterdir())


def test_the_bug_report_gives_the_sizes_that_were_fixed(small, tmp_path):
    report = (small.first.reproduce(tmp_path) / "report.md").read_text(encoding="utf-8")
    assert "'x': [N] as [1]" in report.partition("## Shapes")[2]


def test_a_pickled_finding_still_writes_its_case(small, tmp_path):
    finding = pickle.loads(pickle.dumps(small.first))
    assert (finding.nodes, finding.message) == (small.first.nodes, small.first.message)
    ours, theirs = finding.reproduce(tmp_path / "a"), small.first.reproduce(tmp_path / "b")
    for name in ("model.onnx", "test_data_set_0/input_0.pb", "test_data_set_0/output_0.pb"):
        assert (ours / name).read_bytes() == (theirs / name).read_bytes()


def test_a_pickle_that_leaves_out_tensors_says_so(small, monkeypatch):
    assert pickle.loads(pickle.dumps(small)).notes == small.notes
    monkeypatch.setattr(saved, "MOST_PACKED_ELEMENTS", 1)
    with pytest.warns(UserWarning, match="too many for a pickle"):
        copy = pickle.loads(pickle.dumps(small))
    assert copy.tensor("x").expected is None and "too many for a pickle" in copy.notes[-1]
