"""What each subcommand of `onnxdbg` does. Each returns the exit status."""

from __future__ import annotations

import contextlib
import io
import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxdbg
from onnxdbg.errors import OnnxdbgError
from onnxdbg.runner.target import Target
from onnxdbg.targets._resolve import by_name, default_name

if TYPE_CHECKING:
    from onnxdbg.report import Report

EXIT_STATUS = {"match": 0, "diverged": 1, "inconclusive": 3}


def diff(options: Namespace) -> int:
    for path in filter(None, (options.html, options.save)):  # before the long work, not after it
        if Path(path).is_dir() or not Path(path).absolute().parent.is_dir():
            raise OnnxdbgError(f"Cannot write {path}: it must name a file in a folder that exists.")
    chosen = options.target or options.python or options.option
    default = "ort" if options.converted else default_name()
    report = onnxdbg.diff(
        options.model,
        options.inputs,
        _target(options.target or default, options.python, options) if chosen else None,
        converted=options.converted,
        names=options.names and _read_names(options.names),
        reference=options.reference,
        tolerance=options.tolerance,
        **_given(timeout=options.timeout, budget=options.budget),
    )
    try:
        _write_files(report, options)
    except OSError as error:
        raise OnnxdbgError(f"Cannot write {error.filename or 'the report'}: {error.strerror}.") from None
    return _show(report, options)


def conformance(options: Namespace) -> int:
    given = _given(ops=options.op, reference=options.reference, timeout=options.timeout)
    return _show(onnxdbg.conformance(_targets(options), **given), options)


def probe(options: Namespace) -> int:
    given = _given(inputs=options.inputs, budget=options.budget, seed=options.seed, timeout=options.timeout)
    return _show(onnxdbg.probe(options.subject, _targets(options), **given), options)


def targets(options: Namespace) -> int:
    from onnxdbg.targets._listing import listing

    rows = listing(options.python)
    lines = [
        f"{r['name']:10} {r['version'] if r['installed'] else 'not installed: ' + r['install']}" for r in rows
    ]
    _print(json.dumps({"format": 1, "targets": rows}) if options.json else "\n".join(lines))
    return 0


def _read_names(path: str) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise OnnxdbgError(
            f'--names takes a JSON file such as {{"old": "new"}}; {path} gives: {error}'
        ) from None


def _write_files(report: Report, options: Namespace) -> None:
    from onnxdbg.render.summary import repeats

    if options.html:
        report.to_html(options.html)
    if options.save:
        report.save(options.save)
    # The first fault goes into the folder itself, and each further one into a numbered folder inside it.
    for number, (finding, *_) in enumerate(repeats(report) if options.reproduce else (), 1):
        folder = finding.reproduce(Path(options.reproduce, f"fault-{number}" if number > 1 else ""))
        print(f"onnxdbg: wrote a minimal case to {folder}", file=sys.stderr)


def _show(result: Any, options: Namespace) -> int:
    _print(json.dumps(result.to_dict(), allow_nan=False) if options.json else str(result))
    return EXIT_STATUS[result.status]


def _print(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a node's name may not fit the console's encoding
    with contextlib.suppress(BrokenPipeError):
        print(text, flush=True)


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _targets(options: Namespace) -> list[Target]:
    """One target in several interpreters, several targets in one, or as many of each, in pairs."""
    names, pythons = options.target or [default_name()], options.python or [None]
    if 1 not in (len(names), len(pythons)) and len(names) != len(pythons):
        raise OnnxdbgError("Give one --python, one --target, or as many of the one as of the other.")
    count = max(len(names), len(pythons))
    return [_target(names[at % len(names)], pythons[at % len(pythons)], options) for at in range(count)]


def _target(name: str, python: str | None, options: Namespace) -> Target:
    settings = {}
    for option in options.option:
        key, equals, text = option.partition("=")
        if not key or not equals or key == "python":
            raise OnnxdbgError(f"--option takes one of the target's options as KEY=VALUE, not {option!r}.")
        settings[key] = {"True": True, "False": False}.get(text, text)
        with contextlib.suppress(ValueError):
            settings[key] = json.loads(text)
    return by_name(name, python=python, **settings)
