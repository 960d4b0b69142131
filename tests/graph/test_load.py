import shutil

import numpy as np
import onnx
import onnx_ir
import pytest
from onnx import helper, numpy_helper
from support import parse

from onnxdbg import OnnxdbgError
from onnxdbg.graph.load import load_model
from onnxdbg.graph.model import external_entries, external_tensors

WEIGHT = np.arange(2048, dtype=np.float32).reshape(2, 1024)
BIAS = np.array([[1], [2]], np.float32)


@pytest.fixture
def load(tmp_path):
    (tmp_path / "scratch").mkdir()
    return lambda source, notes=None: load_model(source, tmp_path / "scratch", [] if notes is None else notes)


def weighted():
    model = parse("g (float[2,1024] x) => (float[2,1024] y) { t = Mul(x, w)  y = Add(t, b) }")
    model.graph.initializer.extend([numpy_helper.from_array(WEIGHT, "w"), numpy_helper.from_array(BIAS, "b")])
    return model


def save_external(folder, location="weights.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(weighted(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    for entry in (e for tensor in model.graph.initializer for e in tensor.external_data):
        if entry.key == "location":
            entry.value = location
    path.write_bytes(model.SerializeToString())
    return path


def assert_has_weights(model):
    found = {t.name: numpy_helper.to_array(t) for t in model.with_weights().graph.initializer}
    np.testing.assert_array_equal(found["w"], WEIGHT, strict=True)
    np.testing.assert_array_equal(found["b"], BIAS, strict=True)
    assert [tensor.name for tensor in external_tensors(model.proto)] == ["w"]


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".onnx", ".onnxtxt", ".txtpb", ".json", ".bin"])
def test_files(load, tmp_path, suffix):
    onnx.save(weighted(), tmp_path / f"modèle 1{suffix}")
    assert_has_weights(load(str(tmp_path / f"modèle 1{suffix}")))


def test_text_as_windows_saves_it(load, tmp_path):
    text = onnx.printer.to_text(weighted())
    (tmp_path / "m.ONNXTXT").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_has_weights(load(tmp_path / "m.ONNXTXT"))


@pytest.mark.parametrize("form", [lambda m: m, onnx.ModelProto.SerializeToString, onnx_ir.from_proto])
def test_models_in_memory_are_left_as_they_are(load, form):
    original = weighted()
    assert_has_weights(load(form(original)))
    assert original == weighted()


def test_large_constants_and_typed_fields_move_out_aligned(load):
    model = parse("g () => (float[1025] y) { y = Add(c, w) }")
    values = np.arange(1025, dtype=np.float32)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(values)))
    model.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.FLOAT, [1025], -values))
    loaded = load(model)
    assert [int(external_entries(t)["offset"]) for t in external_tensors(loaded.proto)] == [0, 4160]
    assert loaded.proto.ByteSize() < 400
    whole = loaded.with_weights().graph
    np.testing.assert_array_equal(numpy_helper.to_array(whole.node[0].attribute[0].t), values)
    np.testing.assert_array_equal(numpy_helper.to_array(whole.initializer[0]), -values)


@pytest.mark.parametrize("kind", ["BFLOAT16", "FLOAT8E4M3FN", "INT4", "UINT4", "FLOAT4E2M1", "COMPLEX64"])
def test_narrow_weights_survive_the_move(load, kind):
    values = (np.arange(9001) % 4).astype(helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind)))
    model = parse("g () => (y) { y = Identity(w) }")
    model.graph.initializer.append(numpy_helper.from_array(values, "w"))
    loaded = load(model)
    assert loaded.weights
    assert numpy_helper.to_array(loaded.with_weights().graph.initializer[0]).tobytes() == values.tobytes()


@pytest.mark.parametrize("opener", [lambda path: path, onnx_ir.load])
def test_external_weights_stay_where_they_are(load, tmp_path, opener):
    model = load(opener(save_external(tmp_path / "model")))
    assert_has_weights(model)
    assert model.weights == (tmp_path / "model").resolve()
    assert not list((tmp_path / "scratch").iterdir())


def test_weights_without_offset_or_length(load, tmp_path):
    model = weighted()
    (tmp_path / "w").write_bytes(WEIGHT.tobytes())
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "./w")
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert_has_weights(load(tmp_path / "m.onnx"))


@pytest.mark.parametrize("opener", [lambda path: path, onnx_ir.load])
def test_hugging_face_cache(load, tmp_path, opener):
    repository = tmp_path / "models--owner--name"
    snapshot = repository / "snapshots" / "abc" / "onnx"
    save_external(snapshot)
    (repository / "blobs").mkdir()
    for name, blob in (("model.onnx", "11"), ("weights.bin", "22")):
        (snapshot / name).rename(repository / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    model = load(opener(snapshot / "model.onnx"))
    assert_has_weights(model)
    assert model.weights == (repository / "blobs").resolve()


def test_link_to_a_model_finds_the_weights_beside_it(load, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "latest.onnx").symlink_to(save_external(tmp_path / "v1"))
    assert_has_weights(load(tmp_path / "links" / "latest.onnx"))


@pytest.mark.parametrize("how", ["parent", "absolute", "link"])
def test_weights_outside_the_folder_are_refused(load, tmp_path, how):
    outside = tmp_path / "outside.bin"
    location = {"parent": "../outside.bin", "absolute": str(outside), "link": "weights.bin"}[how]
    path = save_external(tmp_path / "model", location)
    shutil.move(path.parent / "weights.bin", outside)
    (path.parent / "weights.bin").symlink_to(outside)
    with pytest.raises(OnnxdbgError, match="outside its folder"):
        load(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "missing"),
        (b"x" * 100, "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_bad_weights_are_refused(load, tmp_path, content, cause):
    path = save_external(tmp_path / "model")
    (path.parent / "weights.bin").unlink()
    if content:
        (path.parent / "weights.bin").write_bytes(content)
    with pytest.raises(OnnxdbgError, match=rf"weights\.bin.*{cause}"):
        load(path)


def test_unloaded_weights_are_refused(load, tmp_path):
    path = save_external(tmp_path / "model")
    for source in (path.read_bytes(), onnx.load(path, load_external_data=False)):
        with pytest.raises(OnnxdbgError, match="Pass the model's path"):
            load(source)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", weighted().SerializeToString()[:500], "truncated"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("m.onnx", b"PK\x03\x04....", "zip archive"),
        ("m.onnx", b"<!DOCTYPE html><html>", "web page"),
        ("m.onnx", b"hello, world", "not an ONNX model"),
        ("m.onnx", b"<ir_version: 10> g () => () {}", r"name it \.onnxtxt"),
        ("m.onnxtxt", b"g (float x) => (y) { y = ", "line: 1"),
        ("m.onnxtxt", "g (float x) => (y) {}".encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(load, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(OnnxdbgError, match=cause):
        load(tmp_path / name)


def test_every_truncation_is_refused(load):
    data = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }").SerializeToString()
    for length in range(len(data)):
        with pytest.raises(OnnxdbgError, match=r"truncated|empty"):
            load(data[:length])


def test_other_things_are_refused(load, tmp_path):
    save_external(tmp_path / "model")
    for source, cause in (
        (tmp_path / "absent.onnx", "does not exist"),
        (tmp_path / "model", r"is a folder.*model\.onnx"),
        ("x" * 5000, "Cannot read|does not exist"),
        (weighted().SerializeToString().replace(b"Mul", b"M\xfcl"), "is not UTF-8"),
        (weighted().graph, "not GraphProto"),
        (parse("g (float x) => () { y = Relu(x) }"), "no outputs"),
    ):
        with pytest.raises(OnnxdbgError, match=cause):
            load(source)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_become_dense(load, indices):
    model, notes = parse("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }"), []
    values = numpy_helper.from_array(np.array([7, 9], np.float32), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices, np.int64)), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    graph = load(model, notes).proto.graph
    assert numpy_helper.to_array(graph.initializer[0]).tolist() == [[0, 7, 0], [0, 0, 9]]
    assert not graph.sparse_initializer
    assert "made dense" in notes[0]


def test_names_become_unique(load):
    model = parse(
        'g (float x) => (float y) { [n] a = Abs(x)  [n] b = Neg(a)  c = Relu(b)  ["Relu#2"] y = Exp(c) }'
    )
    assert [node.name for node in load(model).proto.graph.node] == ["n", "Neg#1", "Relu#2'", "Relu#2"]


def test_sorting_is_stable_and_sees_what_subgraphs_capture(load):
    notes = []
    model = parse("""g (float x, bool c) => (float y, float z) {
        [if] y = If(c) <then_branch = t () => (float p) { [second] p = Neg(q)  [first] q = Abs(late) },
                        else_branch = e () => (float r) { r = Identity(x) }>
        [other] z = Exp(x)
        [late] late = Relu(x) }""")
    nodes = load(model, notes).proto.graph.node
    assert [node.name for node in nodes] == ["other", "late", "if"]
    assert [node.name for node in nodes[2].attribute[0].g.node] == ["first", "second"]
    assert "topological" in notes[0]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("[after] y = Relu(a)  [n] a = Add(x, a)", "cycle: node 'n'"),
        ("[n] y = Add(x, ghost)", "'n' .* reads 'ghost'"),
        ("[m] y = Abs(x)  [n] y = Neg(x)", "'y' is defined twice: by 'm' and by 'n'"),
        ("x = Abs(x)  y = Neg(x)", "'x' is defined twice"),
        ("z = Abs(x)", "Nothing produces the output 'y'"),
    ],
)
def test_broken_graphs_are_refused(load, body, cause):
    with pytest.raises(OnnxdbgError, match=cause):
        load(parse(f"g (float x) => (float y) {{ {body} }}"))
