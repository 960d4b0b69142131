"""The parent's handle on one worker process, and the pool that keeps idle ones warm."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any

import psutil

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.temporary import remove_abandoned
from onnxdbg.worker.environments import variables_for
from onnxdbg.worker.serve import MARK

POLL_SECONDS = 0.1  # Windows delivers Ctrl-C only between waits
MOST_IDLE = 8
MOST_QUIET_POLLS = 20
VOLATILE = ("PYTEST_CURRENT_TEST",)  # changes with every test, and means nothing to a converter
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:replace"}


class WorkerDiedError(Exception):
    def __init__(self, returncode: int) -> None:
        self.returncode = returncode


class Worker:
    def __init__(self, python: str, family: str) -> None:
        self.key = (python, family)
        self.variables = _variables()
        self.runs = 0
        self.warm = False  # whether it has loaded a target
        self.place: dict[str, Any] = {}  # the stage and node last announced
        self._owner = os.getpid()
        self._killed = False
        self._answers = 0
        self._replies: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        started: Future[subprocess.Popen[bytes]] = Future()
        threading.Thread(target=self._attend, args=(python, started), daemon=True).start()
        try:
            self._process = started.result()
        except OSError as error:
            raise OnnxdbgError(
                f"Cannot start the interpreter {python!r}: {error.strerror}. "
                "Give python= the path of a Python executable, such as onnxdbg.env(...) returns."
            ) from None
        assert self._process.stderr
        self._log = Log(self._process.stderr)
        _alive.add(self)

    def _attend(self, python: str, started: Future[subprocess.Popen[bytes]]) -> None:
        # Linux ends a worker with the thread that started it, so that thread must be this lasting one.
        try:
            process = subprocess.Popen(
                [python, str(Path(__file__).with_name("serve.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**variables_for(python), **QUIET},
                start_new_session=sys.platform != "win32",
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(process)
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                with contextlib.suppress(ValueError):  # a start-up hook may print before the pipe is private
                    message = json.loads(line)
                    if isinstance(message, dict) and message.get("done"):
                        self._replies.put(message)
                    elif isinstance(message, dict):
                        self.place = message
        process.wait()
        self._replies.put(None)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, request: dict[str, Any]) -> None:
        self.place = {}
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # `receive` tells of the death
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()

    def receive(self, timeout: float, tick: Callable[[], None]) -> dict[str, Any]:
        deadline = time.monotonic() + timeout
        while True:
            try:
                reply = self._replies.get(timeout=POLL_SECONDS)
            except queue.Empty:
                tick()
                if self.alive and time.monotonic() > deadline:
                    raise TimeoutError from None
                if self.alive or not self._replies.empty():
                    continue
                reply = None  # dead, though a process that it started still holds the pipe
            if reply is None:
                raise WorkerDiedError(self._process.wait())
            self._answers += 1
            return reply

    def take_log(self) -> str:
        """The end of what was printed since the last call."""
        return self._log.take(self._answers if self.alive else None)

    def kill(self) -> None:
        if self._owner != os.getpid():  # a copy in a forked child
            return
        _alive.discard(self)
        if self.alive:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
        if sys.platform != "win32" and not self._killed:  # what it started may outlive a crash
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        remove_abandoned(Path(tempfile.gettempdir()))  # such as its browser's profile
        self._killed = True


_alive: set[Worker] = set()
_idle: list[Worker] = []
_inherited: list[Worker] = []
_lock = threading.Lock()


def _variables() -> dict[str, str]:
    return {name: value for name, value in {**os.environ, **QUIET}.items() if name not in VOLATILE}


def acquire(python: str, family: str) -> Worker:
    """A warm worker that has loaded this family of targets, or else a new one."""
    with _lock:
        if ready := _idle_workers(python, family):
            _idle.remove(ready[-1])
            return ready[-1]
    return Worker(python, family)


def _idle_workers(python: str, family: str) -> list[Worker]:
    """A converter reads its environment variables as it loads, so a worker with other ones is ended."""
    variables = _variables()
    for worker in [
        w for w in _idle if w.key == (python, family) and (w.variables != variables or not w.alive)
    ]:
        _idle.remove(worker)
        worker.kill()
    return [worker for worker in _idle if worker.key == (python, family)]


def release(worker: Worker) -> None:
    with _lock:
        _idle.append(worker)
        while len(_idle) > MOST_IDLE:
            _idle.pop(0).kill()


def wait_until_quiet() -> None:
    """Before timing. The threads of many runtimes spin for up to a second after a run, and would take a core."""

    def cpu_seconds() -> float:
        total = 0.0
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += sum(child.cpu_times()[:2])
        return total

    for _ in range(MOST_QUIET_POLLS):
        before = cpu_seconds()
        time.sleep(POLL_SECONDS)
        if cpu_seconds() - before < POLL_SECONDS / 4:
            return


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def kill_idle() -> None:
    with _lock:
        while _idle:
            _idle.pop().kill()


@atexit.register
def kill_all() -> None:
    kill_idle()
    for worker in list(_alive):
        worker.kill()


def _forget_the_parents_workers() -> None:
    """They are kept from the garbage collector too, since a thread that is gone may hold their pipes' locks."""
    global _lock
    _lock = threading.Lock()
    _inherited.extend(_alive)
    _alive.clear()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_workers)


MOST_BYTES = 20_000
CHUNK_BYTES = 1 << 16
PATIENCE_SECONDS = 2  # for the last words of a worker, whose pipe a stray child may hold open


class Log:
    """What a worker prints. Only the end is kept, and in memory, so that a chatty converter cannot fill a disk."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._tail = b""
        self._marks = 0
        self._ended = False
        self._changed = threading.Condition()
        threading.Thread(target=self._drain, args=(pipe,), daemon=True).start()

    def take(self, replies: int | None) -> str:
        """What came since the last call, once all before that many replies is in, or with None all there is."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._ended or (replies is not None and self._marks >= replies), PATIENCE_SECONDS
            )
            tail, self._tail = self._tail, b""
        return tail.decode("utf-8", "replace")

    def _drain(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := pipe.read1(CHUNK_BYTES):  # type: ignore[attr-defined]
                with self._changed:
                    parts = (self._tail + chunk).split(MARK)
                    self._tail = b"".join(parts)[-MOST_BYTES:]
                    self._marks += len(parts) - 1
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()
