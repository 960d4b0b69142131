"""A repair as text and as HTML, from the same facts."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from typing import TYPE_CHECKING

from onnxdbg.base.phrases import count, some
from onnxdbg.inputs.assumptions import consequence
from onnxdbg.present.summary import headline, repeats, title
from onnxdbg.present.text import printable

if TYPE_CHECKING:
    from onnxdbg.repairing.result import Edit, Repair

MOST_GROUPS = 25
MOST_ATTEMPTS = 6
MOST_OUTCOME_CHARACTERS = 140
SIGNS = {"repaired": "✓", "unneeded": "✓", "partial": "◐", "failed": "✕"}
COLOURS = {"repaired": "#2f9e5b", "unneeded": "#2f9e5b", "partial": "#c98a12", "failed": "#e5484d"}
Block = tuple[str, list[str]]  # a heading, and the lines under it


def as_text(repair: Repair, *, shell: bool = False) -> str:
    """With `shell`, no hint names Python's methods."""
    blocks = [[_headline(repair)]]
    blocks += [
        [f"  {heading}", *(f"    {line}" for line in lines)] for heading, lines in _blocks(repair, shell)
    ]
    blocks.append([f"  {line}" for line in _closing(repair, shell)])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


def as_html(repair: Repair) -> str:
    parts = [f'<p style="margin:4px 0"><b>{SIGNS[repair.status]} {escape(_headline(repair))}</b></p>']
    for heading, lines in _blocks(repair):
        body = "<br>".join(map(escape, lines))
        parts.append(
            f'<p style="margin:8px 0 0"><b>{escape(heading)}</b></p><p style="margin:0 0 8px 16px">{body}</p>'
        )
    parts += [f'<p style="margin:4px 0">{escape(line)}</p>' for line in _closing(repair)]
    style = f"border-left:4px solid {COLOURS[repair.status]};padding:2px 0 2px 12px"
    # The classes keep MathJax from typesetting a name that has dollar signs.
    return (
        f'<div class="onnxdbg-summary tex2jax_ignore mathjax_ignore" style="{style}">\n'
        + "\n".join(parts)
        + "\n</div>"
    )


def _headline(repair: Repair) -> str:
    target = f"{repair.report.target.name} {repair.report.target.version}".strip()
    done = [
        count(len(items), noun)
        for items, noun in ((repair.edits, "edit"), (repair.options, "option"))
        if items
    ]
    left = (
        f"{count(len(repeats(repair.report)), 'fault')} left" if repair.remaining else "it is not confirmed"
    )
    limits = f", only where {some(repair.assumes, 3)}" if repair.assumes else ""
    return {
        "repaired": f"Repaired for {target} with {' and '.join(done)}{limits}",
        "partial": f"Partly repaired for {target} with {' and '.join(done)}{limits}; {left}",
        "failed": f"Not repaired for {target}" + (f": {left}" if repair.remaining else ""),
        "unneeded": f"Nothing to repair for {target}",
    }[repair.status]


def _blocks(repair: Repair, shell: bool = False) -> Iterator[Block]:
    ops = {step.node: step.op_type for step in repair.report.steps}
    groups: dict[tuple[str, str], list[Edit]] = {}
    for edit in repair.edits:
        groups.setdefault((edit.rule, edit.description), []).append(edit)
    for (rule, description), edits in list(groups.items())[:MOST_GROUPS]:
        nodes = dict.fromkeys(node for edit in edits for node in edit.nodes)
        labels = [f"{node} ({ops[node]})" if node in ops else node for node in nodes]
        yield f"{some(labels, 3) or 'The model'}: {rule}", [description]
    if len(groups) > MOST_GROUPS:
        yield (
            f"{'--json' if shell else 'repair.edits'} has {count(len(groups) - MOST_GROUPS, 'more kind')} of edit.",
            [],
        )
    if repair.assumes:
        yield "Limits", [consequence(sentence, repair.ok) for sentence in repair.assumes]
    if repair.options:
        yield "Run the target with", [f"{key}={value!r}" for key, value in repair.options.items()]
    for first, *others in repeats(repair.report)[:MOST_GROUPS] if repair.remaining else ():
        lines = first.message.splitlines()[:1]
        if others:
            lines.append(f"The same fault is at {count(len(others), 'more place')}.")
        yield (
            f"Left: {title(first).removeprefix(', ').removeprefix(': ')}",
            lines + _tried(repair, first.nodes, shell),
        )


def _tried(repair: Repair, nodes: list[str], shell: bool) -> list[str]:
    efforts = [
        one for names, one in repair.efforts.items() if set(names) & set(nodes) or list(names) == nodes
    ]
    attempts = list(dict.fromkeys(one for effort in efforts for one in effort.attempts))
    lines = [f"Tried: {one.description} Result: {_short(one.outcome)}" for one in attempts[:MOST_ATTEMPTS]]
    if len(attempts) > MOST_ATTEMPTS:
        where = "--json" if shell else 'repair.to_dict()["tried"]'
        lines.append(f"{where} has {len(attempts) - MOST_ATTEMPTS} more.")
    if not efforts or not all(effort.finished for effort in efforts):
        return [*lines, "Not every form was tried for it."]
    return lines or ["No rule has another form for it."]


def _short(text: str) -> str:
    return text if len(text) <= MOST_OUTCOME_CHARACTERS else f"{text[:MOST_OUTCOME_CHARACTERS]} ..."


def _closing(repair: Repair, shell: bool = False) -> list[str]:
    lines = [f"Note: {note}" for note in repair.notes]
    lines.append(f"Check: {headline(repair.report)}")
    if errors := [f'"{one.name}" {one.error:.2g}' for one in repair.report.outputs if one.error]:
        lines.append(f"Relative error of the final outputs: {some(errors)}")
    if repair.edits and not shell:
        lines.append(
            'repair.save("repaired.onnx") writes the model; repair.report.explore() shows both graphs.'
        )
    return lines
