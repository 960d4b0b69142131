"""Runs models on one target, in a worker that is replaced whenever it dies or hangs."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.records import TargetInfo
from onnxdbg.base.store import Stored
from onnxdbg.base.workspace import Workspace
from onnxdbg.worker import process as pool
from onnxdbg.worker.device import DeviceWatch
from onnxdbg.worker.execution import turn
from onnxdbg.worker.exhaustion import is_failed_allocation, last_words
from onnxdbg.worker.outcome import Failure, Outcome
from onnxdbg.worker.packing import pack
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    from onnxdbg.graph.model import Model

LOAD_SECONDS = 300
MOST_LOG_CHARACTERS = 200_000
SMALL_BYTES = 1 << 20
KILLED = -9  # by the system, since our own kills are never waited on as replies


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
        self.runs = 0
        self.doubts_crashes = True  # whether a crash in a used worker is tried again in a new one
        self._spare: pool.Worker | None = None  # already loading, once the target has crashed
        self.log = ""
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

    @property
    def stage(self) -> str | None:
        """Of the run that is going on, or that ended last."""
        worker = self._worker
        return worker.place.get("stage") if worker else None

    @property
    def is_warm(self) -> bool:
        return self._worker is not None and self._worker.warm

    @property
    def has_idle_twin(self) -> bool:
        """Whether a second runner of this target would get a warm worker."""
        return pool.has_idle(self.target.python, self._family)

    @contextlib.contextmanager
    def limited(self, *, timeout: float, deadline: float, grace: float = 0.0) -> Iterator[None]:
        """Other limits for a while."""
        before = self.timeout, self.deadline, self.grace
        self.timeout, self.deadline, self.grace = timeout, deadline, grace
        try:
            yield
        finally:
            self.timeout, self.deadline, self.grace = before

    def wait_until_loaded(self) -> None:
        self._ready()

    def run(
        self,
        model: Model,
        feeds: Mapping[str, Stored],
        *,
        explain: bool = False,
        until: str | None = None,
        experiment: dict[str, Any] | None = None,
    ) -> Outcome:
        """A fault of the target comes back as `Outcome.failure`. With `until`, there may be no values."""
        path = self.workspace.new_file(".onnx")
        path.write_bytes(model.proto.SerializeToString())
        request = {
            "do": "run",
            "model": str(path),
            "weights": str(model.weights) if model.weights else None,
            "feeds": {name: value.to_json() for name, value in feeds.items()},
            "out": str(path.with_suffix(".bin")),
            "explain": explain,
            "until": until,
            "experiment": experiment,
        }
        try:
            used = self._ready().runs > 0
            with turn(self.facts, self.tick):
                outcome = self._attempt(request)
                if used and self.doubts_crashes and outcome.failure and outcome.failure.kind == "crash":
                    # An earlier graph may have corrupted that worker's heap.
                    outcome = self._attempt(request)
        finally:
            path.unlink(missing_ok=True)
        outcome.file = path.with_suffix(".bin")
        self._watch.see(self, model, feeds, outcome)
        return outcome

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
        except pool.WorkerDiedError as death:
            worker.kill()
            printed = self._take_log(worker)
            self.restart()
            if death.returncode == KILLED or self._lacked_memory(last_words(printed), request):
                raise exhausted("memory", self.workspace.path) from None
            self._worker, self._loading = self._spare or self._new_worker(), True
            self._spare = self._new_worker()
            return Outcome(failure=Failure.from_exit(death.returncode, *_place(worker)))
        printed = self._take_log(worker)
        if "refused" in reply or "exhausted" in reply:
            raise self._refusal(reply, printed)
        outcome = Outcome(
            values={name: Stored.from_json(fields) for name, fields in reply.get("values", {}).items()},
            precision=reply.get("precision"),
            placement=reply.get("placement", {}),
            fallback=set(reply.get("fallback", ())),
            lowered=reply.get("lowered", {}),
            notes=reply.get("notes", []),
            observed=reply.get("observed", {}),
        )
        if "exception" in reply:
            if self._lacked_memory(reply["message"], request):
                raise exhausted("memory", self.workspace.path, reply["message"])
            outcome.failure = Failure.from_exception(reply["exception"], reply["message"], *_place(worker))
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
        return not is_known or bool(request["weights"]) or size > SMALL_BYTES

    def _take_log(self, worker: pool.Worker) -> str:
        printed = worker.take_log()
        if len(self.log) < MOST_LOG_CHARACTERS:
            self.log += printed
        return printed

    def _refusal(self, reply: dict[str, Any], printed: str) -> OnnxdbgError:
        if "refused" in reply:
            return OnnxdbgError(reply["refused"])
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


def _place(worker: pool.Worker) -> tuple[str | None, str | None]:
    return worker.place.get("stage"), worker.place.get("node")
