"""One run of one model with nothing to compare: every tensor, and where NaN or infinity is first made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxdbg.base.records import Step
from onnxdbg.base.store import Stored
from onnxdbg.engine.found import Found, gather
from onnxdbg.engine.results import GraphResult, describe_failure, make_finding
from onnxdbg.engine.session import Session
from onnxdbg.graph.model import Model
from onnxdbg.measure.statistics import FLOAT16_MAX
from onnxdbg.search.trace.run import Run, holds, is_finite, run_exposed
from onnxdbg.search.trace.verdicts import judge_graph
from onnxdbg.worker.outcome import Outcome


def trace_model(
    session: Session, model: Model, samples: Sequence[dict[str, Stored]], on_reference: bool
) -> Found:
    """The session's target and reference are one runner."""
    each = []
    for feeds in samples:
        run = run_exposed(session, model, feeds, on_reference)
        # Exposing tensors undoes a converter's fusions, and a cut can invent a failure.
        untouched = session.target.run(model, feeds) if run.failed or not on_reference else None
        one = judge_graph(run, failure_is_real=untouched is None or untouched.failure is not None)
        if untouched and not one.findings:
            _check_untouched(run, untouched, one)
        _note_inputs(run, one)
        each.append(one)
    found = gather(session, model, each, ())
    return replace(found, traced=True, notes=[*found.notes, *_float16_notes(found.steps)])


def _check_untouched(run: Run, untouched: Outcome, result: GraphResult) -> None:
    """What goes wrong only in the model as the user runs it belongs to no node that a trace can see."""
    advice = "With every tensor exposed this does not happen; onnxdbg.diff (onnxdbg diff) finds the nodes."
    if untouched.failure:
        facts = [describe_failure(untouched.failure, "The model"), advice]
        result.findings.append(make_finding([], untouched.failure.kind, None, facts))
        return
    for place, exposed in enumerate(result.outputs):
        if exposed.name not in untouched.values:
            continue
        tensor = run.traced(exposed.name, untouched.values[exposed.name], "untouched")
        if is_finite(exposed) and not is_finite(tensor):
            facts = [f"The output holds {holds(tensor)}.", advice]
            result.findings.append(make_finding([], "nonfinite", tensor.name, facts))
        if is_finite(exposed) and (exposed.actual_dtype is None or not is_finite(tensor)):
            result.outputs[place] = tensor


def _note_inputs(run: Run, result: GraphResult) -> None:
    for tensor in result.inputs:
        if run.is_nonfinite_input(tensor.name):
            run.session.note(
                f'The input "{tensor.name}" already holds {holds(tensor)}. No node is blamed for that.'
            )


def _float16_notes(steps: Sequence[Step]) -> list[str]:
    sizes = {
        tensor.name: max(-measured.min, measured.max)
        for step in steps
        for tensor in (*step.operands, *step.outputs)
        if tensor.actual_dtype in ("float32", "float64") and (measured := tensor.statistics)
        if measured.min is not None and measured.max is not None
    }
    if over := [name for name, size in sizes.items() if size > FLOAT16_MAX]:
        others = f", and so would {len(over) - 1:,} more" if len(over) > 1 else ""
        return [
            f'"{over[0]}" reaches {sizes[over[0]]:.3g}, so it would overflow in float16{others}. '
            "This matters only if you convert the model to float16."
        ]
    return []
