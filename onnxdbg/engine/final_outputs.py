"""The verdict on the final outputs, which can be far off although no node is at fault."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import some, type_text
from onnxdbg.base.records import Finding, Tensor
from onnxdbg.base.status import ACCURACY
from onnxdbg.base.thresholds import FAR_APART, LARGE_ERROR_FACTOR, MAX_ERROR, NOISE_MARGIN
from onnxdbg.engine.found import Found
from onnxdbg.engine.output_origins import OutputOrigins
from onnxdbg.engine.results import GraphResult, make_finding
from onnxdbg.measure.compare import mismatch
from onnxdbg.measure.outputs import OutputError, output_error, rounding_error
from onnxdbg.measure.precision import Precision, is_float

Metric = Callable[[dict[str, Any], dict[str, Any]], float]
# For a sample, a few draws of the reference's outputs when each of its nodes rounds to a precision.
Rounded = Callable[[int, Precision], Sequence[Mapping[str, Any]]]


@dataclass(frozen=True)
class Accuracy:
    """What the user asks of the final outputs."""

    max_error: float = math.inf
    is_default: bool = True  # the default gives way to other findings, and to what cannot be compared
    metric: Metric | None = None


class FinalOutputs:
    """The error of every output on every sample, and what follows from it."""

    def __init__(self, found: Found, accuracy: Accuracy, rounded: Rounded) -> None:
        self._found, self._accuracy, self._rounded = found, accuracy, functools.cache(rounded)
        self._origins = OutputOrigins(found)
        self._computed = {tensor.name for step in found.steps for tensor in step.outputs}
        self._is_demanded = not accuracy.is_default and accuracy.max_error < math.inf
        self._measured = [
            {t.name: self._measure(sample, t) for t in outputs if self._is_judged(t.name)}
            for sample, outputs in enumerate(found.sample_outputs)
        ]
        self._errors = list(map(self._error_of, range(len(self._measured))))

    @property
    def are_complete(self) -> bool:
        """Whether the model gave all that it computes, on every sample."""
        outputs = (tensor for each in self._found.sample_outputs for tensor in each)
        return all(tensor.actual_dtype for tensor in outputs if tensor.name in self._computed)

    @property
    def sample_errors(self) -> list[float | None]:
        return [one.error for one in self._found.measured] or self._errors

    @property
    def final_error(self) -> float | None:
        """Of the worst sample. If one is not known: NaN under a limit of the user's, else None."""
        errors = [*self._errors, *(self.sample_errors if self._found.calls else ())]
        worst = max((error for error in errors if error is not None), default=0.0)
        if None not in self._errors or worst > self._accuracy.max_error:
            return worst
        return math.nan if self._is_demanded else None

    @property
    def output_errors(self) -> dict[str, list[float]]:
        names = [] if self._accuracy.metric or not self._measured else self._measured[0]
        if self._found.measured:
            return {
                name: [one.by_output.get(name, math.nan) for one in self._found.measured] for name in names
            }
        each = {name: [sample.get(name) for sample in self._measured] for name in names}
        return {name: [one.error if one else math.nan for one in each[name]] for name in each}

    @functools.cached_property
    def all_nan(self) -> list[str]:
        """The outputs that are nothing but NaN on the reference, on every sample. Any wrong node would agree."""
        by_output = zip(*self._found.sample_outputs, strict=True)
        return [each[0].name for each in by_output if all(is_all_nan(tensor) for tensor in each)]

    def findings(self) -> list[Finding]:
        error = self.final_error
        if error is None or not error > self._accuracy.max_error:
            return []
        if any(self._accuracy.is_default or one.kind == ACCURACY for one in self._found.findings):
            return []
        return [self._finding(self._errors.index(error), error)]

    def notes(self) -> list[str]:
        notes = [] if self._found.findings or self._accuracy.metric else list(self._excuses())[:1]
        if self.all_nan:
            names = some([f'"{name}"' for name in self.all_nan])
            notes.append(
                f"The reference gives nothing but NaN for {names}, which proves nothing: a wrong node "
                "would give it too. Give inputs on which the model gives numbers."
            )
        if self._is_demanded and None in self._errors:
            where = f" for {self._label(self._errors.index(None))}" if set(self._errors) != {None} else ""
            notes.append(f"max_error was not checked: the whole model's outputs were not compared{where}.")
        return notes

    def warning(self) -> str:
        """What a report without findings must say first: that outputs are visibly apart, or not finite."""
        for sample, (one, measured) in enumerate(zip(self._found.each, self._measured, strict=False)):
            is_far = any(_is_far_apart(t, measured.get(t.name)) for t in one.outputs)
            if text := " ".join(filter(None, [one.outputs_note if is_far else None, _not_finite(one)])):
                return f"On {self._label(sample)}: {text}" if self._found.number(sample) else text
        return ""

    def _label(self, place: int) -> str:
        return f"{'call' if self._found.calls else 'sample'} {self._found.number(place)}"

    def _excuses(self) -> Iterator[str]:
        for outputs, measured in zip(self._found.sample_outputs, self._measured, strict=True):
            for tensor in outputs:
                one = measured.get(tensor.name)
                if (
                    one
                    and one.excuse
                    and one.error <= MAX_ERROR
                    and (tensor.error is None or tensor.error > MAX_ERROR)
                ):
                    yield f'The error of "{tensor.name}" counts as {one.error:.2g}, since {one.excuse}.'

    def _is_judged(self, name: str) -> bool:
        """A dump need not hold an output that is one of the inputs or weights."""
        if name in self._computed:
            return self._is_demanded or name not in self._origins.drawn_apart
        return any(t.actual_dtype for each in self._found.sample_outputs for t in each if t.name == name)

    def _measure(self, sample: int, tensor: Tensor) -> OutputError | None:
        if tensor.actual_dtype is None or tensor.error == 0:
            return output_error(tensor)
        limit = math.inf if self._accuracy.metric else self._accuracy.max_error
        rounded = functools.partial(self._rounded_values, sample, tensor.name)
        return output_error(
            tensor, replace(self._origins.traits(sample, tensor.name), limit=limit, rounded=rounded)
        )

    def _rounded_values(self, sample: int, name: str) -> list[Any]:
        return [draw[name] for draw in self._rounded(sample, self._origins.precision) if name in draw]

    def _error_of(self, sample: int) -> float | None:
        measured = self._measured[sample]
        if self._accuracy.metric and measured:
            return final_error(self._found.sample_outputs[sample], self._accuracy.metric)
        errors = [one.error for one in measured.values() if one]
        return max(errors, default=0.0) if len(errors) == len(measured) else None

    def _finding(self, sample: int, error: float) -> Finding:
        """It names no node: the one that writes the output is seldom the cause."""
        accuracy, measured = self._accuracy, {n: one for n, one in self._measured[sample].items() if one}
        name = max(measured, key=lambda name: measured[name].error)
        tensor = next(each for each in self._found.sample_outputs[sample] if each.name == name)
        part = None if accuracy.metric else measured[name].part
        subject = f'The relative error of "{name}"{part or ""}'
        subject = "By your metric, the final error" if accuracy.metric else subject
        facts = [f"{subject} is {error:.3g}, and max_error is {accuracy.max_error:g}."]
        if part:
            facts.append(
                f"That part is measured against its own size. Over the whole output, the error is {tensor.error:.2g}."
            )
        if tensor.expected_shape != tensor.actual_shape:
            expected, actual = (
                type_text(tensor.expected_dtype, s) for s in (tensor.expected_shape, tensor.actual_shape)
            )
            facts.append(f'"{name}" should be {expected}, and is {actual}.')
        facts += self._causes(sample, tensor, measured[name])
        return replace(make_finding([], ACCURACY, name, facts, ACCURACY), sample=self._found.number(sample))

    def _causes(self, sample: int, tensor: Tensor, measured: OutputError) -> list[str]:
        found, precision = self._found, self._origins.precision
        if found.findings:
            return ["The other findings may be the cause, so start with those."]
        if found.sites:
            costliest = some([site.nodes[0] for site in found.sites if site.nodes], 3)
            return [
                f"The rewrite loses most at {costliest}. report.exclusions() names the nodes to keep as they were."
            ]
        if found.coverage < 1:
            return ["None of the nodes that were checked is at fault. Look at the unchecked ones."]
        facts = ["No node was found at fault."]
        moved = rounding_error(tensor.expected, self._rounded_values(sample, tensor.name), measured.part)
        if moved is not None and measured.error <= NOISE_MARGIN * moved:
            remedy = (
                "Run it in a higher precision" if precision.reduced else "The model itself is that sensitive"
            )
            facts.append(
                f"When each node of the reference rounds as in {precision.name}, "
                f"its own output moves by {moved:.2g}. {remedy}."
            )
        elif tolerated := [step.node for step in found.steps if step.verdict == "tolerated"]:
            facts.append(f"A difference is tolerated at {some(tolerated, 3)}. Its step says why.")
        return [*facts, "If an error of this size is acceptable, raise max_error (--max-error in a shell)."]


def final_error(outputs: Sequence[Tensor], metric: Metric | None) -> float | None:
    """Of one sample, from the values alone. None if an output is missing."""
    if any(tensor.actual_dtype is None for tensor in outputs):
        return None
    if metric is None:
        return max((found.error for found in map(output_error, outputs) if found), default=0.0)
    # How far the metric is from that of a perfect result, so that a similarity or an accuracy works too.
    perfect = _ask(metric, outputs, "expected")
    try:
        answer = _ask(metric, outputs, "actual")
    except OnnxdbgError:
        if all(tensor.expected_shape == tensor.actual_shape for tensor in outputs):
            raise
        return math.inf
    error = 0.0 if answer == perfect else abs(answer - perfect)
    return math.inf if math.isnan(error) else error


def describe_distance(outputs: Sequence[Tensor]) -> str:
    """Such as `The output "y" differs by 0.3 (relative L2).`, for the worst one."""
    worst = max(outputs, key=lambda tensor: np.inf if tensor.error is None else tensor.error)
    if worst.error is not None and np.isfinite(worst.error):
        return f'The output "{worst.name}" differs by {worst.error:.2g} (relative L2).'
    found = mismatch(worst)
    return f'The output "{worst.name}" differs. {found.message if found else ""}'.strip()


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


def is_all_nan(tensor: Tensor) -> bool:
    values = tensor.expected if is_float(tensor.expected_dtype or "") else None
    return values is not None and bool(values.size and np.isnan(values.flat[0]) and np.isnan(values).all())


def _is_far_apart(tensor: Tensor, measured: OutputError | None) -> bool:
    limit = LARGE_ERROR_FACTOR * tensor.limit.l2 if tensor.limit else 0
    error = tensor.error if measured is None else measured.error
    return error is None or bool(error > np.clip(limit, *FAR_APART))


def _not_finite(one: GraphResult) -> str | None:
    """Where both sides have them, so that nothing was compared in those elements."""
    output = next(
        (t for t in one.outputs if t.error is not None and t.error < np.inf and _has_nonfinite(t.expected)),
        None,
    )
    if output is None:
        return None
    made = {tensor.name: (node, tensor) for node in one.nodes for tensor in node.outputs}
    made_by, tensor = made.get(output.name, (None, output))
    while made_by and (
        earlier := next(
            (made[n] for n in made_by.inputs if n in made and _has_nonfinite(made[n][1].expected)), None
        )
    ):
        made_by, tensor = earlier
    given = next(
        (
            t
            for t in one.inputs
            if t.name in (made_by.inputs if made_by else [tensor.name]) and _has_nonfinite(t.expected)
        ),
        None,
    )
    origin = (
        f'the input "{given.name}"'
        if given
        else f"{made_by.name} ({made_by.op_type})"
        if made_by
        else "a weight"
    )
    return f'The output "{output.name}" holds NaN or infinity on the reference too, starting at {origin}.'


def _has_nonfinite(values: object) -> bool:
    if isinstance(values, list):
        return any(map(_has_nonfinite, values))
    return isinstance(values, np.ndarray) and is_float(values.dtype.name) and not np.isfinite(values).all()
