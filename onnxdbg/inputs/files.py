"""From a file or folder of inputs to samples.

A sample is a dict by name, a list in graph order or one value. A value that is a Path is read later, once it is
known which input it is for.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import some
from onnxdbg.inputs.input_list import read_input_list
from onnxdbg.inputs.json_files import read_json
from onnxdbg.inputs.signature import Input, input_called
from onnxdbg.inputs.tensor_files import FORMS, RAW_SUFFIXES, TENSOR_SUFFIXES, read_numpy, read_proto

INPUT_LIST = "input_list.txt"


def read_samples(path: Path, declared: Sequence[Input], notes: list[str]) -> list[Any]:
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises on a name that is too long)
        return _read_folder(path, declared, notes)
    suffix = path.suffix.lower()
    if suffix == ".pb":
        return [_read_protos([path], declared, notes)]
    if suffix == ".json":
        return read_json(path, declared)
    if suffix in (".txt", ".list"):
        return read_input_list(path, declared)
    if suffix in RAW_SUFFIXES:
        return [path]
    arrays = read_numpy(path)
    if isinstance(arrays, dict) and arrays and not any(value.name in arrays for value in declared):
        unnamed = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
        return [list(arrays.values()) if unnamed else arrays]
    return [arrays]


def _read_folder(folder: Path, declared: Sequence[Input], notes: list[str]) -> list[Any]:
    if data_sets := _numbered(folder.glob("test_data_set_*"), r"test_data_set_(\d+)"):
        return [sample for each in data_sets for sample in read_samples(each, declared, notes)]
    if protos := _numbered(folder.glob("input_*.pb"), r"input_(\d+)\.pb"):
        return [_read_protos(protos, declared, notes)]
    if (folder / INPUT_LIST).is_file():
        return read_input_list(folder / INPUT_LIST, declared)
    fed = [value for value in declared if not value.has_default]
    files = sorted((path for path in folder.glob("[!.]*") if path.is_file()), key=_natural_order)
    tensors = [path for path in files if path.suffix.lower() in TENSOR_SUFFIXES]
    if any(input_called(path.stem, declared) for path in tensors):
        return [_by_file_name(tensors, declared)]
    if not fed:
        return [{}]
    if len(fed) > 1 and len(numbered := _numbered(tensors, r"input_?(\d+)\.\w+")) == len(fed):
        notes.append(f"{some([path.name for path in numbered])} were fed in the order of the model's inputs.")
        return [numbered]
    whole = [path for path in files if path.suffix.lower() == ".npz" or re.fullmatch(r"\d+\.json", path.name)]
    if each := whole or (tensors if len(fed) == 1 else []):
        notes.append(f"Each of these files was read as a sample: {some([path.name for path in each])}.")
        return [sample for path in each for sample in read_samples(path, declared, notes)]
    if tensors:
        raise OnnxdbgError(
            f"No file in {folder} is named after an input. It has {some([path.name for path in tensors])}, and "
            f"the model takes {some([repr(value.name) for value in fed])}. Rename the files."
        )
    raise OnnxdbgError(f"The folder {folder} has no input_0.pb, and no file named after an input. {FORMS}")


def _by_file_name(files: Sequence[Path], declared: Sequence[Input]) -> dict[str, Path]:
    sample: dict[str, Path] = {}
    for path in files:
        name = input_called(path.stem, declared)
        if (first := sample.setdefault(name or path.name, path)) != path:
            raise OnnxdbgError(
                f"Both {first} and {path.name} are named after the input {name!r}. Keep one of them."
            )
    return sample


def _numbered(paths: Iterable[Path], pattern: str) -> list[Path]:
    found = {int(match[1]): path for path in paths if (match := re.fullmatch(pattern, path.name))}
    return [found[number] for number in sorted(found)]


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def _read_protos(files: Sequence[Path], declared: Sequence[Input], notes: list[str]) -> dict[str, Any]:
    """By the names in the files, and by position where that contradicts none of them."""
    fed = [value for value in declared if not value.has_default]
    slots = fed if len(files) <= len(fed) else declared
    if len(files) > len(slots):
        raise OnnxdbgError(
            f"{files[0].parent} has {len(files)} inputs, but the model takes {len(fed)}. Check the folder."
        )
    names, values = zip(*map(read_proto, files, slots), strict=True)
    inputs = {value.name for value in declared}
    known = [name for name in names if name in inputs]
    unclaimed = [slot.name for slot in slots if slot.name not in known]
    in_place = all(name == slot.name or name not in inputs for name, slot in zip(names, slots, strict=False))
    if len(set(known)) < len(known) or not (in_place or len(known) == len(names) or len(unclaimed) == 1):
        raise OnnxdbgError(
            f"The tensors in {files[0].parent} are named {list(names)}, and the model takes "
            f"{[slot.name for slot in slots]}, so neither names nor positions pair them. "
            "Rename the tensors, or pass a dict of paths by name."
        )
    sample = {}
    for file, name, value in zip(files, names, values, strict=True):
        taken = name if name in inputs else unclaimed.pop(0)
        if taken != name and (name or not in_place):
            notes.append(
                f"{file.name} is named {name!r}, which is no input of the model. It was fed to {taken!r}."
            )
        sample[taken] = value
    return sample
