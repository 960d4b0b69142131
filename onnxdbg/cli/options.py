"""Options that several subcommands share: an `add_` function declares a group, and its partner reads it."""

from __future__ import annotations

import contextlib
import json
import re
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.writing import expand, paths_in

if TYPE_CHECKING:
    from onnxdbg.worker.target import Target

STATUSES = "Exit status: 0 match, 1 diverged, 2 refused, 3 inconclusive."
TARGETS = "a name that `onnxdbg targets` lists, such as tvm, openvino or ort, or module:function"


class _Once(Action):
    """Stores an option's value. argparse itself would silently keep only the last of several."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, name: str | None = None
    ) -> None:
        given = vars(namespace).setdefault("_given", {})
        if self.dest in given:
            parser.error(
                f"{name} is given twice, as {given[self.dest]} and as {value}. "
                "This command takes one, so run it once for each."
            )
        given[self.dest] = value
        setattr(namespace, self.dest, value)


def add_command(
    commands: Any, name: str, summary: str, run: Callable[[Namespace], int], epilog: str | None = STATUSES
) -> ArgumentParser:
    """A subcommand that takes --json. `run` returns the exit status."""
    parser = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
    parser.register("action", None, _Once)
    parser.add_argument(
        "--json", action="store_true", help="print JSON, and nothing else, on standard output"
    )
    parser.set_defaults(run=run)
    return parser


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx or .onnxtxt file")


def add_inputs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--inputs",
        action="append",
        metavar="PATH",
        help="an .npz, .npy, .pb, .raw or .json file, an input_list.txt or a folder; repeat it for more samples, "
        "or give NAME=PATH for each input (default: generated)",
    )
    parser.add_argument(
        "--shape",
        action="append",
        metavar="NAME=SIZES",
        help="for generated and .raw inputs: an input's shape (ids=2x16) or a dimension's size (batch=2); repeat it. "
        "Several sizes (seq=1,7,128) give a sample each",
    )


def input_keywords(options: Namespace) -> dict[str, Any]:
    """`inputs` and `shapes`, as far as they were given."""
    return given(inputs=_read_inputs(options), shapes=options.shape and _read_shapes(options.shape))


def add_target(parser: ArgumentParser, default: str = "tvm if it is installed, else ort") -> None:
    parser.add_argument("--target", metavar="NAME", help=f"{TARGETS} (default: {default})")
    parser.add_argument("--python", metavar="PATH", help="the interpreter that has the target's converter")
    _add_option(parser)


def target(options: Namespace, default: str | None = None) -> Target | None:
    """None if no option speaks of a target. `default` is the name for --python or --option alone."""
    from onnxdbg.targets.resolve import default_name

    if options.target == "":  # as from a variable of the shell that is not set
        raise OnnxdbgError("--target is empty. Give a name that `onnxdbg targets` lists.")
    if not (options.target or options.python or options.option):
        return None
    return _build_target(options.target or default or default_name(), options.python, options)


def add_targets(parser: ArgumentParser) -> None:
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


def targets(options: Namespace) -> list[Target]:
    """One target in several interpreters, several targets in one, or as many of each, in pairs."""
    from onnxdbg.targets.resolve import default_name

    names, pythons = options.target or [default_name()], options.python or [None]
    if 1 not in (len(names), len(pythons)) and len(names) != len(pythons):
        raise OnnxdbgError("Give one --python, one --target, or as many of the one as of the other.")
    count = max(len(names), len(pythons))
    return [_build_target(names[at % len(names)], pythons[at % len(pythons)], options) for at in range(count)]


class _InOrder(Action):
    """Keeps the values of several options in one list, each with its option's name."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, name: str | None = None
    ) -> None:
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), (name, value)])


def add_target_rows(parser: ArgumentParser) -> None:
    add = partial(parser.add_argument, action=_InOrder, dest="rows", default=())
    add(
        "--target",
        metavar="NAME",
        help=f"{TARGETS}; repeat it for each row (default: all that are installed)",
    )
    add(
        "--python",
        metavar="PATH",
        help="the interpreter of the --target before it; repeat it to compare releases",
    )
    add("--option", metavar="KEY=VALUE", help="an option of the --target before it; repeat it")


def target_rows(options: Namespace) -> list[Target]:
    """What comes before the first --target holds for all of them."""
    from onnxdbg.targets.resolve import installed_targets

    groups = [Namespace(target=None, python=[], option=[])]
    for name, value in options.rows:
        if name == "--target":
            groups.append(Namespace(target=value, python=[], option=list(groups[0].option)))
        else:
            getattr(groups[-1], name[2:]).append(value)
    common, *named = groups
    if named:
        return [
            _build_target(group.target, python, group)
            for group in named
            for python in group.python or common.python or [None]
        ]
    if common.option:
        raise OnnxdbgError(
            "--option is for the --target before it, as in --target web --option provider=webgpu."
        )
    return [
        _build_target(name, python, common)
        for python in common.python or [None]
        for name in installed_targets(python)
    ]


def add_comparison(
    parser: ArgumentParser, add_targets: Callable[[ArgumentParser], None] = add_target
) -> None:
    """MODEL, and an option for each keyword of `onnxdbg.diff`."""
    add_model(parser)
    add_inputs(parser)
    add_targets(parser)
    add = parser.add_argument
    add("--converted", metavar="MODEL", help="a rewritten copy of the model to compare with it")
    add("--names", metavar="PATH", help="a JSON object with the new name of each tensor that it renamed")
    add("--reference", metavar="NAME", help="the target taken to be right (default: unoptimised ort)")
    add("--tolerance", type=float, metavar="ERROR", help="the limit on a node's own relative L2 error")
    add(
        "--max-error",
        type=float,
        metavar="ERROR",
        help="a limit on the final outputs' error, or inf for none (default: 0.05)",
    )
    add("--metric", metavar="NAME", help="top1 or cosine: how --max-error measures (default: relative L2)")
    add(
        "--feedback",
        action="append",
        metavar="OUTPUT=INPUT",
        help="call the model repeatedly, with this output as that input; repeat it, or give auto to work it out",
    )
    add("--calls", type=int, metavar="COUNT", help="with --feedback, how many times (default: 32)")
    add("--timeout", type=float, metavar="SECONDS", help="for one run on the target (default: 300)")
    add("--budget", type=float, metavar="SECONDS", help="for the whole search (default: 1200)")


def comparison_keywords(options: Namespace) -> dict[str, Any]:
    """For `onnxdbg.diff(options.model, **keywords)`."""
    from onnxdbg.api.diff import refuse_reproducer

    if not (options.target or options.converted):  # here too, since --python alone picks the default target
        refuse_reproducer(options.model, _read_inputs(options))
    return search_keywords(options) | given(target=target(options, "ort" if options.converted else None))


def search_keywords(options: Namespace) -> dict[str, Any]:
    """The same, without the target."""
    return given(
        **input_keywords(options),
        converted=options.converted,
        names=options.names and _read_names(options.names),
        reference=options.reference,
        tolerance=options.tolerance,
        max_error=options.max_error,
        metric=options.metric,
        feedback=options.feedback and _read_feedback(options.feedback),
        calls=options.calls,
        timeout=options.timeout,
        budget=options.budget,
    )


def add_fix(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--fix",
        action="append",
        default=[],
        metavar="INPUT",
        help="an input that may be frozen at the samples' value, and then removed from the model; repeat it",
    )


def files_read(options: Namespace) -> list[str]:
    """The files and folders that any subcommand's options name as its sources."""
    sources = ("model", "subject", "report", "converted", "names", "accept")
    return paths_in(_read_inputs(options), *(getattr(options, name, None) for name in sources))


def given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _read_inputs(options: Namespace) -> Any:
    """A list of paths, which are samples, or one sample as a dict of paths."""
    texts = getattr(options, "inputs", None) or ()
    named = [text.partition("=") for text in texts if "=" in text and not paths_in(text)]
    if not named:
        return [expand(text) for text in texts] or None
    sample = {name.removesuffix(":"): expand(path) for name, _, path in named}
    if len(sample) < len(texts):
        raise OnnxdbgError(
            "--inputs NAME=PATH gives one sample, so every --inputs must name an input of its own. "
            "For several samples, pass .npz files, folders or an input_list.txt."
        )
    return sample


def _read_shapes(texts: list[str]) -> dict[str, Any]:
    shapes: dict[str, Any] = {}
    for text in texts:
        name, _, written = text.rpartition("=")
        parts = [part.strip() for part in re.split("[xX,]", written.strip("[]() "))]
        if not name or not all(part.isdecimal() for part in parts):
            raise OnnxdbgError(
                f"--shape takes an input's shape (ids=2x16) or a dimension's size (batch=2), not {text!r}."
            )
        sizes = int(parts[0]) if len(parts) == 1 else tuple(map(int, parts))
        if shapes.setdefault(name, sizes) != sizes:
            raise OnnxdbgError(f"--shape gives {name!r} twice. Keep one of them.")
    return shapes


def _read_feedback(texts: list[str]) -> bool | dict[str, str]:
    if texts == ["auto"]:
        return True
    pairs: dict[str, str] = {}
    for text in texts:
        output, _, name = (part.strip() for part in text.partition("="))
        if not output or not name:
            raise OnnxdbgError(
                f"--feedback takes OUTPUT=INPUT, such as present=past, or auto alone, not {text!r}."
            )
        if pairs.setdefault(output, name) != name:
            raise OnnxdbgError(f"--feedback gives {output!r} twice. Keep one of them.")
    return pairs


def _add_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of the target; repeat it",
    )


def _build_target(name: str, python: str | None, options: Namespace) -> Target:
    from onnxdbg.targets.resolve import by_name

    settings = {}
    for option in options.option:
        key, equals, text = option.partition("=")
        if not key or not equals or key == "python":
            raise OnnxdbgError(f"--option takes one of the target's options as KEY=VALUE, not {option!r}.")
        if key in settings:
            raise OnnxdbgError(f"--option gives {key!r} twice. Keep one of them.")
        if text.startswith(("~/", "~\\")):
            text = str(expand(text))
        settings[key] = {"True": True, "False": False}.get(text, text)
        with contextlib.suppress(ValueError):
            settings[key] = json.loads(text)
    return by_name(name, python=python, **settings)


def _read_names(path: str) -> Any:
    try:
        return json.loads(expand(path).read_bytes())
    except (OSError, ValueError) as error:
        raise OnnxdbgError(
            f'--names takes a JSON file such as {{"old": "new"}}; {path} gives: {error}'
        ) from None
