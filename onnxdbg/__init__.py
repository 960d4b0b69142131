"""Find the node at which a converted ONNX model goes wrong.

Names load on first use, so that importing the package costs nothing and a worker in another
interpreter can import just the parts that it needs.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from onnxdbg.base.version import __version__ as __version__

if TYPE_CHECKING:
    from onnxdbg import inspectors, targets, testing
    from onnxdbg.api.compare import compare
    from onnxdbg.api.diff import diff, trace
    from onnxdbg.api.repair import repair
    from onnxdbg.api.report import Report, load
    from onnxdbg.base.errors import OnnxdbgError
    from onnxdbg.base.records import Finding, Step, Tensor
    from onnxdbg.repairing.result import Repair
    from onnxdbg.sweep import conformance, probe
    from onnxdbg.worker.environments import env

__all__ = [
    "Finding",
    "OnnxdbgError",
    "Repair",
    "Report",
    "Step",
    "Tensor",
    "compare",
    "conformance",
    "diff",
    "env",
    "inspectors",
    "load",
    "probe",
    "repair",
    "targets",
    "testing",
    "trace",
]

_HOMES = {
    "Finding": "base.records",
    "OnnxdbgError": "base.errors",
    "Repair": "repairing.result",
    "Report": "api.report",
    "Step": "base.records",
    "Tensor": "base.records",
    "compare": "api.compare",
    "conformance": "sweep",
    "diff": "api.diff",
    "env": "worker.environments",
    "load": "api.report",
    "probe": "sweep",
    "trace": "api.diff",
    "repair": "api.repair",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'onnxdbg' has no attribute {name!r}")
    from onnxdbg.base.interrupts import uninterrupted

    with uninterrupted():
        module = import_module(f"onnxdbg.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _pickled_name(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return __getattr__(name) if name in __all__ else getattr(__getattr__("targets"), name)


# A reproducer that release 0.1 wrote may hold a pickle, which names public classes by that release's modules.
for _module in """errors runner runner.job runner.target targets._command targets._evaluator targets._iree
    targets._mnn targets._opencv targets._openvino targets._ort targets._qnn targets._relay targets._tract
    targets._tvm""".split():
    sys.modules[f"onnxdbg.{_module}"] = ModuleType(f"onnxdbg.{_module}")
    vars(sys.modules[f"onnxdbg.{_module}"])["__getattr__"] = _pickled_name
