"""Runs models on one target, in a worker that is replaced whenever it dies or hangs."""

from __future__ import annotations

import contextlib
import hashlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.base.disk import check_disk
from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.records import TargetInfo
from onnxdbg.base.store import Stored
from onnxdbg.base.workspace import Workspace
from onnxdbg.worker import process as pool
from onnxdbg.worker.execution import STAGES, TOLD, lost_device
from onnxdbg.worker.outcome import Failure, Outcome, is_failed_allocation, last_words, with_reasons
from onnxdbg.worker.packing import pack
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    from onnxdbg.graph.model import Model

LOAD_SECONDS = 300
MOST_LOG_CHARACTERS = 200_000
SMALL_BYTES = 1 << 20
KILLED = -9  # by the system, since our own kills are never waited on as replies
_device = threading.Lock()  # one for all targets, since two of them may well share a board


class OutOfTimeError(Exception):
    """The search's budget is spent."""


class Runner:
    """Creating one starts the worker and returns at once, so that it loads while the caller does."""

    def __init__(
        self,
        target: Target,
        workspace: Workspace,
        timeout: float = math.inf,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self.tick = tick  # called now and then while waiting
        self.target = target
        self.workspace = workspace
        self.timeout = timeout
        self.deadline = math.inf  # on the monotonic clock
        self.grace = 0.0  # seconds that a run gets even so
        self.runs = 0  # conversions: a run on an earlier one is not counted
        self.doubts_crashes = True  # whether a crash in a used worker is tried again in a new one
        self._spare: pool.Worker | None = None  # already loading, once the target has crashed
        self.log = ""
        self.help: list[str] = []  # that any run has needed
        self._watch = DeviceWatch()
        self._load_request = {"do": "load", **pack(target)}
        self._facts: dict[str, Any] = {}
        self._worker: pool.Worker | None
        self._loading = True
        self._closed = False
        self._worker = pool.acquire(target.python, self._family)
        self._worker.send(self._load_request)

    @property
    def _family(self) -> str:
        return type(self.target).__name__

    @property
    def facts(self) -> dict[str, Any]:
        """What `Target.load` returned."""
        if not self._facts:
            self._ready()
        return self._facts

    @property
    def info(self) -> TargetInfo:
        return TargetInfo(self.target.name, self.facts["version"], self.facts.get("precision", "float32"))

    @contextlib.contextmanager
    def limited(self, *, timeout: float, deadline: float, grace: float = 0.0) -> Iterator[None]:
        """Other limits for a while."""
        before = self.timeout, self.deadline, self.grace
        self.timeout, self.deadline, self.grace = timeout, deadline, grace
        try:
            yield
        finally:
            self.timeout, self.deadline, self.grace = before

    @contextlib.contextmanager
    def believing_crashes(self) -> Iterator[None]:
        """For runs that only steer a search. To try each crash again would cost a second new worker."""
        before, self.doubts_crashes = self.doubts_crashes, False
        try:
            yield
        finally:
            self.doubts_crashes = before

    @contextlib.contextmanager
    def once_imported(self, then: Callable[[], object]) -> Iterator[None]:
        """Call `then` once, if a run in here is still going after its import."""
        tick, pending = self.tick, [then]

        def watch() -> None:
            tick()
            if pending and self._worker and self._worker.place.get("stage") in STAGES[1:]:
                pending.pop()()

        self.tick = watch
        try:
            yield
        finally:
            self.tick = tick

    def run(
        self,
        model: Model,
        feeds: Mapping[str, Stored],
        *,
        explain: bool = False,
        lowered: Mapping[str, str] | None = None,
        until: str | None = None,
        experiment: dict[str, Any] | None = None,
        timed: bool = False,
        repeats: bool = False,
    ) -> Outcome:
        """A fault of the target comes back as `Outcome.failure`. With `until`, there may be no values.

        A recent conversion of the same model is used if it has not had these feeds. So a run that is repeated,
        as to see whether the target is stable, is always converted again. `timed` converts as for production.
        With `repeats`, `run_seconds` is the median of further runs, or None where the timeout leaves no room for
        them. Those go on from an earlier `timed` run if there was one, and there are then no values. `lowered` is
        what earlier runs have explained, which the target need not work out again.
        """
        # Freeing a module can be what crashes, and a random node goes on from its last draw.
        is_plain = until is None and not experiment and self.doubts_crashes and not _is_random(model)
        with self._sent(model) as sent:
            request = {"model": sent, "explain": explain, "until": until, "experiment": experiment}
            request |= {"timed": timed, "repeats": repeats, "lowered": lowered}
            request["reuse"] = "always" if timed else "new feeds" if is_plain else "never"
            return self._run(model, feeds, request)

    def run_each(self, model: Model, samples: Iterable[Mapping[str, Stored]]) -> Iterator[Outcome]:
        """Run the model on each sample, with one conversion for as long as the target can go on using it.

        A sample is taken only once the outcome before it has been, so it may be made from that.
        """
        with self._sent(model) as sent:
            request = {"model": sent, "explain": False, "until": None, "experiment": None, "reuse": "always"}
            for feeds in samples:
                yield self._run(model, feeds, request)

    @contextlib.contextmanager
    def _sent(self, model: Model) -> Iterator[dict[str, Any]]:
        """The model as a file, and what a worker needs to know without reading that."""
        path, graph = self.workspace.new_file(".onnx"), model.proto.graph
        try:
            check_disk(len(data := model.proto.SerializeToString()), self.workspace.path)
            size = path.write_bytes(data)
            digest = hashlib.sha256(data).hexdigest()
            del data
            yield {
                "path": str(path),
                "digest": digest,
                "task": self.workspace.task,
                "weights": str(model.weights) if model.weights else None,
                "size": max(size, model.weight_bytes()),
                "overridable": sorted({v.name for v in graph.input} & {t.name for t in graph.initializer}),
                "symbolic": self.target.symbolic_axes(model.proto),
            }
        finally:
            path.unlink(missing_ok=True)

    def _run(self, model: Model, feeds: Mapping[str, Stored], request: dict[str, Any]) -> Outcome:
        file = self.workspace.new_file(".bin")
        values = {name: value.to_json() for name, value in feeds.items()}
        request = {"do": "run", "feeds": values, "out": str(file), **request}
        used = self._ready().runs > 0
        with self._turn():
            outcome = self._attempt(request)
            if used and self.doubts_crashes and outcome.failure and outcome.failure.kind == "crash":
                # An earlier graph may have corrupted that worker's heap.
                outcome = self._attempt(request)
        outcome.file, outcome.values = file, self.workspace.adopt(file, outcome.values)
        self._watch.see(self, model, feeds, outcome)
        return outcome

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Wait for other runs, if this target's must not overlap."""
        with contextlib.ExitStack() as stack:
            if self.facts.get("one_at_a_time"):
                while not _device.acquire(timeout=0.1):
                    self.tick()
                stack.callback(_device.release)
            yield

    def restart(self) -> None:
        """Drop the worker; the next run gets a new one."""
        worker, self._worker = self._worker, None
        if worker:
            worker.kill()
            self._take_log(worker)

    def close(self) -> None:
        """Hand the worker back, warm."""
        if self._worker and self._worker.warm and not self._closed:
            with contextlib.suppress(OnnxdbgError):
                self._ready()  # its answer to the load request must not be left in the pipe
        if self._worker and not self._loading:
            self._worker.send({"do": "forget"})
            pool.release(self._worker)
            self._worker = None
        self.abort()

    def abort(self) -> None:
        self._closed = True
        self.tick = lambda: None
        if self._spare:
            self._spare.kill()
        self.restart()

    def _new_worker(self) -> pool.Worker:
        worker = pool.Worker(self.target.python, self._family)
        worker.send(self._load_request)
        return worker

    def _ready(self) -> pool.Worker:
        if self._closed:
            raise OutOfTimeError
        if self._worker is None:
            self._worker, self._spare, self._loading = self._spare or self._new_worker(), None, True
        worker = self._worker
        if not self._loading:
            return worker
        try:
            reply = worker.receive(LOAD_SECONDS, self.tick)
        except (pool.WorkerDiedError, TimeoutError):
            reply = (
                {"stale": True}
                if worker.warm or self._closed
                else {"exception": "its process ended", "message": ""}
            )
        if reply.get("stale"):
            self.restart()
            return self._ready()
        printed = self._take_log(worker)
        if "version" not in reply:
            self.restart()
            raise self._refusal(reply, printed)
        worker.warm = True
        self._facts, self._loading = {**reply, **self._facts}, False
        return worker

    def _attempt(self, request: dict[str, Any]) -> Outcome:
        worker = self._ready()
        allowed = min(self.timeout, max(self.deadline - time.monotonic(), self.grace))
        if allowed <= 0:
            raise OutOfTimeError
        self.runs += 1
        worker.runs += 1
        worker.send({**request, "timeout": min(allowed, 1e9)})
        try:
            reply = worker.receive(allowed, self.tick)
        except TimeoutError:
            self.restart()
            if allowed < self.timeout:
                raise OutOfTimeError from None
            return Outcome(
                failure=Failure("timeout", "timeout", f"no answer in {allowed:g} s", *_place(worker))
            )
        except OnnxdbgError:  # from `tick`; a worker that is still busy must not go back to the pool
            self.restart()
            raise
        except pool.WorkerDiedError as death:
            worker.kill()
            printed = self._take_log(worker)
            self.restart()
            if self._closed:  # by another thread
                raise OutOfTimeError from None
            if death.returncode == KILLED or self._lacked_memory(last_words(printed), request):
                raise exhausted("memory", self.workspace.path) from None
            self._worker, self._loading = self._spare or self._new_worker(), True
            self._spare = self._new_worker()
            return Outcome(failure=Failure.from_exit(death.returncode, *_place(worker)))
        printed = self._take_log(worker)
        self.runs -= reply.get("reused", False)
        if "refused" in reply or "exhausted" in reply:
            raise self._refusal(reply, printed)
        outcome = Outcome(
            values={name: Stored.from_json(fields) for name, fields in reply.get("values", {}).items()},
            fallback=set(reply.get("fallback", ())),
            **{name: reply[name] for name in (*TOLD, "convert_seconds", "run_seconds") if name in reply},
        )
        if "exception" in reply:
            message = with_reasons(reply["message"], self.target.reasons_in_log, printed)
            if self._lacked_memory(message, request):
                raise exhausted("memory", self.workspace.path, message)
            outcome.failure = Failure.from_exception(reply["exception"], message, *_place(worker))
        self.help += [each for each in outcome.help if each not in self.help]
        if outcome.precision:
            self._facts["precision"] = outcome.precision
        return outcome

    def _lacked_memory(self, message: str, request: dict[str, Any]) -> bool:
        """A known converter that fails to allocate for a small graph has got a shape wrong, which is a finding.

        Nothing is known of what else a user's own converter holds in memory.
        """
        if not is_failed_allocation(message):
            return False
        is_known = type(self.target).__module__.startswith("onnxdbg.") and self._family != "Function"
        size = sum(Stored.from_json(fields).nbytes for fields in request["feeds"].values())
        return not is_known or bool(request["model"]["weights"]) or size > SMALL_BYTES

    def _take_log(self, worker: pool.Worker) -> str:
        printed = worker.take_log()
        if len(self.log) < MOST_LOG_CHARACTERS:
            self.log += printed
        return printed

    def _refusal(self, reply: dict[str, Any], printed: str) -> OnnxdbgError:
        if "refused" in reply:
            return (ResourceError if reply["resource"] else OnnxdbgError)(reply["refused"])
        if "exhausted" in reply:
            return exhausted(reply["exhausted"], self.workspace.path)
        name, python = self.target.name, self.target.python
        if reply.get("missing") and self.target.install:
            return OnnxdbgError(
                f"The target {name!r} is not installed in {python} ({reply['message']}). "
                f"Install it there with: {self.target.install}"
            )
        detail = reply["message"] or (printed.strip().splitlines() or ["it printed nothing"])[-1]
        return OnnxdbgError(f"The target {name!r} does not load in {python}: {reply['exception']}: {detail}")


def exhausted(resource: str, folder: Path, message: str = "") -> ResourceError:
    if resource == "disk":
        return ResourceError(
            f"The disk that holds {folder.parent} is full. Free some space, use smaller inputs, "
            "or point the TMPDIR environment variable (TEMP on Windows) at a larger disk."
        )
    return ResourceError(
        "A worker was killed or ran out of memory, which is no fault of any node. "
        "Use smaller inputs, or a machine with more memory."
        + (f" The target said: {' '.join(message.split())[-300:]}" if message else "")
    )


def _is_random(model: Model) -> bool:
    from onnxdbg.graph.model import walk
    from onnxdbg.graph.ops import RANDOM

    nodes = [*model.proto.graph.node, *(node for function in model.proto.functions for node in function.node)]
    return any(
        node.op_type in RANDOM or (node.op_type == "Dropout" and node.input[2:]) for node in walk(nodes)
    )


def _place(worker: pool.Worker) -> tuple[str | None, str | None]:
    return worker.place.get("stage"), worker.place.get("node")


class DeviceWatch:
    """After a failure, runs the smallest model that has worked. If that fails too, the device is lost."""

    def __init__(self) -> None:
        self._control: tuple[Model, dict[str, Stored]] | None = None
        self._nodes = math.inf
        self._checking = False

    def see(self, runner: Runner, model: Model, feeds: Mapping[str, Stored], outcome: Outcome) -> None:
        if self._checking or not runner.facts.get("one_at_a_time"):
            return
        if outcome.values and len(model.proto.graph.node) < self._nodes:
            copies = runner.workspace.store({name: value.read() for name, value in feeds.items()})
            self._control, self._nodes = (model, copies), len(model.proto.graph.node)
        elif outcome.failure and self._control:
            self._checking = True
            try:
                self._check(runner, *self._control)
            finally:
                self._checking = False

    def _check(self, runner: Runner, model: Model, feeds: Mapping[str, Stored]) -> None:
        again = runner.run(model, feeds)
        if again.failure and again.failure.kind not in ("crash", "timeout"):  # those end the worker anyway
            runner.restart()  # perhaps only this connection is broken
            again = runner.run(model, feeds)
        again.discard()
        if again.failure:
            raise lost_device(
                runner.target.name, f"a model that ran before now fails: {again.failure.message}"
            )
