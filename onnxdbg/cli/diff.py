"""`onnxdbg diff`"""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import onnxdbg
from onnxdbg.cli import gating, options, output


def add_parser(commands: Any) -> None:
    parser = options.add_command(
        commands, "diff", "compare a model on a target with the reference, node by node", run
    )
    options.add_comparison(parser)
    output.add_files(parser)
    gating.add_gate(parser)


def run(arguments: Namespace) -> int:
    gate = gating.Gate(arguments, "diff")
    report = onnxdbg.diff(arguments.model, **options.comparison_keywords(arguments))
    return gate.finish(report)
