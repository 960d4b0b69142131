"""Samples of several sizes run on one conversion, with the axes on which they differ kept symbolic."""

import subprocess

import numpy as np
import onnx
import pytest
import support
from decoders import Counting
from planting import blamed
from support import parse

import onnxdbg
from onnxdbg import OnnxdbgError
from onnxdbg.cli import main
from onnxdbg.targets import TVM

POOL = """g (float[1, 1, height, 4] x) => (float[1, 1, ?, 2] z) {
    ["abs"] a = Abs(x)
    ["pool"] y = AveragePool<auto_pad="SAME_UPPER", kernel_shape=[2, 2], strides=[2, 2]>(a)
    ["neg"] z = Neg(y)
}"""
NEG = "g (float[batch, seq] x) => (float[batch, seq] y) { y = Neg(x) }"


def heights(*sizes):
    return [{"x": np.random.default_rng(0).standard_normal((1, 1, size, 4), np.float32)} for size in sizes]


@pytest.fixture(scope="module")
def tvm():
    return TVM(python=support.python_with(support.TVM))


@pytest.fixture(scope="module")
def pooled(tvm):
    return onnxdbg.diff(parse(POOL), heights(3, 6), tvm)


def test_a_match_at_one_size_says_so_in_its_headline(tvm):
    report = onnxdbg.diff(parse(POOL), heights(3), tvm)
    assert report.ok and "checked at one size only (height=3)" in repr(report).splitlines()[0]


def test_a_fault_of_the_dynamic_path_is_named(pooled):
    (finding,) = pooled.findings
    assert finding.nodes == ["pool"] and "It needs dynamic shapes" in finding.message


def test_its_reproducer_keeps_the_axis_symbolic(pooled, tvm, tmp_path):
    folder = pooled.findings[0].reproduce(tmp_path / "case")
    graph = onnx.load(folder / "model.onnx").graph
    assert [node.op_type for node in graph.node] == ["AveragePool"]
    assert graph.input[0].type.tensor_type.shape.dim[2].dim_param == "height"
    done = subprocess.run([tvm.python, folder / "reproduce.py"], capture_output=True, text=True)
    assert done.returncode == 1 and f"FAULT ({pooled.findings[0].kind})" in done.stdout
    again = onnxdbg.diff(folder / "model.onnx", folder / "test_data_set_0", tvm)
    assert blamed(again) == blamed(pooled)


def test_its_repair_holds_at_other_heights_on_one_conversion(pooled, tvm):
    repair = pooled.repair()
    assert repair.status == "repaired" and not repair.options
    assert onnxdbg.diff(parse(POOL), heights(2, 5, 9), tvm, converted=repair.model).ok


def test_a_list_of_sizes_gives_a_sample_each_and_no_more_conversions(tmp_path):
    one, three = tmp_path / "one", tmp_path / "three"
    onnxdbg.diff(parse(NEG), None, Counting(one))
    report = onnxdbg.diff(parse(NEG), None, Counting(three), shapes={"seq": [1, 7, 128], "batch": 2})
    assert [outputs[0].actual_shape for outputs in report.sample_outputs] == [(2, 1), (2, 7), (2, 128)]
    assert three.read_bytes() == one.read_bytes()
    assert repr(report).splitlines()[0].endswith("checked only with batch=2")


def test_a_target_that_is_converted_for_each_size_says_so(tmp_path):
    report = onnxdbg.diff(
        parse(NEG), None, Counting(tmp_path / "tally", dynamic=False), shapes={"seq": [1, 7]}
    )
    assert report.ok and "converted anew for each size" in repr(report)


def test_a_fixed_model_has_no_limit_in_its_headline():
    assert onnxdbg.diff(parse(NEG.replace("batch, seq", "2, 3")), None, "ort").size_limit == ""


def test_the_command_line_takes_a_list_of_sizes(tmp_path, capsys):
    onnx.save(parse(NEG), tmp_path / "m.onnx")
    assert main(["diff", str(tmp_path / "m.onnx"), "--target", "ort", "--shape", "seq=1,7,128"]) == 0
    assert "over 3 samples" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("inputs", "shapes", "words"),
    [
        (None, {"seq": [1, 2], "batch": [1, 2, 3]}, "lists of one length"),
        (None, {"seq": []}, "none empty"),
        (np.ones((1, 2), "f"), {"seq": [1, 2]}, "leave out either"),
    ],
)
def test_lists_of_sizes_that_do_not_fit_are_refused(inputs, shapes, words):
    with pytest.raises(OnnxdbgError, match=words):
        onnxdbg.diff(parse(NEG), inputs, "ort", shapes=shapes)
