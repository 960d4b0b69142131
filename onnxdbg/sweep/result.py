"""What `conformance` and `probe` return."""

from __future__ import annotations

import difflib
from typing import Any

from onnxdbg.base.errors import NotFoundError, OnnxdbgError
from onnxdbg.present.data import FORMAT, plain
from onnxdbg.sweep.cases import Column, SweepCase, SweepRecord, changes_between
from onnxdbg.sweep.views import summary, table


class Sweep(SweepRecord):
    """Print it, leave it last in a notebook cell for a table of operators by targets, or call `explore()`."""

    @property
    def status(self) -> str:
        """As for a report. Skipped cases do not count, but a sweep that compared nothing is no match."""
        statuses = {case.status for case in self.cases} - {"skipped"}
        if "diverged" in statuses:
            return "diverged"
        return "match" if statuses == {"match"} and not self.unprobed else "inconclusive"

    @property
    def ok(self) -> bool:
        return self.status == "match"

    def case(self, name: str, target: int | str | None = None) -> SweepCase:
        """`target` is a position in `targets` or a label, and is needed only where there are several."""
        if target is None and len(self.targets) > 1:
            raise OnnxdbgError(f"Say which target: {self._choices()}.")
        column = self._column(target or 0)
        own = {case.name: case for case in self.cases_on(column)}
        if name not in own:
            close = difflib.get_close_matches(str(name), own, n=3)
            hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise NotFoundError(f"The sweep has no case named {name!r} on {column.label}.{hint}")
        return own[name]

    def changes(self, before: int | str = 0, after: int | str = -1) -> dict[str, list[str]]:
        """Names of the cases that `after` has "fixed" or "broken", or fails in another way ("changed")."""
        return changes_between(self.cases_on(self._column(before)), self.cases_on(self._column(after)))

    def to_dict(self) -> dict[str, Any]:
        """Everything but the reports, as strict JSON data."""
        data = {
            "format": FORMAT,
            "status": self.status,
            "notes": list(self.notes),
            "cases": [{**plain(case), "outcome": case.outcome} for case in self.cases],
        }
        if self.faults is not None:
            data["faults"] = [
                {**plain(fault), "example": fault.example.name, "target": plain(fault.example.target)}
                for fault in self.faults
            ]
        return data

    def explore(self) -> Any:
        """A widget with the table, in which a cell opens its cases in the report explorer."""
        from onnxdbg.sweep.widget import SweepExplorer

        return SweepExplorer(self)

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        return table(self)

    def _column(self, target: int | str) -> Column:
        if isinstance(target, int) and -len(self.targets) <= target < len(self.targets):
            return self.targets[target]
        named = [column for column in self.targets if target in (column.label, column.name)]
        if len(named) != 1:
            raise NotFoundError(f"{target!r} does not name one target of the sweep. Give {self._choices()}.")
        return named[0]

    def _choices(self) -> str:
        return " or ".join(f"{at} for {column.label}" for at, column in enumerate(self.targets))
