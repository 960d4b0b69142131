"""onnx2tf and pnnx both change layouts and mishandle extra outputs. tests/engine/test_cases.py has real faults."""

import numpy as np
import onnx
import pytest
import support
from support import parse

import onnxdbg
from onnxdbg.targets import NCNN, LiteRT

# All sizes are equal, so no shape tells the layout.
X = np.random.default_rng(0).standard_normal((1, 4, 4, 4), "f")
RELEASES = {"LiteRT": support.LITERT, "NCNN": support.PNNX}


def with_weights(text, **shapes):
    model, random = parse(text, opset=17), np.random.default_rng(1)
    model.ir_version = 9
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, "f"), name))
    return model


CONV = with_weights(
    "g (float[1,4,4,4] x) => (float[1,4,4,4] y) { [conv] a = Conv(x, w) [relu] y = Relu(a) }", w=(4, 4, 1, 1)
)


@pytest.mark.parametrize("kind", RELEASES)
def test_what_only_a_cut_would_trip_over_is_no_finding(kind, make):
    """A fused pair, a copy and a shape are all exposed."""
    model = with_weights(
        """g (float[1,4,4,4] x) => (float[1,4,4,4] y) { a = Conv(x, w) r = Relu(a) i = Identity(r) s = Shape(i)
        m = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(i) y = Reshape(m, s) }""",
        w=(4, 4, 1, 1),
    )
    report = onnxdbg.diff(model, [X], make(kind, release=RELEASES[kind]))
    assert (report.status, report.coverage) == ("match", 1), report


def test_litert_says_in_the_headline_which_output_it_transposed_and_leaves_the_file_alone(make, tmp_path):
    onnx.save(CONV, path := tmp_path / "model.onnx")
    report = onnxdbg.diff(path, [X], make("LiteRT", release=support.LITERT))
    assert report.status == "match"
    assert "y transposed back from channels last" in str(report).splitlines()[0]
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (CONV.SerializeToString(), [path])


def test_litert_undoes_no_other_permutation_than_that_of_the_channels():
    from onnxdbg.targets.litert import layout_restorer

    (y,) = onnxdbg.targets.ORT()(CONV, {"x": X})
    for axes, is_restored in (((0, 2, 3, 1), True), ((0, 1, 3, 2), False), ((0, 3, 2, 1), False)):
        restored = layout_restorer(CONV, [])({"y": y.transpose(axes)}, {"x": X})["y"]
        assert np.array_equal(restored, y) == is_restored


def test_the_script_of_a_litert_fault_shows_it(make, tmp_path):
    report = onnxdbg.diff(*support.case("litert-elu-alpha"), make("LiteRT", release=support.LITERT))
    assert "it reproduces the fault" in (report.first.reproduce(tmp_path) / "report.md").read_text("utf-8")


def test_ncnn_computes_in_float16_unless_told_not_to(make):
    half, full = (
        onnxdbg.diff(CONV, [X], make("NCNN", release=support.PNNX, fp16=flag)) for flag in (True, False)
    )
    assert [(one.status, one.target.precision) for one in (half, full)] == [
        ("match", "float16"),
        ("match", "float32"),
    ]
    assert full.final_error < 1e-6 < half.final_error


def test_a_shape_that_the_user_asks_ncnn_for_is_a_fault_and_an_unknown_layer_is_unsupported(make, tmp_path):
    model = parse(
        """g (float[1,4,4,4] x) => (int64[4] s, float[1,4,4,4] y)
        { a = Abs(x) [shape] s = Shape(a) [selu] y = Selu<alpha=1.2>(a) }"""
    )
    report = onnxdbg.diff(model, [X], make("NCNN", release=support.PNNX))
    assert [one.nodes for one in report.findings] == [["shape"], ["selu"]], report
    assert report.findings[1].kind == "unsupported"
    assert "it reproduces the fault" in (report.first.reproduce(tmp_path) / "report.md").read_text("utf-8")


@pytest.mark.parametrize(("kind", "name"), [("LiteRT", "litert-elu-alpha"), ("NCNN", "ncnn-gather-list")])
def test_a_fault_is_repaired(kind, name, make):
    repair = onnxdbg.repair(*support.case(name), make(kind, release=RELEASES[kind]), progress=False)
    assert (repair.status, len(repair.edits), repair.options) == ("repaired", 1, {}), repair


@pytest.mark.parametrize("kind", [LiteRT, NCNN])
def test_a_missing_one_names_the_command_that_installs_it(kind):
    with pytest.raises(onnxdbg.OnnxdbgError, match=f"onnxdbg targets --install {kind.name}"):
        onnxdbg.diff(
            CONV, [X], kind(python=support.python_with(support.PNNX if kind is LiteRT else support.LITERT))
        )
