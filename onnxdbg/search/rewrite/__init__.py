"""Comparing a model with a rewritten copy of it: quantized, half precision, simplified or optimised."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxdbg.base.store import Stored
from onnxdbg.engine.final_outputs import Metric
from onnxdbg.engine.found import Found, Inspector, gather
from onnxdbg.engine.reference_run import out_of_time, run_reference
from onnxdbg.engine.results import GraphResult, blamed_nodes
from onnxdbg.engine.session import Session
from onnxdbg.graph.model import Model
from onnxdbg.search.rewrite.bodies import compare_bodies
from onnxdbg.search.rewrite.calibration import clips_heavily, unsuitable_scales
from onnxdbg.search.rewrite.load import Rewrite
from onnxdbg.search.rewrite.mixing import Mixer
from onnxdbg.search.rewrite.on_target import add_target, search_target
from onnxdbg.search.rewrite.results import RewriteResults, note_error_on_this_cpu, outputs_note
from onnxdbg.search.rewrite.runner import RewriteRunner
from onnxdbg.search.rewrite.search import RewriteSearch
from onnxdbg.search.rewrite.sites import Ranking, exclusions
from onnxdbg.worker.runner import OutOfTimeError

__all__ = ["Mixer", "compare_with_rewrite", "exclusions"]


def compare_with_rewrite(
    session: Session,
    model: Model,
    samples: Sequence[Mapping[str, Stored]],
    inspectors: Sequence[Inspector],
    rewrite: Rewrite,
    metric: Metric | None,
) -> tuple[Found, Mixer]:
    """The rewrite is judged on the reference, then the target on the rewrite: each fault has one owner."""
    searches = [_compare(session, model, samples[0], rewrite)]
    with contextlib.suppress(OutOfTimeError):  # what the earlier samples showed still holds
        for feeds in samples[1:]:
            searches.append(_compare(session, model, feeds, rewrite))
    _judge_scales(session, searches)
    each: list[GraphResult] = []
    searched: list[GraphResult] = []
    for search in searches:
        results = RewriteResults(search)
        result, known = compare_bodies(results), blamed_nodes(each)
        if search.runner.worker.target is not session.target.target:
            theirs = search_target(results, blamed_nodes(searched))
            searched += [theirs] if theirs else []
            add_target(results, result, theirs)
        result.findings = [f for f in result.findings if not f.nodes or not known.issuperset(f.nodes)]
        result.outputs_note = outputs_note(search, result)
        each.append(result)
    each += [out_of_time(session, model, feeds) for feeds in samples[len(each) :]]
    runs = not any(search.untouched.failure for search in searches)
    sites = Ranking(session, searches, metric).run() if runs else []
    if runs and session.target is session.reference:
        note_error_on_this_cpu(searches[0])
    found, graph = gather(session, model, each, inspectors), rewrite.model.proto.SerializeToString()
    return replace(found, sites=sites, converted_graph=graph), Mixer(searches)


def _compare(session: Session, model: Model, feeds: Mapping[str, Stored], rewrite: Rewrite) -> RewriteSearch:
    trace = run_reference(session, model, feeds)
    search = RewriteSearch(RewriteRunner(trace, rewrite, session.reference))
    search.try_whole()
    if search.untouched.failure and session.target.target is not session.reference.target:
        on_target = RewriteSearch(RewriteRunner(trace, rewrite, session.target))
        on_target.try_whole()
        if on_target.untouched.values:
            session.note(
                "The reference cannot run the rewrite, so a fault may be the rewrite's or the target's."
            )
            search = on_target
    search.run()
    return search


def _judge_scales(session: Session, searches: Sequence[RewriteSearch]) -> None:
    """Whether a scale suits its tensor shows only beside the other scales, and over all samples."""
    checks = [[one.check(region) for region in one.regions] for one in searches]
    calibration = [[stats for check in sample for stats in check.calibration] for sample in checks]
    wrong = list(unsuitable_scales(calibration))
    for sample, stats, message in wrong:
        check = next(check for check in checks[sample] if stats in check.calibration)
        remedy = "Check the scale and the zero point, or calibrate on inputs like these."
        if check.verdict != "diverged":
            check.fail("values", next(iter(check.own)), message, remedy)
    if not wrong and any(clips_heavily(stats) for sample in calibration for stats in sample):
        session.note(
            "Many of the rewrite's scales clip these inputs, so it was calibrated on data unlike them."
        )
