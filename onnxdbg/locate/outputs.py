"""Accounts for the final outputs once every exposed node has passed. What differs there must have a cause."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from onnxdbg.inspectors._compare import mismatch
from onnxdbg.locate import evidence
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.hidden import BLURRED, hunt_hidden, spoilt_part
from onnxdbg.locate.judge import Ruling
from onnxdbg.locate.ledger import Blame, Ledger
from onnxdbg.locate.roles import downstream
from onnxdbg.locate.symptom import boundary_tensors, largest_error, symptom
from onnxdbg.records import Tensor
from onnxdbg.runner.outcome import Failure
from onnxdbg.runner.store import Stored

COMPARABLE = 3  # two honest roundings of one model differ by about this factor at most


class Outputs:
    def __init__(self, bench: Bench, ledger: Ledger, examine: Callable[[Sequence[int]], bool]) -> None:
        self.bench = bench
        self.graph = bench.graph
        self.ledger = ledger
        self.examine = examine

    def account_for(self, whole: Trial, exposed: Mapping[str, Stored], rulings: Mapping[int, Ruling]) -> bool:
        """Whether another round is needed."""
        bench, ledger = self.bench, self.ledger
        twins = {tensor.name: tensor for ruling in rulings.values() for tensor in ruling.tensors}
        loud = any(ruling.verdict == "tolerated" and ruling.differs for ruling in rulings.values())
        tensors = [
            tensor for name, tensor in boundary_tensors(bench, whole).items() if name in self.graph.producer
        ]
        agree = all(self._agrees(tensor, twins.get(tensor.name), whole, exposed, loud) for tensor in tensors)
        if loud and not agree:
            # Standing in for a tolerated node would undo a fusion that it is part of, so look for one first.
            with bench.scrutiny(ignored={name for name, twin in twins.items() if mismatch(twin)}):
                if symptom(bench, whole) and hunt_hidden(bench, ledger, whole, lambda nodes: False):
                    return True
        pending = any(ruling.verdict == "pending" for ruling in rulings.values())
        blurred = largest_error(bench, whole) > BLURRED * bench.limit(whole.nodes).l2
        if (pending or blurred or not agree) and ledger.retire_tolerated(rulings):
            return True
        if agree and not blurred:
            ledger.outputs_explained = True
            return False
        # Where both runs agree, each node has passed, so each may use all of its limit.
        with bench.scrutiny(lenient=agree):
            spoilt = spoilt_part(bench, whole, in_parts=not agree)
            if spoilt is None:
                ledger.outputs_explained = True
                return False
            if evidence.turns_out_unstable(bench, spoilt) or hunt_hidden(bench, ledger, spoilt, self.examine):
                return True
            self._leave_unexplained(spoilt)
        return False

    def check_passed_through(self, whole: Trial) -> None:
        """An output that is an input or a weight has no node to answer for it."""
        tensors = boundary_tensors(self.bench, whole)
        if found := mismatch(
            *(tensor for name, tensor in tensors.items() if name not in self.graph.producer)
        ):
            facts = [
                found.message,
                "No node computes this output: it is one of the model's inputs or weights.",
            ]
            self.ledger.blames.append(Blame([], found.kind, facts, whole, found.tensor))

    def conclude(self, first: Trial, failure: Failure | None) -> None:
        """With no finding, say why the user's own run differs or fails; standing in must not have hidden a fault."""
        ledger = self.ledger
        if ledger.blames or not ledger.outputs_explained or not (failure or mismatch(*ledger.outputs)):
            return
        allowed = [
            at
            for at, ruling in sorted(ledger.rulings.items())
            if ruling.verdict == "tolerated" and ruling.differs and at not in self.bench.random
        ]
        excused = self.graph.all_writes([*allowed, *downstream(self.graph, allowed, first.nodes)])
        if ledger.retired - self.bench.random:
            with self.bench.scrutiny(ignored=set(excused), lenient=True):
                if self._leave_unexplained(first):
                    return
        cause = f"what is tolerated at {evidence.labels(self.bench, allowed, 3)}, and " if allowed else ""
        # A pinned tensor keeps its shape when rounding changes a length, so the user's own run may well work.
        subject = "With its random values pinned, the model" if self.bench.random else "The model as a whole"
        effect = f"{subject} fails" if failure else "The final outputs differ"
        detail = f" {failure.message}" if failure else ""
        self.bench.lab.note(f"{effect} through {cause}rounding that adds up from node to node.{detail}")

    def _leave_unexplained(self, trial: Trial) -> bool:
        found = symptom(self.bench, trial)
        if found:
            self.ledger.outputs_explained = False
            self.bench.lab.note(f'"{found.tensor.name}" differs, and no node explains it. {found.message}')
        return found is not None

    def _agrees(
        self, tensor: Tensor, twin: Tensor | None, whole: Trial, exposed: Mapping[str, Stored], loud: bool
    ) -> bool:
        """Whether the exposed run, each node of which has its verdict, accounts for this output."""
        found, name = mismatch(tensor), tensor.name
        if found is None or twin is None or tensor._limit is None:
            return found is None
        if not mismatch(self.bench.compare(name, whole.values[name], tensor._limit, "", exposed[name])):
            return True
        ours, theirs = tensor._difference, twin._difference
        if loud or found.kind != "values" or ours is None or theirs is None or ours.unequal:
            return False
        return ours.l2 <= COMPARABLE * theirs.l2 and ours.peak <= COMPARABLE * theirs.peak
