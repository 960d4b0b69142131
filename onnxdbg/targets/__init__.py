"""The converters that a model can be run on, and the base for one's own.

The lower-case name of each converter is short for its default.
"""

from onnxdbg.targets.command import Command
from onnxdbg.targets.evaluator import Evaluator
from onnxdbg.targets.iree import IREE
from onnxdbg.targets.litert import LiteRT
from onnxdbg.targets.mnn import MNN
from onnxdbg.targets.ncnn import NCNN
from onnxdbg.targets.opencv import OpenCV
from onnxdbg.targets.openvino import OpenVINO
from onnxdbg.targets.ort import ORT
from onnxdbg.targets.ort.qnn import QNN
from onnxdbg.targets.recorded import Recorded
from onnxdbg.targets.tract import Tract
from onnxdbg.targets.tvm import TVM
from onnxdbg.targets.tvm.relay import Relay
from onnxdbg.targets.web import Web
from onnxdbg.worker.execution import Job
from onnxdbg.worker.target import Target

__all__ = [
    "IREE",
    "MNN",
    "NCNN",
    "ORT",
    "QNN",
    "TVM",
    "Command",
    "Evaluator",
    "Job",
    "LiteRT",
    "OpenCV",
    "OpenVINO",
    "Recorded",
    "Relay",
    "Target",
    "Tract",
    "Web",
]
