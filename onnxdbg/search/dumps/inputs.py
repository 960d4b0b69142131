"""The inputs that a dump was made with."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.store import numpy_dtype
from onnxdbg.engine.session import Session
from onnxdbg.graph.load import load_model
from onnxdbg.inputs.signature import signature
from onnxdbg.inputs.tensor_files import read_raw
from onnxdbg.search.dumps.files import entries
from onnxdbg.search.dumps.names import pair
from onnxdbg.targets import Recorded


def dumped_inputs(session: Session, source: Any, dump: Recorded) -> dict[str, Any]:
    """The model's inputs as the dump has them, for when none are given: generated ones would not be the device's."""
    graph = load_model(source, session.workspace.path, []).proto.graph
    paired, declared = pair(entries(Path(dump.path)), graph, dump.names), signature(graph)
    if missing := [value.name for value in declared if value.name not in paired and not value.has_default]:
        raise OnnxdbgError(
            f"The dump {dump.path} lacks the input {missing[0]!r}, so it cannot be replayed. "
            "Give the inputs that it was made with, as inputs= or --inputs."
        )
    found = {}
    for value in (value for value in declared if not value.has_default):
        entry, dims = paired[value.name], value.dims or ()
        layout = dump.layout.get(value.name) or dump.layout.get("*", "")
        is_moved = layout.endswith("C") and len(layout) == len(dims)
        held = numpy_dtype(dump.narrows.get(value.dtype.name, value.dtype.name))
        as_dumped = replace(value, dtype=held, dims=(dims[0], *dims[2:], dims[1]) if is_moved else value.dims)
        array = entry.read() if entry.read else read_raw(entry.raw or Path(), as_dumped)
        found[value.name] = array.transpose(0, -1, *range(1, len(dims) - 1)) if is_moved else array
    return found
