"""Records to JSON data and back, by their annotations, so that a file can hold nothing but records."""

from __future__ import annotations

import functools
import math
import typing
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import IO, Any, BinaryIO, Literal, cast, get_args, get_origin

import numpy as np

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.records import Case, Source, Tensor, saved_keys
from onnxdbg.base.store import Stored, append_value, numpy_dtype
from onnxdbg.base.workspace import Workspace
from onnxdbg.present.data import plain


@functools.cache
def _members(record: type) -> dict[str, tuple[str, Any]]:
    """For each key, the attribute and its annotation."""
    hints = typing.get_type_hints(record)
    return {key: (name, hints[name]) for key, name in saved_keys(record).items()}


@functools.cache
def _split(hint: Any) -> tuple[Any, tuple[Any, ...], bool]:
    """The kind of an annotation, its arguments, and whether it allows None."""
    if get_origin(hint) in (UnionType, typing.Union):
        (inner,) = (option for option in get_args(hint) if option is not NoneType)
        return *_split(inner)[:2], True
    return get_origin(hint) or hint, get_args(hint), False


class Encoder:
    """Arrays and bytes go to `data`, each once."""

    def __init__(self, data: IO[bytes], keeps: Callable[[Tensor], bool]) -> None:
        self._data, self._keeps = _Counted(data), keeps
        self._places: dict[Hashable, dict[str, Any]] = {}

    def encode(self, value: Any, hint: Any) -> Any:
        kind, arguments, _ = _split(hint)
        if value is None:
            return None
        if kind in (Source, bytes):
            return self._place(value)
        if kind is Callable:
            return self._encode_case(value)
        if kind in (list, tuple):
            return [self.encode(item, arguments[0]) for item in value]
        if kind is dict:
            return {key: self.encode(item, arguments[1]) for key, item in value.items()}
        if kind is Tensor and not self._keeps(value):
            value = replace(value, expected_source=None, actual_source=None)
        if isinstance(kind, type) and is_dataclass(kind):
            return {
                key: self.encode(getattr(value, name), hint) for key, (name, hint) in _members(kind).items()
            }
        return plain(kind(value)) if kind in (float, int, bool) else value

    def _encode_case(self, make: Callable[[], Case]) -> Any:
        try:
            return self.encode(make(), Case)
        except ResourceError:
            raise
        except OnnxdbgError:
            return None  # the finding has no case to give, saved or not

    def _place(self, value: Source | bytes) -> dict[str, Any]:
        key = value if isinstance(value, Hashable) else object()
        if key not in self._places:
            content = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value.read()
            self._places[key] = _describe(append_value(cast(BinaryIO, self._data), "", content))
        return self._places[key]


class _Counted:
    """A member of a zip archive cannot tell its position."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._position = stream, 0

    def write(self, data: bytes) -> None:
        self._position += self._stream.write(data)

    def tell(self) -> int:
        return self._position


def _describe(stored: Stored) -> dict[str, Any]:
    if stored.items is not None:
        return {"dtype": stored.dtype, "items": [_describe(item) for item in stored.items]}
    return {"dtype": stored.dtype, "shape": stored.shape, "offset": stored.offset, "bytes": stored.nbytes}


class Decoder:
    """Raises TypeError, ValueError or KeyError for data that does not fit the records."""

    def __init__(self, data: Path, workspace: Workspace) -> None:
        self._data, self._size, self._workspace = str(data), data.stat().st_size, workspace

    def decode(self, value: Any, hint: Any) -> Any:
        kind, arguments, optional = _split(hint)
        if value is None and optional:
            return None
        if kind is Source:
            return self._workspace.keep(self._stored(value))
        if kind is bytes:
            return self._stored(value).read().tobytes()
        if kind is Callable:
            case = self.decode(value, Case)
            return lambda: case
        if kind in (list, tuple):
            return kind(self.decode(item, arguments[0]) for item in _expect(value, list))
        if kind is dict:
            return {key: self.decode(item, arguments[1]) for key, item in _expect(value, dict).items()}
        if isinstance(kind, type) and is_dataclass(kind):
            given, members = _expect(value, dict), _members(kind).items()
            return kind(
                **{name: self.decode(given[key], hint) for key, (name, hint) in members if key in given}
            )
        if kind is Literal:
            if value not in arguments:
                raise ValueError(f"{value!r} is not one of {arguments}")
            return value
        return float(value) if kind is float else _expect(value, kind)

    def _stored(self, place: dict[str, Any]) -> Stored:
        dtype = _expect(place["dtype"], str)
        if "items" in place:
            items = tuple(map(self._stored, place["items"]))
            return Stored(self._data, dtype, (len(items),), nbytes=sum(i.nbytes for i in items), items=items)
        offset, nbytes, *shape = (_expect(n, int) for n in (place["offset"], place["bytes"], *place["shape"]))
        fits = min(offset, nbytes, *shape) >= 0 and offset + nbytes <= self._size
        if fits and dtype not in ("string", "none"):
            element = numpy_dtype(dtype)
            fits = not element.hasobject and nbytes == math.prod(shape) * element.itemsize
        if not fits:
            raise ValueError("a tensor does not fit its data")
        return Stored(self._data, dtype, tuple(shape), offset, nbytes)


def _expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"found {type(value).__name__} where {kind.__name__} belongs")
    return value
