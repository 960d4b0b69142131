"""One call of `diff`: starts the workers, hands over to the right front end, and finishes the report."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.api.report import Report
from onnxdbg.base.errors import is_full
from onnxdbg.base.interrupts import uninterrupted
from onnxdbg.base.records import Result, Step, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.base.workspace import Workspace
from onnxdbg.base.writing import paths_in
from onnxdbg.engine.journal import Journal
from onnxdbg.engine.session import Session
from onnxdbg.gate.accuracy import limit_error
from onnxdbg.present.progress import Progress
from onnxdbg.repairing.request import Request
from onnxdbg.worker.runner import OutOfTimeError, exhausted
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    from onnxdbg.graph.model import Model
    from onnxdbg.targets import Recorded


@dataclass
class Comparison:
    """The checked arguments of `diff`, and what a run that is out of time leaves for the next."""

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
    progress: bool
    names: Mapping[str, str] | None
    metric: Callable[..., float] | None
    max_error: float | None
    shapes: Mapping[str, Any] | None
    workspace: Workspace | None = None
    journal: Journal = field(default_factory=Journal)
    loaded: tuple[Model, list[dict[str, Stored]]] | None = None
    notes: list[str] = field(default_factory=list)  # from loading

    def run(self) -> Report:
        with (
            Progress(self.progress) as bar,
            Session(
                self.tolerance, self.timeout, self.budget, bar.show, self.workspace, self.journal
            ) as session,
        ):
            session.on_finding = bar.found
            try:
                session.start(self.target, self.reference)
                return self._report(session, self._compare(session))
            except OSError as error:
                if is_full(error):
                    raise exhausted("disk", session.workspace.path) from None
                raise

    def resume(self, budget: float) -> Report:
        """The search runs again, and is given the answers that it has had already."""
        return replace(self, budget=budget, journal=self.journal.rewound()).run()

    def _compare(self, session: Session) -> Result:
        # Only now, since onnx takes a while to import and the workers can load meanwhile.
        with uninterrupted():
            from onnxdbg.engine.loading import load

        if self.module is not None:
            from onnxdbg.search.pytorch import compare_with_module

            judges_more = self.target is not self.reference or self.converted is not None
            next_stage = (lambda *loaded: self._convert(session, *loaded)) if judges_more else None
            return compare_with_module(
                session, self.module, self.model, self.inputs, self.shapes, self.inspectors, next_stage
            )
        if self.loaded:
            session.notes += self.notes
            return self._convert(session, *self.loaded)
        inputs = self.inputs
        if self.dump and inputs is None:
            from onnxdbg.search.dumps import dumped_inputs

            inputs = dumped_inputs(session, self.model, self.dump)
        model, samples = load(session, self.model, inputs, self.shapes)
        self.notes = list(session.notes)
        return self._convert(session, model, samples)

    def _convert(self, session: Session, model: Model, samples: list[dict[str, Stored]]) -> Result:
        from onnxdbg.engine.conclude import conclude
        from onnxdbg.engine.reference_run import out_of_time

        self.loaded = model, samples
        try:
            return self._search(session, model, samples)
        except OutOfTimeError:  # of the reference's own run, without which nothing can be compared
            return conclude(session, model, [out_of_time(session, model, samples[0])], ())

    def _search(self, session: Session, model: Model, samples: list[dict[str, Stored]]) -> Result:
        from onnxdbg.search.causes import add_causes

        if self.dump:
            from onnxdbg.search.dumps import compare_with_dump

            return compare_with_dump(session, model, samples, self.inspectors, self.dump)
        if self.converted is None:
            from onnxdbg.search.target import compare_with_target

            result = compare_with_target(session, model, samples, self.inspectors)
        else:
            from onnxdbg.search.rewrite import compare_with_rewrite

            result = compare_with_rewrite(
                session, model, samples, self.inspectors, self.converted, self.names, self.metric
            )
        add_causes(result, session.target, session.reference)
        return result

    def _report(self, session: Session, result: Result) -> Report:
        from onnxdbg.gate.data_sets import compare_data_sets

        compare_data_sets(result, self.inputs)
        if isinstance(self.model, (str, os.PathLike)):
            result._model_name = Path(self.model).name
        result._reads = paths_in(self.model, self.inputs, self.converted, self.dump and self.dump.path)
        report = Report._of(limit_error(result, self.max_error, self.metric))
        self.workspace = session.workspace
        report._resume = self.resume if result._out_of_time else None
        report._is_live = True
        if self.loaded and not self.dump and self.module is None:  # no edit cures a fault of the export
            same = (
                "tolerance",
                "inspectors",
                "timeout",
                "budget",
                "converted",
                "names",
                "metric",
                "max_error",
            )
            keywords = {name: getattr(self, name) for name in same}
            report._request = Request(
                *self.loaded, session.workspace, self.target, self.reference, keywords, self.progress
            )
        return report
