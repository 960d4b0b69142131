"""A dump as the target or the reference: which region is named, and what stays unchecked."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import support
from support import parse

import onnxdbg
from onnxdbg.targets import Recorded

MODEL = parse(
    """g (float[4,8] x, float[8,8] w) => (float[4,8] y) {
        [mm] m = MatMul(x, w)  [tanh] t = Tanh(m)  [exp] e = Exp(t)  [add] a = Add(e, t)
        [soft] s = Softmax(a)  [sin] y = Sin(s)
    }"""
)
RANDOM = np.random.default_rng(0)
FEEDS = {"x": RANDOM.standard_normal((4, 8), "f"), "w": RANDOM.standard_normal((8, 8), "f") / 3}


def becomes(op):
    return lambda node: setattr(node, "op_type", op)


@pytest.fixture
def record(tmp_path):
    def record(tensors, keep=None, **options):
        np.savez(tmp_path / "dump.npz", **{name: tensors[name] for name in keep or tensors})
        return Recorded(tmp_path / "dump.npz", **options)

    return record


def verdicts(report):
    return {step.node: step.verdict for step in report.steps}


@pytest.mark.parametrize("keep", ["mteasy", "ey", "y"])
def test_a_right_dump_matches_however_little_it_holds(keep, every_tensor, record):
    report = onnxdbg.diff(MODEL, FEEDS, record(every_tensor(MODEL, FEEDS), keep))
    assert (report.status, report.coverage, report.target.name) == ("match", 1, "recorded")


@pytest.mark.parametrize(
    ("keep", "region"), [("mteasy", ["exp"]), ("tay", ["exp", "add"]), ("ms", ["tanh", "exp", "add", "soft"])]
)
def test_the_region_is_named_and_what_follows_is_not(keep, region, every_tensor, record):
    report = onnxdbg.diff(MODEL, FEEDS, record(every_tensor(MODEL, FEEDS, exp=becomes("Cos")), keep))
    assert [(finding.kind, finding.nodes) for finding in report.findings] == [("values", region)]
    assert report.tensor(report.first.tensor).own_error > 0.1
    assert verdicts(report)["sin"] == ("inherited" if "y" in keep else "unchecked")
    assert "y" not in keep or report.tensor("y").own_error < 1e-6 < report.tensor("y").error


def test_two_faults_are_two_findings_but_one_that_two_regions_share_is_one(every_tensor, record):
    spoilt = every_tensor(MODEL, FEEDS, tanh=becomes("Sigmoid"), sin=becomes("Cos"))
    report = onnxdbg.diff(MODEL, FEEDS, record(spoilt, "measy"))
    assert [finding.nodes for finding in report.findings] == [["tanh", "exp"], ["sin"]]
    assert verdicts(report)["add"] == "unchecked"


def test_what_no_dumped_tensor_depends_on_is_not_a_match(every_tensor, record):
    report = onnxdbg.diff(MODEL, FEEDS, record(every_tensor(MODEL, FEEDS), "me"))
    assert (report.status, report.coverage) == ("inconclusive", 0.5)
    assert report.step("soft").reason == "no dumped tensor depends on it"


def test_a_right_shape_does_not_clear_the_node_that_it_is_read_from(every_tensor, record):
    model = parse("g (float[4,8] x) => (float[4,8] y, int64[2] s) { [exp] y = Exp(x) [shape] s = Shape(y) }")
    report = onnxdbg.diff(model, [FEEDS["x"]], record({"s": np.array([4, 8])}))
    assert verdicts(report) == {"exp": "unchecked", "shape": "match"}


def test_a_wrong_shape_is_a_finding_at_its_node_only(every_tensor, record):
    tensors = every_tensor(MODEL, FEEDS)
    tensors |= {name: tensors[name][:3] for name in "sy"}
    report = onnxdbg.diff(MODEL, FEEDS, record(tensors))
    assert [(finding.kind, finding.nodes) for finding in report.findings] == [("shape", ["soft"])]


def test_a_random_node_is_judged_only_if_its_draw_was_dumped(every_tensor, record):
    model = parse("g (float[4,8] x) => (float[4,8] y) { [r] r = RandomNormalLike(x) [add] y = Add(x, r) }")
    draw, x = RANDOM.standard_normal((4, 8), "f"), FEEDS["x"]
    assert onnxdbg.diff(model, [x], record({"r": draw, "y": x + draw})).status == "match"
    assert onnxdbg.diff(model, [x], record({"y": x + draw})).status == "inconclusive"
    assert onnxdbg.diff(model, [x], record({"r": draw, "y": x - draw})).first.nodes == ["add"]


def in_float16(spoil=np.exp):
    def rounded(value):
        return value.astype("f2").astype("f")

    m = rounded(rounded(FEEDS["x"]) @ rounded(FEEDS["w"]))
    t = rounded(np.tanh(m))
    a = rounded(rounded(spoil(t)) + t)
    return {"m": m, "a": a, "y": rounded(np.sin(rounded(np.exp(a) / np.exp(a).sum(1, keepdims=True))))}


@pytest.mark.parametrize("held_as", ["float16", "float32"])
def test_a_device_in_float16_is_recognised_and_a_fault_is_still_found(held_as, record):
    right, wrong = ({k: v.astype(held_as) for k, v in in_float16(f).items()} for f in (np.exp, np.exp2))
    report = onnxdbg.diff(MODEL, FEEDS, record(right))
    assert (report.status, report.target.precision) == ("match", "float16")
    assert onnxdbg.diff(MODEL, FEEDS, record(wrong)).first.nodes == ["tanh", "exp", "add"]


def test_the_advice_on_precision_works(record):
    tensors = {name: value * np.float32(1 + 1e-6) for name, value in in_float16().items()}
    assert 'precision="float16"' in " ".join(onnxdbg.diff(MODEL, FEEDS, record(tensors)).notes)
    assert onnxdbg.diff(MODEL, FEEDS, record(tensors, precision="float16")).status == "match"


def test_small_values_that_are_lost_are_not_put_down_to_precision(record):
    model = parse("g (float[8,64] x) => (float[8,64] y) { [abs] y = Abs(x) }")
    x = RANDOM.uniform(1, 2, (8, 64)).astype("f") * np.float32([[640]] * 2 + [[0.5]] * 6)
    y = np.where(x > 1, x, 0)
    report = onnxdbg.diff(model, x, record({"y": y}))
    assert report.first.nodes == ["abs"] and 'precision="float16"' not in " ".join(report.notes)
    assert onnxdbg.diff(model, x, record({"y": y}, precision="float16")).status == "diverged"


def test_inputs_come_from_the_dump_and_other_inputs_are_refused(every_tensor, record):
    tensors = every_tensor(MODEL, FEEDS)
    with pytest.raises(onnxdbg.OnnxdbgError, match="lacks the input 'x'"):
        onnxdbg.diff(MODEL, None, record(tensors))
    assert onnxdbg.diff(MODEL, None, record(tensors | FEEDS)).status == "match"
    with pytest.raises(onnxdbg.OnnxdbgError, match="made with other inputs: x"):
        onnxdbg.diff(MODEL, FEEDS | {"x": -FEEDS["x"]}, record(tensors | FEEDS))
    with pytest.raises(onnxdbg.OnnxdbgError, match="one sample"):
        onnxdbg.diff(MODEL, [FEEDS, FEEDS], record(tensors))
    with pytest.raises(onnxdbg.OnnxdbgError, match="both dumps"):
        onnxdbg.diff(MODEL, FEEDS, record(tensors), reference=record(tensors))
    with pytest.raises(onnxdbg.OnnxdbgError, match="runs no model"):
        onnxdbg.diff(MODEL, FEEDS, record(tensors), converted=MODEL)


def exp_becomes_cos(model, feeds):
    for node in model.graph.node:
        node.op_type = "Cos" if node.op_type == "Exp" else node.op_type
    return onnxdbg.targets.ORT(optimize=False)(model, feeds)


def test_final_outputs_alone_are_a_reference_that_finds_the_targets_node(every_tensor, record):
    golden = record(every_tensor(MODEL, FEEDS), "y")
    report = onnxdbg.diff(MODEL, FEEDS, "ort", reference=golden)
    assert (report.status, report.reference.name) == ("match", "recorded")
    report = onnxdbg.diff(MODEL, FEEDS, exp_becomes_cos, reference=golden)
    assert [finding.nodes for finding in report.findings] == [["exp"]]


def test_a_reference_that_the_model_itself_does_not_give(every_tensor, record, tmp_path):
    tensors = every_tensor(MODEL, FEEDS, exp=becomes("Cos"))
    report = onnxdbg.diff(MODEL, FEEDS, "ort", reference=record(tensors, "tay"))
    assert [finding.nodes for finding in report.findings] == [["exp", "add"]]
    np.testing.assert_array_equal(report.outputs[0].expected, tensors["y"])
    script = report.first.reproduce(tmp_path / "case") / "reproduce.py"
    assert "FAULT (values)" in subprocess.run([sys.executable, script], capture_output=True, text=True).stdout
    assert onnxdbg.diff(MODEL, FEEDS, exp_becomes_cos, reference=record(tensors, "y")).status == "match"


def test_the_command_saves_and_writes_a_case_for_the_device(every_tensor, record, tmp_path):
    tensors = every_tensor(MODEL, FEEDS, exp=becomes("Cos"))
    dump = record(tensors | FEEDS, "xwtay")
    onnx.save(MODEL, tmp_path / "model.onnx")
    command = [sys.executable, "-m", "onnxdbg", "diff", "model.onnx", "--json", "--target", "recorded"]
    command += ["--option", f"path={dump.path}", "--save", "r.onnxdbg", "--reproduce", "case"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["findings"][0]["nodes"] == ["exp", "add"]
    assert onnxdbg.load(tmp_path / "r.onnxdbg").first.tensor == "a"
    script = [sys.executable, tmp_path / "case" / "reproduce.py"]
    assert "Run model.onnx on the device" in subprocess.run(script, capture_output=True, text=True).stderr
    for a, status in ((tensors["a"], 1), (np.exp(tensors["t"]) + tensors["t"], 0)):
        np.savez(tmp_path / "case" / "outputs.npz", a=a)
        assert subprocess.run(script, capture_output=True).returncode == status


def test_a_third_of_minilms_tensors_names_the_region_of_a_fault(every_tensor, tmp_path):
    model, feeds = onnx.load_from_string(support.minilm().read_bytes()), support.minilm_inputs()
    culprit = "/encoder/layer.3/attention/self/Softmax"
    tensors = every_tensor(model, feeds, **{culprit: lambda node: setattr(node.attribute[0], "i", 1)})
    for name in np.random.default_rng(1).choice(list(tensors), len(tensors) // 3, replace=False):
        tensors[name].tofile(tmp_path / f"{name.replace('/', '_').replace('.', '_')}.raw")
    report = onnxdbg.diff(support.minilm(), feeds, Recorded(tmp_path))
    assert [culprit in finding.nodes for finding in report.findings] == [True], report
    assert len(report.first.nodes) < 30
