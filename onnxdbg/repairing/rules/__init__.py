"""Equivalent forms of nodes. No rule knows a converter: each is chosen by trying it."""

from onnxdbg.repairing.builder import Place
from onnxdbg.repairing.rules.table import ORDERED, Level, Rule

__all__ = ["ORDERED", "Level", "Place", "Rule"]
