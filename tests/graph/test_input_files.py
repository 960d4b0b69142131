"""Inputs as other tools write them."""

import base64
import io
import json

import numpy as np
import pytest
from onnx import numpy_helper
from support import missing, parse

from onnxdbg import OnnxdbgError
from onnxdbg.graph.model import Model
from onnxdbg.inputs.samples import prepare_samples

X = np.arange(6, dtype=np.float32).reshape(2, 3) / 4
IDS = np.array([5, 7])
TWO = "float[N,3] x, int64[N] ids"


def prepare(declared, inputs, shapes=None, notes=None):
    model = Model(parse(f"g ({declared}) => (y) {{ y = Identity(x) }}"))
    samples = prepare_samples(model, inputs, [] if notes is None else notes, shapes)
    return [{name: (value.dtype, value.tolist()) for name, value in sample.items()} for sample in samples]


def sample(x=X, **others):
    return {name: (value.dtype, value.tolist()) for name, value in {"x": x, **others}.items()}


BOTH = sample(ids=IDS)


@pytest.fixture
def folder(tmp_path):
    """With x and ids in each format, as `raw/x.raw` and so on."""
    for suffix in ("npy", "raw", "bin", "pb"):
        (tmp_path / suffix).mkdir()
    for name, value in (("x", X), ("ids", IDS)):
        np.save(tmp_path / f"npy/{name}.npy", value)
        value.tofile(tmp_path / f"raw/{name}.raw")
        value.tofile(tmp_path / f"bin/{name}.bin")
        (tmp_path / f"pb/{name}.pb").write_bytes(numpy_helper.from_array(value).SerializeToString())
    return tmp_path


@pytest.mark.parametrize("suffix", ["npy", "raw", "bin", "pb"])
def test_files_in_a_folder_or_by_name(folder, suffix):
    paths = {"ids": folder / suffix / f"ids.{suffix}", "x": str(folder / suffix / f"x.{suffix}")}
    assert prepare(TWO, folder / suffix) == prepare(TWO, paths) == [BOTH]


def test_a_file_name_need_not_spell_what_it_cannot_hold(folder):
    (folder / "npy/ids.npy").rename(folder / "npy/onnx_ids_0.npy")
    assert prepare('float[N,3] x, int64[N] "onnx::ids.0"', folder / "npy") == [sample(**{"onnx::ids.0": IDS})]


def test_the_files_for_a_single_input_are_samples(tmp_path):
    for number in (2, 10):
        np.save(tmp_path / f"image{number}.npy", X + number)
    assert prepare("float[N,3] x", tmp_path) == [sample(X + 2), sample(X + 10)]
    with pytest.raises(OnnxdbgError, match=r"named after an input.*image2.npy.*'x', 'ids'"):
        prepare(TWO, tmp_path)


def test_two_files_for_one_input_are_refused(folder):
    X.tofile(folder / "npy/x.raw")
    with pytest.raises(OnnxdbgError, match="Keep one"):
        prepare(TWO, folder / "npy")


def test_text_for_a_string_input_is_not_a_path(folder):
    path = str(folder / "npy/x.npy")
    assert prepare("string x", {"x": path})[0]["x"][1] == path


@pytest.mark.parametrize(
    ("declared", "value", "cause"),
    [
        ("float[N,M] x", X, "ambiguous.*--shape x=NxN"),
        ("float[] x", X, "ambiguous"),
        ("float[N,4] x", X, "a multiple of 16 bytes, got 24"),
        ("float[1,3] x", X, "expected 12 bytes, got 24"),
        ("float[N,3] x", X[:0], "got 0"),
        ("uint8[2,3] x", X, "4 bytes for each value"),
        ("int64[N] x", X * 4, "look like float32"),
        ("int32[2,3] x", X * 4, "look like float32"),
        ("bool[N] x", X, "other than 0 and 1"),
        ("string[N] x", X, "only numbers"),
    ],
)
def test_bytes_that_could_be_misread_are_refused(tmp_path, declared, value, cause):
    value.tofile(tmp_path / "x.raw")
    with pytest.raises(OnnxdbgError, match=cause):
        prepare(declared, tmp_path / "x.raw")


@pytest.mark.parametrize("shapes", [{"x": (2, 3)}, {"N": 2}])
def test_shapes_settle_an_ambiguous_file(folder, shapes):
    assert prepare("float[N,M] x", folder / "raw/x.raw", shapes) == [sample()]


def test_shapes_that_contradict_an_array_are_refused():
    with pytest.raises(OnnxdbgError, match=r"asks for float32\[4,3\], but float32\[2,3\]"):
        prepare("float[N,3] x", X, {"N": 4})


@pytest.mark.parametrize(
    "text",
    [
        "ids:=raw/ids.raw x:=raw/x.raw\nx:=bin/x.bin\tids:=bin/ids.bin",
        "#out\r\n%y\r\nraw\\x.raw raw\\ids.raw \r\n\r\n./npy/x.npy  npy/ids.npy\r\n",
        '\ufeffx := "raw/x.raw" ids:={folder}/raw/ids.raw\n"raw/x.raw" raw/ids.raw\n',
    ],
)
def test_an_input_list_has_a_sample_on_each_line(folder, text):
    (folder / "input_list.txt").write_bytes(text.format(folder=folder).encode())
    assert prepare(TWO, folder / "input_list.txt") == prepare(TWO, folder) == [BOTH, BOTH]


def test_an_input_list_may_count_from_the_current_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "bin/list.txt").write_text("raw/x.raw raw/ids.raw", "utf-8")
    assert prepare(TWO, "bin/list.txt") == [BOTH]
    (folder / "bin/raw").mkdir()
    (X + 1).tofile(folder / "bin/raw/x.raw")
    with pytest.raises(OnnxdbgError, match="could be"):
        prepare(TWO, "bin/list.txt")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"\nx:=raw/x.raw ids:=gone.raw", "Line 2 of .*no file 'gone.raw'"),
        (b"x:=raw/x.raw raw/ids.raw", "some have none"),
        (b"x:=raw/x.raw x:=raw/x.raw", "twice"),
        (b"# nothing", "lists no file"),
        ("raw/x.raw".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_input_list_is_refused(folder, text, cause):
    (folder / "input_list.txt").write_bytes(text)
    with pytest.raises(OnnxdbgError, match=cause):
        prepare(TWO, folder)


def as_polygraphy(array):
    file = io.BytesIO()
    np.save(file, array)
    return {"array": base64.b64encode(file.getvalue()).decode(), "polygraphy_class": "ndarray"}


def test_json(folder):
    def read(data, declared=TWO):
        (folder / "in.json").write_text(json.dumps(data), "utf-8-sig")
        return prepare(declared, folder / "in.json")

    plain = {"ids": IDS.tolist(), "x": X.tolist()}
    assert read(plain) == read({"x": "npy/x.npy", "ids": "raw/ids.raw"}) == [BOTH]
    assert read([plain, {"x": as_polygraphy(X), "ids": as_polygraphy(IDS)}]) == [BOTH, BOTH]
    assert read(X[:1].tolist(), "float[N,3] x") == [sample(X[:1])]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"x": [[1, 2, 3]],}', "not valid JSON.*line 1"),
        ('{"x": [[1, 2, 3]], "x": [[4, 5, 6]]}', "'x' twice"),
        ('{"x": [[1, null, 3]]}', "holds null where a number belongs"),
        ('{"x": "1 2 3"}', "without quotes"),
        ('[{"x": {"tensor": "gAI=", "polygraphy_class": "Tensor"}}]', "pickles, which are never loaded"),
        (json.dumps({"x": as_polygraphy(np.array([{}]))}), "pickled objects, which are never loaded"),
        ('{"lst": [], "polygraphy_class": "RunResults"}', "--save-inputs"),
    ],
)
def test_bad_json_is_refused(tmp_path, text, cause):
    (tmp_path / "in.json").write_text(text, "utf-8")
    with pytest.raises(OnnxdbgError, match=cause):
        prepare("float[N,3] x", tmp_path / "in.json")


def write_protos(folder, **values):
    for index, (name, value) in enumerate(values.items()):
        (folder / f"input_{index}.pb").write_bytes(numpy_helper.from_array(value, name).SerializeToString())
    return folder


def test_one_stale_name_does_not_move_the_other_tensors(tmp_path):
    notes = []
    read = prepare("float[2,3] x, float[2,3] b", write_protos(tmp_path, b=X + 1, old=X), notes=notes)
    assert read == [sample(b=X + 1)]
    assert notes == ["input_1.pb is named 'old', which is no input of the model. It was fed to 'x'."]


def test_names_that_contradict_positions_and_leave_a_choice_are_refused(tmp_path):
    with pytest.raises(OnnxdbgError, match="neither names nor positions"):
        prepare("float[2,3] x, float[2,3] b, float[2,3] c", write_protos(tmp_path, c=X, old=X, older=X))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_torch_tensor_that_needs_a_gradient(dtype):
    try:
        import torch
    except ImportError:
        missing("needs torch")
    tensor = torch.tensor(X, dtype=getattr(torch, dtype), requires_grad=True)
    assert prepare("float[N,3] x", tensor) == prepare("float[N,3] x", {"x": list(tensor)}) == [sample()]
    assert tensor.requires_grad
