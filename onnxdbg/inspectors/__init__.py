"""The ways in which two tensors can differ.

An inspector is a function `(Step, Tensor) -> str | None`. A message is a finding, whose kind is the
function's name. Each built-in one is silent about what an earlier one reports.
"""

from onnxdbg.inspectors._dtype import dtype
from onnxdbg.inspectors._nonfinite import nonfinite
from onnxdbg.inspectors._shape import shape
from onnxdbg.inspectors._values import values

__all__ = ["dtype", "nonfinite", "shape", "values"]
