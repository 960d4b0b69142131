"""Real networks against their PyTorch modules: correct exports, planted exporter faults, and PyTorch's own check.

Needs onnxdbg[torch] and transformers 5, in an environment without the `lab` extra:
python -m benchmarks.pytorch [resnet18] [smollm2]
"""

import sys
import time

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.onnx.verification import verify_onnx_program
from transformers import AutoModelForCausalLM

import onnxdbg
from benchmarks.export_models import ResNet18

LEAST_SPEED_UP, LEAST_COVERAGE = 5, 0.9


class DroppedEpsilon(nn.Module):
    def forward(self, x):
        rows = x * (x.mean(dim=-1, keepdim=True) > x.mean())
        return rows / (rows.norm(dim=-1, keepdim=True) + 1e-8)


class DivisorOverride(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, 3, stride=1, padding=1, divisor_override=1)


class LogSigmoid(nn.Module):
    def forward(self, x):
        return F.logsigmoid(x - 125) + 125


FAULTS = {DroppedEpsilon: "1e-8", DivisorOverride: "divisor_override", LogSigmoid: "logsigmoid"}


class Logits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        self.model = AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=2, dtype=torch.float32)

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def resnet18() -> tuple[nn.Module, tuple, str]:
    """The module, its arguments, and a submodule in its middle."""
    module = ResNet18()
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return module, (torch.randn(1, 3, 224, 224),), "layer2.1"


def smollm2() -> tuple[nn.Module, tuple, str]:
    mask = torch.ones(2, 16).long()
    mask[1, 11:] = 0
    return Logits(), (torch.randint(1000, (2, 16)), mask), "model.model.layers.0.mlp"


def timed(function, *args, **keywords):
    began = time.perf_counter()
    return function(*args, **keywords), time.perf_counter() - began


def correct(name: str, module: nn.Module, args: tuple) -> bool:
    program = torch.onnx.export(module.eval(), args, dynamo=True, verbose=False)
    report, ours = timed(onnxdbg.diff, program, args, reference=module, progress=False)
    _, theirs = timed(verify_onnx_program, program, args, compare_intermediates=True)
    paired = sum(any(tensor.own_error is not None for tensor in step.outputs) for step in report.steps)
    print(
        f"{name}: {report.status}, coverage {report.coverage:.2f}, {paired} of {len(report.steps)} nodes paired; "
        f"{ours:.1f} s against {theirs:.1f} s for verify_onnx_program ({theirs / ours:.1f}x)",
        flush=True,
    )
    return report.ok and report.coverage >= LEAST_COVERAGE and theirs >= LEAST_SPEED_UP * ours


def planted(name: str, module: nn.Module, args: tuple, middle: str, fault: type) -> bool:
    original = module.get_submodule(middle)
    module.set_submodule(middle, nn.Sequential(original, fault()))
    program = torch.onnx.export(module.eval(), args, dynamo=True, verbose=False)
    report, seconds = timed(onnxdbg.diff, program, args, reference=module, progress=False)
    module.set_submodule(middle, original)
    print(f"{name} with {fault.__name__}: {len(report.findings)} finding in {seconds:.1f} s", flush=True)
    for finding in report.findings:
        print(f"  {finding.source}\n  {finding.cause}")
    sources = [finding.source for finding in report.findings]
    return [(each.module, FAULTS[fault] in each.code) for each in sources] == [(f"{middle}.1", True)]


if __name__ == "__main__":
    met = []
    for make in (resnet18, smollm2):
        if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(0)
            module, args, middle = make()
            met.append(correct(make.__name__, module, args))
            met += [planted(make.__name__, module, args, middle, fault) for fault in FAULTS]
    sys.exit(not all(met))
