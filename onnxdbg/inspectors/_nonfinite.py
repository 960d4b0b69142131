from onnxdbg.records import Step, Tensor


def nonfinite(step: Step, tensor: Tensor) -> str | None:
    """NaN or an infinity is on one side only."""
    if tensor._difference is None or not tensor._difference.nonfinite:
        return None
    return f"NaN or infinity on one side only, in {tensor._difference.nonfinite:,} of the elements."
