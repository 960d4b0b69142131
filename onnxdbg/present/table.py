"""Tables of targets, as sweeps and `compare` give them: their labels, and their cells as text and as HTML."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from onnxdbg.base.phrases import printable
from onnxdbg.base.records import Finding, Result, TargetInfo
from onnxdbg.worker.target import Target

# From the worst to the best. The colours are translucent, so that they suit light and dark pages.
TINTS = {
    "wrong": "rgba(220,50,47,.28)",
    "crashed": "rgba(160,70,200,.25)",
    "refused": "rgba(230,160,0,.22)",
    "inconclusive": "rgba(60,130,220,.18)",
    "match": "rgba(40,160,90,.16)",
    "skipped": "rgba(128,128,128,.12)",
}
OUTCOMES = tuple(TINTS)
LONGEST_OPTION = 30
_OUTCOME_OF_KIND = {"unsupported": "refused", "error": "refused", "crash": "crashed", "timeout": "crashed"}
_CELL = "text-align:left;vertical-align:top;padding:4px 10px"
_PRE = "white-space:pre-wrap;overflow-wrap:anywhere;margin:4px 0 8px 1em;font-size:90%;background:none"


@dataclass(frozen=True)
class LabelledTarget(TargetInfo):
    label: str  # unique in its table

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True, eq=False)
class Choice:
    """A report that a cell opens."""

    label: str
    about: str  # text that stands above it
    report: Callable[[], Result]  # raises OnnxdbgError where there is none


@dataclass(frozen=True)
class Cell:
    text: str
    outcome: str | None = None  # which gives it its colour
    details: str = ""  # HTML that it unfolds where there is no kernel
    choices: Sequence[Choice] = ()  # what a click opens where there is one


Grid = Sequence[Sequence[Cell]]  # the first row holds the headings


def outcome_of(finding: Finding) -> str:
    return _OUTCOME_OF_KIND.get(finding.kind, "wrong")


def worst_outcome(status: str, findings: Sequence[Finding]) -> str:
    """The status, with "diverged" split into "wrong" (silently), "crashed" and "refused"."""
    return min(map(outcome_of, findings), key=OUTCOMES.index, default=status)


def labelled(targets: Sequence[Target], infos: Sequence[TargetInfo]) -> list[LabelledTarget]:
    """Two targets of one release are told apart by the options in which they differ, or else by their place."""
    labels = [f"{info.name} {info.version}".strip() for info in infos]
    labels = [
        label if info.precision == "float32" else f"{label} in {info.precision}"
        for label, info in zip(labels, infos, strict=True)
    ]
    options = list(map(_options, targets))
    for at, info in enumerate(infos):
        alike = [other for other, its in zip(options, infos, strict=True) if its == info]
        if own := [f"{k}={v}" for k, v in options[at].items() if any(other.get(k) != v for other in alike)]:
            labels[at] += f" ({', '.join(own)})"
    repeats = Counter(labels)
    labels = [label if repeats[label] == 1 else f"{label} #{at + 1}" for at, label in enumerate(labels)]
    return [
        LabelledTarget(i.name, i.version, i.precision, label) for i, label in zip(infos, labels, strict=True)
    ]


def _options(target: Target) -> dict[str, str]:
    """Labels get shared, so they hold no path, and no text from a user's own target, which may be a secret."""
    values: dict[str, Any] = {}
    for name, value in vars(target).items():
        values |= value if isinstance(value, Mapping) else {name: value}
    shown = {}
    for name, value in values.items():
        text = " ".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
        is_plain = value is not None and 0 < len(text) <= LONGEST_OPTION and not {"/", "\\"} & set(text)
        is_built_in = type(target).__module__.startswith("onnxdbg.") and target.name != "command"
        if (
            name != "python"
            and is_plain
            and (is_built_in or isinstance(value, bool) or text in map(str, range(100)))
        ):
            shown[str(name)] = text
    return shown


def text_lines(grid: Grid) -> list[str]:
    lines = [[printable(cell.text) for cell in row] for row in grid]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def html_table(grid: Grid) -> str:
    """Its cells open without a kernel or a script."""

    def cell_html(cell: Cell, is_heading: bool) -> str:
        tag, text = "th" if is_heading else "td", escape(cell.text)
        tint = f";background:{TINTS[cell.outcome]}" if cell.outcome else ""
        return f'<{tag} style="{_CELL}{tint}">{details(text, cell.details) if cell.details else text}</{tag}>'

    head, *body = (
        f"<tr>{''.join(cell_html(cell, 0 in (down, across)) for across, cell in enumerate(row))}</tr>"
        for down, row in enumerate(grid)
    )
    # The classes keep MathJax from typesetting a name that has dollar signs.
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{"".join(body)}</tbody></table>'


def details(title: str, content: str) -> str:
    """Both are HTML."""
    return f'<details><summary style="cursor:pointer;display:list-item">{title}</summary>{content}</details>'


def preformatted(text: str) -> str:
    return f'<pre style="{_PRE}">{escape(text)}</pre>'


def first_line(text: str, most: int = 220) -> str:
    """A converter's long message tends to end with its cause, so the middle goes."""
    line = text.partition("\n")[0]
    return line if len(line) <= most else f"{line[: most // 3]} ... {line[-2 * most // 3 :]}"
