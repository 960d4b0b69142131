"""Inputs as JSON: nested lists by name, or the encoded arrays of Polygraphy's --save-inputs."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.inputs.input_list import find_listed
from onnxdbg.inputs.signature import Input
from onnxdbg.inputs.tensor_files import TENSOR_SUFFIXES, load_numpy, read_file

EXAMPLE = 'Write an object by name, such as {"x": [[1, 2], [3, 4]]}, or a list of them for several samples.'


def read_json(path: Path, declared: Sequence[Input]) -> list[Any]:
    try:
        data = json.loads(read_file(path), object_pairs_hook=lambda pairs: _read_object(pairs, path))
    except (ValueError, RecursionError) as error:
        raise OnnxdbgError(f"{path} is not valid JSON: {error}. {EXAMPLE}") from None
    samples = data if isinstance(data, list) and data and all(isinstance(d, dict) for d in data) else [data]
    if isinstance(samples[0], dict):
        return [_with_paths(sample, path, declared) for sample in samples]
    fed = [value for value in declared if not value.has_default]
    if len(fed) != 1:
        raise OnnxdbgError(
            f"{path} does not name its values, and the model takes {len(fed)} inputs. {EXAMPLE}"
        )
    return [_with_paths({fed[0].name: data}, path, declared)]


def _read_object(pairs: list[tuple[str, Any]], path: Path) -> Any:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise OnnxdbgError(f"{path} gives {name!r} twice in one object. {EXAMPLE}")
        members[name] = value
    kind = members.get("polygraphy_class")
    if kind is None:
        return members
    if kind == "Tensor":
        raise OnnxdbgError(
            f"{path} holds PyTorch tensors as pickles, which are never loaded. Have Polygraphy save numpy arrays."
        )
    if kind != "ndarray" or not isinstance(members.get("array"), str):
        raise OnnxdbgError(
            f"{path} holds Polygraphy's {kind!s:.40}, not inputs. Pass the file from --save-inputs."
        )
    # Early releases wrote the bytes as Latin-1, and wrapped each array in an .npz archive.
    text = members["array"]
    data = text.encode("latin-1") if text.startswith(("PK\x03", "\x93")) else base64.b64decode(text)
    loaded = load_numpy(io.BytesIO(data), str(path))
    return next(iter(loaded.values()), None) if isinstance(loaded, dict) else loaded


def _with_paths(sample: dict[str, Any], path: Path, declared: Sequence[Input]) -> dict[str, Any]:
    """A file's name stands for its tensor, unless the input takes text."""
    for value in declared:
        item = sample.get(value.name)
        if value.dtype == object or item is None:
            continue
        if isinstance(item, str) and item.lower().endswith(TENSOR_SUFFIXES):
            try:
                sample[value.name] = find_listed(item, path.parent)
            except OnnxdbgError as error:
                raise OnnxdbgError(f"{value.name!r} in {path}: {error}") from None
        elif strays := _not_numbers(item):
            raise OnnxdbgError(
                f"{value.name!r} in {path} holds {json.dumps(strays[0], default=str)[:60]} where a number belongs. "
                "Write nested lists of numbers, without quotes."
            )
    return sample


def _not_numbers(item: Any) -> list[Any]:
    if isinstance(item, list):
        return [stray for each in item if not isinstance(each, (int, float)) for stray in _not_numbers(each)]
    return [item] if item is None or isinstance(item, (str, dict)) else []
