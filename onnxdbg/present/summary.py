"""The facts and phrases that the text and HTML summaries share."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Sequence

from onnxdbg.base.phrases import count, some
from onnxdbg.base.records import Finding, Result, Statistics, Step, Tensor
from onnxdbg.base.status import ACCURACY, FAILURES

# In a trace nothing is compared, so nothing is said to match or to diverge.
_TRACE_WORDS = {"match": "ran", "diverged": "fault", "unchecked": "not run"}


def range_text(measured: Statistics | None) -> str:
    """Such as `-1.5 to 3, 2 NaN`."""
    if measured is None:
        return ""
    ends = [end for end in (measured.min, measured.max) if end is not None]
    span = " to ".join(dict.fromkeys(str(end) if isinstance(end, int) else f"{end:.3g}" for end in ends))
    others = {"NaN": measured.nan, "infinite": measured.infinite, "masked": measured.masked}
    return ", ".join(filter(None, [span, *(f"{n:,} {label}" for label, n in others.items() if n)]))


def verdict_word(result: Result, verdict: str) -> str:
    return _TRACE_WORDS.get(verdict, verdict) if result.traced else verdict


def side_names(result: Result) -> tuple[str, str]:
    """What to call the source of the expected values, and that of the actual ones."""
    if result.converted_graph is not None:
        return "original", "converted"
    if result.reference.name == result.target.name:
        return "reference", "target"
    return result.reference.name, result.target.name


def headline(result: Result) -> str:
    """Such as `Diverged on tvm 0.25.0.post1: 1 fault in 5 nodes (3 match, 1 inherited)`."""
    verdicts = Counter(step.verdict for step in result.steps)
    others = [
        f"{verdicts[verdict]:,} {verdict_word(result, verdict)}"
        for verdict in ("match", "inherited", "tolerated", "unchecked")
        if verdicts[verdict]
    ]
    target = f"{result.target.name} {result.target.version}".strip()
    if result.target.precision != "float32":
        target += f" in {result.target.precision}"
    text = f"{'Traced' if result.traced else result.status.capitalize()} on {target}: {_outcome(result)}"
    text += f" ({', '.join(others)})" if others else ""
    limits = [f"it ran only with help: {'; '.join(result.help)}"] if result.help else []
    return "; ".join([text, *limits, *(limits_of_match(result) if result.ok else ())])


def limits_of_match(result: Result) -> list[str]:
    """What a match does not cover, beside any help: the file as it is, more calls, and other sizes."""
    limits = [f"checked only with {' and '.join(result.changes)}"] if result.changes else []
    if result.calls:
        flip = first_flip(result)
        flipped = "" if flip is None else f", with another token at call {flip}"
        limits.append(count(len(result.calls), "call") + flipped)
    return [*limits, result.size_limit] if result.size_limit else limits


def first_flip(result: Result) -> int | None:
    """The first call at which the target picks another token."""
    calls = enumerate(result.calls)
    return next((at for at, call in calls if call.actual_token not in (None, call.expected_token)), None)


def spread(result: Result) -> list[str]:
    """Sentences on the final error over several samples or calls, and on the tokens."""
    errors = {at: error for at, error in enumerate(result.sample_errors) if error is not None}
    noun, total, lines = "call" if result.calls else "sample", len(result.sample_errors), []
    if total > 1 and errors:
        worst, ordered = max(errors, key=errors.__getitem__), sorted(errors.values())
        over = (
            count(total, noun)
            if len(errors) == total
            else f"the {len(errors):,} of {count(total, noun)} that ran"
        )
        figures = f"median {statistics.median(ordered):.2g}, mean {sum(ordered) / len(ordered):.2g}"
        figures = f"least {ordered[0]:.2g}, {figures}, most {ordered[-1]:.2g} at {noun} {worst}"
        lines.append(f"Final error over {over}: {figures if ordered[-1] else '0'}.")
    if total > len(result.searched) > 0:
        shown = f"The steps show {noun} {result.searched[0]}"
        lines.append(shown + (", on the reference's state." if result.calls else "."))
    tokens = [call for call in result.calls if call.actual_token is not None]
    if (at := first_flip(result)) is not None:
        call, flips = result.calls[at], sum(one.actual_token != one.expected_token for one in tokens)
        text = (
            f"The tokens first differ at call {at}: expected {call.expected_token}, got {call.actual_token}."
        )
        if call.margin is not None:
            usual = statistics.median(one.margin or 0 for one in tokens)
            text += (
                f" The reference's margin there is {call.margin:.2g}, and its median margin is {usual:.2g}."
            )
        lines.append(
            f"{text} {flips:,} of {count(len(tokens), 'token')} {'differs' if flips == 1 else 'differ'}."
        )
    elif tokens:
        lines.append(
            f"The target picks the reference's token in {'all ' * (len(tokens) == total)}{count(len(tokens), 'call')}."
        )
    return lines


def _outcome(result: Result) -> str:
    nodes = count(len(result.steps), "node")
    if result.findings and all(finding.kind == ACCURACY for finding in result.findings):
        if result.out_of_time:
            return "the final outputs are wrong, and the search is unfinished"
        return f"the final outputs are too far off, with no fault found in {nodes}"
    if groups := repeats(result):
        doubted = sum(group[0].doubtful for group in groups)
        amounts = {"fault": len(groups) - doubted, "disagreement": doubted}
        found = " and ".join(count(number, noun) for noun, number in amounts.items() if number)
        places = f" at {len(result.findings):,} places" if len(groups) < len(result.findings) else ""
        where = "where" if doubted == len(groups) else "and in a disagreement"
        doubt = f", {where} the reference may be the one at fault" if doubted else ""
        return f"{found}{places} in {nodes}{doubt}"
    if result.status == "match":
        return f"no fault in {nodes}"
    if result.traced:
        spoilt = any(step.verdict == "inherited" for step in result.steps)
        return (
            "NaN or infinity comes in with the inputs" if spoilt else f"no fault in those of {nodes} that ran"
        )
    if result.all_nan and not result.unexplained:
        return f'the output "{result.all_nan[0]}" is all NaN on the reference too, which proves nothing'
    if not result.unexplained:
        return f"no fault in those of {nodes} that were checked"
    from onnxdbg.measure.compare import mismatch

    unfinished = result.out_of_time or any(step.verdict == "unchecked" and step.ran for step in result.steps)
    search = "the search is unfinished" if unfinished else "no node explains it"
    if mismatch(*(tensor for tensor in result.outputs if tensor.actual_dtype)):
        return f"the final outputs are wrong, and {search}"
    return f"the final outputs are not known to be right, and {search}"


def repeats(result: Result) -> list[list[Finding]]:
    """Findings in graph order, with the repeats of each fault together."""
    groups: dict[object, list[Finding]] = {}
    for finding in result.findings:
        groups.setdefault(finding.repeat_key or id(finding), []).append(finding)
    return list(groups.values())


def title(finding: Finding) -> str:
    """Such as `n0 (TopK), output "i": dtype`."""
    nodes = some([f"{node} ({op})" for node, op in zip(finding.nodes, finding.op_types, strict=False)], 9)
    role = "input" if not nodes and finding.kind in FAILURES else "output"
    parts = [
        nodes or "The whole model",
        finding.tensor and f'{role} "{finding.tensor}"',
        finding.iteration is not None and f"iteration {finding.iteration}",
        f"call {finding.sample}" if finding.in_loop else finding.sample and f"sample {finding.sample}",
    ]
    return f"{', '.join(part for part in parts if isinstance(part, str) and part)}: {finding.kind}"


def further_facts(group: Sequence[Finding], most_places: int) -> list[str]:
    """What is known of a fault beside its message."""
    first, facts = group[0], []
    if first.cause:
        facts.append(f"Cause: {first.cause}")
    if first.source and (first.source.module or first.source.file):
        facts.append(f"Source: {first.source}")
    if first.replaced_by and first.replaced_by != first.nodes:
        noun = "node" if len(first.replaced_by) == 1 else "nodes"
        names = some([f'"{name}"' for name in first.replaced_by])
        facts.append(f"In the converted model, this became the {noun} {names}.")
    if places := [node for finding in group[1:] for node in finding.nodes[:1]]:
        facts.append(f"The same fault is at {count(len(places), 'more place')}: {some(places, most_places)}.")
    return facts


def produced(result: Result) -> dict[str, Tensor]:
    """The steps' outputs by name."""
    return {tensor.name: tensor for step in result.steps for tensor in step.outputs}


def output_errors(result: Result) -> dict[str, float]:
    """Of the outputs that differ: as `max_error` judges them, on their worst sample."""
    judged = {name: [e for e in errors if not math.isnan(e)] for name, errors in result.output_errors.items()}
    errors = {
        tensor.name: max(judged.get(tensor.name, ()), default=tensor.error or 0.0)
        for tensor in result.outputs
    }
    return {name: error for name, error in errors.items() if error}


def further_notes(result: Result) -> list[str]:
    """Without the warning about the outputs, which stands under the headline."""
    return [note for note in result.notes if note != result.outputs_warning]


def may_resume(result: Result) -> bool:
    return getattr(result, "resumable", False)


def may_repair(result: Result) -> bool:
    """Whether `repair()` is worth suggesting. A report that was loaded from a file has no model to edit."""
    return getattr(result, "repairable", False)


def unchecked(result: Result) -> dict[str, list[Step]]:
    """Steps that were not compared, by reason."""
    groups: dict[str, list[Step]] = {}
    for step in result.steps:
        if step.verdict == "unchecked":
            groups.setdefault(step.reason, []).append(step)
    return groups
