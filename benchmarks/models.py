"""Published models with realistic inputs."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from onnxdbg.worker.environments import cache_folder

Feeds = dict[str, np.ndarray]
EXPORTED = Path("models")  # where the jobs of `python -m benchmarks` look for what has to be exported
SENTENCES = ("The converted model gives other answers than the original one.", "Which node is at fault?")


def minilm(batch: int = 2) -> tuple[Path, Feeds]:
    from tokenizers import Tokenizer

    repository = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()
    encoded = tokenizer.encode_batch(list(SENTENCES[:batch]))
    longest = max(sum(e.attention_mask) for e in encoded)
    columns = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {
        name: np.array([getattr(e, key) for e in encoded], np.int64)[:, :longest]
        for name, key in columns.items()
    }
    return Path(hf_hub_download(repository, "onnx/model.onnx")), feeds


def piper() -> tuple[Path, Feeds]:
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    scales = np.array([0.667, 1.0, 0.8], np.float32)
    return Path(path), {"input": phonemes, "input_lengths": np.array([phonemes.shape[1]]), "scales": scales}


def kokoro() -> tuple[Path, Feeds]:
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    style = (0.1 * np.random.default_rng(0).standard_normal((1, 256))).astype(np.float32)
    tokens = np.array([[0, 50, 83, 54, 156, 57, 135, 0]])
    return Path(path), {"input_ids": tokens, "style": style, "speed": np.ones(1, np.float32)}


def from_package(release: str, path: str) -> Path:
    """A model that its makers ship in their Python package."""
    if not (folder := cache_folder() / "models" / release).exists():
        install = [
            sys.executable,
            "-m",
            "uv",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--target",
            folder,
            release,
        ]
        subprocess.run(install, check=True)
    return folder / path


def magika() -> tuple[Path, Feeds]:
    text = np.frombuffer((" ".join(SENTENCES) * 30).encode()[:2048], np.uint8)
    path = from_package("magika==1.0.3", "magika/models/standard_v3_3/model.onnx")
    return path, {"bytes": text.astype(np.int32)[None]}


def silero() -> tuple[Path, Feeds]:
    sound = np.random.default_rng(0).standard_normal((1, 576), np.float32) / 10
    path = from_package("silero-vad==6.3", "silero_vad/data/silero_vad_16k_op15.onnx")
    return path, {"input": sound, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}


def resnet18(folder: Path) -> tuple[Path, Feeds]:
    image = np.random.default_rng(0).standard_normal((2, 3, 224, 224)).astype(np.float32)
    return folder / "resnet18.onnx", {"image": image}


def distilgpt2(folder: Path) -> tuple[Path, Feeds]:
    tokens = np.array([[464, 11513, 2746, 3607, 584, 7429, 13], [13828, 10139, 318, 379, 8046, 30, 50256]])
    return folder / "distilgpt2.onnx", {
        "input_ids": tokens,
        "attention_mask": (tokens != 50256).astype(np.int64),
    }


def exported(folder: Path, name: str) -> tuple[Path, Feeds]:
    return folder / f"{name}.onnx", dict(np.load(folder / f"{name.removesuffix('-float16')}.npz"))


def by_name(name: str, folder: Path) -> tuple[Path, Feeds]:
    """`folder` holds what the export scripts wrote. The name minilm1 is MiniLM at batch 1."""
    loaders = {
        "minilm": minilm,
        "minilm1": partial(minilm, batch=1),
        "magika": magika,
        "silero": silero,
        "piper": piper,
        "kokoro": kokoro,
        "resnet18": partial(resnet18, folder),
        "distilgpt2": partial(distilgpt2, folder),
    }
    return loaders.get(name, partial(exported, folder, name))()
