"""Export published models for `benchmarks.published`: ResNet-18 and distilgpt2 with dynamic axes, and four
other architectures with fixed sizes, each also in float16 and with its inputs beside it.

    python benchmarks/export_models.py FOLDER [NAME ...]
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["USE_HUB_KERNELS"] = "0"  # which ONNX cannot express

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.float16 import convert_float_to_float16
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM


class Block(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)]
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Laid out as timm's weights are named, so that neither timm nor torchvision is needed."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.relu, self.pool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        for at, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
            layer = nn.Sequential(Block(before, after, after // before), Block(after, after, 1))
            self.add_module(f"layer{at}", layer)
        self.mean, self.flatten, self.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for child in self.children():
            x = child(x)
        return x


class Logits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(
            "distilbert/distilgpt2", attn_implementation="eager"
        )

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def export(model: nn.Module, path: Path, inputs: dict[str, torch.Tensor], axes: dict[int, str]) -> None:
    torch.onnx.export(
        model.eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["logits"],
        dynamic_axes=dict.fromkeys(inputs, axes),
        opset_version=17,
        dynamo=False,
    )


class Hidden(nn.Module):
    """The last hidden state of a model, or of its encoder."""

    def __init__(self, repository: str, names: list[str], encoder: bool = False) -> None:
        super().__init__()
        model = AutoModel.from_pretrained(repository, attn_implementation="eager")
        model.config.use_cache = False
        self.model, self.names = model.encoder if encoder else model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


def export_both(
    folder: Path, name: str, repository: str, encoder: bool = False, **inputs: torch.Tensor
) -> None:
    export(Hidden(repository, list(inputs), encoder), folder / f"{name}.onnx", inputs, {})
    half = convert_float_to_float16(onnx.load(folder / f"{name}.onnx"), keep_io_types=True)
    onnx.save(half, folder / f"{name}-float16.onnx")
    np.savez(folder / f"{name}.npz", **{key: value.numpy() for key, value in inputs.items()})


def resnet18(folder: Path) -> None:
    resnet = ResNet18()
    resnet.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    export(resnet, folder / "resnet18.onnx", {"image": torch.zeros(2, 3, 224, 224)}, {0: "batch"})


def distilgpt2(folder: Path) -> None:
    tokens = {"input_ids": torch.ones(2, 7).long(), "attention_mask": torch.ones(2, 7).long()}
    export(Logits(), folder / "distilgpt2.onnx", tokens, {0: "batch", 1: "sequence"})


def dinov2(folder: Path) -> None:
    export_both(folder, "dinov2", "facebook/dinov2-small", pixel_values=torch.randn(1, 3, 112, 112))


def t5(folder: Path) -> None:
    ids, start = torch.tensor([[13959, 1566, 12, 2968, 10, 4073, 1, 0]]), torch.tensor([[0, 644, 4598]])
    export_both(
        folder,
        "t5",
        "google-t5/t5-small",
        input_ids=ids,
        attention_mask=(ids > 0).long(),
        decoder_input_ids=start,
    )


def whisper(folder: Path) -> None:
    export_both(folder, "whisper", "openai/whisper-tiny", True, input_features=torch.randn(1, 80, 3000) / 2)


def wav2vec2(folder: Path) -> None:
    export_both(folder, "wav2vec2", "facebook/wav2vec2-base-960h", input_values=torch.randn(1, 8000))


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    destination.mkdir(parents=True, exist_ok=True)
    for job in (resnet18, distilgpt2, dinov2, t5, whisper, wav2vec2):
        if job.__name__ in sys.argv[2:] or not sys.argv[2:]:
            torch.manual_seed(0)
            job(destination)
