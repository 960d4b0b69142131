"""A report as static HTML. Repository pages strip styles, so tags and words alone must carry the meaning."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from math import prod

import numpy as np

from onnxdbg.base.phrases import count, some, type_text
from onnxdbg.base.records import Finding, Result, Site, Step, Tensor
from onnxdbg.present import elements
from onnxdbg.present.summary import (
    further_facts,
    further_notes,
    headline,
    may_repair,
    may_resume,
    output_errors,
    produced,
    range_text,
    repeats,
    side_names,
    spread,
    title,
    unchecked,
    verdict_word,
)

MOST_OPEN, MOST_FAULTS, MOST_SITES, MOST_STEPS, MOST_ELEMENTS = 3, 50, 10, 12, 4
LONGEST_NAME = 60  # characters, in a table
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
_EXPONENT = re.compile(r"(?<!\S)-?[\d.]+e-\d+[.,;]?(?!\S)")
_CELL = ' style="text-align:left;padding:2px 10px 2px 4px;white-space:nowrap;max-width:none"'


def summary_html(result: Result, *, on_page: bool = False) -> str:
    """The findings, the first on top, then what a reader must know to trust them.

    `on_page` is for the offline page, which has steps to link to and no Python to suggest.
    """
    tensors, faults = produced(result), repeats(result)
    places = {step.node: place for place, step in enumerate(result.steps)} if on_page else {}
    parts = [
        _fault(result, group, tensors, opened=rank < MOST_OPEN, place=places.get("".join(group[0].nodes[:1])))
        for rank, group in enumerate(faults[:MOST_FAULTS])
    ]
    if len(faults) > MOST_FAULTS:
        home = "The Findings tab" if on_page else _code("report.findings")
        parts.append(_line(f"{home} has {count(len(faults) - MOST_FAULTS, 'more fault')}."))
    for reason, steps in unchecked(result).items():
        amount = f"{count(len(steps), 'node')} {verdict_word(result, 'unchecked')}"
        parts.append(_line(f"<b>? {amount}</b>, {escape(reason)}: {_code(some([s.node for s in steps]))}"))
    parts += [_sites(result.sites), _final_ranges(result.outputs) if result.traced else _final_errors(result)]
    parts += [_line(_prose(line)) for line in spread(result)]
    parts += [_line(f"<b>Note:</b> {_prose(note)}") for note in further_notes(result)]
    if may_repair(result) and not on_page:
        parts.append(
            _line(f"{_code('report.repair()')} tries to edit the model so that it converts correctly.")
        )
    if may_resume(result) and not on_page:
        parts.append(_line(f"{_code('report.resume()')} goes on where the time ran out."))
    return _frame(result, parts)


def steps_html(result: Result, selected: str) -> str:
    """What stands in for a widget where there is no kernel: the nearest fault, and the steps around the selection."""
    middle = next((place for place, step in enumerate(result.steps) if step.node == selected), 0)
    start = max(0, min(middle - MOST_STEPS // 2, len(result.steps) - MOST_STEPS))
    steps, faults = result.steps[start : start + MOST_STEPS], repeats(result)
    here = [[finding] for finding in result.findings if selected in finding.nodes]
    parts = [_fault(result, group, {}, opened=True) for group in (here or faults)[:1]]
    measures = ["Type", "Range"] if result.traced else ["Expected", "Actual", "Own error", "Accumulated"]
    rows = (_step_row(result, step, step.node == selected) for step in steps)
    shown = f"Steps {start + 1:,} to {start + len(steps):,} of {len(result.steps):,}."
    parts.append(_table(["", "Verdict", "Node", "Operator", *measures], rows))
    return _frame(result, [*parts, _line(f"<i>{shown} Run this cell in Jupyter for the live view.</i>")])


def _frame(result: Result, parts: Iterable[str]) -> str:
    style = f"border-left:4px solid {_COLOURS.get(result.status, 'gray')};padding:2px 0 2px 12px"
    top = _line(f"<b>{SIGNS.get(result.status, '')} {escape(headline(result))}</b>")
    if result.outputs_warning:
        top += _line(f"<b>⚠</b> {escape(result.outputs_warning)}")
    # The classes keep MathJax from typesetting a name that has dollar signs.
    classes, body = "onnxdbg-summary tex2jax_ignore mathjax_ignore", "\n".join(filter(None, [top, *parts]))
    return f'<div class="{classes}" style="{style};overflow-wrap:anywhere">\n{body}\n</div>'


def _fault(
    result: Result,
    group: list[Finding],
    tensors: Mapping[str, Tensor],
    *,
    opened: bool,
    place: int | None = None,
) -> str:
    first = group[0]
    body = _line("<br>".join(map(_prose, [*first.message.splitlines(), *further_facts(group, 6)])))
    tensor = tensors.get(first.tensor or "")
    if tensor and tensor.actual_dtype and not result.traced:
        rows = [["type", *_types(tensor)]]
        if opened and first.kind not in ("dtype", "shape"):
            rows += _worst_elements(tensor)
        reference, target = side_names(result)
        body += _table(["", _wrapping(f"Expected ({reference})"), _wrapping(f"Actual ({target})")], rows)
    link = "" if place is None else f' <a href="#step-{place}">Go to its step</a>'
    heading = f'<summary style="cursor:pointer"><b>{escape(title(first))}</b>{link}</summary>'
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


def _step_row(result: Result, step: Step, selected: bool) -> list[str]:
    word = verdict_word(result, step.verdict)
    verdict = escape(f"{SIGNS.get(step.verdict, '')} {word}{', on the CPU' * step.fallback}")
    verdict = f"<b>{verdict}</b>" if step.verdict == "diverged" else verdict
    outputs = [
        _measured(t) if result.traced else [*_types(t), _number(t.own_error), _number(t.error)]
        for t in step.outputs
    ]
    columns = ["<br>".join(column) for column in zip(*outputs, strict=True)]
    return ["▸" * selected, verdict, _name(step.node), escape(step.op_type), *columns]


def _measured(tensor: Tensor) -> list[str]:
    return [_code(type_text(tensor.actual_dtype, tensor.actual_shape)), range_text(tensor.statistics)]


def _sites(sites: Sequence[Site]) -> str:
    if not sites:
        return ""
    rows = [
        [
            str(rank),
            _name(some(site.nodes, 2)),
            _wrapping(some(list(dict.fromkeys(site.op_types)), 3)),
            _number(site.cost),
            _number(site.remaining),
            _number(site.snr_db, ".1f"),
            _number(site.clipped, ".2%"),
        ]
        for rank, site in enumerate(sites[:MOST_SITES], 1)
    ]
    heads = ["", "Site", "Operator", "Cost", _wrapping("Error left once restored"), "SNR (dB)", "Clipped"]
    return _line(f"<b>What the costliest of {count(len(sites), 'site')} cost the outputs</b>") + _table(
        heads, rows
    )


def _final_errors(result: Result) -> str:
    errors = [
        f'{_code(name)} <span style="white-space:nowrap">{_number(error)}</span>'
        for name, error in output_errors(result).items()
    ]
    return _line(f"Relative error of the final outputs: {some(errors)}") if errors else ""


def _final_ranges(outputs: Sequence[Tensor]) -> str:
    rows = [[_name(tensor.name), *_measured(tensor)] for tensor in outputs if tensor.actual_dtype]
    rest = _line(f"and {count(len(rows) - MOST_STEPS, 'more output')}") if len(rows) > MOST_STEPS else ""
    return _table(["Output", "Type", "Range"], rows[:MOST_STEPS]) + rest if rows else ""


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Heads and cells are HTML. They stay on one line, unless they come from `_name` or `_wrapping`."""
    head = "".join(f"<th{_CELL}>{cell}</th>" for cell in heads)
    body = "\n".join(f"<tr>{''.join(f'<td{_CELL}>{cell}</td>' for cell in row)}</tr>" for row in rows)
    content = f"<thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody>"
    return (
        f'<div style="overflow-x:auto"><table style="margin:6px 0;table-layout:auto">{content}</table></div>'
    )


def _name(name: str) -> str:
    """In a table, where it must leave room for the values. A path says most at its end."""
    short = name if len(name) <= LONGEST_NAME else f"…{name[-LONGEST_NAME:]}"
    hover = "" if short == name else f' title="{escape(name)}"'
    return f'<div{hover} style="white-space:normal;min-width:6em">{_code(short)}</div>'


def _wrapping(text: str) -> str:
    return f'<span style="white-space:normal;overflow-wrap:normal">{escape(text)}</span>'


def _prose(text: str) -> str:
    """A browser would break a line inside 1e-05."""
    return _EXPONENT.sub(r'<span style="white-space:nowrap">\g<0></span>', escape(text))


def _line(content: str) -> str:
    return f'<p style="margin:4px 0">{content}</p>'


def _code(text: str) -> str:
    return _as_code(escape(text))


def _as_code(content: str) -> str:
    return f'<code style="background:none;padding:0;white-space:inherit">{content}</code>'


def _marked(text: str) -> str:
    return f'<b style="background:rgba(229,72,77,0.25);text-decoration:underline">{escape(text)}</b>'


def _number(value: float | None, form: str = ".3g") -> str:
    return "" if value is None else format(value, form)
