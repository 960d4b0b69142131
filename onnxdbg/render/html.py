"""A report as static HTML. Repository pages strip styles, so tags and words alone must carry the meaning."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from math import prod

import numpy as np

from onnxdbg.records import Finding, Result, Site, Step, Tensor
from onnxdbg.render import elements
from onnxdbg.render.summary import count, headline, repeats, some, title, type_text, unchecked

MOST_OPEN, MOST_FAULTS, MOST_SITES, MOST_STEPS, MOST_ELEMENTS = 3, 50, 10, 12, 4
LARGEST_READ = 5_000_000  # elements; showing a report must stay instant
SIGNS = {
    "match": "✓",
    "diverged": "✕",
    "inherited": "↳",
    "tolerated": "≈",
    "unchecked": "?",
    "inconclusive": "?",
}
# Mid tones and transparency, to suit a light page and a dark one alike.
_COLOURS = {"match": "#2f9e5b", "diverged": "#e5484d", "inconclusive": "#c98a12"}
_CELL = ' style="text-align:left;padding:2px 14px 2px 6px"'


def summary_html(result: Result) -> str:
    """The findings, the first on top, then what a reader must know to trust them."""
    tensors = {tensor.name: tensor for step in result.steps for tensor in step.outputs}
    faults = repeats(result)
    parts = [
        _fault(result, group, tensors.get(group[0].tensor or ""), place < MOST_OPEN)
        for place, group in enumerate(faults[:MOST_FAULTS])
    ]
    if len(faults) > MOST_FAULTS:
        parts.append(
            _line(f"{_code('report.findings')} has {count(len(faults) - MOST_FAULTS, 'more fault')}.")
        )
    for reason, steps in unchecked(result).items():
        names = _code(some([step.node for step in steps]))
        parts.append(_line(f"<b>? {count(len(steps), 'node')} unchecked</b>, {escape(reason)}: {names}"))
    parts += [_sites(result.sites), _final_errors(result.outputs)]
    parts += [_line(f"<b>Note:</b> {escape(note)}") for note in result.notes]
    return _frame(result, parts)


def steps_html(result: Result, selected: str) -> str:
    """What stands in for a widget where there is no kernel: the steps around the selected one."""
    middle = next((place for place, step in enumerate(result.steps) if step.node == selected), 0)
    start = max(0, min(middle - MOST_STEPS // 2, len(result.steps) - MOST_STEPS))
    steps = result.steps[start : start + MOST_STEPS]
    heads = ["", "Verdict", "Node", "Operator", "Expected", "Actual", "Own error", "Accumulated"]
    table = _table(heads, (_step_row(step, step.node == selected) for step in steps))
    shown = f"Steps {start + 1:,} to {start + len(steps):,} of {len(result.steps):,}."
    return _frame(result, [table, _line(f"<i>{shown} Run this cell in Jupyter for the live view.</i>")])


def _frame(result: Result, parts: Iterable[str]) -> str:
    style = f"border-left:4px solid {_COLOURS.get(result.status, 'gray')};padding:2px 0 2px 12px"
    top = _line(f"<b>{SIGNS.get(result.status, '')} {escape(headline(result))}</b>")
    # The classes keep MathJax from typesetting a name that has dollar signs.
    body = "\n".join(filter(None, [top, *parts]))
    return f'<div class="onnxdbg-summary tex2jax_ignore mathjax_ignore" style="{style}">\n{body}\n</div>'


def _fault(result: Result, group: list[Finding], tensor: Tensor | None, opened: bool) -> str:
    first = group[0]
    facts = first.message.splitlines()
    if first.replaced_by:
        facts.append(f"Replaced by {some(first.replaced_by)}.")
    if len(group) > 1:
        places = some([node for finding in group[1:] for node in finding.nodes[:1]], 6)
        facts.append(f"The same fault is at {count(len(group) - 1, 'more place')}: {places}.")
    body = _line("<br>".join(map(escape, facts)))
    if tensor and tensor.actual_dtype:
        rows = [["type", *_types(tensor)]]
        if opened and first.kind not in ("dtype", "shape"):
            rows += _worst_elements(tensor)
        sides = [f"Expected ({result.reference.name})", f"Actual ({result.target.name})"]
        body += _table([tensor.name, *sides], rows)
    heading = f'<summary style="cursor:pointer"><b>{escape(title(first))}</b></summary>'
    return f'<details{" open" * opened} style="margin:8px 0">{heading}{body}</details>'


def _worst_elements(tensor: Tensor) -> list[list[str]]:
    if tensor.expected_shape != tensor.actual_shape or prod(tensor.expected_shape or ()) > LARGEST_READ:
        return []
    expected, actual = tensor.expected, tensor.actual
    if (
        not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray))
        or expected.shape != actual.shape
    ):
        return []
    worst = elements.Worst(MOST_ELEMENTS)
    for sizes in elements.errors(expected, actual):
        worst.add(sizes)
    return [
        [f"at {list(row['index'])}", _code(row["expected"]), _as_code(_marked(row["actual"]))]
        for row in worst.rows(expected, actual)
    ]


def _types(tensor: Tensor) -> list[str]:
    """Expected and actual, with the part of the actual type that differs marked."""
    expected = type_text(tensor.expected_dtype, tensor.expected_shape)
    actual = type_text(tensor.actual_dtype, tensor.actual_shape)
    if tensor.actual_dtype is None or tensor.expected_dtype is None:
        return [_code(expected), _code(actual)]
    dtype, shape = tensor.actual_dtype, actual.removeprefix(tensor.actual_dtype)
    dtype = escape(dtype) if dtype == tensor.expected_dtype else _marked(dtype)
    shape = escape(shape) if tensor.actual_shape == tensor.expected_shape else _marked(shape)
    return [_code(expected), _as_code(dtype + shape)]


def _step_row(step: Step, selected: bool) -> list[str]:
    verdict = escape(f"{SIGNS.get(step.verdict, '')} {step.verdict}{', on the CPU' * step._fallback}")
    outputs = [[*_types(tensor), _number(tensor.own_error), _number(tensor.error)] for tensor in step.outputs]
    columns = ["<br>".join(row[column] for row in outputs) for column in range(4)]
    verdict = f"<b>{verdict}</b>" if step.verdict == "diverged" else verdict
    return ["▸" * selected, verdict, _code(step.node), escape(step.op_type), *columns]


def _sites(sites: Sequence[Site]) -> str:
    if not sites:
        return ""
    rows = [
        [
            str(rank),
            _code(some(site.nodes, 2)),
            escape(some(list(dict.fromkeys(site.op_types)), 3)),
            _number(site.cost),
            _number(site.remaining),
            _number(site.snr_db, ".1f"),
            _number(site.clipped, ".2%"),
        ]
        for rank, site in enumerate(sites[:MOST_SITES], 1)
    ]
    heads = ["", "Site", "Operator", "Cost", "Error left once restored", "SNR (dB)", "Clipped"]
    return _line(f"<b>What the costliest of {count(len(sites), 'site')} cost the outputs</b>") + _table(
        heads, rows
    )


def _final_errors(outputs: Sequence[Tensor]) -> str:
    errors = [f"{_code(tensor.name)} {_number(tensor.error)}" for tensor in outputs if tensor.error]
    return _line(f"Relative error of the final outputs: {some(errors)}") if errors else ""


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Heads are text; cells are HTML."""
    head = "".join(f"<th{_CELL}>{escape(text)}</th>" for text in heads)
    body = "\n".join(f"<tr>{''.join(f'<td{_CELL}>{cell}</td>' for cell in row)}</tr>" for row in rows)
    style = "margin:6px 0;table-layout:auto"
    return f'<table style="{style}"><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table>'


def _line(content: str) -> str:
    return f'<p style="margin:4px 0">{content}</p>'


def _code(text: str) -> str:
    return _as_code(escape(text))


def _as_code(content: str) -> str:
    return f'<code style="background:none;padding:0">{content}</code>'


def _marked(text: str) -> str:
    return f'<b style="background:rgba(229,72,77,0.25);text-decoration:underline">{escape(text)}</b>'


def _number(value: float | None, form: str = ".3g") -> str:
    return "" if value is None else format(value, form)
