"""The workers of a repair, and the strict comparison by which it judges a run."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from onnxdbg.base.records import Limit, Tensor
from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.base.workspace import Workspace
from onnxdbg.engine.reference_run import run_reference
from onnxdbg.engine.session import Session
from onnxdbg.graph.model import Model
from onnxdbg.graph.types import is_array
from onnxdbg.measure.compare import Mismatch, compare, mismatch
from onnxdbg.measure.precision import coarsest
from onnxdbg.repairing.request import Request
from onnxdbg.worker.outcome import Outcome
from onnxdbg.worker.runner import Runner
from onnxdbg.worker.target import Target

Values = Mapping[str, Stored]


class Runs:
    """A context manager. Workers start on first use, and `release` hands them back warm for the next `diff`."""

    def __init__(self, request: Request, show: Callable[[str, int], None]) -> None:
        self.workspace = Workspace()
        given = request.comparison
        self.target, self.reference = given.target, given.reference
        self.tolerance, self.timeout = given.tolerance, given.timeout
        self.deadline = time.monotonic() + given.budget
        self._show = show
        self._conversions = 0
        self._open = ExitStack()
        self._session: Session | None = None
        self._runners: dict[int, Runner] = {}

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    @property
    def session(self) -> Session:
        if self._session is None:
            # Without a budget of its own: a run that has begun is let finish, and no other begins after the deadline.
            session = Session(
                self.tolerance, self.timeout, math.inf, lambda text, _: self._show(text, self._conversions)
            )
            self._session, session.workspace = self._open.enter_context(session), self.workspace
            session.start(self.target, self.reference)
            self._runners = {id(runner.target): runner for runner in (session.target, session.reference)}
        return self._session

    def tell(self, activity: str) -> None:
        self.session.tell(activity)

    def runner(self, target: Target) -> Runner:
        session = self.session
        if id(target) not in self._runners:
            self._runners[id(target)] = session.runner(target, self.timeout)
        return self._runners[id(target)]

    def trace(self, model: Model, feeds: Values) -> Values:
        """Every tensor of the model on the reference."""
        return run_reference(self.session, model, feeds).expected

    def on_reference(self, model: Model, feeds: Values) -> Outcome:
        return self.runner(self.reference).run(model, _fed(model, feeds))

    def on_target(self, model: Model, feeds: Values, target: Target | None = None) -> Outcome:
        self._conversions += 1
        return self.runner(target or self.target).run(model, _fed(model, feeds))

    def limit(self, values: Iterable[Stored], *, on_target: bool) -> Limit:
        """The user's `tolerance` is for the target. On the reference an edit gets no more than rounding."""
        precision = self.runner(self.target if on_target else self.reference).info.precision
        return coarsest([precision, *(value.dtype for value in values)]).limit(
            self.tolerance if on_target else None
        )

    def compared(self, expected: Values, actual: Values, limit: Limit) -> list[Tensor]:
        """For each name in `actual`."""
        return [
            compare(name, expected[name], self._typed(value, expected[name]), limit, "", self.workspace)
            for name, value in actual.items()
        ]

    def difference(self, expected: Values, actual: Values, limit: Limit) -> Mismatch | None:
        """No allowance applies here: a form whose difference would need an excuse is not taken."""
        return mismatch(*self.compared(expected, actual, limit))

    def release(self) -> None:
        self._session = None
        self._open.close()

    def __enter__(self) -> Runs:
        return self

    def __exit__(self, *error: Any) -> None:
        self._open.__exit__(*error)

    def _typed(self, value: Stored, expected: Stored) -> Stored:
        """A shape object has no dtype or rank of its own, and some targets narrow a dtype on purpose."""
        narrowed = self.target.narrows.get(expected.dtype) == value.dtype
        if not (value.untyped or narrowed) or not is_array(expected) or expected.dtype == "string":
            return value
        array = value.read()
        cast = array.astype(numpy_dtype(expected.dtype))
        if "float" not in expected.dtype and not np.array_equal(cast, array):
            return value
        typed = self.workspace.store({"": cast})[""]
        return (
            replace(typed, shape=expected.shape)
            if value.untyped and value.size == expected.size == 1
            else typed
        )


def _fed(model: Model, feeds: Values) -> dict[str, Stored]:
    return {value.name: feeds[value.name] for value in model.proto.graph.input if value.name in feeds}
