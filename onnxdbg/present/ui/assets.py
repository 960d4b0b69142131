"""Our own scripts and styles, and the packing of what goes to the browser."""

from __future__ import annotations

import gzip
import json
import re
from importlib.resources import files
from typing import Any

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)


def read(name: str) -> str:
    return (files("onnxdbg.present.ui") / "static" / name).read_text(encoding="utf-8")


def script(entry: str) -> str:
    """A module and those that it imports as one module, since a widget or an offline page can fetch none."""
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in sources:
            source = read(name)
            for imported in _IMPORT.findall(source):
                add(imported)
            sources[name] = _IMPORT.sub("", source)

    add(entry)
    return "\n".join(sources.values())


def pack(content: Any) -> bytes:
    """Bytes, or else JSON, in the form that the browser's DecompressionStream opens."""
    if not isinstance(content, bytes):
        content = json.dumps(content, separators=(",", ":"), allow_nan=False).encode()
    return gzip.compress(content, compresslevel=4, mtime=0)
