"""Find the node at which a converted ONNX model goes wrong.

Names load on first use, so that importing the package costs nothing and a worker in another
interpreter can import just the parts that it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxdbg.base.version import __version__ as __version__

if TYPE_CHECKING:
    from onnxdbg import inspectors, targets, testing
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
