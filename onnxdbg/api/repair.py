"""`onnxdbg.repair`"""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from onnxdbg.api.diff import BUDGET_SECONDS, diff
from onnxdbg.present.progress import Progress

if TYPE_CHECKING:
    from onnxdbg.repairing.result import Repair


def repair(
    model: Any,
    inputs: Any = None,
    target: Any = None,
    *,
    fix: Iterable[str] = (),
    budget: float | None = BUDGET_SECONDS,
    progress: bool = True,
    **keywords: Any,
) -> Repair:
    """Find the faults of a model on a target, work around each, and check the result.

    It takes the arguments of `diff`, and `budget` is for both steps together. `fix` names the inputs that may be
    frozen at the samples' value, and then removed from the repaired model. Your own model is never changed.
    """
    began = time.monotonic()
    # A terminal keeps the faults that it has listed, and they would look as if they were left.
    shown: Any = progress and Progress(progress, lists_faults=False)
    report = diff(model, inputs, target, budget=budget, progress=shown, **keywords)
    return report.repair(fix=fix, budget=budget and max(budget - (time.monotonic() - began), 0.0))
