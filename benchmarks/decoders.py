"""Published models in a loop of 32 calls. It exits with 1 if one does not do what it should.

    optimum-cli export onnx --no-post-process --model openai/whisper-tiny FOLDER/whisper-tiny
    optimum-cli export onnx --no-post-process --model HuggingFaceTB/SmolLM2-135M-Instruct FOLDER/smollm2
    pip download --no-deps silero-vad==6.3 && unzip -j silero_vad-6.3*.whl '*.onnx' -d FOLDER/silero
    python benchmarks/export_smollm2.py FOLDER
    python -m benchmarks.decoders FOLDER [MODEL:TARGET ...] [repair]

Optimum pins an older transformers, so install `optimum-onnx` in an environment of its own.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import onnxdbg
from benchmarks.models import Feeds

CALLS = 32
PROMPT = [504, 3575, 282, 4649, 314]  # "The capital of France is"
TARGETS = {
    "ort": onnxdbg.targets.ORT(),
    "openvino": onnxdbg.targets.OpenVINO("CPU", {"INFERENCE_PRECISION_HINT": "f32"}),
}
# Generates from one compiled module, with nothing but TVM. The arguments are the model, its inputs and a count.
GENERATE = """
import json, sys
import numpy as np, onnx, tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

model, feeds, tokens = onnx.load(sys.argv[1]), dict(np.load(sys.argv[2])), []
module = relax.transform.DecomposeOpsForInference()(from_onnx(model))
main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
ids, mask, *cache = (feeds[value.name] for value in model.graph.input)
for _ in range(int(sys.argv[3])):
    logits, *cache = (one.numpy() for one in main(*map(tvm.runtime.tensor, (ids, mask, *cache))))
    ids, mask = logits[:, -1:].argmax(-1), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    tokens.append(int(ids[0, 0]))
print(json.dumps(tokens))
"""


def smollm2(folder: Path) -> tuple[Path, Feeds]:
    ids = np.array([PROMPT])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    empty = np.zeros((1, 3, 0, 64), np.float32)
    cache = {f"past_key_values.{layer}.{kind}": empty for layer in range(30) for kind in ("key", "value")}
    return folder / "smollm2/model.onnx", feeds | cache


def whisper(folder: Path) -> tuple[Path, Feeds]:
    """The cache is what the first decoder leaves after the start tokens. It is kept beside the model."""
    import onnxruntime

    path = folder / "whisper-tiny/decoder_with_past_model.onnx"
    if not path.with_suffix(".npz").exists():
        encoder, first = (
            onnxruntime.InferenceSession(path.with_name(f"{name}_model.onnx"))
            for name in ("encoder", "decoder")
        )
        features = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32) / 2
        (hidden,) = encoder.run(None, {"input_features": features})
        start = np.array([[50258, 50259, 50359, 50363]])
        logits, *cache = first.run(None, {"input_ids": start, "encoder_hidden_states": hidden})
        names = [value.name.replace("present", "past_key_values") for value in first.get_outputs()[1:]]
        np.savez(
            path.with_suffix(".npz"),
            input_ids=logits[:, -1:].argmax(-1),
            **dict(zip(names, cache, strict=True)),
        )
    return path, dict(np.load(path.with_suffix(".npz")))


def silero(folder: Path) -> tuple[Path, list[Feeds]]:
    """A stream of chunks: a tone that swells and fades, in noise."""
    at = np.arange(CALLS * 576) / 16000
    sound = np.sin(2 * np.pi * 180 * at) * np.sin(2 * np.pi * 2 * at) / 3
    sound += np.random.default_rng(0).standard_normal(at.size) / 50
    chunks = [{"input": chunk} for chunk in sound.astype(np.float32).reshape(CALLS, 1, 576)]
    chunks[0] |= {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    return folder / "silero/silero_vad.onnx", chunks


def matches(folder: Path, name: str, target: str) -> bool:
    report = onnxdbg.diff(*MODELS[name](folder), TARGETS[target], feedback=True, budget=None, progress=False)
    print(report)
    return report.ok and len(report.calls) == CALLS


def repair_generates(folder: Path) -> bool:
    """Two layers of SmolLM2 on TVM. A repair that is not `repaired` must say so; one that is must generate."""
    inputs = folder / "smollm2.npz"
    repair = onnxdbg.repair(folder / "smollm2.onnx", inputs, "tvm", feedback=True, progress=False)
    print(repair)
    if repair.status != "repaired":
        return repair.status == "partial"
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(repair.model, path := Path(scratch, "repaired.onnx"))
        printed = subprocess.check_output(
            [sys.executable, "-c", GENERATE, path, inputs, str(CALLS)], text=True
        )
    return json.loads(printed.splitlines()[-1]) == [call.expected_token for call in repair.report.calls]


MODELS = {model.__name__: model for model in (silero, whisper, smollm2)}

if __name__ == "__main__":
    missed, root = 0, Path(sys.argv[1])
    for job in sys.argv[2:] or [*(f"{name}:{target}" for name in MODELS for target in TARGETS), "repair"]:
        began = time.perf_counter()
        is_met = repair_generates(root) if job == "repair" else matches(root, *job.split(":"))
        print(
            f"== {job}: {'met' if is_met else 'NOT MET'} in {time.perf_counter() - began:.0f} s\n", flush=True
        )
        missed += not is_met
    sys.exit(bool(missed))
