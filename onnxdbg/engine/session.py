"""The runners and settings that all searches of one `diff` share."""

from __future__ import annotations

import hashlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from types import TracebackType
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.interrupts import uninterrupted
from onnxdbg.base.records import Finding
from onnxdbg.base.store import Stored
from onnxdbg.base.workspace import Workspace
from onnxdbg.measure.precision import Precision, coarsest
from onnxdbg.targets import Evaluator
from onnxdbg.worker import process as worker
from onnxdbg.worker.outcome import Failure, Outcome
from onnxdbg.worker.runner import Runner
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    from onnxdbg.graph.model import Model

SECOND_OPINION_SECONDS = 10
LEAST_REFERENCE_SECONDS = 600
REFERENCE_GRACE_SECONDS = 3  # past the budget, so that what the target has already given can be judged


class Session:
    """The workers, settings and notes of one `diff`.

    It is a context manager. On leaving, the workers go back to the pool; after Ctrl-C none is left.
    """

    def __init__(
        self,
        tolerance: float | None,
        timeout: float,
        budget: float,
        show: Callable[[str, int], None],
        workspace: Workspace | None = None,
        journal: Journal | None = None,
    ) -> None:
        self.workspace = workspace or Workspace()
        self.journal = journal
        self._owns_workspace = workspace is None
        self.tolerance = tolerance
        self.timeout = timeout
        self.budget = budget
        self.deadline = time.monotonic() + budget
        self.notes: list[str] = []
        self.out_of_time = False
        self.lasting_errors: list[tuple[Failure, bool]] = []  # and whether each leaves the worker broken
        self.refusals: dict[object, Failure | None] = {}  # by kind of input: how any model fails on it
        self.own_failures: list[Failure] = []  # of the untouched model, on the samples so far
        self.on_finding: Callable[[Finding], None] = lambda finding: None  # told as soon as one is confirmed
        self.has_enough = (
            False  # the caller will check again, so a slow converter need only show its failures
        )
        self._show = show
        self._activity = "starting"
        self._runners: list[Runner] = []
        self._second: Runner | None = None
        self._ahead: RunAhead | None = None

    def start(self, target: Target, reference: Target) -> None:
        """Returns at once: the workers load while the caller does."""
        patience = max(self.timeout, self.budget, LEAST_REFERENCE_SECONDS)
        if target is reference:  # a rewritten model runs on the reference's own worker
            self.target = self.reference = self.runner(reference, patience)
            return
        self.target = self.runner(target, self.timeout)
        self.target.deadline = self.deadline
        self.reference = self.runner(reference, patience)

    def reference_within_budget(self) -> AbstractContextManager[None]:
        """While this holds, a run on the reference can raise OutOfTimeError too."""
        reference = self.reference
        return reference.limited(
            timeout=reference.timeout, deadline=self.deadline, grace=REFERENCE_GRACE_SECONDS
        )

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """While this holds the journal keeps no run, so that the values leave the disk once they are dropped."""
        journal = self.journal or Journal()
        before, journal.is_paused = journal.is_paused, True
        try:
            yield
        finally:
            journal.is_paused = before

    @cached_property
    def evaluator(self) -> Runner:
        """onnx.reference, started when a second opinion is first wanted."""
        return self.runner(Evaluator(), SECOND_OPINION_SECONDS)

    def second_worker(self) -> Runner:
        """Of the target. The first call starts it, and returns at once."""
        self._second = self._second or self.runner(self.target.target, self.timeout)
        return self._second

    def run_ahead(self, model: Model, feeds: Mapping[str, Stored]) -> RunAhead:
        """Begin a run on a second worker of the target. One that is still going is given up."""
        if self._ahead and not self._ahead.is_done:
            self._ahead.runner.abort()
            self._ahead = self._second = None
        runner = self.second_worker()
        runner.deadline, runner.tick = self.target.deadline, lambda: None
        self._ahead = RunAhead(runner, model, feeds, self._tick)
        return self._ahead

    def load(
        self, source: Any, inputs: Any, shapes: Any = None, *, stream: int | None = None
    ) -> tuple[Model, list[dict[str, Stored]]]:
        """The model and its samples. `stream` is the most samples to read, where they are the calls of a loop."""
        with uninterrupted():  # only now, since onnx takes a while to import and the workers load meanwhile
            from onnxdbg.graph.load import load_model
            from onnxdbg.graph.opset import fit_versions
            from onnxdbg.inputs.samples import each_sample

        self.tell("loading the model")
        model = load_model(source, self.workspace.path, self.notes)
        given = each_sample(model, inputs, self.notes, shapes, as_stream=stream is not None)
        samples = [self.workspace.store(sample) for sample in islice(given, stream)]
        facts = self.reference.facts
        return fit_versions(model, facts.get("max_opset"), facts.get("max_ir_version"), self.notes), samples

    def runner(self, target: Target, timeout: float) -> Runner:
        self._runners.append(_JournalingRunner(target, self.workspace, timeout, self._tick, self.journal))
        return self._runners[-1]

    @property
    def log(self) -> str:
        return "".join(runner.log for runner in self._runners if not isinstance(runner.target, Evaluator))

    def tell(self, activity: str) -> None:
        self._activity = activity
        self._tick()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_out_of_time(self) -> None:
        self.out_of_time = True
        self.note("The time budget ran out before the search was over.")

    def precision(self, dtypes: Iterable[str]) -> Precision:
        return coarsest([self.target.info.precision, self.reference.info.precision, *dtypes])

    def _tick(self) -> None:
        self._show(self._activity, self._runners[0].runs if self._runners else 0)

    def __enter__(self) -> Session:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._ahead and not self._ahead.is_done:
            self._ahead.runner.abort()
        for runner in self._runners:
            runner.close() if error is None or isinstance(error, OnnxdbgError) else runner.abort()
        if isinstance(error, KeyboardInterrupt):
            worker.kill_idle()
        if error is not None and self._owns_workspace:
            self.workspace.remove()


class RunAhead:
    """A run that will probably be wanted. Its thread uses nothing but `runner`."""

    def __init__(
        self, runner: Runner, model: Model, feeds: Mapping[str, Stored], tick: Callable[[], None]
    ) -> None:
        self.runner, self._tick = runner, tick
        self._outcome: Outcome | None = None
        self._thread = threading.Thread(target=self._run, args=(model, feeds), daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def take(self) -> Outcome | None:
        """None if anything went wrong. The first worker then makes the run, and deals with that."""
        while not self.is_done:
            self._thread.join(worker.POLL_SECONDS)
            self._tick()
        outcome, self._outcome = self._outcome, None
        return outcome

    def _run(self, model: Model, feeds: Mapping[str, Stored]) -> None:
        with suppress(Exception):
            outcome = self.runner.run(model, feeds)
            self._outcome = None if outcome.failure else outcome


class _JournalingRunner(Runner):
    """Takes a run from the journal where that has it, and adds every run to it."""

    def __init__(
        self,
        target: Target,
        workspace: Workspace,
        timeout: float,
        tick: Callable[[], None],
        journal: Journal | None,
    ) -> None:
        super().__init__(target, workspace, timeout, tick)
        self._journal = journal

    def run(
        self, model: Model, feeds: Mapping[str, Stored], *, until: str | None = None, **more: Any
    ) -> Outcome:
        if self._journal is None or more.get("experiment"):
            return super().run(model, feeds, until=until, **more)
        key = Journal.key(self.target, model, until)
        outcome = self._journal.take(key, feeds) or super().run(model, feeds, until=until, **more)
        if outcome.precision:
            self.facts["precision"] = outcome.precision
        self._journal.add(key, feeds, outcome)
        return outcome


Key = tuple[int, bytes, str | None]
Entry = tuple[Mapping[str, Stored], Outcome]


class Journal:
    """Each earlier run is given back once, so a search that repeats a run on purpose still gets a second answer."""

    def __init__(self, earlier: dict[Key, list[Entry]] | None = None) -> None:
        self._made: dict[Key, list[Entry]] = defaultdict(list)
        self._earlier = earlier or {}
        self.is_paused = False

    @staticmethod
    def key(target: object, model: Model, until: str | None) -> Key:
        return id(target), hashlib.sha256(model.proto.SerializeToString()).digest(), until

    def add(self, key: Key, feeds: Mapping[str, Stored], outcome: Outcome) -> None:
        if not self.is_paused:
            self._made[key].append((dict(feeds), replace(outcome, values=dict(outcome.values))))

    def take(self, key: Key, feeds: Mapping[str, Stored]) -> Outcome | None:
        entries = self._earlier.get(key, [])
        for at, (fed, outcome) in enumerate(entries):
            kept = not outcome.values or outcome.file is None or outcome.file.exists()
            if kept and fed.keys() == feeds.keys() and all(_same(fed[name], feeds[name]) for name in fed):
                del entries[at]
                return replace(outcome, values=dict(outcome.values))
        return None

    def rewound(self) -> Journal:
        """A journal that gives back all runs so far."""
        keys = self._made.keys() | self._earlier.keys()
        return Journal({key: [*self._made.get(key, ()), *self._earlier.get(key, ())] for key in keys})


def _same(first: Stored, second: Stored) -> bool:
    if first == second or (first.dtype, first.shape) != (second.dtype, second.shape):
        return first == second
    try:
        return (
            first.items is None
            and first.dtype != "none"
            and first.read().tobytes() == second.read().tobytes()
        )
    except OSError:  # it was discarded
        return False
