"""A repaired model is right or fails loudly: on other values, other sizes, and where the samples did not reach."""

import json
import shlex

import numpy as np
import onnx
import pytest
from repair.converters import (
    Confusing,
    IgnoringAttributes,
    IgnoringSizes,
    Lacking,
    NeedingConstants,
    slowly_lacking_softsign,
    taking_negative_indices_as_zero,
)
from repair.forms import agree, run
from support import TVM, case, parse, python_with

import onnxdbg
from onnxdbg import targets
from onnxdbg.cli import main
from onnxdbg.repairing import interface

RANDOM = np.random.default_rng(0)
RESHAPE = "g (float[2,6] x, int64[2] to) => (float[?,?] y) { [reshape] r = Reshape(x, to) y = Softmax(r) }"
BY_SIZE = """g (float[N,M] x) => (float[?] y) <int64[1] axes = {0}> {
    [size] n = Size(x) [list] to = Unsqueeze(n, axes) [reshape] r = Reshape(x, to) [exp] y = Exp(r) }"""
needing_constant_shapes = NeedingConstants("Reshape")


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def repaired(text, feeds, target, **options):
    return onnxdbg.repair(parse(text), feeds, target, progress=False, **options)


def is_right(text, repair, target, feeds):
    assert repair.status == "repaired", repair
    onnx.checker.check_model(repair.model)
    taken = {value.name: feeds[value.name] for value in repair.model.graph.input if value.name in feeds}
    return all(map(agree, run(parse(text), feeds), target(repair.model, taken)))


def test_a_value_is_frozen_only_on_request_and_its_input_is_then_gone():
    feeds = {"x": floats(2, 6), "to": np.array([3, 4])}
    report = onnxdbg.diff(parse(RESHAPE), feeds, needing_constant_shapes, progress=False)
    refused = report.repair()
    assert (refused.status, refused.edits) == ("failed", []) and 'fix=["to"]' in str(refused)
    repair = report.repair(fix=["to"])
    assert is_right(RESHAPE, repair, needing_constant_shapes, feeds | {"x": floats(2, 6)})
    assert [value.name for value in repair.model.graph.input] == ["x"]
    assert "only where to has the value [3, 4]" in str(repair).splitlines()[0]
    assert onnxdbg.diff(repair.model, feeds, "ort", progress=False).ok
    other = feeds | {"to": np.array([4, 3])}
    with pytest.raises(onnxdbg.OnnxdbgError, match=r"to has the value \[3, 4\], but here .* \[4, 3\]"):
        onnxdbg.diff(repair.model, other, "ort", progress=False)


def test_the_advice_of_the_command_works_when_it_is_pasted(tmp_path, capsys):
    text = RESHAPE.replace("[2] to", '[2] "new size"').replace("x, to", 'x, "new size"')
    onnx.save(parse(text), tmp_path / "model.onnx")
    command = ["repair", str(tmp_path / "model.onnx"), "--output", str(tmp_path / "new.onnx")]
    command += ["--target", "repair.test_promise:needing_constant_shapes"]
    assert main(command) == 1  # a generated value is not frozen either
    advice = capsys.readouterr().out.partition("] (")[2].partition("). ")[0]
    assert main([*command, *shlex.split(advice)]) == 0
    printed = capsys.readouterr().out
    assert "Left" not in printed and "repair.save" not in printed
    assert len(onnx.load(tmp_path / "new.onnx").graph.input) == 1


def test_an_input_that_is_named_is_kept_where_no_edit_needs_its_value():
    text = RESHAPE.replace("Softmax", "Softsign")
    repair = repaired(text, {"x": floats(2, 6), "to": np.array([3, 4])}, Lacking("Softsign"), fix=["to"])
    assert not repair.assumes
    assert is_right(text, repair, Lacking("Softsign"), {"x": floats(2, 6), "to": np.array([1, 12])})


def test_a_size_that_is_computed_from_a_named_input_is_frozen_too():
    text = """g (float[2,3] x, int64[2] n) => (float[?,?] y) <int64[2] one = {1, 1}> {
        r = Add(n, one) y = Tile(x, r) }"""
    feeds, target = {"x": floats(2, 3), "n": np.array([1, 2])}, NeedingConstants("Tile")
    assert is_right(text, repaired(text, feeds, target, fix="n"), target, feeds)


@pytest.mark.parametrize(("name", "message"), [("too", "no input of the model"), ("to", "one and the same")])
def test_a_wrong_fix_is_refused(name, message):
    samples = [{"x": floats(2, 6), "to": np.array(sizes)} for sizes in ([3, 4], [4, 3])]
    with pytest.raises(onnxdbg.OnnxdbgError, match=message):
        repaired(RESHAPE, samples, needing_constant_shapes, fix=[name])


def test_a_weight_that_an_edit_relies_on_can_no_longer_be_overridden():
    text = """g (float[2,6] x, int64[2] to) => (float[?] y) <int64[2] to = {3, 4}> {
        r = Reshape(x, to) s = Shape(r) y = Cast <to=1> (s) }"""
    feeds = {"x": floats(2, 6)}
    repair = repaired(text, feeds, Lacking("Shape", "Size"))
    assert is_right(text, repair, Lacking(), feeds) and repair.assumes == ["to keeps its default value"]
    other = feeds | {"to": np.array([6, 2])}
    with pytest.raises(Exception, match="Invalid"):
        run(repair.model, other)
    with pytest.raises(onnxdbg.OnnxdbgError, match="keeps its default value"):
        onnxdbg.diff(repair.model, other, "ort", progress=False)


def test_the_weights_of_an_old_model_do_not_become_inputs():
    model = parse(
        "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { a = Softsign(w) y = Add(x, a) }",
        8,
    )
    model.ir_version = 3
    repair = onnxdbg.repair(model, {"x": floats(2)}, Lacking("Softsign"), progress=False)
    assert (repair.status, [value.name for value in repair.model.graph.input]) == ("repaired", ["x"])


def test_a_form_that_assumes_nothing_comes_first_even_from_the_end_of_the_table():
    text = """g (float[N] x, int64 rate) => (float[N] y) <int64 usual = {16000}> { c = Equal(rate, usual)
        y = If(c) <then_branch = t () => (float[N] a) { a = Neg(x) },
            else_branch = e () => (float[N] b) { b = Abs(x) }> }"""
    repair = repaired(text, {"x": floats(4), "rate": np.array(16000)}, Lacking("If"), fix=["rate"])
    assert not repair.assumes and is_right(
        text, repair, Lacking("If"), {"x": floats(7), "rate": np.array(8000)}
    )


def without_new_reshapes(model, feeds):
    """Takes a computed shape only in the form that Reshape had before `allowzero`."""
    return (Lacking() if model.opset_import[0].version < 14 else needing_constant_shapes)(model, feeds)


def test_another_opset_comes_before_a_fold_that_fixes_a_size():
    repair = repaired(BY_SIZE, {"x": floats(2, 6)}, without_new_reshapes)
    assert [(edit.rule, edit.assumes) for edit in repair.edits] == [("opset", None)]
    assert is_right(BY_SIZE, repair, without_new_reshapes, {"x": floats(5, 3)})


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Mul(x, c)", (2, 6)),
        ("y = Mul(z, c)", (2, 6)),  # once its shape is folded, nothing reads x
        ("y = Mul(z, c)", (0, 6)),
    ],
)
def test_another_size_fails_on_a_target_that_ignores_declared_sizes(body, shape):
    text = f"""g (float[N,M] x, float[1,1] z) => (float[?,?] y) {{
        s = Shape(x) f = Cast <to=1> (s) c = ReduceSum(f) {body} }}"""
    target, z = IgnoringSizes(Lacking("Shape", "Size")), floats(1, 1)
    repair = repaired(text, {"x": floats(*shape), "z": z}, target)
    assert is_right(text, repair, target, {"x": floats(*shape), "z": z})
    assert repair.edits[-1].rule == "guard-size"
    for other in [(3, 4), (6, 2), (1, 6), (2, 7), (4, 6)]:
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            target(repair.model, {"x": floats(*other), "z": z})


def test_a_size_that_cannot_be_guarded_is_not_called_repaired(monkeypatch):
    monkeypatch.setattr(interface, "FORMS", [])
    text = "g (float[N] x) => (float[N] y) { s = Shape(x) c = Cast <to=1> (s) y = Div(x, c) }"
    repair = repaired(text, {"x": floats(4)}, IgnoringSizes(Lacking("Shape", "Size")))
    assert repair.status == "partial" and "the target runs the model where x is [5]" in str(repair)
    assert "refuses other shapes" not in str(repair)


def test_another_size_fails_on_tvm_although_its_shape_dict_overrides_the_declared_one():
    target = targets.TVM(python=python_with(TVM))
    repair = onnxdbg.repair(*case("tvm-equal-on-shape"), target, progress=False)
    assert (repair.status, repair.assumes) == ("repaired", ["x is [2,4,2,3]"])
    assert target(repair.model, {"x": floats(2, 4, 2, 3)})[0].shape == (2, 7, 4)
    with pytest.raises(Exception, match=r"(?i)reshape"):
        target(repair.model, {"x": floats(2, 4, 3, 2)})


def test_a_second_repair_keeps_and_guards_what_the_first_assumed():
    text = """g (float[N] x, float[M] z) => (float[N] y, float[M] w) { s = Shape(x) c = Cast <to=1> (s) y = Div(x, c)
        n = Size(z) d = Cast <to=1> (n) w = Div(z, d) }"""
    feeds = {"x": floats(2), "z": floats(3)}
    first = repaired(text, feeds, Lacking("Shape"))
    target = IgnoringSizes(Lacking("Shape", "Size"))
    second = onnxdbg.repair(first.model, feeds, target, progress=False)
    assert is_right(text, second, target, feeds)
    stated = [entry.value for entry in second.model.metadata_props if entry.key == "onnxdbg.assumes"]
    assert (
        stated == ["x is [2]; z is [3]"]
        and json.loads(json.dumps(second.to_dict()))["assumes"] == second.assumes
    )
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        target(second.model, feeds | {"x": floats(5)})
    with pytest.raises(onnxdbg.OnnxdbgError, match=r"x is \[2\], but here x is \[5\]"):
        onnxdbg.diff(second.model, feeds | {"x": floats(5)}, "ort", progress=False)


UNREACHED = {
    "branch": """c = Greater(k, zero) r = If(c) <then_branch = t () => (float[8] u) { u = LeakyRelu <alpha=0.5> (x) },
        else_branch = e () => (float[8] v) { v = Neg(x) }>""",
    "loop": """r = Loop(k, go, x) <body = b (int64 i, bool c, float[8] s) => (bool d, float[8] t) {
        d = Identity(c) t = LeakyRelu <alpha=0.5> (s) }>""",
    "positive values": "f = Cast <to=1> (k) p = Abs(x) q = Sub(p, f) r = LeakyRelu <alpha=0.5> (q)",
}


@pytest.mark.parametrize("place", UNREACHED)
def test_a_fault_is_repaired_where_the_samples_do_not_show_it(place, monkeypatch):
    monkeypatch.setattr("onnxdbg.repairing.unseen.MOST_OTHER_INTEGERS", 0)  # which would reach it too
    text = f"""g (float[8] x, int64 k) => (float[8] y) <int64 zero = {{0}}, bool go = {{1}}> {{
        a = LeakyRelu <alpha=0.3> (x) {UNREACHED[place]} y = Add(a, r) }}"""
    target = IgnoringAttributes("LeakyRelu")
    repair = repaired(text, {"x": floats(8), "k": np.array(0)}, target)
    assert is_right(text, repair, target, {"x": floats(8), "k": np.array(3)})


def test_a_fault_is_repaired_in_every_call_of_a_function():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "my" : 1]>
    g (float[5] x, int64[2] i, int64[2] j) => (float[2] y) { a = Gather(x, i) b = my.f(x, j) y = Add(a, b) }
    <domain: "my", opset_import: ["" : 18]> f (v, at) => (c) { c = Gather(v, at) }""")
    feeds, target = (
        {"x": floats(5), "i": np.array([-1, 2]), "j": np.array([1, 3])},
        taking_negative_indices_as_zero,
    )
    repair, other = onnxdbg.repair(model, feeds, target, progress=False), feeds | {"j": np.array([-2, -1])}
    assert repair.status == "repaired" and agree(run(model, other)[0], target(repair.model, other)[0])


def test_nodes_that_cannot_have_the_fault_are_left_alone():
    text = """g (float[5] x, int64[2] i) => (float[2] y) <int64[2] fixed = {0, 3}> {
        [wrong] a = Gather(x, i) [safe] b = Gather(x, fixed) y = Add(a, b) }"""
    repair = repaired(text, {"x": floats(5), "i": np.array([-1, 2])}, taking_negative_indices_as_zero)
    assert (repair.status, [edit.nodes for edit in repair.edits]) == ("repaired", [["wrong"]])


def test_a_repeat_that_cannot_be_proved_is_not_called_repaired():
    text = """g (float[N] x, float[1] k) => (float[?] y) <float[1] zero = {0}, int64[1] three = {3}> {
        a = LeakyRelu <alpha=0.3> (x) c = Greater(k, zero)
        [if] y = If(c) <then_branch = t () => (float[3] u) {
            r = Reshape(x, three) [hidden] u = LeakyRelu <alpha=0.3> (r) },
                        else_branch = e () => (float[N] v) { v = Neg(a) }> }"""
    target, feeds = IgnoringAttributes("LeakyRelu"), {"x": floats(8), "k": np.float32([-1])}
    repair = repaired(text, feeds, target)
    assert repair.status == "partial" and "if/then_branch/hidden" in repair.notes[-1]
    reaching = {"x": -abs(floats(3)), "k": np.float32([1])}
    assert is_right(text, repaired(text, [feeds, reaching], target), target, reaching)


def test_another_fault_in_a_branch_that_an_input_selects_is_found():
    text = """g (float[8] x, bool c) => (float[8] y) {
        y = If(c) <then_branch = t () => (float[8] u) { u = Softsign(x) },
        else_branch = e () => (float[8] v) { v = Relu(x) }> }"""
    target = Confusing(Softsign="Tanh", Relu="Sigmoid")
    repair = repaired(text, {"x": floats(8), "c": np.array(True)}, target)
    assert is_right(text, repair, target, {"x": floats(8), "c": np.array(False)})


def with_sin_for_odd_lengths(model, feeds):
    is_odd = any(np.size(value) % 2 for value in feeds.values())
    return Confusing(Softsign="Tanh", Relu="Sin" if is_odd else "Relu")(model, feeds)


def test_a_fault_that_only_another_size_shows_is_found():
    text = "g (float[N] x) => (float[N] y) { a = Softsign(x) y = Relu(a) }"
    repair = repaired(text, {"x": floats(4)}, with_sin_for_odd_lengths)
    assert is_right(text, repair, with_sin_for_odd_lengths, {"x": floats(9)})


def test_ifs_inside_ifs_are_opened_one_after_another():
    inner = "y0 = Neg(x)"
    for depth in range(1, 6):
        inner = f"""y{depth} = If(c) <then_branch = t{depth} () => (float[?] y{depth - 1}) {{ {inner} }},
            else_branch = e{depth} () => (float[?,?] v{depth}) {{ v{depth} = Unsqueeze(x, axes) }}>"""
    text = f"g (float[3] x) => (float[3] y5) <bool c = {{1}}, int64[1] axes = {{0}}> {{ {inner} }}"
    repair = repaired(text, {"x": floats(3)}, Lacking("If"))
    assert is_right(text, repair, Lacking("If"), {"x": floats(3)})


def test_the_budget_ends_a_run_in_progress_and_no_finished_search_is_claimed():
    text = "g (float[4] x) => (float[4] y) { y = Softsign(x) }"
    report = onnxdbg.diff(parse(text), {"x": floats(4)}, slowly_lacking_softsign, progress=False)
    repair = report.repair(budget=2)
    assert repair.status == "failed" and "budget ran out" in str(repair)
    assert "Not every form was tried" in str(repair) and "No rule has" not in str(repair)
    assert not any("no answer" in one["outcome"] for one in repair.to_dict()["tried"])


def test_a_finished_search_says_that_there_is_no_form():
    text = "g (float[4] x) => (int64[1,?] y) { y = NonZero(x) }"
    printed = str(repaired(text, {"x": floats(4)}, Lacking("NonZero")))
    assert "Not every form" not in printed and ("No rule has another form" in printed or "Tried:" in printed)


@pytest.mark.parametrize(("command", "lists"), [("diff", True), ("repair", False)])
def test_a_terminal_keeps_no_list_of_faults_that_are_then_cured(
    command, lists, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("onnxdbg.present.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    onnx.save(parse(BY_SIZE), tmp_path / "model.onnx")
    output = [] if lists else ["--output", str(tmp_path / "new.onnx")]
    main(
        [
            command,
            str(tmp_path / "model.onnx"),
            "--target",
            "repair.test_promise:needing_constant_shapes",
            *output,
        ]
    )
    assert ("found reshape" in capsys.readouterr().err) == lists


def test_a_report_can_be_repaired_to_another_limit():
    text = "g (float[64] x) => (float[64] y) { y = Tanh(x) }"
    half = "g (float[64] x) => (float[64] y) { h = Cast <to=10> (x) t = Tanh(h) y = Cast <to=1> (t) }"
    feeds = {"x": floats(64)}
    report = onnxdbg.diff(parse(text), feeds, converted=parse(half), progress=False)
    assert report.repair().status == "unneeded"
    assert is_right(text, repair := report.repair(max_error=1e-6), Lacking(), feeds) and repair.edits
