"""Each region's own error: the rewrite against the original, both given the reference's values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onnxdbg.base.records import Limit, Tensor
from onnxdbg.base.store import numpy_dtype
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.results import describe_failure
from onnxdbg.graph import ops
from onnxdbg.graph.model import walk
from onnxdbg.measure.compare import Mismatch, mismatch
from onnxdbg.measure.distance import HALF_MAX
from onnxdbg.measure.precision import is_float
from onnxdbg.search.regions.cut import Region, Values
from onnxdbg.search.regions.judge import RegionCheck, explain
from onnxdbg.search.rewrite.calibration import CalibrationStats
from onnxdbg.search.rewrite.pairs import GraphAlignment, changes
from onnxdbg.search.rewrite.precision_loss import PrecisionLoss, QuantErrorModel
from onnxdbg.search.rewrite.quant_params import QUANTIZED_OPS
from onnxdbg.search.rewrite.runner import RewriteRunner
from onnxdbg.tolerance.mismatch import is_compared_exactly, wrongly_moved
from onnxdbg.worker.outcome import Failure


@dataclass
class RewriteCheck(RegionCheck):
    """`own` and `actual` are in the original's types."""

    raw: Values = field(default_factory=dict)  # the outputs as the rewrite has them
    given: Values = field(default_factory=dict)  # the inputs as the rewrite's types round them
    baseline: Values = field(default_factory=dict)  # the original's answer to those
    culprits: list[int] = field(default_factory=list)  # where the evidence names them
    calibration: list[CalibrationStats] = field(default_factory=list)
    limit: Limit = field(default_factory=lambda: Limit(0.0, 0.0))


def failed(failure: Failure) -> RewriteCheck:
    return RewriteCheck(failure=failure).fail(failure.kind, None, describe_failure(failure, "The rewrite"))


def measured(runner: RewriteRunner, alignment: GraphAlignment, region: Region, raw: Values) -> RewriteCheck:
    """`raw` goes by the rewrite's names."""
    pairs, raw = alignment.pairs, {name: raw[alignment.pairs[name].name] for name in region.outputs}
    loss = PrecisionLoss(runner, alignment, region, raw)
    limit = loss.before.limit(runner.session.tolerance)
    actual = {name: runner.decoded(name, pairs[name], raw[name]) for name in region.outputs}
    own = {name: runner.compare(name, pairs[name], raw[name], limit, "isolated") for name in actual}
    return RewriteCheck(own=own, raw=raw, lossy=loss.lossy, actual=actual, limit=limit)


@dataclass
class RewriteJudge:
    """Decides whether the difference of one region is a fault."""

    runner: RewriteRunner
    alignment: GraphAlignment
    region: Region
    result: RewriteCheck

    @cached_property
    def loss(self) -> PrecisionLoss:
        return PrecisionLoss(self.runner, self.alignment, self.region, self.result.raw)

    def run(self) -> RewriteCheck:
        result, found = self.result, mismatch(*self.result.own.values())
        if found is None:
            return result.differs(moved) if (moved := self._wrongly_moved()) else result
        if found.kind == "dtype":
            return self._fail(found)
        if self._is_random():
            return self._judge_random(found)
        if self._changes(sure=True):
            return self._fail(found)
        if overflowed := next((name for name in self.region.other_inputs if self._overflowed(name)), None):
            return result.decide(Reason.INPUT_OVERFLOWED(overflowed))
        over_limit = found.kind == "values" and is_float(str(found.tensor.actual_dtype))
        if self.runner.session.tolerance is not None and self.loss.lossy and over_limit:
            return self._fail(found)
        if found.kind == "nonfinite" and self.loss.lossy and _gains_nonfinite(found.tensor):
            return self._fail(found, self._overflow(found.tensor))
        if self.loss.lossy:
            return self._judge_lossy(found)
        if self._changes() or isinstance(decision := self._explain(result.actual), Mismatch):
            return self._fail(found)
        if decision.verdict == "unchecked":
            return result.decide(decision)
        return result.decide(Reason.BY_RULE(f"rounding in {self.loss.precision.name} explains its error"))

    def _wrongly_moved(self) -> Mismatch | None:
        trace, members = self.runner.trace, self.runner.ours.main_nodes(self.region.nodes)
        if not all(is_compared_exactly(trace, at) for at in members) or self.loss.quantized:
            return None
        for name, tensor in self.result.own.items():
            if found := wrongly_moved(tensor, self.loss.precision):
                self.result.own[name] = found.tensor
                return found
        return None

    def _judge_lossy(self, found: Mismatch) -> RewriteCheck:
        result, loss = self.result, self.loss
        model = QuantErrorModel(self.runner, loss, result.actual, self.result.given, result.baseline)
        with np.errstate(all="ignore"):
            explained = model.explains()
            result.calibration = model.calibration() if loss.quantized else []
            if not explained and not model.altered:
                rest = {name: model.unexplained(name, result.baseline) for name in result.actual}
                explained = isinstance(self._explain(self.runner.session.workspace.store(rest)), Decision)
        if explained:
            return result.decide(Reason.BY_RULE(f"{loss.name} explains its error of {result.error:.2g}"))
        if model.unknown or self._quantizes_in_a_body():
            return result.decide(Reason.UNKNOWN_QUANTIZATION())
        ours = self.runner.ours
        readers = {at for one in model.altered for at in ours.consumers[one.name]}
        result.culprits = sorted(readers.intersection(self.region.nodes))
        facts = [one.describe() for one in model.altered] or self._scale_hint(found.tensor)
        return self._fail(found, *facts, *model.overflowing_biases())

    def _judge_random(self, found: Mismatch) -> RewriteCheck:
        if len(self.runner.ours.main_nodes(self.region.nodes)) > 1:
            return self.result.decide(Reason.BESIDE_RANDOM())
        if found.kind == "shape" or self._changes():
            return self._fail(found)
        return self.result.decide(Reason.RANDOM())

    def _fail(self, found: Mismatch, *facts: str | None) -> RewriteCheck:
        by_scales = self.loss.lossy and self.runner.session.tolerance is None
        if by_scales and found.kind == "values" and is_float(str(found.tensor.actual_dtype)):
            message = f"Relative L2 error {found.tensor.error:.3g}, which {self.loss.name} does not explain."
            found = Mismatch(found.kind, message, found.tensor)
        return self.result.differs(found, *facts)

    def _explain(self, actual: Values) -> Decision | Mismatch:
        trace, changed = self.runner.trace, {**self.result.given, **self.result.baseline}
        # The original in the precision of this region, for the rules on rounding.
        rounded = replace(trace, expected=trace.overlaid(changed), fixed_precision=self.loss.precision)
        return explain(rounded, self.region, actual, self._rerun)

    def _rerun(self, given: Values, nodes: Sequence[int], outputs: Sequence[str]) -> Values:
        """The rewrite's side of the region, on other inputs."""
        runner, pairs = self.runner, self.alignment.pairs
        if not given.keys() <= set(self.region.other_inputs):
            return {}
        fed = dict(self.loss.fed)
        for name, value in given.items():
            quant, dtype = pairs[name].quant, numpy_dtype(fed[pairs[name].name].dtype)
            fed[pairs[name].name] = runner.store(
                quant.encode(value.read()) if quant else value.read().astype(dtype)
            )
        raw = runner.on_rewrite(self.region.others, self.alignment.their_names(outputs), fed).values
        return {name: runner.decoded(name, pairs[name], raw[pairs[name].name]) for name in outputs if raw}

    def _changes(self, *, sure: bool = False) -> list[str]:
        """Where one node became one node of the same operator, what was changed in it."""
        ours, theirs = self.runner.ours, self.runner.theirs
        data_nodes, others = ours.main_nodes(self.region.nodes), theirs.on_data(self.region.others)
        others = [at for at in others if theirs.ops[at] not in ops.CONVERSIONS] or others
        if len(data_nodes) != 1 or [theirs.ops[at] for at in others] != [ours.ops[data_nodes[0]]]:
            return []
        return list(changes(ours, data_nodes[0], theirs, others[0], sure=sure))

    def _is_random(self) -> bool:
        return not set(self.runner.ours.random).isdisjoint(self.region.nodes)

    def _quantizes_in_a_body(self) -> bool:
        theirs = self.runner.theirs
        containers = (theirs.nodes[at] for at in self.region.others if theirs.is_container(at))
        return any(node.op_type in QUANTIZED_OPS for node in walk(containers))

    def _overflowed(self, name: str) -> bool:
        expected = self.runner.trace.expected[name]
        if name not in self.runner.ours.producer or self.result.given[name] is expected:
            return False
        other = self.alignment.pairs[name]
        fed = self.runner.compare(name, other, self.runner.fed(name, other), self.result.limit, "")
        return fed.error == np.inf

    def _overflow(self, tensor: Tensor) -> str | None:
        if self.loss.precision.name != "float16":
            return None
        values = [tensor.expected, *map(self.runner.trace.array, self.region.inputs)]
        floats = [np.abs(v) for v in values if isinstance(v, np.ndarray) and v.dtype.kind == "f"]
        largest = max(float(v[np.isfinite(v)].max(initial=0)) for v in floats)
        remedy = "Keep this node in float32."
        if self.loss.computes_in_float32:
            remedy = "It computes in float32 already, but a Cast to float16 stands beside it. "
            remedy += "Keep its neighbours in float32 too, with no Cast between."
        if largest > HALF_MAX:
            return f"Its values reach {largest:.3g}, and float16 ends at {HALF_MAX:.0f}. {remedy}"
        return f"A value on the way is too large or too small for float16. {remedy}"

    def _scale_hint(self, tensor: Tensor) -> list[str]:
        if not self.loss.quantized or tensor.difference is None or "float" not in str(tensor.actual_dtype):
            return []
        right, got = (np.nan_to_num(a.astype(np.float64)).ravel() for a in (tensor.expected, tensor.actual))
        gap, gain = got - right, float(got @ right / (right @ right or 1))
        if np.linalg.norm(got - gain * right) < np.linalg.norm(gap) / 2:
            return [f"The values are {gain:.3g} times as large, so check the scales."]
        return (
            [f"The values are shifted by {gap.mean():.3g}, so check the zero points."]
            if gap.std() < abs(gap.mean()) / 2
            else []
        )


def _gains_nonfinite(tensor: Tensor) -> bool:
    expected, actual = tensor.expected, tensor.actual
    return not isinstance(actual, np.ndarray) or bool((np.isfinite(expected) & ~np.isfinite(actual)).any())
