"""The short report for terminals and logs."""

from __future__ import annotations

from onnxdbg.records import Finding, Result, Tensor
from onnxdbg.render.summary import count, headline, repeats, some, title, type_text, unchecked

MOST_FAULTS = 25
MOST_SITES = 5


def summary(result: Result) -> str:
    tensors = {tensor.name: tensor for step in result.steps for tensor in step.outputs}
    faults = repeats(result)
    blocks = [[headline(result)]]
    blocks += [_fault(result, group, tensors.get(group[0].tensor or "")) for group in faults[:MOST_FAULTS]]
    if len(faults) > MOST_FAULTS:
        blocks.append([f"  report.findings has {count(len(faults) - MOST_FAULTS, 'more fault')}."])
    blocks.append(
        [
            f"  {count(len(steps), 'node')} unchecked, {reason}: {some([step.node for step in steps])}"
            for reason, steps in unchecked(result).items()
        ]
    )
    blocks += [_sites(result), _outputs(result), [f"  Note: {note}" for note in result.notes]]
    if result.first and result.first._case:
        blocks.append(
            [
                '  report.explore() steps through the graph; report.first.reproduce("bug/") writes a minimal case.'
            ]
        )
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


def _fault(result: Result, group: list[Finding], tensor: Tensor | None) -> list[str]:
    first = group[0]
    lines = [f"  {title(first)}"]
    facts = first.message.splitlines()
    if tensor and tensor.actual_dtype and first.kind in ("dtype", "shape"):
        width = max(len(result.reference.name), len(result.target.name))
        facts[:1] = [
            f"{result.reference.name:{width}}  {type_text(tensor.expected_dtype, tensor.expected_shape)}",
            f"{result.target.name:{width}}  {type_text(tensor.actual_dtype, tensor.actual_shape)}",
        ]
    if first.replaced_by:
        facts.append(f"Replaced by {some(first.replaced_by)}.")
    if len(group) > 1:
        facts.append(f"The same fault is at {some([finding.nodes[0] for finding in group[1:]], 3)}.")
    return lines + [f"    {fact}" for fact in facts]


def _sites(result: Result) -> list[str]:
    lines = [f"    {site.cost:<9.3g} {some(site.nodes, 2)}" for site in result.sites[:MOST_SITES]]
    return (
        [f"  What the costliest of {count(len(result.sites), 'site')} cost the outputs:", *lines]
        if lines
        else []
    )


def _outputs(result: Result) -> list[str]:
    errors = [f'"{tensor.name}" {tensor.error:.2g}' for tensor in result.outputs if tensor.error]
    return [f"  Relative error of the final outputs: {some(errors)}"] if errors else []


def printable(line: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return line if line.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
