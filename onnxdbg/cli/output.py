"""Printing a result, and writing the files that its options ask for."""

from __future__ import annotations

import contextlib
import io
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.writing import JUNIT, PAGE, SAVED_REPORT, Written, check_destination, check_distinct, expand
from onnxdbg.cli.options import files_read

if TYPE_CHECKING:
    from onnxdbg.api.report import Report

EXIT_STATUS = {"match": 0, "diverged": 1, "inconclusive": 3}
FILE_KINDS = {"html": PAGE, "save": SAVED_REPORT, "junit": JUNIT}


def add_files(parser: ArgumentParser, *, save: bool = True, reproduce: bool = True) -> None:
    parser.add_argument("--html", metavar="PATH", help="write the report as one offline page")
    if save:
        parser.add_argument(
            "--save", metavar="PATH", help="write the report for onnxdbg.load and onnxdbg show"
        )
    if reproduce:
        parser.add_argument(
            "--reproduce", metavar="FOLDER", help="write a minimal case of each distinct fault"
        )
    if save or reproduce:
        parser.add_argument(
            "--allow-large",
            action="store_true",
            help="write a minimal case even if it is large or most of the model",
        )


def check_files(options: Namespace) -> None:
    """Call it before the long work. It covers whichever of these options the subcommand has."""
    paths = {name: getattr(options, name, None) for name in (*FILE_KINDS, "reproduce", "output")}
    check_distinct({f"--{name}": path for name, path in paths.items()})
    reads = files_read(options)
    for name, kind in FILE_KINDS.items():
        path = paths[name]
        if path and not check_destination(path, kind, reads).absolute().parent.is_dir():
            raise OnnxdbgError(f"Cannot write {path}: it must name a file in a folder that exists.")
    if folder := paths["reproduce"]:
        from onnxdbg.present.reproduce.folder import check_folder

        check_folder(expand(folder), reads, [expand(paths[name] or "") for name in FILE_KINDS if paths[name]])


def finish(report: Report, options: Namespace) -> int:
    """Print the report and write its files. Returns the exit status."""
    print_result(report, options)
    write_files(report, options)
    return EXIT_STATUS[report.status]


def write_files(report: Report, options: Namespace) -> None:
    """Call it once the result is printed. A file that is refused costs none of the others."""
    from onnxdbg.present.text import printable

    def reproduce(folder: str) -> None:
        from onnxdbg.present.reproduce import write_cases

        for line in write_cases(report, expand(folder), options.allow_large):
            print(f"onnxdbg: {printable(line)}", file=sys.stderr)

    writers: list[Callable[[], Any]] = []
    if path := getattr(options, "save", None):
        writers.append(partial(report.save, path, allow_large=options.allow_large))
    if path := getattr(options, "html", None):
        writers.append(partial(report.to_html, path))
    if path := getattr(options, "reproduce", None):
        writers.append(partial(reproduce, path))
    write_each(*writers)


def write_each(*writers: Callable[[], Any]) -> None:
    """A writer that returns its path is heard on standard error."""
    refusals = []
    for write in writers:
        try:
            if isinstance(path := write(), Written):
                print(f"onnxdbg: {path.description}", file=sys.stderr)
        except OnnxdbgError as error:
            refusals.append(str(error))
    if refusals:
        raise OnnxdbgError("\n".join(refusals))


def print_result(result: Any, options: Namespace) -> None:
    """Anything that has `to_dict()` and a text."""
    from onnxdbg.base.records import Result
    from onnxdbg.present.text import summary

    if options.json:
        print_text(json.dumps(result.to_dict(), allow_nan=False))
    else:
        print_text(summary(result, shell=True) if isinstance(result, Result) else str(result))


def print_text(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a node's name may not fit the console's encoding
    with contextlib.suppress(BrokenPipeError):
        print(text, flush=True)
