from onnxdbg.records import Step, Tensor


def values(step: Step, tensor: Tensor) -> str | None:
    """Integers, booleans or strings differ at all, or floats by more than the limit."""
    difference, limit = tensor._difference, tensor._limit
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
