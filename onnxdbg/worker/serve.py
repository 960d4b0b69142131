"""The worker's side: a script that answers JSON lines. It needs only numpy, onnx and the converter."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib.util
import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import IO, Any

PR_SET_PDEATHSIG = 1
GRACE_SECONDS = 10
TRIM_AFTER_SECONDS = 0.25


class Server:
    def __init__(self, replies: IO[str]) -> None:
        self.replies = replies
        self.log = os.dup(2)  # a converter may point its own standard error elsewhere
        self.target: Any = None
        self.started = time.time()

    def send(self, message: dict[str, Any]) -> None:
        self.replies.write(json.dumps(message) + "\n")
        self.replies.flush()

    def answer(self, request: dict[str, Any]) -> None:
        from onnxdbg.base.errors import OnnxdbgError
        from onnxdbg.worker.log import MARK

        try:
            reply = getattr(self, request.pop("do"))(**request)
        except OnnxdbgError as error:
            reply = {"refused": str(error)}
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

        if self.target is not None and self.sources_changed():
            return {"stale": True}
        self.target = unpack(**packed)
        facts = load(self.target)
        if self.target.crash_handler_can_hang:
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        return facts

    def sources_changed(self) -> bool:
        changed = False
        for module in list(sys.modules.values()):
            with contextlib.suppress(OSError, TypeError, KeyError):
                if os.stat(vars(module)["__file__"]).st_mtime > self.started:  # noqa: PTH116 (thousands of calls)
                    changed = True
                    # Python trusts its bytecode after an edit of equal length within the same second.
                    Path(vars(module)["__cached__"]).unlink()
        return changed

    def run(
        self,
        model: str,
        weights: str | None,
        feeds: dict[str, Any],
        out: str,
        explain: bool,
        timeout: float,
        until: str | None,
        experiment: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        import onnx

        from onnxdbg.base.errors import OnnxdbgError
        from onnxdbg.base.store import Stored, write_values
        from onnxdbg.worker.execution import execute
        from onnxdbg.worker.experiments import experimental
        from onnxdbg.worker.job import FarEnough, Job

        # This watchdog needs no GIL, so a hung worker ends even if its parent was killed.
        faulthandler.dump_traceback_later(min(timeout + GRACE_SECONDS, 1e6), exit=True)
        job = Job(
            model=onnx.ModelProto.FromString(Path(model).read_bytes()),
            weights=Path(weights) if weights else None,
            feeds={name: Stored.from_json(fields).read() for name, fields in feeds.items()},
            scratch=Path(out).parent,
            explain=explain,
            announce=self.send,
            until=until,
        )
        names = job.output_names
        reply: dict[str, Any]
        try:
            outputs = execute(experimental(self.target, **experiment) if experiment else self.target, job)
            stored = write_values(Path(out), dict(zip(names, outputs, strict=True)))
            reply = {"values": {name: value.to_json() for name, value in stored.items()}}
        except FarEnough:
            reply = {}
        except OnnxdbgError:
            raise
        except BaseException as error:
            traceback.print_exc()
            reply = describe_exception(error)
        finally:
            faulthandler.cancel_dump_traceback_later()
        told = {"precision": job.precision, "placement": job.placement, "lowered": job.lowered}
        return {
            **reply,
            **told,
            "fallback": sorted(job.fallback),
            "notes": job.notes,
            "observed": job.observed,
        }


def describe_exception(error: BaseException) -> dict[str, Any]:
    from onnxdbg.worker.exhaustion import exhausted_resource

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


def main() -> None:
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # Keep the pipes to ourselves: whatever a converter prints goes to the log, and it reads nothing.
    incoming = os.fdopen(os.dup(0), encoding="utf-8")
    server = Server(os.fdopen(os.dup(1), "w", encoding="utf-8"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    import_own_package()
    from onnxdbg.worker.children import end_with_this_process

    end_with_this_process()
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=listen, args=(incoming, requests), daemon=True).start()
    while True:
        request = json.loads(requests.get())
        began, action = time.monotonic(), request["do"]
        server.answer(request)
        if action == "load":
            gc.freeze()  # later collections then skip the converter's own objects
        elif time.monotonic() - began > TRIM_AFTER_SECONDS:
            give_memory_back()


if __name__ == "__main__":
    main()
