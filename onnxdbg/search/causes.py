"""Fills in `Finding.cause` once the search is over. Each target decides which experiments tell its parts apart."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import Case, Cause, Finding
from onnxdbg.base.status import FAILURES, WRONG_OUTPUT
from onnxdbg.base.store import Stored
from onnxdbg.graph.model import Model
from onnxdbg.graph.source import short_path
from onnxdbg.measure.compare import compare, mismatch
from onnxdbg.worker.experiments import Observation
from onnxdbg.worker.outcome import Outcome
from onnxdbg.worker.runner import OutOfTimeError, Runner
from onnxdbg.worker.target import Target

# Experiments take milliseconds each; this only stops a converter that is slow even on a minimal case.
MOST_SECONDS = 30.0


def with_causes(findings: list[Finding], target: Runner, reference: Runner) -> list[Finding]:
    if type(target.target).find_cause is Target.find_cause or target is reference:
        return findings
    causes: dict[object, Cause | None] = {}
    deadline = min(target.deadline, time.monotonic() + MOST_SECONDS)
    with target.limited(timeout=target.timeout, deadline=deadline), contextlib.suppress(OutOfTimeError):
        for finding in findings:
            key = finding.repeat_key or finding
            if key not in causes:
                causes[key] = _find(finding, target, reference)
    return [replace(one, cause=one.cause or causes.get(one.repeat_key or one)) for one in findings]


def _find(finding: Finding, target: Runner, reference: Runner) -> Cause | None:
    # Each experiment would wait for a timeout again.
    if (
        finding.make_case is None
        or finding.kind not in (*WRONG_OUTPUT, *FAILURES)
        or finding.kind == "timeout"
    ):
        return None
    try:
        case = finding.make_case()
        if case.converted:  # the rewrite is at fault
            return None
        with contextlib.closing(CaseExperiments(finding, case, target, reference)) as experiments:
            cause = target.target.find_cause(experiments)
    except OnnxdbgError:  # a hint that cannot be had must not cost the report
        return None
    return cause and replace(cause, file=cause.file and short_path(cause.file))


class CaseExperiments:
    """Runs variants of one finding's minimal case, and judges them against its expected outputs."""

    def __init__(self, finding: Finding, case: Case, target: Runner, reference: Runner) -> None:
        self.finding = finding
        self.model = onnx.ModelProto.FromString(case.model)
        self._target, self._reference, self._limit = target, reference, case.limit
        self._feeds, self.expected = (
            target.workspace.store({name: value.read() for name, value in values.items()})
            for values in (case.inputs, case.expected)
        )
        self._outcomes: list[Outcome] = []

    def run(self, function: Callable[..., Any], *, until: str | None = None, **arguments: Any) -> Observation:
        experiment = {"module": function.__module__, "function": function.__name__, "arguments": arguments}
        outcome = self._target.run(Model(self.model), self._feeds, until=until, experiment=experiment)
        self._outcomes.append(outcome)
        if outcome.failure:
            kind = outcome.failure.kind
            return Observation(outcome, right=False, faulty=kind == self.finding.kind)
        if not outcome.values:
            return Observation(outcome, right=False, faulty=False)
        differs = self._differ(self.expected, outcome.values)
        return Observation(outcome, right=not differs, faulty=differs and self.finding.kind in WRONG_OUTPUT)

    def on_reference(self, model: onnx.ModelProto) -> Outcome:
        self._outcomes.append(self._reference.run(Model(model), self._feeds))
        return self._outcomes[-1]

    def agree(self, first: Outcome, second: Outcome) -> bool:
        return bool(first.values and second.values) and not self._differ(first.values, second.values)

    def close(self) -> None:
        for outcome in self._outcomes:
            outcome.discard()

    def _differ(self, expected: Mapping[str, Stored], actual: Mapping[str, Stored]) -> bool:
        tensors = []
        for name in self.expected:
            tensor = compare(
                name, expected[name], actual[name], self._limit, "isolated", self._target.workspace
            )
            if actual[name].untyped:
                tensor = replace(tensor, actual_dtype=tensor.expected_dtype)
            tensors.append(tensor)
        return mismatch(*tensors) is not None
