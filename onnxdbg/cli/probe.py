"""`onnxdbg probe`"""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import onnxdbg
from onnxdbg.cli import gating, options


def add_parser(commands: Any) -> None:
    summary = "try valid variations of an operator, or of a model's nodes, on one or more targets"
    parser = options.add_command(commands, "probe", summary, run)
    parser.add_argument("subject", metavar="OP_OR_MODEL", help="an operator's name, or a model file")
    options.add_inputs(parser)
    parser.add_argument("--budget", type=float, metavar="SECONDS", help="how long to go on trying")
    parser.add_argument("--seed", type=int, help="for the choice of variations")
    options.add_targets(parser)
    gating.add_gate(parser, coverage=False)


def run(arguments: Namespace) -> int:
    gate = gating.Gate(arguments, "probe")
    keywords = options.given(budget=arguments.budget, seed=arguments.seed, timeout=arguments.timeout)
    keywords |= options.input_keywords(arguments)
    sweep = onnxdbg.probe(arguments.subject, options.targets(arguments), **keywords)
    return gate.finish_sweep(sweep)
