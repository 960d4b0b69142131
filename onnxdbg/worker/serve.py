"""The worker's side: a script that answers JSON lines. It needs only numpy, onnx and the converter."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import gc
import hashlib
import importlib.util
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import IO, Any

PR_SET_PDEATHSIG = 1
GRACE_SECONDS = 10
TRIM_AFTER_SECONDS = 0.25
MOST_KEPT = 4  # a sample needs two conversions: the untouched model, and the one with every tensor exposed
MOST_KEPT_BYTES = 1 << 28  # of weights and outputs
# Printed before each reply. Replies come through another pipe, and could overtake the log.
MARK = b"\0onnxdbg-replied\0"
_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE = 0x2000
_held: list[subprocess.Popen[bytes]] = []


class Kept:
    """A conversion that may be run again."""

    def __init__(self, conversion: Any) -> None:
        self.conversion, self.size = conversion, 0
        self.seen: set[str] = set()  # a digest of the feeds of each run


class Server:
    def __init__(self, replies: IO[str]) -> None:
        from onnxdbg.worker.stale import LoadedCode

        self.replies = replies
        self.log = os.dup(2)  # a converter may point its own standard error elsewhere
        self.target: Any = None
        self.facts: dict[str, Any] = {}
        self.kept: dict[str, Kept] = {}  # the one that was used last is last
        self.code = LoadedCode()

    def send(self, message: dict[str, Any]) -> None:
        self.replies.write(json.dumps(message) + "\n")
        self.replies.flush()

    def answer(self, request: dict[str, Any]) -> None:
        from onnxdbg.base.errors import OnnxdbgError, ResourceError

        try:
            reply = getattr(self, request.pop("do"))(**request)
        except OnnxdbgError as error:
            reply = {"refused": str(error), "resource": isinstance(error, ResourceError)}
        except BaseException as error:
            traceback.print_exc()
            reply = describe_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
        os.write(self.log, MARK)
        self.send({"done": True, **reply})

    def load(self, **packed: Any) -> dict[str, Any]:
        from onnxdbg.worker.execution import load
        from onnxdbg.worker.packing import unpack

        if not self.code.switch_to(packed.pop("path"), packed["cwd"]):
            return {"stale": True}
        self.target = unpack(**packed)
        self.facts = load(self.target)
        if self.target.crash_handler_can_hang:
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        return self.facts

    def run(
        self,
        model: dict[str, Any],
        feeds: dict[str, Any],
        out: str,
        explain: bool,
        timeout: float,
        until: str | None,
        experiment: dict[str, Any] | None,
        reuse: str,
        timed: bool = False,
        repeats: bool = False,
        lowered: dict[str, str] | None = None,
    ) -> dict[str, Any]:
        """`reuse` is "never", "always", or "new feeds", with which a run that is repeated is converted again."""
        from onnxdbg.base.errors import OnnxdbgError
        from onnxdbg.base.store import Stored, write_values
        from onnxdbg.worker.execution import SLOW_TIMING_SECONDS, TOLD, FarEnough

        # This watchdog needs no GIL, so a hung worker ends even if its parent was killed.
        faulthandler.dump_traceback_later(min(timeout + GRACE_SECONDS, 1e6), exit=True)
        stored = {name: Stored.from_json(fields) for name, fields in feeds.items()}

        def read_feeds() -> dict[str, Any]:
            return {name: value.read() for name, value in stored.items()}

        values = read_feeds()
        reuse = reuse if self.target.converts_once else "never"
        key = "" if reuse == "never" else f"{timed} {self._key(model, stored, values)}"
        fed = key and digest([values[name] for name in sorted(values)])
        kept = self.kept.pop(key, None)
        if kept and (
            (reuse != "always" and fed in kept.seen) or (explain and not kept.conversion.job.explain)
        ):
            kept = None
        reply: dict[str, Any] = {"reused": kept is not None}
        if kept is None:
            self._make_room(model["size"])
            kept = Kept(self._conversion(model, Path(out).parent, explain, until, experiment))
            kept.conversion.job.lowered |= lowered or {}
        job, began = kept.conversion.job, time.perf_counter()
        job.timed = timed
        try:
            is_warm = repeats and reply["reused"]
            outputs, ended = {} if is_warm else kept.conversion.run(values), time.perf_counter()
            written = write_values(Path(out), outputs)
            split = job.run_began if began <= job.run_began <= ended else began
            seconds: float | None = ended - split
            if repeats:
                has_time = time.perf_counter() - began + 2 * (ended - split) + SLOW_TIMING_SECONDS < timeout
                seconds = kept.conversion.time_warm_runs(read_feeds) if has_time else None
            reply |= {
                "values": {name: value.to_json() for name, value in written.items()},
                "convert_seconds": 0.0 if reply["reused"] else split - began,
                "run_seconds": seconds,
            }
            if key:
                kept.size = model["size"] + sum(value.nbytes for value in written.values())
                kept.seen.add(fed)
                self._make_room(kept.size)
                if reuse == "always" or kept.size <= MOST_KEPT_BYTES:
                    self.kept[key] = kept
        except FarEnough:
            pass
        except OnnxdbgError:
            raise
        except BaseException as error:
            traceback.print_exc()
            reply |= describe_exception(error)
            self.kept.clear()  # whatever went wrong may have damaged them
        finally:
            job.feeds = {}
            faulthandler.cancel_dump_traceback_later()
        return {**reply, "fallback": sorted(job.fallback), **{name: getattr(job, name) for name in TOLD}}

    def _key(self, model: dict[str, Any], stored: dict[str, Any], values: dict[str, Any]) -> str:
        """All that decides a conversion. A value that is given for an initializer may be written into it."""
        shapes = []
        for name, value in sorted(stored.items()):
            free = range(len(value.shape)) if self.target.dynamic else model["symbolic"].get(name, ())
            shapes.append(
                (name, value.dtype, [None if at in free else n for at, n in enumerate(value.shape)])
            )
        given = [values[name] for name in model["overridable"] if name in values]
        return repr((model["digest"], model["weights"], shapes, digest(given)))

    def _make_room(self, size: int) -> None:
        while len(self.kept) >= MOST_KEPT or (
            self.kept and size + sum(k.size for k in self.kept.values()) > MOST_KEPT_BYTES
        ):
            del self.kept[next(iter(self.kept))]

    def _conversion(
        self, model: dict[str, Any], scratch: Path, explain: bool, until: str | None, experiment: Any
    ) -> Any:
        import onnx

        from onnxdbg.worker.execution import Conversion, Job

        proto = onnx.ModelProto.FromString(Path(model["path"]).read_bytes())
        job = Job(proto, model["weights"] and Path(model["weights"]), {}, scratch, explain, self.send, until)
        job.task = model["task"]
        if experiment:
            function = getattr(importlib.import_module(experiment["module"]), experiment["function"])
            experiment = functools.partial(function, self.target, **experiment["arguments"])
        return Conversion(self.target, self.facts, job, experiment)


def digest(value: Any) -> str:
    """Of an array, an empty optional or a list of these."""
    if isinstance(value, list):
        return " ".join(map(digest, value))
    is_numeric = value is not None and value.dtype != object
    data = (
        value.reshape(-1).view("u1")
        if is_numeric
        else repr(None if value is None else value.tolist()).encode()
    )
    return hashlib.sha256(data).hexdigest()


def describe_exception(error: BaseException) -> dict[str, Any]:
    from onnxdbg.worker.outcome import exhausted_resource

    if resource := exhausted_resource(error):
        return {"exhausted": resource}
    return {
        "exception": type(error).__name__,
        "message": str(error),
        "missing": isinstance(error, ImportError),
    }


def import_own_package() -> None:
    """Import onnxdbg by location: its site-packages may belong to another interpreter."""
    root = Path(__file__).resolve().parent.parent
    spec = importlib.util.spec_from_file_location("onnxdbg", root / "__init__.py")
    assert spec and spec.loader
    sys.modules["onnxdbg"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["onnxdbg"])


def listen(stream: IO[str], requests: queue.SimpleQueue[str]) -> None:
    for line in stream:
        requests.put(line)
    os._exit(0)  # the parent is gone


def give_memory_back() -> None:
    gc.collect()
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # musl has none
            ctypes.CDLL(None).malloc_trim(0)


def end_with_this_process() -> None:
    """Make what a converter starts, such as its compiler, end with this worker, however that ends."""
    if sys.platform == "win32":
        _join_a_job()
        return
    # The pipe closes even if this process is killed. The shell then ends the whole group, itself included.
    with contextlib.suppress(OSError):
        guard = subprocess.Popen(["/bin/sh", "-c", "read line; kill -s KILL 0"], stdin=subprocess.PIPE)
        assert guard.stdin
        os.register_at_fork(after_in_child=guard.stdin.close)
        _held.append(guard)


def _join_a_job() -> None:
    """Windows ends every process of such a job once its one handle, which is ours, is closed."""
    kernel = ctypes.WinDLL("kernel32")  # type: ignore[attr-defined]
    kernel.CreateJobObjectW.restype = ctypes.c_void_p
    job, this_process = ctypes.c_void_p(kernel.CreateJobObjectW(None, None)), ctypes.c_void_p(-1)
    limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, as 64-bit Windows has it
    limits[4] = _KILL_ON_JOB_CLOSE
    if kernel.SetInformationJobObject(job, _EXTENDED_LIMIT_INFORMATION, limits, ctypes.sizeof(limits)):
        kernel.AssignProcessToJobObject(job, this_process)


def main() -> None:
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # Keep the pipes to ourselves: whatever a converter prints goes to the log, and it reads nothing.
    incoming = os.fdopen(os.dup(0), encoding="utf-8")
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    import_own_package()
    end_with_this_process()
    server = Server(replies)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=listen, args=(incoming, requests), daemon=True).start()
    while True:
        request = json.loads(requests.get())
        began, action = time.monotonic(), request["do"]
        if action == "forget":  # its runner is done, and waits for no reply
            server.code.take_stock()
            if server.kept:
                server.kept.clear()
                give_memory_back()
            continue
        server.answer(request)
        if action == "load":
            gc.freeze()  # later collections then skip the converter's own objects
        elif time.monotonic() - began > TRIM_AFTER_SECONDS and not request.get("timed"):
            give_memory_back()  # not after a timed run, since another target's comes next


if __name__ == "__main__":
    main()
