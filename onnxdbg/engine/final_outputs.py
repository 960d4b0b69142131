"""What a report without findings must say first: that the final outputs are far apart, or not finite."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxdbg.base.records import Tensor
from onnxdbg.base.thresholds import FAR_APART, LARGE_ERROR_FACTOR
from onnxdbg.engine.results import GraphResult
from onnxdbg.measure.compare import mismatch
from onnxdbg.measure.precision import is_float


def outputs_warning(each: Sequence[GraphResult]) -> str:
    """For the first sample that needs one."""
    for sample, one in enumerate(each):
        far = one.outputs_note if any(map(_is_far_apart, one.outputs)) else None
        if text := " ".join(filter(None, [far, _not_finite(one)])):
            return f"On sample {sample}: {text}" if sample else text
    return ""


def describe_distance(outputs: Sequence[Tensor]) -> str:
    """Such as `The output "y" differs by 0.3 (relative L2).`, for the worst one."""
    worst = max(outputs, key=lambda tensor: np.inf if tensor.error is None else tensor.error)
    if worst.error is not None and np.isfinite(worst.error):
        return f'The output "{worst.name}" differs by {worst.error:.2g} (relative L2).'
    found = mismatch(worst)
    return f'The output "{worst.name}" differs. {found.message if found else ""}'.strip()


def _is_far_apart(tensor: Tensor) -> bool:
    limit = LARGE_ERROR_FACTOR * tensor.limit.l2 if tensor.limit else 0
    return tensor.error is None or tensor.error > np.clip(limit, *FAR_APART)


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
