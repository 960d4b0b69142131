"""Repairing a rewritten model: the original's nodes go back where it is wrong, or loses too much."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from functools import cache

from onnxdbg.base.records import Result
from onnxdbg.engine.final_outputs import final_error
from onnxdbg.graph.model import Model
from onnxdbg.repairing.request import Request
from onnxdbg.repairing.result import Edit
from onnxdbg.repairing.runs import Runs
from onnxdbg.search.rewrite import Mixer

MOST_SITES_RECONSIDERED = 16
FAULT = "Puts the original's nodes back, since the rewrite computes something else there."
OVERFLOW = "Puts the original's nodes back, up to where the values fit float16 again."
SITE = "Puts the original's nodes back, to lose less accuracy."


class Restoration:
    """`edits` grow as faults are found, and `model` is the rewrite with all of them."""

    def __init__(self, runs: Runs, request: Request, report: Result, mixer: Mixer) -> None:
        self.runs = runs
        self.mixer = mixer
        self.max_error, self.metric = request.comparison.max_error, request.comparison.metric
        self.sites = [site.nodes for site in report.sites if site.nodes not in self.mixer.overflows]
        self.edits: list[Edit] = []
        self.notes: list[str] = []
        self._target = runs.target

    @property
    def model(self) -> Model:
        return self.mixer.mixed(self._restored)

    @property
    def _restored(self) -> set[str]:
        return {name for edit in self.edits for name in edit.nodes}

    def restore_faults(self, found: Mixer) -> bool:
        """`found` is from the first comparison or from a check. Whether there was anything new."""
        count = len(self.edits)
        for groups, description in ((found.overflows, OVERFLOW), (found.faults, FAULT)):
            restored = self._restored
            self.edits += [
                Edit(nodes, "restore", description) for nodes in groups if not restored >= set(nodes)
            ]
        return len(self.edits) > count

    def meet_goal(self) -> None:
        """The shortest run of the costliest sites that is enough, less those that it then can do without."""
        if (max_error := self.max_error) is None:
            return
        sites = [nodes for nodes in self.sites if not self._restored >= set(nodes)]
        if (
            self._target is not self.runs.reference
            and self.runs.on_target(self.model, self.mixer.feeds[0]).failure
        ):
            self._target = self.runs.reference  # the target's own faults come later

        @cache
        def error(chosen: tuple[int, ...]) -> float:
            self.runs.tell(f"measuring the model with {len(chosen)} of {len(sites)} sites restored")
            return self._error([name for number in chosen for name in sites[number]])

        def is_enough(count: int) -> bool:
            return self.runs.out_of_time or bool(error(tuple(range(count))) <= max_error)

        if is_enough(0):
            return
        # Doubling first, since few sites are usually enough and a model with few is the cheapest to run.
        counts = [*(1 << power for power in range(len(sites).bit_length())), len(sites)]
        high = next((count for count in counts if is_enough(count)), None)
        if high is None:
            self.notes.append(
                f"With all {len(sites)} sites restored the error is still {error(tuple(range(len(sites)))):.3g}, "
                "so none was restored for its accuracy. Raise max_error."
            )
            return
        chosen = tuple(range(bisect.bisect_left(range(high + 1), True, high // 2, key=is_enough)))
        for number in reversed(chosen[:-1][-MOST_SITES_RECONSIDERED:]):
            fewer = tuple(other for other in chosen if other != number)
            if not self.runs.out_of_time and error(fewer) <= max_error:
                chosen = fewer
        self.edits += [Edit(sites[number], "restore", SITE) for number in chosen]
        self.notes.append(
            f"Restoring {len(chosen)} of {len(sites)} sites takes the error from {error(()):.3g} to "
            f"{error(chosen):.3g}, on these samples."
        )

    def _error(self, nodes: Sequence[str]) -> float:
        """Of the real mixed model, on its worst sample."""
        runs, model, errors = self.runs, self.mixer.mixed({*self._restored, *nodes}), []
        for feeds, expected in zip(self.mixer.feeds, self.mixer.traces, strict=True):
            outcome = runs.on_target(model, feeds, self._target)
            if outcome.failure or (outputs := self.mixer.outputs(outcome.values)) is None:
                return math.inf
            tensors = runs.compared(expected, runs.workspace.store(outputs), runs.limit([], on_target=False))
            errors.append(final_error(tensors, self.metric))
            outcome.discard()
        return max(math.inf if error is None else error for error in errors)
