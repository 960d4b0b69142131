"""The converters that a model can be run on, and the base for one's own.

The lower-case name of each converter is short for its default.
"""

from onnxdbg.runner.job import Job
from onnxdbg.runner.target import Target
from onnxdbg.targets._evaluator import Evaluator
from onnxdbg.targets._openvino import OpenVINO
from onnxdbg.targets._ort import ORT
from onnxdbg.targets._qnn import QNN
from onnxdbg.targets._relay import Relay
from onnxdbg.targets._tvm import TVM

__all__ = ["ORT", "QNN", "TVM", "Evaluator", "Job", "OpenVINO", "Relay", "Target"]
