"""Fills in `Finding.cause` once the search is over. Each target decides which experiments tell its parts apart."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import Case, Cause, Finding
from onnxdbg.base.status import FAILURES, WRONG_OUTPUT
from onnxdbg.engine.cases import RunnableCase
from onnxdbg.graph.model import Model
from onnxdbg.graph.source import short_path
from onnxdbg.worker.outcome import Outcome
from onnxdbg.worker.runner import OutOfTimeError, Runner
from onnxdbg.worker.target import Observation, Target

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
    """One finding's minimal case, as `Target.find_cause` gets it."""

    def __init__(self, finding: Finding, case: Case, target: Runner, reference: Runner) -> None:
        self.finding = finding
        self._case = RunnableCase.of(case, target.workspace)
        self.model, self.expected = self._case.model.proto, dict(self._case.expected)
        self._target, self._reference = target, reference
        self._outcomes: list[Outcome] = []

    def run(self, function: Callable[..., Any], *, until: str | None = None, **arguments: Any) -> Observation:
        experiment = {"module": function.__module__, "function": function.__name__, "arguments": arguments}
        run = self._case.run(self._target, until=until, experiment=experiment)
        self._outcomes.append(run.outcome)
        faulty = run.kind == self.finding.kind or bool(run.mismatch and self.finding.kind in WRONG_OUTPUT)
        return Observation(run.outcome, right=bool(run.outcome.values) and not run.kind, faulty=faulty)

    def on_reference(self, model: onnx.ModelProto) -> Outcome:
        self._outcomes.append(self._reference.run(Model(model), self._case.feeds))
        return self._outcomes[-1]

    def agree(self, first: Outcome, second: Outcome) -> bool:
        case, workspace = replace(self._case, expected=first.values), self._target.workspace
        return bool(first.values and second.values) and not case.judge(
            {n: second.values[n] for n in self.expected}, workspace
        )

    def close(self) -> None:
        for outcome in self._outcomes:
            outcome.discard()
