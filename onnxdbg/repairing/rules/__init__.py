"""Equivalent forms of nodes. No rule knows a converter: each is chosen by trying it."""

from onnxdbg.repairing.rules import (  # noqa: F401 (importing a module adds its rules to the table)
    bodies,
    elementwise,
    folding,
    fusions,
    indexing,
    layout,
    operands,
    precision,
    products,
    quantized,
    recurrent,
    reductions,
    sampling,
    sequences,
    types,
    windows,
)
from onnxdbg.repairing.rules.table import RULES, Place, Rule

ORDERED = sorted(RULES, key=lambda rule: rule.level)

__all__ = ["ORDERED", "Place", "Rule"]
