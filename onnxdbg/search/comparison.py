"""One comparison: starts the workers, hands over to the right front end, and concludes."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError, is_full
from onnxdbg.base.interrupts import uninterrupted
from onnxdbg.base.records import Finding, Result, Step, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.base.workspace import Workspace
from onnxdbg.engine.session import Journal, Session
from onnxdbg.worker.runner import OutOfTimeError, exhausted
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    from onnxdbg.engine.final_outputs import Accuracy
    from onnxdbg.engine.found import Found
    from onnxdbg.graph.model import Model
    from onnxdbg.measure.precision import Precision
    from onnxdbg.search.calls import Loop
    from onnxdbg.search.rewrite import Mixer
    from onnxdbg.search.samples import Screening, WholeModel
    from onnxdbg.targets import Recorded

Values = Mapping[str, Stored]
CALLS = 32


@dataclass(frozen=True)
class Comparison:
    """What to compare and how: the checked arguments of `diff`."""

    model: Any
    inputs: Any
    target: Target  # the reference itself, where there is no target to judge
    reference: Target
    dump: Recorded | None
    module: Any  # the PyTorch module that is taken to be right, if any
    converted: Any
    tolerance: float | None
    inspectors: list[Callable[[Step, Tensor], str | None]]
    timeout: float
    budget: float
    names: Mapping[str, str] | None
    metric: Callable[..., float] | None
    max_error: float | None  # None is no limit
    shapes: Mapping[str, Any] | None
    model_name: str
    reads: Sequence[str]  # the user's files
    corrected: Collection[
        tuple[str, str]
    ] = ()  # each (node, kind) of `converted` that a repair's edit puts right
    max_error_given: bool = False  # whether the limit is the user's own, rather than the default
    is_enough: Callable[[Finding], bool] | None = None  # whether a finding sets `Session.has_enough`
    feedback: Any = None
    calls: int | None = None  # None is one for each of several samples, and else CALLS


@dataclass(frozen=True)
class Loaded:
    """The model and the samples as they were loaded, so that the user's own may change or go meanwhile."""

    model: Model
    samples: Sequence[Values]  # with feedback, the inputs of the reference's calls
    notes: list[str]
    workspace: Workspace  # holds their files
    loop: Loop | None = None
    varied: Sequence[Values] | None = None  # see `varied_samples`; None until the reference has been asked
    outputs: Sequence[Values] = ()  # the reference's, for the first samples, where they are known


@dataclass(frozen=True)
class Compared:
    """A result, and the live state that a repair or a resumed search goes on from."""

    result: Result
    loaded: Loaded | None  # None with a PyTorch module, which is loaded and run anew
    mixer: Mixer | None  # with `converted`: it puts the original's nodes back
    # Where the budget ran out. It takes a budget, `show` and `on_finding`.
    resume: Callable[..., Compared] | None
    comparison: Comparison
    first_searched: Sequence[int] = ()  # the samples that were searched together, as the mixer has them


def run_comparison(
    comparison: Comparison,
    show: Callable[[str, int], None] = lambda activity, runs: None,
    on_finding: Callable[[Finding], None] = lambda finding: None,
    loaded: Loaded | None = None,
    journal: Journal | None = None,
) -> Compared:
    """`loaded` takes the place of the comparison's model and inputs, and `journal` has runs that were made before."""
    run = _Run(comparison, journal or Journal(), loaded.workspace if loaded else None, loaded)
    return run.run(show, on_finding)


def load_samples(session: Session, given: Comparison) -> Loaded:
    inputs = given.inputs
    if given.dump and inputs is None:
        from onnxdbg.search.dumps import dumped_inputs

        inputs = dumped_inputs(session, given.model, given.dump)
    stream = None if given.feedback is None else given.calls or sys.maxsize
    model, samples = session.load(given.model, inputs, given.shapes, stream=stream)
    return Loaded(model, samples, list(session.notes), session.workspace)


def with_calls(session: Session, given: Comparison, loaded: Loaded) -> Loaded:
    """With the calls of a loop as the samples, and with `varied`."""
    from onnxdbg.search.calls import run_reference_loop
    from onnxdbg.search.sizes import varied_samples

    if given.feedback is not None:
        calls = len(loaded.samples) if len(loaded.samples) > 1 else given.calls or CALLS
        loop = run_reference_loop(session, loaded.model, loaded.samples, given.feedback, calls)
        loaded = replace(loaded, samples=loop.inputs, loop=loop, outputs=loop.outputs)
    return replace(loaded, notes=list(session.notes), varied=varied_samples(loaded.samples))


def compare_call(compared: Compared, call: int, show: Callable[[str, int], None]) -> Compared:
    """One call of a loop by itself, on the reference's state and with the same axes symbolic."""
    assert compared.loaded
    samples = [compared.loaded.samples[call]]
    loaded = replace(compared.loaded, samples=samples, notes=[], loop=None, outputs=())
    one = run_comparison(replace(compared.comparison, inputs=None, feedback=None), show, loaded=loaded)
    findings = [replace(finding, sample=call, in_loop=True) for finding in one.result.findings]
    limit = f"call {call} alone, on the reference's state"
    return replace(one, result=replace(one.result, findings=findings, size_limit=limit), resume=None)


@dataclass
class _Run:
    """One run of a comparison, and what it leaves for the next if it is out of time."""

    comparison: Comparison
    journal: Journal
    workspace: Workspace | None = None
    loaded: Loaded | None = None
    screening: Screening | None = None
    mixer: Mixer | None = None
    first_searched: Sequence[int] = ()

    def run(self, show: Callable[[str, int], None], on_finding: Callable[[Finding], None]) -> Compared:
        given = self.comparison
        with Session(
            given.tolerance, given.timeout, given.budget, show, self.workspace, self.journal
        ) as session:

            def found_one(finding: Finding) -> None:
                session.has_enough |= bool(given.is_enough and given.is_enough(finding))
                on_finding(finding)

            self.workspace, session.on_finding = session.workspace, found_one
            try:
                session.start(given.target, given.reference)
                found = self._find(session)
                if given.dump or given.module is not None:
                    found = replace(found, shares_draws=False)
                result = self._conclude(session, self._with_size_limit(found), given.inputs)
            except OSError as error:
                if is_full(error):
                    raise exhausted("disk", session.workspace.path) from None
                raise
        resume = self.resume if result.out_of_time else None
        return Compared(result, self.loaded, self.mixer, resume, given, self.first_searched)

    def resume(self, budget: float, *callbacks: Any) -> Compared:
        """The search runs again, and is given the answers that it has had already."""
        comparison = replace(self.comparison, budget=budget)
        return _Run(comparison, self.journal.rewound(), self.workspace, self.loaded, self.screening).run(
            *callbacks
        )

    @property
    def _accuracy(self) -> Accuracy:
        from onnxdbg.engine.final_outputs import Accuracy

        given = self.comparison
        limit = math.inf if given.max_error is None else given.max_error
        return Accuracy(limit, not given.max_error_given, given.metric)

    def _conclude(self, session: Session, found: Found, inputs: Any = None) -> Result:
        from onnxdbg.engine.conclude import conclude

        def rounded(place: int, precision: Precision) -> list[dict[str, Any]]:
            feeds = session.workspace.store({t.name: t.expected for t in found.each[place].inputs})
            return _rounded_outputs(session, found.model, feeds, precision)

        given = self.comparison
        return conclude(
            found,
            model_name=given.model_name,
            reads=given.reads,
            inputs=inputs,
            accuracy=self._accuracy,
            rounded=rounded,
            corrected=given.corrected,
        )

    def _with_size_limit(self, found: Found) -> Found:
        from onnxdbg.search.sizes import shapes_of, size_limit

        shapes = [{t.name: t.expected_shape or () for t in one.inputs} for one in found.each]
        shapes = list(map(shapes_of, self.loaded.samples)) if self.loaded else shapes
        limits = size_limit(found.model, shapes, self.comparison.target), found.size_limit
        return replace(found, size_limit="; ".join(filter(None, limits)))

    def _find(self, session: Session) -> Found:
        # Only now, since onnx takes a while to import and the workers can load meanwhile.
        with uninterrupted():
            import onnxdbg.engine.conclude
            import onnxdbg.search.calls
            import onnxdbg.search.sizes  # noqa: F401

        given = self.comparison
        if given.module is not None:
            from onnxdbg.search.pytorch import compare_with_module

            def next_stage(model: Model, samples: Sequence[Values]) -> Found:
                return self._convert(session, Loaded(model, samples, [], session.workspace))

            judges_more = given.target is not given.reference or given.converted is not None
            return compare_with_module(
                session,
                given.module,
                given.model,
                given.inputs,
                given.shapes,
                given.inspectors,
                next_stage if judges_more else None,
            )
        if self.loaded:
            session.notes += self.loaded.notes
        else:
            self.loaded = load_samples(session, given)
        return self._convert(session, self.loaded)

    def _convert(self, session: Session, loaded: Loaded) -> Found:
        from onnxdbg.engine.found import gather
        from onnxdbg.engine.reference_run import out_of_time

        given = self.comparison
        try:
            if given.dump:
                from onnxdbg.search.dumps import compare_with_dump

                samples = list(map(dict, loaded.samples))
                return compare_with_dump(session, loaded.model, samples, given.inspectors, given.dump)
            if loaded.varied is None:
                loaded = self._prepared(session, loaded)
                self.loaded = self.loaded and loaded
            return self._search(session, loaded)
        except OutOfTimeError:  # of the reference's own run, without which nothing can be compared
            model = loaded.model.with_varying({})
            return gather(session, model, [out_of_time(session, model, loaded.samples[0])], ())

    def _prepared(self, session: Session, loaded: Loaded) -> Loaded:
        """With the calls of a loop as the samples, and with the axes that vary recorded in the model."""
        from onnxdbg.search.sizes import mark_varying

        loaded = with_calls(session, self.comparison, loaded)
        varied = loaded.varied if loaded.varied and self.comparison.converted is None else ()
        return replace(loaded, model=mark_varying(session, loaded.model, varied))

    def _search(self, session: Session, loaded: Loaded) -> Found:
        from onnxdbg.engine.conclude import without_corrected
        from onnxdbg.engine.data_sets import has_expected_outputs
        from onnxdbg.search.calls import TargetLoop
        from onnxdbg.search.causes import with_causes
        from onnxdbg.search.samples import HANDFUL, SampleSearch, Screening
        from onnxdbg.search.sizes import with_dynamic_shapes_tried

        given, samples, whole = self.comparison, loaded.samples, self._whole_model(session, loaded)
        search = partial(self._search_samples, whole)
        self.screening = self.screening or Screening()
        judge = partial(self._conclude, session)
        many = SampleSearch(whole, samples, search, judge, self._accuracy, self.screening, loaded.outputs)
        # These two hold something of their own for each sample.
        if len(samples) <= HANDFUL or given.module is not None or has_expected_outputs(given.inputs):
            found, self.first_searched = many.search_together(), range(len(samples))
        else:
            found, self.first_searched = many.run(searches_all=bool(given.inspectors)), many.first
        if loaded.loop:
            rounded = partial(_rounded_outputs, session, loaded.model)
            found = without_corrected(found, given.corrected)
            found = TargetLoop(whole, loaded.loop, found, self._accuracy, rounded).run()
        findings = with_causes(found.findings, session.target, session.reference)
        if session.target is not session.reference:
            findings = with_dynamic_shapes_tried(findings, whole.model, session.target)
        graph = whole.model.with_varying({}).proto.SerializeToString() if whole.rewrite else None
        found = replace(found, findings=findings, changes=whole.model.changes)
        return replace(found, model=found.model.with_varying({}), converted_graph=graph)

    def _whole_model(self, session: Session, loaded: Loaded) -> WholeModel:
        from onnxdbg.search.rewrite.load import check_assumptions, load_rewrite
        from onnxdbg.search.samples import WholeModel
        from onnxdbg.search.sizes import mark_varying

        given = self.comparison
        if given.converted is None:
            return WholeModel(session, loaded.model, None)
        rewrite = load_rewrite(session, loaded.model, given.converted, given.names)
        check_assumptions(rewrite, loaded.samples)
        varied = list(map(WholeModel(session, loaded.model, rewrite).fed, loaded.varied or ()))
        return WholeModel(
            session, loaded.model, replace(rewrite, model=mark_varying(session, rewrite.model, varied))
        )

    def _search_samples(self, whole: WholeModel, samples: Sequence[Values], blamed: Collection[str]) -> Found:
        from onnxdbg.search.rewrite import compare_with_rewrite
        from onnxdbg.search.target import compare_with_target

        given, session = self.comparison, whole.session
        if whole.rewrite is None:
            return compare_with_target(session, whole.model, samples, given.inspectors, blamed)
        found, mixer = compare_with_rewrite(
            session, whole.original, samples, given.inspectors, whole.rewrite, given.metric
        )
        self.mixer = self.mixer or mixer
        return found


def _rounded_outputs(
    session: Session, model: Model, feeds: Values, precision: Precision
) -> list[dict[str, Any]]:
    """See `Rounded`. There are none where the reference has no time left, or cannot run the model."""
    from onnxdbg.engine.reference_run import run_reference
    from onnxdbg.tolerance.noise import rounded_outputs

    if session.out_of_time or session.reference.target.whole_model_only:
        return []
    try:
        with session.unrecorded():
            return rounded_outputs(run_reference(session, model, feeds), precision)
    except (OutOfTimeError, OnnxdbgError):
        return []
