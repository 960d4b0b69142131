"""Export two layers of SmolLM2 with `dynamo=True` and a KV cache, for `benchmarks.repair`.

Needs torch, transformers and onnxscript:  python benchmarks/export_smollm2.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, DynamicCache

LAYERS = 2
CACHE = [f"{kind}_{layer}" for layer in range(LAYERS) for kind in ("key", "value")]


class Decoder(torch.nn.Module):
    """One step of decoding, with the cache as plain tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            num_hidden_layers=LAYERS,
            dtype=torch.float32,
            use_kernels=False,
        )

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, past: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(input_ids=input_ids, attention_mask=attention_mask, past_key_values=cache)
        return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    tokens, mask = torch.tensor([[504, 1743, 3560], [1780, 5154, 314]]), torch.ones(2, 8).long()
    past = [torch.randn(2, 3, 5, 64) for _ in CACHE]
    names = ["input_ids", "attention_mask", *(f"past_{name}" for name in CACHE)]
    torch.onnx.export(
        Decoder().eval(),
        (tokens, mask, past),
        folder / "smollm2.onnx",
        input_names=names,
        output_names=["logits", *(f"present_{name}" for name in CACHE)],
        dynamic_shapes=(
            {0: "batch", 1: "new"},
            {0: "batch", 1: "total"},
            [{0: "batch", 2: "past"}] * len(CACHE),
        ),
        dynamo=True,
    )
    arrays = {name: value.numpy() for name, value in zip(names, (tokens, mask, *past), strict=True)}
    np.savez(folder / "smollm2.npz", **arrays)
