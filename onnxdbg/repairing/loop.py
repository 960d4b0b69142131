"""The repair as a whole: edit, check, and go on until the model matches or nothing helps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from onnxdbg.base.errors import OnnxdbgError, is_full
from onnxdbg.base.phrases import some
from onnxdbg.base.records import Finding, Result, Tensor
from onnxdbg.base.status import ACCURACY
from onnxdbg.engine.subgraphs import VERY_SLOW_NODES
from onnxdbg.graph.model import Model
from onnxdbg.inputs import assumptions
from onnxdbg.measure.compare import mismatch
from onnxdbg.present.summary import unchecked
from onnxdbg.repairing.advice import may_gain_by_fixing, what_to_fix, where_to_cut
from onnxdbg.repairing.facts import Facts
from onnxdbg.repairing.interface import Guards
from onnxdbg.repairing.problems import Problem, locate, problem_of, problems_in
from onnxdbg.repairing.request import Request
from onnxdbg.repairing.restoring import Restoration
from onnxdbg.repairing.result import Edit, Repair, Status
from onnxdbg.repairing.rounds import History, Round
from onnxdbg.repairing.runs import Runs, Values, graph_of
from onnxdbg.repairing.unseen import Example, UnseenInputs
from onnxdbg.search.comparison import Compared
from onnxdbg.search.rewrite import Mixer
from onnxdbg.search.sizes import is_converted_for_each_size
from onnxdbg.worker.outcome import Outcome
from onnxdbg.worker.runner import OutOfTimeError, exhausted

MOST_ROUNDS = 12
# Rounding adds up along a model. On correct conversions it reached 3 times a node's limit in float32, and 8 times
# in bfloat16. Outputs that differ by more are not called repaired, whatever explains it.
ADDED_UP = 10
STATE = "Puts the original's nodes back, so that the state keeps its precision from call to call."
OUT_OF_TIME = (
    "The time budget ran out before the repair was over. A larger budget= (--budget) tries the rest."
)


def repair(
    request: Request,
    first: Compared,
    show: Callable[[str, int], None],
    as_report: Callable[[Compared], Result],
) -> Repair:
    """`as_report` makes the last check into what the user gets as `Repair.report`."""
    with Runs(request, show) as runs:
        try:
            return _Loop(request, first, runs, as_report).run()
        except OSError as error:
            if is_full(error):
                raise exhausted("disk", runs.workspace.path) from None
            raise


class _Loop:
    """`model` is the repair so far, and `checked` its check."""

    def __init__(
        self, request: Request, first: Compared, runs: Runs, as_report: Callable[[Compared], Result]
    ) -> None:
        self.request = request
        self.runs = runs
        self.first = self.checked = first
        self.unchanged: Model = first.mixer.theirs.model if first.mixer else request.loaded.model
        self.model = self.start = self.unchanged  # `start` is what the edits must be equivalent to
        # Of many samples, edits are made on a few. Each check runs all.
        self._places = {number: place for place, number in enumerate(first.first_searched or [0])}
        self.samples: list[Values] = [request.loaded.samples[number] for number in self._places]
        self.samples += [feeds for feeds in request.loaded.varied or () if feeds not in self.samples]
        self.samples = list(first.mixer.feeds) if first.mixer else self.samples
        self._drawn: list[Values] = []
        self._as_report = as_report
        self.history = History(assumptions.assumed(self.unchanged.proto))  # by an earlier repair
        self.fix = {*request.fix, *(name for kind, name in self.history.assumed if kind == "value")}
        self.notes: list[str] = []
        self._was_cut_short = False  # the last check
        self._unseen_fault: str | None = None
        self._last_run: tuple[Model, object, Outcome] | None = None

    def run(self) -> Repair:
        if self.first.result.ok:
            if self.first.result.sites and self.request.comparison.max_error is None:
                self.notes.append("The rewrite is lossy. Give max_error= to restore its costliest sites.")
            return self._result("unneeded")
        if self.runs.target.whole_model_only or self.runs.reference.whole_model_only:
            raise OnnxdbgError(
                f"The target {self.runs.target.name!r} runs only the model as it is, so no repair can be tried on it. "
                "Give a target that converts any model."
            )
        try:
            self._edit_and_check()
            status = self._conclude()
        except OutOfTimeError:
            self.notes.append(OUT_OF_TIME)
            status = "partial" if self._has_changed else "failed"
        if status != "repaired":
            self.notes += self._unfinished_loop()
            with contextlib.suppress(OutOfTimeError):
                self._advise()
        return self._result(status)

    def _edit_and_check(self) -> None:
        if self.first.mixer:
            self._restore(self.first.mixer)
        for left in reversed(range(MOST_ROUNDS)):
            goes_on = self._improve() or self._adds_a_sample()
            if not (goes_on or self._was_cut_short):
                break
            self._check(may_stop=goes_on and left > 0)

    @property
    def report(self) -> Result:
        return self.checked.result

    @property
    def _has_changed(self) -> bool:
        return bool(self.history.edits or self.history.settings)

    def _restore(self, mixer: Mixer) -> None:
        """A rewrite's own faults and losses come first. What the target gets wrong is then repaired as usual."""
        restoration = Restoration(self.runs, self.request, self.first.result, mixer)
        for _ in range(MOST_ROUNDS):
            count = len(restoration.edits)
            restoration.restore_faults(self.checked.mixer or mixer)
            restoration.meet_goal(self.report)
            if len(restoration.edits) == count:
                restoration.edits += [
                    edit for edit in self._against_drift(mixer) if edit not in restoration.edits
                ]
            if len(restoration.edits) == count:
                break
            self.model = self.start = restoration.model
            self.history.edits = list(restoration.edits)
            self._check()
            if not self.report.findings:
                break
        self.notes += dict.fromkeys(restoration.notes)

    def _against_drift(self, mixer: Mixer) -> list[Edit]:
        """Sites are measured in one call, which does not show what builds up in a state."""
        loop = self.request.loaded.loop
        if loop is None or not any(finding.kind == ACCURACY for finding in self.report.findings):
            return []
        return [Edit(nodes, "restore", STATE) for nodes in loop.state_updates(mixer.ours)]

    def _problems(self) -> list[Problem]:
        """Those of the target. There are none to work on while the reference cannot run a rewrite."""
        mixer = self.checked.mixer
        if self.runs.target is self.runs.reference or (mixer and not mixer.runs):
            return []
        problems = problems_in(self.checked, graph_of(self.model, self.samples[0]), self.history.left_to_cpu)
        return [replace(problem, sample=self._place(problem.sample)) for problem in problems]

    def _place(self, number: int) -> int:
        """Where `samples` has that sample of the check. A rewrite may not take the original's inputs."""
        if number not in self._places and not self.first.mixer:
            self._places[number] = len(self.samples)
            self.samples.append(self.request.loaded.samples[number])
        return self._places.get(number, 0)

    @cached_property
    def _unseen(self) -> UnseenInputs:
        return UnseenInputs(self.runs, self.start, self.samples[0], self.fix)

    @cached_property
    def _guards(self) -> Guards:
        return Guards(self.runs, self._unseen.dynamic_axes)

    @property
    def _fixed_sizes(self) -> set[str]:
        listed = {value.name for value in self.model.proto.graph.input}
        return {name for kind, name in self.history.assumed if kind == "shape" and name in listed}

    def _facts(self) -> Facts:
        similar = self._unseen.similar
        more = [similar.feeds] if similar and similar.feeds not in self.samples else []
        return self.runs.facts(self.model, [*self.samples, *more], self.fix)

    def _unexamined(self) -> list[str]:
        """Nodes like cured ones that still need a look."""
        found = self.history.unexamined(graph_of(self.model, self.samples[0]))
        return [name for _, site in found for name in site.steps]

    def _improve(self) -> bool:
        """One round of edits. Whether it changed anything."""
        problems = [one for one in self._problems() if (one.key, one.nodes) not in self.history.hopeless]
        if self.runs.out_of_time or not (problems or self._unexamined()):
            return False
        work = Round(self.runs, self._facts(), self.history)
        for number, problem in enumerate(problems, 1):
            self.runs.tell(f"repairing {some(problem.nodes, 1) or 'the model'} ({number} of {len(problems)})")
            work.solve(problem)
        work.repair_repeats()
        if not work.has_changes:
            return False
        model, edits = work.result(self._guards)
        # A search cuts a graph, which hides some of what computed sizes do to it. Folding all saves a round for each.
        folds = any(edit.rule == "fold" and edit.assumes for edit in edits)
        if folds and self._run_whole(model).failure and work.fold_everything():
            model, edits = work.result(self._guards)
        self.model = model if edits else self.model
        self.history.edits += edits
        self.history.not_for |= work.prover.left_out
        return True

    def _run_whole(self, model: Model) -> Outcome:
        """The model on the target exactly as the user would run it, on inputs that are not the user's."""
        if (
            self._last_run is None
            or self._last_run[0] is not model
            or self._last_run[1] is not self.runs.target
        ):
            self.runs.tell("running the repaired model")
            feeds = self._unseen.similar.feeds if self._unseen.similar else self.samples[0]
            self._last_run = model, self.runs.target, self.runs.on_target(model, feeds)
        return self._last_run[2]

    def _adds_a_sample(self) -> bool:
        """Unseen inputs on which a finished model goes wrong become a sample, so that a check finds the node."""
        if self.report.findings or self._problems() or not self._has_changed:
            return False
        if not (example := self._wrong_example()):
            return False
        # The original does not take the inputs of a rewrite that changed their types.
        if _types(example.feeds) != _types(self.request.loaded.samples[0]):
            self._unseen_fault = (
                "On other inputs, the target and the reference disagree on the repaired model."
            )
            return False
        number = len(self.request.loaded.samples) + len(self._drawn)
        self._places[number] = len(self.samples)
        self.samples.append(example.feeds)
        self._drawn.append(example.feeds)
        self.notes.append(f"Sample {number} of the check holds inputs that the repair drew.")
        return True

    def _wrong_example(self) -> Example | None:
        """Similar values must work. Other integers and sizes may also fail, since that is loud."""
        unseen, outcome = self._unseen, self._run_whole(self.model)
        similar = unseen.similar
        if (
            similar
            and similar.feeds not in self.samples
            and (outcome.failure or self._is_wrong(similar, outcome))
        ):
            return similar
        for example in (*unseen.other_integers, *unseen.other_sizes(self._fixed_sizes)):
            if example.feeds not in self.samples:
                outcome = self.runs.on_target(self.model, example.feeds)
                if outcome.failure:
                    self.notes.append(f"Where {example.change}, the target fails: {outcome.failure.message}")
                elif self._is_wrong(example, outcome):
                    return example
        return None

    def _is_wrong(self, example: Example, outcome: Outcome) -> bool:
        actual = {name: value for name, value in outcome.values.items() if name in example.expected}
        limit = self.runs.limit(example.expected.values(), on_target=True)
        return not all(map(self._is_close, self.runs.compared(example.expected, actual, limit)))

    def _check(self, *, may_stop: bool = False) -> None:
        """The original on the reference against the repaired model on the target, in the time that is left.

        With `may_stop`, a new fault spares it a slow compile of the rest, since an edit and another check follow.
        """

        def is_new(finding: Finding) -> bool:
            problem = problem_of(finding, finding.nodes)
            is_corrected = any((node, finding.kind) in self.history.corrected for node in finding.nodes)
            self._was_cut_short |= (
                not is_corrected and (problem.key, problem.nodes) not in self.history.hopeless
            )
            return self._was_cut_short

        self.runs.release()
        first, graph, self._was_cut_short = self.request.comparison, self.model.proto.graph, False
        is_slow = self.runs.target.compiles_slowly and len(graph.node) >= VERY_SLOW_NODES
        kept = {value.name for value in graph.input} | {name for node in graph.node for name in node.output}
        self.checked = self.request.compare(
            lambda *_: self.runs.show("checking the repaired model"),
            self._drawn,
            target=self.runs.target,
            converted=None if self.model is first.model else self.model,
            # A restored tensor has its old name again.
            names=first.names and {old: new for old, new in first.names.items() if new in kept},
            corrected=frozenset(self.history.corrected),
            is_enough=is_new if may_stop and is_slow else None,
        )

    def _conclude(self) -> Status:
        if self.report.out_of_time:
            raise OutOfTimeError
        problems = self._problems()
        doubt = None if problems or self.report.findings else self._doubt()
        if self._has_changed and not (problems or self.report.findings or doubt):
            return "repaired"
        self.notes += filter(None, [doubt, OUT_OF_TIME if self.runs.out_of_time else None])
        if fallen := [name for one in problems if one.kind == "fallback" for name in one.nodes]:
            self.notes.append(f"The target still leaves {some(self.history.original(fallen))} to the CPU.")
        if self._has_changed and not self._has_cured_any():
            self.notes.append(
                "The edits that worked on a minimal case did not cure the model, and were dropped."
            )
            self.history.edits, self.history.settings = [], []
            self.model, self.checked = self.unchanged, self.first
        return "partial" if self._has_changed else "failed"

    def _unfinished_loop(self) -> list[str]:
        calls = self.report.calls
        if (
            self.report.out_of_time
            or (at := next((n for n, call in enumerate(calls) if call.error is None), None)) is None
        ):
            return []
        growing = some([f'"{name}"' for name in self.runs.target.symbolic_axes(self.model.proto)], 3)
        symbolic = growing and f" It is converted with a symbolic axis in {growing}, since that size changes."
        return [
            f"The target cannot run all {len(calls):,} calls from one conversion: it fails at call {at}.{symbolic}"
        ]

    def _advise(self) -> None:
        """Each piece of advice has been tried."""
        if self.runs.out_of_time or not (problems := self._problems()):
            return
        samples = self.request.loaded.samples
        steering = [
            name for name in self._unseen.steering if name in samples[0] and self.request.agrees_on(name)
        ]
        fixed = {*self.fix, *steering}
        if steering and may_gain_by_fixing(self.runs.facts(self.model, self.samples, fixed), problems):
            request = replace(self.request, fix=(*self.request.fix, *steering))
            target, self.runs.target = self.runs.target, request.comparison.target
            trial = _Loop(request, self.first, self.runs, self._as_report).run()
            self.runs.target = target
            if trial.ok or len(trial.remaining) < len(self.report.findings):
                self.notes += what_to_fix(trial, self.request.fix)
            if trial.ok:
                return
        self.notes += where_to_cut(self.runs, self._facts(), problems, self.history)

    def _has_cured_any(self) -> bool:
        def blamed(report: Result) -> set[tuple[str, ...]]:
            return {tuple(one.nodes) for one in report.findings} | {
                (s.node,) for s in report.steps if s.fallback
            }

        return not blamed(self.first.result) or not blamed(self.first.result) <= blamed(self.report)

    def _doubt(self) -> str | None:
        """What keeps a model without findings from being called repaired."""
        report = self.report
        if not self._has_changed:
            reasons = some(list(unchecked(report)), 2) or "see the notes of the check"
            return f"No fault was found, but not everything was compared: {reasons}."
        if failure := self._run_whole(self.model).failure:
            return f"The repaired model fails as a whole on the target: {failure.message}"
        if (
            self.request.loaded.loop
            and self.request.loaded.varied
            and is_converted_for_each_size(self.runs.target)
        ):
            return "The target is right only if the model is converted anew for each call, since its sizes change."
        if limit := self._unseen_fault or self._unenforced_size() or self._unproven_repeats():
            return limit
        if self._unseen.similar is None:
            self.notes.append(
                "The model takes no other values that could be drawn, so only your samples were checked."
            )
        if report.unexplained:
            return "The check could not account for the final outputs. Its notes say why."
        if graph_of(self.model, self.samples[0]).random:
            self.notes.append(
                "The model draws random numbers, so it was compared with those of the reference in place."
            )
            return None if report.ok else "Not every node was compared, and the outputs are random."
        for outputs in report.sample_outputs:
            for tensor in outputs:
                if tensor.actual_dtype is None:
                    return f'The target gave no "{tensor.name}" for the repaired model.'
                if not report.sites and not self._is_close(tensor):
                    found = mismatch(tensor)
                    return (
                        f'No node is at fault, but "{tensor.name}" still differs. {found and found.message}'
                    )
        return None

    def _unenforced_size(self) -> str | None:
        for feeds, change in self._unseen.breaking(self._fixed_sizes):
            if not self.runs.on_target(self.model, feeds).failure:
                return (
                    f"The edits fix an input's size, yet the target runs the model where {change}, and no guard "
                    "stopped that. Check the size yourself, or give samples of two sizes to keep it dynamic."
                )
        return None

    def _unproven_repeats(self) -> str | None:
        graph = self.model.proto.graph
        left = [name for name in sorted({*self.history.unproven, *self._unexamined()}) if locate(graph, name)]
        if not left:
            return None
        return (
            f"A fault that was cured may also be at {some(self.history.original(left))}, where your samples do not "
            "show it and no edit could be proved. Add a sample that reaches those nodes."
        )

    def _is_close(self, tensor: Tensor) -> bool:
        found, difference = mismatch(tensor), tensor.difference
        if found is None or found.kind != "values" or difference is None or difference.unequal:
            return found is None
        limit = self.runs.limit([], on_target=True).l2
        return difference.l2 <= ADDED_UP * max(limit, tensor.limit.l2 if tensor.limit else 0)

    def _result(self, status: Status) -> Repair:
        history = self.history
        if history.edits:
            sentences = (part for edit in history.edits for part in assumptions.split(edit.assumes))
            assumptions.state(self.model.proto, sentences)
        return Repair(
            status,
            history.edits,
            {key: value for setting in history.settings for key, value in setting.options.items()},
            self._as_report(self.checked),
            list(dict.fromkeys(self.notes)),
            self.model.with_varying({}),
            history.efforts,
            self.first.result.reads,
            (self.request.loaded.workspace, self.runs.workspace),
            sorted(history.not_for) if history.edits else [],
        )


def _types(feeds: Values) -> dict[str, str]:
    return {name: value.dtype for name, value in feeds.items()}
