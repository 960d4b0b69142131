"""From nodes that look wrong when exposed to findings: each must show again on the reference's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxdbg.inspectors._compare import Mismatch, mismatch
from onnxdbg.locate import evidence
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.controls import spoils_any_output
from onnxdbg.locate.fusions import reference_overflows
from onnxdbg.locate.judge import Ruling, judge_alone
from onnxdbg.locate.ledger import Ledger
from onnxdbg.locate.overflow import overflow_behind, right_on_small_values
from onnxdbg.locate.roles import actors, downstream
from onnxdbg.locate.shrink import grow
from onnxdbg.locate.symptom import symptom
from onnxdbg.locate.trace import parts
from onnxdbg.records import Limit

CLEARLY = 4  # times the limit


class Suspects:
    def __init__(self, bench: Bench, ledger: Ledger) -> None:
        self.bench = bench
        self.graph = bench.graph
        self.ledger = ledger
        # For each operator and kind of fault that has been shown once, the facts that its repeats share.
        self._proven: dict[tuple[str, str], list[str]] = {}

    def settle(self, rulings: Mapping[int, Ruling]) -> bool:
        """Blame or clear the suspects among these rulings. False if there are none."""
        suspects = {at: ruling.mismatch for at, ruling in rulings.items() if ruling.mismatch}
        if not suspects:
            return False
        self.bench.lab.tell("isolating suspects")
        if self._spoilt_on_the_way_out(suspects):
            return True
        ops = {self.graph.ops[at] for at in suspects}
        # A wrong dtype or shape blinds all that follows, which may hold repeats of the same fault.
        blind = downstream(
            self.graph, [at for at, m in suspects.items() if m.kind != "values"], list(rulings)
        )
        alike = [at for at in blind if self.graph.ops[at] in ops and rulings[at].verdict == "pending"]
        alone = self._isolate(sorted([*suspects, *alike]))
        polluted = set(downstream(self.graph, list(suspects), list(rulings)))

        def decide(at: int) -> None:
            ruling, trial = alone[at]
            if ruling.mismatch and (self.graph.ops[at], ruling.mismatch.kind) not in self._proven:
                ruling, trial = self._isolate([at])[at]  # its company in that model may have been the cause
            if ruling.mismatch and (
                at in suspects or (self.graph.ops[at], ruling.mismatch.kind) in self._proven
            ):
                self.ledger.record({at: ruling})
                self._convict([at], ruling.mismatch, trial)
            elif at in suspects and at not in polluted:
                self._settle_in_context(at, suspects[at], ruling, list(rulings))

        flooded: dict[int, int] = {}  # node -> the culprit whose overflow reaches it
        for at in sorted([*suspects, *alike]):
            if at in self.ledger.retired:
                continue
            wrong = alone[at][0].mismatch
            in_values = wrong and wrong.kind in ("values", "nonfinite")
            if in_values and (culprit := overflow_behind(self.bench, self.ledger, at, flooded)) is not None:
                flooded[at] = culprit
            else:
                decide(at)
        for at in right_on_small_values(self.bench, flooded) if flooded else ():
            self.ledger.victims[at] = flooded.pop(at)
            self.ledger.retire(at, Ruling("match", tensors=alone[at][0].tensors))
        for at in sorted(flooded.keys() - self.ledger.retired):
            decide(at)
        return True

    def _spoilt_on_the_way_out(self, suspects: Mapping[int, Mismatch]) -> bool:
        """Deal with a target that changes whatever it returns, which makes nodes that are right look wrong."""
        bench, ledger = self.bench, self.ledger
        inner = [at for at, found in suspects.items() if found.tensor.name not in self.graph.outputs]
        wrong = [tensor.name for tensor in ledger.outputs if mismatch(tensor)]
        right = not wrong and all(tensor.actual_dtype for tensor in ledger.outputs)
        if not inner or (not right and len(suspects) == 1 and suspects[inner[0]].kind == "values"):
            return False
        first = suspects[inner[0]]
        if not spoils_any_output(bench, first.tensor.name, or_fails=right):
            return False
        if right and len(suspects) == 1 and first.kind != "values":
            self._clear(inner[0], Ruling("match"))
            return True
        fact = "The target changes such a tensor even in a model that does nothing."
        bench.lab.note(
            f"{fact} A target must run the model that it is given, and return its outputs as they are."
        )
        for at in sorted({self.graph.producer[name] for name in wrong if name in self.graph.producer}):
            ruling, trial = self._isolate([at])[at]
            if ruling.mismatch:
                ledger.blame(evidence.wrong_output(bench, [at], ruling.mismatch, trial, fact))
        for at in ledger.live:
            ledger.unchecked[at] = "the target changes whatever it returns"
            ledger.retired.add(at)
        return True

    def _isolate(self, nodes: Sequence[int]) -> dict[int, tuple[Ruling, Trial]]:
        """The isolated run: all in one model, each fed the reference's tensors."""
        found: dict[int, tuple[Ruling, Trial]] = {}
        pending = list(parts(nodes, self.bench.written_bytes))
        while pending:
            part = pending.pop()
            trial = self.bench.expose(part, apart=True)
            if trial.failure and len(part) > 1:
                pending += [part[: len(part) // 2], part[len(part) // 2 :]]
                continue
            for at in part:
                ruling = Ruling("pending") if trial.failure else judge_alone(self.bench, at, trial.values)
                found[at] = ruling, Trial((at,), tuple(self.graph.writes[at]), trial.outcome)
        return found

    def _settle_in_context(self, at: int, seen: Mismatch, alone: Ruling, among: Sequence[int]) -> None:
        bench, name = self.bench, seen.tensor.name
        if alone.verdict == "tolerated":
            self.ledger.retire(at, alone)
            return
        if self._is_right_as_an_integer_kernel(at):
            reason = "compared together with the quantization around it, as the target runs it"
            self.ledger.retire(at, replace(alone, verdict="match", reason=reason))
            return
        if evidence.turns_out_unstable(bench, bench.expose([at])):
            return
        bench.lab.tell(f"finding the context of {self.graph.label(at)}")
        live = [other for other in among if other not in self.ledger.retired]
        group = grow(
            self.graph, at, live, lambda nodes: bool(symptom(bench, bench.run(nodes, [name]), [name]))
        )
        trial = None if group is None else bench.run(group, [name])
        found = trial and symptom(bench, trial, [name], sure=True)
        if group and name not in self.graph.boundary(group) and not symptom(bench, bench.run(group)):
            found = None  # it takes the consumers and an output that the user's model does not have
        if trial and found and (excuse := reference_overflows(bench, trial, found.tensor)):
            self.ledger.retire(at, Ruling("tolerated", excuse, tensors=[found.tensor]))
        elif group and trial and found:
            # If the node cannot run alone at all, its neighbours are there for that and have no part in the fault.
            upstream = [
                other for other in actors(self.graph, group) if other < at and alone.verdict != "pending"
            ]
            self._convict([*upstream, at], found, trial)
        elif bench.unstable:
            self.ledger.unchecked[at] = "it was wrong in one run and right in others"
            self.ledger.retired.add(at)
        elif not evidence.turns_out_unstable(bench, bench.expose(live)):
            self._clear(at, alone)

    def _is_right_as_an_integer_kernel(self, at: int) -> bool:
        """Between quantizations a target may have no float result, and gives back its codes, decoded."""
        graph = self.graph
        after = graph.children(at)
        if not after or any(graph.ops[other] != "QuantizeLinear" for other in after):
            return False
        before = [other for other in graph.parents(at) if graph.ops[other] == "DequantizeLinear"]
        trial = self.bench.run({*before, at, *after})
        return bool(before) and not trial.failure and not symptom(self.bench, trial)

    def _convict(self, nodes: list[int], found: Mismatch, trial: Trial) -> None:
        bench, at = self.bench, nodes[-1]
        key = (self.graph.ops[at], found.kind)
        if key not in self._proven:
            if self._is_belied_by_the_outputs(found, trial) or self._is_right_when_hidden(found, trial):
                self._clear(at, Ruling("match"))
                return
            unstable = bench.unstable or (
                found.kind in ("values", "nonfinite") and evidence.changes_between_runs(bench, trial)
            )
            self._proven[key] = [evidence.UNSTABLE] if unstable else []
        self.ledger.blame(evidence.wrong_output(bench, nodes, found, trial, *self._proven[key]))

    def _is_belied_by_the_outputs(self, found: Mismatch, trial: Trial) -> bool:
        """Whether the user's own outputs are right, though with this wrong value they could not be."""
        outputs, name = self.ledger.outputs, found.tensor.name
        if self.bench.unstable or mismatch(*outputs) or not all(tensor.actual_dtype for tensor in outputs):
            return False
        after = downstream(self.graph, [self.graph.producer[name]], range(len(self.graph)))
        finals = [written for written in self.graph.all_writes(after) if written in self.graph.outputs]
        if name in self.graph.outputs:
            return False  # wrong in one run and right in another, which is for the repeat to settle
        return (
            bool(finals)
            and self.bench.random.isdisjoint(after)
            and bool(self._misleads(trial, name, after, finals))
        )

    def _misleads(self, trial: Trial, name: str, nodes: Sequence[int], results: Sequence[str]) -> list[str]:
        """Those results that come out clearly wrong on the reference when it is given the trial's `name`."""
        bench = self.bench
        misled = bench.on_reference(nodes, results, {name: trial.values[name]})
        limit = bench.limit([*trial.nodes, *nodes])
        clear = Limit(CLEARLY * limit.l2, CLEARLY * limit.peak)
        telling = [
            n for n, value in misled.values.items() if mismatch(bench.compare(n, value, clear, "isolated"))
        ]
        misled.discard()
        # The reference refuses many a wrong dtype or shape, which a target may then mend or not; but an empty
        # tensor has no values to be wrong about.
        return list(results) if misled.failure and not bench.expected[name].size else telling

    def _is_right_when_hidden(self, found: Mismatch, trial: Trial) -> bool:
        """Whether the consumers get the right value: they come out right, and with the wrong one they could not."""
        bench, name = self.bench, found.tensor.name
        consumers = self.graph.consumers.get(name, [])
        if name in self.graph.outputs or not consumers or not self.ledger.retired.isdisjoint(consumers):
            return False
        telling = self._misleads(trial, name, consumers, self.graph.all_writes(consumers))
        limit = bench.limit([*trial.nodes, *consumers])
        if not telling:
            return False
        hidden = bench.run({*trial.nodes, *consumers}, telling)
        if hidden.failure or not hidden.outcome.fallback.isdisjoint(
            self.graph.names[at] for at in hidden.nodes
        ):
            return False
        return not mismatch(*(bench.compare(n, hidden.values[n], limit, "isolated") for n in telling))

    def _clear(self, at: int, alone: Ruling) -> None:
        reason = "compared through its neighbours, since exposing its output changes it"
        self.ledger.retire(at, replace(alone, verdict="match", reason=reason, mismatch=None))
        self.bench.lab.note(
            "Some tensors differ only when intermediates are exposed, which is an effect of looking and no "
            "fault of the model's own run. Their steps say so."
        )
