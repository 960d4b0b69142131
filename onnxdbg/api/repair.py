"""`onnxdbg.repair`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from onnxdbg.api.diff import diff

if TYPE_CHECKING:
    from onnxdbg.repairing.result import Repair


def repair(model: Any, inputs: Any = None, target: Any = None, **keywords: Any) -> Repair:
    """Find the faults of a model on a target, work around each, and check the result.

    It takes the arguments of `diff`, and is short for `diff(...).repair()`. The model is never changed.
    """
    return diff(model, inputs, target, **keywords).repair()
