"""The commands that give a table of targets: `onnxdbg compare`, `conformance` and `probe`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import onnxdbg
from onnxdbg.cli import gating, options, output

COMPARE_STATUSES = "Exit status: 0 every target matches, 1 some target does not, 2 refused."


def add_parser(commands: Any) -> None:
    _add_compare(commands)
    _add_conformance(commands)
    _add_probe(commands)


def _add_compare(commands: Any) -> None:
    summary = "run a model on several targets: where is it right, and how fast?"
    parser = options.add_command(commands, "compare", summary, _compare, COMPARE_STATUSES)
    options.add_comparison(parser, options.add_target_rows)
    parser.add_argument(
        "--repair", action="store_true", help="also try a repair for each target, and time it"
    )
    options.add_fix(parser)
    output.add_files(parser, save=False, reproduce=False)


def _compare(arguments: Namespace) -> int:
    output.check_files(arguments)
    keywords = {"repair": arguments.repair, "fix": arguments.fix, **options.search_keywords(arguments)}
    table = onnxdbg.compare(arguments.model, targets=options.target_rows(arguments), **keywords)
    output.print_result(table if arguments.json else table.text(shell=True), arguments)
    if arguments.html:
        output.write_each(lambda: table.to_html(arguments.html))
    return 0 if table.ok else 1


def _add_conformance(commands: Any) -> None:
    parser = options.add_command(
        commands, "conformance", "run ONNX's own node tests on one or more targets", _conformance
    )
    parser.add_argument(
        "--op", action="append", metavar="NAME", help="only this operator; repeat it for more"
    )
    parser.add_argument("--reference", metavar="NAME", help="the target taken to be right")
    options.add_targets(parser)
    gating.add_gate(parser, coverage=False)


def _conformance(arguments: Namespace) -> int:
    gate = gating.Gate(arguments, "conformance")
    keywords = options.given(ops=arguments.op, reference=arguments.reference, timeout=arguments.timeout)
    sweep = onnxdbg.conformance(options.targets(arguments), **keywords)
    return gate.finish_sweep(sweep)


def _add_probe(commands: Any) -> None:
    summary = "try valid variations of an operator, or of a model's nodes, on one or more targets"
    parser = options.add_command(commands, "probe", summary, _probe)
    parser.add_argument("subject", metavar="OP_OR_MODEL", help="an operator's name, or a model file")
    options.add_inputs(parser)
    parser.add_argument("--budget", type=float, metavar="SECONDS", help="how long to go on trying")
    parser.add_argument("--seed", type=int, help="for the choice of variations")
    options.add_targets(parser)
    gating.add_gate(parser, coverage=False)


def _probe(arguments: Namespace) -> int:
    gate = gating.Gate(arguments, "probe")
    keywords = options.given(budget=arguments.budget, seed=arguments.seed, timeout=arguments.timeout)
    keywords |= options.input_keywords(arguments)
    sweep = onnxdbg.probe(arguments.subject, options.targets(arguments), **keywords)
    return gate.finish_sweep(sweep)
