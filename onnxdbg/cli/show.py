"""`onnxdbg show`"""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import onnxdbg
from onnxdbg.cli import gating, options, output


def add_parser(commands: Any) -> None:
    parser = options.add_command(
        commands, "show", "print a saved report, without the model or the converter", run
    )
    parser.add_argument("report", metavar="PATH", help="a file from --save or report.save()")
    output.add_files(parser, save=False)
    gating.add_gate(parser)


def run(arguments: Namespace) -> int:
    gate = gating.Gate(arguments, "diff")
    return gate.finish(onnxdbg.load(arguments.report))
