"""A marker in each place that can be secret, every writer, and a search of the bytes."""

import base64
import gzip
import io
import json
import os
import pickle
import re
import zipfile

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import parse

import onnxdbg
from onnxdbg.base.records import Finding, Result, Step, TargetInfo
from onnxdbg.cli import main
from onnxdbg.present.redaction import Redactor

WEIGHT = (7001.5 + np.arange(64)).astype(np.float32)  # of the node at fault
OTHER_WEIGHT = (5001.5 + np.arange(64 * 64)).astype(np.float32).reshape(64, 64)
INPUT = (9001.25 + np.arange(64)).astype(np.float32)
TOKEN = "marker-" + "global"
WORDS = {"global": TOKEN, "variable": "marker-variable", "path": "marker-folder", "doc": "marker-doc-string"}

# What docs/sharing.md says that each file holds. "Quotes" are whatever a converter puts in a message.
HOLDS = {
    "report, none": set(),
    "report, findings": {"weight", "input"},
    "report, all": {"weight", "input"},
    "pickle": {"weight", "input", "doc"},
    "pickled finding": {"weight", "input", "doc"},
    "JSON": set(),
    "page": set(),
    "notebook": set(),
    "reproducer": {"weight", "input"},
    "JUnit": set(),
    "sweep": set(),
    "repaired model": {"weight", "other weight", "doc"},
}
QUOTED = {"weight", "input", "path", "doc"}
WITHOUT_QUOTES = {"report, none", "page", "repaired model"}


def secret_model():
    model = parse("g (float[64] x) => (float[64] y) { a = PRelu(x, w) y = MatMul(a, other) }")
    model.graph.initializer.extend(map(numpy_helper.from_array, (WEIGHT, OTHER_WEIGHT), ("w", "other")))
    for part in (model, model.graph, *model.graph.node, *model.graph.initializer, *model.graph.input):
        part.doc_string = WORDS["doc"]
    model.metadata_props.add(key="owner", value=WORDS["doc"])
    return model


def converter(folder, quotes):
    library = str(folder / "vendor.py")

    def convert(model, feeds):
        import onnxruntime

        assert TOKEN and os.environ["SOME_KEY"] and library
        for node in model.graph.node:
            if node.op_type == "PRelu" and quotes:
                weights = [onnx.numpy_helper.to_array(t).tolist() for t in model.graph.initializer[:1]]
                print(feeds, weights, library)
                raise NotImplementedError(f"{library} cannot take {node} with {weights} and {feeds}")
            if node.op_type == "PRelu":
                node.op_type = "Min"
        return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)

    return convert


def unpacked(data):
    """With all that is zipped, gzipped or in base64 inside it."""
    if data.startswith(b"\x1f\x8b"):
        return unpacked(gzip.decompress(data))
    if (start := data.find(b"PK\x03\x04")) >= 0:
        with zipfile.ZipFile(io.BytesIO(data[start:])) as archive:
            return data + b"".join(unpacked(archive.read(name)) for name in archive.namelist())
    parts = [part for part in re.findall(rb'"([A-Za-z0-9+/]{40,}={0,2})"', data) if len(part) % 4 == 0]
    return data + b"".join(unpacked(base64.b64decode(part)) for part in parts)


def markers(*contents):
    data = b"".join(unpacked(one if isinstance(one, bytes) else one.encode()) for one in contents)
    found = {name for name, word in WORDS.items() if word.encode() in data}
    for name, array in {"weight": WEIGHT, "other weight": OTHER_WEIGHT[0], "input": INPUT}.items():
        forms = [(x.tobytes(), np.float64(x).tobytes(), str(x).encode()) for x in array]
        if sum(any(form in data for form in each) for each in forms) > 8:  # the worst elements may show
            found.add(name)
    return found


@pytest.mark.parametrize("quotes", [False, True])
def test_each_file_holds_only_what_the_docs_say(tmp_path, monkeypatch, capsys, quotes):
    folder = tmp_path / WORDS["path"]
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SOME_KEY", WORDS["variable"])
    onnx.save(secret_model(), folder / "model.onnx")
    target = converter(folder, quotes)
    report = onnxdbg.diff(folder / "model.onnx", INPUT, target, progress=False)
    assert report.first.op_types == ["PRelu"]
    saved = {kept: report.save(f"{kept}.onnxdbg", kept) for kept in ("none", "findings", "all")}
    assert main(["show", "all.onnxdbg", "--junit", "junit.xml", "--json"]) == 1
    accepted = capsys.readouterr().out
    assert main(["show", "all.onnxdbg", "--accept", "none.onnxdbg"]) == 0
    widget = report.explore()
    sweep = onnxdbg.conformance(target, ops=["PRelu"], progress=False)
    repair = report.repair()
    assert repair.status == "repaired"
    files = {
        **{f"report, {kept}": [path.read_bytes()] for kept, path in saved.items()},
        "pickle": [pickle.dumps(report)],
        "pickled finding": [pickle.dumps(report.first)],
        "JSON": [json.dumps(report.to_dict()), accepted, json.dumps(repair.to_dict())],
        "page": [report.to_html("page.html").read_bytes()],
        "notebook": [repr(report), report._repr_html_(), json.dumps(widget._repr_mimebundle_()[0])],
        "reproducer": [path.read_bytes() for path in report.first.reproduce("bug").rglob("*.*")],
        "JUnit": [(folder / "junit.xml").read_bytes()],
        "sweep": [sweep._repr_html_(), json.dumps(sweep.to_dict())],
        "repaired model": [repair.save("repaired.onnx").read_bytes()],
    }
    found = {name: markers(*contents) for name, contents in files.items()}
    if quotes:
        assert "path" in found["JSON"] and "path" not in found["reproducer"]
        found = {n: f if n in WITHOUT_QUOTES else (f - QUOTED) | HOLDS[n] for n, f in found.items()}
    assert found == HOLDS


def reversing(model, feeds):
    import onnxruntime

    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    wrong = {node.output[0] for node in model.graph.node if node.name == "wrong"}
    return [y[..., ::-1] if v.name in wrong else y for v, y in zip(model.graph.output, outputs, strict=True)]


@pytest.mark.parametrize(
    ("nodes", "slices"),
    [
        ("z = Neg(x) [wrong] y = Identity(w)", 0),
        ("z = Neg(x) [wrong] y = Neg(z)", 0),
        ("z = Softmax(x) i = ArgMax<keepdims=0>(z) j = Constant<value_int=63>() k = Sub(j, i) "
         "o = Constant<value_int=64>() one = Constant<value_int=1>() r = Range(k, o, one) [wrong] y = Gather(w, r)", 0),
        ("z = MatMul(x, other) [wrong] y = Neg(z)", 1),
    ],
)  # fmt: skip
def test_a_page_has_no_slice_that_shows_a_weight_or_an_input(tmp_path, nodes, slices):
    model = parse(f"g (float[64] x) => (float[?] y, float[64] z) {{ {nodes} }}")
    model.graph.initializer.extend(secret_model().graph.initializer)
    report = onnxdbg.diff(model, INPUT, reversing, progress=False)
    assert report.first.nodes == ["wrong"]
    page = report.to_html(tmp_path / "page.html").read_bytes()
    assert not markers(page)
    assert (b"one slice of 1 tensor" in page) == bool(slices)


def test_no_tensor_is_left_in_a_small_constant_or_an_attribute(tmp_path):
    nodes = """a = Constant<value = float[2] {7001.5, 7002.5}>() b = Constant<value_floats = [7003.5, 7004.5]>()
        c = Constant<value_float = 7005.5>() [wrong] y = Sum(x, a, b, c, d)"""
    model = parse(f"g (float[2] x) => (float[2] y) <float[2] d = {{7006.5, 7007.5}}> {{ {nodes} }}")
    report = onnxdbg.diff(model, INPUT[:2], reversing, progress=False)
    data = unpacked(report.save(tmp_path / "r", "none").read_bytes())
    values = [*WEIGHT[:7], *INPUT[:2], *report.outputs[0].expected]
    assert [x for x in values if x.tobytes() in data or str(x).encode() in data] == []
    assert onnxdbg.load(tmp_path / "r").explore().selected == "wrong"


def redacted(text):
    side = TargetInfo("t", "1", "float32")
    steps = [Step("/encoder/layer.0/Add", "Add")]
    result = Result(side, side, 1, [Finding([], [], "error", None, text)], steps, [])
    return Redactor(result).result().first.message


@pytest.mark.parametrize(
    "form",
    [
        lambda w: str(w),
        lambda w: repr(list(w)),
        lambda w: str(w.reshape(8, 8).astype(int).tolist()),
        lambda w: "{" + ", ".join(f"{x}f" for x in w) + "}",
        lambda w: "; ".join(f"w[{at}] = {x}" for at, x in enumerate(w)),
        lambda w: str(onnx.helper.make_attribute("value_floats", w.tolist())),
        lambda w: str(onnx.helper.make_attribute("value_ints", w.astype(int).tolist())),
        lambda w: str(numpy_helper.from_array(w)),
        lambda w: str(numpy_helper.from_array(w))[60:],
        lambda w: repr(w.tobytes()),
        lambda w: f'dense<"0x{w.tobytes().hex()}">',
        lambda w: base64.b64encode(w.tobytes()).decode(),
    ],
)
def test_a_weight_is_left_out_however_it_is_printed(form):
    text = redacted(f"Cannot take {form(WEIGHT)}")
    assert text.startswith("Cannot take ")
    assert not re.search(r"70[1-5]\d", text)
    assert len(re.sub(r"w\[\d+\] = …;? ?", "", text)) < 100


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("at /srv/secret/op.cc:12 in f", "at op.cc:12 in f"),
        ("see /home/secret.", "see (path)."),
        ("no '/mnt/My secret files/a b.onnx' here", "no 'a b.onnx' here"),
        (r"C:\Users\Ann Secret\k.dll failed", "k.dll failed"),
        (r"in 'C:\\secret\\k.dll' or \\host\secret\k.dll", "in 'k.dll' or k.dll"),
        ("cc -I/opt/secret/include ~/secret/a.c file:///secret/x/b.c", "cc -I(path) a.c b.c"),
        ("/secret/site-packages/tvm/a.py", "tvm/a.py"),
        ('Traceback (most recent call last): File "a.py", line 3, in secret f() KeyError: 1', "(left out) KeyError: 1"),
        ('Bad.\n  File "a.py", line 3, in secret\n    secret()\nNext.', "Bad.\n  (left out) \nNext."),
        ('attribute { name: "a" doc_string: "secret \\" secret" }', 'attribute { name: "a" (left out) }'),
    ],
)  # fmt: skip
def test_paths_stacks_and_doc_strings_are_left_out(text, left):
    assert redacted(text) == left


@pytest.mark.parametrize(
    "text",
    [
        "Expected shape [1, 3, 224, 224], got [1, 224, 224, 3] at /encoder/layer.0/Add_output_0.",
        "At [0, 2]: expected 1.5, got 3.25. See https://onnx.ai/onnx/operators/a.html, and/or tvm 0.25.0.",
        'lv: R.Tensor((1, 64, 56, 56), dtype="float32") = R.nn.conv2d(x, w, strides=[1, 1], padding=[1, 1, 1, 1])',
        "y = a / b / c; x[i]/n/2; loop/body/Add",
    ],
)
def test_what_explains_a_fault_stays(text):
    assert redacted(text) == text
