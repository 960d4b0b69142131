"""One offline file with the summary, the steps and the graph."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

from onnxdbg.base.phrases import count, some
from onnxdbg.base.records import Result, Step
from onnxdbg.base.writing import PAGE, writing, written
from onnxdbg.graph import ops
from onnxdbg.present.cases import Weights, holdings
from onnxdbg.present.html import summary_html
from onnxdbg.present.redaction import LARGEST_CONSTANT, Redactor
from onnxdbg.present.summary import headline, produced, repeats
from onnxdbg.present.ui import assets
from onnxdbg.present.ui.contents import Contents, opening_step
from onnxdbg.present.ui.repairs import repair_html, repair_of
from onnxdbg.present.ui.slices import Slicer

MOST_TENSORS = 12
_COMBINING = (ops.PRODUCTS | ops.MULTI_STEP | ops.NORMALIZATIONS | ops.SUMMING) | set(
    """Softmax LogSoftmax Hardmax ArgMax ArgMin Shape Size GlobalMaxPool RMSNormalization MatMulInteger
    ConvInteger QLinearMatMul QLinearConv QGemm NonMaxSuppression""".split()
)
_ARITHMETIC = set("Add Sub Mul Div Sum Mean Pow".split())
_CHOOSING = ops.SCATTERS | ops.LOOPS | set("Concat Where If Max Min SequenceConstruct SequenceInsert".split())
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' blob:; worker-src blob:; "
    "style-src 'unsafe-inline'; img-src data:"
)
_TABLE_STYLE = """
table { border-collapse: collapse; }
tr[tabindex] { cursor: pointer; }
tr[tabindex]:hover, tr[aria-current="true"] { background: #8882; }
iframe { width: 100%; height: 85vh; border: 1px solid #8886; }
"""


def write_page(result: Result, path: Path) -> Path:
    page, small, sliced = _page(result)
    return _write(page, path, result, small, sliced)


def write_table_page(
    heading: str, table: str, results: Sequence[Result | None], path: Path, about: Result
) -> Path:
    """`table` is HTML with a row for each result. `about` tells the model's inputs and the user's files."""
    pages = [_page(result) if result else None for result in results]
    data = json.dumps([page and page[0] for page in pages]).replace("<", "\\u003c")
    page = f"""{_head(heading, f"{_POLICY}; frame-src blob:", _TABLE_STYLE)}
<body>
<h1>{escape(heading)}</h1>
{table}
<p>Click a row for its report. That needs JavaScript.</p>
<main id="report"></main>
<footer><p>Written by onnxdbg. Each report ends with what it holds of the model and its tensors.</p></footer>
<script id="pages" type="application/json">{data}</script>
<script type="module">{assets.script("table_page.js")}</script>
</body>
</html>
"""
    small = {name: size for _, weights, _ in filter(None, pages) for name, size in weights.items()}
    return _write(page, path, about, small, [name for *_, names in filter(None, pages) for name in names])


def _head(title: str, policy: str, style: str) -> str:
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<link rel="icon" href="data:,">
<title>{escape(title)}</title>
<style>{style}{assets.read("page.css")}</style>
</head>"""


def _page(result: Result) -> tuple[str, dict[str, int], list[str]]:
    """Its text, and the weights and the tensors of which it holds values."""
    redactor, repair = Redactor(result), repair_of(result)
    result, repair = redactor.result(), repair and repair.redacted(redactor.text)
    if repair:  # whose headline is on top
        result = replace(result, notes=[note for note in result.notes if repair.headline not in note])
    contents = Contents(result, repair)
    slices = _slices(contents)
    sliced = [contents.tensors[place].name for place in slices]
    parts = {
        "report": contents.packed(),
        "viewer": assets.viewer(),
        "slices": assets.pack(slices),
    }
    embedded = {name: base64.b64encode(part).decode() for name, part in parts.items()}
    data = json.dumps({**embedded, "selected": opening_step(result, repair)}).replace("<", "\\u003c")
    heading = f"<h1>{escape(result.model_name)}</h1>" if result.model_name else ""
    if repair:
        heading += repair_html(repair, on_page=True)
        heading += "" if repair.status == "failed" else "<h2>The check of the repaired model</h2>"
    title = " · ".join(filter(None, [result.model_name, repair.headline if repair else headline(result)]))
    page = f"""{_head(title, _POLICY, assets.read("style.css"))}
<body>
{heading}
{summary_html(result, on_page=True)}
<noscript><p>The steps and the graph need JavaScript.</p></noscript>
<main id="debugger"></main>
<footer>
<p><b>Tensor data in this file:</b> {_disclosure(result, sliced)}</p>
<details><summary>Written by onnxdbg. The graph is drawn by Netron, under the MIT licence.</summary>
<pre>{escape(assets.read("netron-licence.txt"))}</pre></details>
</footer>
<script id="contents" type="application/json">{data}</script>
<script type="module">{assets.script("page.js")}</script>
</body>
</html>
"""
    return page, Weights.of(result.model_graph).inside | Weights.of(result.converted_graph).inside, sliced


def _write(page: str, path: Path, result: Result, small: dict[str, int], sliced: list[str]) -> Path:
    with writing(path, PAGE, result.reads) as file:
        size = file.write(page.encode("utf-8", "replace"))
    parts_only = f" Those are constants of up to {LARGEST_CONSTANT} elements, and one slice of each tensor."
    return written(path, "a page", holdings(result, small, sliced) + parts_only * bool(small or sliced), size)


def _slices(contents: Contents) -> dict[int, list[dict[str, Any]]]:
    """For each fault's tensor, the slice through its worst element, as a heat map and as numbers."""
    result = contents.result
    private = _private_tensors(result)
    tensors = {name: tensor for name, tensor in produced(result).items() if name not in private}
    blamed = [tensors[name] for group in repeats(result) if (name := group[0].tensor) in tensors]
    slices = {}
    for tensor in blamed[:MOST_TENSORS]:
        slicer = Slicer(tensor, traced=result.traced)
        first = slicer.view()
        if first["planes"]:
            slices[contents.place(tensor)] = [first, slicer.view(numbers=not first["numbers"])]
    return slices


def _private_tensors(result: Result) -> set[str]:
    """Those of which a slice would show a weight or an input, if only moved, cast or mapped element by element."""
    from_inputs = {tensor.name for tensor in result.inputs}
    mixed: set[str] = set()
    for step in result.steps:
        # What a body is given may be an input as well as a weight.
        from_inputs.update(tensor.name for tensor in step.operands if not result.traced)
        if from_inputs.intersection(step.inputs):
            names = [tensor.name for tensor in step.outputs]
            from_inputs.update(names)
            mixed.update(names if _mixes(step, mixed) else ())
    return produced(result).keys() - mixed


def _mixes(step: Step, mixed: set[str]) -> bool:
    """Whether each element of the step's outputs comes of many. `mixed` has the tensors of which that is so."""
    operands = [name in mixed for name in step.inputs if name]
    if step.op_type in _COMBINING or step.op_type.startswith("Reduce"):
        return True
    if step.op_type in _ARITHMETIC:
        return any(operands)
    return all(operands) if step.op_type in _CHOOSING else operands[0]


def _disclosure(result: Result, names: list[str]) -> str:
    values = (
        "no slice of any tensor."
        if result.traced
        else "the worst elements of each fault, and no slice of any tensor."
    )
    if names:
        values = (
            f"statistics, the worst elements and one slice of {count(len(names), 'tensor')} "
            f"(<code>{escape(some(names, MOST_TENSORS))}</code>){'' if result.traced else ', on both sides'}."
        )
    measures = "smallest, largest and mean value, inputs and weights included" if result.traced else "error"
    quotes = any(step.source for step in result.steps)
    return (
        f"{values} It also holds the graph with its names, attributes and constants of up to "
        f"{LARGEST_CONSTANT} elements, each tensor's type and {measures}, "
        f"{'the line of your source code that made each node, ' * quotes}and the "
        "converter's messages and lowered code, which can quote single values. It holds no other weights."
    )
