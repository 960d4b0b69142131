"""`onnxdbg conformance`"""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import onnxdbg
from onnxdbg.cli import gating, options


def add_parser(commands: Any) -> None:
    parser = options.add_command(
        commands, "conformance", "run ONNX's own node tests on one or more targets", run
    )
    parser.add_argument(
        "--op", action="append", metavar="NAME", help="only this operator; repeat it for more"
    )
    parser.add_argument("--reference", metavar="NAME", help="the target taken to be right")
    options.add_targets(parser)
    gating.add_gate(parser, coverage=False)


def run(arguments: Namespace) -> int:
    gate = gating.Gate(arguments, "conformance")
    keywords = options.given(ops=arguments.op, reference=arguments.reference, timeout=arguments.timeout)
    sweep = onnxdbg.conformance(options.targets(arguments), **keywords)
    return gate.finish_sweep(sweep)
