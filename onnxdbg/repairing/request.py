"""What a report must keep of its `diff` so that it can be repaired."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import some
from onnxdbg.base.records import Result
from onnxdbg.base.status import KINDS
from onnxdbg.base.store import Stored
from onnxdbg.search.comparison import Compared, Comparison, Loaded, run_comparison


@dataclass(frozen=True)
class Request:
    """The comparison that each check runs again, and its model and samples."""

    comparison: Comparison
    loaded: Loaded
    fix: tuple[str, ...] = ()  # the inputs that may be frozen
    deadline: float = math.inf  # of the whole repair, on the monotonic clock

    def with_budget(self, budget: float) -> Request:
        return replace(self, comparison=replace(self.comparison, budget=budget))

    def with_limit(self, max_error: float | None) -> Request:
        limit = None if max_error == math.inf else max_error
        return replace(self, comparison=replace(self.comparison, max_error=limit, max_error_given=True))

    def compare(
        self, show: Callable[[str, int], None], samples: Sequence[Mapping[str, Stored]] = (), **changes: Any
    ) -> Compared:
        """The user's comparison again, in the time that is left. `samples` are added to the user's."""
        loaded, left = self.loaded, max(self.deadline - time.monotonic(), 0.0)
        added = [
            loaded.workspace.store({name: value.read() for name, value in one.items()}) for one in samples
        ]
        loaded = replace(loaded, samples=[*loaded.samples, *added], notes=[])
        return run_comparison(replace(self.comparison, budget=left, **changes), show, loaded=loaded)

    def started(self, fix: Iterable[str] | str) -> Request:
        """With the clock running, and `fix` checked."""
        names = tuple([fix] if isinstance(fix, str) else fix)
        inputs = [value.name for value in self.loaded.model.proto.graph.input]
        for name in names:
            if name not in inputs:
                raise OnnxdbgError(
                    f"fix names {name!r}, which is no input of the model. Its inputs are {some(inputs, 8)}."
                )
            if not self.agrees_on(name):
                raise OnnxdbgError(
                    f"fix names {name!r}, but the samples do not give it one and the same tensor. "
                    "Give it the value to freeze in every sample."
                )
        return replace(self, fix=names, deadline=time.monotonic() + self.comparison.budget)

    def agrees_on(self, name: str) -> bool:
        """Whether all samples give this input one and the same tensor, or leave it to its default."""
        values: list[Any] = [
            sample[name].read() if name in sample else None for sample in self.loaded.samples
        ]
        return not isinstance(values[0], list) and all(
            np.array_equal(values[0], other) for other in values[1:]
        )

    def may_help(self, report: Result) -> bool:
        """A user's inspector does not count, since only it could tell whether its finding is cured."""
        faults = any(one.kind in KINDS for one in report.findings) or any(s.fallback for s in report.steps)
        return faults and not self.comparison.target.whole_model_only
