"""The least set of onnxruntime's optimisers without which a fault is gone, or the default that causes it.

onnxruntime logs its transformers as it applies them. It never lists the rewrite rules that some of them hold, but
it ignores unknown names, so every name in its binary is a candidate.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnxdbg.base.bisection import least_subset
from onnxdbg.base.records import Cause
from onnxdbg.targets.log import captured_log
from onnxdbg.worker.execution import Job
from onnxdbg.worker.target import Experiments

DISABLE = "optimization.disable_specified_optimizers"
_APPLIED = re.compile(r"GraphTransformer (\S+) modified")
_NAME = re.compile(rb"\0([A-Z][A-Za-z0-9_]{4,60})(?=\0)")
_HOLDS_RULES = "RuleBasedTransformer"


def find_cause(target: Any, experiments: Experiments) -> Cause | None:
    if not target.optimize:
        return None
    first = experiments.run(run_without, names=[], log=True)
    if not first.faulty:
        return None
    tried: dict[frozenset[str], bool] = {}

    def cures(names: list[str]) -> bool:
        if frozenset(names) not in tried:
            seen = experiments.run(run_without, names=names)
            # A node that moves to the CPU is right for another reason.
            moved = not first.outcome.failure and seen.outcome.fallback - first.outcome.fallback
            tried[frozenset(names)] = seen.right and not moved
        return tried[frozenset(names)]

    def in_binary() -> list[str]:
        return list(experiments.run(list_names, until="import").outcome.observed.get("names", ()))

    # The latest first: an earlier transformer may only prepare the pattern that a later one gets wrong.
    candidates = applied = list(reversed(first.outcome.observed.get("applied", ())))
    if first.outcome.failure or not applied:  # the log lacks a transformer that raised
        candidates = [*(name for name in in_binary() if name not in applied), *applied]
    if not cures(candidates):
        return None
    names = least_subset(candidates, cures)
    others = [name for name in names if _HOLDS_RULES not in name]
    if others != names:
        rules = [name for name in in_binary() if _HOLDS_RULES not in name and name not in applied]
        if cures([*others, *rules]):
            names = least_subset([*others, *rules], cures)
    them = "it" if len(names) == 1 else "them, and stays if any one is left on"
    return Cause("optimize", names, evidence=f"The fault is gone when onnxruntime runs without {them}.")


def run_without(target: Any, job: Job, names: list[str], log: bool = False) -> Sequence[Any]:
    import onnxruntime

    # By keyword, since the session entry is too short for every name. The keyword replaces the user's entry.
    disabled = [*target.options.get(DISABLE, "").split(";"), *names]
    session = onnxruntime.InferenceSession
    onnxruntime.InferenceSession = functools.partial(session, disabled_optimizers=disabled)
    try:
        with _applied_transformers(job) if log else contextlib.nullcontext():
            outputs: Sequence[Any] = target.run(job)
    finally:
        onnxruntime.InferenceSession = session
    return outputs


def list_names(target: Any, job: Job) -> None:
    job.observed["names"] = _names_in_binary()
    job.enter("compile")


@functools.cache
def _names_in_binary() -> list[str]:
    binary = Path(sys.modules["onnxruntime.capi.onnxruntime_pybind11_state"].__file__ or "")
    return sorted({name.decode() for name in _NAME.findall(binary.read_bytes())})


@contextlib.contextmanager
def _applied_transformers(job: Job) -> Iterator[None]:
    import onnxruntime

    onnxruntime.set_default_logger_severity(1)
    try:
        with captured_log() as log:
            yield
    finally:
        onnxruntime.set_default_logger_severity(2)
        job.observed["applied"] = list(dict.fromkeys(_APPLIED.findall(log[0])))


class Default(NamedTuple):
    """The switch of a default that trades accuracy for speed. It is tried on a minimal case that has one of `ops`."""

    key: str
    value: str
    ops: tuple[str, ...]
    effect: str


DEFAULTS = (
    Default(
        "session.qdq_matmulnbits_accuracy_level",
        "1",
        ("DequantizeLinear",),
        "fuses a product with quantized weights into MatMulNBits, which rounds the other operand to int8",
    ),
)


def find_default(target: Any, experiments: Experiments) -> Cause | None:
    from onnxdbg.graph.model import walk

    ops = {node.op_type for node in walk(experiments.model.graph.node)}
    for key, value, needed, effect in DEFAULTS:
        if (
            key in target.options
            or ops.isdisjoint(needed)
            or not experiments.run(run_with, options={}).faulty
        ):
            continue
        if experiments.run(run_with, options={key: value}).right:
            evidence = f"By default onnxruntime {effect}. The fault is gone with the option {key}={value}."
            return Cause("optimize", [key], evidence=evidence)
    return None


def run_with(target: Any, job: Job, options: dict[str, str]) -> Sequence[Any]:
    changed = copy.copy(target)
    changed.options = target.options | options
    outputs: Sequence[Any] = changed.run(job)
    return outputs
