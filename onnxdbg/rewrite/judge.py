"""Each region's own error: the rewrite against the original, both given the reference's values."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, cast

import numpy as np

from onnxdbg.graph.index import Origin
from onnxdbg.graph.model import walk
from onnxdbg.inspectors._compare import Mismatch, mismatch, worst_element
from onnxdbg.inspectors._measure import HALF_MAX
from onnxdbg.inspectors._precision import Precision, is_float
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.failures import describe
from onnxdbg.locate.symptom import symptom
from onnxdbg.records import Limit, Tensor
from onnxdbg.rewrite.fit import Fit
from onnxdbg.rewrite.grids import QUANTIZED_OPS
from onnxdbg.rewrite.loss import Loss
from onnxdbg.rewrite.nodes import changes
from onnxdbg.rewrite.ordinary import Ordinary, Values
from onnxdbg.rewrite.pairs import CONVERSIONS
from onnxdbg.rewrite.regions import Layout, Region
from onnxdbg.rewrite.stand import Stand
from onnxdbg.runner.outcome import Failure, Outcome
from onnxdbg.runner.store import Stored


@dataclass
class Judgement:
    verdict: Literal["match", "tolerated", "inherited", "unchecked", "fault"]
    reason: str = ""
    kind: str = ""
    facts: list[str] = field(default_factory=list)
    tensor: str | None = None
    culprits: list[int] = field(default_factory=list)  # where the evidence names them
    own: dict[str, Tensor] = field(default_factory=dict)  # in the original's types
    raw: Values = field(default_factory=dict)  # the outputs as the rewrite has them
    lossy: bool = False
    actual: Values = field(default_factory=dict)
    baseline: Values = field(default_factory=dict)  # the original's answer to the inputs that the rewrite got
    fits: list[Fit] = field(default_factory=list)
    limit: Limit = field(default_factory=lambda: Limit(0.0, 0.0))

    @property
    def error(self) -> float:
        errors = [np.inf if tensor.error is None else tensor.error for tensor in self.own.values()]
        return max(errors, default=np.inf)

    def convict(self, kind: str, tensor: str | None, *facts: str | None) -> Judgement:
        self.verdict, self.kind, self.tensor, self.facts = "fault", kind, tensor, list(filter(None, facts))
        return self

    def rule(self, verdict: Literal["tolerated", "inherited", "unchecked"], reason: str) -> Judgement:
        self.verdict, self.reason = verdict, reason
        return self


def failed(failure: Failure) -> Judgement:
    message = describe(failure).replace("The target fails", "The rewrite fails")
    return Judgement("fault").convict(failure.kind, None, message)


def measured(stand: Stand, layout: Layout, region: Region, raw: Values) -> Judgement:
    """A match so far: only the errors are filled in."""
    loss = Loss(stand, layout, region, raw)
    limit = loss.before.limit(stand.lab.tolerance)
    actual = {name: stand.decoded(name, layout.pairs[name], raw[name]) for name in region.outputs}
    own = {name: stand.compare(name, layout.pairs[name], raw[name], limit, "isolated") for name in actual}
    return Judgement("match", own=own, raw=raw, lossy=loss.lossy, actual=actual, limit=limit)


class Judge:
    def __init__(
        self, stand: Stand, layout: Layout, region: Region, result: Judgement, given: Values
    ) -> None:
        """`result` is as `measured` left it, with its baseline; `given` holds the inputs of that baseline."""
        self.stand = stand
        self.layout = layout
        self.region = region
        self.result = result
        self.given = given

    @cached_property
    def loss(self) -> Loss:
        return Loss(self.stand, self.layout, self.region, self.result.raw)

    def run(self) -> Judgement:
        result, found = self.result, mismatch(*self.result.own.values())
        if found is None:
            return result
        if found.kind == "dtype":
            return self._convict(found)
        if self._is_random():
            return self._judge_random(found)
        if self._changes(sure=True):
            return self._convict(found)
        if spoilt := next((name for name in self.region.other_inputs if self._overflowed(name)), None):
            return result.rule("inherited", f'its input "{spoilt}" has overflowed')
        over_limit = found.kind == "values" and is_float(str(found.tensor.actual_dtype))
        if self.stand.lab.tolerance is not None and self.loss.lossy and over_limit:
            return self._convict(found)
        if found.kind == "nonfinite" and self.loss.lossy and _gains_nonfinite(found.tensor):
            return self._convict(found, self._overflow(found.tensor))
        if self.loss.lossy:
            return self._judge_lossy(found)
        if self._changes() or self._symptom(result.actual):
            return self._convict(found)
        return result.rule("tolerated", f"rounding in {self.loss.precision.name} explains its error")

    def _judge_lossy(self, found: Mismatch) -> Judgement:
        result, loss = self.result, self.loss
        ordinary = Ordinary(self.stand, loss, result.actual, self.given, result.baseline)
        with np.errstate(all="ignore"):
            explained = ordinary.explains()
            result.fits = ordinary.fits() if loss.quantized else []
            if not explained and not ordinary.altered:
                rest = {name: ordinary.unexplained(name, result.baseline) for name in result.actual}
                explained = not self._symptom(self.stand.lab.workspace.store(rest))
        if explained:
            return result.rule("tolerated", f"{loss.name} explains its error of {result.error:.2g}")
        if ordinary.unknown or self._quantizes_in_a_body():
            return result.rule(
                "unchecked", "the rewrite quantizes it in a way whose ordinary loss is not known"
            )
        ours = self.stand.ours
        readers = {at for one in ordinary.altered for at in ours.consumers[one.name]}
        result.culprits = sorted(readers.intersection(self.region.nodes))
        facts = [one.describe() for one in ordinary.altered] or self._scale_hint(found.tensor)
        return self._convict(found, *facts, *ordinary.overflowing_biases())

    def _judge_random(self, found: Mismatch) -> Judgement:
        if len(self.layout.actors(self.region)) > 1:
            return self.result.rule(
                "unchecked", "it is fused with a random node, whose values have no counterpart"
            )
        if found.kind == "shape" or self._changes():
            return self._convict(found)
        return self.result.rule("tolerated", "its values are random; later nodes got the reference's draw")

    def _convict(self, found: Mismatch, *facts: str | None) -> Judgement:
        element = worst_element(found.tensor) if found.kind in ("values", "nonfinite") else None
        message, by_scales = found.message, self.loss.lossy and self.stand.lab.tolerance is None
        if by_scales and found.kind == "values" and is_float(str(found.tensor.actual_dtype)):
            message = f"Relative L2 error {found.tensor.error:.3g}, which {self.loss.name} does not explain."
        return self.result.convict(found.kind, found.tensor.name, message, element, *facts)

    def _symptom(self, actual: Values) -> Mismatch | None:
        ours = self.stand.ours
        yardstick = _Yardstick(self.stand.bench, {**self.given, **self.result.baseline}, self.loss.precision)
        nodes = tuple(at for at in self.region.nodes if ours.ops[at] != "Constant") or self.region.nodes
        return symptom(yardstick, Trial(nodes, self.region.outputs, Outcome(dict(actual))))

    def _changes(self, *, sure: bool = False) -> list[str]:
        """Where one node became one node of the same operator, what was changed in it."""
        ours, theirs, actors = self.stand.ours, self.stand.theirs, self.layout.actors(self.region)
        others = [at for at in self.region.others if theirs.node_origin(at) == Origin.DATA]
        others = [at for at in others if theirs.ops[at] not in CONVERSIONS] or others
        if len(actors) != 1 or [theirs.ops[at] for at in others] != [ours.ops[actors[0]]]:
            return []
        return list(changes(ours, actors[0], theirs, others[0], sure=sure))

    def _is_random(self) -> bool:
        return not set(self.stand.ours.random).isdisjoint(self.region.nodes)

    def _quantizes_in_a_body(self) -> bool:
        theirs = self.stand.theirs
        containers = (theirs.nodes[at] for at in self.region.others if theirs.is_container(at))
        return any(node.op_type in QUANTIZED_OPS for node in walk(containers))

    def _overflowed(self, name: str) -> bool:
        expected = self.stand.bench.expected[name]
        if name not in self.stand.ours.producer or self.given[name] is expected:
            return False
        other = self.layout.pairs[name]
        fed = self.stand.compare(name, other, self.stand.fed(name, other), self.result.limit, "")
        return fed.error == np.inf

    def _overflow(self, tensor: Tensor) -> str | None:
        if self.loss.precision.name != "float16":
            return None
        values = [tensor.expected, *map(self.stand.bench.array, self.region.inputs)]
        floats = [np.abs(v) for v in values if isinstance(v, np.ndarray) and v.dtype.kind == "f"]
        largest = max(float(v[np.isfinite(v)].max(initial=0)) for v in floats)
        remedy = "Keep this node in float32."
        if largest > HALF_MAX:
            return f"Its values reach {largest:.3g}, and float16 ends at {HALF_MAX:.0f}. {remedy}"
        return f"A value on the way is too large or too small for float16. {remedy}"

    def _scale_hint(self, tensor: Tensor) -> list[str]:
        if not self.loss.quantized or tensor._difference is None or "float" not in str(tensor.actual_dtype):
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


class _Yardstick(Bench):
    """The original in the precision of one region of the rewrite, for the rules on rounding."""

    def __init__(self, bench: Bench, changed: Mapping[str, Stored], precision: Precision) -> None:
        expected = cast("dict[str, Stored]", ChainMap(dict(changed), bench.expected))
        super().__init__(bench.lab, bench.graph, bench.feeds, expected)
        self._precision = precision

    def precision(self, nodes: object) -> Precision:
        return self._precision
