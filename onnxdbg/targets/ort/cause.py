"""The least set of onnxruntime's optimisers without which a fault is gone.

onnxruntime logs its transformers as it applies them. It never lists the rewrite rules that some of them hold, but
it ignores unknown names, so every name in its binary is a candidate.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxdbg.base.records import Cause
from onnxdbg.worker.experiments import Experiments, least_subset
from onnxdbg.worker.job import Job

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
    return Cause("optimize", names, _evidence=f"The fault is gone when onnxruntime runs without {them}.")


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

    saved = os.dup(2)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        onnxruntime.set_default_logger_severity(1)
        try:
            yield
        finally:
            onnxruntime.set_default_logger_severity(2)
            os.dup2(saved, 2)
            os.close(saved)
            file.seek(0)
            log = file.read().decode("utf-8", "replace").replace("\0", "")  # UTF-16 on Windows
            job.observed["applied"] = list(dict.fromkeys(_APPLIED.findall(log)))
