"""--accept, --min-coverage and --junit."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxdbg.cli import output
from onnxdbg.cli.options import files_read

if TYPE_CHECKING:
    from onnxdbg.api.report import Report
    from onnxdbg.gate.decision import Decision
    from onnxdbg.sweep.result import Sweep


def add_gate(parser: ArgumentParser, *, coverage: bool = True) -> None:
    add = parser.add_argument
    add(
        "--accept",
        metavar="PATH",
        help="an earlier result, such as --json printed: only what is new then fails",
    )
    if coverage:
        add(
            "--min-coverage",
            type=float,
            metavar="SHARE",
            help="the share of nodes that must be checked (default: 1)",
        )
    add("--junit", metavar="PATH", help="write the outcome as JUnit XML")


class Gate:
    """Make it before the long work: it checks every destination, and reads the accepted result of `command`."""

    def __init__(self, options: Namespace, command: str) -> None:
        from onnxdbg.gate.baseline import read_baseline
        from onnxdbg.gate.reports import check_share

        output.check_files(options)
        self._options = options
        self._baseline = read_baseline(options.accept, command)
        share = getattr(options, "min_coverage", None)
        self._min_coverage = 1.0 if share is None else check_share(share)
        self._is_asked_for = options.accept is not None or share is not None

    def finish(self, report: Report) -> int:
        """Print the report and the decision, and write the files. Returns the exit status."""
        from onnxdbg.gate.reports import decide

        return self._finish(report, decide(report, self._baseline, self._min_coverage))

    def finish_sweep(self, sweep: Sweep) -> int:
        from onnxdbg.sweep.gate import decide

        return self._finish(sweep, decide(sweep, self._baseline))

    def _finish(self, result: Any, decision: Decision) -> int:
        from onnxdbg.gate.junit import write_junit

        options = self._options
        output.print_result(result, options)
        if self._is_asked_for and options.json:
            print(decision, file=sys.stderr)
        elif self._is_asked_for:
            output.print_text(f"\n{decision}")
        junit = [partial(write_junit, decision, options.junit, files_read(options))] if options.junit else []
        output.write_each(*junit, partial(output.write_files, result, options))
        return output.EXIT_STATUS[decision.status]
