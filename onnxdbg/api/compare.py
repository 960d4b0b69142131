"""`compare`: one model on several targets.

The reference runs first, and every search is given its runs. The targets then take their turns in groups. A group
converts the untouched model side by side, and each target then times its runs while nothing else is at work. After
that the group's searches run side by side, each beginning with the run that was timed.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import psutil

from onnxdbg.api.diff import checked_comparison, diff, is_module, report_of
from onnxdbg.api.report import Report
from onnxdbg.api.table import Row, Table
from onnxdbg.base.errors import OnnxdbgError, is_full
from onnxdbg.base.interrupts import uninterrupted
from onnxdbg.base.records import TargetInfo
from onnxdbg.base.workspace import Workspace
from onnxdbg.engine.session import Journal, Session
from onnxdbg.present.progress import Progress
from onnxdbg.present.table import labelled
from onnxdbg.search.comparison import (
    Compared,
    Comparison,
    Loaded,
    Values,
    load_samples,
    run_comparison,
    with_calls,
)
from onnxdbg.targets.resolve import default_reference, installed_targets, resolve
from onnxdbg.worker import process as pool
from onnxdbg.worker.outcome import Outcome
from onnxdbg.worker.runner import OutOfTimeError, Runner, exhausted

if TYPE_CHECKING:
    from onnxdbg.graph.model import Model
    from onnxdbg.repairing.result import Repair

GROUP = 6  # targets whose workers are alive together; the pool keeps that many warm
THREADS = 2
COPIES_OF_WEIGHTS = 8  # that one search may hold in memory, with its converter


def compare(
    model: Any,
    inputs: Any = None,
    targets: Any = None,
    repair: bool = False,
    *,
    fix: Iterable[str] = (),
    progress: bool = True,
    **keywords: Any,
) -> Table:
    """Run a model on several targets, and give a row for each: its faults, its final error and its speed.

    Args:
        targets: A list of whatever `diff` takes as its target. None means every target that is installed.
        repair: Whether to try a repair for each target too, and to time the repaired model.
        fix: With `repair`, the inputs that may be frozen at the samples' value.
        progress: Whether to show each row as it is finished.
        keywords: Those of `diff`. `timeout` and `budget` are for each target.

    Raises:
        OnnxdbgError: For a bad model, bad inputs or an unknown name. A target that cannot run is a row that says why.
    """
    if "target" in keywords:
        raise OnnxdbgError(
            'compare takes a list as targets=, such as targets=["ort", "openvino"], not target=.'
        )
    if fix and not repair:
        raise OnnxdbgError("fix= (--fix) is for a repair, so it needs repair=True (--repair) too.")
    targets = installed_targets() if targets is None else targets
    if not (listed := list(targets) if isinstance(targets, (list, tuple, Iterator)) else [targets]):
        raise OnnxdbgError('The list of targets is empty. Give at least one, such as "ort", or None for all.')
    bound = inspect.signature(diff).bind(model, inputs, **keywords)
    bound.apply_defaults()
    given = bound.arguments
    if not is_module(given["reference"]):  # one object for all rows, since a journal knows a target by that
        given["reference"] = (
            default_reference() if given["reference"] is None else resolve(given["reference"])
        )
    elif isinstance(inputs, Iterator):  # each row runs the module anew
        given["inputs"] = list(inputs)
    if isinstance(given["inspectors"], Iterator):
        given["inspectors"] = list(given["inspectors"])
    entries = [
        _Entry(checked_comparison(SimpleNamespace(**given | {"target": resolve(one)}))) for one in listed
    ]
    with Progress(progress) as bar:
        return _Run(entries, bar, progress, [fix] if isinstance(fix, str) else list(fix), repair).table()


@dataclass(eq=False)
class _Entry:
    """A row while it is being worked out."""

    comparison: Comparison
    loaded: Loaded | None = None  # None where it cannot share the reference's runs
    journal: Journal = field(default_factory=Journal)
    info: TargetInfo | None = None
    runner: Runner | None = None  # with the conversion that is timed
    timed: Outcome = field(default_factory=Outcome)
    spent: float = 0.0  # seconds of its budget
    report: Report | None = None
    repair: Repair | None = None
    timed_repair: Outcome = field(default_factory=Outcome)
    reason: str = ""  # why it has no report, or no repair
    activity: str = "loading"
    is_finished: bool = False

    @property
    def shares_reference(self) -> bool:
        return self.comparison.module is None and self.comparison.dump is None

    @property
    def is_timed_first(self) -> bool:
        """Otherwise only the search can tell which model the target is given, and with which inputs."""
        return self.shares_reference and self.comparison.converted is None


class _RowWorkspace(Workspace):
    """Each converter gets a scratch folder to itself. It keeps the folder of the reference's values alive."""

    def __init__(self, shared: Workspace) -> None:
        super().__init__()
        self.shared = shared


class _Run:
    def __init__(
        self, entries: list[_Entry], bar: Progress, progress: bool, fix: list[str], repairs: bool
    ) -> None:
        self.entries, self.bar, self.progress, self.fix, self.repairs = entries, bar, progress, fix, repairs
        self._group_size = GROUP
        self._threads = ThreadPoolExecutor(min(THREADS, pool.cores()), "onnxdbg-compare")
        self._sessions = contextlib.ExitStack()
        self._busy: dict[Future[None], _Entry] = {}
        self._stopped = threading.Event()

    def table(self) -> Table:
        try:
            waiting = list(self.entries)
            self._start(self._load, waiting[:THREADS])
            self._share_reference([entry for entry in waiting if entry.shares_reference])
            self._wait()
            while waiting:
                group, waiting = waiting[: self._group_size], waiting[self._group_size :]
                slowest_first = sorted(group, key=lambda entry: not entry.comparison.target.compiles_slowly)
                with contextlib.ExitStack() as self._sessions:
                    self._start(self._convert, slowest_first)
                    self._wait()
                    for entry in group:
                        self._attempt(self._time_first, entry)
                self._start(self._search, sorted(group, key=lambda entry: -entry.spent))
                self._wait()
                for entry in group:
                    self._attempt(self._time_and_repair, entry)
                    self._finish(entry)
        finally:
            self._stopped.set()
            self._threads.shutdown(cancel_futures=True)
        return self._table_of(self.entries)

    def _table_of(self, shown: Sequence[_Entry]) -> Table:
        targets = [entry.comparison.dump or entry.comparison.target for entry in self.entries]
        infos = [
            entry.report.target if entry.report else entry.info or TargetInfo(target.name, "", "float32")
            for entry, target in zip(self.entries, targets, strict=True)
        ]
        rows = [
            Row(
                label,
                entry.report,
                entry.timed.convert_seconds,
                entry.timed.run_seconds,
                entry.repair,
                entry.timed_repair.run_seconds,
                entry.reason,
            )
            for entry, label in zip(self.entries, labelled(targets, infos), strict=True)
            if entry in shown
        ]
        return Table(rows, self.entries[0].comparison.model_name, self.entries[0].comparison.reads)

    def _finish(self, entry: _Entry) -> None:
        if not entry.is_finished:
            entry.is_finished, entry.journal = True, Journal()
            so_far = self._table_of([one for one in self.entries if one.is_finished])
            self.bar.finished(str(self._table_of([entry]).rows[0]), so_far.plain_html())

    def _start(self, step: Callable[[_Entry], None], entries: Sequence[_Entry]) -> None:
        self._busy |= {self._threads.submit(self._attempt, step, entry): entry for entry in entries}

    def _wait(self) -> None:
        while self._busy:
            for future in wait(self._busy, pool.POLL_SECONDS).done:
                entry = self._busy.pop(future)
                if entry.reason or (entry.report and entry.is_timed_first and not self.repairs):
                    self._finish(entry)
            self._tell(*(entry for future, entry in self._busy.items() if future.running()))

    def _attempt(self, step: Callable[[_Entry], None], entry: _Entry) -> None:
        """Whatever stops one target leaves the others to go on."""
        if entry.reason:
            return
        try:
            step(entry)
        except OnnxdbgError as error:
            entry.reason = str(error)
        except Exception as error:
            entry.reason = f"The comparison itself failed with {type(error).__name__}: {error}"

    def _show(self, entry: _Entry) -> Callable[..., None]:
        """Work calls this while it waits for a worker, so it is also how another thread learns of Ctrl-C."""

        def show(activity: str = "loading", conversions: int = 0) -> None:
            if self._stopped.is_set():
                raise KeyboardInterrupt
            entry.activity = activity
            self._tell(entry)

        return show

    def _tell(self, *entries: _Entry) -> None:
        text = "; ".join(f"{entry.comparison.target.name}: {entry.activity}" for entry in entries)
        self._advance(text)

    def _advance(self, text: str, *_: Any) -> None:
        self.bar.advance(sum(entry.is_finished for entry in self.entries) / len(self.entries), text)

    def _load(self, entry: _Entry) -> None:
        """Leave a worker with the converter in the pool."""
        with Session(None, math.inf, math.inf, self._show(entry)) as session:
            entry.info = session.runner(entry.comparison.target, math.inf).info

    def _share_reference(self, entries: Sequence[_Entry]) -> None:
        """Load the model and the samples, and make the runs of the reference that every search begins with."""
        if not entries:
            return
        given, journal = entries[0].comparison, Journal()
        with Session(None, given.timeout, given.budget, self._advance, journal=journal) as session:
            session.start(given.reference, given.reference)
            with uninterrupted():
                from onnxdbg.engine.reference_run import run_reference
                from onnxdbg.search.samples import HANDFUL, ReferenceFailsError, run_on_reference
                from onnxdbg.search.sizes import is_converted_for_each_size, with_varying_axes
            with _refusing(session):
                loaded = with_calls(session, given, load_samples(session, given))
                marked = with_varying_axes(
                    session, loaded.model, (not given.converted and loaded.varied) or ()
                )
                models = [
                    loaded.model if is_converted_for_each_size(entry.comparison.target) else marked
                    for entry in entries
                ]
                are_few = len(loaded.samples) <= HANDFUL
                for model in {id(model): model for model in models}.values():
                    for feeds in loaded.samples if are_few else loaded.samples[:1]:
                        run_reference(session, model, feeds)
                if not are_few and not loaded.outputs:
                    with contextlib.suppress(ReferenceFailsError):  # a search names the node
                        loaded = replace(
                            loaded, outputs=list(run_on_reference(session, marked, loaded.samples))
                        )
        for entry, model in zip(entries, models, strict=True):
            entry.loaded = replace(loaded, model=model, workspace=_RowWorkspace(loaded.workspace))
            entry.journal = journal.rewound()
        fitting = psutil.virtual_memory().available // max(COPIES_OF_WEIGHTS * loaded.model.weight_bytes(), 1)
        self._group_size = max(1, min(GROUP, fitting))

    def _convert(self, entry: _Entry) -> None:
        """Its worker keeps the conversion until `_sessions` closes."""
        if entry.loaded and entry.is_timed_first:
            session = self._sessions.enter_context(self._timing(entry, entry.loaded.workspace))
            entry.runner = session.runner(entry.comparison.target, session.timeout)
            entry.info = entry.runner.info
            if entry.comparison.target.converts_once:
                entry.timed = self._run_timed(entry, repeats=False)
        elif entry.info is None:
            self._load(entry)

    def _time_first(self, entry: _Entry) -> None:
        """The run is then the first of the search, so a failure of a later one becomes a finding."""
        if entry.loaded and entry.runner:
            first, model = entry.timed, entry.loaded.model
            later = first if first.failure else self._run_timed(entry, repeats=True)
            is_complete = later.failure or not first.values
            entry.timed = later if is_complete else replace(first, run_seconds=later.run_seconds)
            if entry.timed.failure or entry.timed.values:
                key = Journal.key(entry.comparison.target, model, None)
                entry.journal.add(key, entry.loaded.samples[0], entry.timed)
                entry.journal = entry.journal.rewound()

    def _run_timed(self, entry: _Entry, *, repeats: bool) -> Outcome:
        assert entry.loaded and entry.runner
        if repeats:
            pool.wait_until_quiet()
        began, model, feeds = time.monotonic(), entry.loaded.model, entry.loaded.samples[0]
        entry.runner.deadline = began + entry.comparison.budget - entry.spent
        try:
            return entry.runner.run(model, feeds, explain=True, timed=True, repeats=repeats)
        except OutOfTimeError:
            return Outcome()
        finally:
            entry.spent += time.monotonic() - began

    def _search(self, entry: _Entry) -> None:
        given = entry.comparison
        left = replace(given, budget=max(given.budget - entry.spent, 0.0))
        compared = run_comparison(left, self._show(entry), loaded=entry.loaded, journal=entry.journal)
        entry.report = report_of(given, compared, self.progress)

    def _time_and_repair(self, entry: _Entry) -> None:
        assert entry.report and entry.report.live
        is_dump = entry.comparison.dump and entry.comparison.target is entry.comparison.reference
        if not entry.is_timed_first and not is_dump:
            entry.timed = self._time_again(entry, entry.report.live.compared)
        if self.repairs:
            self._show(entry)("repairing")
            entry.repair = entry.report.repair(fix=self.fix, progress=False)
            if entry.repair.status == "repaired":
                entry.timed_repair = self._time_again(entry, entry.repair.report.live.compared)

    def _time_again(self, entry: _Entry, compared: Compared) -> Outcome:
        """The times of the model that a finished comparison gave to its target, if that ran."""
        if any(tensor.actual_dtype for tensor in compared.result.outputs):
            with self._timing(entry) as session:
                runner = session.runner(compared.comparison.target, session.timeout)
                runner.deadline = session.deadline
                pool.wait_until_quiet()
                outcome = runner.run(*_as_run(session, entry.comparison, compared), timed=True, repeats=True)
                return replace(outcome, values={})
        return Outcome()

    @contextlib.contextmanager
    def _timing(self, entry: _Entry, workspace: Workspace | None = None) -> Iterator[Session]:
        given = entry.comparison
        session = Session(None, given.timeout, given.budget, self._show(entry), workspace)
        with session, contextlib.suppress(OutOfTimeError):
            session.tell("converting and timing")
            yield session


def _as_run(session: Session, given: Comparison, compared: Compared) -> tuple[Model, Values]:
    if compared.mixer:
        return compared.mixer.theirs.model, compared.mixer.feeds[0]
    if compared.loaded:
        return compared.loaded.model, compared.loaded.samples[0]
    session.reference = session.runner(given.reference, math.inf)  # with a PyTorch module, nothing was kept
    inputs = {tensor.name: tensor.expected for tensor in compared.result.inputs}
    loaded = load_samples(session, replace(given, inputs=inputs, shapes=None))
    return loaded.model, loaded.samples[0]


@contextlib.contextmanager
def _refusing(session: Session) -> Iterator[None]:
    """Without the reference's values there can be no row at all."""
    try:
        yield
    except OutOfTimeError:
        raise OnnxdbgError(
            f"The reference was still running the model after {session.budget:g} s, so no target can be compared. "
            "Give budget= (--budget) more seconds, or use smaller inputs."
        ) from None
    except OSError as error:
        if is_full(error):
            raise exhausted("disk", session.workspace.path) from None
        raise
