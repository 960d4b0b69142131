"""`onnxdbg targets`"""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

from onnxdbg.cli import options, output


def add_parser(commands: Any) -> None:
    summary = "list the converters that are installed, and how to get the rest"
    parser = options.add_command(commands, "targets", summary, run, epilog=None)
    parser.add_argument("--python", metavar="PATH", help="look in this interpreter")


def run(arguments: Namespace) -> int:
    from onnxdbg.targets.resolve import listing

    rows = listing(arguments.python)
    lines = [
        f"{r['name']:10} {(r['version'] or 'available') if r['installed'] else 'not installed: ' + r['install']}"
        for r in rows
    ]
    lines += [f"\nWarning: {row['warning']}" for row in rows if "warning" in row]
    output.print_text(json.dumps({"format": 1, "targets": rows}) if arguments.json else "\n".join(lines))
    return 0
