"""Reads what a converter says: its errors, and its log, which for several has the only reason for a failure."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from onnxdbg.worker.execution import Job

if TYPE_CHECKING:
    import onnx

MOST_BYTES = 1 << 22
# How onnxruntime and OpenVINO name a node, or one of its outputs.
_NAMED = re.compile(
    r"Name:'(.+?)' Status|node with name '(.+?)'|Node \((.+?)\) Op|<Node\(\w+\): (.+?)>|in node \((.+?)\)"
    r"|Node:(\S+)|with friendly_name '(.+?)'"
)
# Relay puts its C++ stack before the message, and OpenVINO each place that passed the error on.
_NOISE = re.compile(
    r"^Traceback \(most recent call last\):\n(?: .*\n)+|^Exception from src/\S+:\n"
    r"|^Check 'false' failed at \S+:\n",
    re.MULTILINE,
)
_REFUSED_OPERATORS = re.compile(
    r"(?:not supported for frontend ONNX|No conversion rule found for operations): (.+)"
)


@contextlib.contextmanager
def captured_log() -> Iterator[list[str]]:
    """Afterwards the list holds one text: what was printed, by compiled code too. It is for tiny models only."""
    log: list[str] = []
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    with tempfile.TemporaryFile() as file:
        for stream in saved:
            os.dup2(file.fileno(), stream)
        try:
            yield log
        finally:
            for stream, copy in saved.items():
                os.dup2(copy, stream)
                os.close(copy)
            file.seek(0)
            log.append(
                file.read(MOST_BYTES).decode("utf-8", "replace").replace("\0", "")
            )  # UTF-16 on Windows


def run_program(command: list[str], keywords: dict[str, Any], timeout: float | None) -> tuple[int, str]:
    """Its exit status and the last megabyte that it printed. This is copied into reproducers."""
    import subprocess
    import threading

    streams = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "bufsize": 0,
    }
    process, tail = subprocess.Popen(command, **{**streams, **keywords}), bytearray()

    def drain() -> None:
        with process.stdout as pipe:  # type: ignore[union-attr]
            while chunk := pipe.read(1 << 16):
                tail.extend(chunk)
                del tail[: -(1 << 20)]

    reader = threading.Thread(target=drain, daemon=True)
    reader.start()
    try:
        status = process.wait(timeout)
    finally:
        process.kill()
        process.wait()
    reader.join(1)  # a daemon that the program started, such as adb's server, holds the pipe open
    return status, bytes(tail).decode("utf-8", "replace")


def one_line(error: BaseException) -> str:
    """The last thing that a converter's long message says."""
    return (str(error).strip("; \n").splitlines() or [type(error).__name__])[-1].strip().rstrip(".")


@contextlib.contextmanager
def stage(job: Job, name: str) -> Iterator[None]:
    """Enter a stage. If it fails, trim the message; a node that it names is the hint."""
    job.enter(name)
    try:
        yield
    except Exception as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            message = _NOISE.sub("", error.args[0]).strip().removeprefix(f"{type(error).__name__}: ")
            error.args = (message or error.args[0],)
        if node := named_node(job.model, str(error)):
            job.enter(name, node)
        raise


def named_node(model: onnx.ModelProto, message: str) -> str | None:
    owners = {output: node.name for node in model.graph.node for output in node.output}
    owners.update((node.name, node.name) for node in model.graph.node)
    for match in _NAMED.finditer(message):
        if (name := match[match.lastindex or 0]) in owners:
            return owners[name]
    if refused := _REFUSED_OPERATORS.search(message):
        op_types = set(re.findall(r"\w+", refused[1]))
        return next((node.name for node in model.graph.node if node.op_type in op_types), None)
    return None
