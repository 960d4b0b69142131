"""One comparison: starts the workers, hands over to the right front end, and concludes."""

from __future__ import annotations

import math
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
    from onnxdbg.engine.found import Found
    from onnxdbg.graph.model import Model
    from onnxdbg.measure.precision import Precision
    from onnxdbg.search.rewrite import Mixer
    from onnxdbg.targets import Recorded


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


@dataclass(frozen=True)
class Loaded:
    """The model and the samples as they were loaded, so that the user's own may change or go meanwhile."""

    model: Model
    samples: list[dict[str, Stored]]
    notes: list[str]
    workspace: Workspace  # holds their files


@dataclass(frozen=True)
class Compared:
    """A result, and the live state that a repair or a resumed search goes on from."""

    result: Result
    loaded: Loaded | None  # None with a PyTorch module, which is loaded and run anew
    mixer: Mixer | None  # with `converted`: it puts the original's nodes back
    resume: (
        Callable[..., Compared] | None
    )  # where the budget ran out: takes a budget, `show` and `on_finding`


def run_comparison(
    comparison: Comparison,
    show: Callable[[str, int], None] = lambda activity, runs: None,
    on_finding: Callable[[Finding], None] = lambda finding: None,
) -> Compared:
    return _Run(comparison, Journal()).run(show, on_finding)


@dataclass
class _Run:
    """One run of a comparison, and what it leaves for the next if it is out of time."""

    comparison: Comparison
    journal: Journal
    workspace: Workspace | None = None
    loaded: Loaded | None = None
    mixer: Mixer | None = None

    def run(self, show: Callable[[str, int], None], on_finding: Callable[[Finding], None]) -> Compared:
        given = self.comparison
        with Session(
            given.tolerance, given.timeout, given.budget, show, self.workspace, self.journal
        ) as session:
            self.workspace, session.on_finding = session.workspace, on_finding
            try:
                session.start(given.target, given.reference)
                # Only now, since onnx takes a while to import and the workers can load meanwhile.
                with uninterrupted():
                    from onnxdbg.engine.conclude import conclude
                    from onnxdbg.engine.final_outputs import Accuracy

                found = self._find(session)
                if given.dump or given.module is not None:
                    found = replace(found, shares_draws=False)
                limit = math.inf if given.max_error is None else given.max_error
                result = conclude(
                    found,
                    model_name=given.model_name,
                    reads=given.reads,
                    inputs=given.inputs,
                    accuracy=Accuracy(limit, not given.max_error_given, given.metric),
                    rounded=partial(_rounded_outputs, session, found),
                    corrected=given.corrected,
                )
            except OSError as error:
                if is_full(error):
                    raise exhausted("disk", session.workspace.path) from None
                raise
        return Compared(result, self.loaded, self.mixer, self.resume if result.out_of_time else None)

    def resume(self, budget: float, *callbacks: Any) -> Compared:
        """The search runs again, and is given the answers that it has had already."""
        comparison = replace(self.comparison, budget=budget)
        return _Run(comparison, self.journal.rewound(), self.workspace, self.loaded).run(*callbacks)

    def _find(self, session: Session) -> Found:
        with uninterrupted():
            from onnxdbg.engine.loading import load

        given = self.comparison
        if given.module is not None:
            from onnxdbg.search.pytorch import compare_with_module

            judges_more = given.target is not given.reference or given.converted is not None
            next_stage = partial(self._convert, session) if judges_more else None
            return compare_with_module(
                session, given.module, given.model, given.inputs, given.shapes, given.inspectors, next_stage
            )
        if self.loaded:
            session.notes += self.loaded.notes
        else:
            inputs = given.inputs
            if given.dump and inputs is None:
                from onnxdbg.search.dumps import dumped_inputs

                inputs = dumped_inputs(session, given.model, given.dump)
            model, samples = load(session, given.model, inputs, given.shapes)
            self.loaded = Loaded(model, samples, list(session.notes), session.workspace)
        return self._convert(session, self.loaded.model, self.loaded.samples)

    def _convert(self, session: Session, model: Model, samples: list[dict[str, Stored]]) -> Found:
        from onnxdbg.engine.found import gather
        from onnxdbg.engine.reference_run import out_of_time

        try:
            return self._search(session, model, samples)
        except OutOfTimeError:  # of the reference's own run, without which nothing can be compared
            return gather(session, model, [out_of_time(session, model, samples[0])], ())

    def _search(self, session: Session, model: Model, samples: list[dict[str, Stored]]) -> Found:
        from onnxdbg.search.causes import with_causes

        given = self.comparison
        if given.dump:
            from onnxdbg.search.dumps import compare_with_dump

            return compare_with_dump(session, model, samples, given.inspectors, given.dump)
        if given.converted is None:
            from onnxdbg.search.target import compare_with_target

            found = compare_with_target(session, model, samples, given.inspectors)
        else:
            from onnxdbg.search.rewrite import compare_with_rewrite

            found, self.mixer = compare_with_rewrite(
                session, model, samples, given.inspectors, given.converted, given.names, given.metric
            )
        return replace(found, findings=with_causes(found.findings, session.target, session.reference))


def _rounded_outputs(
    session: Session, found: Found, sample: int, precision: Precision
) -> list[dict[str, Any]]:
    """See `Rounded`. There are none where the reference has no time left, or cannot run the model."""
    from onnxdbg.engine.reference_run import run_reference
    from onnxdbg.tolerance.noise import rounded_outputs

    if session.out_of_time or session.reference.target.whole_model_only:
        return []
    feeds = session.workspace.store({tensor.name: tensor.expected for tensor in found.each[sample].inputs})
    try:
        return rounded_outputs(run_reference(session, found.model, feeds), precision)
    except (OutOfTimeError, OnnxdbgError):
        return []
