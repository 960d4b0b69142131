"""The loop on faults that are planted in onnxruntime: what it may assume, and when it may say `repaired`."""

import copy
import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from planting import Planted
from repair.converters import (
    Confusing,
    Lacking,
    NeedingConstants,
    minding_value_info,
    squaring_in_float16,
    up_to_opset_13,
    with_wrong_neg_of_one_place,
)
from repair.forms import agree, run
from support import parse

import onnxdbg
from onnxdbg.cli import main
from onnxdbg.repairing import saving, search
from onnxdbg.repairing.rules import table

RANDOM = np.random.default_rng(0)
SOFTSIGN = (
    "g (float[N,4] x) => (float[N,4] y) { [first] a = Exp(x) [soft] b = Softsign(a) [last] y = Sin(b) }"
)
FLATTEN = """g (float[N,2,3] x) => (float[N,6] y) <int64[1] first = {0}, int64[1] rest = {-1}> {
    [shape] s = Shape(x)
    [batch] n = Gather(s, first)
    [sizes] to = Concat <axis=0> (n, rest)
    [reshape] r = Reshape(x, to)
    [exp] y = Exp(r)
}"""


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def repaired(text, feeds, target, opset=18, **options):
    return onnxdbg.repair(parse(text, opset), feeds, target, progress=False, **options)


def holds(text, repair, target, feeds, opset=18):
    onnx.checker.check_model(repair.model)
    return repair.status == "repaired" and all(
        map(agree, run(parse(text, opset), feeds), target(repair.model, feeds))
    )


def test_an_edit_without_assumptions_holds_at_other_sizes():
    model, target = parse(SOFTSIGN), Confusing(Softsign="Tanh")
    before = copy.deepcopy(model)
    report = onnxdbg.diff(model, {"x": floats(2, 4)}, target, progress=False)
    assert model == before
    model.Clear()  # the report has its own copy
    repair = report.repair()
    assert [(edit.nodes, edit.assumes) for edit in repair.edits] == [(["soft"], None)]
    assert holds(SOFTSIGN, repair, target, {"x": floats(5, 4)})
    assert repair.report.step("soft").replaced_by and repair.report.converted_graph
    assert report.status == "diverged" and report.repair().edits == repair.edits


def test_a_model_that_matches_is_left_alone():
    repair = repaired(SOFTSIGN, {"x": floats(2, 4)}, "ort")
    assert (repair.status, repair.ok, repair.edits, repair.model) == ("unneeded", True, [], parse(SOFTSIGN))


def test_a_fixed_size_is_told_and_declared():
    repair = repaired(FLATTEN, {"x": floats(3, 2, 3)}, NeedingConstants("Reshape"))
    assert [(edit.nodes, edit.assumes) for edit in repair.edits] == [
        (["shape", "batch", "sizes"], "x is [3,2,3]")
    ]
    assert holds(FLATTEN, repair, NeedingConstants("Reshape"), {"x": floats(3, 2, 3)})
    assert "only where x is [3,2,3]" in str(repair).splitlines()[0]
    assert "x is [3,2,3]" in str(repair.model.metadata_props)
    with pytest.raises(Exception, match="invalid dimensions"):
        run(repair.model, {"x": floats(4, 2, 3)})


def test_a_size_in_which_the_samples_differ_is_not_fixed():
    repair = repaired(FLATTEN, [{"x": floats(3, 2, 3)}, {"x": floats(4, 2, 3)}], NeedingConstants("Reshape"))
    assert (repair.status, repair.edits) == ("failed", [])


@pytest.mark.parametrize(
    "sizes",
    [
        "m = ReduceMax <keepdims=0> (x) p = Greater(m, low) c = Cast <to=7> (p) to = Mul(c, six)",
        "p = Greater(x, low) z = NonZero(p) to = Shape <start=1> (z)",
    ],
)
def test_a_value_that_depends_on_the_data_is_never_stored_though_all_samples_agree(sizes):
    text = f"""g (float[2,3] x) => (float[?] y) <float low = {{-50}}, int64[1] six = {{6}}, float[1] one = {{1}}>
        {{ {sizes} y = Tile(one, to) }}"""
    repair = repaired(text, {"x": floats(2, 3)}, NeedingConstants("Tile"))
    assert (repair.status, repair.edits) == ("failed", [])


def test_a_fault_inside_a_loop_is_repaired_in_its_body():
    text = """g (float[3] x, int64 n) => (float[3] y) <bool go = {1}> {
        [loop] y = Loop(n, go, x) <body = b (int64 i, bool c, float[3] s) => (bool d, float[3] t) {
            [same] d = Identity(c) [soft] a = Softsign(s) [relu] r = Relu(a) [add] t = Add(r, s) }>
    }"""
    target = Confusing(Softsign="Tanh", Relu="Sigmoid")
    repair = repaired(text, {"x": floats(3), "n": np.array(2)}, target)
    assert [(edit.nodes, edit.assumes) for edit in repair.edits] == [
        (["loop/body/soft"], None),
        (["loop/body/relu"], None),
    ]
    assert holds(text, repair, target, {"x": floats(3), "n": np.array(5)})


def test_a_fault_inside_a_function_is_repaired():
    text = """<ir_version: 10, opset_import: ["" : 18, "my" : 1]>
    g (float[3] x) => (float[3] y) { [call] y = my.f(x) }
    <domain: "my", opset_import: ["" : 18]> f (a) => (c) { b = Softsign(a) c = Exp(b) }"""
    model, target, feeds = onnx.parser.parse_model(text), Confusing(Softsign="Tanh"), {"x": floats(3)}
    repair = onnxdbg.repair(model, {"x": floats(3)}, target, progress=False)
    assert repair.status == "repaired" and agree(run(model, feeds)[0], target(repair.model, feeds)[0])


@pytest.mark.parametrize(
    ("lacking", "body"),
    [
        (("Softplus", "Relu"), "y = Softplus(x)"),
        (("Mish", "Softplus", "CastLike"), "y = Mish(x)"),
        (
            ("SplitToSequence", "SequenceAt"),
            "s = SplitToSequence <keepdims=0> (x) a = SequenceAt(s, one) y = Add(x, a)",
        ),
        (
            ("Scan",),
            """y = Scan <num_scan_inputs=1, body = b (float[4] r) => (float[4] e) { e = Exp(r) }> (x)""",
        ),
    ],
)
def test_a_form_that_the_target_lacks_too_is_rewritten_in_its_turn(lacking, body):
    text = f"g (float[2,4] x) => (float[2,4] y) <int64 one = {{1}}> {{ {body} }}"
    repair = repaired(text, {"x": floats(2, 4)}, Lacking(*lacking))
    assert holds(text, repair, Lacking(*lacking), {"x": 30 * floats(2, 4)})


def test_a_stale_value_info_is_dropped():
    text = SOFTSIGN.replace("{ [first]", "<float[99,4] a> { [first]")
    repair = repaired(text, {"x": floats(2, 4)}, minding_value_info)
    assert [edit.rule for edit in repair.edits] == ["drop-value-info"]
    assert holds(SOFTSIGN, repair, minding_value_info, {"x": floats(3, 4)})


def test_an_opset_that_the_target_refuses_is_lowered():
    repair = repaired(SOFTSIGN, {"x": floats(2, 4)}, up_to_opset_13)
    assert [edit.rule for edit in repair.edits] == ["opset"]
    assert holds(SOFTSIGN, repair, up_to_opset_13, {"x": floats(3, 4)})


def test_a_float16_model_that_overflows_on_the_target_is_repaired():
    text = """g (float16[2,8] x) => (float16[2,1] y) { [norm] y = ReduceL2 <axes=[-1]> (x) }"""
    repair = repaired(text, {"x": (900 * floats(2, 8)).astype(np.float16)}, squaring_in_float16, 17)
    other = (2000 * floats(2, 8)).astype(np.float16)
    assert (
        repair.status == "repaired"
        and not np.isfinite(squaring_in_float16(parse(text, 17), {"x": other})).any()
    )
    right = np.linalg.norm(other.astype(np.float64), axis=-1, keepdims=True)
    np.testing.assert_allclose(squaring_in_float16(repair.model, {"x": other})[0], right, 1e-2)


def test_a_form_that_is_right_only_on_the_sample_is_stopped_on_the_reference(monkeypatch):
    monkeypatch.setattr(search, "ORDERED", [table.expand("Abs", "wrongly", lambda b, x: b.Relu(x))])
    text = "g (float[4] x) => (float[4] y) { y = Abs(x) }"
    repair = repaired(text, {"x": np.abs(floats(4))}, Lacking("Abs"))
    assert repair.status == "failed" and "differs from the original on the reference" in str(repair)


def test_a_fault_that_only_other_values_show_is_repaired_too():
    text = "g (float[8] x) => (float[8] y) { [neg] a = Neg(x) [soft] y = Softsign(a) }"
    repair = repaired(text, {"x": np.sort(floats(8))[::-1].copy()}, with_wrong_neg_of_one_place)
    assert [edit.nodes for edit in repair.edits] == [["soft"], ["neg"]]
    assert holds(text, repair, with_wrong_neg_of_one_place, {"x": floats(8)})


def test_a_fault_that_survives_every_edit_leaves_the_model_as_it_was():
    def wrong_at_the_end(model, feeds):
        outputs = Lacking()(model, feeds)
        return [value + (out.name == "y") for out, value in zip(model.graph.output, outputs, strict=True)]

    repair = repaired(SOFTSIGN, {"x": floats(2, 4)}, wrong_at_the_end)
    assert (repair.status, repair.edits, repair.model) == ("failed", [], parse(SOFTSIGN))


def test_a_tail_that_the_target_lacks_gets_a_place_to_cut_that_works(tmp_path):
    text = """g (float[6] x) => (float[?] y) <float zero = {0}, int64[1] axes = {0}> {
        [exp] a = Exp(x) [sin] b = Sin(a) [soft] scores = Softsign(b) [test] kept = Greater(scores, zero)
        [nonzero] places = NonZero(kept) [squeeze] flat = Squeeze(places, axes) [gather] y = Gather(scores, flat) }"""
    target, feeds = Lacking("Softsign", "NonZero", "Gather", "GatherND"), {"x": floats(6)}
    repair = repaired(text, feeds, target)
    assert (repair.status, repair.ok) == ("partial", False)
    assert [finding.nodes for finding in repair.remaining] == [["nonzero"], ["gather"]]
    assert "nonzero (NonZero) gives a result whose size depends on the data, and 1 other node" in str(repair)
    assert 'Cut the model at "kept", "scores"' in str(repair)
    onnx.utils.extract_model(
        repair.save(tmp_path / "all.onnx"), tmp_path / "head.onnx", ["x"], ["kept", "scores"]
    )
    kept, scores = target(onnx.load(tmp_path / "head.onnx"), feeds)
    assert agree(run(parse(text), feeds)[0], scores[kept])


def test_a_users_inspector_is_never_cured_by_an_edit():
    def picky(step, tensor):
        return "too smooth" if step.node == "last" else None

    repair = repaired(SOFTSIGN, {"x": floats(2, 4)}, Lacking("Softsign"), inspectors=[picky])
    assert (repair.status, [finding.kind for finding in repair.remaining]) == ("partial", ["picky"])


def test_a_search_that_ran_out_of_time_is_not_called_repaired():
    assert not repaired(SOFTSIGN, {"x": floats(2, 4)}, Planted({"soft": "values"}), budget=0).ok


def test_a_loaded_report_says_what_to_call(tmp_path):
    report = onnxdbg.diff(parse(SOFTSIGN), {"x": floats(2, 4)}, Lacking("Softsign"), progress=False)
    loaded = onnxdbg.load(report.save(tmp_path / "saved"))
    assert report.repairable and not loaded.repairable
    with pytest.raises(onnxdbg.OnnxdbgError, match=r"onnxdbg\.repair\(model"):
        loaded.repair()


def test_names_from_the_model_stay_text():
    model = parse(SOFTSIGN)
    model.graph.node[1].name = "<script>\x1b[2J"
    repair = onnxdbg.repair(model, {"x": floats(2, 4)}, Lacking("Softsign"), progress=False)
    assert "&lt;script&gt;" in repair._repr_html_() and "<script>" not in repair._repr_html_()
    assert "Repaired for" in str(repair) and "\x1b" not in str(repair)


def test_large_weights_are_saved_beside_the_model_and_no_file_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MOST_INLINE_BYTES", 1000)
    model = parse("g (float[2,64] x) => (float[2,64] y) { a = MatMul(x, w) y = Softsign(a) }")
    model.graph.initializer.append(numpy_helper.from_array(floats(64, 64), "w"))
    feeds, source = {"x": floats(2, 64)}, tmp_path / "model.onnx"
    (right,) = run(model, feeds)
    onnx.save(model, source, save_as_external_data=True, location="new.onnx.data")
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    repair = onnxdbg.repair(source, feeds, Lacking("Softsign"), progress=False)
    for name in ("model.onnx", "new.onnx.data"):
        with pytest.raises(onnxdbg.OnnxdbgError, match="not overwritten"):
            repair.save(tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    for _ in range(2):
        path = repair.save(tmp_path / "out" / "repaired.onnx")
    assert path.stat().st_size < 2000 and agree(right, run(onnx.load(path), feeds)[0])


@pytest.mark.parametrize(
    ("target", "status", "code"), [("up_to_opset_13", "repaired", 0), ("minding_value_info", "unneeded", 0)]
)
def test_the_command_writes_the_model_and_prints_json(tmp_path, capsys, target, status, code):
    onnx.save(parse(SOFTSIGN), tmp_path / "model.onnx")
    arguments = [
        "repair",
        str(tmp_path / "model.onnx"),
        "--target",
        f"repair.converters:{target}",
        "--json",
        "--output",
    ]
    assert main([*arguments, str(tmp_path / "new.onnx")]) == code
    printed = json.loads(capsys.readouterr().out)
    assert (printed["format"], printed["status"], printed["options"], printed["remaining"]) == (
        1,
        status,
        {},
        [],
    )
    assert all(list(edit) == ["nodes", "rule", "description", "assumes"] for edit in printed["edits"])
    onnx.checker.check_model(tmp_path / "new.onnx")
    assert main([*arguments, str(tmp_path / "model.onnx")]) == 2 and not capsys.readouterr().out


def test_the_command_writes_no_model_when_nothing_helped(tmp_path):
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Gelu(x) }", 20), tmp_path / "model.onnx")
    arguments = ["repair", str(tmp_path / "model.onnx"), "--target", "repair.converters:refusing_everything"]
    assert main([*arguments, "--output", str(tmp_path / "new.onnx")]) == 1
    assert not (tmp_path / "new.onnx").exists()
