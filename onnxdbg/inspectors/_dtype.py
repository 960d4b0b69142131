from onnxdbg.records import Step, Tensor


def dtype(step: Step, tensor: Tensor) -> str | None:
    """The element types differ."""
    if None in (tensor.expected_dtype, tensor.actual_dtype) or tensor.expected_dtype == tensor.actual_dtype:
        return None
    return f"Expected {tensor.expected_dtype}, got {tensor.actual_dtype}."
