from onnxdbg.records import Step, Tensor


def shape(step: Step, tensor: Tensor) -> str | None:
    """The shapes differ. They are never broadcast."""
    if tensor.expected_shape is None or tensor.actual_shape is None:
        return None
    if tensor.expected_shape != tensor.actual_shape:
        return f"Expected shape {list(tensor.expected_shape)}, got {list(tensor.actual_shape)}."
    if tensor._difference is None and str(tensor.actual_dtype).startswith("sequence"):
        for at, (expected, actual) in enumerate(
            zip(tensor.expected or (), tensor.actual or (), strict=False)
        ):
            if expected.shape != actual.shape:
                return f"Expected item {at} to have shape {list(expected.shape)}, got {list(actual.shape)}."
    return None
