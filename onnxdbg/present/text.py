"""The short report for terminals and logs."""

from __future__ import annotations

from onnxdbg.base.phrases import count, printable, some, type_text
from onnxdbg.base.records import Finding, Result, Tensor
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

MOST_FAULTS = 25
MOST_SITES = 5
MOST_OUTPUTS = 8
_IN_PYTHON = {
    "explore": "report.explore() steps through the graph",
    "reproduce": 'report.first.reproduce("bug/") writes a minimal case',
    "repair": "report.repair() tries to edit the model so that it converts correctly",
    "resume": "report.resume() goes on where the time ran out",
    "findings": "report.findings",
}
_IN_A_SHELL = {
    "explore": "Add --html PATH for a page that steps through the graph",
    "reproduce": "--reproduce FOLDER writes a minimal case",
    "repair": "onnxdbg repair, with the same options, tries to edit the model so that it converts correctly",
    "resume": "Give --budget more seconds to finish the search",
    "findings": "--json",
}


def summary(result: Result, *, shell: bool = False) -> str:
    """With `shell`, the hints name the command's options rather than Python's methods."""
    hints, tensors, faults = _IN_A_SHELL if shell else _IN_PYTHON, produced(result), repeats(result)
    blocks = [[headline(result)], [f"  {line}" for line in result.outputs_warning.splitlines()]]
    blocks += [_fault(result, group, tensors.get(group[0].tensor or "")) for group in faults[:MOST_FAULTS]]
    if len(faults) > MOST_FAULTS:
        blocks.append([f"  {hints['findings']} has {count(len(faults) - MOST_FAULTS, 'more fault')}."])
    word = verdict_word(result, "unchecked")
    blocks.append(
        [
            f"  {count(len(steps), 'node')} {word}, {reason}: {some([step.node for step in steps])}"
            for reason, steps in unchecked(result).items()
        ]
    )
    blocks += [_sites(result), _ranges(result) if result.traced else _errors(result)]
    blocks += [[f"  Note: {note}" for note in further_notes(result)], _next_steps(result, hints)]
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


def _fault(result: Result, group: list[Finding], tensor: Tensor | None) -> list[str]:
    first = group[0]
    facts = first.message.splitlines()
    if tensor and tensor.actual_dtype and first.kind in ("dtype", "shape"):
        reference, target = side_names(result)
        width = max(len(reference), len(target))
        facts[:1] = [
            f"{reference:{width}}  {type_text(tensor.expected_dtype, tensor.expected_shape)}",
            f"{target:{width}}  {type_text(tensor.actual_dtype, tensor.actual_shape)}",
        ]
    return [f"  {title(first)}", *(f"    {fact}" for fact in (*facts, *further_facts(group, 3)))]


def _sites(result: Result) -> list[str]:
    lines = [f"    {site.cost:<9.3g} {some(site.nodes, 2)}" for site in result.sites[:MOST_SITES]]
    return (
        [f"  What the costliest of {count(len(result.sites), 'site')} cost the outputs:", *lines]
        if lines
        else []
    )


def _errors(result: Result) -> list[str]:
    errors = [f'"{name}" {error:.2g}' for name, error in output_errors(result).items()]
    lines = [f"Relative error of the final outputs: {some(errors)}"] if errors else []
    return [f"  {line}" for line in (*lines, *spread(result))]


def _ranges(result: Result) -> list[str]:
    outputs = [tensor for tensor in result.outputs if tensor.actual_dtype]
    lines = [
        f'  Output "{t.name}": {type_text(t.actual_dtype, t.actual_shape)}  {range_text(t.statistics)}'.rstrip()
        for t in outputs[:MOST_OUTPUTS]
    ]
    return lines + [f"  and {count(len(outputs) - MOST_OUTPUTS, 'more output')}"] * (
        len(outputs) > MOST_OUTPUTS
    )


def _next_steps(result: Result, hints: dict[str, str]) -> list[str]:
    lines = []
    if result.first and result.first.make_case:
        lines.append(f"  {hints['explore']}; {hints['reproduce']}.")
    elif result.traced:
        lines.append(f"  {hints['explore']}.")
    offered = {"repair": may_repair(result), "resume": may_resume(result)}
    return lines + [f"  {hints[name]}." for name, possible in offered.items() if possible]
