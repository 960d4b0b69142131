"""From a file or folder of inputs to samples.

A sample is a dict by name, a list in graph order or one value. A value that is a Path is read later, once it is
known which input it is for.
"""

from __future__ import annotations

import base64
import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import some
from onnxdbg.base.writing import expand
from onnxdbg.inputs.signature import Input, input_called
from onnxdbg.inputs.tensor_files import (
    FORMS,
    RAW_SUFFIXES,
    TENSOR_SUFFIXES,
    load_numpy,
    read_file,
    read_numpy,
    read_proto,
)

INPUT_LIST = "input_list.txt"

_LIST_ENTRY = re.compile(r"""(?:(?P<name>\S+?)\s*:=\s*)?(?:"(?P<quoted>[^"]*)"|(?P<bare>\S+))""")

JSON_EXAMPLE = (
    'Write an object by name, such as {"x": [[1, 2], [3, 4]]}, or a list of them for several samples.'
)


def read_samples(path: Path, declared: Sequence[Input], notes: list[str]) -> Iterable[Any]:
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises on a name that is too long)
        return _read_folder(path, declared, notes)
    suffix = path.suffix.lower()
    if suffix == ".pb":
        return [_read_protos([path], declared, notes)]
    if suffix == ".json":
        return _read_json(path, declared)
    if suffix in (".txt", ".list"):
        return _read_input_list(path, declared)
    if suffix in RAW_SUFFIXES:
        return [path]
    arrays = read_numpy(path)
    if isinstance(arrays, dict) and arrays and not any(value.name in arrays for value in declared):
        unnamed = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
        return [list(arrays.values()) if unnamed else arrays]
    return [arrays]


def _read_each(paths: Sequence[Path], declared: Sequence[Input], notes: list[str]) -> Iterable[Any]:
    if len(paths) == 1:
        return read_samples(paths[0], declared, notes)
    return (sample for path in paths for sample in read_samples(path, declared, notes))


def _read_folder(folder: Path, declared: Sequence[Input], notes: list[str]) -> Iterable[Any]:
    if data_sets := _numbered(folder.glob("test_data_set_*"), r"test_data_set_(\d+)"):
        return _read_each(data_sets, declared, notes)
    if protos := _numbered(folder.glob("input_*.pb"), r"input_(\d+)\.pb"):
        return [_read_protos(protos, declared, notes)]
    if (folder / INPUT_LIST).is_file():
        return _read_input_list(folder / INPUT_LIST, declared)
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
        return _read_each(each, declared, notes)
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


def _read_input_list(path: Path, declared: Sequence[Input]) -> list[Any]:
    """As Qualcomm's tools take it: a line for each sample, with `name:=path` or a path for each input."""
    try:
        text = read_file(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise OnnxdbgError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    samples = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith(("#", "%")):  # these two name the outputs to write
            try:
                samples.append(_read_line(line, path.parent, declared))
            except OnnxdbgError as error:
                raise OnnxdbgError(f"Line {number} of {path}: {error}") from None
    if not samples:
        raise OnnxdbgError(f"{path} lists no file. Write a line such as `x:=x.raw` for each sample.")
    return samples


def _read_line(line: str, folder: Path, declared: Sequence[Input]) -> Any:
    entries = [
        (match["name"], match["quoted"] or match["bare"] or "") for match in _LIST_ENTRY.finditer(line)
    ]
    names = [name for name, _ in entries if name]
    files = [_find_listed(written, folder) for _, written in entries]
    if not names:
        return files
    if len(names) < len(entries):
        raise OnnxdbgError("some files have a name and some have none. Write each as `name:=path`.")
    names = [input_called(name, declared) or name for name in names]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise OnnxdbgError(f"{repeated!r} is given twice. Put each sample on a line of its own.")
    return dict(zip(names, files, strict=True))


def _find_listed(written: str, folder: Path) -> Path:
    """A file that another names: beside that one or, as Qualcomm's tools have it, from the current folder."""
    named = expand(written.replace("\\", "/"))
    found = [path for path in (folder / named, named) if os.path.isfile(path)]  # noqa: PTH113 (pathlib may raise)
    if not found:
        raise OnnxdbgError(
            f"there is no file {written[:300]!r} in {folder.absolute()} or in the current folder. "
            "Correct the path, and put it in double quotes if it has a space."
        )
    if not found[0].samefile(found[-1]):
        raise OnnxdbgError(
            f"{written!r} could be {found[0].absolute()} or {found[-1].absolute()}. "
            f"Run onnxdbg in {folder.absolute()}, or write the whole path."
        )
    return found[0]


def _read_json(path: Path, declared: Sequence[Input]) -> list[Any]:
    """Nested lists by name, or the encoded arrays of Polygraphy's --save-inputs."""
    try:
        data = json.loads(read_file(path), object_pairs_hook=lambda pairs: _read_object(pairs, path))
    except (ValueError, RecursionError) as error:
        raise OnnxdbgError(f"{path} is not valid JSON: {error}. {JSON_EXAMPLE}") from None
    samples = data if isinstance(data, list) and data and all(isinstance(d, dict) for d in data) else [data]
    if isinstance(samples[0], dict):
        return [_with_paths(sample, path, declared) for sample in samples]
    fed = [value for value in declared if not value.has_default]
    if len(fed) != 1:
        raise OnnxdbgError(
            f"{path} does not name its values, and the model takes {len(fed)} inputs. {JSON_EXAMPLE}"
        )
    return [_with_paths({fed[0].name: data}, path, declared)]


def _read_object(pairs: list[tuple[str, Any]], path: Path) -> Any:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise OnnxdbgError(f"{path} gives {name!r} twice in one object. {JSON_EXAMPLE}")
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
                sample[value.name] = _find_listed(item, path.parent)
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
