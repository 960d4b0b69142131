"""The search for every fault of one graph on one sample.

Each round runs what is left of the graph as a user would, then with every tensor exposed. Whatever gets its
verdict is retired, the reference's values stand in for it, and the next round starts.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from onnxdbg.inspectors._compare import expected_only
from onnxdbg.locate import controls, evidence
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.failures import FailureHunt, describe
from onnxdbg.locate.judge import judge
from onnxdbg.locate.ledger import Blame, Ledger
from onnxdbg.locate.observe import Observation, observe
from onnxdbg.locate.outputs import Outputs
from onnxdbg.locate.overlap import with_exposed_run
from onnxdbg.locate.randomness import pin_random_nodes
from onnxdbg.locate.regions import Regions
from onnxdbg.locate.suspects import Suspects
from onnxdbg.runner.outcome import Failure, same_fault
from onnxdbg.runner.runner import OutOfTimeError

OUT_OF_TIME = "the time budget ran out"


class Search:
    def __init__(self, bench: Bench, known: Collection[str] = ()) -> None:
        """`known` names nodes that an earlier sample has already shown to be at fault."""
        self.bench = bench
        self.graph = graph = bench.graph
        self.lab = bench.lab
        self.ledger = Ledger(len(graph), {at for at, name in enumerate(graph.names) if name in known})
        self.ledger.outputs = [expected_only(n, bench.expected[n], self.lab.workspace) for n in graph.outputs]
        self.suspects = Suspects(bench, self.ledger)
        self.regions = Regions(bench, self.ledger)
        self.outputs = Outputs(bench, self.ledger, self._examine)
        self._first: Trial | None = None  # the first whole run that worked
        self._first_failure: Failure | None = None
        self._unpinned: Trial | None = None
        self._asked_about_sizes = False

    def run(self) -> Ledger:
        ledger = self.ledger
        try:
            pin_random_nodes(self.bench, ledger)
            while self._round():
                pass
            if self.bench.random and not ledger.blames and ledger.outputs_explained:
                self._try_unpinned()
            if self._first:
                self.outputs.conclude(self._first, self._first_failure)
        except OutOfTimeError:
            self.lab.note(
                "The time budget ran out before the search was over. A larger budget= checks the rest."
            )
            if self._unpinned and not ledger.blames:
                self._blame_whole(self._unpinned, "The budget ran out before the node was found.")
            ledger.outputs_explained = False
            ledger.leave_unchecked(OUT_OF_TIME)
        ledger.rulings.update(self.regions.rulings)
        return ledger

    def _round(self) -> bool:
        """Whether another round is needed."""
        bench, ledger = self.bench, self.ledger
        live = ledger.live
        self.lab.tell("converting the model")
        run_whole = partial(bench.run, live) if ledger.retired or bench.unstable else bench.untouched
        # After one failure another is likely, and would waste the second worker's effort.
        whole = run_whole() if self._first_failure else with_exposed_run(bench, live, run_whole)
        if self._first is None and self._first_failure is None:  # later ones would speak of our cuts
            for note in whole.outcome.notes:
                self.lab.note(note)
        # Once the model has run, a failure of what is left of it is the doing of our cuts.
        if whole.failure and (self._first is None or whole.failure.kind == "crash"):
            return self._pin_failure(whole)
        if self._first is None:
            self._note_first(whole)
        self.lab.tell("comparing every node")
        seen = observe(bench, live)
        if (seen.failures or whole.failure) and self._declare_sizes():
            return True
        rulings = judge(bench, seen.nodes, seen.values)
        ledger.record(rulings)
        if self.suspects.settle(rulings) or self.regions.check(self._strays(seen)):
            return True
        if whole.failure:
            self.lab.note(
                f"The target fails on the rest of the model, which ran in parts: {whole.failure.message}"
            )
        elif self.outputs.account_for(whole, seen.values, rulings):
            return True
        else:
            self.regions.point_at_costliest(whole)
        ledger.leave_unchecked("the reference cannot replay it on the target's inputs", seen.nodes)
        return False

    def _try_unpinned(self) -> None:
        """A failure may need the random node itself, which no run so far has had in place."""
        whole = self.bench.untouched()
        if whole.failure and not same_fault(whole.failure, self._first_failure):
            self._pin_failure(whole)

    def _declare_sizes(self) -> bool:
        """Whether our cuts have only now been found to need the sizes of their outputs."""
        if self._asked_about_sizes:
            return False
        self._asked_about_sizes = True
        if controls.needs_output_sizes(self.bench):
            self.bench.declare_output_sizes()
            return True
        return False

    def _pin_failure(self, whole: Trial) -> bool:
        assert whole.failure
        bench, ledger, self._unpinned = self.bench, self.ledger, whole
        if len(self.graph) > 1 and whole.failure.kind in ("error", "unsupported") and self._declare_sizes():
            return True
        if self._first is None:
            self._first_failure = self._first_failure or whole.failure
        # The second operator to fail in one way makes it worth asking whether the target runs anything.
        alike = [blame for blame in ledger.blames if same_fault(whole.failure, blame.trial.failure)]
        if not whole.nodes:
            self._blame_whole(whole, "The model has no node.")
        elif alike and controls.fails_on_anything(bench, whole.failure):
            ledger.blames = [blame for blame in ledger.blames if blame not in alike]
            ledger.retired.difference_update(at for blame in alike for at in blame.nodes)
            self._blame_whole(whole, "It fails in the same way on a one-node model, so no node is at fault.")
        elif FailureHunt(bench, ledger, whole, self._examine).run():
            self._unpinned = None
            return True
        else:
            changes = evidence.changes_between_runs(bench, whole)
            self._blame_whole(
                whole, evidence.UNSTABLE if changes else "No part of the model fails in that way."
            )
            self._examine(ledger.live, record=True)
        ledger.leave_unchecked("the target fails on the model as a whole")
        return False

    def _blame_whole(self, whole: Trial, remark: str) -> None:
        assert whole.failure
        self.ledger.blames.append(Blame([], whole.failure.kind, [describe(whole.failure), remark], whole))

    def _examine(self, nodes: Sequence[int], record: bool = False) -> bool:
        """Judge some nodes with every tensor exposed. Whether any was retired."""
        seen = observe(self.bench, nodes)
        rulings = judge(self.bench, seen.nodes, seen.values)
        if record:
            self.ledger.record(rulings)
        return self.suspects.settle(rulings) or self.ledger.retire_tolerated(rulings)

    def _note_first(self, whole: Trial) -> None:
        """The first run that works is the nearest to the user's own, so it tells where nodes are placed."""
        self._first, ledger = whole, self.ledger
        ledger.placement |= whole.outcome.placement
        ledger.fallback |= whole.outcome.fallback
        if ledger.retired <= self.bench.random and not ledger.blames:
            limit = self.bench.limit(whole.nodes)
            ledger.outputs = [
                self.bench.compare(t.name, whole.values[t.name], limit, "untouched")
                if t.name in whole.values
                else t
                for t in ledger.outputs
            ]
            self.outputs.check_passed_through(whole)

    def _strays(self, seen: Observation) -> list[int]:
        if seen.failures:
            self.lab.note(f"The target fails when intermediates are exposed: {seen.failures[0].message}")
        moved = seen.fallback - self.ledger.fallback
        return sorted([*seen.unseen, *(self.graph.position[n] for n in moved if n in self.graph.position)])
