"""`feedback=`: each side carries its own state from call to call."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from decoders import PROMPT, START, Counting, WrongFrom, decoder, generate, running_sum
from interpreting import Interpreter
from onnxruntime.transformers.float16 import convert_float_to_float16
from planting import blamed, on_onnxruntime

import onnxdbg
from onnxdbg import OnnxdbgError
from onnxdbg.cli import main
from onnxdbg.testing import assert_matches


@pytest.fixture(scope="module")
def tokens():
    return generate(lambda feeds: on_onnxruntime(decoder(), feeds), 32)


@pytest.fixture(scope="module")
def late_fault():
    return onnxdbg.diff(decoder(), PROMPT, WrongFrom(20), feedback=True)


def test_a_correct_decoder_matches_for_32_calls(tokens, tmp_path):
    report = onnxdbg.diff(decoder(), PROMPT, Counting(tmp_path / "tally"), feedback=True)
    assert report.ok and "32 calls" in repr(report).splitlines()[0]
    assert [call.expected_token for call in report.calls] == tokens
    assert [call.actual_token for call in report.calls] == tokens
    assert "present.0.key feeds past_key_values.0.key" in repr(report)
    assert len((tmp_path / "tally").read_bytes()) <= 4


def test_a_fault_that_begins_late_is_named_with_its_call(late_fault):
    assert blamed(late_fault) == [("values", ["squash"])]
    assert late_fault.findings[0].sample == 18 and "call 18" in repr(late_fault)  # the prompt has two tokens
    assert late_fault.calls[18].error < 1e-5 < late_fault.calls[19].error  # the Softmax hides it at first


def test_the_fault_has_a_reproducer(late_fault, tmp_path):
    folder = late_fault.findings[0].reproduce(tmp_path / "case")
    done = subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True, text=True)
    assert done.returncode == 1 and "FAULT (values)" in done.stdout
    assert "call 18" in (folder / "report.md").read_text()


def test_any_call_can_be_opened(late_fault):
    early, late = late_fault.at_call(5), late_fault.at_call(30)
    assert early.ok and "call 5 alone" in repr(early).splitlines()[0]
    assert (late.first.nodes, late.first.sample) == (["squash"], 30)
    assert late.tensor("scores").expected.shape == (1, 1, 32)
    with pytest.raises(OnnxdbgError, match="0 to 31"):
        late_fault.at_call(32)


def test_the_calls_are_in_the_json_and_in_a_saved_report(late_fault, tmp_path):
    data = json.loads(json.dumps(late_fault.to_dict()))["calls"]
    assert len(data) == 32 and {"error", "state_error", "expected_token", "actual_token"} <= set(data[0])
    loaded = onnxdbg.load(late_fault.save(tmp_path / "r.onnxdbg"))
    assert loaded.calls == late_fault.calls and "call 18" in repr(loaded)
    with pytest.raises(OnnxdbgError, match="holds no model"):
        loaded.at_call(3)


def test_the_repair_works_at_every_call(late_fault, tokens):
    repair = late_fault.repair()
    assert repair.status == "repaired" and len(repair.report.calls) == 32
    assert (
        generate(
            lambda feeds: WrongFrom(20)(onnx.ModelProto.FromString(repair.model.SerializeToString()), feeds),
            32,
        )
        == tokens
    )


def test_a_model_that_is_right_only_when_converted_for_each_call_is_not_repaired(tmp_path):
    class Fixed(Counting):
        def convert(self, job):
            if any(node.op_type == "LeakyRelu" for node in job.model.graph.node):
                raise NotImplementedError("LeakyRelu")
            return super().convert(job)

    repair = onnxdbg.repair(
        decoder(), PROMPT, Fixed(tmp_path / "tally", dynamic=False), feedback=True, calls=3
    )
    assert repair.status == "partial" and "converted anew for each call" in repr(repair)


def test_a_repair_says_when_the_target_cannot_get_through_the_loop():
    def fails_beyond_513(model, feeds):
        if any(value.dtype == "f" and value.max() > 513 for value in feeds.values()):
            raise OverflowError
        return on_onnxruntime(model, feeds)

    repair = onnxdbg.repair(running_sum(), START, fails_beyond_513, feedback=True, calls=6)
    assert not repair.ok and "cannot run all 6 calls from one conversion: it fails at call 4" in repr(repair)


def test_a_running_sum_in_float16_is_drift_which_a_repair_ends():
    half = convert_float_to_float16(running_sum(), keep_io_types=True)
    assert onnxdbg.diff(running_sum(), START, converted=half, max_error=0.01).ok
    report = onnxdbg.diff(running_sum(), START, converted=half, max_error=0.01, feedback=True)
    assert blamed(report) == [("accuracy", [])] and report.findings[0].tensor == "new_state"
    assert "This is drift" in report.findings[0].message
    errors = [call.state_error for call in report.calls]
    assert errors == sorted(errors) and errors[report.findings[0].sample - 1] <= 0.01 < errors[-1]
    repair = report.repair()
    assert repair.status == "repaired" and repair.report.calls[-1].state_error < errors[-1] / 100


def test_a_flipped_token_is_reported_with_the_margin_and_both_sides_go_on_alike(tokens):
    rewritten = decoder()
    head = rewritten.graph.initializer[-1]
    head.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(head).round(), "head"))
    report = onnxdbg.diff(decoder(), PROMPT, converted=rewritten, feedback=True)
    at = next(at for at, call in enumerate(report.calls) if call.actual_token != call.expected_token)
    assert f"first differ at call {at}" in repr(report) and f"{report.calls[at].margin:.2g}" in repr(report)
    assert [call.expected_token for call in report.calls] == tokens and report.calls[-1].state_error == 0


def until_513(inputs, outputs):
    return {"state": outputs["new_state"] + np.float32(0)} if inputs["state"][0] < 513 else None


def doubled_step(inputs, outputs):
    return {"state": 2 * outputs["new_state"] - inputs["state"]}


@pytest.mark.parametrize("feedback", [{"new_state": "state"}, doubled_step])
def test_a_mapping_and_a_function_carry_each_sides_own_state(feedback):
    report = onnxdbg.diff(
        running_sum(),
        START,
        converted=convert_float_to_float16(running_sum(), keep_io_types=True),
        feedback=feedback,
        calls=6,
    )
    assert report.calls[-1].state_error > 4 * report.calls[0].state_error > 0


def test_a_function_ends_the_loop_with_none():
    assert len(onnxdbg.diff(running_sum(), START, "ort", feedback=until_513).calls) == 5


def test_several_samples_are_a_stream():
    chunks = [START, *({"x": np.full(4, size, "f")} for size in (1, 2))]
    report = onnxdbg.diff(running_sum(), chunks, "ort", feedback=True)
    assert len(report.calls) == 3
    np.testing.assert_allclose(report.sample_outputs[-1][1].actual, 515.3)


def test_a_loop_that_outruns_the_model_says_how_far_it_goes():
    with pytest.raises(OnnxdbgError, match="calls=63"):
        onnxdbg.diff(decoder(), PROMPT, "ort", feedback=True, calls=70)


@pytest.mark.parametrize("feedback", ["auto", "new_state=state"])
def test_the_command_line(feedback, tmp_path, capsys):
    onnx.save(running_sum(), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **START)
    arguments = [
        "--inputs",
        str(tmp_path / "x.npz"),
        "--target",
        "ort",
        "--feedback",
        feedback,
        "--calls",
        "3",
    ]
    assert main(["diff", str(tmp_path / "m.onnx"), *arguments]) == 0
    assert "3 calls" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"calls": 3}, "needs feedback="),
        ({"feedback": True, "calls": 0}, "at least 1"),
        ({"feedback": {"state": "new_state"}}, "Name the output first"),
        ({"feedback": "yes"}, "True, a dict of names or a function"),
        ({"feedback": lambda inputs, outputs: {"other": 1}}, "returned 'other'"),
        ({"feedback": lambda inputs, outputs: outputs["absent"]}, "raised KeyError"),
    ],
)
def test_bad_feedback_is_refused(keywords, words):
    with pytest.raises(OnnxdbgError, match=words):
        onnxdbg.diff(running_sum(), START, "ort", **keywords)


def test_the_gate_fails_at_the_call_where_an_accepted_fault_now_begins(late_fault):
    with pytest.raises(AssertionError, match=r"Worse: .* at call \d+, and"):
        assert_matches(decoder(), PROMPT, WrongFrom(5), feedback=True, accept=late_fault)


def test_a_gate_that_was_accepted_with_a_loop_does_not_pass_without_it(tmp_path):
    onnx.save(decoder(), model := tmp_path / "model.onnx")
    np.savez(inputs := tmp_path / "inputs.npz", **PROMPT)
    command = ["diff", str(model), "--inputs", str(inputs), "--target", "ort"]
    loop, known = ["--feedback", "auto", "--calls", "3"], str(tmp_path / "known.json")
    assert main([*command, *loop, "--write-accepted", known]) == 0
    assert (main([*command, *loop, "--accept", known]), main([*command, "--accept", known])) == (0, 3)


def favour_token_1(logits, run):
    return logits + abs(logits) * 1e-6 * (np.arange(logits.shape[-1]) == 1)


def test_a_row_that_matches_tells_of_a_flipped_token():
    tied = decoder()
    head = tied.graph.initializer[-1]
    head.CopyFrom(onnx.numpy_helper.from_array(np.ones(head.dims, np.float32), "head"))
    nudged = Interpreter([("logits", favour_token_1)])
    table = onnxdbg.compare(tied, PROMPT, [nudged], feedback=True, calls=2)
    assert table.ok and "another token at call 0" in repr(table)
