"""The commands that give one report: `onnxdbg diff`, `trace` and `show`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import onnxdbg
from onnxdbg.cli import gating, options, output

TRACE_STATUSES = (
    "Exit status: 0 no fault, 1 a node fails or makes NaN or infinity, 2 refused, 3 inconclusive."
)


def add_parser(commands: Any) -> None:
    _add_diff(commands)
    _add_trace(commands)
    _add_show(commands)


def _add_diff(commands: Any) -> None:
    parser = options.add_command(
        commands, "diff", "compare a model on a target with the reference, node by node", _diff
    )
    options.add_comparison(parser)
    output.add_files(parser)
    gating.add_gate(parser)


def _diff(arguments: Namespace) -> int:
    gate = gating.Gate(arguments, "diff")
    report = onnxdbg.diff(arguments.model, **options.comparison_keywords(arguments))
    return gate.finish(report)


def _add_trace(commands: Any) -> None:
    summary = "run one model, and find the node that fails or first makes NaN or infinity"
    parser = options.add_command(commands, "trace", summary, _trace, TRACE_STATUSES)
    options.add_model(parser)
    options.add_inputs(parser)
    options.add_target(parser, default="the reference, unoptimised ort")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for one run (default: 300)")
    output.add_files(parser, reproduce=False)


def _trace(arguments: Namespace) -> int:
    output.check_files(arguments)
    keywords = options.given(**options.input_keywords(arguments), timeout=arguments.timeout)
    report = onnxdbg.trace(arguments.model, target=options.target(arguments, "ort"), **keywords)
    return output.finish(report, arguments)


def _add_show(commands: Any) -> None:
    parser = options.add_command(
        commands, "show", "print a saved report, without the model or the converter", _show
    )
    parser.add_argument("report", metavar="PATH", help="a file from --save or report.save()")
    output.add_files(parser, save=False)
    gating.add_gate(parser)


def _show(arguments: Namespace) -> int:
    gate = gating.Gate(arguments, "diff")
    return gate.finish(onnxdbg.load(arguments.report))
