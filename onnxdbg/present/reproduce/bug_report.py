"""report.md, ready to paste into a converter's tracker. Text from the model appears only as code."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxdbg.base.records import Case, Finding, Result
from onnxdbg.base.status import FAILURES
from onnxdbg.graph.model import all_nodes, all_tensors, walk
from onnxdbg.inputs.signature import type_text
from onnxdbg.present.redaction import Redactor
from onnxdbg.present.reproduce.folder import FOLDER, DataSet
from onnxdbg.present.reproduce.script import Trial
from onnxdbg.worker.code import local_path, plain_source

MOST_CHARACTERS = 4000
MOST_CODE_CHARACTERS = 30_000  # a tracker takes about 65,000 in all
MOST_ITEMS, MOST_INLINE_ITEMS = 16, 64
LONGEST_ERROR = 140  # in the title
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
    redactor = Redactor(replace(about, findings=[finding]))

    def scrubbed(text: str) -> str:
        return _block(redactor.without_paths(text))

    nodes = ", ".join(
        f"{_code(n)} ({_code(o)})" for n, o in zip(finding.nodes, finding.op_types, strict=False)
    )
    output = f", output {_code(finding.tensor)}" if finding.tensor else ""
    output += f", in call {finding.sample} of a loop" * finding.in_loop
    reference = _plain(f"{about.reference.name} {about.reference.version}".strip())
    if about.reference.name == "pytorch" and not _is_of_export(about, case):
        reference = "onnxruntime with its optimiser off"  # a target is judged against the export
    sections = [
        f"# {_heading(about, finding, case, redactor)}",
        f"At {nodes or 'no node in particular'}{output}:",
        scrubbed(finding.message),
        *_spec_links(finding, model),
        *(["## Cause", scrubbed(str(finding.cause))] if finding.cause else []),
        *(["## Source in PyTorch", scrubbed(str(finding.source))] if finding.source else []),
        "## To reproduce",
        "Run `python reproduce.py` in this folder. " + _verdict(finding, trial),
        *([_in_a_browser(case)] if case.page else []),
        *_code_inline(case, data, redactor),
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
        *_fixed_shapes(about, case, data),
        "## Expected",
        f"From {reference}:",
        _block(_values_text(data.outputs)),
        "## Actual",
        *_actual(about, finding, trial, scrubbed),
        *(["## Traceback", scrubbed(_ends(trial.traceback))] if trial and trial.traceback else []),
        "## Versions",
        "\n".join(f"- {_code(name)} {_code(version)}" for name, version in case.versions.items())
        + f"\n- precision: {_plain(about.target.precision)}",
    ]
    return "\n\n".join(sections) + "\n"


def _heading(about: Result, finding: Finding, case: Case, redactor: Redactor) -> str:
    """With the converter's own error, which is what others search a tracker for."""
    heading = _plain(title(about, finding, case))
    if finding.kind not in FAILURES or finding.kind == "timeout":
        return heading
    first = redactor.text(finding.message.partition("\n")[0])
    error = re.search(r"\b\w*(?:Error|Exception|Fail\w*|Implemented|Argument|Graph): .*|\bSIG[A-Z]+\b", first)
    return f"{heading}: {_code(textwrap.shorten(error[0] if error else first, LONGEST_ERROR, placeholder=' ...'))}"


def _in_a_browser(case: Case) -> str:
    install = _code(
        f"npm install --prefix . onnxruntime-web@{case.versions.get('onnxruntime-web', 'latest')}"
    )
    return (
        f"`index.html` shows the same in a browser: run {install} and `python -m http.server --bind 127.0.0.1` "
        "in this folder, and open the address."
    )


def _code_inline(case: Case, data: DataSet, redactor: Redactor) -> list[str]:
    """The converter's calls. A small case is written out in full, so that the report needs no attachment."""
    if len(case.code) > MOST_CODE_CHARACTERS:
        return []
    file = "converted.onnx" if case.converted else "model.onnx"
    model, feeds = _model_source(case.converted or case.model), _feeds_source(data.inputs)
    lead = "Or run this, which needs no file:" if model and feeds else "In short, it does this:"
    from_files = (
        f'tensors = [onnx.load_tensor(f"{FOLDER}/input_{{at}}.pb") for at in range({len(data.inputs)})]\n'
        "feeds = {tensor.name: onnx.numpy_helper.to_array(tensor).copy() for tensor in tensors}"
    )
    calls = [model or f'model = onnx.load("{file}")', feeds or from_files, "print(run(model, feeds))"]
    usage = "\n".join(["import numpy as np", "import onnx", "", *calls])
    lookup = plain_source(local_path)  # its paths are the same on every machine, and it needs them
    converter = lookup.join(map(redactor.without_paths, case.code.split(lookup)))
    code = f"{converter.strip()}\n\n\n{'' if data.containers else usage}"
    return [lead, _block(code, "python", len(code))]


def _model_source(serialized: bytes) -> str | None:
    """None where the model is long, or where its text would read back as another one."""
    if len(serialized) > MOST_CHARACTERS:
        return None
    model = onnx.ModelProto.FromString(serialized)
    try:
        text = onnx.printer.to_text(model)
        again = onnx.parser.parse_model(text)
    except (RuntimeError, ValueError, onnx.parser.ParseError):
        return None
    same = onnx.printer.to_text(again) == text and _constants(again) == _constants(model)
    is_plain = text.isascii() and '"""' not in text and "\\" not in text
    return f'model = onnx.parser.parse_model("""\n{text}\n""")' if same and is_plain else None


def _constants(model: onnx.ModelProto) -> list[Any]:
    floats = [(a.f, list(a.floats)) for node in all_nodes(model) for a in node.attribute]
    return [floats, *(onnx.numpy_helper.to_array(tensor).tobytes() for tensor in all_tensors(model))]


def _feeds_source(inputs: dict[str, Any]) -> str | None:
    def is_literal(value: Any) -> bool:
        is_small = isinstance(value, np.ndarray) and 0 < value.size <= MOST_INLINE_ITEMS
        return (
            is_small
            and value.dtype.kind in "biuf"
            and value.dtype.isbuiltin == 1
            and np.isfinite(value).all()
        )

    if not all(map(is_literal, inputs.values())):
        return None
    lines = [f"    {name!a}: np.array({x.tolist()}, {x.dtype.name!r}),\n" for name, x in inputs.items()]
    return f"feeds = {{\n{''.join(lines)}}}"


def _fixed_shapes(about: Result, case: Case, data: DataSet) -> list[str]:
    """Sizes that the user's model or the case leaves open. A fault may show only with them fixed, or at these."""
    fed = {tensor.name: tensor.expected_shape for tensor in about.inputs}
    own = {name: np.shape(value) for name, value in data.inputs.items() if isinstance(value, np.ndarray)}
    in_case, in_model = _open_shapes(case.converted or case.model, own), _open_shapes(about.model_graph, fed)
    sections = []
    if in_case:
        fixes = re.search(r"\bfix_shapes\(|\bshape_dict=", case.code)
        how = "The code fixes them before it converts" if fixes else "They stay open, and are fed"
        sections += [f"The case has open sizes. {how}:", _block(in_case)]
    if in_model and in_model != in_case:
        sections += ["Its sizes come from a run of the whole model, with these fixed:", _block(in_model)]
    return ["## Shapes", *sections] if sections else []


def _open_shapes(serialized: bytes, shapes: Mapping[str, Any]) -> str:
    lines = []
    for value in onnx.ModelProto.FromString(serialized).graph.input:
        dims = value.type.tensor_type.shape.dim
        if shapes.get(value.name) is not None and not all(dim.HasField("dim_value") for dim in dims):
            declared = ",".join(
                str(d.dim_value) if d.HasField("dim_value") else d.dim_param or "?" for d in dims
            )
            lines.append(f"{value.name!r}: [{declared}] as [{','.join(map(str, shapes[value.name]))}]")
    return "\n".join(lines)


def _ends(traceback: str) -> str:
    """The error is on its last lines."""
    half = MOST_CHARACTERS // 2 - 10
    lines = traceback if len(traceback) <= 2 * half else f"{traceback[:half]}\0{traceback[-half:]}"
    return re.sub(r".*\0.*", "...", lines)


def _verdict(finding: Finding, trial: Trial | None) -> str:
    if trial is None:
        return (
            "**The script has not been run**: this case comes from a saved report. "
            "Its converter code comes from that file too, so read it first."
        )
    if trial.lacks.startswith(("NOT RUN: fill in", "NOT RUN: put your own")):
        return "**The script lacks a value that may be private**, so this case is not confirmed. See what it printed."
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


def _actual(
    about: Result, finding: Finding, trial: Trial | None, scrubbed: Callable[[str], str]
) -> list[str]:
    if trial and trial.printed:
        return ["The script printed:", scrubbed(trial.printed)]
    lines, seen = [finding.message.partition("\n")[0]], "As seen during the search:"
    for tensor in (tensor for step in about.steps for tensor in step.outputs):
        if tensor.name == finding.tensor and (actual := tensor.actual) is not None:
            lines.append(_values_text({tensor.name: actual}))
            seen = RUNS.get(tensor.run or "", seen)
    return [seen, scrubbed("\n".join(lines))]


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


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _printable(text: str, keep: str = "") -> str:
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def _code(text: str) -> str:
    text = _printable(text[:200])
    fence, space = _fence(text, 1), " " * ("`" in text or not text)
    return f"{fence}{space}{text}{space}{fence}"


def _block(text: str, language: str = "text", most: int = MOST_CHARACTERS) -> str:
    text = _printable(text.strip()[:most], "\n\t") + "\n..." * (len(text) > most)
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _plain(text: str) -> str:
    """Ordinary words as they are, and anything else as code."""
    return (
        text
        if re.fullmatch(r"(?:[A-Za-z0-9 +,-]|: |(?<=\d)\.|(?<=[a-z0-9])_(?=[a-z0-9]))*", text)
        else _code(text)
    )
