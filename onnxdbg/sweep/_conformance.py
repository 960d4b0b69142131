"""ONNX's node tests through a target."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.present.progress import Progress
from onnxdbg.sweep.cases import CaseRequest, SweepCase
from onnxdbg.sweep.node_tests import NodeTest, node_tests, operator
from onnxdbg.sweep.result import Sweep
from onnxdbg.sweep.scheduler import Scheduler, Task

TIMEOUT_SECONDS = 60


def conformance(
    target: Any = None,
    ops: str | Iterable[str] | None = None,
    *,
    reference: Any = None,
    timeout: float | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Sweep:
    """Run ONNX's own node tests through a target, or a list of them, and sum them up by operator.

    `ops` limits the sweep to some operators. A case is skipped where `reference` (by default onnxruntime)
    cannot run it, or does not give the test's outputs. `timeout` is for one run, in seconds. `executor` is
    any `concurrent.futures` executor; without one, cases run on all cores of this machine.
    """
    names = None if ops is None else [operator(name) for name in ([ops] if isinstance(ops, str) else ops)]
    cases: dict[tuple[str, int], SweepCase] = {}
    with Scheduler(target, reference, TIMEOUT_SECONDS if timeout is None else timeout, executor) as scheduler:
        tests = node_tests(names)
        untested = sorted(set(names or ()) - {test.node.op_type for test in tests})
        notes = [f"ONNX has no node test for {', '.join(untested)}; probe() needs none."] if untested else []
        if not tests:
            raise OnnxdbgError(
                notes[0] if notes else "ops is empty. Name an operator, or leave it out for all."
            )
        columns = range(len(scheduler.load()))
        total = len(tests) * len(columns)

        def run(test: NodeTest, column: int) -> Task:
            model = test.model.SerializeToString()
            request = CaseRequest(test.name, test.node.op_type, model, test.inputs, outputs=test.outputs)
            cases[test.name, column] = yield request, column
            meter.advance(len(cases) / total, f"{len(cases):,} of {total:,} node tests")

        with Progress(progress) as meter:
            scheduler.drive(run(test, column) for column in columns for test in tests)
    ordered = [cases[test.name, column] for test in tests for column in columns]
    return Sweep(scheduler.columns, ordered, None, notes)
