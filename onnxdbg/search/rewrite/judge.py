"""Each region's own error: the rewrite against the original, both given the reference's values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onnxdbg.base.records import Limit, Tensor, Verdict
from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.results import describe_failure
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph import ops
from onnxdbg.graph.index import Origin
from onnxdbg.graph.model import walk
from onnxdbg.measure.compare import Mismatch, mismatch, worst_element
from onnxdbg.measure.distance import HALF_MAX
from onnxdbg.measure.precision import is_float
from onnxdbg.search.rewrite.alignment import GraphAlignment, Region
from onnxdbg.search.rewrite.calibration import CalibrationStats
from onnxdbg.search.rewrite.nodes import changes
from onnxdbg.search.rewrite.precision_loss import PrecisionLoss
from onnxdbg.search.rewrite.quant_error import QuantErrorModel, Values
from onnxdbg.search.rewrite.quant_params import QUANTIZED_OPS
from onnxdbg.search.rewrite.runner import RewriteRunner
from onnxdbg.tolerance.groups import unexplained
from onnxdbg.tolerance.mismatch import is_compared_exactly, wrongly_moved
from onnxdbg.worker.outcome import Failure


@dataclass
class RegionCheck:
    """How one region did. It is at fault once `fail` has been called."""

    decision: Decision = field(default_factory=Reason.WITHIN_LIMIT)
    kind: str = ""
    failure: Failure | None = None
    facts: list[str] = field(default_factory=list)
    tensor: str | None = None
    culprits: list[int] = field(default_factory=list)  # where the evidence names them
    own: dict[str, Tensor] = field(default_factory=dict)  # in the original's types
    raw: Values = field(default_factory=dict)  # the outputs as the rewrite has them
    lossy: bool = False
    actual: Values = field(default_factory=dict)
    baseline: Values = field(default_factory=dict)  # the original's answer to the inputs that the rewrite got
    calibration: list[CalibrationStats] = field(default_factory=list)
    limit: Limit = field(default_factory=lambda: Limit(0.0, 0.0))

    @property
    def verdict(self) -> Verdict:
        return self.decision.verdict

    @property
    def error(self) -> float:
        errors = [np.inf if tensor.error is None else tensor.error for tensor in self.own.values()]
        return max(errors, default=np.inf)

    def fail(self, kind: str, tensor: str | None, *facts: str | None) -> RegionCheck:
        self.kind, self.tensor, self.facts = kind, tensor, list(filter(None, facts))
        return self.decide(Reason.AT_FAULT(self.facts[0]))

    def decide(self, decision: Decision) -> RegionCheck:
        self.decision = decision
        return self


def failed(failure: Failure) -> RegionCheck:
    return RegionCheck(failure=failure).fail(failure.kind, None, describe_failure(failure, "The rewrite"))


def measured(runner: RewriteRunner, alignment: GraphAlignment, region: Region, raw: Values) -> RegionCheck:
    """A match so far: only the errors are filled in."""
    loss = PrecisionLoss(runner, alignment, region, raw)
    limit = loss.before.limit(runner.session.tolerance)
    actual = {name: runner.decoded(name, alignment.pairs[name], raw[name]) for name in region.outputs}
    own = {name: runner.compare(name, alignment.pairs[name], raw[name], limit, "isolated") for name in actual}
    return RegionCheck(own=own, raw=raw, lossy=loss.lossy, actual=actual, limit=limit)


class RegionJudge:
    """Decides whether the difference of one region is a fault."""

    def __init__(
        self,
        runner: RewriteRunner,
        alignment: GraphAlignment,
        region: Region,
        result: RegionCheck,
        given: Values,
    ) -> None:
        """`result` is as `measured` left it, with its baseline; `given` holds the inputs of that baseline."""
        self.runner = runner
        self.alignment = alignment
        self.region = region
        self.result = result
        self.given = given

    @cached_property
    def loss(self) -> PrecisionLoss:
        return PrecisionLoss(self.runner, self.alignment, self.region, self.result.raw)

    def run(self) -> RegionCheck:
        result, found = self.result, mismatch(*self.result.own.values())
        if found is None:
            moved = self._wrongly_moved()
            return (
                result.fail(moved.kind, moved.tensor.name, moved.message, worst_element(moved.tensor))
                if moved
                else result
            )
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
        if self._changes() or self._unexplained(result.actual):
            return self._fail(found)
        return result.decide(Reason.BY_RULE(f"rounding in {self.loss.precision.name} explains its error"))

    def _wrongly_moved(self) -> Mismatch | None:
        trace, members = self.runner.trace, self.alignment.data_nodes(self.region)
        if not all(is_compared_exactly(trace, at) for at in members) or self.loss.quantized:
            return None
        for name, tensor in self.result.own.items():
            if found := wrongly_moved(tensor, self.loss.precision):
                self.result.own[name] = found.tensor
                return found
        return None

    def _judge_lossy(self, found: Mismatch) -> RegionCheck:
        result, loss = self.result, self.loss
        model = QuantErrorModel(self.runner, loss, result.actual, self.given, result.baseline)
        with np.errstate(all="ignore"):
            explained = model.explains()
            result.calibration = model.calibration() if loss.quantized else []
            if not explained and not model.altered:
                rest = {name: model.unexplained(name, result.baseline) for name in result.actual}
                explained = not self._unexplained(self.runner.session.workspace.store(rest))
        if explained:
            return result.decide(Reason.BY_RULE(f"{loss.name} explains its error of {result.error:.2g}"))
        if model.unknown or self._quantizes_in_a_body():
            return result.decide(Reason.UNKNOWN_QUANTIZATION())
        ours = self.runner.ours
        readers = {at for one in model.altered for at in ours.consumers[one.name]}
        result.culprits = sorted(readers.intersection(self.region.nodes))
        facts = [one.describe() for one in model.altered] or self._scale_hint(found.tensor)
        return self._fail(found, *facts, *model.overflowing_biases())

    def _judge_random(self, found: Mismatch) -> RegionCheck:
        if len(self.alignment.data_nodes(self.region)) > 1:
            return self.result.decide(Reason.BESIDE_RANDOM())
        if found.kind == "shape" or self._changes():
            return self._fail(found)
        return self.result.decide(Reason.RANDOM())

    def _fail(self, found: Mismatch, *facts: str | None) -> RegionCheck:
        element = worst_element(found.tensor) if found.kind in ("values", "nonfinite") else None
        message, by_scales = found.message, self.loss.lossy and self.runner.session.tolerance is None
        if by_scales and found.kind == "values" and is_float(str(found.tensor.actual_dtype)):
            message = f"Relative L2 error {found.tensor.error:.3g}, which {self.loss.name} does not explain."
        return self.result.fail(found.kind, found.tensor.name, message, element, *facts)

    def _unexplained(self, actual: Values) -> Mismatch | None:
        ours = self.runner.ours
        trace, changed = self.runner.trace, {**self.given, **self.result.baseline}
        # The original in the precision of this region, for the rules on rounding.
        rounded = replace(trace, expected=trace.overlaid(changed), fixed_precision=self.loss.precision)
        nodes = tuple(at for at in self.region.nodes if ours.ops[at] != "Constant") or self.region.nodes
        return unexplained(
            SubgraphRun.of(
                rounded, nodes, actual, _RegionRunner(rounded, self.runner, self.alignment, self.region).rerun
            )
        )

    def _changes(self, *, sure: bool = False) -> list[str]:
        """Where one node became one node of the same operator, what was changed in it."""
        ours, theirs, data_nodes = (
            self.runner.ours,
            self.runner.theirs,
            self.alignment.data_nodes(self.region),
        )
        others = [at for at in self.region.others if theirs.node_origin(at) == Origin.DATA]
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
        if name not in self.runner.ours.producer or self.given[name] is expected:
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


class _RegionRunner(SubgraphRunner):
    """Gives the rules' retests the rewrite's region, where they would otherwise run the original's nodes."""

    def __init__(
        self, trace: ReferenceTrace, runner: RewriteRunner, alignment: GraphAlignment, region: Region
    ) -> None:
        super().__init__(trace)
        self._runner, self._pairs, self._region = runner, alignment.pairs, region

    def run_on(
        self,
        given: Mapping[str, Stored],
        nodes: Sequence[int],
        outputs: Sequence[str],
        *,
        apart: bool = False,
    ) -> SubgraphRun:
        runner, pairs, values = self._runner, self._pairs, {}
        if given.keys() <= set(self._region.other_inputs):
            fed = {pairs[name].name: runner.fed(name, pairs[name]) for name in self._region.other_inputs}
            for name, value in given.items():
                quant, dtype = pairs[name].quant, numpy_dtype(fed[pairs[name].name].dtype)
                fed[pairs[name].name] = runner.store(
                    quant.encode(value.read()) if quant else value.read().astype(dtype)
                )
            raw = runner.on_rewrite(self._region.others, [pairs[name].name for name in outputs], fed).values
            values = {
                name: runner.decoded(name, pairs[name], raw[pairs[name].name]) for name in outputs if raw
            }
        return SubgraphRun.of(self.trace, nodes, values)
