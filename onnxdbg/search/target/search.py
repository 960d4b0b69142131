"""The search for every fault of one graph on one sample, in the five steps of docs/verdicts.md."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from onnxdbg.engine.probes import Probes
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.subgraphs import VERY_SLOW_NODES, SubgraphRun, SubgraphRunner
from onnxdbg.graph.index import Origin
from onnxdbg.search.target import evidence
from onnxdbg.search.target.exposed import ExposedRun, HiddenNodes, run_exposed
from onnxdbg.search.target.failures import FailureSearch
from onnxdbg.search.target.outputs import Outputs
from onnxdbg.search.target.randomness import substitute_random_nodes
from onnxdbg.search.target.results import finding_of
from onnxdbg.search.target.state import Blame, SearchState
from onnxdbg.search.target.substituted import (
    check_fusions_around_random_nodes,
    check_fusions_around_substitutes,
)
from onnxdbg.search.target.suspects import Suspects
from onnxdbg.search.target.whole_model import blame_failure, blame_inputs, blame_value_info, judge_by_outputs
from onnxdbg.tolerance.nodes import check_exposed
from onnxdbg.worker.outcome import Failure, same_fault
from onnxdbg.worker.runner import OutOfTimeError


class GraphSearch:
    """Goes round until what is left of the graph is right. Each round substitutes the nodes that it has judged."""

    def __init__(self, runner: SubgraphRunner, known: Collection[str] = ()) -> None:
        self.runner, self.trace, self.graph, self.session = runner, runner.trace, runner.graph, runner.session
        self._known = {at for at, name in enumerate(self.graph.names) if name in known}
        self.state = SearchState(len(self.graph), set(self._known))
        self.state.outputs = list(map(self.trace.uncompared, self.graph.outputs))
        self.state.on_blame = partial(_announce, runner)
        self.probes = Probes(runner.trace)
        self.suspects = Suspects(runner, self.state)
        self.hidden = HiddenNodes(runner, self.state)
        self.outputs = Outputs(runner, self.state, self._examine)
        self._first: SubgraphRun | None = None  # the first whole run that worked
        self._first_failure: Failure | None = None
        self._failure_is_reported = False  # that of the untouched run
        self._asked_about_sizes = False
        self._tried_size_arithmetic = False

    def run(self) -> SearchState:
        state, runner = self.state, self.runner
        try:
            self._review_known()
            with self.session.reference_within_budget():  # on the target's values, a Loop may never end
                self._five_steps()
            if self.trace.random and not state.blames and state.outputs_explained:
                self._try_with_random_nodes()
            if self._first:
                if state.outputs_explained and self.outputs.changed_by_exposing:
                    check_fusions_around_substitutes(runner, state)
                self.outputs.conclude(self._first)
        except OutOfTimeError:
            self.session.note_out_of_time()
            state.outputs_explained = False
            state.leave_unchecked(Reason.OUT_OF_TIME)
        state.checks.update(self.hidden.checks)
        self._report_own_run()
        return state

    def _review_known(self) -> None:
        """With known culprits, the user's own run is made first: it may fail in a way that they do not explain."""
        earlier = self.session.own_failures
        if not self._known:
            return
        if self.trace.in_body or any(one.kind == "timeout" for one in earlier):
            self._failure_is_reported = True
        elif failure := self.runner.untouched().failure:
            self._failure_is_reported = any(
                same_fault(failure, one) and failure.cause == one.cause for one in earlier
            )
            if not self._failure_is_reported:
                self.state.substituted.clear()

    def _report_own_run(self) -> None:
        """Every search ends here, so a model that fails as the user would run it always has a finding."""
        state, own = self.state, self.runner.own
        if shown := own or self._first:
            state.help = shown.outcome.help
        if own is None:
            return
        if not own.failure:
            if own is not self._first:
                self.outputs.show(own)
            return self.outputs.compare_without_rounding(own)
        if not self.trace.in_body:
            self.session.own_failures.append(own.failure)
        if not self._failure_is_reported:
            causes = [at for at in state.tolerated(but=self.trace.random) if at in state.substituted]
            remark = "No node is wrong in itself."
            if causes and self._first:
                where = self.graph.labels(causes)
                remark += (
                    f" It runs with the reference's values at {where}: {state.checks[causes[0]].decision}."
                )
            blame_failure(state, own, remark)

    def _five_steps(self) -> None:
        """A step that returns True has settled something, so the search goes on with what is left."""
        if self.runner.gains_by_second_worker(self.state.live):
            self.session.second_worker()  # so that it loads while the first is waited for
        stated = self.session.target.facts.get("whole_model_only")
        if stated or (self.trace.random and self.probes.runs_no_other_model()):
            self._failure_is_reported = True
            return judge_by_outputs(self.runner, self.state, self._run_untouched(self.state.live))
        # 1. Reference: it has run, and what it drew for random nodes takes their place.
        substitute_random_nodes(self.runner, self.state)
        whole: SubgraphRun | None = None
        for live in self._rounds():
            if self.session.has_enough and not self.runner.run(live, until="compile").failure:
                return self.state.leave_unchecked(Reason.NOT_REACHED)
            if self._finds_a_fault_in_sizes(live):
                continue
            # 2. Untouched: run it as the user would. A failure leaves nothing to compare, and goes to step 5.
            with self._exposing_ahead(live, whole):
                whole = self._run_untouched(live)
            if self._is_users_failure(whole):
                if self._shrink_failure(whole):
                    continue
                return
            if blame_inputs(self.runner, self.state, whole):
                continue
            # 3. Exposed: judge each node by its own error.
            self.session.tell("comparing every node")
            seen = run_exposed(self.runner, live)
            if (seen.failures or whole.failure) and self._declare_sizes():
                continue
            if seen.failures and whole.is_untouched and self.probes.runs_no_other_model():
                return judge_by_outputs(self.runner, self.state, whole)
            checks = seen.checks()
            self.state.record(checks)
            # 4. Isolated: a suspect must be wrong again on the reference's inputs.
            if self.suspects.settle(checks):
                continue
            if self.hidden.check(self._unexposable(seen)):
                continue
            # 5. Shrink: outputs that no exposed node accounts for lead to the fewest nodes that show it.
            if self.outputs.account_for(whole, seen.values, checks):
                continue
            self.hidden.point_at_costliest(whole)
            self.state.leave_unchecked(Reason.CANNOT_REPLAY, seen.nodes)
            return

    def _rounds(self) -> Iterator[list[int]]:
        """The nodes that are left for each round.

        Invariant: a round either substitutes a node or adapts the runner to the target. Both counts only grow and
        are bounded by the size of the graph, so the search ends.
        """
        progress = -1
        while True:
            before, progress = progress, len(self.state.substituted) + self.runner.adaptations
            assert progress > before, "a round of the search made no progress"
            yield self.state.live

    def _finds_a_fault_in_sizes(self, live: list[int]) -> bool:
        """An importer's folding is quick to check. A fault in it, if found later, costs a second slow compile."""
        graph, is_slow = self.graph, self.session.target.target.compiles_slowly
        if self._tried_size_arithmetic or not (
            is_slow and self.state.blames and len(live) >= VERY_SLOW_NODES
        ):
            return False
        sizes = [at for at in live if graph.node_origin(at) != Origin.DATA and graph.writes[at]]
        if not 0 < len(sizes) <= len(live) // 4:  # or it would not be quick
            return False
        before, run = len(self.state.substituted), self.runner.expose(sizes)
        self._tried_size_arithmetic = not run.failure or run.failure.stage != "import"
        if not run.failure:
            self.suspects.settle(check_exposed(run))
        return len(self.state.substituted) > before

    def _exposing_ahead(self, live: list[int], last: SubgraphRun | None) -> AbstractContextManager[None]:
        """An import that has failed will likely fail again, so the exposed run then waits to see that it does not."""
        if last and last.failure and last.failure.stage == "import":
            return self.session.target.once_imported(partial(self.runner.expose_ahead, live))
        self.runner.expose_ahead(live)
        return nullcontext()

    def _run_untouched(self, live: list[int]) -> SubgraphRun:
        runner = self.runner
        self.session.tell("converting the model")
        is_changed = self.state.substituted or runner.unstable or runner.cutter.frozen
        whole = runner.run(live) if is_changed or not runner.cutter.keeps_value_info else runner.untouched()
        if self._first is None and self._first_failure is None:  # later ones would speak of our cuts
            for note in whole.outcome.notes:
                self.session.note(note)
        if self._first is None and not whole.failure:
            self._first = whole
            self.outputs.record_first(whole)
        return whole

    def _is_users_failure(self, whole: SubgraphRun) -> bool:
        """Once the model has run, a failure of what is left of it is the doing of our cuts."""
        return whole.failure is not None and (self._first is None or whole.failure.kind == "crash")

    def _try_with_random_nodes(self) -> None:
        """A fault may need the random node itself, which no run so far has had in place."""
        whole = self.runner.untouched()
        if not whole.failure:
            check_fusions_around_random_nodes(self.runner, self.state)
            if not self.state.blames and not self._known:
                self.outputs.check_types(whole)
        elif not self._failure_is_reported and not same_fault(whole.failure, self._first_failure):
            self._shrink_failure(whole)

    def _declare_sizes(self) -> bool:
        """Whether our cuts have only now been found to need the sizes of their outputs."""
        asked, self._asked_about_sizes = self._asked_about_sizes, True
        if asked or not self.probes.needs_output_sizes():
            return False
        self.runner.declare_output_sizes()
        return True

    def _shrink_failure(self, whole: SubgraphRun) -> bool:
        """False if the failure is the whole model's, which ends the search."""
        before = list(self.state.blames)

        def is_reported() -> bool:
            return any(blame not in before for blame in self.state.blames)

        try:
            return self._locate_failure(whole)
        except OutOfTimeError:
            if not is_reported():
                blame_failure(self.state, whole, "The budget ran out before the node was found.")
            raise
        finally:
            self._failure_is_reported |= is_reported()

    def _locate_failure(self, whole: SubgraphRun) -> bool:
        assert whole.failure
        runner, state = self.runner, self.state
        if len(self.graph) > 1 and whole.failure.kind in ("error", "unsupported") and self._declare_sizes():
            return True
        if self._first is None:
            self._first_failure = self._first_failure or whole.failure
        if whole.nodes and blame_inputs(runner, state, whole):
            return True
        # The second operator to fail in one way makes it worth asking whether the target runs anything.
        alike = [blame for blame in state.blames if same_fault(whole.failure, blame.run.failure)]
        if not whole.nodes:
            blame_failure(state, whole, "The model has no node.")
        elif alike and self.probes.fails_on_anything(whole.failure):
            state.blames = [blame for blame in state.blames if blame not in alike]
            state.substituted.difference_update(at for blame in alike for at in blame.nodes)
            blame_failure(
                state, whole, "It fails in the same way on a one-node model, so no node is at fault."
            )
        elif FailureSearch(runner, state, whole, self._examine).locate() or blame_value_info(
            runner, state, whole
        ):
            return True
        elif self.probes.runs_no_other_model():
            judge_by_outputs(runner, state, whole)
        else:
            changes = evidence.changes_between_runs(runner, whole)
            blame_failure(
                state, whole, evidence.UNSTABLE if changes else "No part of the model fails in that way."
            )
            self._examine(state.live, record=True)
        state.leave_unchecked(Reason.TARGET_FAILS)
        return False

    def _examine(self, nodes: Sequence[int], record: bool = False) -> bool:
        """Steps 3 and 4 for some nodes. Whether any was substituted."""
        seen = run_exposed(self.runner, nodes)
        checks = seen.checks()
        if record:
            self.state.record(checks)
        return self.suspects.settle(checks) or self.state.substitute_tolerated(checks)

    def _unexposable(self, seen: ExposedRun) -> list[int]:
        """The nodes that fail, or move to the CPU, once their outputs are exposed."""
        if seen.failures:
            self.session.note(
                "The target fails when some intermediates are exposed as outputs, so those were compared through their "
                f"neighbours. Your own run is not affected. It said: {seen.failures[0].message}"
            )
        moved = seen.fallback - self.state.fallback
        return sorted([*seen.unseen, *(self.graph.position[n] for n in moved if n in self.graph.position)])


def _announce(runner: SubgraphRunner, blame: Blame) -> None:
    # A fault in or of a container may yet give way to another.
    if not runner.trace.in_body and not any(map(runner.graph.is_container, blame.nodes)):
        runner.session.on_finding(finding_of(runner, blame))
