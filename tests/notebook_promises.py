"""What each tutorial's prose says, as assertions.

Each runs in the notebook's kernel just after the first code cell that holds its key, so `_` is that cell's result
and `printed` its standard output. They are not in the notebooks, which should also run once a converter is mended.
"""

PRELUDE = """
def verdicts(report):
    return {step.node: step.verdict for step in report.steps}


def faults(report):
    return [(*finding.nodes, finding.kind) for finding in report.findings]
"""

PROMISES = {
    "01-tour": {
        "onnxdbg.diff": """
            assert faults(report) == [("find_overflow", "values")]
            assert list(verdicts(report).values()).count("inherited") == 3
            assert (report.tensor("overflowed").actual == np.isinf(inputs["mask"])).all()
            assert "detect_negative" not in report.step("find_overflow").lowered""",
        "report.explore": 'assert debugger.selected == "find_overflow"',
        "weights.actual": "assert weights.expected[0, 0, 1:].sum() == 0 < weights.actual[0, 0, 1:].sum()",
        "reproduce": 'assert {"model.onnx", "report.md", "reproduce.py"} <= set(_)',
        "report.repair": 'assert _.status == "repaired" and not _.assumes',
    },
    "02-topk-dtype": {
        "target=old_tvm": """
            assert faults(report) == [("best", "dtype")]
            assert "box_of" in report.first.message""",
        "positions.actual": """
            assert (positions.expected.dtype, positions.actual.dtype) == (np.int64, np.int32)
            assert (positions.expected == positions.actual).all() and "int32" in report.step("best").lowered""",
    },
    "03-hidden-fault": {
        "def optimiser_error": "assert optimiser_error(exposed) < 1e-4 < 0.1 < optimiser_error(model)",
        "onnxdbg.diff": """
            assert len(report.findings) == 1 and {"power", "divide"} <= set(report.first.nodes)
            assert "LayerNormalization" in report.step("power").lowered""",
        "subprocess.run": """
            assert run.returncode == 1 and not run.stderr
            assert "import onnxdbg" not in (folder / "reproduce.py").read_text()""",
    },
    "04-inspector": {
        "onnxdbg.diff": "assert report.ok",
        "smallest expected": """
            assert probabilities.actual.min() == 0 < probabilities.expected.min()
            assert abs(probabilities.actual - probabilities.expected).max() < 3e-7""",
        "def underflow": 'assert faults(report) == [("sigmoid", "underflow")]',
        "report.explore": 'assert report.explore().selected == "sigmoid"',
        "mended =": 'assert report.ok and report.tensor("probabilities").actual.min() > 0',
    },
    "05-relay-against-relax": {
        "diff(split, x, relay": """
            assert faults(on_relay) == [("split", "error")]
            assert list(verdicts(on_relay).values()).count("match") == 3""",
        'diff(split, x, "tvm"': "assert on_relax.ok",
        "picked.actual": """
            assert faults(on_relay) == [("lookup", "values")] and verdicts(on_relay)["root"] == "inherited"
            assert (picked.actual[1:] == inputs["table"][0]).all() and "take" in on_relay.step("lookup").lowered""",
        'diff(gather, inputs, "tvm"': "assert on_relax.ok",
        "mended =": "assert _.ok",
    },
    "06-qnn-topk-and-cpu-fallback": {
        "onnxdbg.diff": """
            assert report.status == "inconclusive" and not report.findings
            assert [step.node for step in report.steps if step.fallback] == ["curve"]
            assert "Transpose" in report.step("top").lowered and "Cast" in report.step("top").lowered""",
        '"Tanh"': 'assert _.ok and _.target.precision == "float16" and not any(s.fallback for s in _.steps)',
        "best.actual": """
            assert faults(report) == [("top", "values")] and report.first.sample == 1
            assert best.actual.sum() > best.expected.sum() and verdicts(report)["curve"] == "match" """,
    },
    "07-your-own-converter": {
        "report = onnxdbg.diff": """
            assert faults(report) == [("best", "dtype"), ("worst", "dtype")]
            assert verdicts(report)["apart"] == "inherited" """,
        "INDEX = np.int64": "assert _.ok",
        "def fragile": 'assert faults(_) == [("clip", "crash"), ("share", "unsupported")]',
        "onnxruntime.backend": "assert _.ok",
    },
    "08-int8-minilm": {
        "onnxdbg.diff": """
            assert faults(report) == [("accuracy",)] and report.final_error > report.max_error == 0.05
            assert "tolerated" in verdicts(report).values() and "diverged" not in verdicts(report).values()
            assert 2 < report.outputs[0].error / report.final_error < 4""",
        "report.explore": "assert report.explore().selected in report.sites[0].nodes",
        "held_out =": """
            none, three, eight, cheap = (float(line.split("error ")[1][:5]) for line in printed.splitlines())
            assert eight < three < min(none, cheap)""",
    },
    "09-what-a-release-changed": {
        "tests.changes": "assert _",
        "assert_matches": """
            before, after = printed.split("Diverged on")[1:]
            assert "(TopK)" in before and "(Mod)" in before and "(OneHot)" not in before
            assert "1 fault" in after and "(OneHot)" in after and "float64" in after""",
    },
    "10-repair": {
        "onnxdbg.diff": 'assert faults(report) == [("first_half", "error"), ("encode", "dtype")]',
        "repair = report.repair": """
            assert (repair.status, repair.assumes) == ("repaired", ["logits is [4,5]"])
            assert [edit.rule for edit in repair.edits] == ["fold", "cast-result", "guard-size"]""",
        "repair.report.explore": 'assert repair.report.explore().selected == "count"',
        "run_on_tvm(random": 'assert printed.startswith("Refused")',
        "top_report.repair()": """assert _.status == "failed" and 'fix=["k"]' in str(_)""",
        "fix=": 'assert _.status == "repaired" and [value.name for value in _.model.graph.input] == ["scores"]',
        "converted=half": """
            assert _.status == "repaired" and [edit.nodes for edit in _.edits] == [["square", "mean", "root"]]""",
    },
    "11-pytorch-export": {
        "onnxdbg.diff": """
            place = [step.node for step in report.steps].index(report.first.nodes[-1])
            assert len(report.findings) == 1 and report.first.op_types[-1] == "Div"
            assert {step.verdict for step in report.steps[place + 1 :]} == {"inherited"}
            assert report.steps[place - 1].op_type == "ReduceL2" """,
        "finding.cause": 'assert "1e-8" in finding.source.code and finding.cause.stage == "export optimizer"',
        "optimize=False": "assert _.ok",
        "ClampedUnitLength": "assert _.ok",
    },
    "12-decoder-drift": {
        "flipped =": """
            assert report.ok and len(flipped) == 1
            assert max(call.error for call in report.calls) < 2 * report.calls[0].error
            assert report.calls[flipped[0]].margin < np.median([call.margin for call in report.calls]) / 10""",
        "once =": "assert once.ok and once.final_error < report.calls[0].error",
        "converted=half, feedback": """
            assert faults(report) == [("accuracy",)] and "drift" in report.first.message
            assert report.calls[-1].error > 5 * report.calls[0].error""",
        "at_call": "assert added < np.spacing(np.float16(state))",
        "report.repair": """
            assert repair.status == "repaired" and len(repair.report.calls) == 64
            assert onnx.TensorProto.FLOAT16 in {weight.data_type for weight in repair.model.graph.initializer}""",
    },
    "13-where-will-it-run": {
        "onnxdbg.compare": """
            assert [row.ok for row in table.rows] == [True, False, False, True]
            assert faults(table.row("opencv")) == [("activate", "values")]
            assert faults(table.row("mnn")) == [("stem", "values"), ("activate", "values")]
            assert [row.repair.status for row in table.rows] == ["unneeded", "repaired", "repaired", "unneeded"]
            assert table.rows[1].repaired_run_seconds and table.rows[2].repaired_run_seconds""",
    },
}
