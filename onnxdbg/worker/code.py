"""Assembles the Python that reproducers embed. It holds no path of this machine."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import inspect
import io
import os
import re
import textwrap
import tokenize
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.worker.environments import cache_folder
from onnxdbg.worker.execution import output_dtypes, widen

if TYPE_CHECKING:
    import onnx

_SYSTEM_FOLDERS = ("usr", "bin", "sbin", "lib", "etc", "dev", "proc", "sys")
_PATH_IN_TEXT = re.compile(r"""(?<![^\s=,'"])((?:/|[A-Za-z]:[\\/])[^\s'",;]*)""")


def script(imports: str, helpers: list[Callable[..., Any] | str], body: list[str]) -> str:
    """The imports, the helpers' own source, and `run` made of the lines of `body` that are not empty."""
    run = "def run(model, feeds):\n" + textwrap.indent("\n".join(filter(None, body)), "    ")
    parts = [imports, *(each if isinstance(each, str) else plain_source(each) for each in helpers), run]
    return _without_local_paths("\n\n\n".join(part.strip() for part in parts if part.strip()) + "\n")


def with_widening(code: str, model: onnx.ModelProto | None, narrows: Mapping[str, str]) -> str:
    """`code`, whose `run` then returns the declared dtypes, so that a reproducer shows only the fault."""
    if model is not None:
        narrows = {wide: narrow for wide, narrow in narrows.items() if wide in output_dtypes(model)}
    if not narrows or plain_source(widen) in code:
        return code
    body = [
        "dtypes = output_dtypes(model)",
        f"return widen(list(run_narrow(model, feeds)), dtypes, {dict(narrows)!r})",
    ]
    return f"{code}\n\n{script('run_narrow = run', [output_dtypes, widen], body)}"


@functools.cache
def plain_source(function: Callable[..., Any]) -> str:
    """Without its annotations, which name types that a script does not import."""
    source = inspect.getsource(function)
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    for argument in definition.args.args:
        argument.annotation = None
    arguments = ast.unparse(definition.args)
    body = source.splitlines()[definition.body[0].lineno - 1 :]
    return "\n".join([f"def {definition.name}({arguments}):", *body])


def to_fill_in(left_out: Mapping[str, str]) -> str:
    """Statements that stop a script until each of these variables, given with what it holds, has a value."""
    if not left_out:
        return ""
    lines = [
        "# These values were left out, since they may be private. Put each in place of its dots.",
        *(f"{name} = ...  # {what}" for name, what in left_out.items()),
        f"if left_out := [name for name in {list(left_out)!r} if globals()[name] is ...]:",
        """    print("NOT RUN: fill in", ", ".join(left_out), "in this script, and run it again.")""",
        "    raise SystemExit(2)",
    ]
    return "\n".join(lines)


def is_local_path(text: str) -> bool:
    """Tensors' names also begin with a slash, so its first folder must be there."""
    parts = Path(text).parts
    if len(parts) < 2 or not Path(text).is_absolute() or parts[1] in _SYSTEM_FOLDERS:
        return False
    return os.path.exists(Path(*parts[:2]))  # noqa: PTH110 (pathlib raises on a name that is too long)


def _without_local_paths(code: str) -> str:
    """Each path becomes a call of `local_path`, so the script runs here as it is, and says elsewhere what it lacks."""
    lines = code.split("\n")
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(code).readline))):
        (row, start), (last_row, end) = token.start, token.end
        if token.type != tokenize.STRING or token.string[0] not in "'\"" or row != last_row:
            continue
        text = ast.literal_eval(token.string)
        head, equals, tail = text.rpartition("=")
        is_one = is_local_path(tail) and os.path.exists(Path(tail).parent)  # noqa: PTH110 (it may have spaces)
        pieces = [head + equals, tail] if is_one else _PATH_IN_TEXT.split(text)
        if any(map(is_local_path, pieces)):
            terms = [f"local_path({_remember(p)!r})" if is_local_path(p) else repr(p) for p in pieces if p]
            joined = terms[0] if len(terms) == 1 else f"({' + '.join(terms)})"
            lines[row - 1] = lines[row - 1][:start] + joined + lines[row - 1][end:]
    changed = "\n".join(lines)
    *first, rest = re.split(r"^(from __future__ import .*\n)", changed, maxsplit=1, flags=re.MULTILINE)
    return code if changed == code else f"{''.join(first)}{plain_source(local_path)}\n\n\n{rest}"


def _remember(path: str) -> str:
    """Keep the path in the cache folder, under a key from which it cannot be guessed."""
    data = os.fsencode(path)
    key = hashlib.sha256(b"%d %b" % (uuid.getnode(), data)).hexdigest()[:12]
    with contextlib.suppress(OSError):  # the script then asks for the path
        file = cache_folder() / "paths" / key
        if not file.exists() or file.read_bytes() != data:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
    return key


def local_path(key: str) -> str:
    """A path that was left out of this script. Only the machine that wrote the script has it, in a cache folder."""
    import os
    from pathlib import Path

    for cache in (
        os.environ.get("ONNXDBG_CACHE") or "~/.cache/onnxdbg",
        os.path.expandvars("$XDG_CACHE_HOME/onnxdbg"),
        os.path.expandvars("%LOCALAPPDATA%/onnxdbg/Cache"),
        "~/Library/Caches/onnxdbg",
    ):
        if (file := Path(cache, "paths", key).expanduser()).is_file():
            return os.fsdecode(file.read_bytes())
    print(f"NOT RUN: put your own path in place of local_path({key!r}) in this script, and run it again.")
    raise SystemExit(2)
