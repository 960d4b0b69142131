"""Documented defaults of onnxruntime that trade accuracy for speed, and so can be the whole cause of a finding."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from onnxdbg.base.records import Cause
    from onnxdbg.worker.experiments import Experiments
    from onnxdbg.worker.job import Job


class Default(NamedTuple):
    """A switch that turns one of them off. It is tried on a minimal case that has one of `ops`."""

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
    from onnxdbg.base.records import Cause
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
            return Cause("optimize", [key], _evidence=evidence)
    return None


def run_with(target: Any, job: Job, options: dict[str, str]) -> Sequence[Any]:
    changed = copy.copy(target)
    changed.options = target.options | options
    outputs: Sequence[Any] = changed.run(job)
    return outputs
