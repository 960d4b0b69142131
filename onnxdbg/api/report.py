"""The report that `diff` returns: its data, and the ways to look at it."""

from __future__ import annotations

import difflib
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeVar

from onnxdbg.base.errors import NotFoundError, OnnxdbgError, checked_amount
from onnxdbg.base.records import Result, Step, Tensor, saved_as
from onnxdbg.base.writing import file_path
from onnxdbg.present.data import to_dict
from onnxdbg.present.progress import Progress
from onnxdbg.present.text import summary

if TYPE_CHECKING:
    from onnxdbg.present.ui.repairs import RepairSummary
    from onnxdbg.repairing.request import Request
    from onnxdbg.repairing.result import Repair
    from onnxdbg.search.comparison import Compared

T = TypeVar("T")


@dataclass(frozen=True)
class Live:
    """What a report keeps of its comparison, to resume it or repair the model. A loaded report has none."""

    compared: Compared
    request: Request | None  # None where there is nothing to repair
    progress: bool


@dataclass(frozen=True, eq=False, repr=False)
class Report(Result):
    """The outcome of `diff`. Print it, leave it last in a notebook cell, or call `explore()`."""

    live: Live | None = field(default=None, metadata=saved_as(None))
    # Where this is the check of a repair.
    repair_summary: RepairSummary | None = field(default=None, metadata=saved_as(None))

    @classmethod
    def of(cls, result: Result, live: Live | None = None) -> Report:
        """The result, with findings that can write their reproducers."""
        from onnxdbg.present.reproduce import CaseWriter

        write_case = CaseWriter(result)
        findings = [replace(finding, write_case=write_case) for finding in result.findings]
        return cls(**{**vars(result), "findings": findings, "live": live})

    def step(self, node_name: str) -> Step:
        """The step of that node."""
        return _look_up(self._steps_by_name, node_name, "node")

    def tensor(self, name: str) -> Tensor:
        """A node's output, one of the model's inputs or, in a trace, a weight."""
        return _look_up(self._tensors_by_name, name, "tensor")

    def exclusions(self, count: int | None = None) -> list[str]:
        """Nodes of the `count` costliest sites of a lossy rewrite, for `nodes_to_exclude` or `node_block_list`."""
        from onnxdbg.search.rewrite import exclusions

        return exclusions(self.sites[:count], self.converted_graph)

    def at_call(self, call: int, *, progress: bool | None = None) -> Report:
        """A report of that one call of the loop, run again on the reference's state, with its steps and tensors."""
        from onnxdbg.search.comparison import compare_call

        if not self.calls:
            raise OnnxdbgError("This report has no calls. Give diff feedback= to run the model in a loop.")
        if isinstance(call, bool) or not isinstance(call, Integral) or not 0 <= call < len(self.calls):
            raise NotFoundError(f"The report has the calls 0 to {len(self.calls) - 1}, and no call {call!r}.")
        if self.live is None:
            raise OnnxdbgError(
                "A loaded report cannot run a call again, since it holds no model. Run diff again."
            )
        with Progress(self.live.progress if progress is None else progress) as bar:
            compared = compare_call(self.live.compared, int(call), bar.show)
        return Report.of(compared.result, Live(compared, None, False))

    def resume(self, budget: float | None = 1200.0) -> Report:
        """Go on where the budget ran out, for `budget` more seconds. A finished report is returned as it is."""
        if self.live is None:
            raise OnnxdbgError("A loaded report cannot be resumed, since it holds no model. Run diff again.")
        seconds = math.inf if budget is None else checked_amount("budget", budget)
        if self.live.compared.resume is None:
            return self
        with Progress(self.live.progress) as bar:
            compared = self.live.compared.resume(seconds, bar.show, bar.found)
        request = self.live.request and self.live.request.with_budget(seconds)
        return Report.of(compared.result, Live(compared, request, self.live.progress))

    def repair(
        self,
        *,
        fix: Iterable[str] = (),
        max_error: float | EllipsisType | None = ...,
        budget: float | EllipsisType | None = ...,
        progress: bool | None = None,
    ) -> Repair:
        """Work around each fault, and check the result.

        `fix` names the inputs that may be frozen at the samples' value. The others are as in the `diff` unless they
        are given, and `budget` starts anew.
        """
        from onnxdbg.repairing.display import with_summary
        from onnxdbg.repairing.loop import repair

        live = self.live
        if live is None or live.request is None:
            raise OnnxdbgError(
                "This report cannot be repaired. That takes the weights, a target that converts, and an ONNX model "
                "that is taken to be right. Call onnxdbg.repair(model, inputs, target) with the .onnx file."
            )

        def as_report(check: Compared) -> Report:
            return self if check is live.compared else Report.of(check.result, Live(check, None, False))

        request, first = live.request, live.compared
        if not isinstance(budget, EllipsisType):
            request = request.with_budget(math.inf if budget is None else checked_amount("budget", budget))
        request = request.started(fix)
        with Progress(live.progress if progress is None else progress) as bar:
            if not isinstance(max_error, EllipsisType):
                request = request.with_limit(
                    None if max_error is None else checked_amount("max_error", max_error)
                )
                first = request.compare(bar.show)
            return with_summary(repair(request, first, bar.show, as_report), first.result)

    @property
    def resumable(self) -> bool:
        """Whether `resume()` has anything left to do."""
        return bool(self.live and self.live.compared.resume)

    @property
    def repairable(self) -> bool:
        """Whether `repair()` may help."""
        return bool(self.live and self.live.request and self.live.request.may_help(self))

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

        return write_page(self, file_path(path))

    def save(
        self, path: str | os.PathLike[str], tensors: str = "findings", *, allow_large: bool = False
    ) -> Path:
        """Write one file for `onnxdbg.load`, with the tensors around "findings", "all" of them, or "none".

        A minimal case that is large, or most of the model, is left out without `allow_large`.
        """
        from onnxdbg.present.saved import save

        return save(self, file_path(path), tensors, allow_large)

    def __reduce__(self) -> tuple[Any, ...]:
        # The tensors lie in a folder that goes with this process, so a pickle holds the saved report.
        from onnxdbg.present.saved import pack

        return _unpickle, (pack(self),)

    def __copy__(self) -> Report:
        return replace(self)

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
        operands = [tensor for step in self.steps for tensor in step.operands]
        return {tensor.name: tensor for tensor in (*operands, *self.outputs, *self.inputs, *produced)}


def load(path: str | os.PathLike[str]) -> Report:
    """Open a report that `Report.save` wrote. It needs neither the model nor the converter."""
    from onnxdbg.graph.source import with_sources
    from onnxdbg.present.saved import load as load_result

    return Report.of(with_sources(load_result(Path(path))))


def _unpickle(data: bytes) -> Report:
    from onnxdbg.present.saved import unpack

    return Report.of(unpack(data))


def _look_up(table: Mapping[str, T], name: str, noun: str) -> T:
    if name in table:
        return table[name]
    close = difflib.get_close_matches(str(name), table, n=3)
    hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise NotFoundError(f"The report has no {noun} named {name!r}.{hint}")
