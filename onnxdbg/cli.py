"""The `onnxdbg` command: its arguments. Nothing heavy is imported until they are parsed."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence

from onnxdbg import __version__
from onnxdbg.errors import OnnxdbgError

REFUSED = 2
INTERRUPTED = 130
STATUSES = "Exit status: 0 match, 1 diverged, 2 refused, 3 inconclusive."
TARGETS = "tvm, relay, openvino, qnn, ort or evaluator"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    from onnxdbg import commands

    # A cancelled CI job then cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return getattr(commands, options.command)(options)
    except OnnxdbgError as error:
        print(f"onnxdbg: {error}", file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        print("onnxdbg: interrupted", file=sys.stderr)
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onnxdbg",
        description="Find the node at which a converted ONNX model goes wrong.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"onnxdbg {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, epilog: str | None = STATUSES) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        added.add_argument(
            "--json", action="store_true", help="print JSON, and nothing else, on standard output"
        )
        return added

    diff = command("diff", "compare a model on a target with the reference, node by node")
    diff.add_argument("model", metavar="MODEL", help="an .onnx or .onnxtxt file")
    _add_inputs(diff)
    diff.add_argument(
        "--target", metavar="NAME", help=f"{TARGETS} (default: tvm if it is installed, else ort)"
    )
    diff.add_argument("--python", metavar="PATH", help="the interpreter that has the target's converter")
    _add_option(diff)
    diff.add_argument("--converted", metavar="MODEL", help="a rewritten copy of the model to compare with it")
    diff.add_argument(
        "--names", metavar="PATH", help="a JSON object with the new name of each tensor that it renamed"
    )
    diff.add_argument(
        "--reference", metavar="NAME", help="the target taken to be right (default: unoptimised ort)"
    )
    diff.add_argument(
        "--tolerance", type=float, metavar="ERROR", help="the limit on a node's own relative L2 error"
    )
    diff.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="for one run on the target (default: 300)"
    )
    diff.add_argument("--budget", type=float, metavar="SECONDS", help="for the whole search (default: 1200)")
    diff.add_argument("--html", metavar="PATH", help="write the report as one offline page")
    diff.add_argument("--save", metavar="PATH", help="write the report for onnxdbg.load")
    diff.add_argument("--reproduce", metavar="FOLDER", help="write a minimal case of each distinct fault")

    conformance = command("conformance", "run ONNX's own node tests on one or more targets")
    conformance.add_argument(
        "--op", action="append", metavar="NAME", help="only this operator; repeat it for more"
    )
    conformance.add_argument("--reference", metavar="NAME", help="the target taken to be right")
    _add_targets(conformance)

    probe = command(
        "probe", "try valid variations of an operator, or of a model's nodes, on one or more targets"
    )
    probe.add_argument("subject", metavar="OP_OR_MODEL", help="an operator's name, or a model file")
    _add_inputs(probe)
    probe.add_argument("--budget", type=float, metavar="SECONDS", help="how long to go on trying")
    probe.add_argument("--seed", type=int, help="for the choice of variations")
    _add_targets(probe)

    targets = command("targets", "list the converters that are installed, and how to get the rest", None)
    targets.add_argument("--python", metavar="PATH", help="look in this interpreter")
    return parser


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inputs",
        metavar="PATH",
        help="an .npz or .npy file, or a test_data_set_N folder (default: generated)",
    )


def _add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of the target; repeat it",
    )


def _add_targets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", action="append", metavar="NAME", help=f"{TARGETS}; repeat it to compare them"
    )
    parser.add_argument(
        "--python",
        action="append",
        metavar="PATH",
        help="the converter's interpreter; repeat it to compare releases",
    )
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for one run on a target")
    _add_option(parser)
