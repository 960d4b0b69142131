"""Generated variations of an operator through a target."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from numbers import Integral
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import count, some
from onnxdbg.present.progress import Progress
from onnxdbg.sweep.bench import Bench, Task, seconds
from onnxdbg.sweep.cases import Case, Fault
from onnxdbg.sweep.faults import Suspect, Triage, specimen_of
from onnxdbg.sweep.node_tests import operator
from onnxdbg.sweep.refused_forms import RefusedForms, form_of
from onnxdbg.sweep.result import Sweep
from onnxdbg.sweep.variations.model_nodes import model_nodes
from onnxdbg.sweep.variations.stream import Stream
from onnxdbg.sweep.variations.variation import Variation
from onnxdbg.sweep.variations.vetting import Vetted, Vetter

SECONDS_FOR_AN_OPERATOR = 60
MOST_DEFAULT_SECONDS = 300
TIMEOUT_SECONDS = 15
# A count bounds the search as well as the clock, so that a fast machine repeats a run exactly.
VARIATIONS_PER_SECOND = 6
ROUND, CLUSTER_ROUND = 12, 96  # variations between two looks at what the targets refuse
MOST_LEFT_OUT_IN_A_ROW = 100  # after which an operator has nothing left that converts
SEARCH_SHARE = 0.7  # of the budget, once there is a fault to reduce
REDUCTION_SHARE = 0.93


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
        Bench(target, None, TIMEOUT_SECONDS if timeout is None else timeout, executor) as bench,
        Vetter() as vetter,
    ):
        nodes = {name: [] for name in names} if names else model_nodes(op_or_model, inputs, shapes, notes)
        budget = budget or min(SECONDS_FOR_AN_OPERATOR * len(nodes), MOST_DEFAULT_SECONDS)
        bench.load()
        vetter.load()
        # Loading counts, but must not use up a short budget.
        began = max(began, time.monotonic() - budget / 5)
        with Progress(progress) as meter:
            return _Search(bench, vetter, meter, began, budget).run(nodes, int(seed or 0), notes)


class _Search:
    """Tries variations, then reduces the faults that they show, each within its share of the budget."""

    def __init__(self, bench: Bench, vetter: Vetter, meter: Progress, began: float, budget: float) -> None:
        self.bench, self.vetter, self.meter = bench, vetter, meter
        self.began, self.budget = began, budget
        self.cases: dict[tuple[int, int], Case] = {}
        self.suspects: list[Suspect] = []
        self.columns = range(len(bench.columns))
        self.refused: dict[tuple[str, int], RefusedForms] = defaultdict(RefusedForms)
        self.left_out = 0
        self.has_tried_all = False

    def run(self, nodes: Mapping[str, Sequence[Variation]], seed: int, notes: list[str]) -> Sweep:
        streams = [Stream(op_type, own, self.vetter, seed) for op_type, own in nodes.items()]
        self._try_variations(streams)
        triage = Triage(self.suspects, self.vetter, seed, self._tick)
        self.bench.drive(triage.reductions(), lambda: self.began + self.budget * REDUCTION_SHARE)
        triage.settle()
        self.bench.drive(triage.cross_checks(self.columns), lambda: self.began + self.budget + 1)
        cases = [self.cases[key] for key in sorted(self.cases)] + triage.examples()
        tried = {case.op_type for case in cases}
        if barren := [stream.op_type for stream in streams if stream.exhausted and not stream.given]:
            notes.append(
                f"Not probed, as onnxruntime and onnx.reference agree on no variation: {some(barren, 20)}."
            )
        if unreached := [op_type for op_type in nodes if op_type not in tried and op_type not in barren]:
            notes.append(f"Not probed, as the budget ended first: {some(unreached, 20)}.")
        faults = triage.faults()
        return Sweep(self.bench.columns, cases, faults, notes + self._notes(faults), barren + unreached)

    def _try_variations(self, streams: Sequence[Stream]) -> None:
        """In rounds, each chosen from what the earlier ones showed, so that the choice does not depend on timing."""
        most = math.ceil(self.budget * VARIATIONS_PER_SECOND)
        variations = zip(range(most), self._in_turn(streams), strict=False)
        size = ROUND if self.bench.is_local else CLUSTER_ROUND
        for _ in range(math.ceil(most / size)):
            drawn: dict[int, Vetted] = {}
            self.bench.drive(self._tasks(itertools.islice(variations, size), drawn), self._deadline)
            for (order, vetted), column in itertools.product(drawn.items(), self.columns):
                if case := self.cases.get((order, column)):
                    self.refused[case.op_type, column].record(form_of(vetted.variation), case)
            if len(drawn) < size:
                return

    def _tasks(
        self, variations: Iterable[tuple[int, tuple[str, Vetted]]], drawn: dict[int, Vetted]
    ) -> Iterator[Task]:
        for order, (name, vetted) in variations:
            drawn[order] = vetted
            yield from (self._compare(order, name, vetted, column) for column in self.columns)

    def _in_turn(self, streams: Sequence[Stream]) -> Iterator[tuple[str, Vetted]]:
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
                    self.refused[op_type, c].rules_out(form_of(found[1].variation)) for c in self.columns
                ):
                    self.left_out += 1
                    in_a_row[op_type] += 1
                else:
                    in_a_row[op_type] = 0
                    yield f"{op_type}_{found[0]}", found[1]
        self.has_tried_all = True

    def _deadline(self) -> float:
        return self.began + self.budget * (SEARCH_SHARE if self.suspects else REDUCTION_SHARE)

    def _notes(self, faults: Sequence[Fault]) -> list[str]:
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

    def _compare(self, order: int, name: str, vetted: Vetted, column: int) -> Task:
        case = self.cases[order, column] = yield specimen_of(name, vetted), column
        self.suspects += [Suspect(vetted, case, column, symptom) for symptom in dict.fromkeys(case.symptoms)]
        self._tick()

    def _tick(self) -> None:
        text = f"{len(self.cases):,} variations, {len(self.suspects):,} diverged"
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
