"""Pins a refusal, an error, a crash or a hang to its node."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

import onnx

from onnxdbg.graph.twins import twins
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.locate import roles
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.evidence import labels
from onnxdbg.locate.flips import LARGEST_FUSION, pin_flip
from onnxdbg.locate.ledger import Blame, Ledger
from onnxdbg.locate.shrink import all_showing, first_showing, grow
from onnxdbg.locate.symptom import symptom
from onnxdbg.runner.outcome import WORD, Failure, same_fault

MOST_SWAPS = 4
STAGES = {"import": "The import", "compile": "Compiling", "run": "Running"}
_NAME = re.compile(r"[^\s'\"(),<>\[\]]+")


def describe(failure: Failure) -> str:
    return f"{STAGES.get(failure.stage or '', 'The target')} fails: {failure.message}"


class FailureHunt:
    """One failing trial, followed to its cause. `examine` judges some nodes and says if any was retired."""

    def __init__(
        self, bench: Bench, ledger: Ledger, trial: Trial, examine: Callable[[Sequence[int]], bool]
    ) -> None:
        assert trial.failure
        self.bench = bench
        self.graph = bench.graph
        self.ledger = ledger
        self.trial = trial
        self.failure = trial.failure
        self.examine = examine

    def run(self) -> bool:
        """Whether it got further: some node was retired, or a tensor was found that must not be exposed."""
        self.bench.lab.tell(f"locating the {self.failure.kind} ({len(self.ledger.blames)} found so far)")
        nodes = list(self.trial.nodes)
        anchor = self._named_node(nodes)
        group = (
            self._shrink_crash(nodes, anchor) if self.failure.kind == "crash" else self._shrink(nodes, anchor)
        )
        if not group:
            return group is not None
        if anchor is None and self._is_made_by_exposing(group):
            return True
        trial = self.bench.run(group)
        if not trial.failure:  # a crash has turned into wrong values
            return self.examine(group)
        if len(group) == 1 or not self._upstream_is_wrong(group, trial.failure):
            self._blame(group, trial)
        return True

    def _shrink(self, nodes: list[int], anchor: int | None) -> list[int] | None:
        """The smallest group that fails; empty if a flip explained the failure, None if nothing shows it."""
        if anchor is None:
            nodes = nodes[: first_showing(nodes, self._shows)]
            anchor = nodes[-1]
        if self.failure.stage in ("import", "compile"):
            return grow(self.graph, anchor, nodes, self._shows)
        group = grow(self.graph, anchor, nodes, self._shows, LARGEST_FUSION)
        if group is None and pin_flip(self.bench, self.ledger, nodes, self._shows):
            return []
        return group or grow(self.graph, anchor, nodes, self._shows)

    def _shrink_crash(self, nodes: list[int], anchor: int | None) -> list[int] | None:
        """Each crash costs a new worker, so crashes are believed at first and only the result is checked."""
        target = self.bench.lab.target
        target.doubts_crashes = False
        try:
            group = self._shrink(nodes, anchor)
        finally:
            target.doubts_crashes = True
        self.bench.forget_crashes()
        return group if group and self._shows(group) else self._shrink(nodes, anchor)

    def _cause(self, trial: Trial) -> bool:
        return same_fault(self.failure, trial.failure)

    def _try(self, nodes: Iterable[int]) -> Trial:
        return self.bench.run(nodes, until=None if self.failure.kind == "crash" else self.failure.stage)

    def _shows(self, nodes: Sequence[int]) -> bool:
        trial = self._try(nodes)
        if self.failure.kind != "crash" or trial.failure:
            return self._cause(trial)
        # Writing out of bounds crashes on some runs and gives wrong values on the others.
        wrong = symptom(self.bench, trial) is not None
        if wrong:
            self.bench.lab.target.restart()
        return wrong

    def _named_node(self, nodes: list[int]) -> int | None:
        """Where the converter says that it failed."""
        graph, failure = self.graph, self.failure
        if graph.position.get(failure.node or "") in nodes:
            return graph.position[failure.node or ""]
        if failure.kind != "unsupported":
            return None
        words = set(_NAME.findall(failure.message))
        firsts = {graph.ops[at]: at for at in reversed(nodes) if graph.ops[at] in words}
        return next((at for at in sorted(firsts.values()) if self._shows([at])), None)

    def _is_made_by_exposing(self, group: list[int]) -> bool:
        """Whether the group fails only because our cut turned its results into outputs."""
        graph, whole = self.graph, self.trial
        exposed = [name for name in self.bench.run(group).outputs if name not in whole.outputs]
        wider = {at for name in exposed for at in graph.consumers.get(name, ())}.intersection(whole.nodes)
        if not wider or self.failure.kind in ("crash", "timeout") or self.bench.run({*group, *wider}).failure:
            return False
        self.bench.unexposable.update(exposed)
        return True

    def _upstream_is_wrong(self, group: list[int], failure: Failure) -> bool:
        """A wrong dtype, shape or value upstream is the cause, and the node that fails is its victim."""
        known = len(self.ledger.blames)
        if not self.examine(group[:-1]):
            return False
        for blame in self.ledger.blames[known:]:
            if group[-1] in roles.downstream(self.graph, blame.nodes, group):
                self.ledger.victims.setdefault(group[-1], blame.nodes[0])
                stage = STAGES.get(failure.stage or "", "The target")
                blame.facts.insert(
                    1, f"{stage} then fails at {self.graph.label(group[-1])}, which is not at fault."
                )
        return True

    def _blame(self, group: list[int], trial: Trial) -> None:
        culprits = self._culprits(group, trial)
        self._record(group, culprits, trial)
        assert trial.failure
        failure = trial.failure

        def shows(repeats: Sequence[dict[int, int]]) -> bool:
            nodes = {at for repeat in repeats for at in repeat.values()}
            return same_fault(failure, self._try(nodes).failure)

        repeats = twins(self.graph, group, self.ledger.live)
        for repeat in all_showing(repeats, shows):
            twin = sorted(repeat.values())
            if self.ledger.retired.isdisjoint(twin):
                self._record(twin, sorted(repeat[at] for at in culprits), self.bench.run(twin))

    def _culprits(self, group: list[int], trial: Trial) -> list[int]:
        graph = self.graph
        cast = roles.actors(graph, group)
        if len(cast) == 1:
            return cast
        assert trial.failure
        # Importers go node by node, so nothing is fused there: the last trips over what the first produced.
        importing = trial.failure.stage == "import" and trial.failure.node == graph.names[group[-1]]
        # Elsewhere a failure that survives exposing, after a node that may lose its static shape, is no fusion.
        if importing or (
            roles.may_lose_shape(graph, cast[0], group) and self._cause(self.bench.expose(group))
        ):
            return [cast[0], cast[-1]] if graph.ops[cast[0]] in roles.SIZED_BY_DATA else cast[:1]
        if len(cast) > MOST_SWAPS:
            return cast
        return [at for at in cast if not self._fails_with_any_other(group, at)] or cast

    def _fails_with_any_other(self, group: list[int], member: int) -> bool:
        """Whether the fault stays when an unrelated operator takes the member's place, so that any would do."""
        bench, graph = self.bench, self.graph
        rest = [at for at in group if at != member]
        reads = [name for name in graph.reads[member] if graph.producer.get(name) in rest]
        writes = [
            name for name in graph.writes[member] if not set(graph.consumers.get(name, ())).isdisjoint(rest)
        ]
        if reads and writes:
            return False
        names = reads or writes or graph.writes[member][:1]
        if not all(
            is_array(bench.expected[name]) and bench.expected[name].dtype != "string" for name in names
        ):
            return False
        seen = [name for name in bench.run(group).outputs if name not in graph.writes[member]]
        piece = bench.cutter.cut(rest, seen)
        body = piece.model.proto.graph
        for name in names:
            value, other = bench.expected[name], f"{name}~other"
            op = "Not" if value.dtype == "bool" else "Neg" if graph.ops[member] == "Abs" else "Abs"
            if reads:
                body.node.append(onnx.helper.make_node(op, [name], [other], name=other))
            else:
                body.node.insert(0, onnx.helper.make_node(op, [other], [name], name=other))
                kept = [declared for declared in body.input if declared.name != name]
                if writes and len(kept) == len(body.input):  # it was frozen into a constant
                    return False
                body.ClearField("input")
                body.input.extend([*kept, value_info(other, value)])
                piece.feeds[other] = piece.feeds.pop(name, value)
            if not writes:
                body.output.append(value_info(other if reads else name, value, [None] * len(value.shape)))
        return self._cause(bench.submit(rest, [output.name for output in body.output], piece))

    def _record(self, group: list[int], culprits: list[int], trial: Trial) -> None:
        assert trial.failure
        victims = roles.downstream(self.graph, culprits[-1:], group)
        facts = [describe(trial.failure)]
        if victims:
            facts.append(
                f"It takes {self.graph.label(victims[-1])} to show it, which is not at fault: "
                "that converts once the reference's tensor stands in for this output."
            )
        if victims and roles.may_lose_shape(self.graph, culprits[-1], group):
            facts.append("The converter has probably lost the static shape of this output.")
        if context := [at for at in group if at not in culprits and at not in victims]:
            facts.append(f"It shows only together with {labels(self.bench, context[::-1])}.")
        if len(culprits) > 1:
            facts.append("It takes all of these nodes: without any one of them, the failure goes.")
        words = " ".join(WORD.findall(self._without_names(trial))[:12])
        key = f"{trial.failure.kind} {[self.graph.ops[at] for at in culprits]} {words}"
        self.ledger.blame(Blame(culprits, trial.failure.kind, facts, trial, repeat_key=key), victims)

    def _without_names(self, trial: Trial) -> str:
        assert trial.failure
        graph = self.graph
        names = {
            name for at in trial.nodes for name in (graph.names[at], *graph.reads[at], *graph.writes[at])
        }
        return " ".join(word for word in _NAME.findall(trial.failure.message) if word not in names)
