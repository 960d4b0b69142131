"""`onnxdbg repair`"""

from __future__ import annotations

import sys
from argparse import Namespace
from functools import partial
from typing import Any

import onnxdbg
from onnxdbg.cli import options, output

STATUSES = "Exit status: 0 repaired or nothing to repair, 1 faults are left, 2 refused."


def add_parser(commands: Any) -> None:
    summary = "work around the target's faults, check the result and write the model"
    parser = options.add_command(commands, "repair", summary, run, STATUSES)
    options.add_comparison(parser)
    parser.add_argument("--output", metavar="PATH", required=True, help="where to write the repaired model")
    options.add_fix(parser)
    output.add_files(parser)


def run(arguments: Namespace) -> int:
    from onnxdbg.repairing.display import as_text
    from onnxdbg.repairing.saving import check_model_destination

    output.check_files(arguments)
    check_model_destination(arguments.output, options.files_read(arguments))
    repair = onnxdbg.repair(arguments.model, fix=arguments.fix, **options.comparison_keywords(arguments))
    if arguments.json:
        output.print_result(repair, arguments)
    else:
        output.print_text(as_text(repair, shell=True))
    writers = [partial(output.write_files, repair.report, arguments)]
    if repair.status == "failed":
        print("onnxdbg: no edit helped, so no model was written", file=sys.stderr)
    else:
        writers.insert(0, partial(repair.save, arguments.output))  # type: ignore[arg-type]
    output.write_each(*writers)
    return 0 if repair.ok else 1
