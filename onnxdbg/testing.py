"""An assertion for a converter's or a model's own tests."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from onnxdbg.api.diff import diff, is_module
from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.gate.baseline import read_baseline, write_baseline
from onnxdbg.gate.reports import check_share, decide

if TYPE_CHECKING:
    from os import PathLike
    from pathlib import Path

    from onnxdbg.api.report import Report

__all__ = ["assert_matches", "write_accepted"]


def assert_matches(
    model: Any,
    inputs: Any = None,
    target: Any = None,
    *,
    min_coverage: float = 1.0,
    accept: Any = None,
    **options: Any,
) -> Report:
    """Check the dtype, shape and values of every node, and fail with the short report.

    An inconclusive run fails too, unless its only flaw is a coverage below 1 that reaches `min_coverage`.
    `accept` is a file from `write_accepted`, or an earlier report in any form. Its findings and unchecked nodes
    no longer fail unless they get worse, and a finding that has gone gives a warning and a note.
    Other keywords go to `onnxdbg.diff`. The report is returned, or is the `report` of the AssertionError.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    share, baseline = check_share(min_coverage), read_baseline(accept, "diff")
    if target is None and options.get("converted") is None and not is_module(options.get("reference")):
        raise OnnxdbgError(
            "assert_matches needs a target, since the default depends on what is installed and the test could pass "
            'on another converter. Name it, such as assert_matches(model, inputs, "tvm").'
        )
    report = diff(model, inputs, target, **{"progress": False, **options})
    decision = decide(report, baseline, share)
    if decision.status == "match":
        if decision.gone:
            report = replace(report, notes=[*report.notes, *decision.gone])
            warnings.warn(str(decision), stacklevel=2)
        return report
    is_plain = baseline is None and report.status == "diverged"
    error: Any = AssertionError(str(report) if is_plain else f"{report}\n\n{decision}")
    error.report = report
    raise error


def write_accepted(report: Report, path: str | PathLike[str]) -> Path:
    """Write the small file that `accept` takes: the report's findings, unchecked nodes and final errors."""
    return write_baseline(report, path, report.reads)
