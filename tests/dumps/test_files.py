"""Names, dtypes and layouts of dumped tensors."""

from urllib.parse import quote

import numpy as np
import onnx
import pytest
from support import parse

import onnxdbg
from onnxdbg import OnnxdbgError
from onnxdbg.targets import Recorded

X = np.random.default_rng(0).standard_normal((1, 3, 4, 5), "f")
RELU, ARG = "/block.0/Relu_output_0", "arg:0"
TENSORS = {RELU: np.maximum(X, 0), "y": -np.maximum(X, 0), ARG: X.argmax(1)[:, None]}


def model(*names):
    graph = parse(
        """g (float[1,3,4,5] x) => (float[1,3,4,5] y, int64[1,1,4,5] i)
        { [relu] r = Relu(x) [neg] y = Neg(r) [arg] i = ArgMax<axis=1>(x) }"""
    )
    relu, neg, arg = graph.graph.node
    relu.output[0] = neg.input[0] = (names or [RELU])[0]
    arg.output[0] = graph.graph.output[1].name = (names or [RELU, ARG])[1]
    return graph


def write(path, array, name=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".pb":
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), path)
    else:
        np.save(path, array) if path.suffix == ".npy" else array.tofile(path)


def diff(folder, graph=None, **options):
    return onnxdbg.diff(graph or model(), [X], Recorded(folder, **options))


@pytest.mark.parametrize(
    "files",
    [
        ["_block.0_Relu_output_0.npy", "y.npy", "arg_0.npy"],
        ["Result_0/_block_0_Relu_output_0.raw", "Result_0/y_native.raw", "Result_0/arg_0.raw"],
        ["block.0/Relu_output_0.raw", "y_0.raw", "arg_0.bin"],
        [f"{quote(RELU, safe='')}.npy", "Y.npy", f"{quote(ARG)}.pb"],
        ["relu.npy", "output_0.pb", "output_1.pb"],
    ],
)
def test_names_as_tools_write_them(files, tmp_path):
    for file, array in zip(files, TENSORS.values(), strict=True):
        write(tmp_path / file, array)
    (tmp_path / "._y.npy").write_bytes(b"left by macOS")
    (tmp_path / "log.txt").write_bytes(b"done")
    write(tmp_path / "fused_layer_7.npy", X)
    report = diff(tmp_path)
    assert report.status == "match"
    assert all(np.array_equal(report.tensor(name).actual, array) for name, array in TENSORS.items())
    assert any("Left out" in note and "fused_layer_7.npy" in note for note in report.notes)


def test_the_name_inside_a_proto_wins(tmp_path):
    for number, (name, array) in enumerate(TENSORS.items()):
        write(tmp_path / f"output_{number}.pb", array, name)
    assert diff(tmp_path).status == "match"


def test_an_ambiguous_name_is_refused_until_it_is_paired(tmp_path):
    graph = model("a/b", "a_b")
    write(tmp_path / "a_b.npy", TENSORS[RELU])
    with pytest.raises(OnnxdbgError, match=r"could be the tensor 'a/b' or 'a_b'.*names=\{'a_b.npy': 'a/b'\}"):
        diff(tmp_path, graph)
    assert diff(tmp_path, graph, names={"a_b.npy": "a/b"}).step("relu").verdict == "match"
    with pytest.raises(OnnxdbgError, match="Did you mean 'a_b"):
        diff(tmp_path, graph, names={"a_c.npy": "a/b"})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"Result_0/y.raw": X, "Result_1/y.raw": X}, "folder of one sample"),
        ({"one.npy": X, "two.npy": X}, "Nothing in the dump"),
        ({"y.raw": X.ravel()[:-1]}, "has 236 bytes, but 'y' as float32.1,3,4,5. takes 240"),
        ({"y.npy": X.astype("u1")}, "dump it dequantized"),
        ({"y.npy": np.array([{}])}, "never loaded"),
        ({}, "holds no tensor"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused(files, message, tmp_path):
    for file, array in files.items():
        write(tmp_path / file, array)
    with pytest.raises(OnnxdbgError, match=message):
        diff(tmp_path)


@pytest.mark.parametrize(("name", "held"), [("y", "float16"), (ARG, "int32"), (ARG, "float32")])
def test_a_raw_file_of_another_width_needs_its_dtype_stated(name, held, tmp_path):
    write(tmp_path / f"{name[:3]}.raw", TENSORS[name].astype(held))
    names = {name[:3]: name}
    with pytest.raises(OnnxdbgError, match=f"If it holds .*{held}.*narrows="):
        diff(tmp_path, names=names)
    report = diff(tmp_path, names=names, narrows={TENSORS[name].dtype.name: held})
    assert not report.findings
    assert report.tensor(name).error < 1e-3


@pytest.mark.parametrize("suffix", [".npy", ".raw"])
def test_channels_last_is_refused_until_it_is_stated(suffix, tmp_path):
    for file, array in zip(("relu", "y", "arg"), TENSORS.values(), strict=True):
        write(tmp_path / f"{file}{suffix}", np.moveaxis(array, 1, -1))
    with pytest.raises(OnnxdbgError, match=r"as NHWC, and not as NCHW.*layout='NHWC'"):
        diff(tmp_path)
    assert diff(tmp_path, layout="NHWC").status == "match"
    assert diff(tmp_path, layout={RELU: "NCHW", "*": "NHWC"}).first.nodes == ["relu"]


def test_a_stated_layout_that_one_raw_file_does_not_have_is_refused(tmp_path):
    write(tmp_path / "relu.raw", np.moveaxis(TENSORS[RELU], 1, -1))
    write(tmp_path / "y.raw", TENSORS["y"])
    with pytest.raises(OnnxdbgError, match=r"layout=\{'\*': 'NHWC', 'y': 'NCHW'\}"):
        diff(tmp_path, layout="NHWC")
    assert not diff(tmp_path, layout={"*": "NHWC", "y": "NCHW"}).findings


def test_one_nodes_dtype_is_a_finding_but_the_devices_habit_is_a_note(tmp_path):
    graph = parse("g (float[1,3,4,5] x) => (int64[4] s, int64 n) { [shape] s = Shape(x) [size] n = Size(x) }")
    write(tmp_path / "s.npy", np.array(X.shape, "i4"))
    write(tmp_path / "n.npy", np.array(X.size, "i8"))
    assert [(f.kind, f.nodes) for f in diff(tmp_path, graph).findings] == [("dtype", ["shape"])]
    write(tmp_path / "n.npy", np.array([X.size], "i4"))
    report = diff(tmp_path, graph)
    assert report.status == "match"
    assert sum("int64 tensors as int32" in note for note in report.notes) == 1
