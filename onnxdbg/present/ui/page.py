"""One offline file with the summary, the steps and the graph."""

from __future__ import annotations

import base64
import json
from html import escape
from pathlib import Path
from typing import Any

from onnxdbg.base.phrases import count, some
from onnxdbg.base.records import Result
from onnxdbg.base.writing import PAGE, expand, writing
from onnxdbg.present.html import summary_html
from onnxdbg.present.summary import headline, produced, repeats
from onnxdbg.present.ui import assets, netron_files
from onnxdbg.present.ui.contents import Contents, opening_step
from onnxdbg.present.ui.redaction import without_constants
from onnxdbg.present.ui.slices import Slicer

MOST_TENSORS = 12
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' blob:; worker-src blob:; "
    "style-src 'unsafe-inline'; img-src data:"
)


def write_page(result: Result, path: Path) -> Path:
    reads, result = result.reads, without_constants(result)
    contents = Contents(result)
    slices = _slices(contents)
    parts = {
        # The converter's log stays out: it is full of local paths.
        "report": contents.packed(with_log=False),
        "viewer": netron_files.viewer(),
        "slices": assets.pack(slices),
    }
    embedded = {name: base64.b64encode(part).decode() for name, part in parts.items()}
    data = json.dumps({**embedded, "selected": opening_step(result)}).replace("<", "\\u003c")
    heading = f"<h1>{escape(result.model_name)}</h1>" if result.model_name else ""
    page = f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<link rel="icon" href="data:,">
<title>{escape(" · ".join(filter(None, [result.model_name, headline(result)])))}</title>
<style>{assets.read("style.css")}{assets.read("page.css")}</style>
</head>
<body>
{heading}
{summary_html(result, on_page=True)}
<noscript><p>The steps and the graph need JavaScript.</p></noscript>
<main id="debugger"></main>
<footer>
<p><b>Tensor data in this file:</b> {_disclosure(result, [contents.tensors[place].name for place in slices])}</p>
<details><summary>Written by onnxdbg. The graph is drawn by Netron, under the MIT licence.</summary>
<pre>{escape(assets.read("netron-licence.txt"))}</pre></details>
</footer>
<script id="contents" type="application/json">{data}</script>
<script type="module">{assets.script("page.js")}</script>
</body>
</html>
"""
    with writing(path, PAGE, reads) as file:
        file.write(page.encode("utf-8", "replace"))
    return expand(path)


def _slices(contents: Contents) -> dict[int, list[dict[str, Any]]]:
    """For each fault's tensor, the slice through its worst element, as a heat map and as numbers."""
    result = contents.result
    tensors = produced(result)
    blamed = [tensors[name] for group in repeats(result) if (name := group[0].tensor) in tensors]
    slices = {}
    for tensor in blamed[:MOST_TENSORS]:
        slicer = Slicer(tensor, traced=result.traced)
        first = slicer.view()
        if first["planes"]:
            slices[contents.place(tensor)] = [first, slicer.view(numbers=not first["numbers"])]
    return slices


def _disclosure(result: Result, names: list[str]) -> str:
    values = "no slice of any tensor." if result.traced else "no values that the model computed."
    if names:
        values = (
            f"statistics, the worst elements and one slice of {count(len(names), 'tensor')} "
            f"(<code>{escape(some(names, MOST_TENSORS))}</code>){'' if result.traced else ', on both sides'}."
        )
    measures = "smallest, largest and mean value, inputs and weights included" if result.traced else "error"
    quotes = any(step.source for step in result.steps)
    return (
        f"{values} It also holds the graph with its names, attributes and constants of up to "
        f"{netron_files.LARGEST_CONSTANT} elements, each tensor's type and {measures}, "
        f"{'the line of your source code that made each node, ' * quotes}and the "
        "converter's messages and lowered code, which can quote single values. It holds no other weights."
    )
