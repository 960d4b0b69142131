"""A model that is fed its own outputs, call after call.

The reference's calls become samples, so the search judges each node on the right state and finds faults. Then the
target carries its own state through the same calls, which shows what builds up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import count, some
from onnxdbg.base.records import Call, Finding, Tensor
from onnxdbg.base.status import ACCURACY
from onnxdbg.base.store import Stored
from onnxdbg.engine.final_outputs import Accuracy, final_error
from onnxdbg.engine.found import Found, Measured
from onnxdbg.engine.output_origins import OutputOrigins
from onnxdbg.engine.reference_run import run_reference
from onnxdbg.engine.results import describe_failure, make_finding
from onnxdbg.engine.session import Session
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model
from onnxdbg.inputs.feedback import ASK, Feedback, UserFunction, last_logits, read_feedback
from onnxdbg.measure.outputs import output_error
from onnxdbg.measure.precision import Precision
from onnxdbg.search.samples import ReferenceFailsError, Values, WholeModel, run_on_reference
from onnxdbg.worker.outcome import Failure
from onnxdbg.worker.runner import OutOfTimeError


@dataclass(frozen=True)
class Link:
    """How the target gets from one call to the next. Any other input that changes is the reference's."""

    carried: Mapping[str, str]  # input -> output
    derived: Sequence[str]
    shared: Sequence[str]


@dataclass(frozen=True)
class Loop:
    """All calls on the reference."""

    feedback: Feedback
    inputs: list[Values]
    outputs: list[Values] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    states: dict[str, None] = field(default_factory=dict)  # the outputs that are fed back, in order

    def state_updates(self, graph: Graph) -> list[list[str]]:
        """For each state, the nodes that it passes through on its way from one call to the next."""
        pairs = {pair: None for link in self.links for pair in link.carried.items()}
        pairs |= {
            (name, output): None for link in self.links for name in link.derived for output in self.states
        }
        everything, found = range(len(graph)), []
        for name, output in pairs:
            readers = graph.consumers.get(name, ())
            before = graph.producers_of([output])
            path = {*readers, *graph.downstream(readers, everything)}.intersection(before)
            found.append([graph.names[at] for at in sorted(path)])
        return [nodes for nodes in found if nodes]


def run_reference_loop(
    session: Session, model: Model, samples: Sequence[Values], feedback: Any, calls: int
) -> Loop:
    """Several samples are a stream: each gives the inputs of one call, apart from those that are fed back."""
    loop = Loop(read_feedback(feedback, model.proto.graph), [samples[0]])
    if len(samples) > 1 and not isinstance(loop.feedback, UserFunction) and loop.feedback.tokens:
        raise OnnxdbgError(
            f"With feedback, the tokens in {loop.feedback.tokens.name!r} are generated from one prompt, but "
            f"{len(samples):,} samples came. Give one, or put several prompts into one batch."
        )

    def feeds() -> Iterator[Values]:
        yield samples[0]
        while len(loop.inputs) < calls and _extend(session, loop, samples[len(loop.inputs) % len(samples)]):
            session.tell(f"call {len(loop.inputs):,} of {calls:,} on the reference")
            yield loop.inputs[-1]

    try:
        for outputs in run_on_reference(session, model, feeds()):
            loop.outputs.append(outputs)
    except ReferenceFailsError as error:
        call, name = len(loop.outputs), session.reference.target.name
        if not call:
            run_reference(session, model, samples[0])  # which names the node
        advice = ASK if call == 1 else f"If the model goes no further, give calls={call} (--calls {call})."
        raise OnnxdbgError(
            f"The reference ({name}) cannot run call {call}: {error}\n"
            f"Between calls, {loop.feedback.describe()}. {advice}"
        ) from None
    stream = " Each sample gave the other inputs of one call." * (len(samples) > 1)
    session.note(
        f"The model was called {count(len(loop.inputs), 'time')}: {loop.feedback.describe()}.{stream}"
    )
    return loop


def _extend(session: Session, loop: Loop, sample: Values) -> bool:
    """Add the inputs of the next call, unless the user's function says to stop."""
    before, produced = loop.inputs[-1], loop.outputs[-1]
    inputs, outputs = _read(before), _read(produced)
    if (step := loop.feedback.advance(inputs, outputs)) is None:
        return False
    if (
        isinstance(loop.feedback, UserFunction)
        and step.derived
        and not any(one.derived for one in loop.links)
    ):
        loop.feedback.check_repeatable(inputs, outputs, step)
    made = session.workspace.store({**step.shared, **step.derived})
    made |= {name: produced[output] for name, output in step.carried.items()}
    streamed = {
        name: value for name, value in sample.items() if name not in made and sample is not loop.inputs[0]
    }
    loop.inputs.append({**before, **streamed, **made})
    loop.links.append(Link(step.carried, list(step.derived), [*step.shared, *streamed]))
    loop.states.update(dict.fromkeys([*step.carried.values(), *step.sources]))
    return True


def _read(values: Values) -> dict[str, Any]:
    return {name: value.read() for name, value in values.items()}


class TargetLoop:
    """The same calls on the target, with its own state and the reference's tokens."""

    def __init__(
        self,
        whole: WholeModel,
        loop: Loop,
        found: Found,
        accuracy: Accuracy,
        rounded: Callable[[Values, Precision], Sequence[Mapping[str, Any]]],
    ) -> None:
        self.whole, self.session, self.loop, self.found = whole, whole.session, loop, found
        self._accuracy, self._rounded, self._origins = accuracy, rounded, OutputOrigins(found)
        self._traits = {name: self._origins.traits(0, name) for name in loop.outputs[0]}
        self._errors: list[dict[str, float]] = []  # by call and output
        self._measured: list[Measured] = []
        self._calls: list[Call] = []

    def run(self) -> Found:
        session, found, loop = self.session, self.found, self.loop
        failure, is_complete = None, False
        if self.whole.is_random:
            session.note(
                "The model draws random numbers, so each call was compared only on the reference's state."
            )
        elif not session.out_of_time and any(
            tensor.actual_dtype for each in found.sample_outputs for tensor in each
        ):
            try:
                failure = self._run_calls()
                is_complete = len(self._calls) == len(loop.outputs)
            except OutOfTimeError:
                session.note_out_of_time()
        findings = list(found.findings)
        if failure and not findings:
            facts = [describe_failure(failure), "It does so on its own state, and not on the reference's."]
            findings.append(replace(make_finding([], failure.kind, None, facts), sample=len(self._calls)))
        if not (findings and self._accuracy.is_default):
            findings += self._drift()
        unreached = range(len(self._calls), len(loop.outputs))
        return replace(
            found,
            findings=findings,
            outputs_explained=found.outputs_explained and (is_complete or bool(findings)),
            notes=list(session.notes),
            out_of_time=session.out_of_time,
            calls=[*self._calls, *(self._record(at, {}, None, None) for at in unreached)],
            measured=[*self._measured, *(Measured() for _ in unreached)],
        )

    def _run_calls(self) -> Failure | None:
        loop, last = self.loop, dict[str, Stored]()

        def feeds() -> Iterator[tuple[Values, Values]]:
            fed = loop.inputs[0]
            yield fed, loop.outputs[0]
            for link, theirs, expected in zip(loop.links, loop.inputs[1:], loop.outputs[1:], strict=True):
                own = {name: last[output] for name, output in link.carried.items()}
                if link.derived and isinstance(loop.feedback, UserFunction):
                    derived = loop.feedback.derive(_read(fed), _read(last))
                    own |= self.session.workspace.store({n: derived[n] for n in link.derived if n in derived})
                fed = {**fed, **{name: theirs[name] for name in (*link.shared, *link.derived)}, **own}
                yield fed, expected

        for at, outcome in enumerate(self.whole.run_each(feeds())):
            self.session.tell(f"call {at + 1:,} of {len(loop.outputs):,} on the target")
            if outcome.failure:
                return outcome.failure
            last.update(outcome.values)
            tensors = self.whole.compared(loop.outputs[at], outcome.values)
            self._see(at, tensors, outcome.values)
            fed_back = (tensor for tensor in tensors if tensor.name in loop.states)
            if any(
                (t.expected_dtype, t.expected_shape) != (t.actual_dtype, t.actual_shape) for t in fed_back
            ):
                break
        return None

    def _see(self, at: int, tensors: Sequence[Tensor], actual: Values) -> None:
        errors, metric = self._errors_of(at, tensors), self._accuracy.metric
        states = [error for name, error in errors.items() if name in self.loop.states]
        others = [error for name, error in errors.items() if name not in self.loop.states]
        error = final_error(tensors, metric) if metric else max(others or states, default=0.0)
        self._errors.append(errors)
        self._measured.append(
            Measured(error, {}) if metric else Measured(max(errors.values(), default=0.0), errors)
        )
        self._calls.append(self._record(at, actual, error, max(states, default=None)))

    def _errors_of(self, at: int, tensors: Sequence[Tensor]) -> dict[str, float]:
        """A token that the model picks itself is left out, since a near tie may flip it."""
        draws: list[Sequence[Mapping[str, Any]]] = []

        def rounded(name: str) -> list[Any]:
            draws[:] = draws or [self._rounded(self.loop.inputs[at], self._origins.precision)]
            return [draw[name] for draw in draws[0] if name in draw]

        limit, errors = math.inf if self._accuracy.metric else self._accuracy.max_error, {}
        for tensor in tensors:
            if tensor.name != self.loop.feedback.token_output:
                traits = replace(
                    self._traits[tensor.name], limit=limit, rounded=partial(rounded, tensor.name)
                )
                found = output_error(tensor, traits)
                errors[tensor.name] = found.error if found else math.inf
        return errors

    def _record(self, at: int, actual: Values, error: float | None, state_error: float | None) -> Call:
        """The tokens are those of the first sequence in which they differ, or else of the first."""
        feedback, expected = self.loop.feedback, self.loop.outputs[at]
        if not (source := feedback.token_output or feedback.logits) or not expected[source].size:
            return Call(error, state_error)
        ours = feedback.picked({source: expected[source].read()})
        fits = source in actual and actual[source].shape == expected[source].shape
        theirs = feedback.picked({source: actual[source].read()}) if fits else None
        row, margin = 0 if theirs is None else int(np.argmax(ours != theirs)), None
        if (
            feedback.logits
            and len(rows := last_logits(expected[feedback.logits].read())) > row
            and rows.shape[1] > 1
        ):
            second, best = np.partition(rows[row], -2)[-2:]
            margin = float(best - second)
        return Call(error, state_error, int(ours[row]), None if theirs is None else int(theirs[row]), margin)

    def _drift(self) -> list[Finding]:
        """At the first call beyond the limit. It names no node: each was right on the inputs that it got."""
        limit, metric = self._accuracy.max_error, self._accuracy.metric
        errors = [one.error or 0 for one in self._measured]
        if (at := next((at for at, error in enumerate(errors) if error > limit), None)) is None:
            return []
        name = max(self._errors[at], key=self._errors[at].__getitem__)
        subject = "By your metric, the final error" if metric else f'The relative error of "{name}"'
        facts = [f"{subject} is {errors[at]:.3g} at call {at}, and max_error is {limit:g}."]
        if (peak := max(errors)) > errors[at]:
            facts[0] += f" It reaches {peak:.3g} at call {errors.index(peak)}."
        if self.found.findings:
            facts.append("The other findings may be the cause, so start with those.")
        elif (alone := self._error_alone(worst := errors.index(peak))) < peak / 2:
            facts.append(
                f"This is drift, and no node is at fault: on the reference's state, call {worst} is off by only "
                f"{alone:.2g}."
            )
            if state := self._first_to_drift(worst):
                name = state[0]
                facts.append(
                    f'The state that drifts first is "{name}", which is off by {self._errors[state[1]][name]:.2g} at '
                    f"call {state[1]}. Keep it, and the nodes that update it, in a higher precision"
                    + (", as report.repair() does." if self.whole.rewrite else ".")
                )
        else:
            facts.append(
                f"No node was found at fault. The error does not build up: on the reference's state, call {worst} "
                f"is off by {alone:.2g}."
            )
        if self.found.sites and not self.found.findings:
            costliest = some([site.nodes[0] for site in self.found.sites if site.nodes], 3)
            facts.append(f"In one call, the rewrite loses most at {costliest}.")
        return [replace(make_finding([], ACCURACY, name, facts, ACCURACY), sample=at)]

    def _error_alone(self, at: int) -> float:
        """Of that call on the target, without the calls before it."""
        error = self.found.measured[at].error if self.found.measured else None
        if error is not None:
            return error
        tensors = self.found.sample_outputs[at] if not self.found.numbers else []
        if metric := self._accuracy.metric:
            return final_error(tensors, metric) or 0.0
        return max(self._errors_of(at, tensors).values(), default=math.inf)

    def _first_to_drift(self, until: int) -> tuple[str, int] | None:
        """The state that is first further off than one node may be, and that call."""
        each = [
            {n: e for n, e in errors.items() if n in self.loop.states} for errors in self._errors[: until + 1]
        ]
        peak = max((error for errors in each for error in errors.values()), default=0.0)
        least = min(self._origins.precision.l2, peak / 2)
        beyond = (at for at, errors in enumerate(each) if any(error > least for error in errors.values()))
        return None if (at := next(beyond, None)) is None else (max(each[at], key=each[at].__getitem__), at)
