"""What there is to say about the final outputs of a rewrite, beyond their error."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping

from onnxdbg.base.store import Stored
from onnxdbg.base.thresholds import FAR_APART, OTHER_ERROR_FACTOR
from onnxdbg.engine.final_outputs import describe_distance
from onnxdbg.engine.results import GraphResult
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.rewrite.search import RewriteSearch
from onnxdbg.targets import ORT
from onnxdbg.worker.runner import OutOfTimeError


def outputs_note(comparison: RewriteSearch, result: GraphResult) -> str:
    """How far they differ, and why."""
    if not mismatch(*result.outputs):
        return ""
    checks = [comparison.check(region) for region in comparison.regions]
    allowed = [
        (check, region)
        for check, region in zip(checks, comparison.regions, strict=True)
        if check.verdict == "tolerated"
    ]
    cause = "Each region is right on the inputs that it gets, and their rounding adds up."
    if any(check.lossy for check in checks):
        cause = "The rewrite gives up precision, and no region loses more than its types and scales explain."
    elif allowed:
        check, region = max(allowed, key=lambda pair: pair[0].error)
        where = comparison.runner.ours.label(region.nodes[-1])
        cause = f"The largest own error is tolerated, at {where}: {check.decision}."
    return f"{describe_distance(result.outputs)} {cause}"


def note_error_on_this_cpu(comparison: RewriteSearch) -> None:
    """The reference computes what the rewrite says. onnxruntime, as people run it, may saturate or skip roundings."""
    runner, session, pairs = comparison.runner, comparison.session, comparison.alignment.pairs
    lossy = any(comparison.check(region).lossy for region in comparison.regions)
    if not lossy or runner.theirs.random or not isinstance(session.reference.target, ORT):
        return

    def error(values: Mapping[str, Stored]) -> float:
        names = [name for name in runner.ours.outputs if name in pairs and pairs[name].name in values]
        errors = (comparison.against_reference(name, values[pairs[name].name], "").error for name in names)
        return max((math.inf if error is None else error for error in errors), default=math.nan)

    plain = session.runner(ORT(python=session.reference.target.python), session.timeout)
    plain.deadline = session.deadline
    with contextlib.suppress(OutOfTimeError):
        here, shown = (
            error(plain.run(runner.theirs.model, runner.feeds(pairs)).values),
            error(comparison.untouched.values),
        )
        if max(here, shown) > max(FAR_APART[0], OTHER_ERROR_FACTOR * min(here, shown)) and not math.isnan(
            here
        ):
            session.note(
                f"onnxruntime on this CPU gives the rewrite an error of {here:.2g}, not the {shown:.2g} shown here. "
                'That is the error of the rewrite computed exactly as written. The target "ort" shows where they part.'
            )
