"""`max_error`: a limit on the final outputs, which many harmless roundings can exceed together."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import some, type_text
from onnxdbg.base.records import Finding, Tensor
from onnxdbg.base.status import ACCURACY
from onnxdbg.engine.found import Found
from onnxdbg.engine.results import make_finding

Metric = Callable[[dict[str, Any], dict[str, Any]], float]


def limit_error(
    found: Found, max_error: float | None, metric: Metric | None
) -> tuple[float | None, list[Finding], list[str]]:
    """The worst sample's final error, a finding if it is beyond the limit, and a note if it is not known."""
    if max_error is None:
        return None, [], []
    errors = [final_error(outputs, metric) for outputs in found.sample_outputs]
    measured = {sample: error for sample, error in enumerate(errors) if error is not None}
    worst = max(measured, key=measured.__getitem__, default=None)
    if worst is not None and measured[worst] > max_error:
        return measured[worst], [_finding(found, worst, measured[worst], max_error, metric)], []
    if len(measured) < len(errors):
        where = f" for sample {errors.index(None)}" if measured else ""
        return (
            math.nan,
            [],
            [f"max_error was not checked: the whole model's outputs were not compared{where}."],
        )
    return max(measured.values()), [], []


def output_error(tensor: Tensor) -> float | None:
    """None if the target gave no value, and infinite if it gave one that cannot be laid over the right one."""
    if tensor.actual_dtype is None:
        return None
    return math.inf if tensor.error is None or math.isnan(tensor.error) else tensor.error


def final_error(outputs: Sequence[Tensor], metric: Metric | None) -> float | None:
    errors = [error for error in map(output_error, outputs) if error is not None]
    if len(errors) < len(outputs):
        return None
    if metric is None:
        return max(errors, default=0.0)
    # How far the metric is from that of a perfect result, so that a similarity or an accuracy works too.
    perfect = _ask(metric, outputs, "expected")
    try:
        error = abs(_ask(metric, outputs, "actual") - perfect)
    except OnnxdbgError:
        if all(tensor.expected_shape == tensor.actual_shape for tensor in outputs):
            raise
        return math.inf
    return math.inf if math.isnan(error) else error


def _ask(metric: Metric, outputs: Sequence[Tensor], side: str) -> float:
    expected = {tensor.name: tensor.expected for tensor in outputs}
    other = {tensor.name: getattr(tensor, side) for tensor in outputs}
    try:
        answer: Any = metric(expected, other)
    except Exception as error:
        raise OnnxdbgError(
            f"The metric raised {type(error).__name__}: {error}. It gets two dicts, expected and actual, "
            f"with the outputs {', '.join(map(repr, expected))}."
        ) from error
    if isinstance(answer, (np.ndarray, np.generic)) and answer.size == 1:
        answer = answer.item()
    if not isinstance(answer, Real):
        raise OnnxdbgError(f"The metric must return one number, not {type(answer).__name__}.")
    return float(answer)


def _finding(found: Found, sample: int, error: float, max_error: float, metric: Metric | None) -> Finding:
    """It names no node: the one that writes the output is seldom the cause."""
    tensor = max(found.sample_outputs[sample], key=lambda tensor: output_error(tensor) or 0.0)
    subject = "By your metric, the final error" if metric else f'The relative error of "{tensor.name}"'
    facts = [f"{subject} is {error:.3g}, and max_error is {max_error:g}."]
    if tensor.expected_shape != tensor.actual_shape:
        expected, actual = (
            type_text(tensor.expected_dtype, s) for s in (tensor.expected_shape, tensor.actual_shape)
        )
        facts.append(f'"{tensor.name}" should be {expected}, and is {actual}.')
    tolerated = [step.node for step in found.steps if step.verdict == "tolerated"]
    if found.findings:
        facts.append("The other findings may be the cause, so start with those.")
    elif found.sites:
        costliest = some([site.nodes[0] for site in found.sites if site.nodes], 3)
        facts.append(
            f"The rewrite loses most at {costliest}. report.exclusions() names the nodes to keep as they were."
        )
    elif found.coverage < 1:
        facts.append("None of the nodes that were checked is at fault. Look at the unchecked ones.")
    else:
        allowed = f", or come from what is tolerated at {some(tolerated, 3)}" if tolerated else ""
        facts.append(
            f"No node is at fault alone: differences add up from node to node{allowed}. "
            "Run the target in a higher precision, or raise max_error."
        )
    return replace(make_finding([], ACCURACY, tensor.name, facts, ACCURACY), sample=sample)
