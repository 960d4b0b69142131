"""Many small comparisons at once: ONNX's node tests, and generated variations of an operator."""

from onnxdbg.sweep._conformance import conformance
from onnxdbg.sweep._probe import probe

__all__ = ["conformance", "probe"]
