"""Reading the earlier result that `accept` names, as the JSON data of `to_dict()`."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.writing import expand
from onnxdbg.present.data import FORMAT, to_dict

Baseline = Mapping[str, Any]
_NUMBER = (int, float, str, type(None))  # "nan" and "inf" are strings
_TENSOR = {
    "name": str,
    "expected_dtype": (str, type(None)),
    "actual_dtype": (str, type(None)),
    "error": _NUMBER,
}
_FINDING = {"nodes": [str], "op_types": [str], "kind": str, "tensor": (str, type(None)), "message": str}
_STEP = {
    "node": str,
    "op_type": str,
    "verdict": str,
    "inputs": [str],
    "outputs": [_TENSOR],
    "attributes": dict,
}
_TARGET = {"name": str, "label": str}
_CASE = {
    "name": str,
    "op_type": str,
    "outcome": str,
    "reason": str,
    "target": _TARGET,
    "findings": [_FINDING],
}
_FAULT = {"finding": _FINDING, "trigger": [str], "minimal": bool, "target": _TARGET}
# The members that the gate reads, by the command that writes them.
_LAYOUTS: dict[str, dict[str, Any]] = {
    "diff": {
        "status": str,
        "target": {"name": str},
        "findings": [_FINDING],
        "steps": [_STEP],
        "outputs": [_TENSOR],
    },
    "conformance": {"cases": [_CASE]},
    "probe": {"cases": [_CASE], "faults": [_FAULT]},
}


def read_baseline(accept: Any, command: str) -> Baseline | None:
    """`accept` is a report, its JSON as data or as text, or the path of a saved report or of that JSON."""
    if accept is None:
        return None
    label, data = "accept", accept
    if isinstance(accept, str) and accept.lstrip().startswith("{"):
        data = _parse(accept, label)
    elif isinstance(accept, (str, os.PathLike)):
        label = str(accept)
        data = _read_file(accept)
    data = data.to_dict() if hasattr(data, "to_dict") else data
    if isinstance(data, Mapping) and isinstance(data.get("format"), int) and data["format"] > FORMAT:
        raise OnnxdbgError(f"{label} has format {data['format']}, which needs a newer onnxdbg. Upgrade it.")
    if not _fits(data, _LAYOUTS[command]) or (command == "conformance" and "faults" in data):
        saved = ", or a file from --save or report.save()" if command == "diff" else ""
        raise OnnxdbgError(
            f"{label} is not a whole result of `onnxdbg {command}`. "
            f"To accept an earlier run, pass what `onnxdbg {command} --json` printed{saved}."
        )
    return data


def _read_file(accept: str | os.PathLike[str]) -> Any:
    path = expand(accept)
    try:
        with path.open("rb") as file:
            start = file.read(2)
            content = start if start == b"PK" else start + file.read()
    except (OSError, ValueError) as error:
        raise OnnxdbgError(
            f"Cannot read the accepted report {path}: {getattr(error, 'strerror', error)}. "
            "Check the path, or write one first with --json."
        ) from None
    if start == b"PK":
        from onnxdbg.present.saved import load

        return to_dict(load(path))
    if not content:
        raise OnnxdbgError(
            f"The accepted report {path} is empty. Did `>` write to it? Use another name for the output."
        )
    return _parse(content, str(path))


def _parse(text: str | bytes, label: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OnnxdbgError(
            f"{label} is neither a saved report nor JSON ({error}). Write it with --json."
        ) from None


def _fits(data: Any, layout: Any) -> bool:
    if isinstance(layout, dict):
        return isinstance(data, Mapping) and all(k in data and _fits(data[k], v) for k, v in layout.items())
    if isinstance(layout, list):
        return isinstance(data, list) and all(_fits(item, layout[0]) for item in data)
    if layout is _NUMBER and isinstance(data, str):
        return data in ("nan", "inf")
    return isinstance(data, layout)
