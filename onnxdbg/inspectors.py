"""The ways in which two tensors can differ.

An inspector is a function `(Step, Tensor) -> str | None`. A message is a finding, whose kind is the
function's name. Each built-in one is silent about what an earlier one reports.
"""

from onnxdbg.measure.inspectors import dtype, nonfinite, shape, values

__all__ = ["dtype", "nonfinite", "shape", "values"]
