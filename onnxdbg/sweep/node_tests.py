"""ONNX's own node tests. Making them takes seconds, so each onnx release's are cached as protobufs."""

from __future__ import annotations

import difflib
import functools
import io
import os
import subprocess
import sys
import warnings
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.worker.environments import cache_folder


@dataclass(frozen=True, eq=False)
class NodeTest:
    name: str
    model: onnx.ModelProto
    inputs: dict[str, Any]
    outputs: list[Any]

    @property
    def node(self) -> onnx.NodeProto:
        return self.model.graph.node[0]


def operator(name: str) -> str:
    """The operator's name as ONNX spells it."""
    known = {schema.name.lower(): schema.name for schema in onnx.defs.get_all_schemas()}
    if isinstance(name, str) and name.lower() in known:
        return known[name.lower()]
    close = [known[match] for match in difflib.get_close_matches(str(name).lower(), known, n=3)]
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise OnnxdbgError(f"onnx {onnx.__version__} has no operator named {name!r}.{hint}")


def node_tests(ops: Iterable[str] | None = None) -> list[NodeTest]:
    """The tests of these operators, or of all, without the `_expanded` copies, which test other operators."""
    archive = _archive()
    wanted = None if ops is None else set(ops)
    folders: dict[str, list[str]] = {}
    for member in archive.namelist():
        if wanted is None or member.partition("/")[0] in wanted:
            folders.setdefault(member.rpartition("/")[0], []).append(member)
    tests = []
    for folder, (first, *rest) in sorted(folders.items()):
        model = onnx.ModelProto.FromString(archive.read(first))
        values = [numpy_helper.to_optional(onnx.OptionalProto.FromString(archive.read(m))) for m in rest]
        inputs = {info.name: value for info, value in zip(model.graph.input, values, strict=False)}
        tests.append(NodeTest(folder.partition("/")[2], model, inputs, values[len(inputs) :]))
    return tests


@functools.cache
def _archive() -> zipfile.ZipFile:
    path = cache_folder() / f"node-tests-{onnx.__version__}.zip"
    with suppress(OSError, zipfile.BadZipFile):
        return zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    # In a child, because collecting reseeds numpy's global generator and works once in a process.
    home = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({home!r}); import {__name__} as tests; tests._collect()"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, stdin=subprocess.DEVNULL)
    if child.returncode:
        cause = child.stderr.decode("utf-8", "replace").strip().rpartition("\n")[2]
        raise OnnxdbgError(f"onnx {onnx.__version__} could not make its node tests ({cause}). Reinstall it.")
    with suppress(OSError):  # without a cache it is only slower
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(child.stdout)
        unfinished.replace(path)
    return zipfile.ZipFile(io.BytesIO(child.stdout))


def _collect() -> None:
    from onnx.backend.test.case.node import collect_testcases

    output, sys.stdout = sys.stdout.buffer, sys.stderr
    warnings.simplefilter("ignore")
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for test in collect_testcases(None):
            if "_expanded" in test.name or not test.model or not test.data_sets:
                continue
            folder = f"{test.model.graph.node[0].op_type}/{test.name}"
            archive.writestr(f"{folder}/model", test.model.SerializeToString())
            inputs, outputs = test.data_sets[0]
            for number, value in enumerate([*inputs, *outputs]):
                archive.writestr(f"{folder}/{number}", _as_proto(value).SerializeToString())
    output.write(packed.getvalue())


def _as_proto(value: Any) -> onnx.OptionalProto:
    """An optional can hold every kind of value."""
    if isinstance(value, onnx.TensorProto):
        return onnx.OptionalProto(elem_type=onnx.OptionalProto.TENSOR, tensor_value=value)
    if isinstance(value, list):
        return numpy_helper.from_optional([np.asarray(item) for item in value])
    return numpy_helper.from_optional(None if value is None else np.asarray(value))
