"""`onnxdbg targets`"""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

from onnxdbg.cli import options, output


def add_parser(commands: Any) -> None:
    summary = "list the converters that are installed, and how to get the rest"
    parser = options.add_command(commands, "targets", summary, run, epilog=None)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--python", metavar="PATH", help="look in this interpreter")
    choice.add_argument(
        "--install",
        metavar="NAME",
        action="append",
        default=[],
        help="first install litert or ncnn, in an environment of its own",
    )


def run(arguments: Namespace) -> int:
    from onnxdbg.targets.resolve import install, listing

    for name in arguments.install:
        install(name)
    rows = listing(arguments.python)
    lines = [
        f"{r['name']:10} {(r['version'] or 'available') if r['installed'] else 'not installed: ' + r['install']}"
        for r in rows
    ]
    lines += [f"\nWarning: {row['warning']}" for row in rows if "warning" in row]
    output.print_text(json.dumps({"format": 1, "targets": rows}) if arguments.json else "\n".join(lines))
    return 0
