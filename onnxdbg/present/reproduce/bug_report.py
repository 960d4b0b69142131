"""report.md, ready to paste into a converter's tracker. Text from the model appears only as code."""

from __future__ import annotations

import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxdbg.base.records import Case, Finding, Result
from onnxdbg.graph.model import all_tensors, walk
from onnxdbg.inputs.signature import type_text
from onnxdbg.present.reproduce.data_set import DataSet
from onnxdbg.present.reproduce.script import Trial

MOST_CHARACTERS = 4000
MOST_ITEMS = 16
PHRASES = {
    "dtype": "wrong dtype",
    "shape": "wrong shape",
    "nonfinite": "NaN or infinity",
    "values": "wrong values",
    "unsupported": "not supported",
    "error": "an exception",
    "crash": "a crash",
    "timeout": "a hang",
}
RUNS = {
    "untouched": "As seen in the whole model:",
    "exposed": "As seen in the whole model, with its inner tensors made outputs:",
    "isolated": "As seen when cut out of the model and given the reference's inputs:",
}
SPECS = {
    "": "https://onnx.ai/onnx/operators/onnx__{}.html",
    "ai.onnx": "https://onnx.ai/onnx/operators/onnx__{}.html",
    "ai.onnx.ml": "https://onnx.ai/onnx/operators/onnx_aionnxml_{}.html",
    "com.microsoft": "https://github.com/microsoft/onnxruntime/blob/main/docs/ContribOperators.md#com.microsoft.{}",
}


def title(about: Result, finding: Finding, case: Case | None = None) -> str:
    operators = " + ".join(dict.fromkeys(finding.op_types))
    where = f"on {about.target.name} {about.target.version}".strip()
    if case and _is_of_export(about, case):
        where = f"as exported by PyTorch {about.reference.version}"
    return f"{operators[:120] or 'A model'} {where}: {PHRASES.get(finding.kind, finding.kind)}"


def _is_of_export(about: Result, case: Case) -> bool:
    return about.reference.name == "pytorch" and "torch" in case.versions


def bug_report(
    about: Result, finding: Finding, case: Case, model: onnx.ModelProto, data: DataSet, trial: Trial | None
) -> str:
    def scrubbed(text: str) -> str:
        return _block(_without_local_paths(text, case.python))

    nodes = ", ".join(
        f"{_code(n)} ({_code(o)})" for n, o in zip(finding.nodes, finding.op_types, strict=False)
    )
    output = f", output {_code(finding.tensor)}" if finding.tensor else ""
    reference = _plain(f"{about.reference.name} {about.reference.version}".strip())
    if about.reference.name == "pytorch" and not _is_of_export(about, case):
        reference = "onnxruntime with its optimiser off"  # a target is judged against the export
    sections = [
        f"# {_plain(title(about, finding, case))}",
        f"At {nodes or 'no node in particular'}{output}:",
        scrubbed(finding.message),
        *_spec_links(finding, model),
        *(["## Cause", scrubbed(str(finding.cause))] if finding.cause else []),
        *(["## Source in PyTorch", scrubbed(str(finding.source))] if finding.source else []),
        "## To reproduce",
        "Run `python reproduce.py` in this folder. " + _verdict(finding, trial),
        "## Model",
        _block(_model_text(model)),
    ]
    if case.converted:
        rewritten = _model_text(onnx.ModelProto.FromString(case.converted))
        sections += [
            "It was rewritten as `converted.onnx`, which is what the script runs:",
            _block(rewritten),
        ]
    sections += [
        "## Inputs",
        _block(_values_text(data.inputs)) if data.inputs else "None: the graph holds only constants.",
        "## Expected",
        f"From {reference}:",
        _block(_values_text(data.outputs)),
        "## Actual",
        *_actual(about, finding, trial, case),
        "## Versions",
        "\n".join(f"- {_code(name)} {_code(version)}" for name, version in case.versions.items())
        + f"\n- precision: {_plain(about.target.precision)}",
    ]
    return "\n\n".join(sections) + "\n"


def _verdict(finding: Finding, trial: Trial | None) -> str:
    if trial is None:
        return (
            "**The script has not been run**: this case comes from a saved report. "
            "Its converter code comes from that file too, so read it first."
        )
    if trial.status not in (0, 1) or (trial.status == 1 and not trial.kinds):
        return "**The script could not run the converter when it was tried**, so this case is not confirmed."
    if finding.kind not in PHRASES:
        found = "do find a fault" if trial.status else "pass"
        return (
            f"**The script does not confirm this finding**, which comes from the inspector "
            f"{_code(finding.kind)}: it has only the built-in checks, and those {found}."
        )
    if trial.status == 0:
        return (
            "**The fault did not show when the script was run.** "
            "It may come and go, or need something that this case lacks."
        )
    if finding.kind.replace("unsupported", "error") not in trial.kinds:
        seen = PHRASES.get(trial.kinds[0], "another fault")
        return f"The script was run, and **fails in another way** than in the whole model: {seen}."
    return "The script was run with the versions below, and it reproduces the fault (exit status 1)."


def _actual(about: Result, finding: Finding, trial: Trial | None, case: Case) -> list[str]:
    if trial and trial.printed:
        return ["The script printed:", _block(_without_local_paths(trial.printed, case.python))]
    lines, seen = [finding.message.partition("\n")[0]], "As seen during the search:"
    for tensor in (tensor for step in about.steps for tensor in step.outputs):
        if tensor.name == finding.tensor and (actual := tensor.actual) is not None:
            lines.append(_values_text({tensor.name: actual}))
            seen = RUNS.get(tensor.run or "", seen)
    return [seen, _block(_without_local_paths("\n".join(lines), case.python))]


def _spec_links(finding: Finding, model: onnx.ModelProto) -> list[str]:
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    local = {(function.domain, function.name) for function in model.functions}
    links = {}
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for node in walk(nodes):
            known = node.domain in SPECS and (node.domain, node.op_type) not in local
            if known and node.op_type in finding.op_types and re.fullmatch(r"[A-Za-z0-9]+", node.op_type):
                link = f"[{node.op_type}]({SPECS[node.domain].format(node.op_type)})"
                links[link] = f"{link}, opset {opsets[node.domain]}" if node.domain in opsets else link
    return [f"Specification: {'; '.join(links.values())}."] if links else []


def _model_text(model: onnx.ModelProto) -> str:
    shown = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    shown.graph.CopyFrom(model.graph)
    shown.functions.extend(model.functions)
    shown.graph.ClearField("value_info")
    for tensor in all_tensors(shown):
        if np.prod(tensor.dims) > MOST_ITEMS:
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    try:
        return onnx.printer.to_text(shown)
    except (RuntimeError, ValueError):  # such as an attribute whose bytes are not text
        return "\n".join(f"{list(n.output)} = {n.op_type}{list(n.input)}" for n in model.graph.node)


def _values_text(values: dict[str, Any]) -> str:
    return "\n".join(f"{name!r}: {_value_text(value)}" for name, value in values.items())


def _value_text(value: Any) -> str:
    if value is None:
        return "an empty optional"
    if isinstance(value, list):
        return f"a sequence of {len(value)}" + "".join(f"\n  {_value_text(item)}" for item in value[:4])
    items = ", ".join(str(item)[:40] for item in value.ravel()[:MOST_ITEMS])
    return f"{type_text(value.dtype, value.shape)} = {items}{', ...' * (value.size > MOST_ITEMS)}"


def _without_local_paths(text: str, python: str | None) -> str:
    """By their roots, since a node's name often looks like a path too."""
    text = re.sub(r"(?:[A-Za-z]:)?[\\/][^\s'\"]*[\\/](?:site|dist)-packages[\\/]", "", text)
    roots = {Path.home(), Path.cwd(), Path(tempfile.gettempdir()), Path(sys.prefix), Path(sys.base_prefix)}
    roots |= {Path(python).parent.parent} if python else set()
    starts = [re.escape(str(root)) for root in roots if len(root.parts) > 1]
    starts += [r"/(?:home|Users)/[^\s/]+", r"[A-Za-z]:\\Users\\[^\s\\]+"]
    longest_first = "|".join(sorted(starts, key=len, reverse=True))
    return re.sub(rf"(?<![\w/])(?:{longest_first})(?:(?:[\\/][^\s'\"]*)?[\\/]|(?![\w.-]))", "", text)


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _printable(text: str, keep: str = "") -> str:
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def _code(text: str) -> str:
    text = _printable(text[:200])
    fence, space = _fence(text, 1), " " * ("`" in text or not text)
    return f"{fence}{space}{text}{space}{fence}"


def _block(text: str) -> str:
    text = _printable(text.strip()[:MOST_CHARACTERS], "\n\t") + "\n..." * (len(text) > MOST_CHARACTERS)
    return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"


def _plain(text: str) -> str:
    """Ordinary words as they are, and anything else as code."""
    return (
        text
        if re.fullmatch(r"(?:[A-Za-z0-9 +,-]|: |(?<=\d)\.|(?<=[a-z0-9])_(?=[a-z0-9]))*", text)
        else _code(text)
    )
