"""The `onnxdbg` command. Nothing heavy is imported until its arguments are parsed.

Each subcommand is in a module of this package with `add_parser(commands)`, and is listed in `COMMANDS`. It builds
its parser from `options`, and prints and writes its result through `output`.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Sequence
from importlib import import_module

from onnxdbg import __version__
from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.interrupts import endings_as_interrupts
from onnxdbg.cli.gating import outdating_junit

COMMANDS = ("reports", "repair", "tables", "targets")
REFUSED = 2
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with endings_as_interrupts(), outdating_junit(arguments):
            options = _parser().parse_args(arguments)
            return options.run(options)
    except OnnxdbgError as error:
        print(f"onnxdbg: {error}", file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):  # the terminal may be gone
            print("onnxdbg: interrupted", file=sys.stderr)
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onnxdbg",
        description="Find the node at which a converted ONNX model goes wrong.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"onnxdbg {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        import_module(f"onnxdbg.cli.{name}").add_parser(commands)
    return parser
