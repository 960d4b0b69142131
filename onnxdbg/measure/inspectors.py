"""The built-in inspectors: the ways in which two tensors can differ."""

from onnxdbg.base.records import Step, Tensor


def dtype(step: Step, tensor: Tensor) -> str | None:
    """The element types differ."""
    if None in (tensor.expected_dtype, tensor.actual_dtype) or tensor.expected_dtype == tensor.actual_dtype:
        return None
    return f"Expected {tensor.expected_dtype}, got {tensor.actual_dtype}."


def shape(step: Step, tensor: Tensor) -> str | None:
    """The shapes differ. They are never broadcast."""
    if tensor.expected_shape is None or tensor.actual_shape is None:
        return None
    if tensor.expected_shape != tensor.actual_shape:
        return f"Expected shape {list(tensor.expected_shape)}, got {list(tensor.actual_shape)}."
    if tensor.difference is None and str(tensor.actual_dtype).startswith("sequence"):
        for at, (expected, actual) in enumerate(
            zip(tensor.expected or (), tensor.actual or (), strict=False)
        ):
            if expected.shape != actual.shape:
                return f"Expected item {at} to have shape {list(expected.shape)}, got {list(actual.shape)}."
    return None


def nonfinite(step: Step, tensor: Tensor) -> str | None:
    """NaN or an infinity is on one side only."""
    if tensor.difference is None or not tensor.difference.nonfinite:
        return None
    return f"NaN or infinity on one side only, in {tensor.difference.nonfinite:,} of the elements."


def values(step: Step, tensor: Tensor) -> str | None:
    """Integers, booleans or strings differ at all, or floats by more than the limit."""
    difference, limit = tensor.difference, tensor.limit
    if difference is None or limit is None:
        return None
    if difference.unequal:
        return f"Wrong values in {difference.unequal:,} of the elements."
    if difference.l2 > limit.l2:
        return f"Relative L2 error {difference.l2:.3g}, over the limit of {limit.l2:.3g}."
    if difference.peak > limit.peak:
        return (
            f"The largest difference is {difference.peak:.3g} of the largest value, "
            f"over the limit of {limit.peak:.3g}."
        )
    return None
