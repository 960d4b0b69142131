"""Where the time of a search goes, and the floor of this method.

python -m benchmarks.timeline [MODEL:TARGET ...] [--repair] [--models FOLDER]

The floor is the time that the converter and the reference spend on the whole model, or on all that is left of it:
each fault takes one conversion to show, and the rest takes one conversion and one run to be vouched for.
"""

import argparse
import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import onnx

import onnxdbg
from benchmarks import models
from onnxdbg.engine.session import RunAhead
from onnxdbg.worker import process as worker
from onnxdbg.worker.runner import Runner

FLOOR = STARTING, REFERENCE, FAILING, CONVERTING, RUNNING = (
    "Starting the workers",
    "The reference's runs of the whole model",
    "Conversions of the whole model that fail",
    "Converting what is left",
    "Running what is left",
)
OTHER = SMALL, EXPOSED, REPLAYS, OURS = (
    "Conversions of small parts",
    "Waiting for the exposed run",
    "Replays on the reference",
    "Reading, cutting and comparing",
)


class Timeline:
    """The calling thread's seconds, by what it waited for. A graph with over half of `nodes` counts as whole."""

    def __init__(self, nodes: int) -> None:
        self.nodes = nodes
        self.seconds, self.counts = Counter[str](), Counter[str]()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        began = time.perf_counter()
        with (
            self._timing(Runner, "_ready", lambda *_: STARTING),
            self._timing(Runner, "_run", self._kind_of_run),
            self._timing(RunAhead, "take", lambda *_: EXPOSED),
        ):
            yield
        self.seconds[OURS] = time.perf_counter() - began - self.seconds.total()

    def _timing(self, owner: type, name: str, kind_of: Callable[..., str]) -> Any:
        method = getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            began, counted = time.perf_counter(), self.seconds.total()
            result = method(*arguments)
            if threading.current_thread() is threading.main_thread():
                kind = kind_of(result, *arguments)
                if kind == CONVERTING:
                    self.seconds[RUNNING] += result.run_seconds or 0
                self.seconds[kind] += time.perf_counter() - began - (self.seconds.total() - counted)
                self.counts[kind] += kind not in (STARTING, EXPOSED)
            return result

        return mock.patch.object(owner, name, timed)

    def _kind_of_run(self, outcome: Any, runner: Runner, model: Any, feeds: Any, _: Any) -> str:
        graph = model.proto.graph
        is_whole, is_exposed = 2 * len(graph.node) > self.nodes, len(graph.output) >= len(graph.node) > 100
        if type(runner.target).__name__ in ("Reference", "Evaluator"):
            return REFERENCE if is_whole and len(feeds) < len(graph.node) // 4 else REPLAYS
        if is_exposed or not is_whole:
            return EXPOSED if is_exposed else SMALL
        return FAILING if outcome.failure else CONVERTING

    def lines(self) -> Iterator[str]:
        so_far = 0.0
        for kinds, total in (FLOOR, "The floor"), (OTHER, "In all"):
            for kind in kinds:
                so_far += self.seconds[kind]
                yield f"| {kind} | {self.seconds[kind]:.1f} s | {self.counts[kind] or ''} |"
            yield f"| **{total}** | {so_far:.1f} s | |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="MODEL:TARGET", default=["piper:tvm", "kokoro:tvm"])
    parser.add_argument("--repair", action="store_true", help="also profile the repair of each")
    parser.add_argument("--models", type=Path, default=models.EXPORTED, metavar="FOLDER")
    options = parser.parse_args()
    for run in options.runs:
        name, target = run.split(":")
        path, feeds = models.by_name(name, options.models)
        nodes = len(onnx.load(path, load_external_data=False).graph.node)
        worker.kill_idle()
        with (timeline := Timeline(nodes)).recording():
            report = onnxdbg.diff(path, feeds, target, progress=False)
        print(f"| {run} | Time | Runs |\n|---|---|---|", *timeline.lines(), "", sep="\n", flush=True)
        if options.repair:
            with (timeline := Timeline(nodes)).recording():
                report.repair()
            print("| Its repair | Time | Runs |\n|---|---|---|", *timeline.lines(), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
