"""Repairing a rewritten model: the original's nodes go back where it is wrong, or loses too much."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property

from onnxdbg.base.bisection import first_true
from onnxdbg.base.phrases import size_text
from onnxdbg.base.records import Result
from onnxdbg.base.status import ACCURACY
from onnxdbg.engine.final_outputs import final_error
from onnxdbg.graph.model import Model
from onnxdbg.repairing.request import Request
from onnxdbg.repairing.result import Edit
from onnxdbg.repairing.runs import Runs
from onnxdbg.search.rewrite import Mixer

MOST_SITES_RECONSIDERED = 16
SITE_OVERHEAD = 0.05  # what restoring every site costs beside its weights, as a share of the rewrite's size
FAULT = "Puts the original's nodes back, since the rewrite computes something else there."
OVERFLOW = "Puts the original's nodes back, up to where the values fit float16 again."
SITE = "Puts the original's nodes back, to lose less accuracy."

Choice = tuple[int, ...]  # of sites, by their numbers


class Restoration:
    """`edits` grow as faults are found, and `model` is the rewrite with all of them."""

    def __init__(self, runs: Runs, request: Request, report: Result, mixer: Mixer) -> None:
        self.runs = runs
        self.mixer = mixer
        self.comparison = request.comparison
        ranked = [site for site in report.sites if site.nodes not in mixer.overflows]
        self.sites, self.costs = (
            mixer.with_followers([site.nodes for site in ranked]),
            [s.cost for s in ranked],
        )
        # What was not ranked comes last, so that all sites together are the original.
        lossy = mixer.ours.main_nodes(sorted({at for region in mixer.lossy for at in region.nodes}))
        named = {name for nodes in (*self.sites, *mixer.overflows) for name in nodes}
        if rest := [mixer.ours.names[at] for at in lossy if mixer.ours.names[at] not in named]:
            self.sites, self.costs = [*self.sites, rest], [*self.costs, 0.0]
        self.edits: list[Edit] = []
        self._notes: list[str] = []
        self._target = runs.target

    @property
    def model(self) -> Model:
        return self.mixer.mixed(self._restored)

    @property
    def notes(self) -> list[str]:
        if not self.edits:
            return self._notes
        models = (self.mixer.theirs.model, self.model, self.mixer.ours.model)
        before, after, original = (size_text(_size(model)) for model in models)
        return [*self._notes, f"The model's size goes from {before} to {after}. The original has {original}."]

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

    def meet_goal(self, latest: Result) -> None:
        """Restore sites that are enough for `max_error` and add few bytes. `latest` is the last comparison."""
        max_error = self.comparison.max_error
        is_wanted = self.comparison.max_error_given or any(f.kind == ACCURACY for f in latest.findings)
        if max_error is None or not is_wanted:
            return
        left = tuple(number for number, nodes in enumerate(self.sites) if not self._restored >= set(nodes))
        if (
            self._target is not self.runs.reference
            and self.runs.on_target(self.model, self.mixer.feeds[0]).failure
        ):
            self._target = self.runs.reference  # the target's own faults come later

        @cache
        def error(chosen: frozenset[int]) -> float:
            self.runs.tell(f"measuring the model with {len(chosen)} of {len(left)} sites restored")
            return self._error([name for number in chosen for name in self.sites[number]])

        def is_enough(chosen: Choice) -> bool:
            return error(frozenset(chosen)) <= max_error

        if is_enough(()):
            return
        # The costliest first is best where one large weight cannot be spared, and else the cost for each byte.
        by_price = tuple(sorted(left, key=lambda n: -self.costs[n] * self.costs[n] / self._price((n,))))
        chosen = self._fewest(left, is_enough)
        if chosen and by_price != left and not self.runs.out_of_time:
            chosen = min(chosen, self._fewest(by_price, is_enough) or chosen, key=self._price)
        if not chosen:
            self._notes.append(
                f"With all {len(left)} sites restored the error is still {error(frozenset(left)):.3g}, "
                "so none was restored for its accuracy. Raise max_error."
            )
            return
        self.edits += [Edit(self.sites[number], "restore", SITE) for number in sorted(chosen)]
        self._notes.append(
            f"Restoring {len(chosen)} of {len(left)} sites takes the error from {error(frozenset()):.3g} to "
            f"{error(frozenset(chosen)):.3g}, on these samples."
        )

    def _fewest(self, order: Choice, is_enough: Callable[[Choice], bool]) -> Choice:
        """The shortest start of `order` that is enough, less the largest that it can do without. Empty if none is."""
        # Doubling first, since few sites are usually enough and a model with few is the cheapest to run.
        counts = [*(1 << power for power in range(len(order).bit_length())), len(order)]
        high = next((count for count in counts if is_enough(order[:count])), None)
        if high is None:
            return ()
        chosen = order[: first_true(high, lambda count: is_enough(order[:count]))]
        largest_first = sorted(chosen[:-1], key=lambda n: (-self._price((n,)), self.costs[n]))
        for number in largest_first[:MOST_SITES_RECONSIDERED]:
            fewer = tuple(other for other in chosen if other != number)
            if not self.runs.out_of_time and is_enough(fewer):
                chosen = fewer
        return chosen

    def _price(self, chosen: Choice) -> float:
        """In bytes. A site without weights is not free, since its nodes get slower."""
        nodes = self._restored.union(*(self.sites[number] for number in chosen))
        added = self.mixer.added_bytes(nodes) - self.mixer.added_bytes(self._restored)
        return added + len(chosen) * self._overhead

    @cached_property
    def _overhead(self) -> float:
        return SITE_OVERHEAD * _size(self.mixer.theirs.model) / len(self.sites)

    def _error(self, nodes: Sequence[str]) -> float:
        """Of the real mixed model, on its worst sample."""
        runs, model, errors = self.runs, self.mixer.mixed({*self._restored, *nodes}), []
        for feeds, expected in zip(self.mixer.feeds, self.mixer.traces, strict=True):
            outcome = runs.on_target(model, feeds, self._target)
            if outcome.failure or (outputs := self.mixer.outputs(outcome.values)) is None:
                return math.inf
            tensors = runs.compared(expected, runs.workspace.store(outputs), runs.limit([], on_target=False))
            errors.append(final_error(tensors, self.comparison.metric))
            outcome.discard()
        return max(math.inf if error is None else error for error in errors)


def _size(model: Model) -> int:
    return model.proto.ByteSize() + model.weight_bytes()
