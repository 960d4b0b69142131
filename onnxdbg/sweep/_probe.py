"""Generated variations of an operator through a target."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from numbers import Integral
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import count, some
from onnxdbg.present.progress import Progress
from onnxdbg.sweep.cases import DistinctFault, SweepCase
from onnxdbg.sweep.faults import Divergence, Triage, request_for
from onnxdbg.sweep.node_tests import operator
from onnxdbg.sweep.result import Sweep
from onnxdbg.sweep.scheduler import Scheduler, Task, seconds
from onnxdbg.sweep.variations.seeds import from_model
from onnxdbg.sweep.variations.stream import Stream
from onnxdbg.sweep.variations.traits import NARROWER, traits
from onnxdbg.sweep.variations.validation import Validator, ValidVariation
from onnxdbg.sweep.variations.variation import Variation

SECONDS_FOR_AN_OPERATOR = 60
MOST_DEFAULT_SECONDS = 300
TIMEOUT_SECONDS = 15
# A count bounds the search as well as the clock, so that a fast machine repeats a run exactly.
VARIATIONS_PER_SECOND = 6
ROUND, CLUSTER_ROUND = 12, 96  # variations between two looks at what the targets refuse
MOST_LEFT_OUT_IN_A_ROW = 100  # after which an operator has nothing left that converts
SEARCH_SHARE = 0.7  # of the budget, once there is a fault to reduce
REDUCTION_SHARE = 0.93

Form = frozenset[str]  # traits that are refused together
LEAST_REFUSALS = 3
LEAST_WITH_NO_SUCCESS = 12  # while nothing has converted, any trait at all could seem the cause
RETRIED = (4, 16, 64, 256)  # of a form's repeats these are run anyway, since one that converts disproves it


def probe(
    op_or_model: Any,
    target: Any = None,
    *,
    inputs: Any = None,
    shapes: Mapping[str, Any] | None = None,
    budget: float | None = None,
    seed: int | None = None,
    timeout: float | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Sweep:
    """Compare spec-valid variations on a target, or a list of them, and reduce each distinct fault.

    `op_or_model` is an operator's name, a list of names, or a model as `diff` takes it, whose nodes are then
    the starting points (with `inputs` or `shapes`, as for `diff`). `budget` is in seconds for the whole search: by
    default a minute for each operator, and five at most. One `seed` always gives the same variations in the
    same order, less the forms that every target has been refusing. `timeout` and `executor` are as for `conformance`.
    """
    began = time.monotonic()
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral) or seed < 0):
        raise OnnxdbgError(f"seed must be a whole number that is not negative, not {seed!r}.")
    budget = None if budget is None else seconds("budget", budget)
    names = _operator_names(op_or_model)
    if names and (inputs is not None or shapes is not None):
        raise OnnxdbgError(
            "Shapes and inputs belong to a model. Leave them out to probe an operator by its name."
        )
    notes: list[str] = []
    with (
        Scheduler(target, None, TIMEOUT_SECONDS if timeout is None else timeout, executor) as scheduler,
        Validator() as validator,
    ):
        nodes = {name: [] for name in names} if names else from_model(op_or_model, inputs, shapes, notes)
        budget = budget or min(SECONDS_FOR_AN_OPERATOR * len(nodes), MOST_DEFAULT_SECONDS)
        scheduler.load()
        validator.load()
        # Loading counts, but must not use up a short budget.
        began = max(began, time.monotonic() - budget / 5)
        with Progress(progress) as meter:
            return _Prober(scheduler, validator, meter, began, budget).run(nodes, int(seed or 0), notes)


class _Prober:
    """Tries variations, then reduces the faults that they show, each within its share of the budget."""

    def __init__(
        self, scheduler: Scheduler, validator: Validator, meter: Progress, began: float, budget: float
    ) -> None:
        self.scheduler, self.validator, self.meter = scheduler, validator, meter
        self.began, self.budget = began, budget
        self.cases: dict[tuple[int, int], SweepCase] = {}
        self.divergences: list[Divergence] = []
        self.columns = range(len(scheduler.columns))
        self.refused: dict[tuple[str, int], RefusedForms] = defaultdict(RefusedForms)
        self.left_out = 0
        self.has_tried_all = False

    def run(self, nodes: Mapping[str, Sequence[Variation]], seed: int, notes: list[str]) -> Sweep:
        streams = [Stream(op_type, own, self.validator, seed) for op_type, own in nodes.items()]
        self._try_variations(streams)
        triage = Triage(self.divergences, self.validator, seed, self._tick)
        self.scheduler.drive(triage.reductions(), lambda: self.began + self.budget * REDUCTION_SHARE)
        triage.settle()
        self.scheduler.drive(triage.cross_checks(self.columns), lambda: self.began + self.budget + 1)
        cases = [self.cases[key] for key in sorted(self.cases)] + triage.examples()
        tried = {case.op_type for case in cases}
        if without_variations := [
            stream.op_type for stream in streams if stream.exhausted and not stream.given
        ]:
            notes.append(
                f"Not probed, as onnxruntime and onnx.reference agree on no variation: {some(without_variations, 20)}."
            )
        if unreached := [
            op_type for op_type in nodes if op_type not in tried and op_type not in without_variations
        ]:
            notes.append(f"Not probed, as the budget ended first: {some(unreached, 20)}.")
        faults = triage.faults()
        return Sweep(
            self.scheduler.columns, cases, faults, notes + self._notes(faults), without_variations + unreached
        )

    def _try_variations(self, streams: Sequence[Stream]) -> None:
        """In rounds, each chosen from what the earlier ones showed, so that the choice does not depend on timing."""
        most = math.ceil(self.budget * VARIATIONS_PER_SECOND)
        variations = zip(range(most), self._in_turn(streams), strict=False)
        size = ROUND if self.scheduler.is_local else CLUSTER_ROUND
        for _ in range(math.ceil(most / size)):
            drawn: dict[int, ValidVariation] = {}
            self.scheduler.drive(self._tasks(itertools.islice(variations, size), drawn), self._deadline)
            for (order, valid), column in itertools.product(drawn.items(), self.columns):
                if case := self.cases.get((order, column)):
                    self.refused[case.op_type, column].record(_form_of(valid.variation), case)
            if len(drawn) < size:
                return

    def _tasks(
        self, variations: Iterable[tuple[int, tuple[str, ValidVariation]]], drawn: dict[int, ValidVariation]
    ) -> Iterator[Task]:
        for order, (name, valid) in variations:
            drawn[order] = valid
            yield from (self._compare(order, name, valid, column) for column in self.columns)

    def _in_turn(self, streams: Sequence[Stream]) -> Iterator[tuple[str, ValidVariation]]:
        """One variation of each operator, then the next of each, with its name, less what every target refuses."""
        active = {stream.op_type: enumerate(stream, 1) for stream in streams}
        in_a_row: Counter[str] = Counter()
        while active:
            for op_type, numbered in list(active.items()):
                if time.monotonic() > self._deadline():
                    return
                found = next(numbered, None)
                if found is None or in_a_row[op_type] >= MOST_LEFT_OUT_IN_A_ROW:
                    del active[op_type]
                elif all(
                    self.refused[op_type, c].rules_out(_form_of(found[1].variation)) for c in self.columns
                ):
                    self.left_out += 1
                    in_a_row[op_type] += 1
                else:
                    in_a_row[op_type] = 0
                    yield f"{op_type}_{found[0]}", found[1]
        self.has_tried_all = True

    def _deadline(self) -> float:
        return self.began + self.budget * (SEARCH_SHARE if self.divergences else REDUCTION_SHARE)

    def _notes(self, faults: Sequence[DistinctFault]) -> list[str]:
        notes = []
        if self.left_out:
            notes.append(
                f"Left out {count(self.left_out, 'variation')} in forms that were already being refused."
            )
        undone = [] if self.has_tried_all else ["more variations remain"]
        if unreduced := sum(not fault.minimal for fault in faults):
            undone.append(f"{count(unreduced, 'fault')} could not be fully reduced")
        if undone:
            notes.append(
                f"The budget of {self.budget:g} s cut the search short: {', and '.join(undone)}. "
                "A larger budget= (--budget) may find more."
            )
        return notes

    def _compare(self, order: int, name: str, valid: ValidVariation, column: int) -> Task:
        case = self.cases[order, column] = yield request_for(name, valid), column
        self.divergences += [
            Divergence(valid, case, column, symptom) for symptom in dict.fromkeys(case.symptoms)
        ]
        self._tick()

    def _tick(self) -> None:
        text = f"{len(self.cases):,} variations, {len(self.divergences):,} diverged"
        self.meter.advance((time.monotonic() - self.began) / self.budget, text)


def _operator_names(given: Any) -> list[str]:
    """Empty for a model. An operator's name wins over a file that has no suffix."""
    if isinstance(given, (list, tuple)):
        if not given:
            raise OnnxdbgError('The list of operators is empty. Name at least one, such as "TopK".')
        return list(dict.fromkeys(map(operator, given)))
    if not isinstance(given, str) or not given.isidentifier():
        return []
    try:
        return [operator(given)]
    except OnnxdbgError:
        if Path(given).exists():
            return []
        raise


def _form_of(variation: Variation) -> Form:
    """Its traits name only the unusual, but converters also refuse the usual: an operand given at run time."""
    operands = [(variation.formal(slot).name, operand) for slot, operand in variation.tensors()]
    at_run_time = {f"{name} at run time" for name, operand in operands if not operand.constant}
    return frozenset(traits(variation) | at_run_time)


class RefusedForms:
    """What one target refuses of one operator, so that the budget goes to variations that convert.

    A form is all that several variations with one refusal have in common, provided that no variation with
    all of it has converted. It starts narrow, and widens as more are refused.
    """

    def __init__(self) -> None:
        self._refused: dict[str, list[Form]] = {}
        self._converted: set[Form] = set()
        self._forms: list[tuple[str, Form]] | None = []
        self._repeats: Counter[str] = Counter()

    def record(self, present: Collection[str], case: SweepCase) -> None:
        if case.outcome == "refused":
            self._refused.setdefault(case.symptoms[0], []).append(frozenset(present))
        elif case.outcome in ("match", "wrong", "crashed"):
            self._converted.add(frozenset(present))
        self._forms = None

    def rules_out(self, present: Collection[str]) -> bool:
        if self._forms is None:
            self._forms = [(s, form) for s, refused in self._refused.items() for form in self._learn(refused)]
        known = (
            s for s, form in self._forms if form.issubset(present) and not self._is_new(present, s, form)
        )
        if (symptom := next(known, None)) is None:
            return False
        self._repeats[symptom] += 1
        return self._repeats[symptom] not in RETRIED

    def _is_new(self, present: Collection[str], symptom: str, form: Form) -> bool:
        """Whether it has a refused trait in a narrower way, such as another opset, that has not met this refusal."""
        narrower = {trait for trait in present if trait.partition(NARROWER)[0] in form}
        return bool(narrower.difference(*self._refused[symptom]))

    def _learn(self, refused: list[Form]) -> Iterator[Form]:
        """One message may have several causes. The commonest goes first, so that it does not taint the rest."""
        while True:
            shared = sorted(frozenset().union(*refused))
            groups = [refused, *([each for each in refused if trait in each] for trait in shared)]
            forms = map(self._shared_form, sorted(groups, key=len, reverse=True))
            form = next((form for form in forms if form is not None), None)
            if form is None:
                return
            yield form
            refused = [each for each in refused if not form <= each]

    def _shared_form(self, group: list[Form]) -> Form | None:
        if len(group) < (LEAST_REFUSALS if self._converted else LEAST_WITH_NO_SUCCESS):
            return None
        form = frozenset.intersection(*group)
        return None if any(form <= converted for converted in self._converted) else form
