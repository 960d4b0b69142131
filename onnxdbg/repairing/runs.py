"""The workers and the clock of a repair."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from onnxdbg.base.records import Limit, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.base.workspace import Workspace
from onnxdbg.engine.cases import CaseRun, RunnableCase, with_types
from onnxdbg.engine.reference_run import run_reference
from onnxdbg.engine.session import Session
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model
from onnxdbg.measure.compare import compare
from onnxdbg.measure.precision import coarsest
from onnxdbg.repairing.facts import Facts
from onnxdbg.repairing.request import Request
from onnxdbg.worker.outcome import Outcome
from onnxdbg.worker.runner import Runner
from onnxdbg.worker.target import Target

Values = Mapping[str, Stored]
SEARCH_SHARE = 0.75  # of the budget


class Runs:
    """A context manager. Workers start on first use, and `release` hands them back warm for the next `diff`."""

    def __init__(self, request: Request, show: Callable[[str, int], None]) -> None:
        self.workspace = Workspace()
        self.workspace.task = request.loaded.workspace.task
        given = request.comparison
        self.target, self.reference = given.target, given.reference
        self.tolerance, self.timeout = given.tolerance, given.timeout
        self.deadline = request.deadline
        # The search for edits ends early enough for them to be checked.
        self._search_deadline = time.monotonic() + SEARCH_SHARE * self.seconds_left
        self._show = show
        self._conversions = 0
        self._open = ExitStack()
        self._session: Session | None = None
        self._runners: dict[int, Runner] = {}

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

    @property
    def out_of_time(self) -> bool:
        """Whether nothing new should be tried. At the deadline itself, a run raises OutOfTimeError."""
        return time.monotonic() >= self._search_deadline

    @property
    def session(self) -> Session:
        if self._session is None:
            session = Session(
                self.tolerance, self.timeout, self.seconds_left, lambda text, _: self.show(text)
            )
            self._session, session.workspace = self._open.enter_context(session), self.workspace
            session.start(self.target, self.reference)
            self._runners = {id(runner.target): runner for runner in (session.target, session.reference)}
        return self._session

    def show(self, activity: str) -> None:
        self._show(activity, self._conversions + self._conversions_now)

    def tell(self, activity: str) -> None:
        self.session.tell(activity)

    def runner(self, target: Target) -> Runner:
        session = self.session
        if id(target) not in self._runners:
            self._runners[id(target)] = session.runner(target, self.timeout)
        self._runners[id(target)].deadline = self.deadline
        return self._runners[id(target)]

    def trace(self, model: Model, feeds: Values) -> Values:
        """Every tensor of the model on the reference."""
        return run_reference(self.session, model, _fed(model, feeds)).expected

    def facts(self, model: Model, samples: Sequence[Values], fix: Collection[str]) -> Facts:
        return Facts(graph_of(model, samples[0]), [self.trace(model, feeds) for feeds in samples], fix)

    def on_reference(self, model: Model, feeds: Values) -> Outcome:
        return self.runner(self.reference).run(model, _fed(model, feeds))

    def on_target(self, model: Model, feeds: Values, target: Target | None = None) -> Outcome:
        return self.runner(target or self.target).run(model, _fed(model, feeds))

    def try_case(
        self, case: RunnableCase, variant: Model | None = None, target: Target | None = None
    ) -> CaseRun:
        return case.run(self.runner(target or self.target), variant)

    def limit(self, values: Iterable[Stored], *, on_target: bool) -> Limit:
        """The user's `tolerance` is for the target. On the reference an edit gets no more than rounding."""
        precision = self.runner(self.target if on_target else self.reference).info.precision
        return coarsest([precision, *(value.dtype for value in values)]).limit(
            self.tolerance if on_target else None
        )

    def compared(self, expected: Values, actual: Values, limit: Limit) -> list[Tensor]:
        """For each name in `actual`."""
        return [
            compare(name, expected[name], value, limit, "", self.workspace)
            for name, value in with_types(actual, expected, self.workspace).items()
        ]

    @property
    def _conversions_now(self) -> int:
        return sum(runner.runs for runner in self._runners.values() if runner.target is not self.reference)

    def release(self) -> None:
        self._conversions += self._conversions_now
        self._session, self._runners = None, {}
        self._open.close()

    def __enter__(self) -> Runs:
        return self

    def __exit__(self, *error: Any) -> None:
        self._open.__exit__(*error)


def graph_of(model: Model, feeds: Values) -> Graph:
    """`feeds` may hold inputs that the repair has frozen."""
    return Graph(model, _fed(model, feeds))


def _fed(model: Model, feeds: Values) -> dict[str, Stored]:
    return {value.name: feeds[value.name] for value in model.proto.graph.input if value.name in feeds}
