"""Many samples: all are run on one conversion, and those that stand out are searched.

A sample stands out by its final outputs, or by a node whose error is larger than that of its inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import onnx

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.phrases import count, some
from onnxdbg.base.records import Finding, Result, Tensor
from onnxdbg.base.status import FAILURES
from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.base.thresholds import COMPARABLE_FACTOR, FLOAT32_L2, LARGE_ERROR_FACTOR
from onnxdbg.engine.batches import parts
from onnxdbg.engine.cases import with_types
from onnxdbg.engine.final_outputs import Accuracy, final_error, is_all_nan
from onnxdbg.engine.found import Found, Measured, gather
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.reference_run import run_reference
from onnxdbg.engine.results import GraphResult, blamed_nodes, describe_failure, make_finding
from onnxdbg.engine.session import Session
from onnxdbg.engine.subgraphs import SubgraphRun
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model
from onnxdbg.graph.types import is_array
from onnxdbg.measure.compare import compare, mismatch
from onnxdbg.measure.outputs import output_error
from onnxdbg.measure.precision import is_float
from onnxdbg.search.rewrite.load import Rewrite
from onnxdbg.search.rewrite.pairs import Counterpart, pair_by_name
from onnxdbg.search.sizes import is_converted_for_each_size
from onnxdbg.tolerance.nodes import check_exposed
from onnxdbg.worker.outcome import Failure, Outcome
from onnxdbg.worker.runner import OutOfTimeError

Values = Mapping[str, Stored]

HANDFUL = 8  # so many samples are all searched
BATCH = 16  # the reference runs so many ahead, since it may share a worker with the target
MOST_FAILURES = 3  # each costs a conversion
PATIENCE = 8  # once there is a finding: searches in a row that find nothing new


class WholeModel:
    """The model or its rewrite on the target, exactly as the user runs it, with the original's names and types."""

    def __init__(self, session: Session, model: Model, rewrite: Rewrite | None) -> None:
        self.session, self.original, self.rewrite = session, model, rewrite
        self.model = rewrite.model if rewrite else model

    def run_each(self, samples: Iterable[tuple[Values, Values]]) -> Iterator[Outcome]:
        """Each sample comes with the reference's outputs. It is taken only once the outcome before it has been."""
        session, expected = self.session, dict[str, Stored]()

        def feeds() -> Iterator[Values]:
            for given, outputs in samples:
                expected.update(outputs)
                yield self.fed(given)

        with session.target.limited(timeout=session.timeout, deadline=session.deadline):
            for outcome in session.target.run_each(self.model, feeds()):
                values = self._decoded(outcome.values, expected) if self.rewrite else outcome.values
                yield replace(outcome, values=with_types(values, expected, session.workspace))

    def fed(self, feeds: Values) -> Values:
        if self.rewrite is None:
            return feeds
        pairs, fed = self._pairs(feeds), {}
        for name in (name for name in feeds if name in pairs):
            value, other = feeds[name], pairs[name]
            code = self._graphs[1].inputs[other.name].type.tensor_type.elem_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(code) if code else None
            if is_array(value) and dtype not in (None, object) and str(dtype) != value.dtype:
                with np.errstate(all="ignore"):
                    array = other.quant.encode(value.read()) if other.quant else value.read().astype(dtype)
                value = self.session.workspace.store({name: array})[name]
            fed[other.name] = value
        return fed

    def compared(self, expected: Values, actual: Values) -> list[Tensor]:
        session, tensors = self.session, []
        for name, value in expected.items():
            limit = replace(session.precision([value.dtype]).limit(session.tolerance), masks=False)
            given = actual.get(name)
            tensors.append(
                compare(name, value, given, limit, "untouched", session.workspace) if given else Tensor(name)
            )
        return tensors

    @cached_property
    def is_random(self) -> bool:
        return bool(self._graphs[0].random)

    @property
    def containers(self) -> list[str]:
        """The operators with a body, into which an exposed run cannot look."""
        graph, nodes = self._graphs[1], self._graphs[1].nodes
        return sorted({nodes[at].op_type for at in range(len(graph)) if graph.is_container(at)})

    @cached_property
    def _graphs(self) -> list[Graph]:
        return [
            Graph(model, [v.name for v in model.proto.graph.input]) for model in (self.original, self.model)
        ]

    def _pairs(self, values: Values) -> Mapping[str, Counterpart]:
        assert self.rewrite
        ours, theirs = self._graphs
        return pair_by_name(ours, theirs, self.rewrite, values)

    def _decoded(self, values: Values, expected: Values) -> dict[str, Stored]:
        decoded = {}
        for name, other in self._pairs(expected).items() if values else ():
            value, dtype = values[other.name], expected[name].dtype
            if (
                is_array(value)
                and value.dtype != dtype
                and is_float(dtype)
                and (other.quant or is_float(value.dtype))
            ):
                array = other.quant.decode(value.read()) if other.quant else value.read()
                value = self.session.workspace.store({name: array.astype(numpy_dtype(dtype))})[name]
            decoded[name] = value
        return decoded


@dataclass(frozen=True)
class Screened:
    """What the final outputs of one sample say."""

    measured: Measured = field(default_factory=Measured)
    l2: float = math.inf  # the largest plain error of an output
    differs: bool = True  # by more than one node may
    failure: Failure | None = None
    all_nan: tuple[str, ...] = ()  # the reference's outputs that prove nothing


@dataclass
class Screening:
    """What has been learnt of the samples. A search that is resumed goes on with it."""

    screened: list[Screened] = field(default_factory=list)
    suspects: dict[int, set[str]] = field(default_factory=dict)  # of the samples whose nodes were compared
    cleared: set[int] = field(default_factory=set)  # searched, found right and not kept


def run_on_reference(session: Session, model: Model, samples: Iterable[Values]) -> Iterator[Values]:
    """The final outputs of each sample."""
    with session.reference_within_budget():
        for outcome in session.reference.run_each(model, samples):
            if outcome.failure:
                raise ReferenceFailsError(outcome.failure.message)
            yield outcome.values


class ReferenceFailsError(OnnxdbgError):
    """The reference cannot run a sample. Its caller knows which."""


def _suspects_of_each(
    whole: WholeModel, samples: Sequence[Values], cleared: Collection[str]
) -> Iterator[set[str]]:
    """The nodes that look wrong with every tensor exposed. It ends early where that model cannot be run."""
    session = whole.session
    first = run_reference(session, whole.model, whole.fed(samples[0]))
    graph = first.graph
    levels = {at: math.inf for at, name in enumerate(graph.names) if name in cleared}
    nodes = [at for at in range(len(graph)) if graph.writes[at]]
    if len(list(parts(nodes, first.written_bytes))) != 1:
        return
    exposed = first.cutter.cut(nodes, graph.all_writes(nodes))

    def feeds() -> Iterator[Values]:
        for fed in map(whole.fed, samples):
            yield {name: fed.get(name, value) for name, value in exposed.feeds.items()}

    sides = (runner.run_each(exposed.model, feeds()) for runner in (session.reference, session.target))
    for fed, expected, actual in zip(feeds(), *sides, strict=True):
        if expected.failure or actual.failure:
            return
        trace = replace(first, feeds=fed, expected={**first.expected, **fed, **expected.values})
        values = with_types(actual.values, trace.expected, session.workspace)
        # With no retest: any other run on the target could cost it the conversion of a large model.
        yield _suspects(SubgraphRun.of(trace, nodes, values), levels)


def _suspects(run: SubgraphRun, levels: dict[int, float]) -> set[str]:
    """A node is replayed only where its error is over the limit, and beyond what came in or was seen to be right."""
    trace, graph, errors = run.trace, run.trace.graph, dict[str, float]()
    for at in run.nodes:
        for name in graph.writes[at]:
            if not _is_identical(trace.expected[name], run.values[name]):
                tensor = trace.compare(name, run.values[name], trace.limit([at]))
                errors[name] = (tensor.error or math.inf) if mismatch(tensor) else 0.0

    def error_of(names: Iterable[str]) -> float:
        return max((errors.get(name, 0.0) for name in names), default=0.0)

    grown = [
        at
        for at in run.nodes
        if error_of(graph.writes[at]) > COMPARABLE_FACTOR * max(error_of(graph.reads[at]), levels.get(at, 0))
    ]
    checks = check_exposed(replace(run, nodes=tuple(grown)))
    for at, check in checks.items():
        if (
            check.decision.verdict == "match"
            and error_of(graph.writes[at]) < LARGE_ERROR_FACTOR * trace.limit([at]).l2
        ):
            levels[at] = error_of(graph.writes[at])
    return {graph.names[at] for at, check in checks.items() if check.mismatch}


def _is_identical(first: Stored, second: Stored) -> bool:
    """Much cheaper than a measurement, and true of the sizes and constants that make up most of an export."""
    alike = is_array(first) and (first.dtype, first.shape) == (second.dtype, second.shape)
    return alike and np.array_equal(first.read(), second.read())


class SampleSearch:
    """`search` takes some samples and the nodes that are known to be at fault. `judge` concludes what it found."""

    def __init__(
        self,
        whole: WholeModel,
        samples: Sequence[Values],
        search: Callable[[Sequence[Values], Collection[str]], Found],
        judge: Callable[[Found], Result],
        accuracy: Accuracy,
        screening: Screening,
        expected: Sequence[Values] = (),
    ) -> None:
        self.whole, self.session, self.samples = whole, whole.session, samples
        self._search, self._judge, self._accuracy = search, judge, accuracy
        self._screened, self._suspects, self._cleared = (
            screening.screened,
            screening.suspects,
            screening.cleared,
        )
        self._expected = expected  # the reference's outputs for the first samples, where they are known
        self.first: list[int] = []  # the samples that were searched together
        self._kept: dict[int, GraphResult] = {}
        self._measured: dict[int, Measured] = {}
        self._more: list[Finding] = []  # those that no search shows
        self._is_green, self._worst = True, 0.0
        # Errors that a search has accounted for. Where rounding adds up, or a rewrite is lossy, every sample has one.
        self._usual: list[float] = []
        self._unexposable: set[str] = set()  # nodes that a search found wrong only while they are exposed
        self._stopped_at: int | None = None  # the exposed run failed on this sample, and not on those before

    def search_together(self) -> Found:
        """All in one search. That may convert anew for any sample, so a match is then tried on one conversion."""
        session, found = self.session, self._search(self.samples, ())
        target = session.target.target
        if (
            len(self.samples) == 1
            or found.findings
            or not found.outputs_explained
            or session.out_of_time
            or session.target is session.reference
            or not target.converts_once
            or is_converted_for_each_size(target)
            or self.whole.is_random
        ):
            return found
        self._expected = self._expected or [
            session.workspace.store({tensor.name: tensor.expected for tensor in one.outputs})
            for one in found.each
        ]
        try:
            self._screen()
        except OutOfTimeError:
            session.note_out_of_time()
            return replace(found, outputs_explained=False, out_of_time=True, notes=list(session.notes))
        for at, one in enumerate(found.each[: len(self._screened)]):
            self._check_repeatable(at, one)
        if not self._more:
            return found
        measured = [self._of(at).measured for at in range(len(self.samples))]
        return replace(found, findings=self._more[:1], measured=measured)

    def run(self, *, searches_all: bool = False) -> Found:
        session = self.session
        try:
            self._screen()
        except OutOfTimeError:
            session.note_out_of_time()
        self.first = self._first_to_search()
        found = self._search([self.samples[at] for at in self.first], ())
        self._kept = dict(zip(self.first, found.each, strict=True))
        result = self._judged(self.first, found)
        self._is_green, self._worst = result.ok and not self._more, result.final_error or 0
        self._usual = [self._of(at).l2 for at, one in self._kept.items() if not one.findings]
        if not searches_all:
            self._screen_nodes()
        self._search_more(found, searches_all)
        measured = [self._measured.get(at, self._of(at).measured) for at in range(len(self.samples))]
        numbers = sorted(self._kept)
        if not any(one.findings for one in self._kept.values()):  # the steps then show the worst
            numbers.sort(key=lambda at: -(measured[at].error or 0))
        merged = gather(session, found.model, [self._kept[at] for at in numbers], ())
        return replace(
            merged,
            findings=[*self._more, *(replace(one, sample=numbers[one.sample]) for one in merged.findings)],
            outputs_explained=merged.outputs_explained and not session.out_of_time,
            sites=found.sites,
            converted_graph=found.converted_graph,
            numbers=numbers,
            measured=measured,
            size_limit=self._limit(),
        )

    def _limit(self) -> str:
        """For the headline of a match: the nodes that some samples checked only through what follows them."""
        if self.session.target is self.session.reference:
            return ""
        searched, total = self._kept.keys() | self._cleared, len(self.samples)
        if (seen := len(searched | self._suspects.keys())) < total:
            return f"all final outputs were checked, but the nodes on only {seen:,} of {total:,} runs"
        if len(searched) < total and (containers := self.whole.containers):
            return (
                f"the nodes inside {some(containers, 2)} were checked on {len(searched):,} of {total:,} runs"
            )
        return ""

    def _of(self, at: int) -> Screened:
        return self._screened[at] if at < len(self._screened) else Screened()

    def _screen(self) -> None:
        session, screened = self.session, self._screened
        while len(screened) < len(self.samples) and not self._gives_up():
            start = len(screened)
            batch = self.samples[start : start + BATCH]
            expected = list(self._expected[start : start + BATCH])
            try:
                expected += run_on_reference(session, self.whole.original, batch[len(expected) :])
            except ReferenceFailsError:
                self._search([batch[len(expected)]], ())  # which names the node
                raise
            for outputs, outcome in zip(
                expected, self.whole.run_each(zip(batch, expected, strict=True)), strict=True
            ):
                session.tell(f"running sample {len(screened) + 1:,} of {len(self.samples):,}")
                screened.append(
                    Screened(failure=outcome.failure) if outcome.failure else self._see(outputs, outcome)
                )
                if self._gives_up():
                    return

    def _screen_nodes(self) -> None:
        """A wrong node need not show in the final outputs of its sample."""
        session = self.session
        if (
            session.target is session.reference
            or self.whole.is_random
            or any(one.failure for one in self._screened)
        ):
            return
        left = [at for at in range(len(self.samples)) if at not in self._kept and at not in self._suspects]
        try:
            if left and not session.out_of_time and not session.target.facts["whole_model_only"]:
                with session.unrecorded(), session.reference_within_budget():
                    each = _suspects_of_each(self.whole, [self.samples[at] for at in left], self._unexposable)
                    for at, suspects in zip(left, each, strict=False):
                        session.tell(f"comparing the nodes of sample {at + 1:,} of {len(self.samples):,}")
                        self._suspects[at] = suspects
        except OutOfTimeError:
            session.note_out_of_time()
        except ResourceError:
            raise
        except OnnxdbgError:  # the reference cannot run the rewrite, which the search has reported
            return
        if not session.out_of_time and (unseen := [at for at in left if at not in self._suspects]):
            self._stopped_at = unseen[0] if self._suspects else None
            session.note(
                f"The nodes could not all be exposed in one run, so {count(len(unseen), 'sample')} "
                f"{'was' if len(unseen) == 1 else 'were'} searched only where the final outputs differ."
            )

    def _gives_up(self) -> bool:
        failures = [one.failure for one in self._screened if one.failure]
        return len(failures) >= MOST_FAILURES or any(one.kind in ("crash", "timeout") for one in failures)

    def _see(self, expected: Values, outcome: Outcome) -> Screened:
        tensors, metric = self.whole.compared(expected, outcome.values), self._accuracy.metric
        if not all(tensor.actual_dtype for tensor in tensors):
            return Screened()
        errors = {} if metric else {t.name: found.error for t in tensors if (found := output_error(t))}
        error = final_error(tensors, metric) if metric else max(errors.values(), default=0.0)
        all_nan = tuple(tensor.name for tensor in tensors if is_all_nan(tensor))
        differs = mismatch(*tensors) is not None
        return Screened(Measured(error, errors), _largest_error(tensors), differs, all_nan=all_nan)

    def _first_to_search(self) -> list[int]:
        """The worst, the first that fails, and the one at which the error sets in most sharply."""
        screened, numbers = self._screened, range(len(self._screened))
        failed = [at for at in numbers if screened[at].failure]
        ran = [at for at in numbers if screened[at].measured.error is not None]
        before = list(accumulate((one.l2 for one in screened), max, initial=FLOAT32_L2))
        onsets = [
            at for at in ran if screened[at].differs and screened[at].l2 > COMPARABLE_FACTOR * before[at]
        ]
        onsets.sort(key=lambda at: before[at] / screened[at].l2)
        worst = sorted(ran, key=lambda at: (-(screened[at].measured.error or 0), -screened[at].l2))
        # The sites of a rewrite are ranked on these samples, so it gets a few more.
        more = [0, *worst[1:2]] if self.whole.rewrite or not worst else []
        # The report tells of NaN on the reference from the samples that it keeps, so they must be of each sort.
        sorts = {screened[at].all_nan: at for at in reversed([*worst[:1], *ran])}
        return sorted({*failed[:1], *onsets[:1], *sorts.values(), *more})

    def _search_more(self, first: Found, searches_all: bool) -> None:
        """Each other sample that stands out: those with a suspect node in order, then the others by their error."""
        left = [at for at in range(len(self.samples)) if at not in self._kept and at not in self._cleared]
        searched, _ = self._search_each(
            left, lambda at: at == self._stopped_at or bool(self._new_suspects(at)), PATIENCE
        )
        left = sorted(set(left) - searched, key=lambda at: (-self._of(at).l2, at))
        # What is left of a model that does not convert is slow to search, and so is a lossy rewrite.
        patience = 0 if first.sites or any(one.kind in FAILURES for one in first.findings) else PATIENCE
        _, skipped = self._search_each(left, lambda at: searches_all or self._is_off(self._of(at)), patience)
        if skipped and not self.session.out_of_time:
            more = count(len(skipped), "more call" if self._expected else "more sample")
            self.session.note(
                f"The outputs also differ, or are not known, for {more} ({some(list(map(str, sorted(skipped))))}), "
                "which may hide other faults. Check again once the findings are mended."
            )

    def _search_each(
        self, numbers: Sequence[int], stands_out: Callable[[int], bool], patience: int
    ) -> tuple[set[int], set[int]]:
        """Those that were searched, and those that stand out and were not. A match never gives up."""
        searched, skipped, fruitless = set[int](), set[int](), 0
        for at in filter(stands_out, numbers):
            if self.session.out_of_time or not (self._is_green or fruitless < patience):
                skipped.add(at)
            else:
                searched.add(at)
                fruitless = 0 if self._search_one(at) or self._is_green else fruitless + 1
        return searched, skipped

    def _is_off(self, one: Screened) -> bool:
        if one.measured.error is None or one.measured.error > self._accuracy.max_error:
            return True
        is_usual = any(l2 / COMPARABLE_FACTOR < one.l2 < l2 * COMPARABLE_FACTOR for l2 in self._usual)
        return one.differs and (self.whole.is_random or not is_usual)

    def _search_one(self, at: int) -> bool:
        """Whether it showed a new fault, or an earlier sample of a known one. Only what tells more is kept."""
        kept, suspects = list(self._kept.values()), self._new_suspects(at)
        known = {_identity(finding) for one in kept for finding in one.findings}
        with self.session.unrecorded():
            found = self._search([self.samples[at]], blamed_nodes(kept) - suspects)
        result = self._judged([at], found)
        is_new = not known.issuperset(map(_identity, found.findings)) or bool(suspects and found.findings)
        is_right, error = result.ok and not self._more, result.final_error or 0
        if is_new or (not known and error > self._worst) or (self._is_green and not result.ok):
            self._kept[at], self._worst = found.each[0], max(self._worst, error)
        elif is_right:
            self._cleared.add(at)
        if is_right:
            self._usual.append(self._of(at).l2)
        self._is_green = self._is_green and is_right
        return is_new

    def _new_suspects(self, at: int) -> set[str]:
        """Those of this sample that no earlier one has a finding for."""
        earlier = (finding for number, one in self._kept.items() if number < at for finding in one.findings)
        blamed = {name for one in earlier for name in (*one.nodes, *one.replaced_by)}
        return self._suspects.get(at, set()) - blamed - self._unexposable

    def _judged(self, numbers: Sequence[int], found: Found) -> Result:
        """The search knows more of how close an output can be, so its measure replaces the screening's."""
        result = self._judge(found)
        for node in (node for one in found.each for node in one.nodes):
            if node.reason is Reason.CHANGED_BY_EXPOSING:
                self._unexposable.update(node.replaced_by or [node.name])
        for place, at in enumerate(numbers):
            if (error := result.sample_errors[place]) is not None:
                errors = {name: each[place] for name, each in result.output_errors.items()}
                self._measured[at] = Measured(error, errors)
                if not found.findings and not self._more and at < len(self._screened):
                    self._check_repeatable(at, found.each[place])
        return result

    def _check_repeatable(self, at: int, searched: GraphResult) -> None:
        """A search converts anew, which would hide a fault that comes from running one conversion many times."""
        before = self._screened[at]
        now = max(searched.rounded_error, _largest_error(searched.outputs))
        if (
            self.whole.is_random
            or not before.differs
            or (not before.failure and before.l2 <= LARGE_ERROR_FACTOR * max(now, FLOAT32_L2))
        ):
            return
        if before.failure:
            kind, what = before.failure.kind, describe_failure(before.failure)
        elif before.measured.error is not None:
            kind, what = "values", f"The final outputs differ by {before.l2:.2g} (relative L2)."
        else:
            return
        self._measured.pop(at, None)
        why = "That was so when all samples ran on one conversion, and not when this one was searched."
        advice = (
            "The target may keep something from one run to the next, or its answer may change between runs."
        )
        self._more.append(replace(make_finding([], kind, None, [what, why, advice]), sample=at))


def _largest_error(tensors: Iterable[Tensor]) -> float:
    return max((math.inf if tensor.error is None else tensor.error for tensor in tensors), default=0.0)


def _identity(finding: Finding) -> tuple[str, ...]:
    return finding.kind, *finding.nodes
