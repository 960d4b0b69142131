"""The search for every fault of one graph on one sample.

Each round runs what is left of the graph as a user would, then with every tensor exposed. Whatever gets its
verdict is retired, the reference's values stand in for it, and the next round starts.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from onnxdbg.inspectors._compare import expected_only, mismatch
from onnxdbg.locate import evidence
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.failures import FailureHunt, describe, fails_on_anything, same_fault
from onnxdbg.locate.hidden import hunt_hidden, spoilt_part
from onnxdbg.locate.judge import Ruling, judge
from onnxdbg.locate.ledger import Blame, Ledger
from onnxdbg.locate.observe import Observation, observe
from onnxdbg.locate.overlap import with_exposed_run
from onnxdbg.locate.regions import Regions
from onnxdbg.locate.suspects import Suspects
from onnxdbg.locate.symptom import boundary_tensors, symptom
from onnxdbg.records import Tensor
from onnxdbg.runner.outcome import Failure
from onnxdbg.runner.runner import OutOfTimeError

OUT_OF_TIME = "the time budget ran out"
COMPARABLE = 3  # two honest roundings of one model differ by about this factor at most


class Search:
    def __init__(self, bench: Bench, known: Collection[str] = ()) -> None:
        """`known` names nodes that an earlier sample has already shown to be at fault."""
        self.bench = bench
        self.graph = bench.graph
        self.lab = bench.lab
        self.ledger = Ledger(
            len(self.graph), {at for at, name in enumerate(self.graph.names) if name in known}
        )
        self.ledger.outputs = [
            expected_only(name, bench.expected[name], self.lab.workspace) for name in self.graph.outputs
        ]
        self.suspects = Suspects(bench, self.ledger)
        self.regions = Regions(bench, self.ledger)
        self._placed = False
        self._first_failure: Failure | None = None
        self._unpinned: Trial | None = None

    def run(self) -> Ledger:
        ledger = self.ledger
        try:
            self._pin_random_nodes()
            while self._round():
                pass
        except OutOfTimeError:
            self.lab.note(
                "The time budget ran out before the search was over. A larger budget= checks the rest."
            )
            if self._unpinned and not ledger.blames:
                self._blame_whole(self._unpinned, "The budget ran out before the node was found.")
            self._leave_unchecked(OUT_OF_TIME)
        for at, ruling in self.regions.rulings.items():
            ledger.rulings[at] = ruling
        return ledger

    def _round(self) -> bool:
        """Whether another round is needed."""
        bench, ledger = self.bench, self.ledger
        live = ledger.live
        self.lab.tell("converting the model")
        run_whole = partial(bench.run, live) if ledger.retired else bench.untouched
        # After one failure another is likely, and would waste the second worker's effort.
        failing = any(blame.trial.failure for blame in ledger.blames)
        whole = run_whole() if failing else with_exposed_run(bench, live, run_whole)
        if whole.failure:
            return self._pin_failure(whole)
        self._note_whole(whole)
        self.lab.tell("comparing every node")
        seen = observe(bench, live)
        rulings = judge(bench, seen.nodes, seen.values)
        ledger.record(rulings)
        if self.suspects.settle(rulings) or self.regions.check(self._strays(seen), live):
            return True
        pending = [at for at, ruling in rulings.items() if ruling.verdict == "pending"]
        agree = self._outputs_agree(whole, seen, rulings)
        if (pending or not agree) and self._retire_tolerated(rulings):
            return True
        for at in pending:
            if at not in ledger.rulings:
                ledger.unchecked[at] = "the reference cannot replay it on the target's inputs"
        if not agree and (spoilt := spoilt_part(bench, whole)):
            evidence.changes_between_runs(bench, spoilt)
            if hunt_hidden(bench, ledger, spoilt, self._examine):
                return True
            if found := symptom(bench, spoilt):
                self.lab.note(f'"{found.tensor.name}" differs, and no node explains it. {found.message}')
            return False
        ledger.outputs_explained = True
        self.regions.point_at_costliest(whole)
        self._explain_final_error()
        return False

    def _explain_final_error(self) -> None:
        ledger = self.ledger
        if ledger.blames or not (self._first_failure or mismatch(*ledger.outputs)):
            return
        allowed = [at for at, ruling in sorted(ledger.rulings.items()) if ruling.verdict == "tolerated"]
        allowed = [at for at in allowed if ledger.rulings[at].differs and at not in self.graph.random]
        cause = f"what is tolerated at {evidence.labels(self.bench, allowed, 3)}, and " if allowed else ""
        effect = "The model as a whole fails" if self._first_failure else "The final outputs differ"
        detail = f" {self._first_failure.message}" if self._first_failure else ""
        self.lab.note(f"{effect} through {cause}rounding that adds up from node to node.{detail}")

    def _pin_random_nodes(self) -> None:
        """A random node is checked alone, for all but its values; all others get the values that were drawn."""
        bench, ledger = self.bench, self.ledger
        for at in self.graph.random:
            if at in ledger.retired:
                continue
            trial = bench.expose([at])
            if trial.failure:
                ledger.blame(Blame([at], trial.failure.kind, [describe(trial.failure)], trial))
                ledger.blames[-1].repeat_key = f"{trial.failure.kind} {self.graph.ops[at]}"
                continue
            ledger.placement |= trial.outcome.placement
            ledger.fallback |= trial.outcome.fallback
            tensors = list(boundary_tensors(bench, trial).values())
            found = mismatch(*tensors)
            if found and (
                found.kind == "dtype" or (found.kind == "shape" and not self.graph.is_container(at))
            ):
                ledger.blame(evidence.wrong_output(bench, [at], found, trial))
            else:
                reason = "its values are random; later nodes got the reference's draw"
                ledger.retire(at, Ruling("tolerated", reason, tensors=tensors))
        if self.graph.random:
            self.lab.note("Random operators were pinned to the values that the reference drew.")

    def _pin_failure(self, whole: Trial) -> bool:
        assert whole.failure
        ledger, self._unpinned = self.ledger, whole
        if not self._placed:
            self._first_failure = self._first_failure or whole.failure
        # The second operator to fail in one way makes it worth asking whether the target runs anything.
        alike = [blame for blame in ledger.blames if same_fault(whole.failure, blame.trial.failure)]
        if alike and whole.failure.kind != "unsupported" and fails_on_anything(self.bench, whole.failure):
            ledger.blames = [blame for blame in ledger.blames if blame not in alike]
            ledger.retired.difference_update(at for blame in alike for at in blame.nodes)
            self._blame_whole(whole, "It fails in the same way on a one-node model, so no node is at fault.")
        elif FailureHunt(self.bench, ledger, whole, self._examine).run():
            self._unpinned = None
            return True
        else:
            changes = evidence.changes_between_runs(self.bench, whole)
            self._blame_whole(
                whole, evidence.UNSTABLE if changes else "No part of the model fails in that way."
            )
            self._unpinned = None
            self._examine(ledger.live, record=True)
        self._leave_unchecked("the target fails on the model as a whole")
        return False

    def _blame_whole(self, whole: Trial, remark: str) -> None:
        assert whole.failure
        self.ledger.blames.append(Blame([], whole.failure.kind, [describe(whole.failure), remark], whole))

    def _leave_unchecked(self, reason: str) -> None:
        ledger = self.ledger
        for at in ledger.live:
            if at not in ledger.rulings or ledger.rulings[at].verdict == "suspect":
                ledger.unchecked.setdefault(at, reason)

    def _examine(self, nodes: Sequence[int], record: bool = False) -> bool:
        """Judge some nodes with every tensor exposed. Whether any was retired."""
        seen = observe(self.bench, nodes)
        rulings = judge(self.bench, seen.nodes, seen.values)
        if record:
            self.ledger.record(rulings)
        return self.suspects.settle(rulings) or self._retire_tolerated(rulings)

    def _retire_tolerated(self, rulings: dict[int, Ruling]) -> bool:
        """What a node is allowed to do differently would otherwise spoil all comparisons after it."""
        loud = {
            at: ruling for at, ruling in rulings.items() if ruling.verdict == "tolerated" and ruling.differs
        }
        for at, ruling in loud.items():
            self.ledger.retire(at, ruling)
        return bool(loud)

    def _note_whole(self, whole: Trial) -> None:
        """The first run that works is the nearest to the user's own, so it tells where nodes are placed."""
        if self._placed:
            return
        self._placed, ledger = True, self.ledger
        ledger.placement |= whole.outcome.placement
        ledger.fallback |= whole.outcome.fallback
        for note in whole.outcome.notes:
            self.lab.note(note)
        if ledger.retired.issubset(self.graph.random) and not ledger.blames:
            limit = self.bench.limit(whole.nodes)
            ledger.outputs = [
                self.bench.compare(t.name, whole.values[t.name], limit, "untouched")
                if t.name in whole.values
                else t
                for t in ledger.outputs
            ]

    def _strays(self, seen: Observation) -> list[int]:
        if seen.failures:
            self.lab.note(f"The target fails when intermediates are exposed: {seen.failures[0].message}")
        moved = seen.fallback - self.ledger.fallback
        displaced = [self.graph.position[name] for name in moved if name in self.graph.position]
        return sorted([*seen.unseen, *displaced])

    def _outputs_agree(self, whole: Trial, seen: Observation, rulings: dict[int, Ruling]) -> bool:
        """Whether the exposed run, each node of which has its verdict, accounts for the user's own outputs."""
        only_rounding = not any(
            ruling.verdict == "tolerated" and ruling.differs for ruling in rulings.values()
        )
        exposed = {tensor.name: tensor for ruling in rulings.values() for tensor in ruling.tensors}

        def explained(tensor: Tensor) -> bool:
            found, twin = mismatch(tensor), exposed.get(tensor.name)
            if found is None or twin is None or tensor._limit is None:
                return found is None
            name = tensor.name
            if not mismatch(
                self.bench.compare(name, whole.values[name], tensor._limit, "", seen.values[name])
            ):
                return True
            ours, theirs = tensor._difference, twin._difference
            if not only_rounding or found.kind != "values" or ours is None or theirs is None or ours.unequal:
                return False
            return ours.l2 <= COMPARABLE * theirs.l2 and ours.peak <= COMPARABLE * theirs.peak

        return all(map(explained, boundary_tensors(self.bench, whole).values()))
