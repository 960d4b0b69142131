"""What was accepted: the small file that users commit, and how it is made from any earlier result."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import type_text
from onnxdbg.base.records import Result
from onnxdbg.base.status import WRONG_OUTPUT
from onnxdbg.base.writing import FileKind, PathLike, expand, writing, written
from onnxdbg.gate.pairing import FINGERPRINT, Places
from onnxdbg.present.data import FORMAT, to_dict
from onnxdbg.present.redaction import Redactor

Baseline = Mapping[str, Any]
ACCEPTED = FileKind(
    "accepted file", "known.json", lambda file: re.match(rb'\{\s*"format": \d', file.read(40)) is not None
)
LONGEST_MESSAGE = 200
_TEXT = (str, type(None))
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
# A key `str` stands for any name.
_ACCEPTED = {
    "target": {"name": str, "version": str},
    "findings": [{**_FINDING, "error": _NUMBER, "type": _TEXT}],
    "unchecked": {str: str},
    "outputs": {str: {"dtype": _TEXT, "errors": [_NUMBER]}},
    "by_part": bool,
    "final_error": _NUMBER,
    "status": str,
    "all_nan": [str],
    "calls": int,
    "help": (list, type(None)),
    "fingerprints": {str: FINGERPRINT},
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
    """`accept` is an accepted file, a report or its JSON, as a path, as data or as text."""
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
    if command == "diff" and isinstance(data, Mapping) and "fingerprints" in data:
        if wrong := [key for key, layout in _ACCEPTED.items() if not _fits(data, {key: layout})]:
            raise OnnxdbgError(
                f'In the accepted file {label}, "{wrong[0]}" is missing or is not as it was written. '
                "Undo that edit, or write the file again with --write-accepted."
            )
        return data
    if not _fits(data, _LAYOUTS[command]) or (command == "conformance" and "faults" in data):
        saved = ", or a file from --save or report.save()" if command == "diff" else ""
        raise OnnxdbgError(
            f"{label} is not a whole result of `onnxdbg {command}`. "
            f"To accept an earlier run, pass what `onnxdbg {command} --write-accepted PATH` wrote{saved}."
        )
    return summarize(data) if command == "diff" else data


def summarize(report: Mapping[str, Any], places: Places | None = None) -> Baseline:
    """All that the gate needs of a report's `to_dict()`. That of an earlier release has fewer members."""
    steps, errors = report["steps"], report.get("output_errors") or {}
    tensors = {t["name"]: t for t in (*report["outputs"], *(t for step in steps for t in step["outputs"]))}
    findings = [_summarize_finding(each, tensors.get(each["tensor"], {})) for each in report["findings"]]
    unchecked = {step["node"]: step.get("reason", "") for step in steps if step["verdict"] == "unchecked"}
    named = {*unchecked, *(node for finding in findings for node in finding["nodes"])}
    places = places or (Places(steps) if named else None)
    return {
        "format": FORMAT,
        "target": {"name": report["target"]["name"], "version": report["target"].get("version", "")},
        "findings": findings,
        "unchecked": unchecked,
        "outputs": {
            t["name"]: {
                "dtype": t["actual_dtype"],
                "errors": list(map(_rounded, errors.get(t["name"]) or [_whole_error(t)])),
            }
            for t in report["outputs"]
        },
        "by_part": bool(errors),  # else each error is that of the whole output, on one sample
        "final_error": _rounded(report.get("final_error")),
        "status": report["status"],
        "all_nan": report.get("all_nan", []),
        "calls": len(report.get("calls") or ()),
        "help": report.get("help"),  # None where an earlier release did not record it
        "fingerprints": {
            s["node"]: places.fingerprint(s["node"]) for s in steps if places and s["node"] in named
        },
    }


def write_baseline(result: Any, path: PathLike, reads: Iterable[PathLike] = ()) -> Path:
    """For a report or a sweep. Each thing that is accepted has a line of its own, for a code review."""
    data, lines = result.to_dict(), []
    if isinstance(result, Result):  # the file goes into a repository
        redactor = Redactor(result)
        for record, key in (
            *((f, "message") for f in data["findings"]),
            *((s, "reason") for s in data["steps"]),
        ):
            record[key] = redactor.text(record[key])
    for key, value in (summarize(data) if isinstance(result, Result) else _summarize_sweep(data)).items():
        text = _json(value)
        if value and key != "target" and isinstance(value, (dict, list)):
            items = [f"{_json(k)}: {_json(value[k])}" if isinstance(value, dict) else _json(k) for k in value]
            text = text[0] + ",".join(f"\n    {item}" for item in items) + f"\n  {text[-1]}"
        lines.append(f"  {_json(key)}: {text}")
    with writing(path, ACCEPTED, reads) as file:
        size = file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())
    return written(path, "the accepted file", "names, errors and messages, and no tensor.", size)


def _json(value: Any) -> str:
    return json.dumps(value, allow_nan=False)


def _summarize_finding(finding: Mapping[str, Any], tensor: Mapping[str, Any]) -> dict[str, Any]:
    """With its size, and the type that the target gave where that is the fault."""
    kind, message = finding["kind"], finding["message"].partition("\n")[0][:LONGEST_MESSAGE]
    error = tensor.get("error") if tensor.get("own_error") is None else tensor["own_error"]
    if counted := kind == "nonfinite" and re.search(r"in ([\d,]+) of the elements", message):
        error = int(counted[1].replace(",", ""))
    given = {"dtype": None, "shape": tensor.get("actual_shape")}
    return {
        **{key: finding[key] for key in ("kind", "nodes", "op_types", "tensor")},
        "error": _rounded(error) if kind in WRONG_OUTPUT else None,
        "type": type_text(tensor.get("actual_dtype"), given[kind]) if kind in given else None,
        "message": message,
    }


def _summarize_sweep(sweep: Mapping[str, Any]) -> dict[str, Any]:
    """What fails, and one case more for each target, and each probed operator, to show that it was tried."""
    is_probe = sweep.get("faults") is not None
    first = {(c["target"]["label"], is_probe and c["op_type"]): c for c in reversed(sweep["cases"])}
    # The faults of a probe stand for its cases that fail.
    left_out = ("match", "skipped", *(("wrong", "crashed", "refused") if is_probe else ()))
    kept = [c for c in sweep["cases"] if c["outcome"] not in left_out or any(c is f for f in first.values())]
    return {
        "format": FORMAT,
        **_pick({**sweep, "cases": kept}, _LAYOUTS["probe" if is_probe else "conformance"]),
    }


def _pick(data: Any, layout: Any) -> Any:
    if isinstance(layout, dict):
        return {key: _pick(data[key], inner) for key, inner in layout.items()}
    return [_pick(item, layout[0]) for item in data] if isinstance(layout, list) else data


def _whole_error(tensor: Mapping[str, Any]) -> Any:
    """NaN if the target gave no value, and infinite if it gave one that cannot be laid over the right one."""
    return "nan" if tensor["actual_dtype"] is None else "inf" if tensor["error"] is None else tensor["error"]


def _rounded(error: Any) -> Any:
    return float(f"{error:.3g}") if isinstance(error, float) else error


def _read_file(accept: str | os.PathLike[str]) -> Any:
    path = expand(accept)
    try:
        with path.open("rb") as file:
            start = file.read(2)
            content = start if start == b"PK" else start + file.read()
    except (OSError, ValueError) as error:
        raise OnnxdbgError(
            f"Cannot read the accepted report {path}: {getattr(error, 'strerror', error)}. "
            "Check the path, or write one first with --write-accepted."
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
            f"{label} is neither a saved report nor JSON ({error}). Write it with --write-accepted."
        ) from None


def _fits(data: Any, layout: Any) -> bool:
    if isinstance(layout, re.Pattern):
        return isinstance(data, str) and layout.fullmatch(data) is not None
    if isinstance(layout, dict) and str in layout:
        return isinstance(data, Mapping) and all(_fits(item, layout[str]) for item in data.values())
    if isinstance(layout, dict):
        return isinstance(data, Mapping) and all(k in data and _fits(data[k], v) for k, v in layout.items())
    if isinstance(layout, list):
        return isinstance(data, list) and all(_fits(item, layout[0]) for item in data)
    if layout is _NUMBER and isinstance(data, str):
        return data in ("nan", "inf")
    return isinstance(data, layout)
