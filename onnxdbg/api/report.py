"""The report that `diff` returns: its data, and the ways to look at it."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from onnxdbg.base.errors import NotFoundError, OnnxdbgError
from onnxdbg.base.records import Finding, Result, Step, Tensor
from onnxdbg.present.data import to_dict
from onnxdbg.present.text import summary

if TYPE_CHECKING:
    from onnxdbg.repairing.request import Request
    from onnxdbg.repairing.result import Repair

T = TypeVar("T")


class Report(Result):
    """The outcome of `diff`. Print it, leave it last in a notebook cell, or call `explore()`."""

    _request: Request | None = None  # only on a report that `diff` has just made
    _is_live = False  # rather than loaded
    _resume: Callable[[float], Report] | None = None  # only where the budget ran out

    @classmethod
    def _of(cls, result: Result) -> Report:
        from onnxdbg.graph.source import add_sources

        add_sources(result)
        report = cls(**vars(result))
        # Without the findings, so that no cycle delays the removal of the report's files.
        about = Result(**{**vars(result), "findings": []})
        for finding in report.findings:
            finding._write_case = partial(_write_case, about)
        return report

    def step(self, node_name: str) -> Step:
        """The step of that node."""
        return _look_up(self._steps_by_name, node_name, "node")

    def tensor(self, name: str) -> Tensor:
        """A node's output, one of the model's inputs or, in a trace, a weight."""
        return _look_up(self._tensors_by_name, name, "tensor")

    def exclusions(self, count: int | None = None) -> list[str]:
        """Nodes of the `count` costliest sites of a lossy rewrite, for `nodes_to_exclude` or `node_block_list`."""
        from onnxdbg.search.rewrite import exclusions

        return exclusions(self.sites[:count], self._converted_graph)

    def resume(self, budget: float | None = 1200.0) -> Report:
        """Go on where the budget ran out, for `budget` more seconds. A finished report is returned as it is."""
        from onnxdbg.api.diff import checked_budget

        if not self._is_live:
            raise OnnxdbgError("A loaded report cannot be resumed, since it holds no model. Run diff again.")
        seconds = checked_budget(budget)
        return self._resume(seconds) if self._resume else self

    def repair(self, *, progress: bool | None = None) -> Repair:
        """Work around each fault, and check the result. `progress` is as in the `diff`, unless it is given."""
        from onnxdbg.repairing.loop import repair

        return repair(self, progress)

    @property
    def _repairable(self) -> bool:
        """Whether `repair()` may help."""
        return self._request is not None and self._request.may_help(self)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the arrays, as strict JSON data."""
        return to_dict(self)

    def explore(self) -> Any:
        """A widget that steps through the graph, opened on the first divergence."""
        from onnxdbg.present.ui import explore

        return explore(self)

    def graph(self) -> Any:
        """A widget that shows the graph in Netron, coloured by verdict."""
        from onnxdbg.present.ui import graph

        return graph(self)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write one offline page with the summary, the steps and the graph."""
        from onnxdbg.present.ui.page import write_page

        return write_page(self, Path(path))

    def save(self, path: str | os.PathLike[str], tensors: str = "findings") -> Path:
        """Write one file for `onnxdbg.load`, with the tensors around "findings", "all" of them, or "none"."""
        from onnxdbg.present.saved import save

        return save(self, Path(path), tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        # The tensors lie in a folder that goes with this process, so a pickle holds the saved report.
        from onnxdbg.present.saved import pack

        return _unpickle, (pack(self),)

    def __copy__(self) -> Report:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        from onnxdbg.present.html import summary_html

        return summary_html(self)

    @cached_property
    def _steps_by_name(self) -> dict[str, Step]:
        return {step.node: step for step in self.steps}

    @cached_property
    def _tensors_by_name(self) -> dict[str, Tensor]:
        produced = [tensor for step in self.steps for tensor in step.outputs]
        operands = [tensor for step in self.steps for tensor in step._operands]
        return {tensor.name: tensor for tensor in (*operands, *self.outputs, *self._inputs, *produced)}


def load(path: str | os.PathLike[str]) -> Report:
    """Open a report that `Report.save` wrote. It needs neither the model nor the converter."""
    from onnxdbg.present.saved import load as load_result

    return Report._of(load_result(Path(path)))


def _unpickle(data: bytes) -> Report:
    from onnxdbg.present.saved import unpack

    return Report._of(unpack(data))


def _write_case(about: Result, finding: Finding, folder: Path) -> Path:
    from onnxdbg.present.reproduce import write_case

    return write_case(about, finding, folder)


def _look_up(table: Mapping[str, T], name: str, noun: str) -> T:
    if name in table:
        return table[name]
    close = difflib.get_close_matches(str(name), table, n=3)
    hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise NotFoundError(f"The report has no {noun} named {name!r}.{hint}")
