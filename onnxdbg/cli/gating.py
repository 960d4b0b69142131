"""--accept, --write-accepted, --min-coverage and --junit."""

from __future__ import annotations

import contextlib
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.writing import check_destination, check_distinct, expand
from onnxdbg.cli import output
from onnxdbg.cli.options import files_read

if TYPE_CHECKING:
    from onnxdbg.api.report import Report
    from onnxdbg.gate.baseline import Baseline
    from onnxdbg.gate.decision import Decision
    from onnxdbg.sweep.result import Sweep

_DESTINATIONS = ("write-accepted", "junit", "html", "save", "reproduce")


def add_gate(parser: ArgumentParser, *, coverage: bool = True) -> None:
    add = parser.add_argument
    either = parser.add_mutually_exclusive_group().add_argument
    either(
        "--accept",
        metavar="PATH",
        help="an accepted file or an earlier result: only what is new or worse fails",
    )
    either(
        "--write-accepted", metavar="PATH", help="accept what this run finds, in a small file for --accept"
    )
    if coverage:
        add(
            "--min-coverage",
            type=float,
            metavar="SHARE",
            help="the share of nodes that must be checked (default: 1)",
        )
    add("--junit", metavar="PATH", help="write the outcome as JUnit XML")


@contextlib.contextmanager
def outdating_junit(arguments: Sequence[str]) -> Iterator[None]:
    """Until this run has written its own, an earlier run's JUnit file says that the gate fails.

    It reads the bare arguments, since these may be what is refused.
    """
    pairs = zip(arguments, [*arguments[1:], ""], strict=True)
    paths = [
        after if a == "--junit" else a.partition("=")[2]
        for a, after in pairs
        if a.partition("=")[0] == "--junit"
    ]
    if not paths or {"-h", "--help"} & set(arguments):
        yield
        return
    from onnxdbg.gate.decision import Check, Decision, write_junit

    def fail(message: str) -> None:
        for path in paths:
            with contextlib.suppress(
                OnnxdbgError, OSError
            ):  # any other kind of file is refused later, with why
                if expand(path).is_file() and expand(path).stat().st_size:
                    write_junit(
                        Decision([Check("onnxdbg", "gate", "the run", "inconclusive", message)]), path
                    )

    fail("The run did not finish. Its standard error says why.")
    try:
        yield
    except OnnxdbgError as error:
        fail(f"The run was refused: {error}")
        raise


class Gate:
    """Make it before the long work: it checks every destination, and reads the accepted result of `command`."""

    def __init__(self, options: Namespace, command: str) -> None:
        output.check_files(options)
        self._options, self._command = options, command
        self._baseline: Baseline | None = None
        self._min_coverage, share = 1.0, getattr(options, "min_coverage", None)
        self._is_asked_for = any(each is not None for each in (options.accept, options.write_accepted, share))
        if self._is_asked_for:  # these import onnx, which a plain run does while its workers load
            from onnxdbg.gate.baseline import ACCEPTED, read_baseline
            from onnxdbg.gate.reports import check_share

            if options.write_accepted:
                check_distinct({f"--{n}": getattr(options, n.replace("-", "_"), None) for n in _DESTINATIONS})
                check_destination(options.write_accepted, ACCEPTED, files_read(options))
            self._baseline = read_baseline(options.accept, command)
            self._min_coverage = 1.0 if share is None else check_share(share)
        is_named = getattr(options, "target", True) or getattr(
            options, "converted", None
        )  # `show` runs nothing
        if (self._is_asked_for or options.junit is not None) and not is_named:
            raise OnnxdbgError(
                "A gate needs --target, since the default depends on what is installed and the gate could pass on "
                "another converter. Add it, such as --target tvm. `onnxdbg targets` lists the names."
            )

    def finish(self, report: Report) -> int:
        """Print the report and the decision, and write the files. Returns the exit status."""
        from onnxdbg.gate.reports import decide

        return self._finish(report, decide(report, self._accepted(report), self._min_coverage))

    def finish_sweep(self, sweep: Sweep) -> int:
        from onnxdbg.sweep.gate import decide

        return self._finish(sweep, decide(sweep, self._accepted(sweep)))

    def _accepted(self, result: Any) -> Baseline | None:
        """With --write-accepted the run is judged against itself, which shows what no file can excuse."""
        from onnxdbg.gate.baseline import read_baseline

        return read_baseline(result, self._command) if self._options.write_accepted else self._baseline

    def _finish(self, result: Any, decision: Decision) -> int:
        from onnxdbg.gate.baseline import write_baseline
        from onnxdbg.gate.decision import write_junit

        options = self._options
        output.print_result(result, options)
        if self._is_asked_for and options.json:
            print(decision, file=sys.stderr)
        elif self._is_asked_for:
            output.print_text(f"\n{decision}")
        files = ((write_junit, decision, options.junit), (write_baseline, result, options.write_accepted))
        writers = [partial(write, what, path, files_read(options)) for write, what, path in files if path]
        output.write_each(*writers, partial(output.write_files, result, options))
        return output.EXIT_STATUS[decision.status]
