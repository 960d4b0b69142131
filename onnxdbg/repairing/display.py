"""A repair as text and as HTML, from the same facts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from html import escape
from typing import TYPE_CHECKING

from onnxdbg.base.phrases import count, some
from onnxdbg.base.records import Result
from onnxdbg.inputs.assumptions import consequence, split
from onnxdbg.present.summary import headline, repeats, title
from onnxdbg.present.text import printable
from onnxdbg.present.ui.repairs import SIGNS, OriginalFault, RepairSummary, ShownEdit, framed
from onnxdbg.repairing.interface import GUARD

if TYPE_CHECKING:
    from onnxdbg.repairing.result import Edit, Repair

MOST_GROUPS = 25
MOST_ATTEMPTS = 6
MOST_OUTCOME_CHARACTERS = 140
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
    return framed(repair.status, parts)


def with_summary(repair: Repair, original: Result) -> Repair:
    """With a `report` that tells of the repair, since a bare "Match" would be read as a verdict on the original."""
    if repair.status == "unneeded":
        return repair
    faults = [
        OriginalFault(
            [node for finding in group for node in finding.nodes],
            title(group[0]) + (f", at {len(group)} places" if len(group) > 1 else ""),
            group[0].message.partition("\n")[0],
        )
        for group in repeats(original)
    ]
    if fallen := [step.node for step in original.steps if step.fallback]:
        faults.append(
            OriginalFault(fallen, f"{some(fallen, 3)}: CPU fallback", "The target does not take it.")
        )
    facts = [("Limit", consequence(sentence, repair.ok)) for sentence in repair.assumes]
    facts += [("Option", f"Run the target with {key}={value!r}.") for key, value in repair.options.items()]
    facts += [("Note", note) for note in repair.notes]
    in_rewrite = {step.node: step.replaced_by for step in original.steps}
    edits = [_shown(edit, in_rewrite) for edit in repair.edits]
    summary = RepairSummary(repair.status, _headline(repair), faults, edits, facts, original.converted_graph)
    notes = list(repair.report.notes)
    if repair.status != "failed":  # a saved report keeps only this of the repair
        notes.insert(0, f"This checks a repair, not the original. {summary.headline}.")
    return replace(repair, report=replace(repair.report, notes=notes, repair_summary=summary))


def _shown(edit: Edit, in_rewrite: dict[str, list[str]]) -> ShownEdit:
    shown = ShownEdit("form", edit.nodes, edit.nodes, edit.rule, edit.description, _conditions(edit))
    if edit.rule == "restore":
        replaced = [name for node in edit.nodes for name in in_rewrite.get(node, ())]
        return replace(shown, kind="restore", replaced=replaced)
    return replace(shown, kind="guard") if edit.rule == GUARD else shown


def _conditions(edit: Edit) -> list[str]:
    """A guard enforces what another edit assumes."""
    return [
        f"It {'checks' if edit.rule == GUARD else 'assumes'} that {part}." for part in split(edit.assumes)
    ]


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
    if repair.not_for:
        limits += f"; not for {' or '.join(repair.not_for)}, which the target's basic operators get wrong"
    return {
        "repaired": f"Repaired for {target} with {' and '.join(done)}{limits}",
        "partial": f"Partly repaired for {target} with {' and '.join(done)}{limits}; {left}",
        "failed": f"Not repaired for {target}" + (f": {left}" if repair.remaining else ""),
        "unneeded": f"Nothing to repair for {target}",
    }[repair.status]


def _blocks(repair: Repair, shell: bool = False) -> Iterator[Block]:
    ops = {step.node: step.op_type for step in repair.report.steps}
    groups: dict[tuple[str, ...], list[Edit]] = {}
    for edit in repair.edits:
        groups.setdefault((edit.rule, edit.description, *_conditions(edit)), []).append(edit)
    for (rule, *lines), edits in list(groups.items())[:MOST_GROUPS]:
        nodes = dict.fromkeys(node for edit in edits for node in edit.nodes)
        labels = [f"{node} ({ops[node]})" if node in ops else node for node in nodes]
        yield f"{some(labels, 3) or 'The model'}: {rule}", lines
    if len(groups) > MOST_GROUPS:
        yield (
            f"{'--json' if shell else 'repair.edits'} has {count(len(groups) - MOST_GROUPS, 'more kind')} of edit.",
            [],
        )
    if repair.assumes:
        yield "Limits of the whole model", [consequence(sentence, repair.ok) for sentence in repair.assumes]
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
            'repair.save("repaired.onnx") writes the model; repair.report.explore() steps through the edits.'
        )
    return lines
