"""`onnxdbg trace`"""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import onnxdbg
from onnxdbg.cli import options, output

STATUSES = "Exit status: 0 no fault, 1 a node fails or makes NaN or infinity, 2 refused, 3 inconclusive."


def add_parser(commands: Any) -> None:
    summary = "run one model, and find the node that fails or first makes NaN or infinity"
    parser = options.add_command(commands, "trace", summary, run, STATUSES)
    options.add_model(parser)
    options.add_inputs(parser)
    options.add_target(parser, default="the reference, unoptimised ort")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for one run (default: 300)")
    output.add_files(parser, reproduce=False)


def run(arguments: Namespace) -> int:
    output.check_files(arguments)
    keywords = options.given(**options.input_keywords(arguments), timeout=arguments.timeout)
    report = onnxdbg.trace(arguments.model, target=options.target(arguments, "ort"), **keywords)
    return output.finish(report, arguments)
