"""The repair as a whole: edit, check, and go on until the model matches or nothing helps."""

from __future__ import annotations

import errno
from collections.abc import Callable
from functools import cached_property

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import some
from onnxdbg.base.records import Result, Tensor
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model
from onnxdbg.measure.compare import mismatch
from onnxdbg.present.summary import unchecked
from onnxdbg.repairing import fresh
from onnxdbg.repairing.check import check
from onnxdbg.repairing.facts import Facts
from onnxdbg.repairing.problems import Problem, problems_in
from onnxdbg.repairing.request import Request
from onnxdbg.repairing.restoring import Restoration
from onnxdbg.repairing.result import Repair, Status
from onnxdbg.repairing.rounds import History, Round
from onnxdbg.repairing.runs import Runs, Values
from onnxdbg.repairing.tail import where_to_cut
from onnxdbg.search.comparison import Compared
from onnxdbg.search.rewrite import Mixer
from onnxdbg.worker.outcome import Outcome
from onnxdbg.worker.runner import exhausted

MOST_ROUNDS = 12
# Rounding adds up along a model. On correct conversions it reached 3 times a node's limit in float32, and 8 times
# in bfloat16. Outputs that differ by more are not called repaired, whatever explains it.
ADDED_UP = 10
ASSUMES = "onnxdbg.assumes"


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
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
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
        self.samples: list[Values] = list(first.mixer.feeds if first.mixer else request.loaded.samples)
        self._as_report = as_report
        self.history = History()
        self.notes: list[str] = []
        self._fresh_fault: str | None = None
        self._fresh_run: tuple[Model, object, Outcome] | None = None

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
        if self.first.mixer:
            self._restore(self.first.mixer)
        for _ in range(MOST_ROUNDS):
            if problems := self._problems():
                if not self._improve(problems):
                    break
            elif self.report.findings or not self._has_changed or not self._fails_on_fresh_values():
                break
            self._check()
        return self._conclude()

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
            restoration.meet_goal()
            if len(restoration.edits) == count:
                break
            self.model = self.start = restoration.model
            self._check()
            if not self.report.findings:
                break
        self.history.edits += restoration.edits
        self.notes += dict.fromkeys(restoration.notes)

    def _problems(self) -> list[Problem]:
        """Those of the target. There are none to work on while the reference cannot run a rewrite."""
        mixer = self.checked.mixer
        if self.runs.target is self.runs.reference or (mixer and not mixer.runs):
            return []
        return problems_in(self.checked, Graph(self.model, self.samples[0]), self.history.left_to_cpu)

    def _facts(self) -> Facts:
        samples = [
            *self.samples,
            *([self._fresh[0]] if self._fresh and self._fresh[0] not in self.samples else []),
        ]
        return Facts(Graph(self.model, samples[0]), [self.runs.trace(self.model, feeds) for feeds in samples])

    @cached_property
    def _fresh(self) -> tuple[Values, Values] | None:
        """Inputs that no edit was made for, and the reference's outputs for them."""
        feeds = self.samples[0]
        graph = Graph(self.start, feeds)
        facts = Facts(graph, [self.runs.trace(self.start, feeds)])
        for draw in (fresh.similar, fresh.rescaled):
            values = fresh.varied(feeds, facts.is_data, draw, self.runs.workspace)
            outcome = self.runs.on_reference(self.start, values)
            if not outcome.failure:
                return values, {} if graph.random else outcome.values
        self.notes.append(
            "The model takes no other values that could be drawn, so only your samples were checked."
        )
        return None

    def _improve(self, problems: list[Problem]) -> bool:
        if all((one.key, one.nodes) in self.history.hopeless for one in problems) or self.runs.out_of_time:
            return False
        work = Round(self.runs, self._facts(), self.history)
        for number, problem in enumerate(problems, 1):
            self.runs.tell(f"repairing {some(problem.nodes, 1) or 'the model'} ({number} of {len(problems)})")
            work.solve(problem)
        if not work.has_changes:
            return False
        model, edits = work.result()
        # A search cuts a graph, which hides some of what computed sizes do to it. Folding all saves a round for each.
        folds = any(edit.rule == "fold" and edit.assumes for edit in edits)
        if folds and self._run_fresh(model).failure and work.fold_everything():
            model, edits = work.result()
        self.model = model if edits else self.model
        self.history.edits += edits
        return True

    def _run_fresh(self, model: Model) -> Outcome:
        """The model on the target exactly as the user would run it, on inputs that are not the user's."""
        if (
            self._fresh_run is None
            or self._fresh_run[0] is not model
            or self._fresh_run[1] is not self.runs.target
        ):
            self.runs.tell("running the repaired model")
            feeds = self._fresh[0] if self._fresh else self.samples[0]
            self._fresh_run = model, self.runs.target, self.runs.on_target(model, feeds)
        return self._fresh_run[2]

    def _fails_on_fresh_values(self) -> bool:
        """If so they become a sample, so that the next check finds the node."""
        outcome = self._run_fresh(self.model)
        if self._fresh is None or self._fresh[0] in self.samples:
            return False
        feeds, expected = self._fresh
        actual = {name: value for name, value in outcome.values.items() if name in expected}
        limit = self.runs.limit(expected.values(), on_target=True)
        if not outcome.failure and not self.runs.difference(expected, actual, limit):
            return False
        if not outcome.failure and all(
            self._is_close(one) for one in self.runs.compared(expected, actual, limit)
        ):
            return False
        if _types(feeds) != _types(
            self.request.loaded.samples[0]
        ):  # the original does not take a rewrite's inputs
            self._fresh_fault = (
                "On other input values, the target and the reference disagree on the repaired model."
            )
            return False
        self.samples.append(feeds)
        self.notes.append(f"Sample {len(self.samples) - 1} of the check holds values that the repair drew.")
        return True

    def _check(self) -> None:
        samples = [*self.request.loaded.samples, *self.samples[len(self.request.loaded.samples) :]]
        self.checked = check(self.runs, self.request.comparison, self.model, samples, self.history.corrected)

    def _conclude(self) -> Repair:
        problems = self._problems()
        doubt = None if problems or self.report.findings else self._doubt()
        if self._has_changed and not (problems or self.report.findings or doubt):
            return self._result("repaired")
        if doubt:
            self.notes.append(doubt)
        if self.runs.out_of_time:
            self.notes.append(
                "The time budget ran out before the repair was over. A larger budget= tries the rest."
            )
        if fallen := [name for one in problems if one.kind == "fallback" for name in one.nodes]:
            self.notes.append(f"The target still leaves {some(self.history.original(fallen))} to the CPU.")
        if problems:
            self.notes += where_to_cut(self.runs, self._facts(), problems, self.history)
        if self._has_changed and not self._has_cured_any():
            self.notes.append(
                "The edits that worked on a minimal case did not cure the model, and were dropped."
            )
            self.history.edits, self.history.settings = [], []
            self.model, self.checked = self.unchanged, self.first
        return self._result("partial" if self._has_changed else "failed")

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
        if failure := self._run_fresh(self.model).failure:
            return f"The repaired model fails as a whole on the target: {failure.message}"
        if self._fresh_fault:
            return self._fresh_fault
        if report.unexplained:
            return "The check could not account for the final outputs. Its notes say why."
        if Graph(self.model, self.samples[0]).random:
            self.notes.append(
                "The model draws random numbers, so it was compared with those of the reference in place."
            )
            return None if report.ok else "Not every node was compared, and the outputs are random."
        for outputs in report.sample_outputs[: len(self.request.loaded.samples)]:
            for tensor in outputs:
                if tensor.actual_dtype is None:
                    return f'The target gave no "{tensor.name}" for the repaired model.'
                if not report.sites and not self._is_close(tensor):
                    found = mismatch(tensor)
                    return (
                        f'No node is at fault, but "{tensor.name}" still differs. {found and found.message}'
                    )
        return None

    def _is_close(self, tensor: Tensor) -> bool:
        found, difference = mismatch(tensor), tensor.difference
        if found is None or found.kind != "values" or difference is None or difference.unequal:
            return found is None
        limit = self.runs.limit([], on_target=True).l2
        return difference.l2 <= ADDED_UP * max(limit, tensor.limit.l2 if tensor.limit else 0)

    def _result(self, status: Status) -> Repair:
        history = self.history
        assumed = dict.fromkeys(
            part for edit in history.edits if edit.assumes for part in edit.assumes.split("; ")
        )
        if assumed:
            self.model.proto.metadata_props.add(key=ASSUMES, value="; ".join(assumed))
        return Repair(
            status,
            history.edits,
            {key: value for setting in history.settings for key, value in setting.options.items()},
            self._as_report(self.checked),
            self.notes,
            self.model,
            history.attempts,
            self.first.result.reads,
            (self.request.loaded.workspace, self.runs.workspace),
        )


def _types(feeds: Values) -> dict[str, str]:
    return {name: value.dtype for name, value in feeds.items()}
