"""The one step from what a search found to a Result. Its status follows from it, in base/status.py."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from onnxdbg.base.records import Result
from onnxdbg.engine.data_sets import compare_data_sets
from onnxdbg.engine.final_outputs import Accuracy, FinalOutputs, Rounded
from onnxdbg.engine.found import Found
from onnxdbg.graph.source import with_sources


def conclude(
    found: Found,
    *,
    model_name: str = "",
    reads: Sequence[str] = (),
    inputs: Any = None,
    accuracy: Accuracy = Accuracy(),  # noqa: B008
    rounded: Rounded = lambda sample, precision: (),
    corrected: Collection[tuple[str, str]] = (),
) -> Result:
    """`inputs` are as the user gave them, since a data set among them holds expected outputs too."""
    found = without_corrected(found, corrected)
    # A trace compares nothing, and has findings of its own for NaN.
    final = FinalOutputs(replace(found, sample_outputs=[]) if found.traced else found, accuracy, rounded)
    findings = [replace(one, in_loop=bool(found.calls)) for one in (*found.findings, *final.findings())]
    shown = next((place for place, one in enumerate(found.each) if one.findings), 0)
    searched = [
        found.number(place) for place in sorted(range(len(found.each)), key=lambda place: place != shown)
    ]
    warning = final.warning() if not findings and found.coverage == 1 and found.outputs_explained else ""
    distances = [] if found.findings else [one.outputs_note for one in found.each]
    on_outputs = [note for note in (warning, *distances) if note][:1]
    disagreement, on_data_sets = compare_data_sets(found, inputs)
    return with_sources(
        Result(
            target=found.target,
            reference=found.reference,
            coverage=found.coverage,
            findings=findings,
            steps=found.steps,
            outputs=found.outputs,
            notes=[*disagreement, *on_outputs, *found.notes, *on_data_sets, *final.notes()],
            log=found.log,
            sites=found.sites,
            inputs=found.inputs,
            model_graph=found.model.proto.SerializeToString(),
            converted_graph=found.converted_graph,
            unexplained=not found.outputs_explained
            or bool(disagreement)
            or not (findings or final.are_complete),
            model_name=model_name or found.model.proto.graph.name,
            traced=found.traced,
            out_of_time=found.out_of_time,
            outputs_warning=warning,
            final_error=None if found.traced else final.final_error,
            output_errors=final.output_errors,
            max_error=accuracy.max_error,
            max_error_given=not accuracy.is_default,
            all_nan=final.all_nan,
            help=list(dict.fromkeys(phrase for one in found.each for phrase in one.help)),
            changes=list(found.changes),
            size_limit=found.size_limit,
            sample_errors=final.sample_errors,
            searched=searched,
            calls=list(found.calls),
            sample_outputs=found.sample_outputs,
            reads=list(reads),
        )
    )


def without_corrected(found: Found, corrected: Collection[tuple[str, str]]) -> Found:
    """A fault, given as (node, kind), is no finding where the very next node of a repair's edit puts it right.

    The node alone is still wrong, and a search finds it again, but nothing outside the edit sees that.
    """
    cleared = [
        f for f in found.findings if len(f.replaced_by) == 1 and (f.replaced_by[0], f.kind) in corrected
    ]
    findings = [finding for finding in found.findings if finding not in cleared]
    blamed = {node for finding in findings for node in finding.nodes}
    reasons = {
        node: f"the target gives it a wrong {finding.kind}, which the edit puts right"
        for finding in cleared
        for node in finding.nodes
        if node not in blamed
    }
    steps = [
        replace(s, verdict="match", reason=reasons[s.node]) if s.node in reasons else s for s in found.steps
    ]
    return replace(found, findings=findings, steps=steps)
