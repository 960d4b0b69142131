"""From nodes that look wrong when exposed to findings: each must show again on the reference's inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnxdbg.base.thresholds import LARGE_ERROR_FACTOR
from onnxdbg.engine.batches import parts, run_together
from onnxdbg.engine.probes import Probes
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.shrink import grow
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph.ops import SCATTERS
from onnxdbg.measure.compare import Mismatch, mismatch
from onnxdbg.measure.distance import HALF_MAX
from onnxdbg.measure.precision import outside_range
from onnxdbg.search.target import evidence
from onnxdbg.search.target.artifacts import is_artifact
from onnxdbg.search.target.culprits import is_wrong_after_any_other, without_operands
from onnxdbg.search.target.state import Blame, SearchState
from onnxdbg.tolerance.groups import Criteria, FusedMismatch, unexplained
from onnxdbg.tolerance.nodes import NodeCheck, check_alone


class Suspects:
    """Step 4: blames or clears each node that differs in the exposed run."""

    def __init__(self, runner: SubgraphRunner, state: SearchState) -> None:
        self.runner = runner
        self.graph = runner.graph
        self.state = state
        # For each operator and kind of fault that has been shown once, the facts that its repeats share.
        self._proven: dict[tuple[str, str], list[str]] = {}

    def settle(self, checks: Mapping[int, NodeCheck]) -> bool:
        """Blame or clear the suspects among these checks. False if there are none."""
        suspects = {at: check.mismatch for at, check in checks.items() if check.mismatch}
        if not suspects:
            return False
        self.runner.session.tell("isolating suspects")
        if self._target_changes_outputs(suspects):
            return True
        ops = {self.graph.ops[at] for at in suspects}
        # A wrong dtype or shape leaves all that follows uncomparable, and that may hold repeats of the same fault.
        uncomparable = self.graph.downstream(
            [at for at, m in suspects.items() if m.kind != "values"], list(checks)
        )
        alike = [at for at in uncomparable if self.graph.ops[at] in ops and checks[at].pending]
        alone = self._isolate(sorted([*suspects, *alike]))
        after_suspects = set(self.graph.downstream(list(suspects), list(checks)))

        def decide(at: int) -> None:
            check, run = alone[at]
            if check.mismatch and self._key(at, check.mismatch) not in self._proven:
                check, run = self._isolate([at])[at]  # its company in that model may have been the cause
            if check.mismatch and (at in suspects or self._key(at, check.mismatch) in self._proven):
                self.state.record({at: check})
                self._blame([at], check.mismatch, run)
            elif at in suspects and at not in after_suspects:
                self._settle_in_context(at, suspects[at], check, list(checks))

        # A wrong scatter may have written outside its tensor. The others are then judged without it, in a new worker.
        if scatters := [at for at in suspects if self._is_wrong_scatter(at, alone[at][0])]:
            for at in scatters:
                decide(at)
            self.runner.session.target.restart()
            if not self.state.substituted.isdisjoint(scatters):
                return True
        overflowed: dict[int, int] = {}  # node -> the culprit whose overflow reaches it
        for at in sorted([*suspects, *alike]):
            if at in self.state.substituted:
                continue
            wrong = alone[at][0].mismatch
            in_values = wrong and wrong.kind in ("values", "nonfinite")
            if (
                in_values
                and (culprit := overflow_behind(self.runner, self.state, at, overflowed)) is not None
            ):
                overflowed[at] = culprit
            else:
                decide(at)
        for at in right_on_small_values(self.runner, overflowed) if overflowed else ():
            self.state.victims[at] = overflowed.pop(at)
            self.state.substitute(at, NodeCheck(Reason.WITHIN_LIMIT(), tensors=alone[at][0].tensors))
        for at in sorted(overflowed.keys() - self.state.substituted):
            decide(at)
        return True

    def _is_wrong_scatter(self, at: int, alone: NodeCheck) -> bool:
        """In its values, and not for holding some that are too large for the target."""
        found = alone.mismatch if self.graph.ops[at] in SCATTERS else None
        if found is None or found.kind not in ("values", "nonfinite") or at in self.state.substituted:
            return False
        return not _too_large(self.runner, found.tensor.name).any()

    def _target_changes_outputs(self, suspects: Mapping[int, Mismatch]) -> bool:
        """Deal with a target that changes whatever it returns, which makes nodes that are right look wrong."""
        runner, state = self.runner, self.state
        inner = [at for at, found in suspects.items() if found.tensor.name not in self.graph.outputs]
        wrong = [tensor.name for tensor in state.outputs if mismatch(tensor)]
        right = not wrong and all(tensor.actual_dtype for tensor in state.outputs)
        if not inner or (not right and len(suspects) == 1 and suspects[inner[0]].kind == "values"):
            return False
        first = suspects[inner[0]]
        if not Probes(runner.trace).changes_any_output(
            runner.trace.expected[first.tensor.name], or_fails=right
        ):
            return False
        if right and len(suspects) == 1 and first.kind != "values":
            self._clear(inner[0], NodeCheck(Reason.WITHIN_LIMIT()))
            return True
        fact = "The target changes such a tensor even in a one-node Identity model."
        runner.session.note(
            f"{fact} A target must run the model that it is given, and return its outputs as they are."
        )
        for at in sorted({self.graph.producer[name] for name in wrong if name in self.graph.producer}):
            check, run = self._isolate([at])[at]
            if check.mismatch:
                state.blame(evidence.wrong_output(runner, [at], check.mismatch, run, fact))
        for at in state.live:
            state.give_up(at, Reason.TARGET_CHANGES_OUTPUTS)
        return True

    def _isolate(self, nodes: Sequence[int]) -> dict[int, tuple[NodeCheck, SubgraphRun]]:
        """The isolated run: all in one model, each fed the reference's tensors."""
        found: dict[int, tuple[NodeCheck, SubgraphRun]] = {}
        for part in parts(nodes, self.runner.trace.written_bytes):
            for some, run in run_together(part, lambda some: self.runner.expose(some, apart=True)):
                for at in some:
                    check = NodeCheck(Reason.CANNOT_REPLAY()) if run.failure else check_alone(run, at)
                    found[at] = (
                        check,
                        replace(run, nodes=(at,), outputs=tuple(self.graph.writes[at]), memo={}),
                    )
        return found

    def _settle_in_context(self, at: int, seen: Mismatch, alone: NodeCheck, among: Sequence[int]) -> None:
        runner, name = self.runner, seen.tensor.name
        if alone.is_allowed:
            self.state.substitute(at, alone)
            return
        if self._is_right_as_an_integer_kernel(at):
            self.state.substitute(at, replace(alone, decision=Reason.IN_INTEGER_KERNEL()))
            return
        if evidence.turns_out_unstable(runner, runner.expose([at])):
            return
        runner.session.tell(f"finding the context of {self.graph.label(at)}")
        live = [other for other in among if other not in self.state.substituted]
        group = self._smallest_context(at, seen, live)
        run = None if group is None else runner.run(group, [name])
        found = run and unexplained(run, Criteria(any_draw=True), [name])
        if group and name not in self.graph.boundary(group) and not unexplained(runner.run(group)):
            found = None  # it takes the consumers and an output that the user's model does not have
        if run and found and (excuse := FusedMismatch(runner, run, found.tensor).excuse()):
            self.state.substitute(at, NodeCheck(excuse, tensors=[found.tensor]))
        elif group and run and found:
            # If the node cannot run alone at all, its neighbours are there for that and have no part in the fault.
            upstream = [
                other for other in without_operands(self.graph, group) if other < at and not alone.pending
            ]
            needed = [other for other in upstream if not is_wrong_after_any_other(runner, run, other, name)]
            self._blame([*needed, at], found, run)
        elif runner.unstable:
            self.state.give_up(at, Reason.VARIES)
        elif not evidence.turns_out_unstable(runner, runner.expose(live)):
            self._clear(at, alone)

    def _smallest_context(self, at: int, seen: Mismatch, among: Sequence[int]) -> list[int] | None:
        """The fewest nodes with which it is wrong as it was seen to be."""
        runner, name = self.runner, seen.tensor.name

        def shows(nodes: Sequence[int], least: float = 0) -> bool:
            found = unexplained(runner.run(nodes, [name]), only=[name])
            return found is not None and (found.tensor.error is None or found.tensor.error >= least)

        group = grow(self.graph, at, among, shows)
        # A cut can open the way for another fusion, with a far smaller error that the user's model never has.
        least = (seen.tensor.error or 0) / LARGE_ERROR_FACTOR
        if group and not shows(group, least):
            return grow(self.graph, at, among, partial(shows, least=least)) or group
        return group

    def _is_right_as_an_integer_kernel(self, at: int) -> bool:
        """Whether the node is right together with the DequantizeLinear and QuantizeLinear nodes around it.

        A target that runs them as one integer kernel has no exact float result to expose.
        """
        graph = self.graph
        after = graph.children(at)
        if not after or any(graph.ops[other] != "QuantizeLinear" for other in after):
            return False
        before = [other for other in graph.parents(at) if graph.ops[other] == "DequantizeLinear"]
        run = self.runner.run({*before, at, *after})
        return bool(before) and not run.failure and not unexplained(run)

    def _blame(self, nodes: list[int], found: Mismatch, run: SubgraphRun) -> None:
        runner, at = self.runner, nodes[-1]
        key = self._key(at, found)
        if key not in self._proven:
            if is_artifact(runner, self.state, run, found.tensor.name):
                self._clear(at, NodeCheck(Reason.WITHIN_LIMIT()))
                return
            unstable = runner.unstable or (
                found.kind in ("values", "nonfinite") and evidence.changes_between_runs(runner, run)
            )
            self._proven[key] = [evidence.UNSTABLE] if unstable else []
        self.state.blame(evidence.wrong_output(runner, nodes, found, run, *self._proven[key]))

    def _key(self, at: int, found: Mismatch) -> tuple[str, str]:
        return evidence.code_path(self.runner.trace, at), found.kind

    def _clear(self, at: int, alone: NodeCheck) -> None:
        self.state.substitute(at, replace(alone, decision=Reason.CHANGED_BY_EXPOSING(), mismatch=None))
        self.runner.session.note(
            "Some tensors differ only when onnxdbg has them exposed as outputs. Your own run is not affected, so "
            "there is nothing to do. Their steps say which they are."
        )


def overflow_behind(
    runner: SubgraphRunner, state: SearchState, at: int, also: Mapping[int, int]
) -> int | None:
    """The culprit whose overflow reaches this node, directly or through its victims and `also`."""
    for name in runner.graph.reads[at]:
        producer = runner.graph.producer.get(name)
        if producer is None or not _too_large(runner, name).any():
            continue
        culprit = also.get(producer, state.victims.get(producer, producer))
        if any(_overflowed(blame) for blame in state.blames if culprit in blame.nodes):
            return culprit
    return None


def right_on_small_values(runner: SubgraphRunner, nodes: Collection[int]) -> list[int]:
    """Those of `nodes` that are right once ones take the place of what is too large."""
    graph, ordered = runner.graph, sorted(nodes)
    reads = {name for at in ordered for name in graph.reads[at] if name in graph.producer}
    small = {}
    for name in reads:
        if (large := _too_large(runner, name)).any():
            values = runner.trace.array(name)
            small[name] = np.where(large, values.dtype.type(1), values)
    given, outputs = runner.session.workspace.store(small), graph.all_writes(ordered)
    run = runner.run_on(given, ordered, outputs, apart=True)
    replay = runner.trace.replay(ordered, outputs, given, apart=True)

    def is_right(at: int) -> bool:
        limit, names = runner.trace.limit([at]), graph.writes[at]
        return not mismatch(
            *(runner.trace.compare(n, run.values[n], limit, "", replay.values[n]) for n in names)
        )

    right = [] if run.failure or replay.failure else list(filter(is_right, ordered))
    replay.discard()
    return right


def _too_large(runner: SubgraphRunner, name: str) -> np.ndarray:
    dtype = runner.trace.expected[name].dtype
    if dtype == "int64":
        return outside_range(runner.trace.array(name), np.dtype(np.int32))
    if dtype in ("float32", "float64") and runner.session.target.info.precision == "float16":
        return np.asarray(np.abs(runner.trace.array(name)) > HALF_MAX)
    if dtype == "float64" and runner.session.target.facts["narrows"].get(dtype) == "float32":
        return np.asarray(np.abs(runner.trace.array(name)) > np.finfo(np.float32).max)
    return np.zeros((), bool)


def _overflowed(blame: Blame) -> bool:
    tensor = blame.tensor
    if tensor is None or blame.kind not in ("values", "nonfinite"):
        return False
    # No target says that it keeps int64 in 32 bits; its wrong values show it.
    return tensor.actual_dtype != "int64" or not outside_range(tensor.actual, np.dtype(np.int32)).any()
