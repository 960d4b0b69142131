"""What a report must keep of its `diff` so that it can be repaired."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxdbg.base.records import Result
from onnxdbg.base.status import KINDS
from onnxdbg.search.comparison import Comparison, Loaded


@dataclass(frozen=True)
class Request:
    """The comparison that each check runs again, and its model and samples."""

    comparison: Comparison
    loaded: Loaded

    def with_budget(self, budget: float) -> Request:
        return replace(self, comparison=replace(self.comparison, budget=budget))

    def may_help(self, report: Result) -> bool:
        """A user's inspector does not count, since only it could tell whether its finding is cured."""
        faults = any(one.kind in KINDS for one in report.findings) or any(s.fallback for s in report.steps)
        return faults and not self.comparison.target.whole_model_only
