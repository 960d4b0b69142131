"""The converters that a model can be run on. The lower-case name of each is short for its default."""

from onnxdbg.targets._evaluator import Evaluator
from onnxdbg.targets._openvino import OpenVINO
from onnxdbg.targets._ort import ORT
from onnxdbg.targets._qnn import QNN
from onnxdbg.targets._relay import Relay
from onnxdbg.targets._tvm import TVM

__all__ = ["ORT", "QNN", "TVM", "Evaluator", "OpenVINO", "Relay"]
