"""Comparing a model with a rewritten copy of it: quantized, half precision, simplified or optimised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnxdbg.errors import OnnxdbgError
from onnxdbg.graph.model import Model
from onnxdbg.locate.conclude import Inspector, conclude
from onnxdbg.locate.lab import Lab
from onnxdbg.locate.merge import culprits
from onnxdbg.locate.nested import prepare
from onnxdbg.locate.verdicts import Verdicts
from onnxdbg.records import Result
from onnxdbg.rewrite.fit import clips_heavily, misfits
from onnxdbg.rewrite.load import Rewrite, load_rewrite
from onnxdbg.rewrite.nested import with_bodies
from onnxdbg.rewrite.on_target import add_target, search_target
from onnxdbg.rewrite.search import Comparison
from onnxdbg.rewrite.sites import Metric, Ranking
from onnxdbg.rewrite.stand import Stand
from onnxdbg.rewrite.verdicts import Account
from onnxdbg.runner.store import Stored


def compare_with_rewrite(
    lab: Lab,
    model: Model,
    samples: Sequence[dict[str, Stored]],
    inspectors: Sequence[Inspector],
    converted: Any,
    names: Mapping[str, str] | None,
    metric: Metric | None,
) -> Result:
    """The rewrite is judged on the reference, then the target on the rewrite: each fault has one owner."""
    if metric is not None and not callable(metric):
        raise OnnxdbgError("metric must be a function (expected, actual) -> float of two dicts of outputs.")
    rewrite = load_rewrite(lab, model, converted, names)
    comparisons = [_compare(lab, model, feeds, rewrite) for feeds in samples]
    _judge_scales(lab, comparisons)
    each: list[Verdicts] = []
    searched: list[Verdicts] = []
    for comparison in comparisons:
        account = Account(comparison)
        result, known = with_bodies(account), culprits(each)
        if comparison.stand.runner.target is not lab.target.target:
            theirs = search_target(account, culprits(searched))
            searched += [theirs] if theirs else []
            add_target(account, result, theirs)
        result.findings = [f for f in result.findings if not f.nodes or not known.issuperset(f.nodes)]
        each.append(result)
    sites = Ranking(lab, comparisons, metric).run()
    report = conclude(lab, model, each, inspectors)
    report.sites, report._converted_graph = sites, rewrite.model.proto.SerializeToString()
    return report


def _compare(lab: Lab, model: Model, feeds: dict[str, Stored], rewrite: Rewrite) -> Comparison:
    bench = prepare(lab, model, feeds)
    comparison = Comparison(Stand(bench, rewrite, lab.reference))
    comparison.try_whole()
    if comparison.untouched.failure and lab.target.target is not lab.reference.target:
        on_target = Comparison(Stand(bench, rewrite, lab.target))
        on_target.try_whole()
        if on_target.untouched.values:
            lab.note("The reference cannot run the rewrite, so a fault may be the rewrite's or the target's.")
            comparison = on_target
    return comparison.run()


def _judge_scales(lab: Lab, comparisons: Sequence[Comparison]) -> None:
    """Whether a scale suits its tensor shows only beside the other scales, and over all samples."""
    judgements = [[one.judgement(region) for region in one.regions] for one in comparisons]
    fits = [[fit for judgement in sample for fit in judgement.fits] for sample in judgements]
    wrong = list(misfits(fits))
    for sample, fit, message in wrong:
        judgement = next(judgement for judgement in judgements[sample] if fit in judgement.fits)
        remedy = "Check the scale and the zero point, or calibrate on inputs like these."
        if judgement.verdict != "fault":
            judgement.convict("values", next(iter(judgement.own)), message, remedy)
    if not wrong and any(clips_heavily(fit) for sample in fits for fit in sample):
        lab.note("Many of the rewrite's scales clip these inputs, so it was calibrated on data unlike them.")
