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
from typing import Any

import psutil

from onnxdbg.errors import OnnxdbgError
from onnxdbg.runner.environments import variables_for

POLL_SECONDS = 0.1  # Windows delivers Ctrl-C only between waits
MOST_IDLE = 8
MOST_LOG_BYTES = 20_000
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:replace"}


class WorkerDiedError(Exception):
    def __init__(self, returncode: int) -> None:
        self.returncode = returncode


class Worker:
    def __init__(self, python: str, family: str) -> None:
        self.key = (python, family)
        self.runs = 0
        self.warm = False  # whether it has loaded a target
        self.place: dict[str, Any] = {}  # the stage and node last announced
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (closed by kill)
        self._replies: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        started: Future[subprocess.Popen[bytes]] = Future()
        threading.Thread(target=self._attend, args=(python, started), daemon=True).start()
        try:
            self._process = started.result()
        except OSError as error:
            self._log.close()
            raise OnnxdbgError(
                f"Cannot start the interpreter {python!r}: {error.strerror}. "
                "Give python= the path of a Python executable, such as onnxdbg.env(...) returns."
            ) from None
        _alive.add(self)

    def _attend(self, python: str, started: Future[subprocess.Popen[bytes]]) -> None:
        # Linux ends a worker with the thread that started it, so that thread must be this lasting one.
        try:
            process = subprocess.Popen(
                [python, str(Path(__file__).with_name("serve.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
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
            return reply

    def take_log(self) -> str:
        """The end of what was printed since the last call."""
        if self._log.closed:
            return ""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - MOST_LOG_BYTES))
        text = self._log.read().decode("utf-8", "replace")
        self._log.seek(0)
        self._log.truncate()
        return text

    def kill(self) -> None:
        _alive.discard(self)
        if self.alive:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
        if sys.platform != "win32" and not self._log.closed:  # what it started may outlive a crash
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._log.close()


_alive: set[Worker] = set()
_idle: list[Worker] = []
_lock = threading.Lock()


def acquire(python: str, family: str) -> Worker:
    """A warm worker that has loaded this family of targets, or else a new one."""
    with _lock:
        for worker in reversed([worker for worker in _idle if worker.key == (python, family)]):
            _idle.remove(worker)
            if worker.alive:
                return worker
            worker.kill()
    return Worker(python, family)


def has_idle(python: str, family: str) -> bool:
    with _lock:
        return any(worker.key == (python, family) for worker in _idle)


def release(worker: Worker) -> None:
    with _lock:
        _idle.append(worker)
        while len(_idle) > MOST_IDLE:
            _idle.pop(0).kill()


def kill_idle() -> None:
    with _lock:
        while _idle:
            _idle.pop().kill()


@atexit.register
def kill_all() -> None:
    kill_idle()
    for worker in list(_alive):
        worker.kill()
