"""Correct exports match, in every form that a module and its inputs take."""

import copy
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from exporting import Call, Network, diff, export, image
from torch import nn

from onnxdbg import OnnxdbgError

both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "legacy"])


def paired(report):
    return [step for step in report.steps if any(tensor.own_error is not None for tensor in step.outputs)]


def test_an_onnx_program_is_checked_node_by_node():
    module, x = Network(), image()
    report = diff(torch.onnx.export(module, (x,), dynamo=True, verbose=False), x, module)
    assert (report.status, report.coverage, report.notes) == ("match", 1, [])
    assert paired(report) == report.steps


def assigned(x):
    y = torch.empty_like(x)
    y[0] = x[1]
    y[1] = y[0] * 2
    y[..., ::2] += 1
    return y


AWKWARD = [
    assigned,
    lambda x: x * 100,
    lambda x: (x * 100).softmax(-1),  # the optimisers share its product with the one above
    lambda x: F.hardswish(x) * x,  # decomposed into a product, on a line that has one of its own
    lambda x: torch.cat([x[..., 4:], -x[..., :4]], -1) * torch.cat([x[..., :4], x[..., 4:]], -1),
    lambda x: x.relu().topk(6)[1].float(),  # ties
    lambda x: F.layer_norm(x + 1000, (8,)),
    lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min).softmax(-1),
    lambda x: x + torch.randn_like(x),
]


@both_exporters
def test_awkward_operations_raise_no_alarm(dynamo):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Conv2d(4, 4, 1), nn.Tanh()
            self.branches = nn.ModuleList(map(Call, AWKWARD))
            self.attention, self.lstm = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.LSTM(8, 8)

        def forward(self, x):
            y = self.first(x)
            return [self.last(branch(y)) for branch in self.branches], self.lstm(self.attention(y[0]))

    module, x = Branches().eval(), image()
    report = diff(export(module, x, dynamo=dynamo), x, module)
    assert (report.status, report.coverage) == ("match", 1), report
    assert {"TopK", "RandomNormalLike"} & {s.op_type for s in report.steps if s.verdict == "tolerated"}


def test_ties_are_free_on_a_target_too_and_hide_no_fault_after_them():
    module, x = Network(Call(lambda x: x.relu().topk(6)[1].float())), image()
    model = export(module, x, dynamo=False)
    report = diff(model, x, module, "ort")
    assert report.ok and any("Among equal values" in note for note in report.notes)
    [node for node in model.graph.node if node.op_type == "Relu"][-1].op_type = "Sigmoid"
    (finding,) = diff(model, x, module).findings
    assert "Sigmoid" in finding.op_types


def test_a_wrong_index_is_not_taken_for_a_tie():
    module, x = Network(Call(lambda x: x.topk(6)[1].float())), image()
    model = export(module, x, dynamo=False)
    node = next(node for node in model.graph.node if node.op_type == "TopK")
    next(attribute for attribute in node.attribute if attribute.name == "largest").i = 0
    assert [finding.op_types for finding in diff(model, x, module).findings] == [["TopK"]]


def test_a_tensor_with_another_meaning_under_its_old_name_is_no_fault():
    module, x = Network(Call(lambda x: (x * 2).exp() * 3)), image()
    model = export(module, x)
    two, three = (t for t in model.graph.initializer if not t.dims and t.data_type == onnx.TensorProto.FLOAT)
    exp = next(node for node in model.graph.node if node.op_type == "Exp")
    # The factor of 2 moves into the node after it.
    exp.op_type, base = "Pow", onnx.numpy_helper.from_array(np.float32(np.e**2), "base")
    exp.input.insert(0, "base")
    model.graph.initializer.append(base)
    two.CopyFrom(onnx.numpy_helper.from_array(np.float32(1), two.name))
    assert diff(model, x, module).ok
    three.CopyFrom(onnx.numpy_helper.from_array(np.float32(4), three.name))
    assert [finding.op_types for finding in diff(model, x, module).findings] == [["Mul"]]


@dataclass
class Scores:
    best: torch.Tensor
    rest: dict


torch.export.register_dataclass(Scores, serialized_type_name="Scores")


class Keywords(nn.Module):
    def forward(self, x, pair, flip=False, *, scale):
        x.mul_(scale)
        y = x.flip(0) if flip else x
        return Scores(y - pair[0], {"sum": (y + pair[1], None), "index": y.argmax(-1)})


def test_inputs_by_position_and_keyword_and_nested_outputs():
    module, (x, a, b, scale) = Keywords().eval(), torch.randn(4, 2, 3)
    model = export(module, x.clone(), (a, b), True, kwargs={"scale": scale})
    before = x.clone()
    for inputs in (
        (x, (a, b), True, {"scale": scale}),
        {"scale": scale.numpy(), "flip": True, "pair": (a, b.requires_grad_()), "x": x},
    ):
        assert diff(model, inputs, module).ok
    assert torch.equal(x, before)
    assert not diff(model, (x, (a, b), False, {"scale": scale}), module).ok


def test_inputs_under_the_names_of_the_export_from_a_file_or_generated(tmp_path):
    module, x = Network(), image()
    model = export(module, x, dynamo=False, input_names=["pixels"])
    np.savez(tmp_path / "inputs.npz", pixels=x.numpy())
    for inputs in ({"pixels": x}, [x], x.double().numpy(), tmp_path / "inputs.npz", None):
        assert diff(model, inputs, module).ok


def test_the_module_is_left_as_it_was():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(()))
            self.drop, self.calls, self.seen = nn.Dropout(), 0, []

        def forward(self, x):
            self.steps += 1
            self.calls += 1
            self.seen.append(torch.rand(1))
            self.cache = x
            return self.drop(x)

    module, x = Network(Stateful()), image()
    model = export(copy.deepcopy(module), x, dynamo=False)
    module.train()
    state, seed = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    report = diff(model, x, module)
    assert report.ok
    assert any("training mode" in note for note in report.notes)
    assert all(each.training for each in module.modules())
    assert all(torch.equal(value, state[name]) for name, value in module.state_dict().items())
    assert (module.middle.calls, module.middle.seen, hasattr(module.middle, "cache")) == (0, [], False)
    assert torch.equal(seed, torch.get_rng_state())
    assert module(x).requires_grad


def test_half_precision():
    module, x = Network().half(), image().half()
    assert diff(export(module, x, dynamo=False), x, module).ok


def test_control_flow_is_compared_at_the_boundaries_of_modules():
    class Choice(nn.Module):
        def forward(self, x):
            return torch.cond(x.mean() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,))

    module, x = Network(Choice()), image()
    report = diff(export(module, x), x, module)
    assert report.ok
    assert "If" in [step.op_type for step in paired(report)]
    assert module(x).shape == (2, 3)  # what torch.cond compiles still works


def test_a_module_that_cannot_be_watched_is_compared_at_the_boundaries_of_modules():
    class Picky(nn.Module):
        def forward(self, x):
            assert not torch.is_inference_mode_enabled()
            return F.avg_pool2d(x, 2, divisor_override=1)

    module, x = Network(Picky()), image()
    report = diff(export(module, x, dynamo=False), x, module)
    assert [(f.op_types, f.source.module) for f in report.findings] == [(["AveragePool"], "middle")]


@pytest.mark.parametrize(
    ("inputs", "module", "message"),
    [
        ({"y": image()}, Network(), "do not fit forward"),
        (image(), Call(lambda x: x.view(7)), "PyTorch module fails on these inputs: RuntimeError"),
        (image(), Call(lambda x: (x, x)), "returns 2 tensors, but the ONNX model has 1"),
        ((image(), image()), nn.CosineSimilarity(), "neither names nor positions"),
    ],
)
def test_a_module_or_inputs_that_do_not_fit_are_refused(inputs, module, message):
    with pytest.raises(OnnxdbgError, match=message):
        diff(export(Network(), image(), dynamo=False), inputs, module)


CAPTURES = {
    "script": lambda module, x: torch.jit.script(module),
    "trace": lambda module, x: torch.jit.trace(module, x, check_trace=False),
    "program": lambda module, x: torch.export.export(module, (x,)),
}


def state_of(reference):
    state = reference.state_dict
    return {name: value.clone() for name, value in (state() if callable(state) else state).items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_captured_program_is_a_reference(capture):
    module, x = Network(), image()
    model, reference = export(module, x, dynamo=False), CAPTURES[capture](module, x)
    assert diff(model, x, reference).ok and diff(model, {"x": x}, reference).ok
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"
    assert diff(model, x, reference).status == "diverged"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_program_captured_in_training_mode_blames_no_export_and_is_left_as_it_was(capture):
    module, x = Network(), image()
    model = export(module, x, dynamo=False)
    reference = CAPTURES[capture](module.train(), x)
    before = state_of(reference)
    if capture == "script":  # the only one that can still leave that mode
        assert diff(model, x, reference).ok and reference.training
    else:
        with pytest.raises(OnnxdbgError, match="training mode"):
            diff(model, x, reference)
    assert all(torch.equal(value, before[name]) for name, value in state_of(reference).items())


def test_an_exported_program_takes_its_arguments_in_either_way():
    class Scaled(nn.Module):
        def forward(self, x, shift, scale):
            return (x - shift) * scale

    x, shift, scale = torch.randn(3, 2)
    program = torch.export.export(Scaled().eval(), (x,), {"scale": scale, "shift": shift})
    model = export(program)
    assert diff(model, {"shift": shift, "x": x, "scale": scale}, program).ok
    assert diff(model, (x, {"shift": shift, "scale": scale}), program).ok


@both_exporters
def test_inputs_whose_names_differ_only_in_case(dynamo):
    class Cased(nn.Module):
        def forward(self, X, x):
            return X - 2 * x

    module, (a, b) = Cased().eval(), torch.randn(2, 3)
    model = export(module, a, b, dynamo=dynamo, input_names=["X", "x"])
    assert diff(model, (a, b), module).ok and diff(model, {"x": b, "X": a}, module).ok


def test_the_disk_limit_is_not_taken_for_a_failure_of_the_module(monkeypatch):
    module, x = Network(), image()
    model = export(module, x, dynamo=False)
    monkeypatch.setenv("ONNXDBG_MAX_DISK_GB", str(3 * x.nbytes / 2**30))
    with pytest.raises(OnnxdbgError, match=r"^This comparison needs.*ONNXDBG_MAX_DISK_GB"):
        diff(model, x, module)
