"""The converters that a model can be run on, and the base for one's own.

The lower-case name of each converter is short for its default.
"""

from onnxdbg.runner.job import Job
from onnxdbg.runner.target import Target
from onnxdbg.targets._command import Command
from onnxdbg.targets._evaluator import Evaluator
from onnxdbg.targets._iree import IREE
from onnxdbg.targets._mnn import MNN
from onnxdbg.targets._opencv import OpenCV
from onnxdbg.targets._openvino import OpenVINO
from onnxdbg.targets._ort import ORT
from onnxdbg.targets._qnn import QNN
from onnxdbg.targets._recorded import Recorded
from onnxdbg.targets._relay import Relay
from onnxdbg.targets._tract import Tract
from onnxdbg.targets._tvm import TVM

__all__ = [
    "IREE",
    "MNN",
    "ORT",
    "QNN",
    "TVM",
    "Command",
    "Evaluator",
    "Job",
    "OpenCV",
    "OpenVINO",
    "Recorded",
    "Relay",
    "Target",
    "Tract",
]
