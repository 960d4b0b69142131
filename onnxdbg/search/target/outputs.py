"""Accounts for the final outputs once every exposed node has passed. What differs there must have a cause."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from onnxdbg.base.records import Tensor
from onnxdbg.base.store import Stored
from onnxdbg.base.thresholds import COMPARABLE_FACTOR, LARGE_ERROR_FACTOR
from onnxdbg.engine.final_outputs import describe_distance
from onnxdbg.engine.shrink import first_showing, grow
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.target import evidence
from onnxdbg.search.target.culprits import is_sized_by_data
from onnxdbg.search.target.fusions import locate_fusion, wrong_part
from onnxdbg.search.target.small_values import locate_in_part, wrong_parts
from onnxdbg.search.target.state import Blame, SearchState
from onnxdbg.targets.ort import ORT
from onnxdbg.targets.ort.reference import Reference
from onnxdbg.tolerance.groups import Criteria, unexplained
from onnxdbg.tolerance.nodes import NodeCheck
from onnxdbg.worker.outcome import same_fault


class Outputs:
    """Step 5 for wrong outputs. `examine` judges some nodes, and says whether any was substituted."""

    def __init__(
        self, runner: SubgraphRunner, state: SearchState, examine: Callable[[Sequence[int]], bool]
    ) -> None:
        self.runner = runner
        self.graph = runner.graph
        self.state = state
        self.examine = examine
        self.changed_by_exposing = False  # the user's own outputs are wrong, unlike any exposed run's
        self._first: SubgraphRun | None = None
        self._last: SubgraphRun | None = None

    def account_for(
        self, whole: SubgraphRun, exposed: Mapping[str, Stored], checks: Mapping[int, NodeCheck]
    ) -> bool:
        """Whether another round is needed."""
        runner, state = self.runner, self.state
        if whole.failure:
            if not state.blames and whole.failure.kind != "timeout" and self._cut_differently(whole, checks):
                return True
            runner.session.note(
                f"The target fails on the rest of the model, which ran in parts: {whole.failure.message}"
            )
            return False
        observed = _tensors_of(checks)
        tolerated = any(check.passes_on_difference for check in checks.values())
        agree = self._all_agree(whole, exposed, observed, tolerated)
        # A round that ended early has substituted nodes without looking at the outputs.
        self.changed_by_exposing |= not agree or (
            self._last is None and whole is not self._first and self._first_differs()
        )
        self._last = whole
        if tolerated and not agree:
            # Substituting a tolerated node would undo a fusion that it is part of, so look for one first.
            criteria = Criteria(ignored={name for name, seen in observed.items() if mismatch(seen)})
            if unexplained(whole, criteria) and locate_fusion(
                runner, state, whole, criteria, lambda _: False
            ):
                return True
        pending = any(check.pending for check in checks.values())
        large = self._is_far_off(whole)
        if (pending or large or not agree) and state.substitute_tolerated(checks):
            return True
        # Where both runs agree, each node has passed, so each may use all of its limit.
        criteria = Criteria(whole_limit=agree)
        wrong = None if agree and not large else wrong_part(runner, whole, criteria)
        if wrong is None:
            for part, allowed in wrong_parts(whole, exposed):
                if state.substitute_tolerated(checks) or locate_in_part(runner, state, part, allowed):
                    return True
            state.outputs_explained = True
            return False
        if evidence.turns_out_unstable(runner, wrong) or locate_fusion(
            runner, state, wrong, criteria, self.examine
        ):
            return True
        self._leave_unexplained(wrong, criteria)
        return False

    def _cut_differently(self, whole: SubgraphRun, checks: Mapping[int, NodeCheck]) -> bool:
        """The user's model runs, so our cut made this failure. Substitute a node that it needs and that has passed."""
        failure = whole.failure
        assert failure

        def fails(nodes: Sequence[int]) -> bool:
            return same_fault(failure, self.runner.run(nodes).failure)

        among = list(whole.nodes[: first_showing(whole.nodes, fails)])
        for at in grow(self.graph, among[-1], among, fails) or ():
            if at in checks and not checks[at].pending and not checks[at].mismatch:
                self.state.substitute(at, checks[at])
                return True
        return False

    def record_first(self, whole: SubgraphRun) -> None:
        """The first run that works is the nearest to the user's own, so it gives the placement and the outputs."""
        state, trace, self._first = self.state, self.runner.trace, whole
        state.placement |= whole.outcome.placement
        state.fallback |= whole.outcome.fallback
        if state.blames or not state.substituted <= trace.random:
            return
        self.show(whole)
        # An output that is an input or a weight has no node to answer for it.
        tensors = whole.tensors
        if found := mismatch(
            *(tensor for name, tensor in tensors.items() if name not in self.graph.producer)
        ):
            facts = [
                found.message,
                "No node computes this output: it is one of the model's inputs or weights.",
            ]
            self.state.blames.append(Blame([], found.kind, facts, whole, found.tensor))

    def show(self, whole: SubgraphRun) -> None:
        """Take this run's outputs as the model's, except those for which it drew random values of its own."""
        trace, limit = self.runner.trace, self.runner.trace.limit(whole.nodes)
        drawn = self._written_from(trace.random) if whole.is_untouched else ()
        compared = {
            name: trace.compare(name, value, limit, "untouched")
            for name, value in whole.values.items()
            if name not in drawn
        }
        self.state.outputs = [compared.get(tensor.name, tensor) for tensor in self.state.outputs]

    def compare_without_rounding(self, own: SubgraphRun) -> None:
        """The default reference rounds to float16 after each node, and can overflow where the target does not.

        Such a target is judged by onnxruntime as it is, which stays in float32 between the nodes.
        """
        trace, session, state = self.runner.trace, self.runner.session, self.state
        if (
            not isinstance(session.reference.target, Reference)
            or trace.in_body
            or session.out_of_time
            or not any(value.dtype == "float16" for value in trace.expected.values())
            or not mismatch(*own.tensors.values())
        ):
            return
        with contextlib.closing(session.runner(ORT(optimize=False), session.timeout)) as plain:
            unrounded = plain.run(self.graph.model, trace.feeds).values
        limit = trace.limit(own.nodes)
        for at, shown in enumerate(state.outputs):
            name = shown.name
            if name not in unrounded or not shown.actual_dtype or name in self._written_from(trace.random):
                continue
            again = trace.compare(name, own.values[name], limit, "untouched", unrounded[name])
            if mismatch(shown) and COMPARABLE_FACTOR * _distance(again) < _distance(shown):
                state.outputs[at], state.rounded_error = again, max(state.rounded_error, _distance(shown))
                state.outputs_note = (
                    f"{describe_distance([shown])} The reference loses that much by rounding to float16 after "
                    "each node, so the output was compared with a run that stays in float32."
                )

    def check_types(self, own: SubgraphRun) -> None:
        """The user's own run has other random values than the reference's, but must have the same types."""
        excused = self._written_from({*self.runner.trace.random, *self.state.tolerated()})
        self._blame_types(own, own.tensors.values(), excused)

    def _written_from(self, nodes: Collection[int]) -> set[str]:
        graph = self.graph
        return set(graph.all_writes([*nodes, *graph.downstream(list(nodes), range(len(graph)))]))

    def _blame_types(self, run: SubgraphRun, outputs: Iterable[Tensor], excused: Collection[str]) -> bool:
        """Whether an output has a wrong dtype or shape. Other values of the `excused` ones may give another shape."""
        for found in filter(None, map(mismatch, outputs)):
            name = found.tensor.name
            may_resize = name in excused and is_sized_by_data(self.graph, name)
            if found.kind == "dtype" or (found.kind == "shape" and not may_resize):
                facts = [found.message, "No part of the model shows it."]
                self.state.blame(Blame([], found.kind, facts, run, found.tensor))
                return True
        return False

    def conclude(self, first: SubgraphRun) -> None:
        """With no finding, say why the user's own run differs; substituting must not have hidden a fault."""
        state, trace = self.state, self.runner.trace
        if state.blames or not mismatch(*state.outputs):
            return
        allowed = state.tolerated(but=trace.random)
        excused = self._written_from(allowed)
        if self._blame_types(first, state.outputs, excused):
            return
        doubted = self.runner.unstable or state.substituted - trace.random
        if state.outputs_explained and not (
            doubted and self._leave_unexplained(first, Criteria(excused, whole_limit=True))
        ):
            cause = self._cause([at for at in allowed if at in state.substituted])
            state.outputs_note = f"{describe_distance(state.outputs)} {cause}"

    def _cause(self, substituted: list[int]) -> str:
        """The last round ran with the reference's values in place of these nodes, which measures their part."""
        before = max(map(_distance, self.state.outputs))
        last = self._last
        after = last.largest_error(last.values.keys() & self.graph.outputs) if last else before
        if not substituted or after >= before / 2:
            return "Each node is right on the inputs that it gets."
        first = substituted[0]
        where = self.graph.label(first) + (f" and {len(substituted) - 1} more" if substituted[1:] else "")
        return (
            f"The cause is tolerated, at {where}: {self.state.checks[first].decision}. "
            f"With the reference's values there, the error is {after:.2g}."
        )

    def _first_differs(self) -> bool:
        return bool(self._first and mismatch(*self._first.tensors.values()))

    def _leave_unexplained(self, run: SubgraphRun, criteria: Criteria) -> bool:
        found = unexplained(run, criteria)
        if found:
            self.state.outputs_explained = False
            self.runner.session.note(
                f'"{found.tensor.name}" differs, and no node explains it. {found.message}'
            )
        return found is not None

    def _is_far_off(self, whole: SubgraphRun) -> bool:
        return whole.largest_error() > LARGE_ERROR_FACTOR * self.runner.trace.limit(whole.nodes).l2

    def _all_agree(
        self,
        whole: SubgraphRun,
        exposed: Mapping[str, Stored],
        observed: Mapping[str, Tensor],
        tolerated: bool,
    ) -> bool:
        return all(
            self._agrees(tensor, observed.get(name), whole, exposed, tolerated)
            for name, tensor in whole.tensors.items()
            if name in self.graph.producer
        )

    def _agrees(
        self,
        tensor: Tensor,
        seen: Tensor | None,
        whole: SubgraphRun,
        exposed: Mapping[str, Stored],
        tolerated: bool,
    ) -> bool:
        """Whether the exposed run, each node of which has its verdict, accounts for this output."""
        found, name = mismatch(tensor), tensor.name
        if found is None or seen is None or tensor.limit is None:
            return found is None
        if not mismatch(self.runner.trace.compare(name, whole.values[name], tensor.limit, "", exposed[name])):
            return True
        ours, theirs = tensor.difference, seen.difference
        if tolerated or found.kind != "values" or ours is None or theirs is None or ours.unequal:
            return False
        return ours.l2 <= COMPARABLE_FACTOR * theirs.l2 and ours.peak <= COMPARABLE_FACTOR * theirs.peak


def _distance(tensor: Tensor) -> float:
    difference = tensor.difference
    return math.inf if tensor.error is None or (difference and difference.nonfinite) else tensor.error


def _tensors_of(checks: Mapping[int, NodeCheck]) -> dict[str, Tensor]:
    return {tensor.name: tensor for check in checks.values() for tensor in check.tensors}
