"""Real faults of PyTorch's exporters, and faults planted in an export."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from exporting import Call, Network, diff, export, image, line_of
from torch import nn

import onnxdbg


class DroppedEpsilon(nn.Module):
    def forward(self, x):
        rows = x * (x.mean(dim=-1, keepdim=True) > x.mean())
        return rows / (rows.norm(dim=-1, keepdim=True) + 1e-8)


class DivisorOverride(nn.Module):
    def forward(self, x):
        scaled = x * 2
        pooled = F.avg_pool2d(scaled, 2, divisor_override=1)
        return pooled - 1


class LogSigmoid(nn.Module):
    def forward(self, x):
        shifted = x - 125
        logarithm = F.logsigmoid(shifted)
        return logarithm + 125


FAULTS = {
    DroppedEpsilon: ("1e-8", "Div", "nonfinite", "export optimizer", "add_0_rule"),
    DivisorOverride: ("avg_pool2d", "AveragePool", "values", "export translation", "aten.avg_pool2d.default"),
    LogSigmoid: ("logsigmoid", "Log", "nonfinite", "export translation", "aten.log_sigmoid.default"),
}


@pytest.fixture(scope="module")
def epsilon():
    torch.manual_seed(0)
    module, x = Network(DroppedEpsilon()), image()
    return module, x, export(module, x)


@pytest.mark.parametrize(
    ("fault", "dynamo"), [*((fault, True) for fault in FAULTS), (DivisorOverride, False), (LogSigmoid, False)]
)
def test_a_fault_of_the_exporter_is_one_finding_at_its_line(fault, dynamo):
    text, operator, kind, stage, name = FAULTS[fault]
    module, x = Network(fault()), image()
    report = diff(export(module, x, dynamo=dynamo), x, module)
    (finding,) = report.findings
    assert (finding.kind, operator in finding.op_types) == (kind, True)
    source = finding.source
    assert (source.module, source.file, source.line) == ("middle", "test_faults.py", line_of(fault, text))
    assert text in source.code
    assert (finding.cause.stage, finding.cause.names) == (stage, [name])
    assert (report.steps[0].verdict, report.steps[-1].verdict) == ("match", "inherited")
    assert report.reference.name == "pytorch"


def test_the_optimiser_is_blamed_rightly(epsilon):
    module, x, _ = epsilon
    assert diff(export(module, x, optimize=False), x, module).ok


def test_an_error_too_small_to_see_is_found_where_a_later_node_magnifies_it():
    def normalize(x):
        rows = 1000 * x * (x.mean(dim=-1, keepdim=True) > x.mean())
        length = ((rows * rows).sum(-1, keepdim=True) + 1e-8).sqrt()
        return rows / length

    module, x = Network(Call(normalize)), image()
    (finding,) = diff(export(module, x), x, module).findings
    assert (finding.op_types, finding.kind) == (["Sqrt", "Div"], "nonfinite")
    assert finding.source.line == line_of(normalize, "1e-8")


def test_rounding_inside_a_translation_does_not_excuse_what_pytorch_gets_right():
    module, x = Network(Call(lambda x: torch.expm1(x * 1e-7) * 1e7)), image()
    (finding,) = diff(export(module, x), x, module).findings
    assert (finding.op_types, finding.cause.names) == (["Exp", "Sub"], ["aten.expm1.default"])


def test_a_branch_that_tracing_froze_is_found():
    class Branch(nn.Module):
        def forward(self, x):
            return x.sin() if x.mean() < 20 else x.cos()

    module, x = Network(Branch()), image()
    model = export(module, x, dynamo=False)
    assert diff(model, x, module).ok
    report = diff(model, [{"x": x}, {"x": x + 100}], module)
    assert [(f.op_types, f.sample, f.source.module) for f in report.findings] == [(["Sin"], 1, "middle")]


def test_other_weights_are_not_blamed_on_the_exporter():
    module, x = Network(), image()
    model = export(module, x, dynamo=False)
    with torch.no_grad():
        module.after.conv.weight *= 1.001
    (finding,) = diff(model, x, module).findings
    assert (finding.nodes, finding.cause) == (["/after/conv/Conv"], None)
    assert "with these weights" in finding.message


def test_an_export_that_does_not_run_is_a_finding():
    module, x = Network(), image()
    model = export(module, x, dynamo=False)
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Not"
    report = diff(model, x, module, "ort")
    assert [(finding.op_types, finding.kind) for finding in report.findings] == [(["Not"], "error")]
    assert any("nothing that comes after it was tried" in note for note in report.notes)


@pytest.mark.parametrize("dynamo", [True, False])
def test_without_metadata_no_node_is_named(dynamo):
    module, x = Network(DivisorOverride()), image()
    model = export(module, x, dynamo=dynamo)
    for at, node in enumerate(model.graph.node):
        node.name = f"n{at}"
        del node.metadata_props[:]
    report = diff(model, x, module)
    assert [(finding.nodes, finding.source) for finding in report.findings] == [([], None)]
    assert "diverged" not in {step.verdict for step in report.steps}
    assert any("Only the final outputs" in note for note in report.notes)


def test_one_report_tells_the_export_from_the_target(epsilon):
    def target(model, feeds):
        import onnxruntime

        for node in model.graph.node:
            if node.op_type == "Greater":
                node.op_type = "Less"
        return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)

    module, x, model = epsilon
    report = diff(model, x, module, target)
    by_operator = {finding.op_types[-1]: finding for finding in report.findings}
    assert set(by_operator) == {"Greater", "Div"}
    assert "The export is at fault" in by_operator["Div"].message
    assert "The target, target, is at fault" in by_operator["Greater"].message
    assert by_operator["Greater"].source.line == line_of(DroppedEpsilon, "x.mean()")
    with torch.no_grad():
        np.testing.assert_allclose(report.outputs[0].expected, module(x), rtol=1e-5)


def test_what_is_shared_has_the_source_and_no_path(epsilon, tmp_path):
    module, x, model = epsilon
    secrets = [str(Path(__file__).parent).encode(), b"site-packages"]
    assert all(secret in model.SerializeToString() for secret in secrets)
    report = diff(model, x, module)
    folder = report.first.reproduce(tmp_path / "bug")
    loaded = onnxdbg.load(report.save(tmp_path / "report.onnxdbg"))
    assert (loaded.first.source, loaded.first.cause) == (report.first.source, report.first.cause)
    assert json.loads(json.dumps(report.to_dict()))["findings"][0]["source"]["module"] == "middle"
    contents = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not [secret for secret in secrets for content in contents if secret in content]
    assert not onnx.load(folder / "model.onnx").graph.node[-1].metadata_props
    text = (folder / "report.md").read_text("utf-8")
    assert all(
        part in text for part in ("exported by PyTorch", "add_0_rule", "+ 1e-8)", "reproduces the fault")
    )
    assert subprocess.run([sys.executable, "reproduce.py"], cwd=folder, capture_output=True).returncode == 1


class Token(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 8, 8))

    def forward(self, x):
        return torch.cat([self.token.expand(len(x), -1, -1, -1), x], 1)[:, 1:]


@pytest.mark.parametrize(
    ("middle", "guilty"),
    [
        (Token(), ["Expand"]),
        (Call(lambda x: x + torch.arange(len(x), dtype=x.dtype).view(-1, 1, 1, 1)), ["Constant"]),
        (Call(lambda x: (x.view(len(x), 4, -1) @ torch.ones(64, 64)).view_as(x)), ["Reshape"]),
        (Call(lambda x: x.view(len(x), 4, 8, 8).relu().exp()), ["Reshape"]),
    ],
)
def test_a_frozen_size_names_the_node_that_holds_it(middle, guilty):
    module = Network(middle)
    model = export(module, image(), dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    assert diff(model, image(), module).ok
    assert [f.op_types for f in diff(model, torch.randn(4, 4, 8, 8), module).findings] == [guilty]


def test_an_export_that_fails_only_as_a_whole_is_no_match():
    module, x = Network(), image()
    model = export(module, x, dynamo=False)
    inner = model.graph.node[0].output[0]
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(inner, onnx.TensorProto.INT32, None))
    assert [finding.kind for finding in diff(model, x, module).findings] == ["error"]


@pytest.mark.parametrize(
    ("operator", "remark"), [("Tanh", "may be onnxruntime's"), ("Sin", "check it again")]
)
def test_one_fault_is_not_charged_to_the_export_and_the_target(operator, remark):
    def target(model, feeds):
        import onnxruntime

        for node in model.graph.node:
            node.op_type = operator if node.op_type == "Sigmoid" else node.op_type
        return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)

    module, x = Network(), image()
    model = export(module, x, dynamo=False)
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"
    (finding,) = diff(model, x, module, target).findings
    assert finding.op_types == ["Sigmoid"] and remark in finding.message


def test_an_exported_program_is_a_reference_that_names_the_node():
    module, x = Network(DivisorOverride()), image()
    program = torch.export.export(module, (x,))
    (finding,) = diff(export(program), {"x": x}, program).findings
    assert (finding.op_types, finding.source.line) == (
        ["AveragePool"],
        line_of(DivisorOverride, "avg_pool2d"),
    )
