"""The last resort: an option of the target. Each is tried on the minimal case, as an edit is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnxdbg.repairing.problems import Problem
from onnxdbg.worker.target import Setting, Symptom, Target

__all__ = ["Setting", "settings"]


def settings(
    target: Target, precision: str, problem: Problem, ops: Sequence[str], on_cpu: Sequence[str]
) -> Iterable[Setting]:
    """The narrowest first. `ops` are the problem's operators, and `on_cpu` those that were moved before."""
    return target.options_to_try(Symptom(problem.kind, problem.cause, precision, ops, on_cpu))
